"""Finds the kind of each defective photo of a plant: in its folder's name, its label file or its label."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from fedrobust.core.errors import FedRobustError
from fedrobust.data.confirmed import FEEDBACK
from fedrobust.data.layout import DEFECTIVE
from fedrobust.data.listing import Entry
from fedrobust.data.polygons import read_labels
from fedrobust.data.truth import GOOD

_MOST_LETTERS = 60
_NO_KINDS = (GOOD, FEEDBACK, "images", "jpegimages", "photos")


def _as_kind(name: str) -> str:
    """The name as it can stand in a table and name a folder, or nothing for a date or a number."""
    kind = re.sub(r"[^\w+-]+", " ", name.casefold()).strip()[:_MOST_LETTERS]
    return kind if re.search(r"[^\W\d_]", kind) and kind not in _NO_KINDS else ""


def _commonest_class(entry: Entry) -> str:
    """A label file that cannot be read is named when its mask is."""
    if not entry.mask or entry.mask.suffix.lower() != ".json":
        return ""
    with suppress(FedRobustError):
        labels = read_labels(entry.mask)
        classes = Counter(labels.classes(entry.path) if labels else ())
        return max(sorted(classes), key=classes.__getitem__, default="")
    return ""


def kinds_of(entries: Sequence[Entry], group_pattern: re.Pattern[str] | None) -> list[str]:
    """`good` for each good photo, and `defective` for a defect that nothing names. A lot's folder is no kind."""
    has_several_labels = len({entry.label.casefold() for entry in entries if entry.defective}) > 1

    def kind_of(entry: Entry) -> str:
        is_a_lot = group_pattern and group_pattern.search(f"/{entry.subfolder}/")
        by_folder = "" if is_a_lot else _as_kind(entry.subfolder)
        by_label = entry.label.casefold() if has_several_labels else DEFECTIVE
        return by_folder or _as_kind(_commonest_class(entry)) or by_label

    return [kind_of(entry) if entry.defective else GOOD for entry in entries]
