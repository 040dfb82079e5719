"""Tells photos from the masks and label files that lie among them, and pairs the two."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from fedrobust.core.errors import DamagedFile, FedRobustError, require
from fedrobust.data.files import is_image
from fedrobust.data.masks import read_mask, read_planes
from fedrobust.data.polygons import Coco, LabelMe, parts_of, read_labels

MASK_FOLDERS = ("mask", "masks", "ground_truth", "gt", "labels", "annotations", "segmentation", "segmentationclass")

_MOST_CLASSES = 16
_FLAT_SHARE = 0.95  # of a soft or lossy mask's pixels, which are black or at its highest value
_ROUGHNESS = 0.05  # of that value, by which a JPEG moves them
_SAMPLE = 5
_FEW_PHOTOS = 50
_WORD = "(masks?|labels?|gt|seg|annotations?)"
_MARK = re.compile(rf"^{_WORD}[_. -]|(\.\w{{3,4}})?[_. -]?{_WORD}([_-]\d+)?$")
_LABELME_EXPORT = "_json"  # a folder with the photo again, its mask as label.png, and a picture of both

Masks = dict[Path, list[Path]]  # for each mask image, the photos that it could belong to


class _Namesakes:
    """Photos by name, indexed so that thousands of them can have the same one."""

    def __init__(self, photos: Iterable[Path]) -> None:
        self._by_name = defaultdict[str, list[Path]](list)
        self._by_parent = defaultdict[tuple[str, Path], list[Path]](list)
        self._by_folder_name = defaultdict[tuple[str, str], list[Path]](list)
        for photo in photos:
            name = photo.stem.casefold()
            self._by_name[name].append(photo)
            self._by_parent[name, photo.parent].append(photo)
            for folder in set(photo.parent.parts):
                self._by_folder_name[name, folder].append(photo)

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._by_name

    def beside(self, name: str, file: Path) -> list[Path]:
        """The other photos of that name in the file's folder."""
        return [photo for photo in self._by_parent.get((name.casefold(), file.parent), []) if photo != file]

    def nearest(self, name: str, file: Path) -> list[Path]:
        """Those beside the file, or else those that share the most folder names with it."""
        beside = self.beside(name, file)
        if beside:
            return beside
        name = name.casefold()
        folders = set(file.parent.parts)
        candidates = self._by_name.get(name, [])
        if len(candidates) > _FEW_PHOTOS:  # the rarest folder name, such as a serial number, then says most
            sharing = filter(None, (self._by_folder_name.get((name, folder)) for folder in sorted(folders)))
            candidates = min(sharing, key=len, default=candidates)[:_FEW_PHOTOS]
        in_common = {photo: len(folders.intersection(photo.parent.parts)) for photo in candidates}
        most = max(in_common.values(), default=0)
        return [photo for photo in candidates if in_common[photo] == most]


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


def _photo_name(mask: Path) -> str:
    return _MARK.sub("", mask.stem.casefold(), 1)


def _holds_masks(images: list[Path], others: _Namesakes) -> bool:
    """Labels and masks are products too, so a folder's name is not enough. A blank image could be either."""
    telling = list(islice((path for path in images if len(_levels(path)[0]) != 1), _SAMPLE))
    votes = [_looks_like_a_mask(path, _photo_name(path) in others) for path in telling or images[:_SAMPLE]]
    return 2 * sum(votes) >= len(votes)


