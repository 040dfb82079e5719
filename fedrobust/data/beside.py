"""Tells photos from the masks and label files that lie among them, and pairs the two."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from fedrobust.core.errors import DamagedFile, FedRobustError, require
from fedrobust.data.files import is_image
from fedrobust.data.masks import read_planes
from fedrobust.data.polygons import Coco, LabelMe, parts_of, read_labels

MASK_FOLDERS = ("mask", "masks", "ground_truth", "gt", "labels", "annotations", "segmentation", "segmentationclass")
_TWO_VALUED, _MOST_CLASSES, _SAMPLE = 0.95, 16, 5
_WORD = "(masks?|labels?|gt|seg|annotations?)"
_MARK = re.compile(rf"^{_WORD}[_. -]|(\.\w{{3,4}})?[_. -]?{_WORD}([_-]\d+)?$")
_LABELME_EXPORT = "_json"  # a folder with the photo again, its mask as label.png, and a picture of both


def _levels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """With their shares. There are none if it cannot be read, which is named when the photos are."""
    try:
        values, counts = np.unique(np.atleast_3d(read_planes(path)).sum(2), return_counts=True)
    except FedRobustError:
        return np.empty(0), np.empty(0)
    return values, counts / counts.sum()


def _looks_like_a_mask(path: Path, least_share: float = 0) -> bool:
    """Of a few values, or mostly black, with that share of its pixels either black or of one other value."""
    values, shares = _levels(path)
    if len(values) <= _MOST_CLASSES:
        return len(values) > 0
    return bool(values[0] == 0 and shares[0] > 0.5 and shares[0] + shares[1:].max() >= least_share)


def _holds_masks(images: list[Path]) -> bool:
    """Labels and masks are products too, so a folder's name is not enough. A blank image could be either."""
    telling = [_looks_like_a_mask(path) for path in islice((p for p in images if len(_levels(p)[0]) != 1), _SAMPLE)]
    return 2 * sum(telling) >= len(telling)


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
    apart = {path for held in folders.values() if _holds_masks(held) for path in held}
    exports = {p.parent for p in images if p.name == "label.png" and p.parent.name.endswith(_LABELME_EXPORT)}
    masks: dict[Path, list[Path]] = {path: [] for path in images if path.parent in exports}
    for path in (path for path in images if path not in apart and path not in masks):
        named[path.stem.casefold()].append(path)
    for path in (path for path in images if path not in masks):
        stem = _MARK.sub("", path.stem.casefold(), 1)
        owners = [other for other in named.get(stem, []) if other != path]
        beside = [other for other in owners if other.parent == path.parent]
        if path in apart:
            masks[path] = _nearest(path, owners)
        elif stem != path.stem.casefold():
            masks |= {path: beside} if _looks_like_a_mask(path) else {}
        elif beside and path.suffix.lower() in (".png", ".bmp") and _looks_like_a_mask(path, _TWO_VALUED):
            masks[path] = beside
    return [path for path in images if path not in masks], masks


def _labelled_in(path: Path, by_name: dict[str, list[Path]]) -> list[Path]:
    try:
        labels = read_labels(path)
    except DamagedFile:  # it may be a camera's log, which is then listed as unused
        if path.stem in by_name or re.search(rb'"(shapes|annotations)"', path.read_bytes()):
            raise
        return []
    if isinstance(labels, LabelMe):
        return _nearest(path, by_name.get(path.stem) or by_name.get(parts_of(labels.photo or "")[0], []))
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
