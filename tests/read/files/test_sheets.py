"""CSV, TSV and Excel as people save them."""

import csv
import gzip
import io
import re
import tracemalloc
import zipfile
from datetime import date, datetime, time

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packer import PackerError
from packer.read import portions
from packer.read.sheets import cell_text
from tests.read.files.support import read, read_records, written

HEADER = ["question", "answer"]
ROWS = [["Which agent?", "007"], ['Say "é", twice;\tnow', "é,\r\n\n é "], ["NA", ""], ["1,5", "=1+1"]]


def as_csv(rows, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def as_records(rows, header=HEADER):
    return [dict(zip(header, row, strict=True)) for row in rows]


TEXT = as_csv([HEADER, *ROWS])
FORMS = {
    **{f"separator {separator!r}": as_csv([HEADER, *ROWS], separator) for separator in ",;\t|:^"},
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "all in quotes": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "cr": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "declared separator": "sep=!\r\n" + as_csv([HEADER, *ROWS], "!"),
    "empty rows": as_csv([[], ["", ""], HEADER, [" ", ""], *ROWS, [], ["", ""]]),
    "empty columns": as_csv([["", a, "", b, "", ""] for a, b in [HEADER, *ROWS]], ";"),
    "a separator after each row": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "spaces in the header": as_csv([[" question ", "answer "], *ROWS]),
    "gzip": gzip.compress(TEXT.encode()),
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", ["DATA.CSV", "data"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_cells_as_they_stand(form, name, tmp_path):
    assert read(written(tmp_path / name, FORMS[form])) == (as_records(ROWS), "")


cells = st.text('ab ,;\t"\r\né\u2028', max_size=6)


@given(st.lists(st.tuples(cells.filter(str.strip), cells), max_size=6), st.sampled_from(",;\t|"), st.integers(20, 60))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, block):
    path = written(tmp_path_factory.getbasetemp() / "written.csv", as_csv([HEADER, *rows], separator))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "BLOCK_BYTES", block)
        assert read(path) == (as_records(rows), "")


@pytest.mark.parametrize("title", ["Quiz", "Quiz;", "Quiz, part 1\n\nMade by Ann", "[Draft] Quiz", "Question"])
def test_a_title_is_passed_over_with_a_warning(title, tmp_path):
    records, warnings = read_records(written(tmp_path / "a.csv", f'{title}\nQuestion;ANSWER\n"a\nb";7,14\n\nc;d\n'))
    line = title.count("\n") + 2
    assert [(record.line - line, record.value) for record in records] == [
        (1, {"Question": "a\nb", "ANSWER": "7,14"}),
        (4, {"Question": "c", "ANSWER": "d"}),
    ]
    assert f"a.csv:{line}: is the header" in warnings


def test_the_fields_of_column_flags_find_the_header(tmp_path):
    path = written(tmp_path / "a.csv", "Made by,Ann\nq,resp,n\nWhat is it?,input,1\n")
    values, _ = read(path, columns={"prompt": ["q"], "completion": ["resp"]})
    assert values == [{"q": "What is it?", "resp": "input", "n": "1"}]


def test_a_known_name_in_a_table_of_one_column_is_not_taken_for_its_header(tmp_path):
    with pytest.raises(PackerError, match="this row may be the header"):
        read(path := written(tmp_path / "a.csv", "word\nhot\ntext\nbig\n"))
    assert read(path, columns={"text": ["word"]})[0] == [{"word": word} for word in ("hot", "text", "big")]


