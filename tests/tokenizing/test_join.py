"""In large data, a file of tokens/ joins several chunks."""

import packer
from packer.read import chunks
from packer.store.tokens import TokensFolder
from packer.tokenizing import join
from tests.promises.record import RELEASED
from tests.support import contents, read_samples, rollout, tokenized


def test_joined_files_hold_the_same_samples_and_do_not_depend_on_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr("packer.read.portions.BLOCK_BYTES", 8)
    records = [rollout(5 + n, reward=0.5 if n == 20 else n) for n in range(40)]  # one chunk widens the others
    out, options = tmp_path / "packed", {"keep": ["reward"], "tokenizer": RELEASED / "tiny"}
    tokenized(tmp_path, records, workers=1, **options)
    apart = read_samples(out)
    assert len(TokensFolder(out).files) == 40

    monkeypatch.setattr(join, "FILE_SHARE", 1 / 2)
    monkeypatch.setattr(join, "MAX_FILE_BYTES", 9 * (out / "tokens/00000000.arrow").stat().st_size // 2)
    tokenized(tmp_path, records, workers=1, **options)
    sizes, joined = [file["samples"] for file in TokensFolder(out).files], contents(out)
    assert read_samples(out) == apart and sizes[0] == 1 and max(sizes) == 4
    assert packer.check(out, tokens_only=True)["ok"]
    assert [sample["sample"] for sample in packer.inspect(out, line="23")["samples"]] == [22]

    tokenized(tmp_path, records, workers=2, **options)
    assert contents(out) == joined
