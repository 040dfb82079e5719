"""Reads YOLO's text: one file for each photo, and one line for each shape.

A line has the number of a class, and then a box (centre and size) or the corners of a polygon or a turned box, all as
shares of the photo's width and height. A confidence may follow.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import parse_yaml, read_limited
from fedrobust.core.limits import MAX_SETTINGS_BYTES
from fedrobust.core.schema import validate
from fedrobust.data.labels.label_file import LabelledImage, Sidecar
from fedrobust.data.labels.shapes import MOST_POINTS, MOST_SHAPES, Polygon, box_corners
from fedrobust.data.labels.text import opening, read_lines

_NAMES_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml", "data.yml", "dataset.yaml")
_FOLDERS_ABOVE = 4  # in which class names are looked for, from the label's own
_LABELS_FOLDER = "labels"
_SAMPLE_LINES = 20
_OVERHANG = 0.5  # the share by which a turned box may stick out of its photo
_CLASS_NUMBER = re.compile(r"[0-9]{1,5}(\.0*)?")
_NO_SHAPE = "is not a class number followed by a box of four numbers, or by the corners of a polygon"


class _DataSet(BaseModel):
    names: list[str] | dict[int, str] = []


def _numbers(words: list[str]) -> np.ndarray | None:
    """What follows the class number, if the line has one and at least four more numbers."""
    if len(words) < 5 or not _CLASS_NUMBER.fullmatch(words[0]):
        return None
    try:
        return np.array(words[1:], float)
    except ValueError:
        return None


def _are_shares(values: np.ndarray) -> bool:
    return bool(values.min() >= -_OVERHANG and values.max() <= 1 + _OVERHANG)


def is_yolo(path: Path) -> bool:
    """Whether at least half of its first lines are shapes, which those of a readme or a log are not.

    In a folder of labels, numbers of any size count, so that pixels in place of shares are refused and not passed over.
    """
    lines = [line for line in opening(path).splitlines() if line.strip()][:_SAMPLE_LINES]
    in_labels_folder = path.parent.name.casefold() == _LABELS_FOLDER
    starts = [_numbers(line.split()[:5]) for line in lines]
    shape_count = sum(values is not None and (in_labels_folder or _are_shares(values)) for values in starts)
    return 2 * shape_count >= len(lines)


@lru_cache(maxsize=32)
def _read_class_names(path: Path, _stamp: object) -> dict[int, str]:
    if path.suffix not in (".yaml", ".yml"):
        return {number: line.strip() for number, line in enumerate(read_lines(path)) if line.strip()}
    content = parse_yaml(read_limited(path, MAX_SETTINGS_BYTES), path)
    names = validate(_DataSet, content if isinstance(content, dict) else {}, path).names
    return names if isinstance(names, dict) else dict(enumerate(names))


def _class_names(label: Path) -> tuple[dict[int, str], Path | None]:
    """The names in the nearest file that lists any, and that file."""
    for folder in label.absolute().parents[:_FOLDERS_ABOVE]:
        for path in (folder / name for name in _NAMES_FILES):
            names = _read_class_names(path, path.stat().st_mtime_ns) if path.is_file() else {}
            if names:
                return names, path
    return {}, None


def _shape(line: str, class_names: Mapping[int, str], names_file: Path | None) -> Polygon:
    words = line.split(maxsplit=2 * MOST_POINTS + 2)
    require(len(words) <= 2 * MOST_POINTS + 2, f"is over the limit of {MOST_POINTS:,} points")
    values = _numbers(words)
    if values is None:
        raise FedRobustError(_NO_SHAPE)
    require(_are_shares(values), "its numbers must be shares of the photo's size, from 0 to 1, and not pixels")
    number = int(float(words[0]))
    require(not class_names or number in class_names, f"its class {number} is not in {names_file}")
    name = class_names.get(number, str(number))
    pairs = values[: len(values) // 2 * 2].reshape(-1, 2)  # an odd number at the end is the confidence
    if len(pairs) > 2:
        return Polygon(name, pairs)
    centre, size = pairs
    return Polygon(name, box_corners(*(centre - size / 2), *(centre + size / 2)))


def read_yolo(path: Path) -> Sidecar:
    lines = {number: line for number, line in enumerate(read_lines(path), 1) if line.strip()}
    require(len(lines) <= MOST_SHAPES, f"{path}: is over the limit of {MOST_SHAPES:,} shapes")
    class_names, names_file = _class_names(path)
    shapes = []
    for number, line in lines.items():
        try:
            shapes.append(_shape(line, class_names, names_file))
        except FedRobustError as error:
            raise FedRobustError(f"{path}, line {number}: {error}") from None
    return Sidecar(LabelledImage("", None, shapes, is_relative=True), names_file)
