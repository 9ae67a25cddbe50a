"""A shard opens by its index, and verifies only what is read."""

import os

import pytest

import packer
from packer import PackerError
from packer.store.shards import ShardsFolder
from tests.promises.record import FORMAT_2, RELEASED
from tests.support import read_shards, rollout, tokenized


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr("packer.plan.writing.BATCH_TOKENS", 100)
    tokenized(tmp_path, [rollout(9 + n % 20) for n in range(60)], tokenizer=RELEASED / "tiny", workers=1)
    packer.balance(tmp_path / "packed", dp=2, batch_size=3, max_tokens=50)
    return tmp_path / "packed"


def rows_of(shard):
    return [shard.row(number).to_pylist()[0] for number in range(shard.rows_by_step.sum())]


def test_the_index_finds_every_row_and_older_shards_need_none(out):
    for folder in out, FORMAT_2 / "resumed", RELEASED / "moss":
        assert rows_of(ShardsFolder(folder).shard(1)) == read_shards(folder)[1]


def test_the_list_of_token_files_is_read_only_if_it_has_changed(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("packer.store.shards.TokensFolder")
        assert ShardsFolder(out).shard(0).row(0)
    tokenized(out.parent, [rollout(5)], tokenizer=RELEASED / "tiny", workers=1)
    with pytest.raises(PackerError, match="made from other tokens"):
        ShardsFolder(out)


def test_a_pipe_in_place_of_that_list_is_refused_and_not_waited_for(out):
    (out / "tokens/manifest.json").unlink()
    os.mkfifo(out / "tokens/manifest.json")
    with pytest.raises(PackerError, match="is neither a file nor a folder"):
        ShardsFolder(out)


def test_whatever_byte_is_damaged_no_wrong_row_is_given(out):
    path, expected = out / "shards/rank-00001.arrow", read_shards(out)[1]
    data, shards = path.read_bytes(), ShardsFolder(out)
    end_of_stream = shards.manifest["files"][1]["index"]["start"] - 8
    for at in set(range(0, len(data), 97)) - set(range(end_of_stream, end_of_stream + 8)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(PackerError, match="checksum differs"):
            rows_of(shards.shard(1))

    path.write_bytes(data[: end_of_stream - 1] + b"x" + data[end_of_stream:])
    assert shards.shard(1).row(0).to_pylist() == expected[:1]  # the last batch is not read for it


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_shard_that_was_cut_short_is_refused_as_it_opens(share, out):
    path = out / "shards/rank-00001.arrow"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(PackerError, match="cut short"):
        ShardsFolder(out).shard(1)


def test_an_open_shard_outlives_its_replacement(out):
    shards, expected = ShardsFolder(out), read_shards(out)[0]
    shard = shards.shard(0)
    packer.balance(out, dp=2, batch_size=4)
    assert rows_of(shard) == expected
    with pytest.raises(PackerError, match="was replaced by other shards"):
        shards.shard(0)
