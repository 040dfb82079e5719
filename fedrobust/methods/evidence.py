"""What a method can hand to those who measure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedrobust.data.images import Photo
from fedrobust.methods.images import HeldOut
from fedrobust.models.base import Model
from fedrobust.models.false_alarms import GoodScores

Certified = Literal["caught", "passed", "open"]


def part_marks(photo: Photo) -> set[str]:
    """Names that two photos share if they show one part. Neither may then be scored by what the other taught."""
    return {photo.pixels or photo.sha256, photo.cluster}


class LeftOut(NamedTuple):
    """A model that was made again without some test photos, and their positions in the test set."""

    model: Model
    positions: list[int]


@dataclass(frozen=True)
class Variant:
    """A site's model as it is measured. Test photos that taught it are scored by the models in `left_out`."""

    model: Model
    held_out: HeldOut
    left_out: Sequence[LeftOut] = ()


@dataclass(frozen=True)
class GoodSamples:
    """Good photos that a stored model has not seen, by which it can set up what it learns from defects.

    Attributes:
        scores: Their scores under the model.
        were_rejected: Which of them the model rejected before it took in any false alarm.
    """

    photos: Sequence[Photo]
    scores: GoodScores
    were_rejected: np.ndarray


class Taught(NamedTuple):
    """A stored model that has learned defects, and the good samples' scores, each set up without its own fold."""

    model: Model
    good_scores: GoodScores
