"""What packer asks of the file system: no links, a lock, and bytes that outlive a power cut."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from packer.errors import PackerError, wrong_argument

# How a file system says that it does not have a call.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
SYNC_FILE_RANGE_WRITE = 2
WORTH_WRITING_BACK = 1 << 16  # bytes
CLAIM_SECONDS = 0.2  # for a second try, after filelock has removed the claim of a run that died on this machine

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # only Linux has it


def require_no_link(path: Path, way_out: str = "") -> None:
    """An output folder may come from anyone, and a link, a pipe or a device in it would lead outside."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if stat.S_ISLNK(mode):
        raise PackerError(
            f"{path}: is a link, and packer follows no link inside an output folder.",
            way_out or "If you trust where it leads, copy the output folder with `cp -rL` and use the copy.",
        )
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise PackerError(f"{path}: is neither a file nor a folder.", way_out or "Make the output folder again.")


def inside(folder: Path, name: str | Path) -> Path:
    """The path of a name in an output folder, with no link on the way there."""
    for step in (*Path(name).parents[:-1], name):
        require_no_link(folder / step)
    return folder / name


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PACKER_CACHE") or home / "packer")


def cache_limit(variable: str, default_gigabytes: int) -> int:
    """In bytes, from an environment variable that gives gigabytes."""
    given = os.environ.get(variable) or str(default_gigabytes)
    try:
        return int(float(given) * 1e9)
    except (ValueError, OverflowError):
        raise wrong_argument(variable, given, "a number") from None


def link_or_copy(path: Path, to: Path) -> None:
    try:
        to.hardlink_to(path)
    except OSError:  # it is another file system, or one with no links
        shutil.copyfile(path, to)


def start_writing_back(path: Path) -> None:
    """Have the disk start on a finished file, and do not wait. That leaves little for `sync` to wait for."""
    if _sync_file_range and path.stat().st_size >= WORTH_WRITING_BACK:
        with path.open("rb") as file:
            whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
            _sync_file_range(file.fileno(), *whole_file, SYNC_FILE_RANGE_WRITE)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or the names in a folder, are on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder may allow writing but not listing
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


@contextmanager
def explaining_faults(place: Path, way_out: str) -> Iterator[None]:
    """A fault of the disk, such as that it is full, becomes a clear error."""
    try:
        yield
    except OSError as error:
        raise PackerError(f"{error.filename or place}: {error.strerror or error}.", way_out) from error


def flock(file: IO[str], how: int) -> bool:
    """False on a file system that has no locks. The kernel drops a lock when its process dies, so none is stale."""
    try:
        fcntl.flock(file, how)
    except OSError as error:
        if error.errno in UNSUPPORTED:
            return False
        raise
    return True


@contextmanager
def locked(work: Path) -> Iterator[None]:
    """Make the work folder, keep other runs out of it, and remove it afterwards if it is empty."""
    path, claim = work / "lock", work / "claim"
    for name in (work, path, claim):
        require_no_link(name, f"Remove {name}.")
    work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        held.callback(remove_if_empty, work)
        file = held.enter_context(path.open("a"))
        try:
            if not flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                from filelock import SoftFileLock  # only here, since its import takes 30 ms

                held.enter_context(SoftFileLock(claim, timeout=CLAIM_SECONDS))
            # A run that just ended may have unlinked the file between our open and our lock.
            elif not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                raise _busy(work)
        except (BlockingIOError, FileNotFoundError):
            raise _busy(work) from None
        except TimeoutError:
            raise _busy(work, f" If it ran on another machine and has ended, remove {claim}.") from None
        held.callback(path.unlink, missing_ok=True)
        yield


def _busy(work: Path, more: str = "") -> PackerError:
    return PackerError(
        f"{work.parent}: another packer run is writing here.", f"Wait for it to end, or choose another folder.{more}"
    )


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
