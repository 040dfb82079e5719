"""Operators' marks as labels of a plant's photos."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.data.images import Photo
from fedrobust.data.intake import Intake
from fedrobust.federation.site import Site
from fedrobust.line.marks import Mark
from fedrobust.plant.inputs import Label


@dataclass(frozen=True)
class MarkReader:
    """Turns marks into labels.

    Attributes:
        intake: Reads the images, and says whether one that is gone is an error or a note.
        pattern: Finds an image's group in the name under which it came to the line.
    """

    intake: Intake
    pattern: re.Pattern[str] | None

    def new_labels(self, marks: Sequence[Mark], known: Sequence[Label], accepted: Collection[str]) -> list[Label]:
        """The labels that these marks add to the `known` ones, or correct.

        Every defect is learned. A false alarm is only learned if it is among the `accepted` images, since a defect
        that was marked as good would pass from then on.
        """
        known_by_image = {label.sha256: label for label in known}
        labels = []
        for mark in marks:
            is_to_be_learned = mark.defective or (mark.was_mistake and mark.sha256 in accepted)
            before = known_by_image.get(mark.sha256)
            if before and before.defective == mark.defective and (before.photo or not is_to_be_learned):
                continue
            photo = None
            with self.intake.passing_over("it teaches nothing"):
                photo = self._photo(mark) if is_to_be_learned and (mark.path or mark.was_mistake) else None
            label = Label(sha256=mark.sha256, defective=mark.defective, photo=photo, was_mistake=mark.was_mistake)
            if label != before:
                labels.append(label)
        return labels

    def _photo(self, mark: Mark) -> Photo:
        photo, _ = self.intake.read(mark.kept_image(), self._group(Path(mark.source)))
        require(photo.sha256 == mark.sha256, f"{mark.path}: is not the image of decision {mark.decision}")
        return replace(photo, kind=mark.kind)

    def _group(self, source: Path) -> str:
        """The group in a frame's name, or else in that of its folder. Higher folders name no lot."""
        if not self.pattern:
            return ""
        match = self.pattern.search(source.name) or self.pattern.search(f"/{source.parent.name}/{source.name}")
        return (match[min(1, match.re.groups)] or "").casefold() if match else ""


def _names(labels: Iterable[Label]) -> set[str]:
    """The hashes by which these labels' images are known: of their files, and of their pixels."""
    return {name for label in labels for name in (label.sha256, label.photo and label.photo.pixels) if name}


def all_but_labelled(photos: Iterable[Photo], labels: Iterable[Label]) -> list[Photo]:
    names = _names(labels)
    return [photo for photo in photos if photo.sha256 not in names and photo.pixels not in names]


def _and_those_not_there(photos: Sequence[Photo], labels: Iterable[Label]) -> list[Photo]:
    """The photos, and after them those of the labels that show another picture."""
    by_pixels = {photo.pixels or photo.sha256: photo for photo in photos}
    new = {label.photo.pixels: label.photo for label in labels if label.photo and label.photo.pixels not in by_pixels}
    return [*photos, *new.values()]


def relabelled_defects(defects: Sequence[Photo], labels: Sequence[Label]) -> list[Photo]:
    """A plant's defective photos, as its folders and its labels together have them."""
    kept = all_but_labelled(defects, (label for label in labels if not label.defective))
    return _and_those_not_there(kept, (label for label in labels if label.defective))


def relabelled(site: Site, labels: Sequence[Label]) -> Site:
    """The site whose photos have these labels, whatever folder they lie in. The labels' photos have its mask."""
    defective = [label for label in labels if label.defective]
    photos = all_but_labelled(site.photos, defective)
    require(photos, "every good photo that the site learns from has been marked as defective")
    accepted = [label for label in labels if not label.defective and label.photo]
    # Under privacy a photo's place in a release must not depend on the gate, which has seen other photos.
    set_no_threshold = defective if site.config.privacy else [*defective, *accepted]
    return replace(
        site,
        photos=photos,
        held_out=all_but_labelled(site.held_out, set_no_threshold),
        suspects=tuple(all_but_labelled(site.suspects, set_no_threshold)),
        accepted=tuple(_and_those_not_there(all_but_labelled(site.accepted, defective), accepted)),
        defects=relabelled_defects(site.defects, labels) if site.method.learns_from_defects else [],
    )
