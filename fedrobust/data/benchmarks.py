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
from fedrobust.data.beside import MASK_FOLDERS, contradicted, masks_of, separate
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.files import by_id, files_below, is_image, list_images, subfolders, visible
from fedrobust.data.intake import Intake
from fedrobust.data.listing import TEST, TRAIN, Labels, is_category, own_name
from fedrobust.data.manifest import read_manifest
from fedrobust.data.masks import Annotations
from fedrobust.data.truth import GOOD

_VISA_TABLE = "split_csv/1cls.csv"
_REAL_IAD_TABLES = ("realiad_jsons/realiad_jsons", "realiad_jsons")


@dataclass(frozen=True)
class Split:
    """`tests` holds each image with its kind and its mask. `tables` are the other files that were read."""

    train: list[Path]
    tests: list[tuple[Path, str, Path | None]]
    annotations: Annotations = field(default_factory=lambda: Annotations(Path(), None))
    tables: list[Path] = field(default_factory=list)
    groups: dict[Path, str] = field(default_factory=dict)
    contradicted: dict[Path, Path] = field(default_factory=dict)  # each with its label; in `train` only under privacy


def _list_tests(
    folder: Path, test: Path, annotations: Annotations, good: set[str]
) -> list[tuple[Path, str, Path | None]]:
    require(not list_images(test), f"{test}: its images must be in test/good or test/<defect>, not beside them")
    files = [path for path in files_below(test) if not path.is_relative_to(annotations.root)]
    photos, images = separate(files, test)
    for nested in (photo.parent for photo in photos if photo.parent.parent != test):
        require(False, f"{nested}: test images must lie directly in {test / nested.relative_to(test).parts[0]}")
    kinds = {kind.name: by_id([photo for photo in photos if photo.parent == kind]) for kind in subfolders(test)}
    defects = {kind: found for kind, found in kinds.items() if kind.casefold() not in good}
    apart = [each for each in subfolders(folder) if each.name.casefold() in MASK_FOLDERS]
    files += [path for each in (folder, *apart) for path in visible(each) if path.is_file()]
    masks = masks_of([photo for found in defects.values() for photo in found.values()], files, images)
    if any(is_image(path) or path.suffix.lower() == ".json" for path in files_below(annotations.root)) or masks:
        for kind, found in defects.items():
            paired = annotations.pair(kind, found, optional=masks)[0]
            masks |= {found[name]: mask for name, mask in paired.items()}
    return [
        (p, kind if kind in defects else GOOD, masks.get(p)) for kind, found in kinds.items() for p in found.values()
    ]


def list_folders(folder: Path, good_labels: Sequence[str] = (), intake: Intake | None = None) -> Split:
    """MVTec AD, LOCO, AD 2, AutoVI, MPDD, and BTAD, which says `ok`."""
    intake = intake or Intake()
    good = {GOOD, "ok", *map(str.casefold, good_labels)}
    public = not (folder / TEST).is_dir() and (folder / "test_public").is_dir()
    test = folder / ("test_public" if public else TEST)
    annotations = Annotations.of(folder)
    goods = [each for each in subfolders(folder / TRAIN) if each.name.casefold() in good]
    train = list[Path]()
    marked = dict[Path, Path]()
    for each in goods:
        files = list(files_below(each))
        photos, masks = separate(files, each, each_alone=intake.is_private)
        unconfirmed = [photo for photo in photos if photo not in Confirmed()]
        with intake.passing_over("no label file is used"):
            marked |= contradicted(unconfirmed, (), files, masks, lambda name: name.casefold() in good)
        train += [photo for photo in photos if photo not in marked or intake.is_private]
    require(train, f"{folder / TRAIN / GOOD}: 0 training images; each site needs at least 1")
    tests = []
    with intake.passing_over("no test image is used"):
        tests = _list_tests(folder, test, annotations, good)
    # MVTec AD 2 shows each part under several lights, as 000_regular and 000_overexposed.
    groups = {path: f"{kind}/{path.stem.partition('_')[0]}" for path, kind, _ in tests if public}
    return Split(train, tests, annotations, [folder / "defects_config.json"], groups, marked)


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
    if is_category(folder):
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
        found,
        f"data.root: {root} holds no category; expected <category>/train/good/ with images, "
        "or <site>/OK/ (data.good_labels gives other names)",
    )
    for name in wanted:
        require(name in found, f"data.categories: in {root}, {unknown('category', name, found)}")
    return {name: found[name]() for name in wanted or found}
