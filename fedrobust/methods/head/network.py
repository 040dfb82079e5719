"""What a head is: a small network from one patch to the logit that it shows a defect.

There is one head for each fold of the photos, and it never trains on that fold. The weights of all are one array
`[FOLDS, weights]`. Stored models rely on the constants here, so a change takes a new format version.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.methods.head.scale import DISCOUNT, NEAREST, SCORING_PATCHES, DistanceScale
from fedrobust.methods.lessons.bank import WhitenedBank
from fedrobust.models.base import Arrays, Model, Scorer

if TYPE_CHECKING:
    from torch import nn

FOLDS = 5
HIDDEN = 32
_FIRST_DISTANCE_WEIGHT = 0.3


def fold_of(photo: Photo) -> int:
    """The same for all photos of one part or lot, at every site and in every round."""
    return int(digest("fold", photo.part), 16) % FOLDS


def layout(dim: int) -> list[int]:
    """The lengths in one head's weights: its first layer and biases, its second layer, the distance's, an intercept."""
    return [dim * HIDDEN, HIDDEN, HIDDEN, 1, 1]


def untrained(dim: int, seed: int) -> np.ndarray:
    """Heads that score a patch by its distance to the bank alone."""
    first = np.random.default_rng(seed).normal(0, 0.5 / math.sqrt(dim), dim * HIDDEN)
    one = np.hstack([first, np.zeros(2 * HIDDEN), _FIRST_DISTANCE_WEIGHT, 0])
    return np.tile(one, (FOLDS, 1)).astype(np.float32)


def _gelu(values: np.ndarray) -> np.ndarray:
    inner = math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values)
    return 0.5 * values * (1 + np.tanh(inner))


@dataclass(frozen=True, eq=False)
class Heads(Model):
    """Heads at one site, with its whitening folded into them. For an image they give `[heads, patches]` logits.

    Those lack the term of the distances, which `with_distances` adds.

    Attributes:
        first: `[d, heads * HIDDEN]`, with `biases`.
        second: `[heads, HIDDEN]`, with `intercepts`.
    """

    first: np.ndarray
    biases: np.ndarray
    second: np.ndarray
    distance_weights: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def at_site(cls, weights: np.ndarray, bank: WhitenedBank) -> Self:
        """These `[heads, weights]`, for patches as the backbone gives them at the site of that bank."""
        dim = len(bank.origin)
        first, biases, second, distance_weights, intercepts = np.split(weights, np.cumsum(layout(dim))[:-1], 1)
        side_by_side = first.reshape(len(weights), dim, HIDDEN).transpose(1, 0, 2).reshape(dim, -1)
        folded = bank.axes @ side_by_side
        return cls(folded, biases.ravel() - bank.origin @ folded, second, distance_weights[:, 0], intercepts[:, 0])

    @classmethod
    def linear(cls, directions: np.ndarray, origin: np.ndarray) -> Self:
        """Heads whose logits are a patch's offset from `origin` along the `[heads, d]` directions.

        Two hidden units give that exactly, since gelu(x) - gelu(-x) = x.
        """
        signs = np.zeros(HIDDEN, np.float32)
        signs[:2] = 1, -1
        first = np.kron(directions.T, signs)
        nothing = np.zeros(len(directions), np.float32)
        return cls(first, -origin @ first, np.tile(signs, (len(directions), 1)), nothing, nothing)

    def beside(self, others: Self) -> Self:
        """These heads, and then the others."""
        return type(self)(
            first=np.hstack([self.first, others.first]),
            biases=np.hstack([self.biases, others.biases]),
            second=np.vstack([self.second, others.second]),
            distance_weights=np.hstack([self.distance_weights, others.distance_weights]),
            intercepts=np.hstack([self.intercepts, others.intercepts]),
        )

    def fits(self, dim: int) -> bool:
        """Whether these are finite heads for patches of that many features, the same number for each fold."""
        count = self.intercepts.size
        shapes = [(dim, count * HIDDEN), (count * HIDDEN,), (count, HIDDEN), (count,), (count,)]
        arrays = self.dump().values()
        are_finite = all(np.isfinite(array).all() for array in arrays)
        return count > 0 and count % FOLDS == 0 and [array.shape for array in arrays] == shapes and are_finite

    def logits(self, patches: np.ndarray) -> np.ndarray:
        hidden = _gelu(patches.reshape(-1, len(self.first)) @ self.first + self.biases)
        by_head = np.einsum("phk,hk->hp", hidden.reshape(-1, *self.second.shape), self.second)
        return by_head + self.intercepts[:, None]

    def with_distances(self, logits: np.ndarray, distances: np.ndarray, scale: DistanceScale) -> np.ndarray:
        """The whole logits `[n, heads, patches]`. An ignored patch has a distance of 0, and gets the lowest logit."""
        standard = scale.standardised(distances)[:, None]
        usual = standard.clip(NEAREST)
        whole = logits + self.distance_weights[:, None] * usual + DISCOUNT * (standard - usual)
        return np.where(distances[:, None] > 0, whole, whole.min(2, keepdims=True))

    def scorer(self, search: Search) -> Scorer:
        return self.logits

    def dump(self) -> Arrays:
        return {name: getattr(self, name) for name in ("first", "biases", "second", "distance_weights", "intercepts")}

    def module(self) -> "nn.Module":
        from fedrobust.methods.head.modules import Logits

        return Logits(self.first, self.biases, self.second, self.intercepts)


def image_logits(patch_logits: np.ndarray) -> np.ndarray:
    """The mean of the highest along the last axis."""
    return np.sort(patch_logits)[..., -SCORING_PATCHES:].mean(-1)
