"""packer outside the checkout: from a built wheel and from a git URL, with no extras."""

import shutil
import subprocess
import sys

from tests.support import ROOT, SAMPLES


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_commands_run_from_a_wheel_and_from_a_git_url(tmp_path):
    source, bin = tmp_path / "source", tmp_path / "env" / "bin"
    shutil.copytree(ROOT / "packer", source / "packer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(bin / "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    for package in (next(tmp_path.glob("chat_packer-*.whl")), f"git+{source.as_uri()}"):
        run(bin / "pip", "install", "--no-compile", package, cwd=tmp_path)
        for command in (["tokenize", SAMPLES / "moss.jsonl"], ["balance", "--dp", "8"], ["check"], ["report"]):
            run(bin / "packer", *command, cwd=tmp_path)
        assert "TRAINED" in run(bin / "packer", "inspect", "--line", "1", cwd=tmp_path)
        run(bin / "pip", "uninstall", "-y", "chat-packer", cwd=tmp_path)
    installed = run(bin / "pip", "freeze", cwd=tmp_path)
    assert "transformers==" in installed and not [name for name in ("torch==", "\nray==", "trl==") if name in installed]
    shutil.rmtree(tmp_path / "env")
