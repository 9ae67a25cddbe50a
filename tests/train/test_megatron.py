"""What Megatron-Bridge 0.8 demands of offline packed rows when `pad_seq_to_mult` is above 1."""

import math
import shutil
from itertools import pairwise

import pyarrow.parquet as pq
import pytest

import packer
from tests.promises.record import RELEASED
from tests.support import labels_of, load_tokenizer, read_samples, read_shards, rollout, tokenized


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """One whose pad token is not its EOS."""
    folder = tmp_path_factory.mktemp("tokenizer")
    load_tokenizer(RELEASED / "tiny").from_pretrained(RELEASED / "tiny", pad_token="!").save_pretrained(folder)
    return folder


def sequences_of(row):
    """The inputs, the targets and the loss mask that the trainer makes of each stored sample."""
    for start, end in pairwise([*row["seq_start_id"], len(row["input_ids"])]):
        yield row["input_ids"][start : end - 1], row["input_ids"][start + 1 : end], row["loss_mask"][start : end - 1]


@pytest.mark.parametrize("pad_to", [2, 8, 24, 256])
def test_each_sequence_is_a_multiple_after_the_shift_and_trains_the_same_tokens(pad_to, tokenizer, tmp_path):
    _, samples = tokenized(tmp_path, [rollout(length) for length in range(2, 28)], tokenizer=tokenizer)
    packer.balance(tmp_path / "packed", dp=2, max_tokens=max(3 * pad_to, 64), pad_to=pad_to)
    exported = packer.export(tmp_path / "packed", to="megatron", out=tmp_path / "train.parquet", proved_apart=True)
    settings = exported["settings"]
    eos_id, shards = load_tokenizer(tokenizer).eos_token_id, read_shards(tmp_path / "packed")
    assert eos_id != load_tokenizer(tokenizer).pad_token_id
    assert settings["PackedSequenceSpecs"]["pad_seq_to_mult"] == pad_to
    seq_length = settings["GPTSFTDatasetConfig"]["seq_length"]
    row_multiple = settings["GPTSFTDatasetConfig"]["dataset_kwargs"]["pad_seq_length_to_mult"]

    seen = []
    for index, row in enumerate(pq.read_table(tmp_path / "train.parquet").to_pylist()):
        planned = shards[index % 2][index // 2]
        lengths = [len(inputs) for inputs, _, _ in sequences_of(row)]
        assert lengths == planned["seq_lengths"] and all(length % pad_to == 0 for length in lengths)
        # The trainer fills the row up with one more sequence, to a multiple or to the whole length.
        for filled in (math.ceil(sum(lengths) / row_multiple) * row_multiple, seq_length):
            assert sum(lengths) <= filled <= seq_length and (filled - sum(lengths)) % pad_to == 0
        for number, (inputs, targets, mask) in zip(planned["sample_ids"], sequences_of(row), strict=True):
            ids, labels = samples[number]["input_ids"], labels_of(samples[number])
            assert inputs == ids + [eos_id] * (len(inputs) - len(ids))  # it knows padding only by the EOS
            trained = [target if has_loss else -100 for target, has_loss in zip(targets, mask, strict=True)]
            assert trained == labels[1:] + [-100] * (len(inputs) - len(ids) + 1)
            seen.append(number)
    assert sorted(seen) == list(range(len(samples)))


def test_shards_without_their_tokenizer_keep_the_pad_token(tokenizer, tmp_path):
    tokenized(tmp_path, [rollout(3)], tokenizer=tokenizer)
    ids = read_samples(tmp_path / "packed")[0]["input_ids"]
    packer.balance(tmp_path / "packed", dp=1, pad_to=4)
    shutil.copytree(tmp_path / "packed" / "shards", tmp_path / "copy" / "shards")
    packer.export(tmp_path / "copy", to="megatron", out=tmp_path / "train.parquet")
    (row,) = pq.read_table(tmp_path / "train.parquet").to_pylist()
    assert row["input_ids"] == ids + [load_tokenizer(tokenizer).pad_token_id] * 2
