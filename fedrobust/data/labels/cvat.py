"""Reads the XML of "CVAT for images": one file for a whole task."""

from functools import partial
from typing import Annotated
from xml.etree.ElementTree import Element

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.limits import MAX_IMAGE_PIXELS
from fedrobust.core.schema import validate
from fedrobust.data.labels.label_file import Export, LabelledImage
from fedrobust.data.labels.shapes import (
    Bitmap,
    Coordinate,
    Dots,
    Line,
    Polygon,
    Shape,
    box_corners,
    ellipse_outline,
    turned,
)

ROOT_TAG = "annotations"
_THROUGH_POINTS = {"polygon": Polygon, "polyline": Line, "points": Dots}
_TAG = "tag"
_Length = Annotated[int, Field(ge=0, le=MAX_IMAGE_PIXELS)]


def _split_points(text: str) -> list[list[str]]:
    return [point.split(",") for point in text.split(";")]


def _split_runs(text: str) -> list[str]:
    return text.split(",")


class _Image(BaseModel):
    name: str
    width: PositiveInt
    height: PositiveInt


class _Layer(BaseModel):
    z_order: int = 0


class _Box(BaseModel):
    xtl: Coordinate
    ytl: Coordinate
    xbr: Coordinate
    ybr: Coordinate
    rotation: Coordinate = 0  # degrees clockwise about the centre


class _Ellipse(BaseModel):
    cx: Coordinate
    cy: Coordinate
    rx: Coordinate
    ry: Coordinate
    rotation: Coordinate = 0


class _Points(BaseModel):
    points: Annotated[list[tuple[Coordinate, Coordinate]], Field(fail_fast=True), BeforeValidator(_split_points)]


class _Mask(BaseModel):
    """Runs of unmarked and of marked pixels in turn, row by row within a box."""

    rle: Annotated[list[_Length], Field(fail_fast=True), BeforeValidator(_split_runs)]
    left: Coordinate
    top: Coordinate
    width: _Length
    height: _Length


def _unpack(mask: _Mask) -> np.ndarray:
    is_marked = np.arange(len(mask.rle)) % 2 == 1
    return np.repeat(is_marked, mask.rle).reshape(mask.height, mask.width)


def _shape(element: Element, image_name: str) -> Shape:
    name = element.get("label", "")
    where = f"{image_name}: {element.tag}"
    if element.tag == "box":
        box = validate(_Box, element.attrib, where)
        return Polygon(name, turned(box_corners(box.xtl, box.ytl, box.xbr, box.ybr), box.rotation))
    if element.tag == "ellipse":
        ellipse = validate(_Ellipse, element.attrib, where)
        return Polygon(name, ellipse_outline((ellipse.cx, ellipse.cy), (ellipse.rx, ellipse.ry), ellipse.rotation))
    if element.tag == "mask":
        mask = validate(_Mask, element.attrib, where)
        require(sum(mask.rle) == mask.width * mask.height, f"{where}: its run lengths do not fill its box")
        corners = np.array([(mask.left, mask.top), (mask.left + mask.width, mask.top + mask.height)])
        return Bitmap(name, corners, partial(_unpack, mask))
    if element.tag in _THROUGH_POINTS:
        points = validate(_Points, element.attrib, where).points
        return _THROUGH_POINTS[element.tag](name, np.array(points))
    raise FedRobustError(f"{image_name}: {unknown('shape', element.tag, ['box', 'ellipse', 'mask', *_THROUGH_POINTS])}")


def _labelled(element: Element) -> LabelledImage:
    image = validate(_Image, element.attrib, "image")
    drawn = [child for child in element if child.tag != _TAG]
    drawn.sort(key=lambda child: validate(_Layer, child.attrib, image.name).z_order)
    shapes = [_shape(child, image.name) for child in drawn]
    tags = [child.get("label", "") for child in element.findall(_TAG)]
    return LabelledImage(image.name, (image.width, image.height), shapes, tags)


def read_cvat(root: Element) -> Export:
    require(root.find("track") is None, "has the tracks of a video; export the task as 'CVAT for images'")
    return Export([_labelled(element) for element in root.findall("image")])
