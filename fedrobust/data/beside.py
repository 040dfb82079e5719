"""Tells photos from the mask images that lie among them."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np

from fedrobust.core.errors import FedRobustError
from fedrobust.data.files import is_image
from fedrobust.data.labels.names import Name, PhotoIndex
from fedrobust.data.masks import read_planes

_INSTANCE_MASKS = "segmentationobject"  # VOC's folder that repeats the masks of SegmentationClass
MASK_FOLDERS = (
    *("mask", "masks", "ground_truth", "gt", "labels", "annotations", "segmentation", "segmentationclass"),
    *(_INSTANCE_MASKS, "obj_train_data"),
)

_MOST_CLASSES = 16
_FLAT_SHARE = 0.95  # of a soft or lossy mask's pixels, which are black or at its highest value
_ROUGHNESS = 0.05  # of that value, by which a JPEG moves them
_SAMPLE = 5
_WORD = "(masks?|labels?|gt|seg|annotations?)"
_MARK = re.compile(rf"^{_WORD}[_. -]|(\.\w{{3,4}})?[_. -]?{_WORD}([_-]\d+)?$")
_LABELME_EXPORT = "_json"  # a folder with the photo again, its mask as label.png, and a picture of both
_BRUSH_MASK = re.compile(r"task-\d+-annotation-\d+-by-")  # Label Studio's name, which says nothing of the photo

Masks = dict[Path, list[Path]]  # for each mask image, the photos that it could belong to


def _levels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """An image's values, with their shares. There are none if it cannot be read, which is named with the photos."""
    try:
        values, counts = np.unique(np.atleast_3d(read_planes(path)).sum(2), return_counts=True)
    except FedRobustError:
        return np.empty(0), np.empty(0)
    return values, counts / counts.sum()


def _looks_like_a_mask(path: Path, has_photo: bool) -> bool:
    """Whether its pixels bear out what its name suggests. A dark photo must never be taken for a mask."""
    values, shares = _levels(path)
    if len(values) <= _MOST_CLASSES:
        return len(values) > (0 if has_photo else 1)
    if not has_photo or values[0] != 0 or shares[0] <= 0.5:
        return False
    slack = _ROUGHNESS * values[-1]
    is_flat = (values <= slack) | (values >= values[-1] - slack)
    is_flat[1 + shares[1:].argmax()] = True
    return bool(shares[is_flat].sum() >= _FLAT_SHARE)


def _photo_name(mask: Path) -> Name:
    return Name.of_stem(_MARK.sub("", mask.stem.casefold(), 1))


def _holds_masks(images: list[Path], others: PhotoIndex) -> bool:
    """Labels and masks are products too, so a folder's name is not enough. A blank image could be either."""
    telling = list(islice((path for path in images if len(_levels(path)[0]) != 1), _SAMPLE))
    sample = telling or images[:_SAMPLE]
    votes = [_looks_like_a_mask(path, bool(others.nearest(_photo_name(path), path))) for path in sample]
    return 2 * sum(votes) >= len(votes)


def separate(files: Collection[Path], root: Path, each_alone: bool = False) -> tuple[list[Path], Masks]:
    """The photos among the files below `root`, and the mask images.

    A folder that is named as one of masks is judged as a whole, or with `each_alone` file by file.
    """
    images = list(filter(is_image, files))
    exports = {p.parent for p in images if p.name == "label.png" and p.parent.name.endswith(_LABELME_EXPORT)}
    masks: Masks = {path: [] for path in images if path.parent in exports or _BRUSH_MASK.match(path.name)}

    suspected = defaultdict[Path, list[Path]](list)
    for path in images:
        if any(name.casefold() in MASK_FOLDERS for name in path.parent.relative_to(root).parts):
            suspected[path.parent].append(path)
    outside = PhotoIndex(path for path in images if path.parent not in suspected)
    in_mask_folders = set[Path]()
    for held in suspected.values():
        if each_alone:
            in_mask_folders.update(path for path in held if _looks_like_a_mask(path, has_photo=True))
        elif _holds_masks(held, outside):
            in_mask_folders.update(held)

    photos = PhotoIndex(path for path in images if path not in in_mask_folders and path not in masks)
    for path in images:
        if path in masks:
            continue
        name = _photo_name(path)
        if path in in_mask_folders:
            masks[path] = [] if path.parent.name.casefold() == _INSTANCE_MASKS else photos.nearest(name, path)
            continue
        owners = photos.beside(name, path)
        is_named_so = name.stem != path.stem.casefold() or (owners and path.suffix.lower() in (".png", ".bmp"))
        if is_named_so and _looks_like_a_mask(path, bool(owners)):
            masks[path] = owners
    return [path for path in images if path not in masks], masks
