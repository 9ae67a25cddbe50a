"""Output that appears whole or not at all, from one run at a time, and never over a file of the user's.

A run builds its output in a work folder. To publish, it writes a journal and then renames. If it dies between two
renames, the next command finds the journal and finishes them.
"""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from packer.errors import PackerError
from packer.folder.manifest import MANIFEST, read_manifest

WORK = ".packer-work"
JOURNAL = "journal.json"


@dataclass(frozen=True)
class Stage:
    root: Path  # where the output will stand
    work: Path
    job: str

    @property
    def saved(self) -> Path:
        """Outlives a failed run, for the next to reuse."""
        return self.work / self.job / "saved"

    @property
    def new(self) -> Path:
        return self.work / self.job / "new"

    @property
    def scratch(self) -> Path:
        return self.work / self.job / "scratch"

    def anywhere(self) -> "Stage":
        """For a worker, whose current folder may be another."""
        return Stage(self.root.absolute(), self.work.absolute(), self.job)

    def publish(self) -> None:
        """Move everything in `new` to the root, in place of what packer wrote there before."""
        names = sorted(path.name for path in self.new.iterdir())
        for name in names:
            if (self.new / name).is_dir():
                for path in foreign_files(self.root / name):
                    if (self.new / name / path.name).exists():
                        raise in_the_way(path)
        with renamed_to(self.work / JOURNAL, self.scratch) as path:
            path.write_text(json.dumps({"job": self.job, "names": names}))
        _follow_journal(self.root, self.work)


@contextmanager
def staging(root: Path, job: str, work_name: str = WORK) -> Iterator[Stage]:
    stage = Stage(root, root / work_name, job)
    root_is_new = not root.exists()
    try:
        with _locked(stage.work):
            _follow_journal(root, stage.work)
            try:
                _clear(stage)
                for folder in (stage.saved, stage.new, stage.scratch):
                    folder.mkdir(parents=True, exist_ok=True)
                yield stage
            finally:
                if not (stage.work / JOURNAL).exists():
                    _clear(stage)
    except OSError as error:
        raise PackerError(
            f"{error.filename or root}: {error.strerror or error}.",
            f"Earlier output in {root} is whole. Make room or mend the cause, then run the same command again.",
        ) from error
    finally:
        if root_is_new:
            with suppress(OSError):
                root.rmdir()


@contextmanager
def staging_beside(path: Path) -> Iterator[Stage]:
    """For a run whose output is the one file or folder `path`."""
    with staging(path.parent, "output", f".{path.name}{WORK}") as stage:
        yield stage


@contextmanager
def renamed_to(path: Path, scratch: Path) -> Iterator[Path]:
    """A name to write under. It is unique, since Ray may run a task twice at once."""
    temporary = scratch / uuid.uuid4().hex
    yield temporary
    temporary.replace(path)


def finished_folder(root: Path, name: str, job: str, command: str) -> Path:
    """The folder `name` as the last finished run left it, or an error that says how to get one."""
    work = root / WORK
    if (work / JOURNAL).exists():
        with _locked(work):
            _follow_journal(root, work)
    if (root / name).is_dir():
        return root / name
    if (work / job).exists():
        raise PackerError(
            f"{root}: `packer {job}` has not finished here, so there is no {name}/ yet.",
            f"Run the same `packer {job}` command again to finish it.",
        )
    raise PackerError(f"{root}: holds no {name}/.", f"Run `{command}` first.")


def foreign_files(folder: Path) -> list[Path]:
    """What the user has put into a folder of packer's. Raises if the folder itself is not packer's."""
    if folder.is_symlink() or folder.is_file():
        raise in_the_way(folder)
    if not folder.exists() or not any(folder.iterdir()):
        return []
    try:
        ours = {MANIFEST, *(file["name"] for file in read_manifest(folder)["files"])}
    except PackerError:
        raise in_the_way(folder) from None
    return [path for path in folder.iterdir() if path.name not in ours]


def in_the_way(path: Path) -> PackerError:
    return PackerError(
        f"{path}: is in the way, and nothing shows that packer wrote it.", "Move it away, or choose another --out."
    )


def _follow_journal(root: Path, work: Path) -> None:
    if not (work / JOURNAL).exists():
        return
    journal = json.loads((work / JOURNAL).read_text())
    job = work / journal["job"]
    for name in journal["names"]:
        new, old, target = job / "new" / name, job / f"old-{name}", root / name
        if new.is_dir() and target.exists():
            target.rename(old)
        if new.exists():
            new.replace(target)
        for path in foreign_files(old):
            path.rename(target / path.name)
    (work / JOURNAL).unlink()
    shutil.rmtree(job)


def _clear(stage: Stage) -> None:
    job = stage.work / stage.job
    for path in job.glob("*"):
        if path != stage.saved or not any(path.iterdir()):
            shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        job.rmdir()


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    """The kernel drops the lock when its process dies, so a killed run leaves no stale one."""
    work.mkdir(parents=True, exist_ok=True)
    path = work / "lock"
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that just ended may have unlinked the file between our open and our lock.
            held = os.path.samestat(path.stat(), os.fstat(file.fileno()))
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise PackerError(
                f"{work.parent}: another packer run is writing here.", "Wait for it to end, or choose another folder."
            )
        try:
            yield
        finally:
            path.unlink()
            with suppress(OSError):
                work.rmdir()
