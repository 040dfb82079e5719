"""Tells photos from the masks and label files that lie among them, and pairs the two."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.data.files import is_image
from fedrobust.data.masks import read_planes
from fedrobust.data.polygons import Coco, LabelMe, read_labels

MASK_FOLDERS = ("mask", "masks", "ground_truth", "labels", "annotations")
_TWO_VALUED = 0.95
_MARK = re.compile(r"[_. -](mask|label|gt)$", re.IGNORECASE)


def _looks_like_a_mask(path: Path, least_share: float) -> bool:
    """Mostly black, and with that share of its pixels either black or of one other value."""
    try:
        values, counts = np.unique(np.atleast_3d(read_planes(path)).max(2), return_counts=True)
    except FedRobustError:  # it is named when the photos are read
        return False
    shares = counts / counts.sum()
    return len(values) == 1 or bool(values[0] == 0 and shares[0] > 0.5 and shares[0] + shares[1:].max() >= least_share)


def _nearest(mask: Path, photos: Iterable[Path]) -> list[Path]:
    """Those in the mask's own folder, or else those that share the most folder names with it."""
    by_kinship = defaultdict(list)
    for photo in photos:
        by_kinship[photo.parent == mask.parent, len(set(photo.parent.parts) & set(mask.parent.parts))].append(photo)
    return by_kinship[max(by_kinship)] if by_kinship else []


def separate(files: Collection[Path], root: Path) -> tuple[list[Path], dict[Path, list[Path]]]:
    """The photos among the files below `root`, and for each mask image the photos that it could belong to."""
    images, named, folders = list(filter(is_image, files)), defaultdict(list), defaultdict(list)
    for path in images:
        if any(name.casefold() in MASK_FOLDERS for name in path.parent.relative_to(root).parts):
            folders[path.parent].append(path)
    # Labels and masks are products too, so a folder's name is not enough. Nor is a PNG beside a JPEG always its mask.
    apart = {p for held in folders.values() if any(_looks_like_a_mask(p, 0) for p in held[:3]) for p in held}
    masks = {}
    for path in (path for path in images if path not in apart):
        named[path.stem].append(path)
    for path in images:
        owners = [other for other in named.get(_MARK.sub("", path.stem), []) if other != path]
        if path in apart:
            masks[path] = _nearest(path, owners)
        elif (owners := [other for other in owners if other.parent == path.parent]) and (
            _MARK.search(path.stem) or (path.suffix.lower() == ".png" and _looks_like_a_mask(path, _TWO_VALUED))
        ):
            masks[path] = owners
    return [path for path in images if path not in masks], masks


def _labelled_in(path: Path, by_name: dict[str, list[Path]]) -> list[Path]:
    labels = read_labels(path)
    if isinstance(labels, LabelMe):
        return _nearest(path, by_name.get(path.stem, []))
    if not isinstance(labels, Coco):
        return []
    photos, taken = [photo for found in by_name.values() for photo in found], dict[object, Path]()
    for photo in [photo for photo in photos if photo.is_relative_to(path.parent)] or photos:
        try:
            if entry := labels.entry(photo):
                first = taken.setdefault(entry.id, photo)
                require(first == photo, f"its image {entry.file_name} could be {first} or {photo}")
        except FedRobustError as error:
            raise FedRobustError(f"{path}: {error}; give each file_name with its folder") from None
    return list(taken.values())


def masks_of(defective: Collection[Path], files: Collection[Path], images: dict[Path, list[Path]]) -> dict[Path, Path]:
    """The mask of each defective photo that has one. A mask image from `separate` goes before a label file."""
    wanted, by_name, found = set(defective), defaultdict(list), dict[Path, Path]()
    for photo in defective:
        by_name[photo.stem].append(photo)
    labels = (path for path in files if path.suffix.lower() == ".json")
    for source in ({path: _labelled_in(path, by_name) for path in labels}, images):
        paired: dict[Path, Path] = {}
        for mask, owners in source.items():
            owners = [photo for photo in owners if photo in wanted]
            require(
                len(owners) < 2 or not (is_image(mask) or isinstance(read_labels(mask), LabelMe)),
                f"{mask}: could be the mask of {' or '.join(map(str, owners[:2]))}; put it beside its photo",
            )
            for photo in owners:
                require(paired.setdefault(photo, mask) == mask, f"{photo}: has two masks, {paired[photo]} and {mask}")
        found |= paired
    return found
