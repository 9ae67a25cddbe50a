"""Upload output so that, wherever the run breaks, the manifest at the top lists one whole output: the old or the new.

A store cannot rename a folder, and trainers want the usual file names. So an upload has four steps:

1. Each new or changed file is uploaded into .packer-upload/, under its checksum. The earlier output is not touched.
2. A manifest that lists the files there replaces the earlier one. From now on the new output counts.
3. The store copies the files to their usual names, which no manifest lists at that moment.
4. The final manifest is copied last, and .packer-upload/ is emptied.

The manifest of step 2 stays only if the run breaks just then. Readers follow it:

    {"kind": "upload", "of": "build", "obsolete": ["train/shards/rank-00007.arrow"], "files": [
        {"name": ".packer-upload/5d41...-rank-00000.arrow", "to": "train/shards/rank-00000.arrow", "checksum": ...},
        {"name": "train/tokenizer/tokenizer.json", "to": "train/tokenizer/tokenizer.json", "checksum": ...}, ...]}
"""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packer.errors import PackerError, UsageError
from packer.model import Json
from packer.store.disk import cache_folder, explaining_faults, inside, locked, remove
from packer.store.manifest import (
    MANIFEST,
    PARTS,
    checksum,
    describe_files,
    fingerprint,
    in_the_way,
    is_sealed,
    read_manifest,
    verify,
    write_manifest,
)
from packer.store.remote import Found, Remote
from packer.workers import in_parallel

# These show a file whole or not at all, and can copy it.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
ABANDONED_SECONDS = 7 * 24 * 3600
ARRIVING = ".packer-upload"
UNFINISHED = "upload"  # the kind of the manifest of step 2
NO_ROOM = "The output is written there before it is uploaded. Free some disk space, or set PACKER_CACHE elsewhere."
# The order in which files get their usual names. An index is a file that makes its folder look whole.
DATA, INDEX, TOP = range(3)


@contextmanager
def uploading(url: str, kind: str) -> Iterator[Path]:
    """A local path to write an "export" or a "build" folder to, or a lone "file". It is uploaded afterwards.

    If a build fails, its folder stays, so that the next run can resume.
    """
    remote = Remote(url.rstrip("/"))
    if remote.scheme not in OBJECT_STORES:
        raise UsageError(
            f"--out {remote}: packer uploads only to object stores, such as s3://BUCKET/PATH or gs://BUCKET/PATH.",
            "Name one of those, or a local path.",
        )
    if kind == "file" and (url.endswith("/") or "/" not in url.partition("://")[2]):
        raise UsageError(f"--out {url}: names a folder, and this export is one file.", "Add the file's name.")
    work = cache_folder() / "uploads" / fingerprint([remote.url, kind])
    local, scratch = work / "output", work / "scratch"
    _remove_abandoned(work.parent)
    with explaining_faults(work, NO_ROOM), locked(work):
        scratch.mkdir(exist_ok=True)
        try:
            found = remote.find()
            if found and found.is_folder == (kind == "file"):
                raise in_the_way(remote)
            if found and kind == "file" and not is_sealed(remote.download(scratch / "earlier")):
                raise in_the_way(remote)
            (scratch / "earlier").unlink(missing_ok=True)
            destination = remote if kind == "file" else _Folder(remote, remote.files() if found else {}, kind, scratch)
            yield local
            destination.upload(local)
            remove(local)
        finally:
            remove(scratch)
            if kind != "build":
                remove(local)


def _remove_abandoned(uploads: Path) -> None:
    for work in uploads.glob("*"):
        with suppress(OSError, PackerError):  # another run is using it
            if work.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                with locked(work):
                    shutil.rmtree(work)


