"""Parquet and Arrow change no value, and every format gives the same sample."""

import csv
import gzip
import json
import math
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import openpyxl
import pyarrow as pa
import pytest

import packer
from packer import PackerError
from packer.read import chunks, tables
from tests.read.files.support import parquet, read, read_records, written
from tests.real_tokenizers import TEMPLATES
from tests.support import assistant, call, chat, contents, read_samples, result, text_of, user, write_jsonl

ARGUMENTS = {"zip": "42", "day": "2024-01-02", "limit": None, "count": 1, "note": 'a "b"\né'}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
RECORD = chat(
    user("Find it;\tplease, now."),
    call("find", **ARGUMENTS) | {"reasoning_content": "I should look."},
    result("007"),
    assistant("Found:\n42", reasoning_content="It is there."),
    tools=TOOLS,
)


def test_a_conversation_gives_the_same_ids_and_mask_in_every_format(tmp_path, monkeypatch):
    import datasets

    # Older versions of pyarrow sort the keys of the objects that they write.
    monkeypatch.setitem(RECORD, "tools", json.loads(json.dumps(RECORD["tools"], sort_keys=True)))
    folder, cells = tmp_path / "in", {key: json.dumps(value) for key, value in RECORD.items()}
    written(folder / "array.json", json.dumps([RECORD], indent=2).encode("utf-16"))
    written(folder / "packed.jsonl.gz", gzip.compress(write_jsonl(folder / "lines.jsonl", [RECORD]).read_bytes()))
    json_columns = pa.table({key: pa.array([text], pa.json_()) for key, text in cells.items()})
    written(folder / "json_columns.parquet", parquet(json_columns))
    with pa.ipc.new_file(folder / "file.arrow", json_columns.schema) as writer:
        writer.write(json_columns)
    as_text = json.loads(json.dumps(RECORD))
    as_text["messages"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS, ensure_ascii=False)
    written(folder / "structs.parquet", parquet([as_text]))
    datasets.Dataset.from_list([as_text]).save_to_disk(folder / "saved")
    for name, separator in (("commas.csv", ","), ("tabs.tsv", "\t")):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([cells, cells.values()])
    book = openpyxl.Workbook()
    book.active.append(list(cells))
    book.active.append(list(cells.values()))
    book.save(folder / "book.xlsx")

    packer.tokenize(folder, out=tmp_path / "out", chat_template=TEMPLATES / "qwen3.jinja")
    samples = read_samples(tmp_path / "out")
    assert len({sample["source"] for sample in samples}) == 10
    assert len({repr((sample["input_ids"], sample["no_loss_spans"])) for sample in samples}) == 1
    assert json.dumps(ARGUMENTS, ensure_ascii=False) in text_of(samples[0]) and "I should look." in text_of(samples[0])


def test_json_columns_as_datasets_writes_them_are_decoded(tmp_path):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no Json type")
    rows = [RECORD, chat(user([{"type": "text", "text": 'Say "hi"'}]), call("f", zip=42.5), tools=None)]
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == (rows, "")


def test_a_json_cell_that_is_no_json_is_one_bad_record(tmp_path):
    column = pa.StructArray.from_arrays([pa.array(['"42"', "{oops", "null"], pa.json_())], ["b"])
    (text, bad, null), _ = read(written(tmp_path / "a.parquet", parquet(pa.table({"a": column}))))
    assert (text, null) == ({"a": {"b": "42"}}, {"a": {"b": None}}) and bad.detail.startswith("a.b: is not valid JSON")


def test_arguments_in_a_struct_gain_no_keys(tmp_path):
    rows = [chat(call("write", content="text", day=datetime(2024, 1, 2))), chat(call("count", n=1))]
    values, _ = read(written(tmp_path / "a.parquet", parquet(rows)))
    assert values == [chat(call("write", content="text", day="2024-01-02")), rows[1]]


def test_a_class_is_read_as_its_name_wherever_it_stands(tmp_path):
    from datasets import ClassLabel, Dataset, Features, Sequence, Value

    features = {
        "label": ClassLabel(names=["good", "bad"]),
        "unnamed": ClassLabel(num_classes=2),
        "tags": Sequence(ClassLabel(names=["a", "b"])),
        "messages": [{"role": ClassLabel(names=["assistant", "user"]), "n": Value("int8")}],
    }
    row = {"label": "good", "unnamed": 1, "tags": ["b", "a"], "messages": [{"role": "user", "n": 1}]}
    data = Dataset.from_list([row], Features(features))
    data = data.add_item(data[0] | {"label": -1}).cast(Features(features))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    assert data["label"][0] == 0
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == ([row, row | {"label": None}], "")


