"""Masks from the JSON files of LabelMe and COCO."""

import base64
import math
import os
import warnings
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, PositiveInt, model_validator

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.data.decoding import check_size, decode

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe draws them
_NO_DEFECT = ("_background_", "__ignore__")
_Polygon = Literal["polygon", "oriented_rectangle", "rotation"]
_Coordinate = Annotated[float, Field(ge=-1e5, le=1e6)]


class _Shape(BaseModel):
    label: str | int | None = None
    points: list[tuple[_Coordinate, _Coordinate]] = Field(min_length=1)
    shape_type: Literal["rectangle", "circle", "line", "linestrip", "point", "points", "mask"] | _Polygon | None = None
    mask: str | None = None


class LabelMe(BaseModel):
    shapes: list[_Shape]
    width: PositiveInt = Field(alias="imageWidth")
    height: PositiveInt = Field(alias="imageHeight")
    photo: str | None = Field(None, alias="imagePath")

    def mask(self, _photo: Path) -> np.ndarray:
        check_size(self.width, self.height)
        image = Image.new("1", (self.width, self.height))
        draw = ImageDraw.Draw(image)
        for shape in self.shapes:
            points, kind, ink = shape.points, shape.shape_type, int(shape.label not in _NO_DEFECT)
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
    segmentation: list[Annotated[list[_Coordinate], Field(min_length=6)]] | _RunLengths | None = None
    bbox: list[_Coordinate] = Field(default_factory=list)


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_Annotation]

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
        self._images, self._annotations = defaultdict(list), defaultdict(list)
        for image in content.images:
            self._images[parts_of(image.file_name)[0]].append(image)
        for annotation in content.annotations:
            self._annotations[annotation.image_id].append(annotation)

    def entry(self, photo: Path) -> _CocoImage | None:
        """Of those with the photo's name, the one with the most folders in common."""

        def in_common(image: _CocoImage) -> list[bool]:
            return [a == b for a, b in zip(parts_of(image.file_name), parts_of(str(photo)), strict=False)]

        def of_another(image: _CocoImage) -> bool:
            """Its folders lead to another file, such as the photo of that name in OK."""
            folders = parts_of(image.file_name)[:0:-1]
            there = [above.joinpath(*folders, photo.name) for above in photo.parents[len(folders) :][:1]]
            return any(os.path.isfile(path) and not path.samefile(photo) for path in there if photo.exists())  # noqa: PTH113

        named = (image for image in self._images.get(photo.stem, []) if not of_another(image))
        found = sorted(named, key=in_common, reverse=True)
        require(len(found) < 2 or in_common(found[0]) > in_common(found[1]), f"it has several images {photo.name}")
        return found[0] if found else None

    def mask(self, photo: Path) -> np.ndarray:
        from pycocotools import mask as tools

        require(image := self.entry(photo), f"it has no image {photo.name}")
        assert image
        check_size(image.width, image.height)
        mask = np.zeros(shape := (image.height, image.width), bool)
        unfilled = f"the run lengths of {photo.name} do not fill its image"
        for annotation in self._annotations[image.id]:
            given: Any = annotation.segmentation or np.array([annotation.bbox], float).reshape(1, 4)
            if isinstance(given, _RunLengths):
                require(given.size == shape, f"a mask of {photo.name} has another size than its image")
                packed = isinstance(given.counts, str)
                require(packed or np.sum(given.counts) == mask.size, unfilled)
                pieces = [given.model_dump() if packed else tools.frPyObjects(given.model_dump(), *shape)]
            else:
                pieces = tools.frPyObjects(given, *shape)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy
                for piece in pieces:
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
