"""One round of training at a site, for the heads of all folds side by side.

It is multiple-instance learning: a good photo's highest patches are good, and the mean of a defective photo's highest
is a defect. The settings were chosen on tuning images, and are the same for all data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrobust.core.precision import full_precision
from fedrobust.core.progress import check_cancelled
from fedrobust.methods.head.examples import Example, Examples
from fedrobust.methods.head.network import FOLDS, HIDDEN, layout

_STEPS = 5
_LEARNING_RATE = 0.005
_WEIGHT_DECAY = 0.1
_DROPOUT = 0.3
_GOOD_PATCHES = 8
_DEFECTIVE_PATCHES = 6
_LEAST_BATCH = 4  # photos of each label; a site with many defects takes more
_MOST_BATCH = 16
_DRAWN_WEIGHT = 0.3  # of a real defect's


class _Layers(NamedTuple):
    """The heads' weights by layer, each with the fold as its first axis."""

    first: Tensor
    biases: Tensor
    second: Tensor
    distance_weight: Tensor
    intercept: Tensor

    @classmethod
    def of(cls, weights: Tensor, dim: int) -> "_Layers":
        first, biases, second, distance_weight, intercept = weights.split(layout(dim), 1)
        return cls(first.unflatten(1, (dim, HIDDEN)), biases[:, None], second[:, None], distance_weight, intercept)

    def after_first(self, activations: Tensor, distances: Tensor) -> Tensor:
        """Logits `[folds, patches]`, from the first layer's products `[folds, patches, HIDDEN]`."""
        hidden = functional.gelu(activations + self.biases, approximate="tanh")
        return (hidden * self.second).sum(2) + self.distance_weight * distances + self.intercept


class _Highest(NamedTuple):
    """Each head's logits `[folds, photos, k]` for its highest patches. The rest say which photos and patches count."""

    logits: Tensor
    counts: Tensor
    may_learn: Tensor

    @property
    def has_photos(self) -> Tensor:
        return self.may_learn.any(1)

    def _over_patches(self, values: Tensor) -> Tensor:
        return (values * self.counts).sum(2) / self.counts.sum(2)

    def _over_photos(self, losses: Tensor) -> Tensor:
        return (losses * self.may_learn).sum(1) / self.may_learn.sum(1).clamp(min=1)

    def loss_as_good(self) -> Tensor:
        return self._over_photos(self._over_patches(functional.softplus(self.logits)))

    def loss_as_defective(self) -> Tensor:
        return self._over_photos(functional.softplus(-self._over_patches(self.logits)))


@dataclass
class _Objective:
    """The loss on a new batch at each call."""

    examples: Examples
    rng: np.random.Generator
    device: str

    def __post_init__(self) -> None:
        self._origin = self._tensor(self.examples.origin)
        self._axes = self._tensor(self.examples.axes)
        self._batch_size = int(np.clip(len(self.examples.defective) // 2, _LEAST_BATCH, _MOST_BATCH))

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(np.array(values), device=self.device)

    def _sample(self, examples: Sequence[Example], count: int) -> list[Example]:
        return [examples[position] for position in self.rng.permutation(len(examples))[:count]]

    def _highest(self, layers: _Layers, batch: Sequence[Example], k: int) -> _Highest:
        patches = self._tensor([example.patches() for example in batch]) - self._origin
        distances = self._tensor([example.distances for example in batch])
        counts = self._tensor([example.counts for example in batch])
        with torch.no_grad():
            activations = torch.einsum("pd,fdh->fph", patches.flatten(0, 1), self._axes @ layers.first)
            everywhere = layers.after_first(activations, distances.flatten()).unflatten(1, counts.shape)
            highest = everywhere.masked_fill(~counts, -torch.inf).topk(min(k, counts.shape[1])).indices
        chosen = torch.arange(len(batch), device=self.device)[:, None], highest
        whitened = patches[chosen].flatten(1, 2) @ self._axes
        is_kept = self._tensor(self.rng.random(whitened.shape[1:], np.float32) > _DROPOUT)
        logits = layers.after_first(whitened * is_kept / (1 - _DROPOUT) @ layers.first, distances[chosen].flatten(1))
        may_learn = self._tensor([[example.fold != fold for example in batch] for fold in range(FOLDS)])
        return _Highest(logits.view(highest.shape), counts[chosen], may_learn)

    def __call__(self, weights: Tensor) -> Tensor:
        examples = self.examples
        size = self._batch_size
        layers = _Layers.of(weights, len(self._origin))
        good = [*self._sample(examples.good, size), *self._sample(examples.accepted, size // 2)]
        losses = self._highest(layers, good, _GOOD_PATCHES).loss_as_good()
        has_real_defects = torch.zeros(FOLDS, dtype=torch.bool, device=self.device)
        if examples.defective:
            real = self._highest(layers, self._sample(examples.defective, size), _DEFECTIVE_PATCHES)
            losses = losses + real.loss_as_defective()
            has_real_defects = real.has_photos
        if examples.drawn:
            drawn = self._highest(layers, self._sample(examples.drawn, size), _DEFECTIVE_PATCHES)
            losses = losses + _DRAWN_WEIGHT * drawn.loss_as_defective() * ~has_real_defects
        return losses.sum()


class _Adam:
    """AdamW with one step size for a head's whole first layer.

    Patches are whitened, so that layer's gradient has the right direction already. A size for each weight would
    leave little but its signs after five steps.
    """

    def __init__(self, weights: Tensor, first_layer: int) -> None:
        self._first_layer = first_layer
        self._mean = torch.zeros_like(weights)
        self._square = torch.zeros_like(weights)
        self._steps = 0

    def change(self, weights: Tensor, gradient: Tensor) -> Tensor:
        self._steps += 1
        squared = gradient.square()
        squared[:, : self._first_layer] = squared[:, : self._first_layer].mean(1, keepdim=True)
        self._mean = self._mean.lerp(gradient, 0.1)
        self._square = self._square.lerp(squared, 0.001)
        mean = self._mean / (1 - 0.9**self._steps)
        deviation = (self._square / (1 - 0.999**self._steps)).sqrt()
        return -_LEARNING_RATE * (mean / (deviation + 1e-8) + _WEIGHT_DECAY * weights)


def trained_change(heads: np.ndarray, examples: Examples, rng: np.random.Generator, device: str) -> np.ndarray:
    """What one round on these examples adds to the weights `[folds, weights]`."""
    objective = _Objective(examples, rng, device)
    weights = torch.tensor(heads, device=device)
    optimiser = _Adam(weights, first_layer=len(examples.origin) * HIDDEN)
    with full_precision(device), torch.enable_grad():
        for _ in range(_STEPS):
            check_cancelled()
            (gradient,) = torch.autograd.grad(objective(weights.requires_grad_()), weights)
            weights = weights.detach()
            weights = weights + optimiser.change(weights, gradient)
    return np.asarray(weights.numpy(force=True) - heads)