@pytest.mark.parametrize(("names", "labels"), [(["good", "bad"], [True, False]), (["0", "1"], [False, True])])
def test_a_kto_label_follows_the_name_of_its_class(names, labels, tmp_path):
    table = pa.table({"prompt": ["Q", "R"], "completion": ["A", "B"], "label": [0, 1]})
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    path = written(tmp_path / "a.parquet", parquet(table.replace_schema_metadata({"huggingface": json.dumps(about)})))
    packer.tokenize(path, out=tmp_path / "out", task="kto")
    assert [sample["label"] for sample in read_samples(tmp_path / "out")] == labels


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    with pytest.raises(PackerError, match="checksum"):
        read(written(tmp_path / "a.parquet", parquet([{"a": "Zinc"}], **options).replace(b"Zinc", b"Zonc")))


def test_a_map_keeps_its_nulls(tmp_path):
    table = pa.table({"a": pa.array([[("x", None), ("y", 1)]], pa.map_(pa.string(), pa.int8()))})
    assert read(written(tmp_path / "a.parquet", parquet(table)))[0] == [{"a": {"x": None, "y": 1}}]


def test_kept_columns_keep_their_values_and_bytes_are_refused(tmp_path):
    kept = {
        "price": (pa.array([Decimal("0.000000010")]), "0.000000010"),
        "day": (pa.array([date(2024, 1, 2)]), "2024-01-02"),
        "moment": (pa.array([datetime(2024, 1, 2, 3, 4, 5, 6)], pa.timestamp("ns")), "2024-01-02 03:04:05.000006"),
        "uuid": (pa.array([UUID(int=7).bytes], pa.uuid()), str(UUID(int=7))),
        "id": (pa.array([2**63 - 1]), 2**63 - 1),
        "kind": (pa.array(["42"]).dictionary_encode(), "42"),
        "reward": (pa.array([math.nan]), math.nan),
    }
    columns = {"prompt": ["Q"], "answer": ["A"], "blob": [[b"abc"]]} | {name: pair[0] for name, pair in kept.items()}
    path = written(tmp_path / "a.parquet", parquet(pa.table(columns)))
    packer.tokenize(path, out=tmp_path / "out", keep=list(kept))
    (sample,) = read_samples(tmp_path / "out")
    assert repr([sample[name] for name in kept]) == repr([pair[1] for pair in kept.values()])
    with pytest.raises(PackerError, match="`blob`, which --keep names, holds bytes"):
        packer.tokenize(path, out=tmp_path / "out", keep=["blob"])


def test_text_that_is_not_utf8_spoils_only_its_row(tmp_path):
    table = pa.table({"a": pa.array([b"one", b"\xff", b"three"]).view(pa.string())})
    (one, bad, three), _ = read(written(tmp_path / "a.parquet", parquet(table)))
    assert (one, bad.reason, three) == ({"a": "one"}, "not_text", {"a": "three"})


def test_rows_keep_their_numbers_and_hashes_however_the_table_is_cut(tmp_path, monkeypatch):
    rows = [{"a": "x" * (number % 50), "n": number} for number in range(300)]
    whole, _ = read_records(written(tmp_path / "a.parquet", parquet(rows)))
    monkeypatch.setattr(tables, "PORTION_BYTES", 200)
    assert read_records(written(tmp_path / "a.parquet", parquet(rows, row_group_size=70)))[0] == whole
    assert [(record.line, record.value) for record in whole] == list(enumerate(rows, 1))


def test_workers_write_the_same_bytes_from_every_sort_of_portion(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    rows = [{"prompt": "Q", "answer": "A", "score": None}, {"prompt": "R", "answer": "B", "score": 0.5}]
    written(tmp_path / "in/a.parquet", parquet(rows))
    written(tmp_path / "in/b.csv", "prompt,answer\nQ,A\n")
    write_jsonl(tmp_path / "in/c.jsonl", rows)
    for workers in (1, 2):
        assert packer.tokenize(tmp_path / "in", out=tmp_path / str(workers), workers=workers)["kept"] == 5
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
