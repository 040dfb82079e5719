"""What a label file says, whatever its format: images, each with its shapes."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.data.labels.names import Name, written_path
from fedrobust.data.labels.shapes import BACKGROUND, Shape, Size

_MOST_NAMESAKES = 20  # where more images have one name, it is their folders that name them
_MOST_LETTERS = 4096  # of a path


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """One image of a label file.

    Attributes:
        file_name: As the label file writes it. It can be empty.
        size: The size of the image that the shapes were drawn on, if the file states it.
        tags: Classes that it has as a whole, with no area.
        is_relative: Its coordinates are shares of the photo's width and height.
        size_tells_frame: A size from before the photo's EXIF rotation means that the shapes are from before it too.
    """

    file_name: str
    size: Size | None
    shapes: Sequence[Shape]
    tags: Sequence[str] = ()
    is_relative: bool = False
    size_tells_frame: bool = True

    def __post_init__(self) -> None:
        require(len(self.file_name) <= _MOST_LETTERS, f"an image's name is over {_MOST_LETTERS:,} letters long")

    @cached_property
    def name(self) -> Name:
        return Name.of_file(written_path(self.file_name))

    @property
    def classes(self) -> list[str]:
        """The class of each shape, and each tag."""
        names = [*(shape.class_name for shape in self.shapes), *self.tags]
        return [name for name in names if name not in BACKGROUND]


@dataclass(frozen=True)
class Sidecar:
    """A label file of one photo, which is named after it. `names_file` is where its class names came from."""

    image: LabelledImage
    names_file: Path | None = None

    def image_of(self, _photo: Path) -> LabelledImage:
        return self.image


class Export:
    """A label file of many photos, which it names."""

    def __init__(self, images: Sequence[LabelledImage]) -> None:
        self.images = images
        self._index = defaultdict[tuple[str, ...], list[LabelledImage]](list)  # by a key and the nearest folders
        for image in images:
            for key in image.name.index_keys:
                for depth in range(len(image.name.folders) + 1):
                    self._index[key, *image.name.folders[:depth]].append(image)

    def candidates(self, photo: Path) -> list[LabelledImage]:
        """The images whose names fit the photo best. More than one means that the file does not tell them apart."""
        name = Name.of_file(photo)
        for key in name.index_keys:
            for depth in range(len(name.folders), -1, -1):
                namesakes = self._index.get((key, *name.folders[:depth]), [])
                if len(namesakes) > _MOST_NAMESAKES:
                    break
                fitting = [image for image in namesakes if name.fits(image.name) and not _is_another(image, photo)]
                if fitting:
                    best = max(name.likeness(image.name) for image in fitting)
                    return [image for image in fitting if name.likeness(image.name) == best]
        return []

    def image_of(self, photo: Path) -> LabelledImage | None:
        candidates = self.candidates(photo)
        names = " and ".join(repr(image.file_name) for image in candidates[:2])
        require(len(candidates) < 2, f"several of its images could be {photo.name}, such as {names}; keep one")
        return candidates[0] if candidates else None


LabelFile = Sidecar | Export


def _is_another(image: LabelledImage, photo: Path) -> bool:
    """Whether the image's name leads to a file that is no copy of this photo, such as the one of that name in OK."""
    written = written_path(image.file_name)
    folders = written.parent.parts
    if len(folders) >= len(photo.parents) or not photo.exists():
        return False
    above = photo.parents[len(folders)].joinpath(*folders)
    places = {above / photo.name, above / written.name}
    existing = [path for path in places if os.path.isfile(path)]  # noqa: PTH113 (a name can be too long)
    return any(not path.samefile(photo) and not filecmp.cmp(path, photo, shallow=False) for path in existing)
