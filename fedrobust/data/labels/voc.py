"""Reads Pascal VOC's XML: one file for each photo. Its pixels count from 1, and a box includes its last one."""

import math
from xml.etree.ElementTree import Element

import numpy as np
from pydantic import BaseModel

from fedrobust.core.errors import require
from fedrobust.core.schema import validate
from fedrobust.data.labels.label_file import LabelledImage, Sidecar
from fedrobust.data.labels.shapes import Coordinate, Polygon, Shape, Size, box_corners, turned
from fedrobust.data.labels.text import child_texts

ROOT_TAG = "annotation"


class _Size(BaseModel):
    width: Coordinate = 0
    height: Coordinate = 0


class _Box(BaseModel):
    xmin: Coordinate
    ymin: Coordinate
    xmax: Coordinate
    ymax: Coordinate
    rotation: Coordinate = 0  # CVAT's attribute, in degrees


class _TurnedBox(BaseModel):
    """roLabelImg's, with its angle in radians."""

    cx: Coordinate
    cy: Coordinate
    w: Coordinate
    h: Coordinate
    angle: Coordinate


class _Point(BaseModel):
    x: Coordinate
    y: Coordinate


def _size(root: Element) -> Size | None:
    """The stated size. Some tools write zeros, or none."""
    element = root.find("size")
    size = validate(_Size, {} if element is None else child_texts(element), "size")
    return (round(size.width), round(size.height)) if min(size.width, size.height) >= 1 else None


def _box_outline(element: Element, owner: Element, where: str) -> np.ndarray:
    values = child_texts(element)
    for attribute in map(child_texts, owner.findall("attributes/attribute")):
        if attribute.get("name") == "rotation":
            values["rotation"] = attribute.get("value", "0")
    box = validate(_Box, values, f"{where}: bndbox")
    left, right = sorted((box.xmin, box.xmax))
    top, bottom = sorted((box.ymin, box.ymax))
    return turned(box_corners(left - 1, top - 1, right, bottom), box.rotation)


def _turned_box_outline(element: Element, where: str) -> np.ndarray:
    box = validate(_TurnedBox, child_texts(element), f"{where}: robndbox")
    corners = box_corners(-box.w / 2, -box.h / 2, box.w / 2, box.h / 2)
    return turned(corners, math.degrees(box.angle)) + np.array([box.cx, box.cy])


def _polygon_outline(element: Element, where: str) -> np.ndarray:
    """Roboflow's `x1`, `y1`, `x2` and so on, each taken as the centre of its pixel."""
    values = child_texts(element)
    count = (len(values) + 1) // 2
    given = [{axis: values.get(f"{axis}{number}") for axis in "xy"} for number in range(1, count + 1)]
    points = validate(list[_Point], given, f"{where}: polygon")
    return np.array([(point.x, point.y) for point in points]) - 0.5


def _shapes(owner: Element, where: str) -> list[Shape]:
    """An object's polygons, or else its box."""
    polygons = [_polygon_outline(element, where) for element in owner.findall("polygon")]
    outlines = (
        [polygon for polygon in polygons if len(polygon) >= 3]
        or [_turned_box_outline(element, where) for element in owner.findall("robndbox")]
        or [_box_outline(element, owner, where) for element in owner.findall("bndbox")]
    )
    require(outlines, f"{where} has neither a bndbox nor a polygon")
    name = owner.findtext("name", "").strip()
    return [Polygon(name, outline) for outline in outlines]


def read_voc(root: Element) -> Sidecar:
    shapes = list[Shape]()
    for number, owner in enumerate(root.findall("object"), 1):
        shapes += _shapes(owner, f"object {number}")
    return Sidecar(LabelledImage(root.findtext("filename", "").strip(), _size(root), shapes))
