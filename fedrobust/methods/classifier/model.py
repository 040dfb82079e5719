"""A logistic regression on an image's pooled features."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.core.errors import require
from fedrobust.models.base import Arrays, Model

if TYPE_CHECKING:
    from torch import nn


def pooled(patches: np.ndarray) -> np.ndarray:
    """`[2 * d]`: the mean and the maximum of each feature, over patches `[rows, d]`."""
    return np.concatenate([patches.mean(0), patches.max(0)])


@dataclass(frozen=True, eq=False)
class LinearClassifier(Model):
    """An image's logit is `((pooled - centre) / scale) @ weights[:-1] + weights[-1]`."""

    centre: np.ndarray
    scale: np.ndarray
    weights: np.ndarray

    scores_images = True

    def __post_init__(self) -> None:
        fits = self.centre.shape == self.scale.shape == (len(self.weights) - 1,) and self.weights.ndim == 1
        require(
            fits and self.scale.min() > 0, "a classifier needs a centre, a scale above 0 and a weight for each input"
        )

    def inputs(self, vectors: np.ndarray) -> np.ndarray:
        """Pooled vectors `[n, 2 * d]` as the weights take them: standardised, and with a 1 for the bias."""
        return np.column_stack([(vectors - self.centre) / self.scale, np.ones(len(vectors))])

    def dump(self) -> Arrays:
        return {name: getattr(self, name).astype(np.float32) for name in ("centre", "scale", "weights")}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        return cls(*(arrays[name].astype(np.float32, casting="same_kind") for name in ("centre", "scale", "weights")))

    def module(self) -> "nn.Module":
        from fedrobust.methods.classifier.modules import ActivationMap

        weights = self.weights[:-1] / self.scale
        return ActivationMap(weights, float(self.weights[-1] - self.centre @ weights))
