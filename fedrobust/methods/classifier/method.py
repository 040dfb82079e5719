"""Trains a logistic regression on pooled features, by FedAvg or any other rule for weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
import scipy
from pydantic import Field, NonNegativeFloat

from fedrobust.data.images import Photo
from fedrobust.methods.base import Method
from fedrobust.methods.classifier.model import LinearClassifier, pooled
from fedrobust.methods.images import SiteImages
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Shape
from fedrobust.updates import PerImageVectors, Round, Weights

_MOMENTS = PerImageVectors("pooled_moments", uses_shared=False)
_LEAST_VARIANCE = 1e-6


def descend(
    weights: np.ndarray, good: np.ndarray, defective: np.ndarray, steps: int, weight_decay: float
) -> np.ndarray:
    """Gradient steps on the logistic loss, in which the two classes of inputs count equally. The bias has no decay."""
    inputs = np.vstack([good, defective])
    counts = [len(good), len(defective)]
    labels = np.repeat([0.0, 1.0], counts)
    shares = np.repeat(0.5 / np.array(counts), counts)
    decay = np.append(np.full(len(weights) - 1, weight_decay), 0)
    most_curvature = np.linalg.norm(inputs * np.sqrt(shares)[:, None], 2) ** 2 / 4 + weight_decay
    for _ in range(steps):
        errors = scipy.special.expit(inputs @ weights) - labels
        weights = weights - (inputs.T @ (shares * errors) + decay * weights) / most_curvature
    return weights


class ImageClassifier(Method):
    """A round that standardises the pooled features, and then rounds of training.

    Args:
        rounds: The rounds of training.
        steps: The gradient steps that a site takes in each.
        weight_decay: The strength of the penalty on the weights' squared length.
    """

    def __init__(
        self,
        settings: Settings,
        rounds: Annotated[int, Field(ge=1, le=200)] = 12,
        steps: Annotated[int, Field(ge=1, le=10_000)] = 50,
        weight_decay: NonNegativeFloat = 1e-3,
    ) -> None:
        super().__init__(settings)
        self.rounds = [_MOMENTS, *[Weights()] * rounds]
        self._steps = steps
        self._weight_decay = weight_decay

    def for_patches(self, shape: Shape) -> Self:
        method = super().for_patches(shape)
        method.num_weights = 2 * shape[2] + 1
        return method

    def contribute(self, round: Round, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """1, the image's pooled features, and their squares."""
        vector = pooled(patches.reshape(-1, patches.shape[2]))
        return np.concatenate([[1], vector, vector**2])

    def local_update(self, round: Round, shared: Any, images: SiteImages) -> np.ndarray:
        """A site with no defective photo cannot train, and sends no change."""
        if round == _MOMENTS:
            return super().local_update(round, shared, images)
        if not images.defective:
            return np.zeros(self.num_weights)

        def vectors(photos: Sequence[Photo]) -> np.ndarray:
            return np.array([pooled(rows) for rows in images.store.patches(photos)])

        good = images.remember("pooled good", lambda: vectors([*images.good, *images.accepted]))
        defective = images.remember("pooled defective", lambda: vectors(images.defective))
        trained = descend(
            shared.weights, shared.inputs(good), shared.inputs(defective), self._steps, self._weight_decay
        )
        return np.asarray(trained - shared.weights)

    def aggregate(self, round: Round, shared: Any, combined: Any) -> LinearClassifier:
        """The scale makes a good image's standardised vector about 1 long."""
        if round != _MOMENTS:
            return replace(shared, weights=shared.weights + combined)
        count = combined.total[0] or 1
        mean, mean_square = np.split(combined.total[1:] / count, 2)
        variance = (mean_square - mean**2).clip(_LEAST_VARIANCE)
        return LinearClassifier(mean, np.sqrt(len(mean) * variance), np.zeros(self.num_weights))

    @staticmethod
    def load(arrays: Arrays) -> LinearClassifier:
        return LinearClassifier.load(arrays)

    def refusals(self) -> Iterator[str]:
        if self.settings.rounds > 1:
            yield "federated.num_rounds: model.params.rounds sets the rounds of training"
        if self.settings.private:
            yield "differential_privacy: the sums that standardise a classifier's inputs have no bound"
