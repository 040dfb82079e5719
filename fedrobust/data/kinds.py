"""Finds the kind of each defective photo of a plant: in its folder's name, its label file or its label."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from fedrobust.core.errors import FedRobustError
from fedrobust.data.confirmed import FEEDBACK
from fedrobust.data.labels.reading import IsGoodClass, defect_classes, no_good_class
from fedrobust.data.layout import DEFECTIVE
from fedrobust.data.listing import Entry
from fedrobust.data.truth import GOOD, kind_name

_MOST_LETTERS = 60
_FOLDERS_OF_EXPORTS = (
    "images",
    "jpegimages",
    "obj_train_data",
    "default",
    "train",
    "valid",
    "val",
    "validation",
    "test",
)
_NO_KINDS = (GOOD, FEEDBACK, "photos", *_FOLDERS_OF_EXPORTS)
# A name with no letter, one with a year, or a numbered batch or camera.
_WHEN_OR_WHERE = re.compile(r"^[\W\d_]*$|(19|20)\d\d|^(batch|lot|run|day|week|shift|line|cam|camera)[\W_]*\d+$")


def _as_kind(name: str) -> str:
    """The kind that a folder or a class names, or nothing."""
    kind = kind_name(name[:_MOST_LETTERS])
    return "" if kind in _NO_KINDS or _WHEN_OR_WHERE.search(kind) else kind


def _commonest_class(entry: Entry, is_good_class: IsGoodClass) -> str:
    """The class that most of the photo's shapes have. A label file that cannot be read is named when its mask is."""
    if not entry.mask:
        return ""
    with suppress(FedRobustError):
        classes = Counter(defect_classes(entry.mask, entry.path, is_good_class))
        return max(sorted(classes), key=classes.__getitem__, default="")
    return ""


def kinds_of(
    entries: Sequence[Entry], group_pattern: re.Pattern[str] | None, is_good_class: IsGoodClass = no_good_class
) -> list[str]:
    """`good` for each good photo, and `defective` for a defect that nothing names. A lot's folder is no kind."""
    has_several_labels = len({entry.label.casefold() for entry in entries if entry.defective}) > 1

    def kind_of(entry: Entry) -> str:
        no_lots = (name for name in entry.subfolders if not (group_pattern and group_pattern.search(f"/{name}/")))
        by_folder = next(filter(None, map(_as_kind, no_lots)), "")
        by_label = entry.label.casefold() if has_several_labels else DEFECTIVE
        return by_folder or _as_kind(_commonest_class(entry, is_good_class)) or by_label

    return [kind_of(entry) if entry.defective else GOOD for entry in entries]
