"""Gives each photo the mask image or the label file that belongs to it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fedrobust.core.errors import DamagedFile, FedRobustError, require
from fedrobust.data.beside import Masks
from fedrobust.data.files import is_image
from fedrobust.data.intake import Intake
from fedrobust.data.labels.label_file import Export, LabelFile, LabelledImage, Sidecar
from fedrobust.data.labels.names import Likeness, Name, PhotoIndex
from fedrobust.data.labels.reading import IsGoodClass, defect_classes, has_label_suffix, read_labels
from fedrobust.data.masks import read_mask

_KEY_OF_LABELS = re.compile(rb'"(shapes|annotations)"')
_UNUSED = "that label is not used"


@dataclass
class Pairing:
    """Which label belongs to which photo.

    Attributes:
        masks: The mask image or label file of each defective photo that has one.
        contradicted: The photos that are filed as good though a label marks a defect on them, each with that label.
        notes: Which labels match no photo.
    """

    masks: dict[Path, Path] = field(default_factory=dict)
    contradicted: dict[Path, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Claim(NamedTuple):
    """One image of a label file, with the photos that fit its name best."""

    label: Path
    image: LabelledImage
    photos: list[Path]
    marks_a_defect: bool
    is_of_export: bool


def marks_a_defect(label: Path, photo: Path, is_good_class: IsGoodClass) -> bool:
    """Whether a mask or a label file marks anything on the photo, other than with a class such as OK."""
    if has_label_suffix(label):
        return bool(defect_classes(label, photo, is_good_class))
    return is_image(label) and bool(read_mask(label).any())


def _own_name(label: Path) -> Name:
    """The photo that a sidecar is named after: `part.txt` and `part.png.txt` both say `part`."""
    inner = Path(label.stem)
    return Name.of_file(inner) if is_image(inner) else Name.of_stem(label.stem)


def _read_unless_a_log(path: Path, defective: PhotoIndex) -> LabelFile | None:
    """Broken JSON may be a camera's log, which is then listed as unused."""
    try:
        return read_labels(path)
    except DamagedFile:
        if defective.nearest(_own_name(path), path) or _KEY_OF_LABELS.search(path.read_bytes()):
            raise
        return None


def _photos_of_sidecar(path: Path, labels: Sidecar, photos: PhotoIndex) -> list[Path]:
    """Its own name counts before the one inside it, which stays behind when files are renamed."""
    inside = labels.image.name
    own = _own_name(path)
    return photos.nearest(replace(own, suffix=own.suffix or inside.suffix), path) or photos.nearest(inside, path)


def _photos_of_export(path: Path, labels: Export, photos: Sequence[Path]) -> dict[LabelledImage, list[Path]]:
    """For each of its images, the photos that fit it best. Those below the file's own folder come first."""
    fitting = defaultdict[LabelledImage, dict[Path, tuple[bool, Likeness]]](dict)
    for photo in photos:
        for image in labels.candidates(photo):
            fitting[image][photo] = (photo.is_relative_to(path.parent), image.name.likeness(Name.of_file(photo)))
    best = {image: max(ranks.values()) for image, ranks in fitting.items()}
    return {image: [photo for photo, rank in fitting[image].items() if rank == best[image]] for image in labels.images}


def _claims(
    files: Collection[Path],
    good: Sequence[Path],
    defective: Sequence[Path],
    is_good_class: IsGoodClass,
    intake: Intake,
) -> Iterator[_Claim]:
    label_files = sorted(set(filter(has_label_suffix, files)))
    if not label_files:
        return
    photos = [*good, *defective]
    index = PhotoIndex(photos)
    defective_index = PhotoIndex(defective)
    for path in label_files:
        labels = None
        with intake.passing_over(_UNUSED):
            labels = _read_unless_a_log(path, defective_index)
        owners = {}
        if isinstance(labels, Sidecar):
            owners = {labels.image: _photos_of_sidecar(path, labels, index)}
        elif labels:
            owners = _photos_of_export(path, labels, photos)
        for image, fitting in owners.items():
            marks_one = not all(map(is_good_class, image.classes))
            yield _Claim(path, image, fitting, marks_one, is_of_export=isinstance(labels, Export))


def _check_one_owner(claim: _Claim, owners: Sequence[Path]) -> None:
    if len(owners) < 2:
        return
    either = " or ".join(map(str, owners[:2]))
    if claim.is_of_export:
        advice = "give each name with its folder and its extension"
        raise FedRobustError(f"{claim.label}: its image {claim.image.file_name} could be {either}; {advice}")
    advice = f"put it beside its photo, or name it {owners[0].name}{claim.label.suffix}"
    raise FedRobustError(f"{claim.label}: could be the mask of {either}; {advice}")


