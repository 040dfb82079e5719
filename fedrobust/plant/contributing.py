"""`feedback contribute`: copies the marked images that a model has learned into a site's folders."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fedrobust.core.errors import require
from fedrobust.core.files import copy_file
from fedrobust.core.hashing import file_digest
from fedrobust.data.confirmed import FEEDBACK
from fedrobust.data.files import images_below, subfolders
from fedrobust.line.marks import Mark
from fedrobust.line.samples import LABELS

_MOST_STEM = 80


class Contributed(NamedTuple):
    copied: int
    withdrawn: int


def _file_name(mark: Mark, suffix: str) -> str:
    """The camera's own name is kept, for `data.group_pattern` to find."""
    stem = re.sub(r"[^\w.-]", "_", Path(mark.source).stem)[:_MOST_STEM]
    return f"{stem}_{mark.sha256[:8]}{suffix}".lstrip(".")


def contribute(marks: Sequence[Mark], learned: Collection[str], site: Path) -> Contributed:
    """Copy in the marked images with those hashes, and take out again the other marked ones that were copied."""
    folders = {LABELS.defective(folder.name): folder for folder in subfolders(site)}
    require(False in folders, f"{site}: has no folder named {' or '.join(LABELS.good)}, so it is not a site's")
    targets = {defective: folders.get(defective, site / LABELS.defect[0]) / FEEDBACK for defective in (False, True)}
    wanted = [mark for mark in marks if mark.sha256 in learned and (mark.defective or mark.was_mistake)]
    places = {(mark.sha256, targets[mark.defective]) for mark in wanted}
    marked = {mark.sha256 for mark in marks}

    digests = {path: file_digest(path) for path in images_below(site)}
    withdrawn = [
        path
        for path, sha256 in digests.items()
        if sha256 in marked and path.parent in targets.values() and (sha256, path.parent) not in places
    ]
    for path in withdrawn:
        path.unlink()
        del digests[path]

    new = [mark for mark in wanted if mark.sha256 not in digests.values()]
    for mark in new:
        image = mark.kept_image()
        copy_file(image, targets[mark.defective] / _file_name(mark, image.suffix), durable=True)
    return Contributed(len(new), len(withdrawn))
