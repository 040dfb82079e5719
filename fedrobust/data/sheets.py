"""The cells of a table as a spreadsheet saves it: a workbook, or text."""

import csv
import io
import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_limited
from fedrobust.core.limits import MAX_TABLE_BYTES, MAX_TABLE_ROWS, MAX_TABLE_VALUES

Rows = list[tuple[int, list[str]]]  # with their line numbers


def _text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _check_size(rows: int, cells: int, subject: str) -> None:
    require(rows <= MAX_TABLE_ROWS, f"{subject} is over the limit of {MAX_TABLE_ROWS:,} rows")
    require(cells <= MAX_TABLE_VALUES, f"{subject} is over the limit of {MAX_TABLE_VALUES:,} cells")


def _sheets(path: Path) -> dict[str, Rows]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require(size <= MAX_TABLE_BYTES, f"unpacked, it is over the limit of {MAX_TABLE_BYTES:,} bytes")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheets = dict[str, Rows]()
                rows = 0
                cells = 0
                for sheet in book:
                    sheet.reset_dimensions()  # a formatted sheet can claim a billion cells
                    sheets[sheet.title] = []
                    for line, row in enumerate(sheet.values, 1):
                        rows += any(cell is not None for cell in row)
                        cells += max(1, len(row))
                        _check_size(rows, cells, "it")
                        if row:
                            sheets[sheet.title].append((line, list(map(_text, row))))
                return sheets
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise several kinds
        raise FedRobustError(f"{path}: cannot be read as a workbook: {error}") from error


def readings(path: Path) -> Iterator[dict[str, Rows]]:
    """Each way to read the file, as rows by sheet. Text has one for each delimiter."""
    require(path.stat().st_size <= MAX_TABLE_BYTES, f"{path}: is over the limit of {MAX_TABLE_BYTES:,} bytes")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        yield _sheets(path)
        return
    require(path.suffix.lower() not in (".xls", ".ods"), f"{path}: save it as an .xlsx workbook, or as 'CSV UTF-8'")
    content = read_limited(path, MAX_TABLE_BYTES)
    lines = max(content.count(b"\n"), content.count(b"\r"))
    _check_size(lines, sum(map(content.count, (b",", b";", b"\t"))), f"{path}:")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise FedRobustError(f"{path}: is not UTF-8 text; save it as 'CSV UTF-8', or as an .xlsx workbook") from None
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            yield {"": [(reader.line_num, list(map(_text, row))) for row in reader]}
        except csv.Error as error:
            raise FedRobustError(f"{path}, line {reader.line_num}: {error}") from error
