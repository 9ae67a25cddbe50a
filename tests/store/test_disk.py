"""File systems without flock, and what is on the disk when output appears."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import packer
from packer import PackerError
from tests.promises.record import RELEASED, run
from tests.support import contents


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def failing_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def tokenize(**options):
    return packer.tokenize("groups.jsonl", out="groups", tokenizer="tiny", **options)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_works_and_a_second_is_still_refused(number, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(number))
    refusals = []
    tokenize(progress=lambda *_: refusals.append(run("balance groups --dp 2")["result"]["error"]))
    assert refusals == ["groups: another packer run is writing here."]
    packer.balance("groups", dp=1)
    assert packer.check("groups")["ok"] and not Path("groups/.packer-work").exists()


def test_without_flock_a_dead_runs_claim_is_dropped_only_on_its_own_host(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    work = Path("groups/.packer-work")
    work.mkdir()
    (work / "claim").write_text(f"{ended.pid}\n{socket.gethostname()}\n")
    assert tokenize()["kept"] == 16 and not work.exists()
    work.mkdir()
    (work / "claim").write_text(f"{ended.pid}\nother-node\n")
    with pytest.raises(PackerError, match="If it ran on another machine and has ended, remove ") as refusal:
        tokenize()
    Path(str(refusal.value).rpartition("remove ")[2].removesuffix(".")).unlink()
    assert tokenize()["kept"] == 16 and not work.exists()


@pytest.mark.parametrize(
    ("command", "outputs"),
    [
        ("tokenize tools.jsonl --out groups --tokenizer tiny", "groups/tokens groups/tokenizer groups/rejected.jsonl"),
        ("balance groups --dp 3", "groups/shards"),
        ("export groups --to jsonl --out exports/lines", "exports/lines"),
        ("report groups --out exports/report.html", "exports/report.html"),
    ],
)
def test_output_is_synced_before_it_appears_and_its_name_before_the_old_goes(command, outputs, monkeypatch):
    outputs, events = [Path(name).absolute() for name in outputs.split()], []
    rename, replace, rmtree = Path.rename, Path.replace, shutil.rmtree
    monkeypatch.setattr(Path, "rename", lambda path, new: events.append(new.name) or rename(path, new))
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", lambda path, new: (events.append(new.absolute()), replace(path, new)))
    monkeypatch.setattr(shutil, "rmtree", lambda path, **more: (events.append("delete"), rmtree(path, **more)))
    assert run(command)["status"] == 0

    for output in outputs:
        assert {path.stat().st_ino for path in (output, *output.glob("*"))} <= set(events[: events.index("ready")])
        appeared = events.index(output)
        assert output.parent.stat().st_ino in events[appeared : events.index("delete", appeared)]


def test_a_sync_that_fails_leaves_the_old_output_but_one_that_is_not_offered_is_no_fault(monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(PackerError, match="Input/output error"):
        packer.balance("groups", dp=3)
    assert contents(Path("groups")) == contents(RELEASED / "groups")
    monkeypatch.setattr(os, "fsync", failing_with(errno.EINVAL))
    assert packer.balance("groups", dp=3)["samples"] == 16
