"""Everything that decides an image's features. A saved model carries it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_INPUT_SIDE

DINO = "dinov2_small"
DINO_BLOCKS = 12
BACKBONES = "fedrobust.backbones"  # the entry-point group for other packages' backbones
LEAST_SIDE = 32
_DEFAULT_AREA = 256 * 256
_CROP_STEP = 32  # so that each margin is a whole number of patches

Size = tuple[int, int]  # width, height
Precision = Literal["float32", "float16", "int8"]
ONLY_BUNDLES = (
    "this needs torch and timm, which are not installed. Without them only a bundle can be scored: "
    "make one with 'fedrobust export' where they are"
)


@dataclass(frozen=True)
class FeatureSpec:
    """`size` is that of the whole resized image, which `tiles` cuts into columns and rows.

    DINOv2's `layers` are the numbers of its blocks, or none for its own output. With a `center_crop`, the backbone
    sees only that much of the resized image.
    """

    backbone: str
    weights_sha256: str
    layers: tuple[str, ...]
    neighborhood_size: int
    size: Size
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    tiles: tuple[int, int] = (1, 1)
    precision: Precision = "float32"
    bit_depth: int = 16  # of the values in a 16-bit image
    center_crop: Size | None = None

    def __repr__(self) -> str:
        """Stored uploads and caches are named by a digest of this text, so a field that is None stays out of it."""
        given = (f"{name}={value!r}" for name, value in asdict(self).items() if value is not None)
        return f"FeatureSpec({', '.join(given)})"

    def __post_init__(self) -> None:
        require(
            all(LEAST_SIDE <= side <= MAX_INPUT_SIDE for side in self.size),
            f"preprocessing: the network's input would be {self.size[0]} x {self.size[1]} over all tiles, "
            f"and a side must be from {LEAST_SIDE} to {MAX_INPUT_SIDE}",
        )
        whole = (
            n >= 1 and side % (n * tile_step(self.backbone)) == 0 for side, n in zip(self.size, self.tiles, strict=True)
        )
        require(self.tiles == (1, 1) or all(whole), "the tiles do not divide the size")
        blocks = {str(block + 1) for block in range(DINO_BLOCKS)}
        require(self.backbone != DINO or set(self.layers) <= blocks, f"{DINO}'s blocks are 1 to {DINO_BLOCKS}")
        require(self.backbone == DINO or self.precision != "int8", f"only {DINO} can have the precision int8")
        if self.center_crop:
            require(
                self.backbone != DINO and self.tiles == (1, 1), "preprocessing.center_crop: needs a CNN, and no tiles"
            )
            cut = np.subtract(self.size, self.center_crop)
            require(
                cut.min() >= 0 and not (cut % _CROP_STEP).any(),
                f"preprocessing.center_crop: each side must be that of the size, {self.size[0]} x {self.size[1]}, "
                f"less a multiple of {_CROP_STEP}",
            )
        require(self.bit_depth in range(8, 17), "bit_depth must be from 8 to 16")
        require(self.neighborhood_size in range(1, 32, 2), "neighborhood_size must be odd, and at most 31")
        require(
            np.isfinite([self.mean, self.std]).all() and min(self.std) > 0, "mean and std must be finite, std above 0"
        )


def tile_step(backbone: str) -> int:
    """A length that is a whole number of patches in every layer."""
    return 14 if backbone == DINO else 32


def input_size(backbone: str, asked: Size | None, image_sizes: Sequence[Size], tiles: tuple[int, int] = (1, 1)) -> Size:
    """All tiles together. Each has the size asked for, or its median shape at about 256 x 256 pixels' area.

    DINOv2 cuts its input into 14-pixel patches, so its sides are rounded to whole patches; so are any tile's.
    """
    exact = backbone == DINO or tiles != (1, 1)
    if asked and not exact:
        return asked
    step = tile_step(backbone) if exact else 16
    sides = np.array(asked or (0, 0), float)
    if not asked:
        aspect = float(np.median([width / height for width, height in image_sizes])) * tiles[1] / tiles[0]
        sides[:] = math.sqrt(_DEFAULT_AREA * aspect), math.sqrt(_DEFAULT_AREA / aspect)
    width, height = (min(max(3, round(side / step)), MAX_INPUT_SIDE // step) * step for side in sides)
    return width * tiles[0], height * tiles[1]
