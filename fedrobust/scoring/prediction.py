"""What scoring one image gives."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fedrobust.core.errors import require
from fedrobust.data.images import Frame, as_picture
from fedrobust.data.part import Pose
from fedrobust.evaluation.heatmap import heat_map, lifted
from fedrobust.features.spec import Size
from fedrobust.models.base import Model


class Box(NamedTuple):
    """In the image's pixels; `right` and `bottom` lie just outside. `score` is the highest within."""

    left: int
    top: int
    right: int
    bottom: int
    score: float


class BoxInMillimetres(NamedTuple):
    """A `Box`, measured from the image's top left corner."""

    left_mm: float
    top_mm: float
    right_mm: float
    bottom_mm: float


@dataclass(frozen=True)
class Prediction:
    """`score` is the maximum of `anomaly_map`. With no `threshold`, `is_defective` is None and there are no boxes.

    Attributes:
        error: Why the frame cannot be judged, if it cannot. Such a frame never passes: `is_defective` is True.
        rejected_by: For a rejected part, which of the model's scores was highest.
        kind: For a rejected part, its likely kind of defect or "a new kind". None where the model knows no kinds.
        mm_per_pixel: The scale of the map and the boxes, if the model was given one.
    """

    anomaly_map: np.ndarray
    threshold: float | None
    error: str = ""
    rejected_by: str | None = None
    kind: str | None = None
    mm_per_pixel: float | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        grid: np.ndarray,
        input_size: Size,
        size: Size,
        ignore: np.ndarray | None,
        pose: Pose | None,
    ) -> "Prediction":
        """From an image's patch scores. Sites, measurements and the line all get an image's score this way."""
        heat = heat_map(grid, input_size, pose.size if pose else size, ignore)
        score = grid.max() if model.scores_images else heat.max()
        if pose:
            heat = pose.map_in_frame(heat, size)
        return cls(lifted(heat, heat.max(), score) if pose or model.scores_images else heat, None)

    @property
    def score(self) -> float:
        return float(self.anomaly_map.max())

    @property
    def is_defective(self) -> bool | None:
        require(not math.isnan(self.score), "this score is NaN, so it decides nothing")
        return None if self.threshold is None else bool(self.error) or self.score > self.threshold

    @property
    def boxes(self) -> list[Box]:
        """One round each 8-connected region above the threshold, the worst first."""
        return list(self._boxes)

    @cached_property
    def _boxes(self) -> list[Box]:
        if not self.is_defective:
            return []
        from scipy import ndimage

        labels, _ = ndimage.label(self.anomaly_map > np.float64(self.threshold), np.ones((3, 3)))
        boxes = [
            Box(x.start, y.start, x.stop, y.stop, float(self.anomaly_map[y, x][labels[y, x] == label].max()))
            for label, (y, x) in enumerate(ndimage.find_objects(labels), 1)
        ]
        return sorted(boxes, key=lambda box: -box.score)

    def in_millimetres(self, box: Box) -> BoxInMillimetres | None:
        """None for a model that was given no scale."""
        scale = self.mm_per_pixel
        return BoxInMillimetres(*(round(scale * edge, 6) for edge in box[:4])) if scale else None

    def overlay(self, image: Frame) -> Image.Image:
        """The scored image with its boxes. Orange sets in at 70% of the threshold, on one scale for all images."""
        picture = as_picture(image, None).copy()
        require(picture.size == self.anomaly_map.shape[::-1], "this is not the image that was scored: its size differs")
        strength = ((self.anomaly_map / (self.threshold or self.score or 1) - 0.7) / 0.6).clip(0, 1)
        picture.paste((255, 110, 0), mask=Image.fromarray((170 * strength).astype(np.uint8)))
        draw = ImageDraw.Draw(picture)
        line = max(1, max(picture.size) // 240)
        for box in self.boxes:
            draw.rectangle((box.left, box.top, box.right - 1, box.bottom - 1), outline=(0, 255, 255), width=line)
        return picture
