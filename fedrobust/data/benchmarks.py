"""Lists a category of a public benchmark, or of data laid out like one. docs/data.md shows the layouts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from fedrobust.core.errors import require, unknown
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.data.beside import MASK_FOLDERS, Masks, separate
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.files import by_id, files_below, is_image, list_images, subfolders, visible
from fedrobust.data.intake import Intake
from fedrobust.data.labels.reading import has_label_suffix
from fedrobust.data.listing import TEST, TRAIN, Labels, is_category, own_name
from fedrobust.data.manifest import read_manifest
from fedrobust.data.masks import Annotations
from fedrobust.data.pairing import pair_labels
from fedrobust.data.truth import GOOD

_VISA_TABLE = "split_csv/1cls.csv"
_REAL_IAD_TABLES = ("realiad_jsons/realiad_jsons", "realiad_jsons")
_VALIDATION = ("valid", "val", "validation")
_NO_CLASSES = ("images", "unlabeled", "unlabelled", *MASK_FOLDERS)


@dataclass(frozen=True)
class Split:
    """`tests` holds each image with its kind and its mask. `tables` are the other files that were read."""

    train: list[Path]
    tests: list[tuple[Path, str, Path | None]]
    annotations: Annotations = field(default_factory=lambda: Annotations(Path(), None))
    tables: list[Path] = field(default_factory=list)
    groups: dict[Path, str] = field(default_factory=dict)
    contradicted: dict[Path, Path] = field(default_factory=dict)  # each with its label; in `train` only under privacy
    notes: list[str] = field(default_factory=list)


@dataclass
class _Found:
    """Photos, each with the name of its class folder, and the mask images that lie among them."""

    classes: dict[Path, str] = field(default_factory=dict)
    mask_images: Masks = field(default_factory=dict)


def _validation_folders(folder: Path, annotations: Annotations) -> list[Path]:
    """`valid` and its like. MVTec LOCO and AD 2 publish their figures without `validation`, so theirs is not read."""
    names = set(_VALIDATION) - ({"validation"} if annotations.root.is_dir() else set())
    return [each for each in subfolders(folder) if each.name.casefold() in names]


def _find_before_test(splits: Sequence[Path], test: Path, good: set[str], intake: Intake) -> _Found:
    """The classes in `train` and `valid`. With no `valid`, a folder is a class of defect only if `test` has it too."""
    tested = {each.name.casefold() for each in subfolders(test)}
    found = _Found()
    for class_folder in (each for split in splits for each in subfolders(split)):
        name = class_folder.name.casefold()
        is_defect = name not in _NO_CLASSES and (len(splits) > 1 or name in tested)
        if name in good or is_defect:
            photos, masks = separate(list(files_below(class_folder)), class_folder, each_alone=intake.is_private)
            found.classes |= dict.fromkeys(photos, class_folder.name)
            found.mask_images |= masks
    return found


def _find_in_test(test: Path, annotations: Annotations) -> _Found:
    require(not list_images(test), f"{test}: its images must be in test/good or test/<defect>, not beside them")
    files = [path for path in files_below(test) if not path.is_relative_to(annotations.root)]
    photos, masks = separate(files, test)
    for nested in (photo.parent for photo in photos if photo.parent.parent != test):
        require(False, f"{nested}: test images must lie directly in {test / nested.relative_to(test).parts[0]}")
    for kind in subfolders(test):
        by_id([photo for photo in photos if photo.parent == kind])  # refuses two photos with one id
    return _Found({photo: photo.parent.name for photo in photos}, masks)


def _label_files(folder: Path, splits: Sequence[Path]) -> list[Path]:
    apart = [each for each in subfolders(folder) if each.name.casefold() in MASK_FOLDERS]
    below = [path for each in (*splits, *apart) for path in files_below(each)]
    return list(filter(has_label_suffix, [*visible(folder), *below]))


def _ground_truth(defective: Sequence[Path], annotations: Annotations, masks: dict[Path, Path]) -> dict[Path, Path]:
    """The masks in `ground_truth`. Once any test photo has a mask, each that is not in `masks` needs one there."""
    has_files = any(is_image(path) or path.suffix.lower() == ".json" for path in files_below(annotations.root))
    if not has_files and masks.keys().isdisjoint(defective):
        return {}
    found = dict[Path, Path]()
    for kind in dict.fromkeys(photo.parent for photo in defective):
        photos = by_id([photo for photo in defective if photo.parent == kind])
        paired, _ = annotations.pair(kind.name, photos, optional=masks)
        found |= {photos[name]: mask for name, mask in paired.items()}
    return found


def list_folders(folder: Path, good_labels: Sequence[str] = (), intake: Intake | None = None) -> Split:
    """MVTec AD, LOCO, AD 2, AutoVI, MPDD, BTAD, which says `ok`, and class folders under train, valid and test.

    The good photos of `train` and `valid` are for training, and the defective ones of all three are tested.
    """
    intake = intake or Intake()
    good = {GOOD, "ok", *map(str.casefold, good_labels)}

    def is_good(name: str) -> bool:
        return name.casefold() in good

    public = not (folder / TEST).is_dir() and (folder / "test_public").is_dir()
    test = folder / ("test_public" if public else TEST)
    annotations = Annotations.of(folder, is_good)
    splits = [folder / TRAIN, *_validation_folders(folder, annotations)]
    before_test = _find_before_test(splits, test, good, intake)
    in_test = _Found()
    with intake.passing_over("no test image is used"):
        in_test = _find_in_test(test, annotations)

    classes = in_test.classes | before_test.classes
    pairing = pair_labels(
        _label_files(folder, [*splits, test]),
        in_test.mask_images | before_test.mask_images,
        good=[photo for photo, name in classes.items() if is_good(name)],
        defective=[photo for photo, name in classes.items() if not is_good(name)],
        is_good_class=is_good,
        intake=intake,
    )
    marked = {photo: label for photo, label in pairing.contradicted.items() if photo not in Confirmed()}
    for_training = dict.fromkeys(photo for photo, name in before_test.classes.items() if is_good(name))
    train = [photo for photo in for_training if photo not in marked or intake.is_private]
    require(train, f"{folder / TRAIN / GOOD}: 0 training images; each site needs at least 1")

    tests = []
    with intake.passing_over("no test image is used"):
        defective_in_test = [photo for photo, name in in_test.classes.items() if not is_good(name)]
        masks = pairing.masks | _ground_truth(defective_in_test, annotations, pairing.masks)
        tested = [photo for photo in classes if photo not in for_training and photo not in marked]
        tests = [(photo, GOOD if is_good(classes[photo]) else classes[photo], masks.get(photo)) for photo in tested]
    # MVTec AD 2 shows each part under several lights, as 000_regular and 000_overexposed.
    groups = {path: f"{kind}/{path.stem.partition('_')[0]}" for path, kind, _ in tests if public}
    return Split(train, tests, annotations, [folder / "defects_config.json"], groups, marked, pairing.notes)


def _is_unsorted_export(folder: Path) -> bool:
    """Whether its `train` has label files and no class folder, as a tool's export of boxes does."""
    has_classes = any(each.name.casefold() not in _NO_CLASSES for each in subfolders(folder / TRAIN))
    return not has_classes and any(map(has_label_suffix, files_below(folder / TRAIN)))


