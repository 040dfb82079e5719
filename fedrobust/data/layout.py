"""A category's images and masks, checked before any long work starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.core.errors import require, unknown
from fedrobust.core.parallel import cores, read_ahead
from fedrobust.core.progress import log, stage
from fedrobust.data.benchmarks import Split, categories_in, list_folders
from fedrobust.data.files import list_images, subfolders
from fedrobust.data.images import Photo
from fedrobust.data.intake import Intake
from fedrobust.data.inventory import CONTRADICTED, MASK, Files
from fedrobust.data.labels.reading import files_of_label
from fedrobust.data.listing import is_category
from fedrobust.data.masks import Annotations
from fedrobust.data.repeats import Sketches, sketch, with_repeats
from fedrobust.data.truth import GOOD, GroundTruth, coarse_mask, kind_name

DEFECTIVE = "defective"
AUTOVI_SMALL = ("engine_wiring", "pipe_clip", "pipe_staple")
AUTOVI_LARGE = ("tank_screw", "underbody_pipes", "underbody_screw")

# A benchmark keeps its plain split unless it has this few parts for each image, which chance likenesses do not give.
_BURSTS = 2 / 3
_MOST_OF_AN_IMAGE = 0.8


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
    uses: dict[Path, str] = field(default_factory=dict)  # of each file that was read
    inventory: list[Files] = field(default_factory=list)  # of all the run's data
    copies: list[Photo] = field(default_factory=list)  # those that a real private site left out

    @classmethod
    def of_sites(cls, name: str, sites: list["Category"], notes: Sequence[str] = ()) -> "Category":
        train = [p for site in sites for p in site.train]
        test = [s for site in sites for s in site.test]
        notes = [*notes, *(note for site in sites for note in site.notes)]
        uses = [site.uses.items() for site in sites]
        return cls(name, train, test, sites=sites, notes=notes, uses=dict(chain(*uses)))


def with_truth(photo: Photo, kind: str, mask: Path | None, annotations: Annotations) -> Sample:
    """The test image, whose photo knows the kind and the place of its defect, as it may also teach."""
    photo = replace(photo, kind="" if kind in (GOOD, DEFECTIVE) else kind_name(kind))
    if mask is None:
        return Sample(photo, kind)
    truth = annotations.read(mask, photo.path, photo.size)
    (width, height) = photo.size
    require(
        truth.shape == (height, width),
        f"{photo.path}: is {width} x {height}, but its mask {mask} is {truth.shape[1]} x {truth.shape[0]}",
    )
    if not truth.defects:
        log.warning("%s: its mask %s is empty, so it counts for image metrics only", photo.path, mask)
        return Sample(photo, kind)
    union = truth.union()
    if union.mean() > _MOST_OF_AN_IMAGE:
        log.warning("%s: its mask %s marks nearly all of it; a defect is white, and the rest black", photo.path, mask)
    on_the_part = photo.pose.mask_on_part(union) if photo.pose else union
    return Sample(replace(photo, marked=coarse_mask(on_the_part)), kind, truth)


def contradiction_note(photo: Path, label: Path) -> str:
    return f"{photo}: is filed as good, but {label} marks a defect on it, so it is left out"


def warn_if_a_mask(path: Path, image: Image.Image, kind: str) -> None:
    if kind != GOOD and len(image.getcolors(2) or ()) == 2:
        log.warning("%s: has only two colours, as a mask has, but is tested as a defective part", path)


def marking_repeats(samples: Sequence[Sample], good: Sequence[Photo], sketches: Sketches) -> list[Sample]:
    """A defective part can look much like a good one, so each label is searched apart."""
    by_label = ([sample.photo for sample in samples if sample.defective == label] for label in (False, True))
    marked = {photo.path: photo for photos in by_label for photo in with_repeats(photos, good, sketches)}
    return [replace(sample, photo=marked[sample.photo.path]) for sample in samples]


def _uses(split: Split) -> dict[Path, str]:
    masks = [file for _, _, mask in split.tests if mask for file in (*files_of_label(mask), *list_images(mask))]
    tested = {path: "good, for the test" if kind == GOOD else DEFECTIVE for path, kind, _ in split.tests}
    tested |= dict.fromkeys(split.contradicted, CONTRADICTED)
    uses = dict.fromkeys(split.tables, "table") | dict.fromkeys(masks, MASK) | tested
    return {path.absolute(): use for path, use in (uses | dict.fromkeys(split.train, "good, for training")).items()}


def load_category(name: str, source: Path | Split, synthetic: bool = False, intake: Intake | None = None) -> Category:
    """Decodes every image and mask once, so that a bad file is named now and not an hour in."""
    intake = intake or Intake()
    split = list_folders(source) if isinstance(source, Path) else source
    require(split.train, f"{name}: 0 training images; each site needs at least 1")

    def check(entry: tuple[Path, str, Path | None]) -> Sample | None:
        path, kind, mask = entry
        with intake.passing_over():
            photo, image = intake.read(path, split.groups.get(path, ""))
            sketches[photo.path] = sketch(image)
            warn_if_a_mask(path, image, kind)
            return with_truth(replace(photo, contradicted=path in split.contradicted), kind, mask, split.annotations)
        return None

    entries = [(path, GOOD, None) for path in split.train] + split.tests
    samples = []
    sketches = dict[Path, np.ndarray]()
    with stage(f"{name}: checking images", len(entries)) as advance:
        for sample in read_ahead(check, entries, min(cores(), 8)):
            samples.append(sample)
            advance(1)
    train = [sample.photo for sample in samples[: len(split.train)] if sample]
    test = [sample for sample in samples[len(split.train) :] if sample]
    intake.require_some(train, name)
    marked = train if synthetic else with_repeats(train, train, sketches)
    if len({photo.cluster for photo in marked}) <= _BURSTS * len(train):
        test = marking_repeats(test, train, sketches)
        train = marked
    notes = [*split.notes, *map(contradiction_note, split.contradicted, split.contradicted.values())]
    return Category(name, train, test, synthetic, notes=notes, uses=_uses(split))


def load_site_folders(root: Path, wanted: Sequence[str], good: Sequence[str], intake: Intake) -> list[Category]:
    """`<root>/<site>/<category>/train/good`, or `<root>/<site>/train/good` for one category, `default`."""
    require(root.is_dir(), f"data.root: {root} is not a folder")
    require(not is_category(root), f"data.root: with partitioning 'folders', {root} must hold the sites")
    found: dict[str, dict[str, Callable[[], Split]]] = {}
    for site in subfolders(root):
        listers = categories_in(site, good, intake)
        require(listers, f"data.root: {site} holds no category; expected <category>/train/good/ with images")
        for name, lister in listers.items():
            found.setdefault("default" if is_category(site) else name, {})[site.name] = lister
    require(found, f"data.root: {root} holds no site; expected <site>/<category>/train/good/ with images")
    categories = []
    for name in wanted or found:
        require(name in found, f"data.categories: in {root}, {unknown('category', name, found)}")
        sites = [
            load_category(site.name, found[name][site.name](), intake=intake)
            if site.name in found[name]
            else Category(site.name, [], [])
            for site in subfolders(root)
        ]
        categories.append(Category.of_sites(name, sites))
    return categories
