"""Run one function over many tasks, in order: in this process, in a process pool or on Ray."""

import gc
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import chain, islice
from typing import Any, TypeVar

from packer.errors import PackerError

Task = TypeVar("Task")
Result = TypeVar("Result")

# One process a core is faster than the encoders' own threads on top of it.
ONE_THREAD = {
    "FASTOKENS_BPE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Or glibc hands each chunk's arrays back to the kernel, and faults them in again for the next.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
RUN_AGAIN = "Earlier output is whole. Run the same command again"


class Workers:
    """A context that stops its workers on the way out. They start when there is work for two, or on `warm_up`."""

    def __init__(self, count: int | None, ray: str | None) -> None:
        self.count, self.ray = count, ray
        self.pool: Any = None

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool:
            self.pool.shutdown(kill_workers=True)

    def warm_up(self, function: Callable) -> None:
        """Have the workers import the function's module, while this process prepares their tasks."""
        if self.pool or self.count == 1 or self.ray is not None:
            return
        # Unlike multiprocessing, loky neither forks a threaded process nor imports the caller's script again.
        import loky

        self.count = self.count or loky.cpu_count()
        start = {"initializer": _start_worker, "initargs": (os.getpid(), function.__module__)}
        self.pool = loky.ProcessPoolExecutor(self.count, env=ONE_THREAD | KEEP_MEMORY, **start)
        self.pool.submit(int)  # loky starts its processes for the first task

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
        """Close the generator when done. Only a few tasks are in flight, so `tasks` may be larger than memory."""
        if self.ray is not None:
            yield from _on_ray(function, tasks, self.ray)
            return
        tasks = iter(tasks)
        first = list(islice(tasks, 2))
        if self.count == 1 or len(first) < 2:
            yield from map(function, chain(first, tasks))
            return
        from loky import BrokenProcessPool, Future

        self.warm_up(function)
        try:
            submit = partial(self.pool.submit, function)
            yield from _in_order(submit, Future.result, chain(first, tasks), deque(), 3 * (self.count or 1))
        except BrokenProcessPool:
            raise PackerError(
                "a worker died, perhaps for lack of memory.", f"{RUN_AGAIN}, with fewer --workers if memory is short."
            ) from None


def _in_order(submit: Callable, wait: Callable, tasks: Iterable, in_flight: deque, window: int) -> Iterator:
    for task in tasks:
        in_flight.append(submit(task))
        if len(in_flight) >= window:
            yield wait(in_flight.popleft())
    while in_flight:
        yield wait(in_flight.popleft())


def _start_worker(parent: int, module: str) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.3)
        os._exit(1)

    gc.set_threshold(100_000)  # records make many containers and no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=die_with_parent, daemon=True).start()
    import_module(module)


def _on_ray(function: Callable, tasks: Iterable, address: str) -> Iterator:
    try:
        import ray
    except ImportError:
        raise PackerError("--ray needs Ray.", 'Install the extra: pip install ".[ray]" in a clone of packer.') from None

    def wait(reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise PackerError(f"Ray gave up on a task: {error}", f"{RUN_AGAIN}.") from None

    connected = ray.is_initialized()
    if not connected:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # or `--ray local` would report to Ray's makers
        try:
            host, _, port = address.rpartition(":")
            if port.isdecimal() and "/" not in host:  # Ray itself would try for many minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address, logging_level="error", log_to_driver=False, include_dashboard=False)
        except (OSError, OverflowError, ValueError, RuntimeError) as error:
            raise PackerError(
                f"cannot reach Ray at {address}: {error}",
                "Give the address that `ray start` printed, or `--ray local`.",
            ) from None
    in_flight: deque = deque()
    try:
        remote = ray.remote(function).options(runtime_env={"env_vars": ONE_THREAD})
        yield from _in_order(remote.remote, wait, tasks, in_flight, 3 * int(ray.cluster_resources().get("CPU", 1)))
    finally:
        for reference in in_flight:
            ray.cancel(reference, force=True)
        if not connected:
            ray.shutdown()
