"""A classifier's images: class folders, or an .npz with `images`, `labels` and optionally `classes`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_arrays
from fedrobust.core.limits import MAX_INPUT_SIDE
from fedrobust.data.files import images_below, list_images, subfolders
from fedrobust.data.images import as_picture
from fedrobust.features.spec import Size


@dataclass(frozen=True)
class LabelledImages:
    """`classes` is empty where labels are only numbers."""

    source: Path
    frames: list[Path] | np.ndarray
    labels: np.ndarray
    classes: list[str]

    def _picture(self, index: int) -> Image.Image:
        try:
            return as_picture(self.frames[index])
        except FedRobustError as error:
            raise FedRobustError(f"{self.source}: image {index}: {error}") from error

    @property
    def size(self) -> Size:
        return self._picture(0).size

    def pixels(self, indices: np.ndarray, size: Size) -> np.ndarray:
        """uint8 `[n, height, width, 3]`. Images are resized whole, never cropped."""
        return np.stack([np.asarray(self._picture(i).resize(size, Image.Resampling.BILINEAR)) for i in indices])


def checked_size(size: list[int] | None) -> Size | None:
    require(
        not size or 8 <= min(size) <= max(size) <= MAX_INPUT_SIDE, f"--size: a side must be from 8 to {MAX_INPUT_SIDE}"
    )
    return (size[0], size[1]) if size else None


def _from_folders(path: Path, labelled: bool) -> LabelledImages:
    """Classes are numbered in the order of their names, unless every name is a number."""
    folders = (
        {folder.name: images_below(folder) for folder in subfolders(path)} if labelled else {"0": images_below(path)}
    )
    require(
        any(folders.values()),
        f"{path}: holds no images" + (" in class folders, such as <class>/a.png" if labelled else ""),
    )
    require(
        not labelled or not list_images(path), f"{path}: has images beside its class folders, which belong to no class"
    )
    numbered = all(name.isdecimal() for name in folders)
    labels = [int(name) if numbered else n for n, name in enumerate(folders) for _ in folders[name]]
    files = [file for found in folders.values() for file in found]
    return LabelledImages(path, files, np.array(labels, np.int64), [] if numbered else list(folders))


def read_labelled(path: Path, labelled: bool = True) -> LabelledImages:
    require(path.exists(), f"{path}: no such file or folder")
    if path.is_dir():
        return _from_folders(path, labelled)
    arrays = read_arrays(path)
    for key in ("images", "labels")[: 1 + labelled]:
        require(key in arrays, f"{path}: has no array {key!r}, only {', '.join(arrays)}")
    images = arrays["images"]
    require(
        images.ndim in (3, 4) and images.size, f"{path}: images must be [n, height, width, 3], not {list(images.shape)}"
    )
    labels = arrays.get("labels", np.zeros(len(images), int)).ravel()
    require(
        len(labels) == len(images) and labels.dtype.kind in "iu" and labels.min() >= 0,
        f"{path}: labels must be a whole number from 0 for each of the {len(images)} images",
    )
    classes = [str(name) for name in np.ravel(arrays.get("classes", []))]
    require(
        not classes or labels.max() < len(classes), f"{path}: has the label {labels.max()}, but {len(classes)} classes"
    )
    return LabelledImages(path, images, labels.astype(np.int64), classes)
