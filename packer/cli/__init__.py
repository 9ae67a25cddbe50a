"""The command line: it parses and prints.

This file looks after the process: its streams, and Ctrl-C. It imports next to nothing, to do so from the start.
"""

import _thread
import gc
import io
import os
import signal
import sys

INTERRUPTED = 130


def main() -> None:
    _prepare_streams()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # packer multiplies no matrices
    gc.set_threshold(100_000)  # imports and records make many containers, and few cycles
    if "--trust-remote-code" not in sys.argv:
        os.environ["USE_TORCH"] = "0"  # or transformers imports it, which takes seconds and changes no token
    try:
        status = _run_until_ctrl_c(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        status = failure_status(sys.argv[1:])
        _discard(sys.stdout.fileno())  # or Python complains when it flushes at exit
        if not isinstance(error, BrokenPipeError):
            print(f"error: the result cannot be printed ({error.strerror}).", file=sys.stderr)
    gc.freeze()  # or Python walks through all that was imported, several times, before it ends
    sys.exit(status)


def failure_status(arguments: list[str]) -> int:
    """For `packer diff`, as for diff(1), a status of 1 means that the two differ."""
    return 2 if arguments[:1] == ["diff"] else 1


def _run_until_ctrl_c(arguments: list[str]) -> int:
    pressed = is_over = False

    def on_ctrl_c(*_: object) -> None:
        nonlocal pressed
        pressed = True
        if not is_over:
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a job in the background ignores it
        signal.signal(signal.SIGINT, on_ctrl_c)
        sys.unraisablehook = _press_again
    try:
        from packer.cli.app import run

        status = run(arguments)
    except BaseException:
        # Libraries turn a KeyboardInterrupt into errors of their own, as NumPy does while it is imported.
        if not pressed:
            raise
        status = INTERRUPTED
    finally:
        is_over = True
    if status == INTERRUPTED:
        from packer.cli.output import print_error

        way_out = "Earlier output is whole. Run the same command again to finish."
        print_error("interrupted.", way_out, "--json" in arguments)
    return status


def _press_again(ignored: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, and every import runs one."""
    if ignored.exc_type is KeyboardInterrupt:
        _thread.start_new_thread(_thread.interrupt_main, ())
    else:
        sys.__unraisablehook__(ignored)


def _prepare_streams() -> None:
    """A closed stream leads nowhere. Left closed, its number would go to the next file that is opened."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard(number: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDWR), number)
    os.set_inheritable(number, True)
