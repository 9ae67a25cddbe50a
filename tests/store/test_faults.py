"""Kills, Ctrl-C, dead workers and a full disk."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import packer
from packer import PackerError
from packer.read.chunks import CHUNK_BYTES
from tests.promises.record import RELEASED
from tests.support import COMMAND, ROOT, SAMPLES, TOOLS_TEMPLATE, assistant, chat, cli, cli_json, contents, user

EXPORT = ["export", "--to", "jsonl", "--out", "lines"]
TOKENIZE = ["tokenize", "big.jsonl", "--tokenizer", RELEASED / "tiny"]
# What to run, and a file that shows it to be midway.
JOBS = {
    "tokenize": ([*TOKENIZE, "--workers", "2", "--train-on", "all"], "packed/.packer-work/*/saved/*.json"),
    "balance": (["balance", "--dp", "32", "--workers", "2"], "packed/.packer-work/*/new/shards/*.arrow"),
    "export": (EXPORT, ".lines.packer-work/*/new/lines/*.jsonl"),
}
# The first process to see that file stops them all, so a short job cannot finish before the test looks.
STOP_MIDWAY = """
import glob, os, signal, sys
def hook(event, _):
    if event == "open" and glob.glob({sign!r}):
        try:
            os.mkdir("stopped")
        except FileExistsError:
            return
        os.killpg(0, signal.SIGSTOP)
sys.addaudithook(hook)
"""
DIE_AT_RENAME = """
import os, sys
from packer.cli import main
left = [int(sys.argv.pop(1))]
def hook(event, arguments):
    if event == "os.rename" and "saved" not in str(arguments[1]):
        left[0] -= 1
        if not left[0]:
            os._exit(9)
