"""A site's own copy of its line's marks, so that none is lost when the line's record is archived."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from fedrobust.core.files import copy_file
from fedrobust.core.stored import Stored
from fedrobust.line.marks import Mark

_MARKS_FILE = "marks.json"


class _KeptMarks(Stored):
    """A mark's `path` is the name of its image in the same folder."""

    marks: list[Mark] = Field(default_factory=list)


def with_kept_marks(folder: Path, marks: Sequence[Mark]) -> list[Mark]:
    """These marks, which are kept from now on, and the kept ones on any other image."""
    path = folder / _MARKS_FILE
    before = _KeptMarks.read(path).marks if path.exists() else []
    by_image = {mark.sha256: mark for mark in before}
    for mark in marks:
        image = by_image[mark.sha256].path if mark.sha256 in by_image else None
        if mark.path and not image:
            image = Path(Path(mark.sha256 + mark.path.suffix).name)
            copy_file(mark.path, folder / image)
        by_image[mark.sha256] = replace(mark, path=image)
    kept = list(by_image.values())
    if kept != before:
        _KeptMarks(marks=kept).write(path)
    return [replace(mark, path=mark.path and folder / mark.path.name) for mark in kept]
