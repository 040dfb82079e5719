"""The one place where ground truth is found and read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from fedrobust.core.errors import require
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.data.images import by_id, list_images, opened, subfolders
from fedrobust.data.truth import Defect, GroundTruth, solid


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


def read_planes(path: Path) -> np.ndarray:
    """The stored values, `[height, width]` or `[height, width, 3]`, without alpha."""
    with opened(path) as image:
        if len(image.getbands()) == 1 and image.mode != "P":
            return np.asarray(image.convert("L") if image.mode == "1" else image)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGBA"))[..., :3]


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

    @classmethod
    def of(cls, folder: Path) -> "Annotations":
        config = folder / "defects_config.json"
        return cls(folder / "ground_truth", read_defect_types(config) if config.exists() else None)

    def folders(self) -> list[str]:
        return [folder.name for folder in subfolders(self.root) if folder.name != "good"]

    def pair(self, folder: str, files: dict[str, Path]) -> tuple[dict[str, Path], list[Path]]:
        """The mask file or channel folder for each id in `files`, and the masks that match no id."""
        masks = by_id(list_images(self.root / folder))
        channels = {path.name: path for path in subfolders(self.root / folder)}
        paired = {}
        for name, path in files.items():
            suffixed = None if f"{name}_mask" in files else masks.pop(f"{name}_mask", None)
            found = [mask for mask in (channels.pop(name, None), suffixed, masks.pop(name, None)) if mask]
            require(
                found,
                f"{path}: has no ground truth; expected {name}_mask.png, {name}.png "
                f"or a folder {name} in {self.root / folder}",
            )
            require(len(found) == 1, f"{path}: has more than one mask: {', '.join(map(str, found))}")
            paired[name] = found[0]
        return paired, [*channels.values(), *masks.values()]

    def read(self, path: Path) -> GroundTruth:
        """A mask file, or a folder of channels."""
        files = [path]
        if path.is_dir():
            files = list_images(path) if self.types is None else list_images(path, (".png",))
            require(files, f"{path}: this ground-truth folder holds no PNG file")
        planes = [read_planes(file) if self.types is None else read_plane(file) for file in files]
        shape = planes[0].shape[:2]
        for file, plane in zip(files, planes, strict=True):
            require(plane.shape[:2] == shape, f"{file}: its size differs from that of {files[0]}")
        if self.types is None:
            masks = [solid(plane if plane.ndim == 2 else plane.max(2)) for plane in planes]
            return GroundTruth.of_regions(np.logical_or.reduce(masks))
        return GroundTruth(shape, [_channel(f, p, self.types) for f, p in zip(files, planes, strict=True)])


def _channel(path: Path, plane: np.ndarray, types: dict[int, DefectType]) -> Defect:
    value = int(plane.max())
    require(value, f"{path}: this channel is all zero")
    mask = plane == value
    area = int(np.count_nonzero(mask))
    require(area == np.count_nonzero(plane), f"{path}: this channel has more than one non-zero value")
    require(value in types, f"{path}: pixel value {value} is not in defects_config.json")
    return Defect.of(mask, types[value].saturation_area(area))
