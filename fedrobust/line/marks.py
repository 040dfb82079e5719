"""What operators say of decisions, and the images that a model can learn from because of it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from fedrobust.core.errors import require
from fedrobust.core.files import atomic
from fedrobust.core.hashing import file_digest
from fedrobust.data.confirmed import FEEDBACK
from fedrobust.data.files import images_below, subfolders
from fedrobust.data.intake import Intake
from fedrobust.line.inspector import Frame
from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, KeptImage, Record, Verdict
from fedrobust.line.samples import LABELS


class Mistake(NamedTuple):
    path: Path
    sha256: str
    defective: bool  # it passed; otherwise it was a false alarm
    source: str


def _kept(record: Record, row: dict[str, Any]) -> Path | None:
    return path if row["image"] and (path := record.image_path(row["image"])).is_file() else None


def _watched_file(record: Record, row: dict[str, Any]) -> bytes | None:
    """Over HTTP the source is the caller's word, so only a path that `watch` has read is ever opened."""
    path = Path(row["source"])
    intact = record.watched(row["source"]) and path.is_file() and file_digest(path) == row["sha256"]
    return path.read_bytes() if intact else None


def mark(record: Record, number: int, right: bool, content: bytes | None = None) -> Verdict:
    """Returns what the part really was. `content` is the frame again, for a mistake whose image was not kept."""
    row, image = record.get(number), None
    require(row["decision"] != ERROR, f"decision {number} is an error, and said nothing of the part: {row['error']}")
    require(
        content is None or hashlib.sha256(content).hexdigest() == row["sha256"],
        f"decision {number} was made on another image than this one",
    )
    if not right and not _kept(record, row):
        content = content or _watched_file(record, row)
        require(content, f"the image of decision {number} was not kept, and is needed; send it again, or give --image")
        assert content
        image = KeptImage(content, Frame.decoded(row["source"], content).suffix)
    label = GOOD if (row["decision"] == GOOD) == right else DEFECTIVE
    record.label(number, label, image)
    return label


def mistakes(record: Record, intake: Intake | None = None) -> list[Mistake]:
    """Each image once."""
    intake = intake or Intake()
    marks = defaultdict[str, list[dict[str, Any]]](list)
    for row in record.labelled():
        marks[row["sha256"]].append(row)
    found = []
    for rows in marks.values():
        with intake.passing_over():
            found += _mistakes_among(record, rows)[-1:]
    return found


def _mistakes_among(record: Record, rows: Sequence[dict[str, Any]]) -> list[Mistake]:
    """The wrong ones of the marked decisions on one image."""
    found = []
    for row in rows:
        require(
            rows[0]["label"] == row["label"],
            f"decisions {rows[0]['id']} and {row['id']} are of one image, with opposite marks; correct one",
        )
        if row["label"] != row["decision"]:
            path = _kept(record, row)
            require(
                path, f"the image of decision {row['id']} is gone from {record.folder}; mark it again, with --image"
            )
            assert path
            found.append(Mistake(path, row["sha256"], row["label"] == DEFECTIVE, row["source"]))
    return found


def contribute(record: Record, learned: Collection[str], site: Path, intake: Intake | None = None) -> tuple[int, int]:
    """Copies the mistakes with those hashes into a site's folders, and takes out this record's other images again."""
    folders = {LABELS.defective(folder.name): folder for folder in subfolders(site)}
    require(False in folders, f"{site}: has no folder named {' or '.join(LABELS.good)}, so it is not a site's")
    targets = {label: folders.get(label, site / LABELS.defect[0]) / FEEDBACK for label in (False, True)}
    wanted = {(m.sha256, targets[m.defective]): m for m in mistakes(record, intake) if m.sha256 in learned}
    marked = {row["sha256"] for row in record.labelled()}
    files = {path: file_digest(path) for path in images_below(site)}
    ours = (path for path, sha256 in files.items() if sha256 in marked and path.parent in targets.values())
    withdrawn = [path for path in ours if (files[path], path.parent) not in wanted]
    for path in withdrawn:
        path.unlink()
        del files[path]
    new = [mistake for mistake in wanted.values() if mistake.sha256 not in files.values()]
    for mistake in new:
        # The camera's own name is kept, for data.group_pattern to find.
        name = re.sub(r"[^\w.-]", "_", Path(mistake.source).stem)[:80] + f"_{mistake.sha256[:8]}{mistake.path.suffix}"
        with atomic(targets[mistake.defective] / name.lstrip("."), durable=True) as file:
            file.write(mistake.path.read_bytes())
    return len(new), len(withdrawn)


def contribute_marked(line: Path, in_bank: Collection[str], site: Path, intake: Intake) -> int:
    """Every missed defect, but only the false alarms that a gate has let in: a wrong one would let defects pass."""
    there = [file_digest(path) for path in images_below(site) if path.parent.name == FEEDBACK]
    with closing(Record(line)) as record:
        missed = [mistake.sha256 for mistake in mistakes(record, intake) if mistake.defective]
        return contribute(record, {*in_bank, *there, *missed}, site, intake)[0]