def separate(files: Collection[Path], root: Path, each_alone: bool = False) -> tuple[list[Path], Masks]:
    """The photos among the files below `root`, and the mask images.

    A folder that is named as one of masks is judged as a whole, or with `each_alone` file by file.
    """
    images = list(filter(is_image, files))
    exports = {p.parent for p in images if p.name == "label.png" and p.parent.name.endswith(_LABELME_EXPORT)}
    masks: Masks = {path: [] for path in images if path.parent in exports}

    suspected = defaultdict[Path, list[Path]](list)
    for path in images:
        if any(name.casefold() in MASK_FOLDERS for name in path.parent.relative_to(root).parts):
            suspected[path.parent].append(path)
    outside = _Namesakes(path for path in images if path.parent not in suspected)
    in_mask_folders = set[Path]()
    for held in suspected.values():
        if each_alone:
            in_mask_folders.update(path for path in held if _looks_like_a_mask(path, has_photo=True))
        elif _holds_masks(held, outside):
            in_mask_folders.update(held)

    photos = _Namesakes(path for path in images if path not in in_mask_folders and path not in masks)
    for path in images:
        if path in masks:
            continue
        name = _photo_name(path)
        if path in in_mask_folders:
            masks[path] = photos.nearest(name, path)
            continue
        owners = photos.beside(name, path)
        is_named_so = name != path.stem.casefold() or (owners and path.suffix.lower() in (".png", ".bmp"))
        if is_named_so and _looks_like_a_mask(path, bool(owners)):
            masks[path] = owners
    return [path for path in images if path not in masks], masks


def _label_file(path: Path, photos: _Namesakes) -> LabelMe | Coco | None:
    try:
        return read_labels(path)
    except DamagedFile:  # it may be a camera's log, which is then listed as unused
        if path.stem in photos or re.search(rb'"(shapes|annotations)"', path.read_bytes()):
            raise
        return None


def _owners_of_labelme(path: Path, labels: LabelMe, photos: _Namesakes) -> list[Path]:
    return photos.nearest(path.stem if path.stem in photos else parts_of(labels.photo or "")[0], path)


def _owners_of_coco(path: Path, labels: Coco, photos: Collection[Path]) -> list[Path]:
    taken = dict[object, Path]()
    for photo in [photo for photo in photos if photo.is_relative_to(path.parent)] or photos:
        try:
            entry = labels.entry(photo)
            if entry:
                first = taken.setdefault(entry.id, photo)
                require(first == photo, f"its image {entry.file_name} could be {first} or {photo}")
        except FedRobustError as error:
            raise FedRobustError(f"{path}: {error}; give each file_name with its folder") from None
    return list(taken.values())


def _json_files(files: Collection[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() == ".json"]


def masks_of(defective: Collection[Path], files: Collection[Path], images: Masks) -> dict[Path, Path]:
    """The mask of each defective photo that has one. A mask image from `separate` goes before a label file."""
    wanted = set(defective)
    by_name = _Namesakes(defective)
    labelled: Masks = {}
    for path in _json_files(files):
        labels = _label_file(path, by_name)
        if isinstance(labels, LabelMe):
            labelled[path] = _owners_of_labelme(path, labels, by_name)
        elif labels:
            labelled[path] = _owners_of_coco(path, labels, defective)

    found = dict[Path, Path]()
    for source in (labelled, images):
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


def marks_a_defect(label: Path, photo: Path, is_good_class: Callable[[str], bool]) -> bool:
    """Whether a mask or a label file marks anything on the photo, other than with a class such as OK."""
    if is_image(label):
        return bool(read_mask(label).any())
    labels = read_labels(label)
    return labels is not None and not all(map(is_good_class, labels.classes(photo)))


def contradicted(
    good: Collection[Path],
    defective: Collection[Path],
    files: Collection[Path],
    images: Masks,
    is_good_class: Callable[[str], bool],
) -> dict[Path, Path]:
    """The photos that are filed as good though a label marks a defect on them, each with that label.

    A label that could also be another photo's contradicts none.
    """
    filed_as_good = set(good)
    by_name = _Namesakes([*good, *defective])
    claims = dict(images)
    of_many = set[Path]()  # files that label any number of photos
    for path in _json_files(files):
        labels = _label_file(path, _Namesakes(()))
        if isinstance(labels, LabelMe):
            claims[path] = _owners_of_labelme(path, labels, by_name)
        elif labels:
            claims[path] = labels.photos_apart_from(good, defective)
            of_many.add(path)
    return {
        photo: label
        for label, owners in claims.items()
        if filed_as_good.issuperset(owners) and (len(owners) == 1 or label in of_many)
        for photo in owners
        if marks_a_defect(label, photo, is_good_class)
    }
