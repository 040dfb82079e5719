"""Pictures of the test images that a model got wrong, for the run's page."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from fedrobust.data.truth import GOOD, GroundTruth
from fedrobust.evaluation.heatmap import painted
from fedrobust.scoring.prediction import Prediction

FOLDER = "wrong_images"  # holds `<row of test_scores.csv, from 1>.jpg`
_MOST_KEPT = 400
_LEAST_KEPT = 4
_SIDE = 512
_GAP = 8


class Decided(NamedTuple):
    """One site's decision on one test image. `kind` is the image's kind of defect, or `good`."""

    site: str
    image: str
    kind: str
    score: float
    threshold: float | None

    @property
    def defective(self) -> bool:
        return self.kind != GOOD

    @property
    def wrong(self) -> bool:
        return self.threshold is not None and (self.score > self.threshold) != self.defective

    @property
    def margin(self) -> float:
        """How far it lies on the right side of the threshold, as the logarithm of a ratio."""
        return float(np.log(max(self.score, 1e-30) / max(self.threshold or 1, 1e-30))) * (1 if self.defective else -1)


def worst_first(rows: Sequence[Decided]) -> list[int]:
    """The rows' positions, the wrong ones first. Each site and kind gives its worst before any gives its second."""
    turns = Counter[tuple[str, str]]()
    place = {}
    for at in sorted(range(len(rows)), key=lambda at: (not rows[at].wrong, rows[at].margin)):
        row = rows[at]
        turns[row.site, row.kind] += 1
        place[at] = (not row.wrong, turns[row.site, row.kind], not row.defective, row.margin)
    return sorted(place, key=place.__getitem__)


def to_show(rows: Sequence[Decided]) -> list[int]:
    """The rows that get a picture. Where few are wrong, the closest calls fill the list."""
    wrong = sum(row.wrong for row in rows)
    return worst_first(rows)[: min(_MOST_KEPT, max(_LEAST_KEPT, wrong))]


def outlined(image: Image.Image, truth: GroundTruth | None, side: int) -> Image.Image:
    """A small copy, with the true defect in cyan."""
    image = image.copy()
    image.thumbnail((side, side))
    if truth:
        mask = Image.fromarray(truth.union()).convert("L").resize(image.size).point(lambda v: 255 * (v > 0))
        image.paste((0, 255, 255), mask=mask.filter(ImageFilter.MaxFilter(5)).filter(ImageFilter.FIND_EDGES))
    return image


def picture(image: Image.Image, truth: GroundTruth | None, prediction: Prediction) -> bytes:
    """A JPEG of the image beside its heat map, which runs from the map's median to its peak."""
    plain = outlined(image, None, _SIDE)
    heat = prediction.anomaly_map
    both = Image.new("RGB", (2 * plain.width + _GAP, plain.height), "white")
    both.paste(outlined(image, truth, _SIDE))
    both.paste(painted(plain, heat, float(np.median(heat)), prediction.score), (plain.width + _GAP, 0))
    file = io.BytesIO()
    both.save(file, "JPEG", quality=75)
    return file.getvalue()
