"""Reads `data.manifest`: a table of images, as a spreadsheet saves it."""

import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.data.decoding import IMAGE_SUFFIXES
from fedrobust.data.intake import Intake
from fedrobust.data.labels.label_file import Export
from fedrobust.data.labels.names import FileFinder
from fedrobust.data.labels.reading import read_labels
from fedrobust.data.listing import CALIBRATION, DEFAULT_CATEGORY, TEST, TRAIN, Entry, Labels, Listing
from fedrobust.data.pairing import contradicted_by, marks_a_defect
from fedrobust.data.sheets import Rows, readings

_REQUIRED = ("path", "label")
_SWALLOWED_ROW = re.compile(rf"\n(?=[^\n]*[,;\t])[^\n]*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_ONE_SITE = "site"
_VISA_COLUMNS = {"image": "path", "object": "category"}
_VISA_LABEL = "anomaly"
_OPTIONAL = ("site", "category", "group", "mask", "split")
_SPLITS = {"": "", TRAIN: TRAIN, CALIBRATION: CALIBRATION, "val": CALIBRATION, "validation": CALIBRATION, TEST: TEST}


def _below_header(rows: Rows) -> tuple[list[str], Rows] | None:
    for at, (_, row) in enumerate(rows):
        header = [cell.casefold() for cell in row]
        if "path" not in header and "site" not in header:
            header = [_VISA_COLUMNS.get(name, name) for name in header]
        if set(_REQUIRED) <= set(header):
            return header, [(line, row) for line, row in rows[at + 1 :] if any(row)]
    return None


def _table(path: Path) -> tuple[list[str], Rows, list[str]]:
    """The header, which is the first line with the required columns; the numbered rows below it; and other sheets."""
    for sheets in readings(path):
        found = {name: table for name, rows in sheets.items() if (table := _below_header(rows))}
        if found:
            require(len(found) == 1, f"{path}: its sheets {', '.join(found)} all list images; keep one")
            others = [name for name, rows in sheets.items() if name not in found and any(any(row) for _, row in rows)]
            return *found.popitem()[1], others
    raise FedRobustError(f"{path}: no line names the columns path, site, label, parted by commas, semicolons or tabs")


def _root(path: Path, first: str, finder: FileFinder) -> Path:
    """Paths start at the table's folder or, as in VisA, at the one above."""
    folder = path.absolute().parent
    with suppress(FedRobustError, RuntimeError):  # the row is named when it is read
        if not finder.find(folder, first) and finder.find(folder.parent, first):
            return folder.parent
    return folder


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


def _entry(cells: dict[str, str], folder: Path, labels: Labels, seen: dict[str, str], finder: FileFinder) -> Entry:
    def file(column: str) -> Path:
        found = finder.find(folder, cells[column])
        if not found:
            raise FedRobustError(f"its {column} {cells[column]!r} is not a file in or below {folder}")
        return found

    defective = labels.defective(cells["label"])
    split = cells.get("split", "").casefold()
    require(
        defective is not None,
        f"{unknown('label', cells['label'], [*labels.good, *labels.defect])}; "
        "or say what it means, in data.good_labels or data.defect_labels",
    )
    require(split in _SPLITS, unknown("split", split, filter(None, _SPLITS)))
    site = _name(cells, "site", seen) if "site" in cells else _ONE_SITE
    category = _name(cells, "category", seen) if "category" in cells else DEFAULT_CATEGORY
    mask = file("mask") if defective and cells.get("mask") else None
    if not defective and cells.get("mask"):
        label = finder.find(folder, cells["mask"])  # the cell may say "none"
        mask = label if label and marks_a_defect(label, file("path"), labels.is_good) else None
    group = cells.get("group", "").casefold()
    return Entry(file("path"), site, category, cells["label"], bool(defective), group, mask, _SPLITS[split])


def _with_contradictions(entries: list[Entry], labels: Labels, intake: Intake) -> list[Entry]:
    """Give a good photo the export that marks a defect on it, even if only other rows of its site name that file."""
    by_site = defaultdict[tuple[str, str], list[Entry]](list)
    for entry in entries:
        by_site[entry.site, entry.category].append(entry)
    contradicted = dict[Path, Path]()
    for own in by_site.values():
        exports = []
        for mask in {entry.mask for entry in own if entry.mask}:
            with intake.passing_over("that label is not used"):
                if isinstance(read_labels(mask), Export):
                    exports.append(mask)
        good = [entry.path for entry in own if not entry.defective]
        defective = [entry.path for entry in own if entry.defective]
        contradicted |= contradicted_by(exports, good, defective, labels.is_good, intake)
    return [replace(entry, mask=entry.mask or contradicted.get(entry.path)) for entry in entries]


def read_manifest(path: Path, labels: Labels, category: str = "", intake: Intake | None = None) -> Listing:
    """With `category`, only its rows are read."""
    intake = intake or Intake()
    require(path.is_file(), f"data.manifest: {path} is not a file")
    header, rows, other_sheets = _table(path)
    for line, row in rows:
        require(
            not any(_SWALLOWED_ROW.search(cell) for cell in row),
            f"{path}, line {line}: a quote further up is not closed, so the rows down to here are read as one cell",
        )
    require(rows, f"{path}: lists no image")
    if category and "category" in header:
        rows = [(line, row) for line, row in rows if row[header.index("category") :][:1] == [category]]
        require(rows, f"{path}: lists no image of {category}")
    first = "".join(rows[0][1][header.index("path") :][:1])
    finder = FileFinder()
    listing = Listing(_root(path, first, finder), labels)
    lines = dict[Path, int]()
    names = dict[str, str]()
    listing.notes += [
        f"{path}: its sheet {name} has no columns path and label, and is not read" for name in other_sheets
    ]
    if "site" not in header:
        listing.notes.append(f"{path}: has no column named site, so all its images are of one site")
        labels = Labels(labels.good, [*labels.defect, _VISA_LABEL])
    for column in (*_REQUIRED, *_OPTIONAL):
        require(header.count(column) <= 1, f"{path}: has the column {column!r} twice; keep one")
    others = [column for column in header if column and column not in (*_REQUIRED, *_OPTIONAL)]
    if others:
        listing.notes.append(
            f"{path}: the columns {', '.join(others)} are not read; the optional ones are {', '.join(_OPTIONAL)}"
        )
    needed = (*_REQUIRED, "site")
    used = [(at, c) for at, c in enumerate(header) if c in needed or any(row[at : at + 1] > [""] for _, row in rows)]

    def entry_of(line: int, row: list[str]) -> Entry:
        try:
            require(not any(row[len(header) :]), "has more cells than the header; put quotes round a name with a comma")
            cells = {column: "".join(row[at : at + 1]) for at, column in used}
            entry = _entry(cells, listing.root, labels, names, finder)
            first_line = lines.setdefault(entry.path, line)
            # A site that must not fail treats such a row as it does a copy.
            require(first_line == line or intake.must_not_fail, f"lists the image of line {first_line} again")
        except (FedRobustError, RuntimeError) as error:  # the latter for a `~name` that is nobody's home
            raise FedRobustError(f"{path}, line {line}: {error}") from None
        return entry

    for line, row in rows:
        with intake.passing_over():
            listing.entries.append(entry_of(line, row))
    intake.require_some(listing.entries, str(path))
    listing.entries = _with_contradictions(listing.entries, labels, intake)
    good = [entry for entry in listing.entries if not entry.defective]
    without = sum(not entry.group for entry in good)
    if 0 < without < len(good):
        listing.notes.append(
            f"{path}: {without} good images have no group; a merged cell counts for its first row only"
        )
    return listing
