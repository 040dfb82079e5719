"""What operators say of decisions."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrobust.core.errors import require
from fedrobust.core.hashing import file_digest
from fedrobust.data.intake import Intake
from fedrobust.data.truth import kind_name
from fedrobust.line.inspector import Frame
from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, KeptImage, Marking, Record, Verdict


@dataclass(frozen=True)
class Mark:
    """What one image really shows.

    Attributes:
        decision: The number of a decision on it.
        was_mistake: The line judged it wrongly, at least once.
        path: The image, if the record has kept it.
        source: The name under which it came to the line.
        kind: Of the defect, if the marker has named one.
    """

    decision: int
    sha256: str
    defective: bool
    was_mistake: bool
    path: Path | None
    source: str
    kind: str = ""

    def kept_image(self) -> Path:
        """Its `path`, for a use that cannot do without the image."""
        require(
            self.path, f"the image of decision {self.decision} is gone from the record; mark it again, with --image"
        )
        assert self.path
        return self.path


def _kept(record: Record, row: dict[str, Any]) -> Path | None:
    path = record.image_path(row["image"]) if row["image"] else None
    return path if path and path.is_file() else None


def _watched_file(record: Record, row: dict[str, Any]) -> bytes | None:
    """Over HTTP the source is the caller's word, so only a path that `watch` has read is ever opened."""
    path = Path(row["source"])
    intact = record.watched(row["source"]) and path.is_file() and file_digest(path) == row["sha256"]
    return path.read_bytes() if intact else None


def frame_of(record: Record, row: dict[str, Any]) -> bytes | None:
    """The decision's frame, if the record has kept it or the camera's folder still has it."""
    kept = _kept(record, row)
    return kept.read_bytes() if kept else _watched_file(record, row)


def mark_part(
    record: Record, number: int, marking: Marking, content: bytes | None = None, last_seen: int | None = None
) -> None:
    """Record what a part really was. `content` is the frame again, if its image was not kept."""
    row = record.get(number)
    require(row["decision"] != ERROR, f"decision {number} is an error, and said nothing of the part: {row['error']}")
    require(row["sha256"], f"decision {number} is that of a whole part; mark the view that shows it")
    require(
        content is None or hashlib.sha256(content).hexdigest() == row["sha256"],
        f"decision {number} was made on another image than this one",
    )
    is_right = marking.label == row["decision"]
    image = None
    can_teach = not is_right or marking.label == DEFECTIVE
    if can_teach and not _kept(record, row):
        content = content or _watched_file(record, row)
        require(
            content or is_right,
            f"the image of decision {number} was not kept, and is needed; send it again, or give --image",
        )
        image = KeptImage(content, Frame.decoded(row["source"], content).suffix) if content else None
    kind = kind_name(marking.kind or "") if marking.label == DEFECTIVE else ""
    record.label(number, marking._replace(kind=kind or None), image, last_seen)


def mark(
    record: Record, number: int, right: bool, content: bytes | None = None, kind: str = "", who: str = ""
) -> Verdict:
    """Record whether a decision was right, and return what the part then was."""
    label = GOOD if (record.get(number)["decision"] == GOOD) == right else DEFECTIVE
    mark_part(record, number, Marking(label, kind, who or None), content)
    return label


def read_marks(record: Record, intake: Intake | None = None, product: str = "") -> list[Mark]:
    """One for each marked image of that product.

    The `intake` says whether opposite marks on an image, and marks of other products alone, are an error or a note.
    """
    intake = intake or Intake()
    marked = record.marked_products()
    with intake.passing_over("none is read"):
        require(
            product or not any(marked) or "" in marked,
            f"{record.path}: has marks of the products {', '.join(marked)}; name one with --product, "
            "or in a federation with data.categories",
        )
    rows_by_image = defaultdict[str, list[dict[str, Any]]](list)
    for row in record.take_labelled(product):
        rows_by_image[row["sha256"]].append(row)
    marks = []
    for rows in rows_by_image.values():
        with intake.passing_over():
            marks.append(_mark_of(record, rows))
    return marks


def _mark_of(record: Record, rows: Sequence[dict[str, Any]]) -> Mark:
    """The one mark that the marked decisions on an image agree on."""
    first = rows[0]
    for row in rows:
        require(
            row["label"] == first["label"],
            f"decisions {first['id']} and {row['id']} are of one image, with opposite marks; correct one",
        )
    with_image = next((row for row in reversed(rows) if _kept(record, row)), first)
    return Mark(
        decision=with_image["id"],
        sha256=first["sha256"],
        defective=first["label"] == DEFECTIVE,
        was_mistake=any(row["label"] != row["decision"] for row in rows),
        path=_kept(record, with_image),
        source=with_image["source"],
        kind=next((row["label_kind"] for row in reversed(rows) if row["label_kind"]), ""),
    )