sys.addaudithook(hook)
main()
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    lines = [json.dumps(chat(user(f"Q{number}"), assistant("Z" * 2000))) for number in range(64)]
    # Spaces make eight chunks of it, and cost no time.
    (folder / "big.jsonl").write_text("".join(line.ljust(CHUNK_BYTES // 8) + "\n" for line in lines))
    for command in ([*TOKENIZE, "--workers", 1], ["balance", "--dp", 8], EXPORT):
        cli(*command, cwd=folder)
    assert packer.check(folder / "packed")["ok"]
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    yield shutil.copytree(finished, tmp_path / "run", copy_function=os.link)
    shutil.rmtree(tmp_path / "run")


def output_of(folder):
    """A hash of each file outside the work folders."""
    return {name: hash(data) for name, data in contents(folder).items() if ".packer-work" not in name}


def heed_ctrl_c():
    """Tests that run as a background job would hand on its habit of ignoring the signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def midway(job, folder):
    """The running command, stopped so that it cannot finish first, and its workers."""
    arguments, sign = JOBS[job]
    (folder.parent / "sitecustomize.py").write_text(STOP_MIDWAY.format(sign=sign))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder.parent), str(ROOT)])}
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen([*COMMAND, *arguments], cwd=folder, env=env, **options) as run:
        try:
            assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1]), run.stderr.read()
            children = psutil.Process(run.pid).children(recursive=True)
            yield run, [child for child in children if "popen_loky" in " ".join(child.cmdline())]
            deadline = time.monotonic() + 30
            while alive := [child for child in children if is_alive(child)]:
                assert time.monotonic() < deadline, alive
                time.sleep(0.05)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (job, fault)
        for job in JOBS
        for fault in ("kill", "ctrl-c", "dead worker")
        if (job, fault) != ("export", "dead worker")
    ],
)
def test_earlier_output_outlives_a_fault_and_no_worker_does(job, fault, folder):
    before = output_of(folder)
    with midway(job, folder) as (run, workers):
        assert len(workers) == (0 if job == "export" else 2)
        if fault == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
        else:
            os.kill(run.pid if fault == "kill" else workers[0].pid, signal.SIGKILL)
        os.killpg(run.pid, signal.SIGCONT)
        errors = run.communicate(timeout=60)[1]
    assert run.returncode == {"kill": -9, "ctrl-c": 130, "dead worker": 1}[fault], errors
    assert fault == "kill" or ("Run the same command again" in errors and "Traceback" not in errors), errors
    assert output_of(folder) == before
    assert cli_json("inspect", "--rank", 7, "--step", 0, cwd=folder)["samples"]  # what the run left is not in the way


@pytest.mark.parametrize("job", JOBS)
def test_earlier_output_outlives_a_full_disk(job, folder):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    before = output_of(folder)
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # or Python could keep a .pyc that the limit has cut off
    errors = cli(*JOBS[job][0], cwd=folder, status=1, env=env, preexec_fn=fill_the_disk).stderr
    assert "File too large" in errors and "Free some disk space" in errors
    assert output_of(folder) == before


def test_a_broken_run_is_finished_with_the_same_bytes(folder):
    shutil.rmtree(folder / "packed")
    with midway("tokenize", folder) as (run, _):
        os.killpg(run.pid, signal.SIGKILL)
    for command in (["balance", "--dp", 2], ["check"], ["inspect"], ["stats"], ["report"], EXPORT):
        assert "Run the same `packer tokenize` command again" in cli(*command, cwd=folder, status=1).stderr
    assert cli_json(*JOBS["tokenize"][0], cwd=folder)["chunks_reused"] > 0
    cli(*JOBS["tokenize"][0], "--workers", 1, "--out", "unbroken", cwd=folder)
    assert contents(folder / "packed") == contents(folder / "unbroken")


def test_a_second_run_on_the_folder_is_refused(folder):
    with midway("tokenize", folder) as (run, _):
        for command in (["tokenize", SAMPLES / "chat.jsonl"], ["balance", "--dp", 2]):
            assert "another packer run is writing here" in cli(*command, cwd=folder, status=1).stderr
        os.killpg(run.pid, signal.SIGCONT)
        assert run.wait(60) == 0


def test_a_kill_between_any_two_renames_leaves_the_old_output_or_the_new(packed, tmp_path):
    command = ["tokenize", RELEASED / "groups.jsonl", "--tokenizer", RELEASED / "tiny", "--out"]
    cli(*command, tmp_path / "new")
    shutil.rmtree(packed / "shards")
    seen = []
    for count in range(1, 20):
        out = shutil.copytree(packed, tmp_path / f"killed-{count}")
        arguments = [sys.executable, "-c", DIE_AT_RENAME, str(count), *command, out]
        if subprocess.run(arguments, capture_output=True).returncode == 0:
            break
        cli("inspect", out)
        seen.append([output_of(packed), output_of(tmp_path / "new")].index(output_of(out)))
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("change", ["nothing", "input", "template", "tokenizer", "settings", "saved chunk"])
def test_reuse_goes_by_content_alone(change, tokenizer_named, tmp_path, monkeypatch):
    monkeypatch.setattr("packer.read.chunks.CHUNK_BYTES", 1)
    data, template = shutil.copy(SAMPLES / "chat.jsonl", tmp_path), shutil.copy(TOOLS_TEMPLATE, tmp_path)
    model = shutil.copytree(tokenizer_named("small_chat"), tmp_path / "model")
    (last := tmp_path / "last.jsonl").write_text("broken")
    options = {"out": tmp_path / "out", "tokenizer": model, "chat_template": template, "workers": 1}
    with pytest.raises(PackerError, match=r"last\.jsonl:1"):
        packer.tokenize([data, last], **options)
    last.write_text(json.dumps({"prompt": "Q", "completion": "A"}))

    def edit(path, old, new):
        """With the same name, size and time."""
        times = os.stat(path)  # noqa: PTH116
        path.write_bytes(path.read_bytes().replace(old, new, 1))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    edits = {
        "input": (tmp_path / "chat.jsonl", b"1. ", b"7. "),
        "template": (tmp_path / "tools.jinja", b"Tools", b"Fools"),
        "tokenizer": (model / "tokenizer.json", b"<repo_name>", b"<repo_game>"),
        "saved chunk": (next(tmp_path.glob("out/.packer-work/*/saved/*.arrow")), b"chat.jsonl", b"chat.jsonx"),
    }
    if change in edits:
        edit(*edits[change])
    summary = packer.tokenize([data, last], max_length=2047 if change == "settings" else 2048, **options)
    assert (summary["chunks"], summary["chunks_reused"]) == (2, change == "nothing")


@pytest.mark.parametrize("change", ["nothing", "packer's code", "a library"])
def test_saved_chunks_outlive_no_change_of_code(change, tmp_path):
    shutil.copytree(ROOT / "packer", tmp_path / "packer")  # `python -m` takes this copy
    command = ["tokenize", RELEASED / "groups.jsonl", "--tokenizer", RELEASED / "tiny", "--workers", 1]

    def interrupt(*_):
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        packer.tokenize(command[1], tokenizer=command[3], out=tmp_path / "packed", progress=interrupt)
    if change == "packer's code":
        with (tmp_path / "packer" / "tokenizing" / "chunk.py").open("a") as source:
            source.write("# changed\n")
    elif change == "a library":
        (tmp_path / "msgspec-99.0.dist-info").mkdir()
    assert cli_json(*command, cwd=tmp_path, own_process=True)["chunks_reused"] == (change == "nothing")


@pytest.mark.parametrize("name", ["rejected.jsonl", "tokens/mine.arrow", "tokenizer/tokenizer.json"])
def test_a_file_that_packer_did_not_write_is_never_replaced(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(PackerError, match="is in the way"):
        packer.tokenize(SAMPLES / "chat.jsonl", out=tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_report_replaces_only_an_unchanged_report(packed):
    cli("report", cwd=packed.parent)
    cli("report", cwd=packed.parent)
    with (packed.parent / "report.html").open("a") as page:
        page.write("my notes")
    assert "is in the way" in cli("report", status=1, cwd=packed.parent).stderr


def test_tokenize_starts_again_after_tokens_were_removed(packed):
    shutil.rmtree(packed / "tokens")
    assert packer.tokenize(SAMPLES / "chat.jsonl", out=packed)["kept"] == 128


@pytest.mark.parametrize("name", ["rejected.jsonl", "tokenizer", "tokens"])
def test_a_rename_that_fails_puts_the_old_output_back(name, packed, monkeypatch):
    before, rename = output_of(packed), Path.rename

    def refusing(path, target):
        if target.name == f"old-{name}":
            raise PermissionError(13, "Permission denied", str(path))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", refusing)
    with pytest.raises(PackerError, match="Permission denied"):
        packer.tokenize(SAMPLES / "chat.jsonl", out=packed)
    assert output_of(packed) == before and packer.check(packed)["ok"]
