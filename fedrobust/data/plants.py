"""From a listing of plants' images to categories whose sites each have their own training and test images."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.limits import MAX_SITES
from fedrobust.core.parallel import cores, read_ahead
from fedrobust.core.progress import stage
from fedrobust.data import holdout
from fedrobust.data.confirmed import Confirmed, is_feedback
from fedrobust.data.ignore import blanked
from fedrobust.data.images import Framing, FramingFile, Photo
from fedrobust.data.intake import Intake
from fedrobust.data.inventory import CONTRADICTED, MASK
from fedrobust.data.kinds import kinds_of
from fedrobust.data.labels.reading import files_of_label
from fedrobust.data.layout import (
    DEFECTIVE,
    Category,
    Sample,
    contradiction_note,
    marking_repeats,
    warn_if_a_mask,
    with_truth,
)
from fedrobust.data.listing import CALIBRATION, TEST, TRAIN, Entry, Listing
from fedrobust.data.masks import Annotations
from fedrobust.data.repeats import sketch
from fedrobust.data.truth import GOOD


@dataclass(frozen=True)
class _Checked:
    entry: Entry
    sample: Sample
    sketch: np.ndarray


def _check_framing(photo: Photo) -> None:
    """An ignore mask must have the shape of what it is drawn on."""
    width, height = photo.view_size
    mask = photo.ignore
    if photo.ignore_file and mask is not None:
        path = photo.ignore_file.path
        drawn_on = photo.template_file.path if photo.template_file else photo.path
        require(mask.any() and not mask.all(), f"{path}: must be white where it is ignored, and black elsewhere")
        require(
            abs(mask.shape[1] * height / (mask.shape[0] * width) - 1) < 0.02,
            f"{path}: is {mask.shape[1]} x {mask.shape[0]}, another shape than {drawn_on} ({width} x {height})",
        )


def _check(entry: Entry, kind: str, framing: Framing, annotations: Annotations, intake: Intake) -> _Checked:
    photo, image = intake.read(entry.path, entry.group)
    photo = replace(photo.framed(framing), contradicted=bool(entry.mask) and not entry.defective)
    if intake.must_not_fail and intake.by_group:
        require(entry.group or entry.split == TEST, f"{entry.path}: is in no group, and privacy protects groups")
    _check_framing(photo)
    pose = photo.pose
    if pose and framing.template_file and not entry.defective:  # a defect may have left little that is like it
        advice = f"the template, {framing.template_file.path}, must be a close crop of one part, and not resized"
        require(not pose.error, f"{entry.path}: {pose.error} ({advice})")
    warn_if_a_mask(entry.path, image, kind)
    sample = Sample(photo, kind)
    with intake.passing_over("its mask is not used"):
        sample = with_truth(photo, kind, entry.mask if entry.defective else None, annotations)
    return _Checked(entry, sample, sketch(blanked(image, None if pose else photo.ignore)))


def _splits(name: str, good: Mapping[Photo, Entry], test_share: float) -> dict[Photo, str]:
    """An image takes its own `split`, or else its cluster's. If none is for the test, whole clusters are drawn."""
    given: dict[str, str] = {}
    for photo, entry in good.items():
        if entry.split:
            given[photo.cluster] = min(entry.split, given.get(photo.cluster, entry.split))
    split = {photo: entry.split or given.get(photo.cluster, "") for photo, entry in good.items()}
    clusters = len({photo.cluster for photo in good})
    require(
        clusters >= 3 or given or not any(photo.group for photo in good),
        f"site {name}: its good images form {clusters} groups, and bank, threshold and test need one each",
    )
    if TEST in split.values():
        return split
    free = [photo for photo in good if not split[photo]]
    leave = 0 if TRAIN in split.values() else 2
    return split | dict.fromkeys(holdout.draw_clusters(free, round(test_share * len(good)), leave, TEST), TEST)


def _private_splits(good: Mapping[Photo, Entry], test_share: float) -> dict[Photo, str]:
    return {p: entry.split or TEST * holdout.drawn_by_hash(p, test_share, TEST) for p, entry in good.items()}


