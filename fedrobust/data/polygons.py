"""Masks from the JSON files of LabelMe and COCO."""

import base64
import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, PositiveInt, model_validator

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.data.decoding import check_size, decode

# As LabelMe draws them.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_MOST_FOLDERS = 32  # of a file's name, that are compared
_MOST_NAMESAKES = 20  # where more images have one name, it is their folders that name them
_NO_DEFECT = ("_background_", "__ignore__")
_Polygon = Literal["polygon", "oriented_rectangle", "rotation"]
_Coordinate = Annotated[float, Field(ge=-1e5, le=1e6)]


# What the labels of one image may cost to draw.
_MOST_SHAPES = 10_000
_MOST_POINTS = 200_000
_MOST_OUTLINE = 2_000_000  # pixels of length
_MOST_PAINTED = 5_000_000_000  # pixels of area


def _check_drawable(outlines: Sequence[np.ndarray], width: int, height: int, whole_masks: int = 0) -> None:
    """Refuse labels that would take long to draw. `outlines` are `[n, 2]`; `whole_masks` each fill the image."""
    check_size(width, height)
    require(len(outlines) + whole_masks <= _MOST_SHAPES, f"an image is over the limit of {_MOST_SHAPES:,} shapes")
    require(sum(map(len, outlines)) <= _MOST_POINTS, f"an image is over the limit of {_MOST_POINTS:,} points")
    reach = max(width, height)
    length = 0.0
    painted = float(whole_masks * width * height)
    for points in outlines:
        require(
            points.min() >= -reach and (points <= (width + reach, height + reach)).all(),
            f"a shape has a point far outside its image of {width} x {height}",
        )
        length += np.abs(points - np.roll(points, 1, 0)).max(1).sum()
        painted += np.ptp(points, axis=0).prod()
    require(length <= _MOST_OUTLINE, f"an image's outlines are over the limit of {_MOST_OUTLINE:,} pixels in length")
    require(painted <= _MOST_PAINTED, f"an image's shapes are over the limit of {_MOST_PAINTED:,} pixels in area")


class _Shape(BaseModel):
    label: str | int | None = None
    points: list[tuple[_Coordinate, _Coordinate]] = Field(min_length=1)
    shape_type: Literal["rectangle", "circle", "line", "linestrip", "point", "points", "mask"] | _Polygon | None = None
    mask: str | None = None

    @property
    def extent(self) -> np.ndarray:
        """Its points, or for a circle the corners of its box."""
        if self.shape_type != "circle":
            return np.array(self.points)
        radius = math.dist(*self.points)
        return np.add(self.points[0], [[-radius], [radius]])


class LabelMe(BaseModel):
    shapes: list[_Shape]
    width: PositiveInt = Field(alias="imageWidth")
    height: PositiveInt = Field(alias="imageHeight")
    photo: str | None = Field(None, alias="imagePath")

    def classes(self, _photo: Path) -> list[str]:
        return [str(shape.label) for shape in self.shapes if shape.label not in _NO_DEFECT]

    def mask(self, _photo: Path) -> np.ndarray:
        _check_drawable([shape.extent for shape in self.shapes], self.width, self.height)
        image = Image.new("1", (self.width, self.height))
        draw = ImageDraw.Draw(image)
        for shape in self.shapes:
            points = shape.points
            kind = shape.shape_type
            ink = int(shape.label not in _NO_DEFECT)
            box = [*np.min(points, 0).tolist(), *np.max(points, 0).tolist()]
            if kind == "rectangle":
                draw.rectangle(box, ink)
            elif kind == "circle":
                draw.circle(points[0], math.dist(*points), ink)
            elif kind in ("point", "points"):
                for point in points:
                    draw.circle(point, _POINT_RADIUS, ink)
            elif kind in ("line", "linestrip"):
                draw.line(points, ink, _LINE_WIDTH)
            elif kind == "mask":
                inside = np.asarray(decode("a shape's mask", base64.b64decode(shape.mask or "")).pixels)
                fits = inside.shape[0] * inside.shape[1] <= 4 * self.width * self.height
                require(fits, "a shape's mask is far larger than its image")
                image.paste(ink, (int(box[0]), int(box[1])), Image.fromarray(np.atleast_3d(inside).any(2)))
            else:
                draw.polygon(points, ink, ink)
        return np.asarray(image)


class _CocoImage(BaseModel, coerce_numbers_to_str=True):
    id: str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _RunLengths(BaseModel):
    size: tuple[PositiveInt, PositiveInt]
    counts: list[Annotated[int, Field(ge=0, lt=2**31)]] | str