class _Folder:
    """A folder in a store, and what packer may replace in it. All that can be refused before the work is refused."""

    def __init__(self, remote: Remote, there: dict[str, Found], kind: str, scratch: Path) -> None:
        self.remote, self.there, self.kind, self.scratch = remote, there, kind, scratch
        self.ours: set[str] = set()
        self.settled: dict[str, str] = {}  # the checksums of the earlier files that have their usual names
        if MANIFEST in there:
            self._read_earlier()
        else:
            for name in there:
                if (top := name.split("/")[0]) != ARRIVING and (kind == "export" or top in PARTS):
                    raise in_the_way(remote / name)
        (scratch / "probe").touch()
        (remote / ARRIVING / "probe").upload(scratch / "probe")
        (remote / ARRIVING / "probe").remove()

    def _read_earlier(self) -> None:
        copy = (self.remote / MANIFEST).download(self.scratch / MANIFEST)
        if not (earlier := top_manifest(self.scratch, self.kind)):
            raise in_the_way(self.remote / MANIFEST)
        self.ours = {MANIFEST, *earlier["obsolete"], *(file["to"] for file in earlier["files"])}
        listed = {file["name"]: file["checksum"] for file in earlier["files"]}
        self.settled = {name: listed[name] for name in listed.keys() & self.ours & self.there.keys()}
        in_parallel(self._require_as_listed, self.settled)
        self.settled[MANIFEST] = checksum(copy)

    def _require_as_listed(self, name: str) -> None:
        """The manifest was written last, so a file that is older than it needs no download to be trusted."""
        written, listed = self.there[name].time, self.there[MANIFEST].time
        if written is None or listed is None or written >= listed:
            copy = (self.remote / name).download(self.scratch / fingerprint(name))
            if checksum(copy) != self.settled[name]:
                raise in_the_way(self.remote / name)
            copy.unlink()

    def upload(self, folder: Path) -> None:
        files = self._describe(folder)
        moving = {file["to"]: file["name"] for file in files if file["name"] != file["to"]}
        obsolete = sorted(self.ours - {file["to"] for file in files})
        state = f"Any earlier output at {self.remote} is whole."
        try:
            self._require_free(files, self.there)
            # What a broken run has uploaded need not go again.
            missing = {name: folder / to for to, name in moving.items() if name not in self.there}
            in_parallel(lambda name: (self.remote / name).upload(missing[name]), missing)
            there_now = self.remote.files()
            self._require_untouched(files, there_now)
            self._require_free(files, there_now)

            state = f"The files that {self.remote / MANIFEST} lists are whole, but may not have their usual names yet."
            if moving:
                write_manifest(self.scratch, UNFINISHED, {"of": self.kind, "obsolete": obsolete, "files": files})
                (self.remote / MANIFEST).upload(self.scratch / MANIFEST)
                self._move(moving, obsolete)
            self._remove([name for name in there_now if name.startswith(f"{ARRIVING}/")])
        except PackerError as error:
            raise PackerError(error.args[0], f"{state} {error.args[1]}") from None

    def _describe(self, folder: Path) -> list[Json]:
        """Each file's usual name, and the name that it has once it is uploaded."""
        if self.kind == "build":  # an export has such a manifest already
            (folder / MANIFEST).unlink(missing_ok=True)
            write_manifest(folder, "build", {"files": describe_files(folder)})
        checksums = {file["name"]: file["checksum"] for file in read_manifest(folder)["files"]}
        checksums[MANIFEST] = checksum(folder / MANIFEST)
        changed = {name for name, digest in checksums.items() if self.settled.get(name) != digest}
        if changed:
            changed.add(MANIFEST)  # it gives way to the manifest of step 2, so it must come again
        arriving = {name: f"{ARRIVING}/{checksums[name]}-{Path(name).name}" for name in changed}
        return [{"name": arriving.get(name, name), "to": name, "checksum": checksums[name]} for name in checksums]

    def _require_free(self, files: list[Json], there_now: dict[str, Found]) -> None:
        for file in files:
            if file["to"] in there_now and file["to"] not in self.ours:
                raise in_the_way(self.remote / file["to"])

    def _require_untouched(self, files: list[Json], there_now: dict[str, Found]) -> None:
        """A store has no locks, so another run may have written there since this one began."""
        before, now = ({name: found.version for name, found in its.items()} for its in (self.there, there_now))
        changed = [name for name in (MANIFEST, *self.settled) if before.get(name) != now.get(name)]
        changed += [file["name"] for file in files if file["name"] not in now]
        if changed:
            cause = f"{self.remote / changed[0]}: changed during this run."
            raise PackerError(cause, "Run it again when nothing else writes there.")

    def _move(self, moving: dict[str, str], obsolete: list[str]) -> None:
        """The old indexes go first, so that no folder looks whole while it holds both old files and new."""
        self._remove([name for name in (*obsolete, *moving) if _turn(name) == INDEX and name in self.there])
        self._remove([name for name in obsolete if _turn(name) == DATA and name in self.there])
        for turn in (DATA, INDEX, TOP):
            names = [name for name in moving if _turn(name) == turn]
            in_parallel(lambda name: (self.remote / name).copy_from(self.remote / moving[name]), names)

    def _remove(self, names: list[str]) -> None:
        in_parallel(Remote.remove, [self.remote / name for name in names])


def _turn(name: str) -> int:
    if name == MANIFEST:
        return TOP
    return INDEX if Path(name).name in (MANIFEST, "state.json") else DATA


def top_manifest(folder: Path, kind: str) -> Json | None:
    """Of an upload of that kind, with the keys of step 2 even if it has finished. None if packer wrote none there."""
    with suppress(PackerError):
        manifest = read_manifest(folder)
        if manifest.get("of", manifest["kind"]) == kind:
            files = [{"to": file["name"]} | file for file in manifest["files"]]
            return {"obsolete": []} | manifest | {"files": files}
    return None


def finish_copied_upload(part: Path) -> None:
    """If `part` belongs to a build that was copied down after step 2, give the files their usual names.

    Each step can be done again, also by several processes at once.
    """
    top = part.absolute().parent.resolve()  # the user may name it by a link
    manifest = top_manifest(top, "build") if part.absolute().name in PARTS else None
    if not manifest or manifest["kind"] != UNFINISHED:
        return
    moving = [file for file in manifest["files"] if file["name"] != file["to"]]
    is_ours = all(name.split("/")[0] in (*PARTS, MANIFEST) for name in manifest["obsolete"] + [f["to"] for f in moving])
    if not is_ours or not all(file["name"].startswith(f"{ARRIVING}/") for file in moving):
        raise PackerError(f"{top / MANIFEST}: names a file that no build writes.", "Copy the folder again.")
    for file in moving:
        verify(top, file)
    with explaining_faults(top, "It is a copy of an unfinished upload. Fix the cause, or copy the folder elsewhere."):
        for name in manifest["obsolete"]:
            inside(top, name).unlink(missing_ok=True)
        for file in sorted(moving, key=lambda file: _turn(file["to"])):
            target = inside(top, file["to"])
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(top / file["name"], top / ARRIVING / uuid.uuid4().hex).replace(target)