def _site(name: str, images: list[_Checked], test_share: float, intake: Intake) -> Category:
    """Every defective image is tested. Good ones are held out as `split` says, or else by cluster."""
    images = sorted(images, key=lambda image: image.sample.photo.sha256)
    sketches = {image.sample.photo.path: image.sketch for image in images}
    usual = [image.sample.photo for image in images if not image.entry.defective]
    marked = marking_repeats([image.sample for image in images], usual, sketches)
    images = [replace(image, sample=sample) for image, sample in zip(images, marked, strict=True)]
    first: dict[str, Entry] = {}
    for image in images:
        twin = first.setdefault(image.sample.photo.pixels, image.entry)
        require(
            twin.defective == image.entry.defective or intake.must_not_fail,
            f"{twin.path}: is a copy of {image.entry.path}, with the other label",
        )
    good = {image.sample.photo: image.entry for image in images if not image.entry.defective}
    accepted = [photo for photo, entry in good.items() if is_feedback(entry.path) and not entry.split]
    good = {photo: entry for photo, entry in good.items() if photo not in accepted}
    split = _private_splits(good, test_share) if intake.is_private else _splits(name, good, test_share)
    train = [replace(photo, calibration=split[photo] == CALIBRATION) for photo in good if split[photo] != TEST]
    require(
        not all(photo.calibration for photo in train),
        f"site {name}: of its {len(good)} good images, none is left for its bank",
    )
    notes = []
    sides = Counter(group for group, _ in {(photo.group, split[photo]) for photo in good if photo.group})
    torn = sorted(group for group, count in sides.items() if count > 1)
    if torn:
        notes.append(
            f"site {name}: {len(torn)} groups, such as {torn[0][:40]}, lie in several splits, which flatters it"
        )
    repeats = [photo for photo in good if photo.repeat_of]
    if repeats:
        notes.append(
            f"site {name}: {len(repeats)} good images, such as {repeats[0].path.name}, nearly repeat each other, and "
            f"count as {len({photo.cluster for photo in repeats})}"
        )
    test = [image.sample for image in images if image.entry.defective or split.get(image.sample.photo) == TEST]
    test = [sample for sample in test if not sample.photo.contradicted]
    once = list({sample.photo.sha256: sample for sample in test}.values())
    if len(once) < len(test):
        notes.append(f"site {name}: {len(test) - len(once)} test images are copies of others, and are counted once")
    held_back = {image.sample.photo.sha256 for image in images if image.entry.split == TEST}
    teaching = [sample.photo for sample in once if sample.defective and sample.photo.sha256 not in held_back]
    if intake.is_private:  # no copy may speak for another, so they are left for the plan to refuse
        teaching = [image.sample.photo for image in images if image.entry.defective and image.entry.split != TEST]
    misplaced = sum(image.entry.defective and image.entry.split in (TRAIN, CALIBRATION) for image in images)
    if misplaced:
        notes.append(f"site {name}: {misplaced} defective images are tested, whatever their split; none is in a bank")
    train += [replace(photo, accepted=True) for photo in accepted]
    return Category(name, train, once, listed=True, teaching=teaching, sketches=sketches, notes=notes)


def group_of(path: Path, root: Path, pattern: re.Pattern[str], required: bool) -> str:
    relative = Path(os.path.relpath(path, root)).as_posix()
    match = pattern.search(relative)
    require(match or not required, f"data.group_pattern: {pattern.pattern!r} is not found in {relative}")
    return (match[min(1, pattern.groups)] or "").casefold() if match else ""


def _grouped(entry: Entry, root: Path, pattern: re.Pattern[str] | None) -> Entry:
    if entry.group or not pattern:
        return entry
    is_required = not entry.defective and not is_feedback(entry.path)
    return replace(entry, group=group_of(entry.path, root, pattern, is_required))


