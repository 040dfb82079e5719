"""What a model's good images looked like, and how they scored, for the line to compare its frames with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.parallel import cores, read_ahead
from fedrobust.data.images import Photo
from fedrobust.data.picture import MEASURES, measure
from fedrobust.models.base import Model
from fedrobust.scoring.cached import Scoring

LEAST_IMAGES = 10  # with fewer, no change could stand out from chance
_MOST_IMAGES = 200
_MOST_FIXED_SIZES = 4  # with more sizes than that, a new one is no sign of a fault
_IMAGES_OF_A_SIZE = 4


def _measured(photo: Photo) -> np.ndarray | None:
    """None for a file that has gone or changed during the run."""
    try:
        return measure(photo.view(), photo.ignore)
    except (FedRobustError, OSError):
        return None


@dataclass(frozen=True, eq=False)
class Reference:
    """Attributes:
    pictures: `[images, measures]`, from `picture.measure`.
    sizes: `[n, 2]`: each width and height that occurred.
    scores: Of good images that the model had not seen; empty if they were too few.
    """

    pictures: np.ndarray
    sizes: np.ndarray
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        require(
            self.pictures.shape[1:] == (len(MEASURES),)
            and self.sizes.shape[1:] == (2,)
            and self.scores.ndim == 1
            and all(np.isfinite(array).all() for array in vars(self).values()),
            "its reference for drift is damaged",
        )

    @classmethod
    def of(cls, good: Sequence[Photo]) -> Self:
        sample = sorted(good, key=lambda photo: photo.sha256)[:_MOST_IMAGES]
        pictures = [found for found in read_ahead(_measured, sample, min(cores(), 8)) if found is not None]
        return cls(np.reshape(pictures, (-1, len(MEASURES))), np.unique([photo.size for photo in good], axis=0))

    def scored(self, scoring: Scoring, model: Model, unseen: Sequence[Photo]) -> Self:
        """Scores differ from lot to lot, so it is groups that must be enough."""
        if len({photo.cluster for photo in unseen}) < LEAST_IMAGES:
            return self.unscored()
        return replace(self, scores=np.sort(scoring.unaware_scores(model, unseen[:_MOST_IMAGES])))

    def unscored(self) -> Self:
        """For a model that has changed since."""
        return replace(self, scores=np.empty(0))

    def misfit(self, size: tuple[int, int]) -> str:
        """Why a frame of that size cannot be judged, if it cannot: it may have lost the edge with the defect."""
        is_fixed = len(self.sizes) <= np.clip(len(self.pictures) // _IMAGES_OF_A_SIZE, 1, _MOST_FIXED_SIZES)
        if is_fixed:
            fits = (self.sizes == size).all(1).any()
            known = " or ".join(f"{width} x {height}" for width, height in self.sizes)
        else:  # as where each part is cut out of a larger frame
            least = self.sizes.min(0)
            most = self.sizes.max(0)
            margin = (most - least) / 2
            fits = ((least - margin <= size) & (size <= most + margin)).all()
            known = "from {} x {} to {} x {}".format(*least, *most)
        return "" if fits else "is {} x {}, and the model's were all {}".format(*size, known)
