"""Pictures of the test images that a model got wrong, for the run's page."""

import io
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from fedrobust.data.truth import GroundTruth
from fedrobust.scoring.prediction import Prediction

FOLDER = "wrong_images"  # holds `<row of test_scores.csv, from 1>.jpg`
MOST_SHOWN = 60
_LEAST_SHOWN = 4
_SIDE = 280
_GAP = 6


class Decided(NamedTuple):
    image: Hashable
    defective: bool
    score: float
    threshold: float | None

    @property
    def wrong(self) -> bool:
        return self.threshold is not None and (self.score > self.threshold) != self.defective

    @property
    def margin(self) -> float:
        """How far it lies on the right side of the threshold, as the logarithm of a ratio."""
        return float(np.log(max(self.score, 1e-30) / max(self.threshold or 1, 1e-30))) * (1 if self.defective else -1)


def worst_first(rows: Sequence[Decided]) -> list[int]:
    """Each image's worst row, by position. Escapes and false alarms take turns, and then come the right ones."""
    worst = dict[Hashable, int]()
    for at in sorted(range(len(rows)), key=lambda at: (not rows[at].wrong, rows[at].margin)):
        worst.setdefault(rows[at].image, at)
    turns = {True: 0, False: 0}
    place = {}
    for at in worst.values():
        turns[rows[at].defective] += 1
        place[at] = (not rows[at].wrong, turns[rows[at].defective], not rows[at].defective)
    return sorted(place, key=lambda at: place[at])


def to_show(rows: Sequence[Decided]) -> list[int]:
    """Where few are wrong, the closest calls fill the list."""
    order = worst_first(rows)
    return order[: min(MOST_SHOWN, max(_LEAST_SHOWN, sum(rows[at].wrong for at in order)))]


def outlined(image: Image.Image, truth: GroundTruth | None, side: int) -> Image.Image:
    """A small copy, with the true defect in cyan."""
    image = image.copy()
    image.thumbnail((side, side))
    if truth:
        mask = Image.fromarray(truth.union()).convert("L").resize(image.size).point(lambda v: 255 * (v > 0))
        image.paste((0, 255, 255), mask=mask.filter(ImageFilter.MaxFilter(5)).filter(ImageFilter.FIND_EDGES))
    return image


def picture(image: Image.Image, truth: GroundTruth | None, prediction: Prediction) -> bytes:
    """A JPEG of the image beside its heat map, on which half the threshold is black and 1.5 times it is yellow."""
    from matplotlib import colormaps

    plain = outlined(image, None, _SIDE)
    shown = outlined(image, truth, _SIDE)
    heat = np.asarray(Image.fromarray(prediction.anomaly_map).resize(plain.size, Image.Resampling.BILINEAR))
    colours = colormaps["inferno"](heat / (prediction.threshold or prediction.score or 1) - 0.5, bytes=True)[..., :3]
    both = Image.new("RGB", (2 * plain.width + _GAP, plain.height), "white")
    file = io.BytesIO()
    both.paste(shown)
    both.paste(Image.blend(plain, Image.fromarray(colours), 0.7), (plain.width + _GAP, 0))
    both.save(file, "JPEG", quality=80)
    return file.getvalue()
