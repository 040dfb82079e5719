"""How photos are taken in. Under privacy no photo may decide another's fate, or whether a real site takes part."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from fedrobust.core.errors import FedRobustError, require
from fedrobust.data.images import FULL_DEPTH, Photo, check_depth, read_image


@dataclass(frozen=True)
class Intake:
    """The rules for reading a data set, and what they made of its bad files.

    Attributes:
        must_not_fail: A real private site that stopped over one file would give that file away, so it leaves it out.
        by_group: Privacy protects whole groups, so a photo may decide for those of its own group.
        notes: Why each file was left out.
        copies: The photos that were left out as copies. A ledger may know a picture by one of them.
    """

    bit_depth: int = FULL_DEPTH
    depth_is_chosen: bool = False
    is_private: bool = False
    must_not_fail: bool = False
    by_group: bool = False
    notes: list[str] = field(default_factory=list)
    copies: list[Photo] = field(default_factory=list)

    @contextmanager
    def passing_over(self, outcome: str = "it is left out") -> Iterator[None]:
        """Turn a bad file's error into a note, where the site must not fail."""
        try:
            yield
        except (FedRobustError, OSError) as error:
            if not self.must_not_fail:
                raise
            self.notes.append(f"{error}; {outcome}")

    def read(self, path: Path, group: str = "") -> tuple[Photo, Image.Image]:
        image = read_image(path, None, self.bit_depth)
        photo = replace(Photo.of(path, image, self.bit_depth), group=group)
        if self.must_not_fail:
            check_depth([photo], path, self.depth_is_chosen)
        return photo, image

    def each_picture_once(self, photos: Sequence[Photo], filing: Callable[[Photo], Hashable]) -> set[Photo]:
        """One of each set of copies, and none where they differ in their `filing`, such as their label.

        Preferring one would let a new copy move a picture from one release to another, which changes both.
        """
        pictures = defaultdict[Hashable, list[Photo]](list)
        for photo in sorted(photos, key=lambda photo: photo.sha256):
            pictures[photo.pixels, photo.group if self.by_group else ""].append(photo)
        kept = set()
        for first, *others in pictures.values():
            if len({(filing(photo), photo.group, photo.peak) for photo in (first, *others)}) == 1:
                kept.add(first)
                outcome = "and is left out"
            else:
                outcome = "but its label, split, group or depth differs, so no copy is used"
            self.notes.extend(f"{photo.path}: is a copy of {first.path}, {outcome}" for photo in others)
        self.copies.extend(photo for photo in photos if photo not in kept)
        return kept

    def require_some(self, photos: Sequence[object], name: str) -> None:
        """Stop, with the first cause, if all of a site's photos were left out."""
        require(photos, f"{name}: has no good image that can be used" + "".join(f": {n}" for n in self.notes[:1]))