def _without_conflicts(images: list[_Checked], intake: Intake) -> list[_Checked]:
    """A real private site's images, less those on which it would spend twice: copies, and groups in two splits."""
    filings = defaultdict[Photo, set[tuple[bool, str]]](set)
    sides = defaultdict[str, set[bool]](set)
    for image in images:
        entry = image.entry
        filings[image.sample.photo].add((entry.defective, entry.split))
        if intake.by_group and not entry.defective and entry.split != TEST:
            sides[entry.group].add(entry.split == CALIBRATION)

    usable = dict[Photo, _Checked]()
    for image in images:
        entry = image.entry
        photo = image.sample.photo
        with intake.passing_over():
            require(len(filings[photo]) == 1, f"{entry.path}: is listed with two labels or splits")
            require(len(sides[entry.group]) <= 1, f"{entry.path}: its group has two splits")
            usable[photo] = image
    kept = intake.each_picture_once(list(usable), lambda photo: frozenset(filings[photo]))
    return [image for photo, image in usable.items() if photo in kept]


def load_plants(
    listing: Listing,
    wanted: Sequence[str],
    test_share: float,
    group_pattern: re.Pattern[str] | None,
    ignore_masks: Mapping[str, Path],
    templates: Mapping[str, Path],
    confirmed: Confirmed,
    intake: Intake,
) -> list[Category]:
    """Decodes every image once, so that a bad file is named now. Sites are numbered in the order of their names."""
    annotations = Annotations(Path(), None, listing.labels.is_good)

    def check(job: tuple[Entry, str, Framing]) -> _Checked | None:
        entry, kind, framing = job
        with intake.passing_over():
            return _check(_grouped(entry, listing.root, group_pattern), kind, framing, annotations, intake)
        return None

    sites, names = (sorted({getattr(entry, key) for entry in listing.entries}) for key in ("site", "category"))
    require(len(sites) <= MAX_SITES, f"the data has {len(sites):,} sites, which is over the limit of {MAX_SITES:,}")
    for key, files in (("data.ignore_masks", ignore_masks), ("data.templates", templates)):
        for site, path in files.items():
            require(site in sites, f"{key}: {unknown('site', site, sites)}")
            require(path.is_file(), f"{key}: {path} is not a file")
    categories = []
    for name in wanted or names:
        require(name in names, f"data.categories: {unknown('category', name, names)}")
        entries = [
            replace(entry, mask=None) if not entry.defective and entry.path in confirmed else entry
            for entry in listing.entries
            if entry.category == name
        ]
        contradicted = {entry.path: entry.mask for entry in entries if entry.mask and not entry.defective}
        if not intake.is_private:  # a release uses every image, as which label is whose can depend on the others
            entries = [entry for entry in entries if entry.path not in contradicted]
        notes = [*listing.notes, *map(contradiction_note, contradicted, contradicted.values())]
        if contradicted and all(entry.defective for entry in entries):
            raise FedRobustError(
                f"{notes[-1]}, as is every good photo; a class that is no defect needs a name such as OK"
            )
        framings = {
            site: Framing(
                FramingFile.of(ignore_masks.get(site) or listing.ignore.get((site, name))),
                FramingFile.of(templates.get(site) or listing.templates.get((site, name))),
            )
            for site in sites
        }
        kinds = kinds_of(entries, group_pattern, listing.labels.is_good)
        jobs = [(entry, kind, framings[entry.site]) for entry, kind in zip(entries, kinds, strict=True)]
        checked: dict[str, list[_Checked]] = {site: [] for site in sites}
        with stage(f"{name}: checking images", len(entries)) as advance:
            for image in read_ahead(check, jobs, min(cores(), 8)):
                if image:
                    checked[image.entry.site].append(image)
                advance(1)
        if intake.must_not_fail:
            checked = {site: _without_conflicts(found, intake) for site, found in checked.items()}
            intake.require_some([i for found in checked.values() for i in found if not i.entry.defective], name)
        shares = [
            _site(site, found, test_share, intake) if found else Category(site, [], [])
            for site, found in checked.items()
        ]
        uses = {file.path: "ignore mask" for file, _ in framings.values() if file}
        uses |= {file.path: "template" for _, file in framings.values() if file}
        labels = {entry.mask for entry in entries if entry.mask} | set(contradicted.values())
        uses |= {file.absolute(): MASK for label in labels for file in files_of_label(label)}
        uses |= {entry.path.absolute(): DEFECTIVE if entry.defective else GOOD for entry in entries}
        uses |= {path.absolute(): CONTRADICTED for path in contradicted}
        categories.append(replace(Category.of_sites(name, shares, notes), uses=uses))
    return categories
