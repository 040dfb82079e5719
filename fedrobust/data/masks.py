"""The one place where ground truth is found and read."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, model_validator

from fedrobust.core.errors import require
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.data.decoding import IMAGE_SUFFIXES, Decoded, decode
from fedrobust.data.files import by_id, list_images, subfolders
from fedrobust.data.labels.reading import IsGoodClass, has_label_suffix, no_good_class, read_label_mask
from fedrobust.data.labels.shapes import Size
from fedrobust.data.truth import Defect, GroundTruth, solid

_MOST_COLOURS = 16


class DefectType(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """An entry of defects_config.json."""

    defect_name: str
    pixel_value: int = Field(ge=1, le=255)
    relative_saturation: bool
    saturation_threshold: float = Field(gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if self.relative_saturation:
            require(self.saturation_threshold <= 1, "a relative saturation_threshold must be in (0, 1]")
        else:
            require(self.saturation_threshold % 1 == 0, "an absolute saturation_threshold counts whole pixels")
        return self

    def saturation_area(self, area: int) -> int:
        if self.relative_saturation:
            return max(1, math.floor(self.saturation_threshold * area))
        return min(int(self.saturation_threshold), area)


def read_defect_types(path: Path) -> dict[int, DefectType]:
    types: dict[int, DefectType] = {}
    for entry in validate(list[DefectType], read_json(path), path):
        require(entry.pixel_value not in types, f"{path}: pixel_value {entry.pixel_value} is given twice")
        types[entry.pixel_value] = entry
    return types


def _colours_and_alpha(decoded: Decoded) -> tuple[np.ndarray, np.ndarray | None]:
    values = decoded.pixels
    if isinstance(values, Image.Image):
        plain = values.mode in ("1", "L", "RGB") and not values.has_transparency_data
        values = np.atleast_3d(np.asarray(values.convert("RGBA" if not plain else values.mode.replace("1", "L"))))
    colours = values[..., 0] if values.shape[2] < 3 else values[..., :3]
    if decoded.white_is_zero and colours.dtype == np.uint8:
        colours = 255 - colours
    return colours, values[..., -1] if values.shape[2] in (2, 4) else None


def read_planes(path: Path) -> np.ndarray:
    """The stored values, `[height, width]` or `[height, width, 3]`, without alpha."""
    return _colours_and_alpha(decode(path))[0]


def _fewer(*readings: np.ndarray) -> np.ndarray:
    return min(readings, key=np.count_nonzero)


def _off_the_ground(colours: np.ndarray) -> np.ndarray | None:
    """In a mask of a few colours and no black, the commonest is the ground."""
    numbers = np.atleast_3d(colours).astype(np.float64) @ 65536.0 ** np.arange(np.atleast_3d(colours).shape[2])
    values, counts = np.unique(numbers, return_counts=True)
    return numbers != values[counts.argmax()] if 1 < len(values) <= _MOST_COLOURS else None


def _by_palette(numbers: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Class 0 is the ground, unless the palette is in another order: the reading that marks less is then right."""
    if not numbers.any():
        return levels == 255
    classes = numbers > 0
    bright = solid(levels)
    if numbers.min() or len(np.unique(numbers)) > _MOST_COLOURS:
        return bright
    return _fewer(classes, bright) if bright.any() and levels[~classes].any() else classes


def read_mask(path: Path) -> np.ndarray:
    """Where a plain mask is marked: by its transparency if it has any, by a palette's classes, or by brightness."""
    decoded = decode(path)
    colours, alpha = _colours_and_alpha(decoded)
    levels = colours if colours.ndim == 2 else colours.max(2)
    if alpha is not None and alpha.min() < alpha.max():
        painted_black = np.count_nonzero((levels == 0) & (alpha > 0)) > np.count_nonzero(alpha == 0)
        return solid(levels * (alpha > 0) if painted_black and levels[alpha > 0].any() else alpha)
    if alpha is not None and not alpha.any() and levels.min() == levels.max():
        return alpha > 0
    if isinstance(decoded.pixels, Image.Image) and decoded.pixels.mode == "P":
        return _by_palette(np.asarray(decoded.pixels), levels)
    if decoded.format == "JPEG":  # its noise would pass for classes
        return levels > levels.max() / 2
    if decoded.white_is_zero:  # tifffile saves booleans so, and a scanner means what it shows
        return _fewer(solid(levels), solid(levels.max() - levels))
    off_the_ground = _off_the_ground(colours) if levels.all() else None
    return solid(levels) if off_the_ground is None else off_the_ground


