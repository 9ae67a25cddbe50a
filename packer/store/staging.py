"""Output that appears whole or not at all, from one run at a time, and never over a file of the user's.

A run works in a folder with the name of its job, such as packed/.packer-work/tokenize/:

    new/        the output, as it will stand in packed/
    saved/      what outlives a failed run, for the next to reuse
    scratch/

To publish, it syncs new/ and renames its folder to ready/. From then on the new output counts. If the run dies while it
moves that into place, the next command moves the rest. That may be in a downloaded folder, so only packer's own names
are moved, and through no link.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packer.errors import PackerError, UsageError, require_no_url
from packer.store.disk import (
    explaining_faults,
    inside,
    locked,
    remove,
    remove_if_empty,
    require_no_link,
    start_writing_back,
    sync,
)
from packer.store.manifest import PARTS, foreign_files, in_the_way
from packer.store.upload import finish_copied_upload
from packer.workers import in_parallel

WORK = ".packer-work"
READY = "ready"
JOURNAL = "journal.json"  # up to format 2, it named the job's folder that was ready
OUTPUTS = ("rejected.jsonl", "shards", "tokenizer", "tokens")


@dataclass(frozen=True)
class Stage:
    root: Path  # where the output will stand
    folder: Path

    @property
    def saved(self) -> Path:
        return self.folder / "saved"

    @property
    def new(self) -> Path:
        return self.folder / "new"

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def anywhere(self) -> "Stage":
        """For a worker, whose current folder may be another."""
        return Stage(self.root.absolute(), self.folder.absolute())

    def publish(self) -> None:
        """Move the output from `new` to the root, in place of what packer wrote there before."""
        names = [name for name in self._outputs() if (self.new / name).exists()]
        for name in names:
            for path in foreign_files(self.root / name) if (self.new / name).is_dir() else ():
                if (self.new / path.relative_to(self.root)).exists():
                    raise in_the_way(path)
        # The disk answers many requests with one flush: 75 files took 0.3 s with one thread, and 0.03 s with eight.
        in_parallel(sync, [self.folder, self.new, *self.new.rglob("*")])
        ready = Stage(self.root, self.folder.rename(self.folder.with_name(READY)))
        try:
            sync(ready.folder.parent)
            ready._swap_in()
        except OSError:
            ready._swap_back(names)
            ready.folder.rename(self.folder)
            raise
        ready._finish()

    def _outputs(self) -> list[str]:
        """All that may be published from this work folder."""
        if (work := self.folder.parent.name) != WORK:
            return [work.removeprefix(".").removesuffix(WORK)]
        return [*OUTPUTS, *(f"{part}/{name}" for part in PARTS for name in OUTPUTS)]

    def _old(self, name: str) -> Path:
        return self.folder / f"old-{name.replace('/', '-')}"

    def _swap_in(self) -> None:
        names = [name for name in self._outputs() if (self.new / name).exists()]
        for name in names:
            new, target = self.new / name, inside(self.root, name)
            is_lone_file = len(names) == 1 and new.is_file()  # that replaces the old one in one step
            if target.exists() and not is_lone_file:
                target.rename(self._old(name))
            target.parent.mkdir(exist_ok=True)
            new.replace(target)

    def _swap_back(self, names: list[str]) -> None:
        for name in names:
            if not (self.new / name).exists():
                (self.root / name).rename(self.new / name)
            if self._old(name).exists():
                self._old(name).rename(self.root / name)

    def _finish(self) -> None:
        """Of the stage that is ready. Each step can be done again after a kill."""
        if self.new.exists():
            self._swap_in()
            changed = {(self.root / name).parent for name in self._outputs()}
            for name in self._outputs():
                old = self._old(name)
                for path in foreign_files(old) if old.is_dir() else ():  # a file of the user's goes back
                    folder = inside(self.root, name / path.parent.relative_to(old))
                    folder.mkdir(parents=True, exist_ok=True)
                    path.rename(folder / path.name)
                    changed.add(folder)
            for folder in filter(Path.is_dir, changed):
                sync(folder)  # the old output goes only when the new one is sure to stay
            remove(self.new)
            sync(self.folder)
        remove(self.folder)

    def _clear(self) -> None:
        """Delete all but the saved chunks."""
        for path in self.folder.glob("*"):
            if path != self.saved or path.is_file():
                remove(path)
        remove_if_empty(self.saved)
        remove_if_empty(self.folder)


@contextmanager
def staging(root: Path, job: str, work_name: str = WORK) -> Iterator[Stage]:
    require_no_url("the output folder", root)
    if root.exists() and not root.is_dir():
        raise in_the_way(root)
    stage = Stage(root, root / work_name / job)
    new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
    way_out = "Free some disk space or fix the cause, then run the same command again."
    try:
        with explaining_faults(root, f"Earlier output in {root} is whole. {way_out}"), _working_in(root / work_name):
            try:
                stage._clear()
                for folder in (stage.saved, stage.new, stage.scratch):
                    folder.mkdir(parents=True, exist_ok=True)
                yield stage
            finally:
                stage._clear()
    finally:
        for folder in new_folders:
            remove_if_empty(folder)


@contextmanager
def _working_in(work: Path) -> Iterator[None]:
    """Keep other runs out, and first finish what an earlier run was publishing."""
    with locked(work):
        # Whatever lies deeper is only moved or deleted, and neither follows a link.
        for pattern in ("*", "*/*", "*/new/*", "*/saved/*"):
            for path in work.glob(pattern):
                require_no_link(path, f"Remove {path}.")
        if (work / JOURNAL).exists():
            journal = (work / JOURNAL).read_bytes()
            for folder in work.glob("*/new"):
                if f'"job": "{folder.parent.name}"'.encode() in journal:
                    folder.parent.rename(work / READY)
            (work / JOURNAL).unlink()
        Stage(work.parent, work / READY)._finish()
        yield


@contextmanager
def staging_beside(path: Path) -> Iterator[tuple[Path, Stage]]:
    """For a run whose output is the one file or folder `path`. Also gives where that is, with no `..` left in it."""
    require_no_url("--out", path)
    if ":/" in str(path) or "::" in str(path):  # the datasets library finds a URL anywhere in a name
        raise UsageError(f"--out {path}: looks like a URL.", "Name a path with no `:/` or `::` in it.")
    place = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    with staging(place.parent, "output", f".{place.name}{WORK}") as stage:
        yield place, stage


@contextmanager
def renamed_to(path: Path, scratch: Path) -> Iterator[Path]:
    """A name to write under. It is unique, since Ray may run a task twice at once."""
    temporary = scratch / uuid.uuid4().hex
    yield temporary
    start_writing_back(temporary)
    temporary.replace(path)


def finish_publishing(root: Path) -> None:
    """Move into place what a run, or an upload that was copied down, left half moved."""
    finish_copied_upload(root)
    place = Path(os.path.abspath(root))  # noqa: PTH100  # `resolve` would follow links
    way_out = "A run stopped while it moved its output into place. Fix the cause, or copy the folder elsewhere."
    for top in (place.parent, root) if place.name in PARTS else (root,):  # a build works beside its parts
        if any(os.path.lexists(top / WORK / sign) for sign in (f"{READY}/new", JOURNAL)):
            with explaining_faults(root, way_out), _working_in(top / WORK):
                pass


def finished_folder(root: Path, name: str, job: str, command: str) -> Path:
    """The folder `name` as the last finished run left it, or an error that says how to get one."""
    require_no_url("the output folder", root)
    finish_publishing(root)
    if inside(root, name).is_dir():
        return root / name
    if (root / WORK / job).exists():
        raise PackerError(
            f"{root}: `packer {job}` has not finished here, so there is no {name}/ yet.",
            f"Run the same `packer {job}` command again to finish it.",
        )
    if (root / PARTS[0] / name).is_dir():
        raise PackerError(f"{root}: holds the parts of a build.", f"Name one of them, such as {root / PARTS[0]}.")
    raise PackerError(f"{root}: holds no {name}/.", f"Run `{command}` first.")
