"""CSV, TSV and workbooks: rows of text cells, below a header that names them.

openpyxl reads .xlsx, and calamine the other workbooks. calamine alone would not do: it knows no number formats, and
holds each empty cell up to the last filled one.
"""

import csv
import datetime
import pickle
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from packer.errors import InvalidRecord, PackerError, plural
from packer.json_text import MAX_RECORD_BYTES
from packer.read.files import Part
from packer.read.portions import (
    PORTION_BYTES,
    Portion,
    RawRecord,
    Reading,
    TextFile,
    encoding_of,
    gathered,
    record_of_row,
    require_distinct,
)
from packer.read.splits import choose, files_by_name

Row = tuple[int, list[str]]  # its line in the file or its number in the sheet, and its cells
Cells = dict[int, dict[int, str]]  # the filled ones of a sheet, by row and column, which count from 1
Sheet = tuple[str, bool, list[Row]]  # its title, whether it is visible, and its filled rows

TOP_ROWS = 100  # the header is looked for among these
NO_VALUE = "\0no value"  # stands for a cell of a workbook that has an error, or a formula with no result
SEPARATORS = ",;\t|"
RARE_SEPARATORS = ":^~#\x01\x1f，；"  # these are common in text too, so they count only between known names
DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's first line, which may name any other
WELL_QUOTED = re.compile(r'[^"]*|"([^"]|"")*+"')
# Such as 000, #,##0.00, 0% and $0.00, once the quotes and backslashes are gone.
PLAIN_FORMAT = re.compile(r"([$€£¥]?)(#,##0|0+)(?:\.(0+))?(%| ?[$€£¥]|)")


def _sheet_portions(rows: Iterator[Row], name: str, reading: Reading) -> Iterator[Portion]:
    if not (top := list(islice(rows, TOP_ROWS))):
        return
    index = _header_index(top, reading)
    header_line, header = top[index]
    named = _filled_columns(header)
    for line, cells in top[:index]:
        # The later row may be data that happens to hold known names.
        if len(columns := _filled_columns(cells)) >= min(2, len(named)) and columns[-1] >= named[-1]:
            raise PackerError(
                f"{name}:{line}: this row may be the header, and so may row {header_line}.",
                "If this one is, name its columns with --column. If not, remove the rows above the header.",
            )
    if index:
        above = plural(index, "row")
        reading.warnings.append(f"{name}:{header_line}: is the header, so the text above it ({above}) was not read.")
    names = [cell.strip().strip("\ufeff") for cell in header]
    require_distinct(names, f"{name}:{header_line}")
    # Some programs end every row with a separator. In a single row, an empty cell too many is a cell that slipped.
    most_cells = max(len(names), min((len(cells) for _, cells in top[index + 1 :]), default=0))
    repeats = 0  # of the header, in files that were joined with `cat`
    for some in gathered(chain(top[index + 1 :], rows), lambda row: sum(map(len, row[1])) + len(row[1]), PORTION_BYTES):
        data = [(line, cells) for line, cells in some if [cells[0].lstrip("\ufeff"), *cells[1:]] != header]
        repeats += len(some) - len(data)
        yield Portion(name, some[0][0], some[-1][0], pickle.dumps((names, most_cells, data), 5), _parse_rows)
    if repeats:
        reading.warnings.append(f"{name}: packer skipped {plural(repeats, 'repeat')} of the header.")


def _header_index(top: list[Row], reading: Reading) -> int:
    """The first row of several cells, if it has a known name. A later row needs two, since one might be data."""
    known = [reading.count_known(cells) for _, cells in top]
    wide = [index for index, (_, cells) in enumerate(top) if len(_filled_columns(cells)) > 1]
    for index in wide:
        if known[index] > 1 or (known[index] and index == wide[0]):
            return index
    # A known name by itself heads a table of one column.
    return next((index for index in range(len(top)) if known[index] or index in wide), 0)


def _filled_columns(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.strip()]


def _parse_rows(portion: Portion) -> Iterator[RawRecord]:
    names, most_cells, rows = pickle.loads(portion.data)
    value_of = partial(_value_of, names, _filled_columns(names)[-1] + 1 if any(names) else 0, most_cells)
    return (record_of_row(portion.source, line, value_of, cells) for line, cells in rows)


