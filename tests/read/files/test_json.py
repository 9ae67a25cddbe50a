"""JSON files as people really save them."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packer
from packer import PackerError
from packer.errors import InvalidRecord
from packer.json_text import parse_json
from packer.read import documents, portions
from packer.read.chunks import read_chunks, records_of
from packer.read.files import Source
from packer.read.portions import Reading
from tests.read.files.support import parquet, read, read_records, written
from tests.support import assistant, chat, cli, read_jsonl, read_samples, texts_of, user, write_jsonl

RECORDS = [chat(user(f"问 {n} \u2028 ]}}, \\"), assistant(f"é 🙂 {n}")) for n in range(3)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TRAINED = [[f"é 🙂 {n}<|im_end|>"] for n in range(3)]


def zipped(**files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.jsonl"), text)
    return sink.getvalue()


FORMS = {
    "clean": LINES.encode(),
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-be": LINES.encode("utf-16-be"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "no last newline": LINES.rstrip().encode(),
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "gzip": gzip.compress(LINES[:50].encode()) + gzip.compress(LINES[50:].encode()),
    "zstd": pa.compress(json.dumps(RECORDS).encode(), "zstd", asbytes=True),
    "xz": lzma.compress(LINES.encode()),
    "bzip2": bz2.compress(LINES.encode()),
    "zip": zipped(train=LINES, test=LINES),
    "two arrays": f"{json.dumps(RECORDS[:2])}\n{json.dumps(RECORDS[2:])}\n".encode(),
    "wrapper": json.dumps({"version": 1.25, "data": RECORDS, "by": [{"name": "Ann"}]}).encode(),
    "indented wrapper": json.dumps({"conversations": RECORDS}, indent=1).encode("utf-8-sig"),
    "parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("block", [1 << 20, 200])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(form, block, tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "BLOCK_BYTES", block)
    (tmp_path / "data.txt").write_bytes(FORMS[form])
    assert read(tmp_path / "data.txt")[0] == RECORDS


@settings(max_examples=400)
@given(st.sampled_from(list(FORMS.values())), st.integers(0, 2000), st.integers(0, 40), st.binary(max_size=8))
def test_any_bytes_give_records_or_a_clear_error(tmp_path_factory, whole, place, removed, inserted):
    path, place = tmp_path_factory.getbasetemp() / "fuzzed", place % len(whole)
    path.write_bytes(whole[:place] + inserted + (whole[place + removed :] if removed < 30 else b""))
    try:
        for value in read(path)[0]:
            assert not isinstance(value, InvalidRecord) or value.reason in ("malformed", "not_text")
    except PackerError as error:
        assert str(error).startswith(str(path)) and error.args[1]


def test_folders_and_globs_are_read_in_name_order(tmp_path):
    (tmp_path / "in" / "b").mkdir(parents=True)
    write_jsonl(tmp_path / "in" / "a.jsonl", RECORDS[:1])
    (tmp_path / "in" / "b" / "one.json").write_text(json.dumps(RECORDS[1], indent=2))
    (tmp_path / "in" / "c.parquet").write_bytes(parquet(RECORDS[2:]))
    (tmp_path / "in" / "notes.md").write_text("not data")
    for data in (tmp_path / "in", f"{tmp_path}/in/**/*.[jp]*"):
        summary = packer.tokenize(data, out=tmp_path / "in" / "packed" if data == tmp_path / "in" else tmp_path / "out")
        assert [texts_of(sample) for sample in read_samples(tmp_path / summary["out"])] == TRAINED
        if data == tmp_path / "in":
            assert "notes.md" in "".join(summary["warnings"])
            (tmp_path / "in" / "packed").rename(tmp_path / "moved")


def test_standard_input(tmp_path):
    cli("tokenize", "-", input=LINES, cwd=tmp_path)
    samples = read_samples(tmp_path / "packed")
    assert [texts_of(sample) for sample in samples] == TRAINED and samples[2]["source"] == "<stdin>"


def test_an_invalid_record_stops_the_run_or_is_listed(tmp_path):
    (tmp_path / "data.jsonl").write_text(LINES + "\n{broken\n" + LINES)
    assert cli("tokenize", "data.jsonl", status=1, cwd=tmp_path).stderr.endswith(
        "error: data.jsonl:5: is not valid JSON (Expecting property name enclosed in double quotes at 'broken': "
        "column 2).\n"
        "       Fix or remove the record, or pass --skip-invalid to list it in packed/rejected.jsonl and go on.\n"
    )
    summary = packer.tokenize(tmp_path / "data.jsonl", out=tmp_path / "packed", skip_invalid=True)
    assert (summary["records"], summary["kept"], summary["rejected"]) == (7, 6, 1)
    assert [(entry["line"], entry["reason"]) for entry in read_jsonl(tmp_path / "packed/rejected.jsonl")] == [
        (5, "malformed")
    ]


@pytest.mark.parametrize(("content", "words"), [(b"", "no record was kept"), (FORMS["gzip"][:-9], "cut short")])
def test_an_empty_or_cut_file_fails(content, words, tmp_path):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(PackerError, match=words):
        packer.tokenize(tmp_path / "data", out=tmp_path / "out")


def test_a_glob_passes_over_the_output_and_a_log_line_is_one_bad_record(tmp_path):
    (tmp_path / "data.jsonl").write_text("[INFO] start\n" + LINES)
    for _ in range(2):
        summary = packer.tokenize(f"{tmp_path}/**/*.json*", out=tmp_path / "out", skip_invalid=True)
        assert (summary["kept"], summary["rejected"]) == (3, 1)


@given(
    st.lists(st.sampled_from(['{"a": 1}', '  {"a": "long enough to span blocks"}', "", " \t", "\r"])),
    st.integers(9, 60),
)
def test_blank_lines_count_as_lines_wherever_the_blocks_end(tmp_path_factory, lines, block):
    lines = ["{}", *lines]
    path = written(tmp_path_factory.getbasetemp() / "blank.jsonl", "\n".join([*lines, ""]).encode("utf-8-sig"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "BLOCK_BYTES", block)
        found = [(record.line, record.value) for record in read_records(path)[0]]
    assert found == [(number, json.loads(line)) for number, line in enumerate(lines, 1) if line.strip()]


@given(st.lists(st.sampled_from(["{}", " " * 150 + "{}"])), st.integers(9, 40))
def test_the_lines_around_those_that_are_too_large_keep_their_numbers(tmp_path_factory, lines, block):
    lines = ["{}", *lines]
    path = written(tmp_path_factory.getbasetemp() / "large.jsonl", "\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "BLOCK_BYTES", block)
        patch.setattr("packer.read.chunks.MAX_RECORD_BYTES", 50)
        found = [(record.line, getattr(record.value, "reason", record.value)) for record in read_records(path)[0]]
    assert found == [(number, {} if line == "{}" else "too_large") for number, line in enumerate(lines, 1)]


def test_a_line_past_the_limit_is_refused_before_its_end_is_read(tmp_path):
    whole = gzip.compress(b'{}\n{"a": "' + b"x" * (48 << 20), 1)
    path = written(tmp_path / "endless.jsonl.gz", whole[:-1000])  # to read on would find it cut off
    with pytest.raises(PackerError, match=":2: the record is larger than"):
        list(read_chunks([Source.local(str(path))], Reading(skip_invalid=False), True))


def test_blocks_of_blank_lines_reach_no_worker(tmp_path):
    path = written(tmp_path / "blank.gz", gzip.compress(b"\n" * (20 << 20) + LINES.encode(), 1))
    (chunk,) = read_chunks([Source.local(str(path))], Reading(), True)
    assert chunk.size <= 1 << 20 and next(records_of(chunk)).line == (20 << 20) + 1


nested = st.recursive(
    st.sampled_from([1, 2**70, float("inf"), None, "é", ', {"k"', '"}, {"k": "', "\\"]),
    lambda inner: st.lists(st.fixed_dictionaries({"k": inner}), max_size=3),
)


@given(
    st.lists(st.fixed_dictionaries({"k": nested}), max_size=12),
    st.none() | st.fixed_dictionaries({"version": st.floats() | nested}),
    st.sampled_from([None, 1]),
    st.integers(16, 400),
)
def test_an_array_is_cut_into_the_items_that_json_finds(tmp_path_factory, items, wrapper, indent, block):
    document = {"first": wrapper["version"], "data": items, **wrapper} if wrapper and items else items
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    path = written(tmp_path_factory.getbasetemp() / "array.json", text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "BLOCK_BYTES", block)
        assert [(record.line, record.value) for record in read_records(path)[0]] == list(enumerate(items, 1))


def test_a_fault_in_an_array_names_its_record_and_its_line(tmp_path):
    lines = json.dumps([{"a": number} for number in range(50)], indent=1).split("\n")
    lines[89] += ","
    with pytest.raises(PackerError, match=r"a\.json, record 30: is not valid JSON.*line 9[01] of the file"):
        read(written(tmp_path / "a.json", "\n".join(lines)))


ONE, TWO = RECORDS[0]["messages"], [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
WITH_ROLE = [{"role": "doctor", "question": "Q", "answer": "A"}, {"role": "user", "messages": ONE}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{json.dumps(ONE)}\n\n{json.dumps(TWO)}\n", [(1, ONE), (3, TWO)]),
        (f"[]\n{json.dumps(TWO)}\n{json.dumps(RECORDS[1])}", [(1, []), (2, TWO), (3, RECORDS[1])]),
        (json.dumps([ONE, TWO]), [(1, ONE), (2, TWO)]),
        (json.dumps([ONE, TWO], indent=1), [(1, ONE), (2, TWO)]),
        (json.dumps(ONE), [(1, ONE)]),
        (json.dumps(TWO, indent=1), [(1, TWO)]),
        (json.dumps(ONE, indent=1) + json.dumps(TWO, indent=1), [(1, ONE), (2, TWO)]),
        (json.dumps(WITH_ROLE), list(enumerate(WITH_ROLE, 1))),
        (json.dumps(WITH_ROLE[1:]), [(1, WITH_ROLE[1])]),
    ],
)
def test_a_bare_list_of_messages_is_one_record(text, expected, tmp_path):
    assert [(record.line, record.value) for record in read_records(written(tmp_path / "a", text))[0]] == expected


PAIRS = [{"question": "Q", "answer": "A"}, {"question": "R", "answer": "B"}]


@pytest.mark.parametrize(("key", "records"), [("data", PAIRS), ("rows", [{"q": "Q"}]), ("my set", [ONE, TWO])])
def test_records_in_a_wrapper_are_read_and_its_other_keys_are_named(key, records, tmp_path):
    found, warnings = read_records(written(tmp_path / "a", json.dumps({"type": "chat", key: records, "n": 2})))
    assert [(record.line, record.value) for record in found] == list(enumerate(records, 1))
    assert warnings.endswith(f"only `{key}` was read, not type, n.")


@pytest.mark.parametrize(
    "records",
    [
        [{"data": ONE}],
        [{"instances": PAIRS, "instruction": "Answer."}],
        [{"context": "A text.", "qas": PAIRS}],
        [{"conversation": PAIRS}],
        [{"data": PAIRS}, {"data": PAIRS}],
    ],
)
def test_a_record_that_holds_a_list_is_no_wrapper(records, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", records)) == (records, "")


def test_a_list_that_column_names_is_no_wrapper(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"data": PAIRS}])
    assert read(path, columns={"messages": ["data"]})[0] == [{"data": PAIRS}]


def test_a_wrapper_may_be_larger_than_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "BLOCK_BYTES", 20)
    monkeypatch.setattr(documents, "MAX_RECORD_BYTES", 200)
    assert read(write_jsonl(tmp_path / "a.json", [{"data": PAIRS * 50}]))[0] == PAIRS * 50


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"train": PAIRS, "test": PAIRS}), r"several lists of records \(train, test\)"),
        (json.dumps({"data": PAIRS * 2})[:-9], "a, record 4: is not valid JSON"),
    ],
)
def test_a_wrapper_that_is_cut_or_has_several_lists_is_refused(text, words, tmp_path):
    with pytest.raises(PackerError, match=words):
        read(written(tmp_path / "a", text))


def test_a_broken_first_list_is_one_bad_line(tmp_path):
    (bad, good), _ = read(written(tmp_path / "a", f"{json.dumps(ONE)[:-9]}\n{json.dumps(TWO)}\n"))
    assert bad.reason == "malformed" and good == TWO


@pytest.mark.parametrize("name", ["data", "data.jsonl", "data.txt"])
@pytest.mark.parametrize(
    "start", ["{'prompt': 'a', 'answer': 'b'}", 'pt": "a", "answer": "b"}', "{prompt, answer}", "error: no, sorry"]
)
def test_broken_json_is_not_taken_for_csv(name, start, tmp_path):
    (bad, *good), _ = read(written(tmp_path / name, f"{start}\n{LINES}"))
    assert "is not valid JSON" in bad.detail and good == RECORDS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("```json", "at '```json'"),
        ("// note", "at '// note'"),
        ("{'a': 1}", "double quotes at \"'a': 1}\""),
        ('{"a": 1', "at the end"),
        (r'{"a": "cut \ud83d"}', r"half of a character.*cut \\ud83d"),
    ],
)
def test_the_text_at_a_fault_is_shown(line, words):
    with pytest.raises(InvalidRecord, match=words):
        parse_json(line.encode())


@pytest.mark.parametrize("inmost", ["", "1"])
def test_the_limit_on_depth_is_exact(inmost):
    assert parse_json(b"[" * 100 + inmost.encode() + b"]" * 100)
    with pytest.raises(InvalidRecord, match="more than 100 deep"):
        parse_json(b"[" * 101 + inmost.encode() + b"]" * 101)
