"""Reads Label Studio's own exports, JSON and JSON-MIN: a list of tasks, with coordinates in percent."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.schema import validate
from fedrobust.data.decoding import IMAGE_SUFFIXES
from fedrobust.data.labels.label_file import Export, LabelledImage
from fedrobust.data.labels.label_studio_brush import unpack_brush
from fedrobust.data.labels.names import written_path
from fedrobust.data.labels.shapes import Bitmap, Coordinate, Dots, Polygon, Shape, box_corners, ellipse_outline, turned

_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "keypointlabels", "brushlabels", "labels")
_SIZE_KEYS = {"original_width", "original_height"}
_KEYS_WITHOUT_AREA = {"choices", "text", "rating", "number", "taxonomy", *_SIZE_KEYS}
_Side = Annotated[int, Field(gt=0, le=10**6)]
_Byte = Annotated[int, Field(ge=0, le=255)]


class _Region(BaseModel, coerce_numbers_to_str=True):
    original_width: _Side
    original_height: _Side
    classes: list[str] = Field([], validation_alias=AliasChoices(*_CLASS_KEYS))
    x: Coordinate | None = None
    y: Coordinate | None = None
    width: Coordinate | None = None
    height: Coordinate | None = None
    radius_x: Coordinate | None = Field(None, alias="radiusX")
    radius_y: Coordinate | None = Field(None, alias="radiusY")
    rotation: Coordinate = 0  # degrees clockwise about x and y: the first corner of a box, the centre of an ellipse
    points: list[tuple[Coordinate, Coordinate]] = []
    rle: list[_Byte] = Field([], fail_fast=True)


class _Result(BaseModel, coerce_numbers_to_str=True):
    id: str | None = None
    value: dict[str, Any] = {}
    original_width: Any = None
    original_height: Any = None


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))


def _tasks(content: object) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_full_task(task: object) -> bool:
    if not isinstance(task, dict):
        return False
    return isinstance(task.get("data"), dict) and ("annotations" in task or "completions" in task)


def _is_short_task(task: object) -> bool:
    return isinstance(task, dict) and {"annotation_id", "annotator"} <= task.keys()


def is_label_studio(content: object) -> bool:
    return any(_is_full_task(task) or _is_short_task(task) for task in _tasks(content))


def _image_name(data: dict[str, Any], where: str) -> str:
    """The task's image, which a project may keep under any key."""
    if isinstance(data.get("image"), str):
        return str(data["image"])
    texts = [value for value in data.values() if isinstance(value, str)]
    names = [text for text in texts if written_path(text).suffix.lower() in IMAGE_SUFFIXES]
    require(len(names) == 1, f"{where}: its data must name one image, and names {len(names)}")
    return names[0]


def _shape(region: _Region, where: str) -> Shape:
    name = region.classes[0] if region.classes else ""
    size = (region.original_width, region.original_height)
    pixels_per_percent = np.array(size) / 100
    if region.rle:
        return Bitmap(name, np.array([(0, 0), size], float), partial(unpack_brush, bytes(region.rle), size))
    if region.points:
        return Polygon(name, np.array(region.points) * pixels_per_percent)
    if region.x is None or region.y is None:
        raise FedRobustError(f"{where}: a region is no rectangle, polygon, ellipse, key point or brush mask")
    anchor = np.array([region.x, region.y]) * pixels_per_percent
    if region.radius_x is not None and region.radius_y is not None:
        radii = np.array([region.radius_x, region.radius_y]) * pixels_per_percent
        return Polygon(name, ellipse_outline(tuple(anchor), tuple(radii), region.rotation))
    if region.width is not None and region.height is not None:
        opposite = anchor + np.array([region.width, region.height]) * pixels_per_percent
        return Polygon(name, turned(box_corners(*anchor, *opposite), region.rotation, anchor))
    return Dots(name, anchor[None])


def _labelled(file_name: str, given: list[dict[str, Any]], tags: list[str], where: str) -> LabelledImage:
    regions = [validate(_Region, region, where) for region in given]
    sizes = {(region.original_width, region.original_height) for region in regions}
    require(len(sizes) <= 1, f"{where}: its regions were drawn on images of different sizes")
    return LabelledImage(file_name, min(sizes, default=None), [_shape(region, where) for region in regions], tags)


def _merged_results(annotation: _Annotation) -> list[dict[str, Any]]:
    """Its values, each with the image's size. A region's outline and its class can be two results with one id."""
    merged = dict[object, dict[str, Any]]()
    for position, result in enumerate(annotation.result):
        value = merged.setdefault(result.id or position, {})
        value |= result.value
        value |= result.model_dump(include=_SIZE_KEYS, exclude_none=True)
    return list(merged.values())


def _read_full_task(given: object, where: str) -> LabelledImage:
    task = validate(_Task, given, where)
    kept = [annotation for annotation in task.annotations if not annotation.was_cancelled]
    regions = []
    tags = []
    for value in (value for annotation in kept for value in _merged_results(annotation)):
        if value.keys() - _KEYS_WITHOUT_AREA:
            regions.append(value)
        else:
            tags += validate(list[str], value.get("choices", []), f"{where}: choices")
    return _labelled(_image_name(task.data, where), regions, tags, where)


def _read_short_task(given: object, where: str) -> LabelledImage:
    task = validate(dict[str, Any], given, where)
    listed = [item for value in task.values() if isinstance(value, list) for item in value]
    regions = [item for item in listed if isinstance(item, dict) and item.keys() >= _SIZE_KEYS]
    return _labelled(_image_name(task, where), regions, [], where)


def read_label_studio(content: object) -> Export:
    tasks = _tasks(content)
    read_task = _read_full_task if any(map(_is_full_task, tasks)) else _read_short_task
    return Export([read_task(task, f"task {number}") for number, task in enumerate(tasks, 1)])