class _Annotation(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    category_id: str | None = None
    segmentation: list[Annotated[list[_Coordinate], Field(min_length=6)]] | _RunLengths | None = None
    bbox: list[_Coordinate] = Field(default_factory=list)

    @property
    def outlines(self) -> list[np.ndarray]:
        """Its polygons, or else its box, each as `[n, 2]` points. A mask of run lengths has none."""
        if isinstance(self.segmentation, _RunLengths):
            return []
        if self.segmentation:
            return [np.reshape(flat[: len(flat) // 2 * 2], (-1, 2)) for flat in self.segmentation]
        require(len(self.bbox) == 4, "an annotation has neither a segmentation nor a box")
        left, top, width, height = self.bbox
        return [np.array([(0, 0), (0, height), (width, height), (width, 0)]) + np.array([left, top])]


class _CocoClass(BaseModel, coerce_numbers_to_str=True):
    id: str | None = None
    name: str = ""


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_Annotation]
    categories: list[_CocoClass] | None = None

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        require(len({image.id for image in self.images}) == len(self.images), "two of its images have one id")
        return self


def parts_of(name: str) -> tuple[str, ...]:
    """From the last to the first, without the extension."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.stem, *path.parent.parts[::-1]


class Coco:
    def __init__(self, content: _CocoFile) -> None:
        self._images = defaultdict[tuple[str, ...], list[_CocoImage]](list)  # under each start of their `parts_of`
        self._annotations = defaultdict[str, list[_Annotation]](list)
        self._class_names = {category.id: category.name for category in content.categories or ()}
        for image in content.images:
            parts = parts_of(image.file_name)[:_MOST_FOLDERS]
            for length in range(1, len(parts) + 1):
                self._images[parts[:length]].append(image)
        for annotation in content.annotations:
            self._annotations[annotation.image_id].append(annotation)

    def classes(self, photo: Path) -> list[str]:
        image = self.entry(photo)
        annotations = self._annotations[image.id] if image else []
        return [self._class_names.get(annotation.category_id, "") for annotation in annotations]

    def photos_apart_from(self, photos: Collection[Path], others: Collection[Path]) -> list[Path]:
        """Those of the photos that it lists, under an entry that fits no second one of them or of the `others`."""

        def entry_id(photo: Path) -> str | None:
            with suppress(FedRobustError):
                image = self.entry(photo)
                return image.id if image else None
            return None

        claims = Counter(map(entry_id, [*photos, *others]))
        return [photo for photo in photos if entry_id(photo) is not None and claims[entry_id(photo)] == 1]

    def entry(self, photo: Path) -> _CocoImage | None:
        """The image of that name whose folders agree best with the photo's."""
        parts = parts_of(str(photo))[:_MOST_FOLDERS]

        def in_common(image: _CocoImage) -> list[bool]:
            return [a == b for a, b in zip(parts_of(image.file_name), parts, strict=False)]

        def of_another(image: _CocoImage) -> bool:
            """Its folders lead to another file, such as the photo of that name in OK."""
            folders = parts_of(image.file_name)[:0:-1]
            there = [above.joinpath(*folders, photo.name) for above in photo.parents[len(folders) :][:1]]
            return any(os.path.isfile(path) and not path.samefile(photo) for path in there if photo.exists())  # noqa: PTH113

        for length in range(len(parts), 0, -1):
            candidates = self._images.get(parts[:length], [])
            if length == 1 and len(candidates) > _MOST_NAMESAKES:
                return None
            found = sorted((image for image in candidates if not of_another(image)), key=in_common, reverse=True)
            if found:
                is_clear = len(found) == 1 or in_common(found[0]) > in_common(found[1])
                require(is_clear, f"it has several images {photo.name}")
                return found[0]
        return None

    def mask(self, photo: Path) -> np.ndarray:
        from pycocotools import mask as tools

        image = self.entry(photo)
        require(image, f"it has no image {photo.name}")
        assert image
        annotations = self._annotations[image.id]
        shape = (image.height, image.width)
        runs = [each.segmentation for each in annotations if isinstance(each.segmentation, _RunLengths)]
        outlines = [outline for each in annotations for outline in each.outlines]
        _check_drawable(outlines, image.width, image.height, len(runs))

        mask = np.zeros(shape, bool)
        unfilled = f"the run lengths of {photo.name} do not fill its image"
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy
            if outlines:
                pieces = tools.frPyObjects([outline.ravel().tolist() for outline in outlines], *shape)
                mask |= tools.decode(tools.merge(pieces)) > 0
            for given in runs:
                require(given.size == shape, f"a mask of {photo.name} has another size than its image")
                packed = isinstance(given.counts, str)
                require(packed or np.sum(given.counts) == mask.size, unfilled)
                piece = given.model_dump() if packed else tools.frPyObjects(given.model_dump(), *shape)
                inside = tools.decode(piece) > 0  # what the runs leave out is whatever was in memory
                require(inside.sum() == tools.area(piece), unfilled)
                mask |= inside
        return mask


@lru_cache(maxsize=32)
def _read(path: Path, _stamp: object) -> LabelMe | Coco | None:
    content = read_json(path)
    if isinstance(content, dict) and "shapes" in content:
        return validate(LabelMe, content, path)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        return Coco(validate(_CocoFile, content, path))
    return None


def read_labels(path: Path) -> LabelMe | Coco | None:
    """None for JSON of another kind, such as a camera's settings."""
    return _read(path, (path.stat().st_mtime_ns, path.stat().st_size))


def read_polygons(path: Path, photo: Path) -> np.ndarray:
    labels = read_labels(path)
    try:
        require(labels, "it is neither a LabelMe nor a COCO file")
        assert labels
        return labels.mask(photo)
    except (ValueError, TypeError) as error:
        raise FedRobustError(f"{path}: gives no mask: {error}") from error
