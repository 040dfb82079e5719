"""Reads `data.manifest`: a table of images, as a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.data.listing import CALIBRATION, DEFAULT_CATEGORY, TEST, TRAIN, Entry, Labels, Listing

_REQUIRED = ("path", "site", "label")
_OPTIONAL = ("category", "group", "mask", "split")
_SPLITS = {"": "", TRAIN: TRAIN, CALIBRATION: CALIBRATION, "val": CALIBRATION, "validation": CALIBRATION, TEST: TEST}


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, which is the first line with the required columns, and the numbered rows below it."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise FedRobustError(f"{path}: is not UTF-8 text; save it as 'CSV UTF-8'") from None
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise FedRobustError(f"{path}, line {reader.line_num}: {error}") from error
        for at, (_, row) in enumerate(rows):
            if set(_REQUIRED) <= set(header := [cell.casefold() for cell in row]):
                return header, [(line, row) for line, row in rows[at + 1 :] if any(row)]
    raise FedRobustError(
        f"{path}: no line names the columns {', '.join(_REQUIRED)}, parted by commas, semicolons or tabs"
    )


def _name(cells: dict[str, str], column: str, seen: dict[str, str]) -> str:
    """A site's or category's name, which becomes that of a folder."""
    name = unicodedata.normalize("NFC", " ".join(cells[column].split()))
    require(name, f"its {column} is empty")
    require(
        not re.search(r"^\.|[/\\\x00]", name) and len(name.encode()) <= 200,
        f"the {column} {name[:60]!r} cannot name a folder: it starts with a dot, holds a slash or is too long",
    )
    first = seen.setdefault(f"{column} {name.casefold()}", name)
    require(first == name, f"the {column} {name!r} is spelt {first!r} further up; use one spelling")
    return name


def _entry(cells: dict[str, str], folder: Path, labels: Labels, seen: dict[str, str]) -> Entry:
    def file(column: str) -> Path:
        found = Path(os.path.normpath(folder / Path(cells[column].replace("\\", "/")).expanduser()))
        require(os.path.isfile(found), f"its {column} {cells[column]!r} is not a file in or below {folder}")  # noqa: PTH113
        return found

    defective, split = labels.defective(cells["label"]), cells.get("split", "").casefold()
    require(
        defective is not None,
        f"{unknown('label', cells['label'], [*labels.good, *labels.defect])}; "
        "or say what it means, in data.good_labels or data.defect_labels",
    )
    require(split in _SPLITS, unknown("split", split, filter(None, _SPLITS)))
    site = _name(cells, "site", seen)
    category = _name(cells, "category", seen) if "category" in cells else DEFAULT_CATEGORY
    mask = file("mask") if defective and cells.get("mask") else None
    group = cells.get("group", "").casefold()
    return Entry(file("path"), site, category, cells["label"], bool(defective), group, mask, _SPLITS[split])


def read_manifest(path: Path, labels: Labels) -> Listing:
    require(path.is_file(), f"data.manifest: {path} is not a file")
    header, rows = _table(path)
    require(rows, f"{path}: lists no image")
    listing, lines, names = Listing(path.absolute().parent), dict[Path, int](), dict[str, str]()
    for column in (*_REQUIRED, *_OPTIONAL):
        require(header.count(column) <= 1, f"{path}: has the column {column!r} twice; keep one")
    if others := [column for column in header if column and column not in (*_REQUIRED, *_OPTIONAL)]:
        listing.notes.append(
            f"{path}: the columns {', '.join(others)} are not read; the optional ones are {', '.join(_OPTIONAL)}"
        )
    used = [(at, c) for at, c in enumerate(header) if c in _REQUIRED or any(row[at : at + 1] > [""] for _, row in rows)]
    for line, row in rows:
        try:
            require(not any(row[len(header) :]), "has more cells than the header; put quotes round a name with a comma")
            entry = _entry({column: "".join(row[at : at + 1]) for at, column in used}, listing.root, labels, names)
            require(lines.setdefault(entry.path, line) == line, f"lists the image of line {lines[entry.path]} again")
        except (FedRobustError, RuntimeError) as error:  # the latter for a `~name` that is nobody's home
            raise FedRobustError(f"{path}, line {line}: {error}") from None
        listing.entries.append(entry)
    return listing
