"""A first run with a tokenizer, where torch is installed."""

import os
import subprocess
import sys

import packer
from tests.support import SAMPLES, read_samples


def test_the_command_spares_torch_and_writes_what_the_library_does_with_it(tmp_path):
    def imports_of_a_run():
        command = [sys.executable, "-X", "importtime", "-m", "packer", "tokenize", data, "--out", tmp_path / "command"]
        env = os.environ | {"PACKER_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    data = SAMPLES / "chat.jsonl"
    first, second = imports_of_a_run(), imports_of_a_run()
    assert "transformers" in first and "torch._C" not in first
    assert "transformers" not in second

    packer.tokenize(data, out=tmp_path / "library")
    assert read_samples(tmp_path / "command") == read_samples(tmp_path / "library")
    for path in (tmp_path / "library" / "tokenizer").iterdir():
        assert path.read_bytes() == (tmp_path / "command" / "tokenizer" / path.name).read_bytes(), path.name
