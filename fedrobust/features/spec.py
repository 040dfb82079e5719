"""Everything that decides an image's features. A saved model carries it."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from fedrobust.limits import MAX_INPUT_SIDE
from fedrobust.schema import Record

DINO = "dinov2_small"
_DEFAULT_AREA = 256 * 256

Side = Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)]


class FeatureSpec(Record):
    backbone: str
    weights_sha256: str
    layers: tuple[str, ...]
    neighborhood_size: int = Field(ge=1, le=31)
    size: tuple[Side, Side]  # width, height
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def input_size(backbone: str, asked: tuple[int, int] | None, image_sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The size asked for, or the images' median shape at about 256 x 256 pixels' area.

    DINOv2 cuts its input into 14-pixel patches, so its sides are rounded to whole patches.
    """
    if asked and backbone != DINO:
        return asked
    step = 14 if backbone == DINO else 16
    aspect = float(np.median([width / height for width, height in image_sizes]))
    sides = asked or (math.sqrt(_DEFAULT_AREA * aspect), math.sqrt(_DEFAULT_AREA / aspect))
    width, height = (min(max(3, round(side / step)), MAX_INPUT_SIDE // step) * step for side in sides)
    return width, height
