"""Reads a label file of any format, and draws the mask that it gives a photo."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_json
from fedrobust.data.decoding import decode, exif_orientation, upright
from fedrobust.data.labels import coco, cvat, label_studio, labelme, voc, yolo
from fedrobust.data.labels.label_file import LabelFile, LabelledImage, Sidecar
from fedrobust.data.labels.shapes import Shape, Size, draw_mask
from fedrobust.data.labels.text import opening, read_xml

LABEL_SUFFIXES = (".json", ".xml", ".txt")
IsGoodClass = Callable[[str], bool]  # for a class such as OK, which marks no defect

_FORMATS = "LabelMe, COCO, Label Studio, Pascal VOC, CVAT or YOLO"
_XML_ROOT = re.compile(rf"<({voc.ROOT_TAG}|{cvat.ROOT_TAG})[\s>/]")
_QUARTER_TURNS = range(5, 9)  # the EXIF orientations that swap width and height
_OVERHANG = 2  # pixels, by which a shape on the edge can lie outside its image


def no_good_class(_name: str) -> bool:
    return False


def has_label_suffix(path: Path) -> bool:
    return path.suffix.lower() in LABEL_SUFFIXES


@contextmanager
def _naming(subject: object) -> Iterator[None]:
    """Start the message of an error in a label file with its name."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:  # the libraries that draw and unpack raise these
        raise FedRobustError(f"{subject}: {error}") from error


def _read_json(path: Path) -> LabelFile | None:
    content = read_json(path)
    with _naming(path):
        if labelme.is_labelme(content):
            return labelme.read_labelme(content)
        if coco.is_coco(content):
            return coco.read_coco(content)
        if label_studio.is_label_studio(content):
            return label_studio.read_label_studio(content)
    return None


def _read_xml(path: Path) -> LabelFile | None:
    if not _XML_ROOT.search(opening(path)):
        return None
    root = read_xml(path)
    with _naming(path):
        if root.tag == voc.ROOT_TAG:
            return voc.read_voc(root)
        if root.tag == cvat.ROOT_TAG:
            return cvat.read_cvat(root)
    return None


@lru_cache(maxsize=32)
def _read_once(path: Path, _stamp: object) -> LabelFile | None:
    return _read_json(path) if path.suffix.lower() == ".json" else _read_xml(path)


def read_labels(path: Path) -> LabelFile | None:
    """What a label file says. None for a file of another kind, such as a readme or a camera's settings."""
    if not has_label_suffix(path) or not path.is_file():
        return None
    try:
        if path.suffix.lower() == ".txt":  # not kept, as its class names are in another file, which can change
            return yolo.read_yolo(path) if yolo.is_yolo(path) else None
        status = path.stat()
        return _read_once(path, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise FedRobustError(f"{error.filename or path}: {error.strerror}") from error


def files_of_label(path: Path) -> list[Path]:
    """A mask or a label file, with the file that names its classes. One that cannot be read is named elsewhere."""
    with suppress(FedRobustError):
        labels = read_labels(path) if path.suffix.lower() == ".txt" else None
        if isinstance(labels, Sidecar) and labels.names_file:
            return [path, labels.names_file]
    return [path]


def defect_classes(path: Path, photo: Path, is_good_class: IsGoodClass) -> list[str]:
    """The class of each defect that the label file marks on the photo."""
    labels = read_labels(path)
    with _naming(path):
        image = labels.image_of(photo) if labels else None
    return [name for name in image.classes if not is_good_class(name)] if image else []


def _turned_upright(image: LabelledImage, shapes: list[Shape], stored_size: Size, photo: Path) -> np.ndarray:
    """The mask of a label that states the photo's size from before its EXIF rotation."""
    fits_as_stored = all((shape.points <= np.add(stored_size, _OVERHANG)).all() for shape in shapes)
    require(
        image.size_tells_frame and fits_as_stored,
        f"it has the size of {photo.name} from before its EXIF rotation, but shapes from after it; "
        "save the photos upright, and export again",
    )
    return upright(draw_mask(shapes, stored_size), exif_orientation(photo))


def _draw(image: LabelledImage, photo: Path, photo_size: Size | None, is_good_class: IsGoodClass) -> np.ndarray:
    shapes = [shape for shape in image.shapes if not is_good_class(shape.class_name)]
    size = image.size or photo_size or decode(photo).size
    if image.is_relative:
        shapes = [replace(shape, points=shape.points * size) for shape in shapes]
    is_swapped = size != photo_size and size[::-1] == photo_size
    if is_swapped and exif_orientation(photo) in _QUARTER_TURNS:
        return _turned_upright(image, shapes, size, photo)
    return draw_mask(shapes, size)


def read_label_mask(
    path: Path, photo: Path, photo_size: Size | None = None, is_good_class: IsGoodClass = no_good_class
) -> np.ndarray:
    """`[height, width]` booleans: the defects that a label file marks on a photo.

    Args:
        photo_size: The photo's upright width and height. The mask has the size that the file states, if it states one.
    """
    labels = read_labels(path)
    if not labels:
        raise FedRobustError(f"{path}: is no label file of {_FORMATS}")
    with _naming(f"{path}: gives no mask"):
        image = labels.image_of(photo)
        if not image:
            raise FedRobustError(f"it has no image {photo.name}")
        return _draw(image, photo, photo_size, is_good_class)