def _list_visa(table: Path, name: str) -> Split:
    entries = read_manifest(table, Labels(["normal"], ["anomaly"]), name).entries
    tests = [(e.path, e.label if e.defective else GOOD, e.mask) for e in entries if e.split == TEST]
    return Split([e.path for e in entries if e.split == TRAIN and not e.defective], tests, tables=[table])


class _View(BaseModel):
    anomaly_class: str
    image_path: Path
    mask_path: str | None = None


class _RealIad(BaseModel):
    train: list[_View]
    test: list[_View]


def _list_real_iad(table: Path, folder: Path) -> Split:
    """The five views of a part share a folder, and are one group."""
    views = validate(_RealIad, read_json(table), table)
    tests = [
        (folder / v.image_path, GOOD, None)
        if v.anomaly_class == "OK"
        else (folder / v.image_path, Path(v.anomaly_class).name, folder / v.mask_path if v.mask_path else None)
        for v in views.test
    ]
    groups = {folder / v.image_path: v.image_path.parent.as_posix().casefold() for v in (*views.train, *views.test)}
    train = [folder / v.image_path for v in views.train if v.anomaly_class == "OK"]
    return Split(train, tests, tables=[table], groups=groups)


def _lister(folder: Path, good: Sequence[str], intake: Intake | None) -> Callable[[], Split] | None:
    if is_category(folder) and not _is_unsorted_export(folder):
        return partial(list_folders, folder, good, intake)
    name = own_name(folder)
    above = Path(os.path.normpath(folder / ".."))
    if (folder / "Data/Images").is_dir() and (above / _VISA_TABLE).is_file():
        return partial(_list_visa, above / _VISA_TABLE, name)
    tables = (place / within / f"{name}.json" for place in (above, above / "..") for within in _REAL_IAD_TABLES)
    table = next(filter(Path.is_file, tables), None) if (folder / "OK").is_dir() else None
    return partial(_list_real_iad, Path(os.path.normpath(table)), folder) if table else None


def categories_in(root: Path, good: Sequence[str] = (), intake: Intake | None = None) -> dict[str, Callable[[], Split]]:
    """By name, with the function that lists each. `root` holds them, or is one."""
    found = _lister(root, good, intake)
    if found:
        return {own_name(root): found}
    folders = subfolders(root)
    sizes = [f for f in folders if f.name.startswith("realiad_") and not f.name.startswith(_REAL_IAD_TABLES[1])]
    if sizes:
        require(len(sizes) == 1, f"data.root: {root} holds Real-IAD in several sizes; give one, such as {sizes[0]}")
        folders = subfolders(sizes[0])
    return {folder.name: found for folder in folders if (found := _lister(folder, good, intake))}


def find_categories(
    root: Path, wanted: Sequence[str] = (), good: Sequence[str] = (), intake: Intake | None = None
) -> dict[str, Split]:
    require(root.is_dir(), f"data.root: {root} is not a folder")
    found = categories_in(root, good, intake)
    require(
        found or not any(map(_is_unsorted_export, [root, *subfolders(root)])),
        f"data.root: {root} holds labelled photos, but no folder of good ones; move the export into a folder NG and "
        "the good photos into a folder OK beside it, or list them in a data.manifest",
    )
    require(
        found,
        f"data.root: {root} holds no category; expected <category>/train/good/ with images, "
        "or <site>/OK/ (data.good_labels gives other names)",
    )
    for name in wanted:
        require(name in found, f"data.categories: in {root}, {unknown('category', name, found)}")
    return {name: found[name]() for name in wanted or found}