@pytest.mark.parametrize("index", ["", ","])
def test_a_row_of_known_names_is_never_taken_for_the_header_of_other_rows(index, tmp_path):
    rows = [["hot", "cold"], HEADER, ["big", "small"]]
    body = "".join(f"{index}{a},{b}\n" for a, b in rows)
    path = written(tmp_path / "a.csv", f"{index}word,opposite\n{body}")
    with pytest.raises(PackerError, match=r"csv:1: this row may be the header, and so may row 3.\n.*--column"):
        read(path)
    columns = {"prompt": ["word"], "completion": ["opposite"]}
    assert read(path, columns=columns) == (as_records(rows, ["word", "opposite"]), "")
    assert read(written(path, f"{index}user,assistant\n{body}")) == (as_records(rows, ["user", "assistant"]), "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text\nOne, two; three.\nFour\n", [{"text": "One, two; three."}, {"text": "Four"}]),
        ('text\n"One, two"\n', [{"text": "One, two"}]),
        ('a, b\nx, "y, z"\n', [{"a": "x", "b": "y, z"}]),
        (
            'a\tb\n"Hi" he said\t"Bye"\n"open\t5" wide\n',
            as_records([['"Hi" he said', '"Bye"'], ['"open', '5" wide']], "ab"),
        ),
        ("Question Text,Answer Text\nA b,c d e\n", [{"Question Text": "A b", "Answer Text": "c d e"}]),
        ("Quiz\n" * 6 + "question^answer\nHi, you^Hello\n", as_records([["Hi, you", "Hello"]])),
        ("text\nSystem: User: Hi\nBye\n", [{"text": "System: User: Hi"}, {"text": "Bye"}]),
        ("Text\ntext,id\nHi,1\n", [{"text": "Hi", "id": "1"}]),
        (",a,b\n0,x,y\n", [{"column 1": "0", "a": "x", "b": "y"}]),
        ("a,b\nx,y\n\ufeffa,b\nz,w\n", as_records(["xy", "zw"], "ab")),
        (f"a,b\nx,{'y' * 3_000_000}\n", [{"a": "x", "b": "y" * 3_000_000}]),
    ],
    ids=[
        "one column",
        "one quoted column",
        "spaces",
        "no quoting",
        "long names",
        "rare",
        "known names in a cell",
        "a known name as the title",
        "index",
        "joined files",
        "long cell",
    ],
)
def test_odd_but_clear_files_are_read(text, expected, tmp_path):
    assert read(written(tmp_path / "a.csv", text))[0] == expected


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("cp1252", ["Où?", "Café"]),
        ("cp1252", ["It’s “fine” – 5 €", "¿Qué año? Größe"]),
        ("cp1250", ["Cześć", "Dziękuję, wszystko było w porządku."]),
        ("cp1250", ["Milyen az idő?", "Hűvös és felhős."]),
        ("cp1251", ["Привет", "Как у тебя дела?"]),
        ("gb18030", ["说一种金属。", "锌是一种金属。"]),
        ("cp950", ["你好嗎？", "我很好，謝謝你的關心。"]),
        ("shift_jis", ["元気ですか。", "はい、表のソフトです。"]),
        ("cp949", ["안녕하세요", "만나서 반갑습니다"]),
    ],
)
def test_a_code_page_is_guessed_with_a_warning(encoding, row, tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "BLOCK_BYTES", 51)
    rows = [["plain", "ASCII"]] * 20 + [row]
    values, warnings = read(written(tmp_path / "a.csv", as_csv([HEADER, *rows]).encode(encoding)))
    assert values == as_records(rows) and "--encoding" in warnings and row[0] in warnings


def test_one_byte_tells_no_encoding(tmp_path):
    with pytest.raises(PackerError, match="--encoding cp1252"):
        read(path := written(tmp_path / "a.csv", "a,b\nIt’s,fine".encode("cp1252")))
    assert read(path, encoding="cp1252") == ([{"a": "It’s", "b": "fine"}], "")


def test_encoding_overrules_the_guess_and_leaves_unicode_alone(tmp_path):
    record = {"question": "¿ő?", "answer": "ű"}
    written(tmp_path / "a.csv", "question,answer\nű,ő".encode("cp852"))
    written(tmp_path / "b.jsonl", '{"question": "x", "answer": "ő"}'.encode("cp852"))
    for name, encoding in (("c.csv", "utf-8"), ("d.csv", "utf-16")):
        written(tmp_path / name, as_csv([record, record.values()]).encode(encoding))
    assert read(tmp_path, encoding="cp852") == ([*as_records(["űő", "xő"]), record, record], "")


def test_a_stray_byte_in_utf8_spoils_only_its_row(tmp_path):
    (good, bad), warnings = read(written(tmp_path / "a.csv", "a,b\né,你好\n".encode() + b"x,\xe9\n"))
    assert (good, bad.reason, warnings) == ({"a": "é", "b": "你好"}, "not_text", "")


@pytest.mark.parametrize(
    ("row", "words"), [("Hi, you,Hello", "has 3 cells"), ("Hi, you,", "has 3 cells"), ("Hi", "has 1 cell,")]
)
def test_a_ragged_row_is_invalid(row, words, tmp_path):
    (_, bad, good), _ = read_records(written(tmp_path / "a.csv", f'question,answer\n"a\nb",c\n{row}\nd,e\n'))
    assert bad.line == 4 and words in bad.value.detail and good.value == {"question": "d", "answer": "e"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('a,b\nx,y\nx,"open\nx,y\n', r"csv:3: the row has a broken quote \(unexpected end"),
        ('a,b\nx,"open\nx,y\nx,"y"\n', r"csv:2: .* on line 4"),
        ('a,b\nx,"Say \\"hi\\""\n', r"csv:2: the row has a broken quote"),
        ("\na,b,a\n1,2,3\n", r"csv:2: .* more than one column called `a`"),
    ],
)
def test_a_broken_file_stops_the_run_at_its_line(text, words, tmp_path):
    with pytest.raises(PackerError, match=words):
        read(written(tmp_path / "a.csv", text))


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_gives_its_cells_as_shown_and_its_row_numbers(tmp_path):
    values = [7, 0.1 + 0.2, 0.25, True, date(2024, 1, 2), " 007\nNA "]
    book = workbook(Quiz=[[], [None, "Title"], [None, *HEADER], [], *([None, "Q", value] for value in values)])
    for cell, code in {"C5": "000", "C7": "0%", "C9": "dd.mm.yyyy"}.items():
        book.active[cell].number_format = code
    book.active.merge_cells("B5:B7")
    book.save(tmp_path / "book")
    records, warnings = read_records(tmp_path / "book")
    expected = [["Q", text] for text in ("007", "0.3", "25%", "TRUE", "2024-01-02", " 007\nNA ")]
    assert [(record.line, record.value) for record in records] == list(enumerate(as_records(expected), 5))
    assert warnings == f"{tmp_path}/book:3: is the header, so the text above it (1 row) was not read."


