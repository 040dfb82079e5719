"""MVTec AD, MVTec LOCO and AutoVI folders, checked before any long work starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require, unknown
from fedrobust.core.parallel import cores, read_ahead
from fedrobust.core.progress import log, stage
from fedrobust.data.images import Photo, by_id, images_below, list_images, read_image, subfolders
from fedrobust.data.masks import Annotations
from fedrobust.data.repeats import Sketches, sketch, with_repeats
from fedrobust.data.truth import GOOD, GroundTruth

AUTOVI_SMALL = ("engine_wiring", "pipe_clip", "pipe_staple")
AUTOVI_LARGE = ("tank_screw", "underbody_pipes", "underbody_screw")

# A benchmark keeps its plain split unless it has this few parts for each image, which chance likenesses do not give.
_BURSTS = 2 / 3


@dataclass(frozen=True)
class Sample:
    """A test image. `truth` is None if it is good, or defective with no usable mask."""

    photo: Photo
    folder: str
    truth: GroundTruth | None = None

    @property
    def defective(self) -> bool:
        return self.folder != GOOD


@dataclass(frozen=True)
class Category:
    """One kind of part. `sites` is set where the sites are real: each one's share of the images.

    The fields after it describe a site whose images came as camera folders or in a manifest.
    """

    name: str
    train: list[Photo]
    test: list[Sample]
    synthetic: bool = False
    sites: list["Category"] = field(default_factory=list)
    listed: bool = False
    teaching: list[Photo] = field(default_factory=list)  # defective images that the user did not keep for the test
    sketches: dict[Path, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_sites(cls, name: str, sites: list["Category"], notes: Sequence[str] = ()) -> "Category":
        train, test = [p for site in sites for p in site.train], [s for site in sites for s in site.test]
        return cls(name, train, test, sites=sites, notes=[*notes, *(note for site in sites for note in site.notes)])


def is_category(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in ("train", "test"))


def find_categories(root: Path, wanted: Sequence[str] = ()) -> dict[str, Path]:
    """Category folders by name. `root` holds them, or is one."""
    require(root.is_dir(), f"data.root: {root} is not a folder")
    if is_category(root):
        found = {Path(os.path.abspath(root)).name: root}  # noqa: PTH100 (a link keeps its own name)
    else:
        found = {folder.name: folder for folder in subfolders(root) if is_category(folder)}
    require(
        found,
        f"data.root: {root} holds no category; expected <category>/train/good/ with images, "
        "or <site>/OK/ (data.good_labels gives other names)",
    )
    for name in wanted:
        require(name in found, f"data.categories: in {root}, {unknown('category', name, found)}")
    return {name: found[name] for name in wanted or found}


def _list_tests(folder: Path, annotations: Annotations) -> list[tuple[Path, str, Path | None]]:
    loose = list_images(folder / "test")
    require(not loose, f"{folder / 'test'}: its images must be in test/good or test/<defect>, not beside them")
    has_masks = bool(images_below(annotations.root))
    listed = []
    for kind in subfolders(folder / "test"):
        require(
            kind.name == GOOD or kind.name.lower() != GOOD,
            f"{kind}: would count as a kind of defect; rename it to {GOOD!r}",
        )
        for nested in subfolders(kind):
            require(not images_below(nested), f"{nested}: test images must lie directly in {kind}")
        files = by_id(list_images(kind))
        masks = annotations.pair(kind.name, files)[0] if has_masks and kind.name != GOOD else {}
        listed += [(path, kind.name, masks.get(name)) for name, path in files.items()]
    return listed


def with_truth(photo: Photo, kind: str, mask: Path | None, annotations: Annotations) -> Sample:
    if mask is None:
        return Sample(photo, kind)
    truth, (width, height) = annotations.read(mask), photo.size
    require(
        truth.shape == (height, width),
        f"{photo.path}: is {width} x {height}, but its mask {mask} is {truth.shape[1]} x {truth.shape[0]}",
    )
    if not truth.defects:
        log.warning("%s: its mask %s is empty, so it counts for image metrics only", photo.path, mask)
    return Sample(photo, kind, truth if truth.defects else None)


def marking_repeats(samples: Sequence[Sample], good: Sequence[Photo], sketches: Sketches) -> list[Sample]:
    """A defective part can look much like a good one, so each label is searched apart."""
    by_label = ([sample.photo for sample in samples if sample.defective == label] for label in (False, True))
    marked = {photo.path: photo for photos in by_label for photo in with_repeats(photos, good, sketches)}
    return [replace(sample, photo=marked[sample.photo.path]) for sample in samples]


def load_category(name: str, folder: Path, synthetic: bool = False) -> Category:
    """Decodes every image and mask once, so that a bad file is named now and not an hour in."""
    annotations = Annotations.of(folder)
    train_paths = images_below(folder / "train" / GOOD)
    require(train_paths, f"{folder / 'train' / GOOD}: 0 training images; each site needs at least 1")
    tests = _list_tests(folder, annotations)

    def check(entry: tuple[Path, str, Path | None]) -> Sample:
        path, kind, mask = entry
        image = read_image(path)
        photo = Photo.of(path, image)
        sketches[photo.path] = sketch(image)
        return with_truth(photo, kind, mask, annotations)

    entries = [(path, GOOD, None) for path in train_paths] + tests
    samples, sketches = [], dict[Path, np.ndarray]()
    with stage(f"{name}: checking images", len(entries)) as advance:
        for sample in read_ahead(check, entries, min(cores(), 8)):
            samples.append(sample)
            advance(1)
    train, test = [sample.photo for sample in samples[: len(train_paths)]], samples[len(train_paths) :]
    marked = train if synthetic else with_repeats(train, train, sketches)
    if len({photo.cluster for photo in marked}) <= _BURSTS * len(train):
        return Category(name, marked, marking_repeats(test, train, sketches), synthetic)
    return Category(name, train, test, synthetic)


def load_site_folders(root: Path, wanted: Sequence[str] = ()) -> list[Category]:
    """`<root>/<site>/<category>/train/good`, or `<root>/<site>/train/good` for one category, `default`."""
    require(root.is_dir(), f"data.root: {root} is not a folder")
    require(not is_category(root), f"data.root: with partitioning 'folders', {root} must hold the sites")
    found: dict[str, dict[str, Path]] = {}
    for site in subfolders(root):
        for name, folder in ({"default": site} if is_category(site) else find_categories(site)).items():
            found.setdefault(name, {})[site.name] = folder
    require(found, f"data.root: {root} holds no site; expected <site>/<category>/train/good/ with images")
    categories = []
    for name in wanted or found:
        require(name in found, f"data.categories: in {root}, {unknown('category', name, found)}")
        sites = [
            load_category(site.name, found[name][site.name])
            if site.name in found[name]
            else Category(site.name, [], [])
            for site in subfolders(root)
        ]
        categories.append(Category.of_sites(name, sites))
    return categories
