"""Run one function over many tasks, in order: in this process, in a process pool or on Ray. Or, to wait, in threads."""

import gc
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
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
# Or a worker imports from the current folder, which may be a downloaded one.
SAFE_PATH = {"PYTHONSAFEPATH": "1"}
WORKER_ENV = {
    **ONE_THREAD,
    **SAFE_PATH,
    # Or glibc hands each chunk's arrays back to the kernel, and faults them in again, in small pages, for the next.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Or loky takes a worker that has grown by 300 MB for one that leaks, warns, and starts another.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
}
TASKS_A_CORE = 3  # in flight, so that no worker waits for the driver
POLL_SECONDS = 0.1
RUN_AGAIN = "Earlier output is whole. Run the same command again"
THREADS = 8  # that wait for requests


class Workers:
    """A context that stops its workers on the way out. They start when there is work for two, or on `warm_up`."""

    def __init__(self, count: int | None, ray: str | None) -> None:
        self.count, self.ray = count, ray
        self._pool: Any = None
        if multiprocessing.current_process().daemon:  # such as a DataLoader's worker, which may start no process
            self.count = 1

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            with _calling_the_pool():
                self._pool.shutdown(kill_workers=True)

    def warm_up(self, function: Callable) -> None:
        """Have the workers import the function's module, while this process prepares their tasks."""
        if self._pool or self.count == 1 or self.ray is not None:
            return
        import loky  # unlike multiprocessing, it neither forks nor imports the caller's script again

        self._cores = self.count or loky.cpu_count()
        start = partial(_start_worker, os.getpid(), function.__module__)
        with _ctrl_c_put_off(), _starting_processes():
            self._pool = loky.ProcessPoolExecutor(self._cores, env=WORKER_ENV, initializer=start)
            self._pool.submit(int)  # loky starts its processes for the first task

    def staying_connected(self) -> AbstractContextManager:
        """For several runs in a row, each of which would else start a local Ray of its own."""
        return nullcontext() if self.ray is None else _connected_to_ray(self.ray)

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
        """Close the generator when done. Only a few tasks are in flight, so `tasks` may be larger than memory."""
        tasks = iter(tasks)
        if self.ray is not None:
            yield from _on_ray(self.ray, function, tasks)
            return
        first = list(islice(tasks, 2))
        tasks = chain(first, tasks)
        if len(first) < 2 or self.count == 1:
            yield from map(function, tasks)
        else:
            self.warm_up(function)
            yield from _in_order(partial(self._pool.submit, function), lambda: self._cores, tasks, deque())


def _in_order(
    submit: Callable[[Any], futures.Future], cores: Callable[[], int], tasks: Iterator, in_flight: deque
) -> Iterator:
    """Keep every core supplied. A wait for a result is short, so that Ctrl-C and new nodes are soon noticed."""
    while True:
        for task in islice(tasks, max(TASKS_A_CORE * cores() - len(in_flight), 0)):
            with _calling_the_pool():
                in_flight.append(submit(task))
        if not in_flight:
            return
        with _calling_the_pool():
            if not futures.wait([in_flight[0]], POLL_SECONDS).done:
                continue
            result = in_flight.popleft().result()
        yield result


@contextmanager
def _calling_the_pool() -> Iterator[None]:
    try:
        with _ctrl_c_put_off():
            yield
    except futures.BrokenExecutor:
        raise PackerError(
            "a worker died, perhaps for lack of memory.", f"{RUN_AGAIN}, with fewer --workers if memory is short."
        ) from None


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Ctrl-C takes effect after the block.

    A KeyboardInterrupt inside `threading.Condition.__enter__` leaves its lock taken for good. The pool's own thread
    would wait for that lock, and `shutdown` for that thread.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    presses: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(signal.SIGINT, None)


@contextmanager
def _starting_processes() -> Iterator[None]:
    """Processes that start in the block never see Ctrl-C, and import nothing from the current folder."""
    from multiprocessing import resource_tracker

    from loky.backend import resource_tracker as lokys_tracker

    added = {name: value for name, value in SAFE_PATH.items() if name not in os.environ}
    os.environ.update(added)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])  # blocks nothing more, and gives what is blocked now
    try:
        # These two helper processes come first, since starting one unblocks the signal.
        resource_tracker.ensure_running()
        lokys_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for name in added:
            del os.environ[name]


def _start_worker(parent: int, module: str) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.3)
        os._exit(1)

    gc.set_threshold(100_000)  # records make many containers and no cycles
    threading.Thread(target=die_with_parent, daemon=True).start()
    import_module(module)


def _on_ray(address: str, function: Callable, tasks: Iterator) -> Iterator:
    def cores() -> int:
        """As of now, since nodes come and go. With none, a few waiting tasks make the autoscaler add one."""
        return max(1, int(ray.cluster_resources().get("CPU", 0)))

    in_flight: deque = deque()
    with _connected_to_ray(address) as ray:
        remote = ray.remote(function).options(runtime_env={"env_vars": ONE_THREAD})
        try:
            yield from _in_order(lambda task: remote.remote(task).future(), cores, tasks, in_flight)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise PackerError(f"Ray gave up on a task: {error}", f"{RUN_AGAIN}.") from None
        finally:
            # Waiting tasks first. One that gets a freed core just as it is cancelled would run on.
            for future in reversed(in_flight):
                ray.cancel(future.object_ref, force=True)


@contextmanager
def _connected_to_ray(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise PackerError("--ray needs Ray.", 'Install the extra: pip install ".[ray]" in a clone of packer.') from None

    if ray.is_initialized():
        yield ray
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # or `--ray local` would report to Ray's makers
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and "/" not in host:  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # Ray's workers import from the driver's current folder first, and that may be a downloaded one.
        with chdir(Path(__file__).parent.parent):
            ray.init(address, logging_level="error", log_to_driver=False, include_dashboard=False)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise PackerError(
            f"cannot reach Ray at {address}: {error}", "Give the address that `ray start` printed, or `--ray local`."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def in_parallel(request: Callable[[Task], Any], items: Iterable[Task], most: int = THREADS) -> list:
    """Wait for many requests at once, to a store or to the disk. No request starts after one has failed."""
    numbered = list(enumerate(items))
    waiting = iter(numbered)  # all threads draw from it, and it ends when the list is cleared
    results: list = [None] * len(numbered)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for index, item in waiting:
                results[index] = request(item)
        except BaseException as error:
            numbered.clear()
            errors.append(error)

    # Plain daemon threads, since Ctrl-C can leave a lock of an executor's taken.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(THREADS, most, len(numbered)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        numbered.clear()
    if errors:
        raise errors[0]
    return results