def _best_label(photo: Path, claims: Sequence[_Claim]) -> Path:
    """The label that marks a defect, and of several the one in the photo's folder, or else in one above it."""

    def rank(claim: _Claim) -> tuple[bool, bool, bool]:
        folder = claim.label.parent
        return claim.marks_a_defect, folder == photo.parent, photo.is_relative_to(folder)

    best = max(claims, key=rank)
    rivals = [claim.label for claim in claims if claim.label != best.label and rank(claim) == rank(best)]
    if rivals and best.marks_a_defect:
        raise FedRobustError(f"{photo}: has two masks, {best.label} and {rivals[0]}; keep one")
    return best.label


def _label_files_of(defective: Collection[Path], claims: Sequence[_Claim], intake: Intake) -> dict[Path, Path]:
    by_photo = defaultdict[Path, list[_Claim]](list)
    for claim in claims:
        owners = [photo for photo in claim.photos if photo in defective]
        could_be_a_good_photos = len(owners) < len(claim.photos)
        if not claim.marks_a_defect and (could_be_a_good_photos or len(owners) > 1):
            continue
        with intake.passing_over(_UNUSED):
            _check_one_owner(claim, owners)
            for photo in owners:
                by_photo[photo].append(claim)
    labels = {}
    for photo, own_claims in by_photo.items():
        with intake.passing_over(_UNUSED):
            labels[photo] = _best_label(photo, own_claims)
    return labels


def _mask_images_of(defective: Collection[Path], images: Masks, intake: Intake) -> dict[Path, Path]:
    masks = dict[Path, Path]()
    for mask, photos in images.items():
        owners = [photo for photo in photos if photo in defective]
        with intake.passing_over(_UNUSED):
            either = " or ".join(map(str, owners[:2]))
            require(len(owners) < 2, f"{mask}: could be the mask of {either}; put it beside its photo")
            for photo in owners:
                first = masks.setdefault(photo, mask)
                require(first == mask, f"{photo}: has two masks, {first} and {mask}")
    return masks


def _contradicted_by_claims(good: Collection[Path], claims: Sequence[_Claim]) -> dict[Path, Path]:
    """A label that could also be a defective photo's contradicts none. One that fits several good ones, all of them."""
    against = [claim for claim in claims if claim.marks_a_defect and all(photo in good for photo in claim.photos)]
    return {photo: claim.label for claim in against for photo in claim.photos}


def _contradicted_by_images(good: Collection[Path], images: Masks, intake: Intake) -> dict[Path, Path]:
    contradicted = {}
    for mask, photos in images.items():
        with intake.passing_over(_UNUSED):
            if len(photos) == 1 and photos[0] in good and read_mask(mask).any():
                contradicted[photos[0]] = mask
    return contradicted


def _unmatched_notes(claims: Sequence[_Claim]) -> list[str]:
    """A note for each export, and for each folder of sidecars, that marks defects on photos which are not there."""
    marking = defaultdict[Path, list[_Claim]](list)
    for claim in claims:
        if claim.marks_a_defect:
            marking[claim.label if claim.is_of_export else claim.label.parent].append(claim)
    notes = []
    for place, own_claims in marking.items():
        unmatched = [claim for claim in own_claims if not claim.photos]
        if not unmatched:
            continue
        first = unmatched[0]
        what = "labelled images" if first.is_of_export else "label files"
        example = first.image.file_name[-100:] if first.is_of_export else first.label.name
        notes.append(f"{place}: no photo matches {len(unmatched)} of its {len(own_claims)} {what}, such as {example!r}")
    return notes


def contradicted_by(
    files: Collection[Path],
    good: Sequence[Path],
    defective: Sequence[Path],
    is_good_class: IsGoodClass,
    intake: Intake,
) -> dict[Path, Path]:
    """The good photos on which one of these label files marks a defect, each with that file."""
    claims = list(_claims(files, good, defective, is_good_class, intake))
    return _contradicted_by_claims(set(good), claims)


def pair_labels(
    files: Collection[Path],
    images: Masks,
    good: Sequence[Path],
    defective: Sequence[Path],
    is_good_class: IsGoodClass,
    intake: Intake,
) -> Pairing:
    """Pair the photos with the label files among `files`, and with the mask `images` that `separate` found.

    A mask image goes before a label file, as tools export the one from the other.
    """
    claims = list(_claims(files, good, defective, is_good_class, intake))
    masks = _label_files_of(set(defective), claims, intake) | _mask_images_of(set(defective), images, intake)
    contradicted = _contradicted_by_images(set(good), images, intake) | _contradicted_by_claims(set(good), claims)
    return Pairing(masks, contradicted, _unmatched_notes(claims))
