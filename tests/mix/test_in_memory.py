"""Records that a program holds. tests/extras/test_notebook.py has those of `datasets` and pandas."""

import numpy as np
import pyarrow as pa
import pytest

import packer
from packer.errors import PackerError
from packer.options import DEFAULT_TOKENIZER
from tests.mix.support import built, chats
from tests.support import read_samples, tokenized


def nameless(folder):
    return [sample | {"source": None} for sample in read_samples(folder)]


@pytest.mark.parametrize("held", [list, iter, pa.Table.from_pylist])
def test_records_give_the_samples_of_their_file(held, tmp_path):
    tokenized(tmp_path, chats(9))
    packer.tokenize(held(chats(9)), out=tmp_path / "held")
    assert nameless(tmp_path / "held") == nameless(tmp_path / "packed")


@pytest.mark.parametrize(
    ("record", "message"),
    [({"prompt": b"Hi", "completion": "a"}, "type bytes"), ({"x": 1}, ""), ("text", ""), ({"text": "\ud83d"}, "half")],
)
def test_a_wrong_record_is_named_by_its_number(record, message, tmp_path):
    with pytest.raises(PackerError, match=f"<records>, record 3: .*{message}"):
        packer.tokenize([*chats(2), record], out=tmp_path)


def test_a_dict_builds_what_its_file_does_and_is_cached(tmp_path):
    built(tmp_path, {"a": chats(9), "b": {"data": chats(9, 1, q=1), "where": {"q": 1}, "repeat": 2}, "c": chats(3, 2)})
    for is_known in False, True:
        b = {"path": iter(chats(9, 1, q=np.int64(1))), "where": {"q": np.int64(1)}, "repeat": 2}
        recipe = {"tokenizer": DEFAULT_TOKENIZER, "sources": {"a": chats(9), "b": b, "c": tmp_path / "c.jsonl"}}
        assert packer.build(recipe, out=tmp_path / "held")["up_to_date"] == is_known
    assert nameless(tmp_path / "held/train") == nameless(tmp_path / "out/train")
    assert read_samples(tmp_path / "held/train")[0]["source"] == "<a>"
    with pytest.raises(PackerError, match=r"^<recipe>: `toknes` is not a key"):
        packer.build({"toknes": 1}, out=tmp_path / "held")


def test_two_sources_may_share_a_list_but_no_iterator(tmp_path):
    def build(data):
        return packer.build({"tokenizer": DEFAULT_TOKENIZER, "sources": {"a": data, "b": {"path": data}}}, out=tmp_path)

    with pytest.raises(PackerError, match=r"`sources.b` has the same iterator as a.*\nMake it a list"):
        build(iter(chats(9)))
    assert [source["records"] for source in build(chats(9))["sources"].values()] == [9, 9]
