"""Output that appears whole or not at all, from one run at a time, and never over a file of the user's.

A run builds its output in a work folder:

    packed/.packer-work/
      journal.json          the names that are being published; there only while they are
      tokenize/new/         the output, as it will stand in packed/
      tokenize/old-NAME     what it replaces
      tokenize/saved/       what outlives a failed run, for the next to reuse
      tokenize/scratch/

To publish, it syncs the output, writes the journal, and then renames. If it dies between two renames, the next command
finds the journal and finishes them. That command may run on a downloaded folder, so it trusts nothing in there.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packer.errors import PackerError, UsageError, require_no_url
from packer.store.disk import (
    explaining_faults,
    locked,
    remove,
    remove_if_empty,
    require_no_link,
    start_writing_back,
    sync,
    sync_tree,
)
from packer.store.manifest import PARTS, foreign_files, in_the_way, is_plain_name
from packer.store.upload import finish_copied_upload

WORK = ".packer-work"
JOURNAL = "journal.json"
# All that a run may publish in an output folder, and so all that a journal may name.
OUTPUTS = ("rejected.jsonl", "shards", "tokenizer", "tokens")
WORTH_WRITING_BACK = 1 << 16  # bytes


@dataclass(frozen=True)
class Stage:
    root: Path  # where the output will stand
    work: Path
    job: str

    @property
    def saved(self) -> Path:
        return self.work / self.job / "saved"

    @property
    def new(self) -> Path:
        return self.work / self.job / "new"

    @property
    def scratch(self) -> Path:
        return self.work / self.job / "scratch"

    def old(self, name: str) -> Path:
        return self.work / self.job / f"old-{name.replace('/', '-')}"

    def anywhere(self) -> "Stage":
        """For a worker, whose current folder may be another."""
        return Stage(self.root.absolute(), self.work.absolute(), self.job)

    def publish(self, names: list[str] | None = None) -> None:
        """Move these names, or everything, from `new` to the root, in place of what packer wrote there before."""
        names = names or sorted(path.name for path in self.new.iterdir())
        for name in names:
            if (self.new / name).is_dir():
                for path in foreign_files(self.root / name):
                    if (self.new / path.relative_to(self.root)).exists():
                        raise in_the_way(path)
        sync_tree(self.new)
        sync(self.work / self.job)
        with renamed_to(self.work / JOURNAL, self.scratch) as path:
            path.write_text(json.dumps({"job": self.job, "names": names}))
            sync(path)
        try:
            sync(self.work)
            _swap_in(self, names)
        except OSError:
            _swap_back(self, names)
            (self.work / JOURNAL).unlink()
            raise
        _follow_journal(self.root, self.work)


@contextmanager
def staging(root: Path, job: str, work_name: str = WORK) -> Iterator[Stage]:
    require_no_url("the output folder", root)
    stage = Stage(root, root / work_name, job)
    if root.exists() and not root.is_dir():
        raise in_the_way(root)
    new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
    way_out = "Free some disk space or fix the cause, then run the same command again."
    try:
        with explaining_faults(root, f"Earlier output in {root} is whole. {way_out}"), locked(stage.work):
            _follow_journal(root, stage.work)
            _require_no_links(stage)
            try:
                _clear(stage)
                for folder in (stage.saved, stage.new, stage.scratch):
                    folder.mkdir(parents=True, exist_ok=True)
                yield stage
            finally:
                if not (stage.work / JOURNAL).exists():
                    _clear(stage)
    finally:
        for folder in new_folders:
            remove_if_empty(folder)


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
    if temporary.stat().st_size >= WORTH_WRITING_BACK:
        start_writing_back(temporary)
    temporary.replace(path)


def finished_folder(root: Path, name: str, job: str, command: str) -> Path:
    """The folder `name` as the last finished run left it, or an error that says how to get one."""
    require_no_url("the output folder", root)
    finish_copied_upload(root)
    work = root / WORK
    _finish_publishing(root)
    require_no_link(root / name)
    if (root / name).is_dir():
        return root / name
    if (work / job).exists():
        raise PackerError(
            f"{root}: `packer {job}` has not finished here, so there is no {name}/ yet.",
            f"Run the same `packer {job}` command again to finish it.",
        )
    if (root / PARTS[0] / name).is_dir():
        raise PackerError(f"{root}: holds the parts of a build.", f"Name one of them, such as {root / PARTS[0]}.")
    raise PackerError(f"{root}: holds no {name}/.", f"Run `{command}` first.")


def _finish_publishing(root: Path) -> None:
    """The journal of a build lies beside its parts."""
    place = Path(os.path.abspath(root))  # noqa: PTH100  # `resolve` would follow links
    for folder in (place.parent, root) if place.name in PARTS else (root,):
        if os.path.lexists(folder / WORK / JOURNAL):
            try:
                with locked(folder / WORK):
                    _follow_journal(folder, folder / WORK)
            except OSError as error:
                raise PackerError(
                    f"{root}: a run stopped while it was moving its output into place, and the move cannot be "
                    f"finished ({error}).",
                    "Fix the cause, or copy the folder to a place where you can write.",
                ) from None


def _follow_journal(root: Path, work: Path) -> None:
    """Finish the renames of a run. Each step can be done again after a kill."""
    if not os.path.lexists(work / JOURNAL):
        return
    stage, names = _read_journal(root, work)
    _swap_in(stage, names)
    changed = {root, *((root / name).parent for name in names)}
    for name in names:
        for path in foreign_files(stage.old(name)) if stage.old(name).is_dir() else ():
            place = root / name / path.relative_to(stage.old(name))  # a file of the user's stays where it was
            require_no_link(place.parent)
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
            changed.add(place.parent)
    for folder in changed:
        sync(folder)  # the old output goes only when the new one is sure to stay
    (work / JOURNAL).unlink()
    sync(work)  # or this journal could come back after a power cut, and publish half of the next run
    shutil.rmtree(work / stage.job, ignore_errors=True)


def _read_journal(root: Path, work: Path) -> tuple[Stage, list[str]]:
    path, way_out = work / JOURNAL, f"Remove {work}, and make the output again."
    require_no_link(path, way_out)
    lone_output = work.name.removeprefix(".").removesuffix(WORK)
    in_parts = tuple(f"{part}/{name}" for part in PARTS for name in OUTPUTS)
    allowed = OUTPUTS + in_parts if work.name == WORK else (lone_output,)
    try:
        journal = json.loads(path.read_bytes())
        job, names = journal["job"], list(journal["names"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise PackerError(f"{path}: is damaged.", way_out) from None
    if not is_plain_name(job) or any(name not in allowed for name in names):
        raise PackerError(f"{path}: names a file that is not packer's, so packer did not write it.", way_out)
    stage = Stage(root, work, job)
    _require_no_links(stage)
    for name in names:
        if "/" in name:
            require_no_link((root / name).parent, way_out)
            require_no_link(stage.new / name, way_out)
        require_no_link(root / name, way_out)
    return stage, names


def _require_no_links(stage: Stage) -> None:
    """Whatever lies deeper is only moved or deleted, and neither follows a link."""
    way_out = f"Remove {stage.work}, and run the command again."
    job = stage.work / stage.job
    require_no_link(job, way_out)
    for folder in (job, stage.saved, stage.new):
        for path in folder.glob("*"):
            require_no_link(path, way_out)


def _swap_in(stage: Stage, names: list[str]) -> None:
    for name in names:
        new, target = stage.new / name, stage.root / name
        if not new.exists():
            continue
        is_lone_file = len(names) == 1 and new.is_file()  # that replaces the old one in one step
        if target.exists() and not is_lone_file:
            target.rename(stage.old(name))
        target.parent.mkdir(exist_ok=True)
        new.replace(target)


def _swap_back(stage: Stage, names: list[str]) -> None:
    for name in names:
        if not (stage.new / name).exists():
            (stage.root / name).rename(stage.new / name)
        if stage.old(name).exists():
            stage.old(name).rename(stage.root / name)


def _clear(stage: Stage) -> None:
    """Delete all of the job's folder but the saved chunks."""
    job = stage.work / stage.job
    for path in job.glob("*"):
        if path != stage.saved or path.is_file():
            remove(path)
    remove_if_empty(stage.saved)
    remove_if_empty(job)
