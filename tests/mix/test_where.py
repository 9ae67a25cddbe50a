import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packer.errors import PackerError
from tests.mix.support import built, chats, places, rejected
from tests.support import write_jsonl

FIELDS = [
    {"q": 0.5, "lang": "en", "meta": {"ok": True}, "tags": ["a", "b"]},
    {"q": 0.49, "lang": "no", "meta": {"ok": False}, "tags": ["c"]},
    {"q": 1, "lang": "zh"},
    {"q": None, "lang": "en"},
    {"q": 0, "lang": ""},
]
RECORDS = [record | fields for record, fields in zip(chats(5), FIELDS, strict=True)]


def lines(folder):
    return sorted(line for _, line in places(folder / "out/train"))


def test_a_filter_keeps_the_lines_and_tokenizes_nothing_again(tmp_path):
    built(tmp_path, {"a": RECORDS})
    for where, expected in [
        ({"q": {"min": 0.5}}, [1, 3]),
        ({"q": {"min": 0, "max": 0.5}}, [1, 2, 5]),
        ({"q": 0}, [5]),
        ({"lang": ["en", "zh"], "q": {"max": 1}}, [1, 3]),
        ({"lang": False}, [2]),  # which is how YAML reads `no`
        ({"meta.ok": True}, [1]),
        ({"tags": ["b", "x"]}, [1]),
    ]:
        result = built(tmp_path, {"a": {"where": where}}, check={"max_rejected": 0})
        assert lines(tmp_path) == expected and result["sources"]["a"]["reused"] and result["ok"]
        assert {entry["reason"] for entry in rejected(tmp_path / "out").values()} == {"where"}


def test_sheets_and_tables_are_filtered_as_json_is(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,q,seen\nA?,a,0.7,Yes\nB?,b,0.2,Yes\nC?,c,,Yes\nD?,d,1,No\n")
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "b.parquet")
    where = {"q": {"min": 0.5}}
    built(
        tmp_path, {"a": {"path": "a.csv", "where": where | {"seen": True}}, "b": {"path": "b.parquet", "where": where}}
    )
    assert set(places(tmp_path / "out/train")) == {("a.csv", 2), ("b.parquet", 1), ("b.parquet", 3)}


def test_a_score_of_float32_is_inside_the_bound_that_it_equals(tmp_path):
    scores = pa.array([0.7, 0.6, 0.8, 0.9], pa.float32())  # 0.7 is stored as less, and 0.8 as more
    pq.write_table(pa.Table.from_pylist(chats(4)).append_column("q", scores), tmp_path / "a.parquet")
    for wanted in {"min": 0.7, "max": 0.8}, [0.7, 0.8], {"min": scores[0].as_py(), "max": scores[2].as_py()}:
        built(tmp_path, {"a": {"path": "a.parquet", "where": {"q": wanted}}})
        assert lines(tmp_path) == [1, 3]


def test_a_list_needs_one_number_within_the_bounds(tmp_path):
    data = [record | {"q": scores} for record, scores in zip(chats(2), [[1, None, 2], [1, 5]], strict=True)]
    built(tmp_path, {"a": {"data": data, "where": {"q": {"min": 3}}}})
    assert lines(tmp_path) == [2]


def test_a_filter_comes_before_the_search_for_duplicates(tmp_path):
    data = [RECORDS[0] | {"q": 0}, RECORDS[0]]
    built(tmp_path, {"a": {"data": data, "where": {"q": 0.5}}}, drop=["duplicate"])
    assert lines(tmp_path) == [2]


def test_a_verdict_that_is_kept_can_be_filtered_by(tmp_path):
    data = chats(1, is_correct=False) + chats(1, 1, is_correct=True)
    built(tmp_path, {"a": {"data": data, "where": {"is_correct": True}, "keep": ["is_correct"]}})
    assert lines(tmp_path) == [2]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"qq": 1}, r"recipe.yaml:5: no record of a has the field `qq`"),
        ({"lang": {"min": 1}}, r"a.jsonl:1: `lang` is 'en', and `min` and `max` need a number"),
        ({"q": {"above": 1}}, "The keys are min, max"),
        ({"q": 7}, r"no record is left to train on \(5 where\)"),
    ],
)
def test_a_wrong_filter_is_an_error(where, message, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    with pytest.raises(PackerError, match=message):
        built(tmp_path, {"a": {"where": where}})
