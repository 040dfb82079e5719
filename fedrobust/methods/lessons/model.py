"""The model that a site installs: its bank, and the lessons that it has adopted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.methods.lessons.bank import SCORE_NAMES, WhitenedBank
from fedrobust.methods.lessons.scale import BEST_CANDIDATES, LEAST_DISTANCE, MOST_EXPONENT, SLOPE
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages

if TYPE_CHECKING:
    from torch import nn


def score_of(levels: np.ndarray, cut: float) -> np.ndarray:
    """Standardised scores as the model reports them: above 0, and 1 at the `cut`."""
    return np.exp((SLOPE * (levels - cut)).clip(max=MOST_EXPONENT))


@dataclass(frozen=True, eq=False)
class BankWithLessons(Model):
    """An image scores the highest of its standardised scores, on a scale on which the site's threshold is 1.

    Attributes:
        location: With `spread`, standardises the logarithms of the bank's scores.
        directions: `[m, d]`. Under lesson j a candidate's standardised score is its distance times
            `(vector - centre) @ directions[j]`, plus `weights[j]` times the image's score of its patches, less
            `offsets[j]`.
        cut: The standardised score at the threshold, and the most that any lessons or other banks could make it.
        adopted: The other sites whose lessons it holds. Those that it turned down are `declined`.
    """

    bank: WhitenedBank
    location: np.ndarray
    spread: np.ndarray
    directions: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    centre: np.ndarray
    cut: np.ndarray
    adopted: np.ndarray
    declined: np.ndarray

    scores_images = True
    is_scaled_at_site = True

    def __post_init__(self) -> None:
        dim = len(self.bank.origin)
        count = len(self.offsets)
        shapes = {"directions": (count, dim), "weights": (count,), "offsets": (count,), "centre": (dim,), "cut": (2,)}
        for name, shape in (shapes | dict.fromkeys(("location", "spread"), (len(SCORE_NAMES),))).items():
            array = getattr(self, name)
            require(array.shape == shape and np.isfinite(array).all(), f"its {name} must be finite, of shape {shape}")
        require(self.spread.min() > 0, "its spread must be above 0")

    @property
    def most_threshold(self) -> float:
        """The highest threshold that any lessons or other banks could have given it."""
        return math.exp(SLOPE * (self.cut[1] - self.cut[0]))

    def standardised(self, scores: np.ndarray) -> np.ndarray:
        """The bank's `[n, 2]` scores, in standard deviations above the good images'."""
        return (np.log(scores) - self.location) / self.spread

    def level_of(self, score: float) -> float:
        """The standardised score that the model reports as this one."""
        return float(self.cut[0]) + math.log(score) / SLOPE

    def with_lesson(self, direction: np.ndarray, weight: np.ndarray, offset: float) -> Self:
        return replace(
            self,
            directions=np.vstack([self.directions, direction], dtype=np.float32),
            weights=np.hstack([self.weights, weight], dtype=np.float32),
            offsets=np.hstack([self.offsets, offset], dtype=np.float32),
        )

    def with_good_images(self, images: NewImages) -> Self:
        return replace(self, bank=self.bank.with_good_images(images))

    def watching(self, watched: np.ndarray) -> Self:
        return replace(self, bank=self.bank.watching(watched))

    def lower_bound(self, liars: int) -> Self:
        """A model that scores no higher, whatever the lessons are and whatever rows that many sites had sent."""
        bank = self.bank
        if bank.others and liars:
            bank = replace(bank, others=bank.others.shifted(-liars))
        return replace(
            self, bank=bank, directions=self.directions[:0], weights=self.weights[:0], offsets=self.offsets[:0]
        )

    @cached_property
    def key(self) -> str:
        return digest(self.bank.key, *(getattr(self, field.name) for field in fields(self)[1:]))

    def dump(self) -> Arrays:
        return self.bank.dump() | {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        return cls(WhitenedBank.load(arrays), *(arrays[field.name] for field in fields(cls)[1:]))

    @property
    def bank_rows(self) -> int:
        return self.bank.bank_rows

    def module(self) -> "nn.Module":
        from torch import nn

        from fedrobust.methods.lessons.modules import Decide

        decide = Decide(
            grid=self.bank.watched.shape,
            layout=self.bank.layout,
            location=self.location,
            spread=self.spread,
            directions=self.directions,
            weights=self.weights,
            offsets=self.offsets,
            centre=self.centre,
            cut=float(self.cut[0]),
        )
        return nn.Sequential(self.bank.module(), decide)

    def scorer(self, search: Search) -> Scorer:
        measure = self.bank.scorer(search)
        return lambda patches: self.from_parts([measure(patches)[None]])[0]

    @property
    def parts(self) -> list[Model]:
        return [self.bank]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        (packed,) = scores
        measured = self.bank.unpack(packed)
        distances = self.bank.patch_distances(packed)
        standard = self.standardised(measured.scores)
        image_level = standard.max(1, keepdims=True)
        # Whichever of the bank's scores is highest, the map has the shape of the distances.
        patch_levels = image_level + np.log(distances.clip(LEAST_DISTANCE) / measured.scores[:, :1]) / self.spread[0]
        if len(self.directions):
            along = (measured.vectors - self.centre) @ self.directions.T
            by_lesson = along * measured.distances[:, :, None] + standard[:, :1, None] * self.weights - self.offsets
            best_lesson = np.sort(by_lesson, 1)[:, -BEST_CANDIDATES:].mean(1).max(1, keepdims=True)
            image_level = np.maximum(image_level, best_lesson)
            farthest = np.argsort(-distances, kind="stable")[:, : self.bank.candidates]
            candidates = np.arange(len(packed))[:, None], farthest
            patch_levels[candidates] = np.maximum(patch_levels[candidates], by_lesson.max(2))
        patch_scores = score_of(np.minimum(patch_levels, image_level), self.cut[0]) * (distances > 0)
        return patch_scores.astype(np.float32).reshape(-1, *self.bank.watched.shape)