def _value_of(names: list[str], least_cells: int, most_cells: int, cells: list[str]) -> dict:
    if NO_VALUE in cells:
        detail = f"column {cells.index(NO_VALUE) + 1} holds an error such as #N/A, or a formula with no saved result."
        raise InvalidRecord("malformed", detail, "Fix or clear the cell, and save the workbook in a spreadsheet")
    if not least_cells <= len(cells) <= most_cells or any(map(str.strip, cells[len(names) :])):
        raise InvalidRecord(
            "malformed",
            f"the row has {plural(len(cells), 'cell')}, but the header has {len(names)}. "
            f"It starts with {cells[0][:30]!r}.",
            "Give it a cell for each column, with quotes around any that holds a separator or a line break",
        )
    numbered = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in numbered if name or cell.strip()}


def csv_portions(file: TextFile, reading: Reading) -> Iterator[Portion]:
    encoding = encoding_of(file, reading, may_guess=True)
    dialect = dialect_and_header(next(file.blocks(encoding), b""), reading)[0] | {"strict": True}
    if dialect["delimiter"] == "\t" and _quotes_are_text(file.lines(encoding)):
        dialect["quoting"] = csv.QUOTE_NONE
    return _sheet_portions(_csv_rows(file.lines(encoding), dialect, file.name), file.name, reading)


def dialect_and_header(head: bytes, reading: Reading) -> tuple[dict[str, Any], list[str]]:
    """The separator is the one that gives a header of known names, or else rows as wide as their header."""
    lines = [line.decode(errors="replace") for line in head.splitlines(keepends=True)]
    declared = DECLARED.fullmatch(lines[0]) if lines else None
    choices = []
    for separator in declared[1] if declared else SEPARATORS + RARE_SEPARATORS:
        top: list[Row] = []
        with suppress(PackerError):  # the head may end inside a cell
            top.extend(islice(_csv_rows(lines, {"delimiter": separator}, ""), TOP_ROWS))
        header, *data = [cells for _, cells in top[_header_index(top, reading) :]] if top else [[]]
        ragged = sum(len(cells) != len(header) for cells in data) / (len(data) + 1)
        known, is_usual = reading.count_known(header), separator in SEPARATORS
        if not (is_usual or declared or (known > 1 and ragged < 0.1)):
            continue
        # In `a, "b, c"` the space belongs to the separator, if it does in the header.
        has_spaces = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        merit = (min(known, 2), is_usual, len(header) > 1, -ragged, len(header))
        choices.append((merit, {"delimiter": separator, "skipinitialspace": has_spaces}, header))
    return max(choices, key=lambda choice: choice[0])[1:]


def _quotes_are_text(lines: Iterator[str]) -> bool:
    """Many programs write TSV with no quoting. Then no row spans lines, and quotes stand where quoting puts none."""
    tabs, has_bare_quote = 0, False
    for line in lines:
        cells = line.rstrip("\r\n").split("\t")
        tabs = tabs or len(cells) - 1  # a title may come first
        if line.strip() and len(cells) - 1 != tabs:
            return False
        if tabs and not has_bare_quote and '"' in line:
            has_bare_quote = not all(map(WELL_QUOTED.fullmatch, cells))
    return has_bare_quote


