"""Another run replaces a folder at the worst moment: just after a file's checksum was taken."""

import shutil

import pytest

import packer
from packer import PackerError
from packer.store import arrow, manifest, tokens
from packer.store.download import RemoteShards, cache_entry
from packer.store.shards import ShardsFolder
from packer.store.tokens import TokensFolder
from tests.promises.record import RELEASED
from tests.store.remote.support import put
from tests.support import contents, read_jsonl, read_samples, read_shards, rollout, tokenized

NO_LOSS = {"input_ids": [5, 6], "loss_mask": [0, 0]}


def write(folder, first_length, tokenizer=RELEASED / "tiny"):
    records = [NO_LOSS] * first_length + [rollout(first_length + n) for n in range(8)]
    tokenized(folder, records, tokenizer=tokenizer)
    packer.balance(folder / "packed", dp=2, batch_size=2)


@pytest.fixture
def out(tmp_path):
    write(tmp_path, 4)
    return tmp_path / "packed"


@pytest.fixture
def after_the_next_checksum(monkeypatch):
    def do(replace):
        def checksum_and_replace(descriptor):
            monkeypatch.undo()
            found = manifest.checksum_of_open(descriptor)
            replace()
            return found

        for module in arrow, manifest, tokens:
            monkeypatch.setattr(module, "checksum_of_open", checksum_and_replace)

    return do


def test_a_shard_gives_the_rows_that_were_verified(out, after_the_next_checksum):
    shards, expected = ShardsFolder(out), read_shards(out)[0]
    after_the_next_checksum(lambda: packer.balance(out, dp=2, batch_size=4))
    assert shards.batches(0)[0].to_pylist() == expected != read_shards(out)[0]
    with pytest.raises(PackerError, match="was replaced by other shards"):
        shards.batches(0)


def test_a_shard_in_the_cache_gives_the_rows_that_were_verified(out, after_the_next_checksum, tmp_path):
    put(url := f"memory://{tmp_path.name}", contents(out))
    shards, expected = RemoteShards(url), read_shards(out)[0]
    shards.batches(0)
    cached = cache_entry(shards.manifest["files"][0]["checksum"]) / "file"
    after_the_next_checksum(lambda: (out / "shards" / "rank-00001.arrow").replace(cached))
    for _ in range(2):  # the second time, it is fetched again
        assert shards.batches(0)[0].to_pylist() == expected


def test_a_file_of_tokens_gives_the_samples_that_were_verified(out, after_the_next_checksum):
    folder, expected = TokensFolder(out), read_samples(out)
    after_the_next_checksum(lambda: write(out.parent, 5))
    assert folder.batch(0).to_pylist() == expected != read_samples(out)
    with pytest.raises(PackerError, match="checksum differs"):
        folder.batch(0)


def test_the_rejected_records_are_those_that_were_verified(out, after_the_next_checksum):
    folder, expected = TokensFolder(out), read_jsonl(out / "rejected.jsonl")
    after_the_next_checksum(lambda: write(out.parent, 5))
    assert list(folder.rejected()) == expected != read_jsonl(out / "rejected.jsonl")


def test_a_tokenizer_that_was_replaced_since_it_was_verified_is_not_used(out, tmp_path):
    folder, other = TokensFolder(out), shutil.copytree(RELEASED / "tiny", tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "bloom"}')
    assert folder.tokenizer_path.is_dir()
    write(tmp_path, 4, other)
    for name in ("vocabulary", "architecture"):
        with pytest.raises(PackerError, match="is not the tokenizer that made"):
            getattr(folder, name)
