"""Reads COCO's JSON, also as CVAT, Label Studio and Roboflow write it."""

import warnings
from collections import defaultdict
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator

from fedrobust.core.errors import require
from fedrobust.core.schema import validate
from fedrobust.data.labels.label_file import Export, LabelledImage
from fedrobust.data.labels.shapes import Bitmap, Coordinate, Polygon, Shape, Size, box_corners, is_flat, turned


class _Image(BaseModel, coerce_numbers_to_str=True):
    id: str
    file_name: str
    width: NonNegativeInt | None = None
    height: NonNegativeInt | None = None

    @property
    def size(self) -> Size | None:
        return (self.width, self.height) if self.width and self.height else None


class _RunLengths(BaseModel):
    size: tuple[PositiveInt, PositiveInt]  # height and width
    counts: list[Annotated[int, Field(ge=0, lt=2**31)]] | str


class _Attributes(BaseModel):
    rotation: Coordinate | None = None  # CVAT's: degrees clockwise about the centre of the box


class _Annotation(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    category_id: str | None = None
    segmentation: list[list[Coordinate]] | _RunLengths | None = None
    bbox: list[Coordinate] | None = None
    attributes: _Attributes = _Attributes()

    @field_validator("segmentation", mode="before")
    @classmethod
    def _as_list_of_polygons(cls, given: Any) -> Any:
        """One polygon also comes as a flat list of numbers, or as a list of points."""
        if not isinstance(given, list) or not given:
            return given
        if not isinstance(given[0], list):
            return [given]
        if all(isinstance(piece, list) and len(piece) == 2 for piece in given):
            return [[value for point in given for value in point]]
        return given

    @field_validator("attributes", mode="before")
    @classmethod
    def _only_named_attributes(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {}


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: str | None = None
    name: str = ""


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] | None = None
    info: Any = None


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def _unpack(runs: _RunLengths, image: _Image) -> np.ndarray:
    from pycocotools import mask as coco_masks

    height, width = runs.size
    require(image.size in (None, (width, height)), f"a mask of {image.file_name} has another size than its image")
    unfilled = f"the run lengths of {image.file_name} do not fill its image"
    is_packed = isinstance(runs.counts, str)
    require(is_packed or np.sum(runs.counts) == width * height, unfilled)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy
        packed = runs.model_dump() if is_packed else coco_masks.frPyObjects(runs.model_dump(), height, width)
        inside = coco_masks.decode(packed) > 0  # what the runs leave out is whatever was in memory
        require(inside.sum() == coco_masks.area(packed), unfilled)
    return inside


def _shapes(annotation: _Annotation, name: str, image: _Image) -> list[Shape]:
    """An annotation's mask or polygons. Its box stands in where those enclose nothing."""
    segmentation = annotation.segmentation
    if isinstance(segmentation, _RunLengths):
        corners = np.array([(0, 0), segmentation.size[::-1]], float)
        return [Bitmap(name, corners, partial(_unpack, segmentation, image))]
    pieces = [np.reshape(flat[: len(flat) // 2 * 2], (-1, 2)) for flat in segmentation or ()]
    outlines = [piece for piece in pieces if not is_flat(piece)]
    if annotation.bbox and not outlines:
        require(len(annotation.bbox) == 4, f"a bbox of {image.file_name} is not left, top, width and height")
        left, top, width, height = annotation.bbox
        box = box_corners(left, top, left + width, top + height)
        outlines = [turned(box, annotation.attributes.rotation or 0)]
    return [Polygon(name, outline) for outline in outlines]


def read_coco(content: object) -> Export:
    file = validate(_File, content, "")
    require(len({image.id for image in file.images}) == len(file.images), "two of its images have one id")
    class_names = {category.id: category.name for category in file.categories or ()}
    annotations = defaultdict[str, list[_Annotation]](list)
    for annotation in file.annotations:
        annotations[annotation.image_id].append(annotation)
    # Label Studio states a photo's stored size, though its shapes were drawn on the upright picture.
    size_tells_frame = not (isinstance(file.info, dict) and file.info.get("contributor") == "Label Studio")

    def labelled(image: _Image) -> LabelledImage:
        shapes = list[Shape]()
        tags = list[str]()
        for annotation in annotations[image.id]:
            name = class_names.get(annotation.category_id, "")
            own_shapes = _shapes(annotation, name, image)
            shapes += own_shapes
            if not own_shapes:
                tags.append(name)
        return LabelledImage(image.file_name, image.size, shapes, tags, size_tells_frame=size_tells_frame)

    return Export([labelled(image) for image in file.images])