def _csv_rows(lines: Iterable[str], dialect: dict[str, Any], name: str) -> Iterator[Row]:
    """Those that are filled."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader = csv.reader(lines, **dialect)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (start == 1 and DECLARED.fullmatch(dialect["delimiter"].join(cells))):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise PackerError(
            f"{name}:{start}: the row has a broken quote ({error}, on line {reader.line_num:,}).",
            'Put the whole cell in quotes, and write each quote inside it twice: "Say ""hi"" now". '
            "--skip-invalid cannot find the row after a broken quote.",
        ) from None


def workbook_portions(path: str, name: str, part: Part, reading: Reading) -> Iterator[Portion]:
    try:
        with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
            is_xlsx = zipfile.is_zipfile(file) and "xl/workbook.xml" in zipfile.ZipFile(file).namelist()
            book = list(_with_openpyxl(file) if is_xlsx else _with_calamine(file))
    except Exception as error:  # openpyxl has no error class of its own
        way_out = "Save it again as .xlsx, with no password."
        raise PackerError(f"{name}: is not a workbook that packer can read ({error}).", way_out) from None
    sheets = {title: rows for title, _, rows in book if rows}
    if part.subset is not None:
        titles = [choose(name, "subset", sheets, part.subset, reading.warnings)]
    else:  # beside the data, a workbook often has a sheet of notes or of sums
        visible = [title for title, is_visible, rows in book if is_visible and rows]
        titles = [title for title in visible if _has_known_names(sheets[title][:TOP_ROWS], reading)] or visible
        if others := [title for title in sheets if title not in titles]:
            reading.warnings.append(
                f"{name}: packer skipped {plural(len(others), 'sheet')}, hidden or with no column that it knows: "
                f"{', '.join(others)}. To read one, name the workbook itself and pass --subset."
            )
    for title in files_by_name(name, titles, Part(part.split), reading.warnings):
        yield from _sheet_portions(iter(sheets[title]), name if len(book) == 1 else f"{name}#{title}", reading)


def _has_known_names(top: list[Row], reading: Reading) -> bool:
    return reading.count_known(top[_header_index(top, reading)][1]) > 0


def _with_openpyxl(file: IO[bytes]) -> Iterator[Sheet]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    results = None
    for sheet in openpyxl.load_workbook(file, keep_links=False).worksheets:
        cells: Cells = defaultdict(dict)
        for (row, column), cell in sheet._cells.items():  # the public ways would make a cell of every empty place
            if cell.data_type == "f":
                results = results or openpyxl.load_workbook(file, keep_links=False, data_only=True)
                cell = results[sheet.title].cell(row, column)
                if cell.value is None and cell.data_type != "str":  # as opposed to a result that is an empty text
                    cell.data_type = "e"
            if cell.data_type == "e":
                cells[row][column] = NO_VALUE
            elif cell.value is not None:
                cells[row][column] = unescape(cell_text(cell.value, cell.number_format))
        merged = [(area.min_col, area.min_row, area.max_row) for area in sheet.merged_cells.ranges]
        yield sheet.title, sheet.sheet_state == "visible", _filled_rows(cells, merged)


def _with_calamine(file: IO[bytes]) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

    is_ods = zipfile.is_zipfile(file) and "content.xml" in zipfile.ZipFile(file).namelist()
    if is_ods and re.search(rb'number-rows-spanned="(?!1")', zipfile.ZipFile(file).read("content.xml")):
        raise ValueError("it is an .ods file with cells that are merged over several rows")
    file.seek(0)
    book = CalamineWorkbook.from_filelike(file)  # given a path, calamine would go by its suffix
    for about in book.sheets_metadata:
        sheet: Any = book.get_sheet_by_name(about.name, load_merged_cells=not is_ods)
        cells: Cells = defaultdict(dict)
        for row, values in enumerate(sheet.to_python(skip_empty_area=False, preserve_errors=True), 1):
            for column, value in enumerate(values, 1):
                if value != "":
                    cells[row][column] = NO_VALUE if isinstance(value, CellError) else cell_text(value)
        areas = [] if is_ods else sheet.merged_cell_ranges
        merged = [(left + 1, top + 1, bottom + 1) for (top, left), (bottom, _) in areas]
        yield about.name, about.visible == SheetVisibleEnum.Visible, _filled_rows(cells, merged)


def _filled_rows(cells: Cells, merged: list[tuple[int, int, int]]) -> list[Row]:
    """A cell that is merged, in one column from a first row to a last, stands in each of those rows."""
    rows = {row: its for row, its in sorted(cells.items()) if any(map(str.strip, its.values()))}
    for column, first, last in merged:
        for row in filter(rows.__contains__, range(first + 1, last + 1)):
            rows[row][column] = cells[first].get(column, "")
    filled = {column for its in rows.values() for column in its}
    columns = sorted(filled.union(range(1, min(max(filled, default=0), 100))))  # a stray cell may be 16,000 columns off
    return [(row, [its.get(column, "") for column in columns]) for row, its in rows.items()]


def cell_text(value: Any, code: str = "General") -> str:
    """A number in a plain format is as an English Excel shows it. Any other gives its value, and a date is ISO."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    plain = f"{value:.15g}".upper()  # Excel shows 15 digits, so 0.1 + 0.2 is 0.3
    match = PLAIN_FORMAT.fullmatch(re.sub(r'["\\](?!%)', "", code))
    number = Decimal(plain)
    if not match or not number.is_finite():
        return str(value) if isinstance(value, int) else plain
    before, whole, places, after = match.groups("")
    if after == "%":
        number *= 100
    rounded = abs(number).quantize(Decimal(1).scaleb(-len(places)), context=Context(1000, ROUND_HALF_UP))
    digits, point, decimals = format(rounded, ",f" if "," in whole else "f").partition(".")
    sign = "-" if number < 0 and rounded else ""
    return f"{sign}{before}{digits.zfill(whole.count('0'))}{point}{decimals}{after}"