def read_plane(path: Path) -> np.ndarray:
    """The values of a grey file, or of a colour file whose planes are equal."""
    planes = read_planes(path)
    if planes.ndim == 2:
        return planes
    first = np.ascontiguousarray(planes[..., 0])
    require(
        np.array_equal(first, planes[..., 1]) and np.array_equal(first, planes[..., 2]),
        f"{path}: its colour planes differ, but it must hold one value for each pixel",
    )
    return first


@dataclass(frozen=True)
class Annotations:
    """The ground truth of one object."""

    root: Path
    types: dict[int, DefectType] | None  # None: plain masks
    is_good_class: IsGoodClass = no_good_class

    @classmethod
    def of(cls, folder: Path, is_good_class: IsGoodClass = no_good_class) -> "Annotations":
        config = folder / "defects_config.json"
        root = folder / "ground_truth"
        public = folder / "test_public/ground_truth"  # as MVTec AD 2 has it
        return cls(
            public if public.is_dir() and not root.is_dir() else root,
            read_defect_types(config) if config.exists() else None,
            is_good_class,
        )

    def folders(self) -> list[str]:
        return [folder.name for folder in subfolders(self.root) if folder.name != "good"]

    def pair(
        self, folder: str, files: dict[str, Path], optional: Collection[Path] = ()
    ) -> tuple[dict[str, Path], list[Path]]:
        """The mask file or channel folder for each id in `files`, and the masks that match no id.

        The `optional` files need none. A label file counts where no image has its id, as tools export one from it.
        """
        labels = by_id(list_images(self.root / folder, (".json",))) if self.types is None else {}
        masks = by_id(list_images(self.root / folder))
        channels = {path.name: path for path in subfolders(self.root / folder)}
        paired = {}
        for name, path in files.items():
            suffixed = None if f"{name}_mask" in files else masks.pop(f"{name}_mask", None)
            found = [mask for mask in (channels.pop(name, None), suffixed, masks.pop(name, None)) if mask]
            found = found or ([labels[name]] if name in labels else [])
            if not found and path in optional:
                continue
            require(
                found,
                f"{path}: has no ground truth; expected {name}_mask.png, {name}.png "
                f"or a folder {name} in {self.root / folder}",
            )
            require(len(found) == 1, f"{path}: has more than one mask: {', '.join(map(str, found))}")
            paired[name] = found[0]
        return paired, [*channels.values(), *masks.values()]

    def read(self, path: Path, photo: Path = Path(), photo_size: Size | None = None) -> GroundTruth:
        """A mask file, a folder of channels, or a label file, in which `photo` is looked up."""
        if has_label_suffix(path) and not path.is_dir():
            return GroundTruth.of_regions(read_label_mask(path, photo, photo_size, self.is_good_class), path)
        files = [path]
        if path.is_dir():
            files = list_images(path, IMAGE_SUFFIXES if self.types is None else (".png",))
            require(files, f"{path}: this ground-truth folder holds no PNG file")
        planes = [read_mask(file) if self.types is None else read_plane(file) for file in files]
        shape = planes[0].shape[:2]
        for file, plane in zip(files, planes, strict=True):
            require(plane.shape[:2] == shape, f"{file}: its size differs from that of {files[0]}")
        if self.types is None:
            return GroundTruth.of_regions(np.logical_or.reduce(planes), path)
        return GroundTruth(shape, [_channel(f, p, self.types) for f, p in zip(files, planes, strict=True)])


def _channel(path: Path, plane: np.ndarray, types: dict[int, DefectType]) -> Defect:
    value = int(plane.max())
    require(value, f"{path}: this channel is all zero")
    mask = plane == value
    area = int(np.count_nonzero(mask))
    require(area == np.count_nonzero(plane), f"{path}: this channel has more than one non-zero value")
    require(value in types, f"{path}: pixel value {value} is not in defects_config.json")
    return Defect.of(mask, types[value].saturation_area(area))
