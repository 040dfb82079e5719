"""Reads LabelMe's JSON: one file for each photo."""

import base64
import math
from functools import partial
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from fedrobust.core.errors import require
from fedrobust.core.schema import validate
from fedrobust.data.decoding import decode
from fedrobust.data.labels.label_file import LabelledImage, Sidecar
from fedrobust.data.labels.shapes import Bitmap, Coordinate, Disc, Dots, Line, PixelPolygon, Shape, Size, box_corners

_Outlined = Literal["polygon", "oriented_rectangle", "rotation"]


class _Shape(BaseModel):
    label: str | int | None = None
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1)
    shape_type: Literal["rectangle", "circle", "line", "linestrip", "point", "points", "mask"] | _Outlined | None = None
    mask: str | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    width: PositiveInt = Field(alias="imageWidth")
    height: PositiveInt = Field(alias="imageHeight")
    photo: str | None = Field(None, alias="imagePath")


def is_labelme(content: object) -> bool:
    return isinstance(content, dict) and "shapes" in content


def _unpack(encoded: str, image_size: Size) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(decode("a shape's mask", base64.b64decode(encoded)).pixels))
    require(math.prod(pixels.shape[:2]) <= 4 * math.prod(image_size), "a shape's mask is far larger than its image")
    return np.any(pixels, axis=2)


def _shape(given: _Shape, image_size: Size) -> Shape:
    name = "" if given.label is None else str(given.label)
    points = np.array(given.points)
    match given.shape_type:
        case "rectangle":
            return PixelPolygon(name, box_corners(*points.min(0), *points.max(0)))
        case "circle":
            require(len(points) == 2, "a circle must have two points: its centre, and one on its edge")
            radius = math.dist(*given.points)
            return Disc(name, np.array([points[0] - radius, points[0] + radius]))
        case "point" | "points":
            return Dots(name, points)
        case "line" | "linestrip":
            return Line(name, points)
        case "mask":
            return Bitmap(name, points, partial(_unpack, given.mask or "", image_size))
    return PixelPolygon(name, points)


def read_labelme(content: object) -> Sidecar:
    file = validate(_File, content, "")
    size = (file.width, file.height)
    return Sidecar(LabelledImage(file.photo or "", size, [_shape(shape, size) for shape in file.shapes]))