def edited(path, old, new):
    with zipfile.ZipFile(path) as book:
        files = {name: book.read(name) for name in book.namelist()}
    assert any(old in content for content in files.values())
    with zipfile.ZipFile(path, "w") as book:
        for name, content in files.items():
            book.writestr(name, content.replace(old, new))


def test_a_formula_gives_its_result_and_a_cell_with_no_value_spoils_its_row(tmp_path):
    workbook(Quiz=[HEADER, ["Q", "=1+1"], ["Q", "=2+2"], ["#N/A", "A"], ["Q", "a_x000D_"]]).save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as book:
        formula = re.search(rb"<f>1\+1</f>.*?</c>", book.read("xl/worksheets/sheet1.xml"))[0]
    edited(tmp_path / "a.xlsx", formula, b"<f>1+1</f><v>2</v></c>")
    (saved, unsaved, error, escaped), _ = read(tmp_path / "a.xlsx")
    assert [saved, escaped] == as_records([["Q", "2"], ["Q", "a\r"]])
    assert "column 2 holds an error" in unsaved.detail and "column 1 holds an error" in error.detail


def test_a_stray_cell_in_the_last_corner_costs_no_memory(tmp_path):
    book = workbook(Quiz=[HEADER, ["Q", "A"]])
    book.active["XFD1048576"] = "x"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    records, _ = read_records(tmp_path / "a.xlsx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [record.line for record in records] == [2, 1 << 20] and peak < 20 << 20


def test_all_sheets_of_data_are_read_and_the_others_are_named(tmp_path):
    sheets = {title: [HEADER, [title, "A"]] for title in ("One", "Two", "Old", "Test")}
    book = workbook(Notes=[["Read", "me"], ["first", "please"]], Empty=[], **sheets)
    book["Old"].sheet_state = "hidden"
    book.save(path := tmp_path / "a.xlsx")
    records, warnings = read_records(path)
    assert [record.source for record in records] == [f"{path}#One", f"{path}#Two"]
    assert all(words in warnings for words in ("knows: Notes, Old", "not test"))
    assert read(path, subset="Old") == (as_records([["Old", "A"]]), "")
    assert read(path, split="test")[0] == read(tmp_path, split="test")[0] == as_records([["Test", "A"]])
    workbook(Test=sheets["Test"], Sheet2=[]).save(path)
    assert read(path) == (as_records([["Test", "A"]]), "")


def test_an_opendocument_sheet_is_read_unless_it_has_merged_rows(tmp_path):
    cells = [f'<table:table-cell office:value-type="string"><text:p>{x}</text:p></table:table-cell>' for x in "abc"]
    number = '<table:table-cell office:value-type="float" office:value="7"/>'
    rows = "".join(f"<table:table-row>{row}</table:table-row>" for row in (cells[0] + cells[1], cells[2] + number))
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="One">{rows}</table:table>')
    assert read(tmp_path / "a.ods") == ([{"a": "c", "b": "7"}], "")
    edited(tmp_path / "a.ods", b'"float"', b'"float" table:number-rows-spanned="2"')
    with pytest.raises(PackerError, match="merged over several rows"):
        read(tmp_path / "a.ods")


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (42.0, "General", "42"),
        (2.675, "0.00", "2.68"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0_);[Red]\\(#,##0\\)", "-1234.5"),
        (0.1234, "0.0%", "12.3%"),
        (5, '0.0\\ "€"', "5.0 €"),
        (5, '0"%"', "5"),
        (1.5, "# ?/?", "1.5"),
        (datetime(2024, 1, 2), "d\\ mmm\\ yy;@", "2024-01-02"),
        (datetime(2024, 1, 2, 14, 30), "yyyy-mm-dd hh.mm", "2024-01-02 14:30:00"),
        (time(14, 30), "hh.mm", "14:30:00"),
    ],
)
def test_a_plain_format_is_applied_and_any_other_gives_the_value(value, code, text):
    assert cell_text(value, code) == text
