"""The model that a site installs: its bank, and the lessons that it has adopted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.data.specks import Steps
from fedrobust.methods.lessons.bank import WhitenedBank
from fedrobust.methods.lessons.scale import BEST_CANDIDATES, LEAST_DISTANCE, MOST_EXPONENT, SLOPE
from fedrobust.models.base import Arrays, Judge, Judgement, Model, Scorer
from fedrobust.models.growth import NewImages

if TYPE_CHECKING:
    from torch import nn

    from fedrobust.methods.lessons.modules import Decide


def score_of(levels: np.ndarray, cut: float) -> np.ndarray:
    """Standardised scores as the model reports them: above 0, and 1 at the `cut`."""
    return np.exp((SLOPE * (levels - cut)).clip(max=MOST_EXPONENT))


@dataclass(frozen=True)
class Levels:
    """Some images' standardised scores.

    Attributes:
        bank: `[n, s]`, of the bank's scores, which have these `names`.
        lessons: `[n, m]`.
        patches: `[n, h w]`, from which the map is made.
        distances: `[n, h w]`, to the bank; 0 where a patch is ignored.
        further: Any other scores `[n]`, by name.
    """

    bank: np.ndarray
    names: Sequence[str]
    lessons: np.ndarray
    patches: np.ndarray
    distances: np.ndarray
    further: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def by_name(self) -> dict[str, np.ndarray]:
        of_the_bank = dict(zip(self.names, self.bank.T, strict=True))
        return {**of_the_bank, "lesson": self.lessons.max(1, initial=-np.inf), **self.further}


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
        for name, shape in (shapes | dict.fromkeys(("location", "spread"), (len(self.bank.score_names),))).items():
            array = getattr(self, name)
            require(array.shape == shape and np.isfinite(array).all(), f"its {name} must be finite, of shape {shape}")
        require(self.spread.min() > 0, "its spread must be above 0")

    @property
    def speck_steps(self) -> Steps:
        return self.bank.speck_steps

    @property
    def most_threshold(self) -> float:
        """The highest threshold that any lessons or other banks could have given it."""
        return math.exp(SLOPE * (self.cut[1] - self.cut[0]))

    def standardised(self, scores: np.ndarray) -> np.ndarray:
        """The bank's `[n, s]` scores, in standard deviations above the good images'."""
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

    def lower_bound(self, liars: int) -> "BankWithLessons":
        """A model that scores no higher, whatever the lessons are and whatever rows that many sites had sent."""
        bank = self.bank
        if bank.others and liars:
            bank = replace(bank, others=bank.others.shifted(-liars))
        return replace(
            self, bank=bank, directions=self.directions[:0], weights=self.weights[:0], offsets=self.offsets[:0]
        )

    @cached_property
    def key(self) -> str:
        return digest(self.bank.key, *(getattr(self, each.name) for each in fields(self)[1:]))

    def dump(self) -> Arrays:
        return self.bank.dump() | {each.name: getattr(self, each.name) for each in fields(self)[1:]}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        return cls(WhitenedBank.load(arrays), *(arrays[each.name] for each in fields(cls)[1:]))

    @property
    def bank_rows(self) -> int:
        return self.bank.bank_rows

    def decision_module(self) -> "Decide":
        from fedrobust.methods.lessons.modules import Decide

        return Decide(
            grid=self.bank.watched.shape,
            lengths=self.bank.lengths,
            location=self.location,
            spread=self.spread,
            directions=self.directions,
            weights=self.weights,
            offsets=self.offsets,
            centre=self.centre,
            cut=float(self.cut[0]),
        )

    def module(self) -> "nn.Module":
        from torch import nn

        return nn.Sequential(self.bank.module(), self.decision_module())

    def scorer(self, search: Search) -> Scorer:
        judge = self.judge(search)
        return lambda patches: judge(patches).grid

    def judge(self, search: Search) -> Judge:
        scorers = [part.scorer(search) for part in self.parts]

        def by_the_highest(features: np.ndarray) -> Judgement:
            pairs = zip(self.parts, scorers, strict=True)
            levels = self.levels([score(self.features_for(part, features))[None] for part, score in pairs])
            by_name = levels.by_name
            return Judgement(self._grids(levels)[0], max(by_name, key=lambda name: by_name[name][0]))

        return by_the_highest

    @property
    def parts(self) -> list[Model]:
        return [self.bank]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        return self._grids(self.levels(scores))

    def levels(self, parts: Sequence[np.ndarray]) -> Levels:
        """The standardised scores, from what its `parts` give."""
        (packed,) = parts
        measured = self.bank.unpack(packed)
        distances = self.bank.patch_distances(packed)
        by_bank = self.standardised(measured.scores)
        maps = np.log(self.bank.maps(packed).clip(LEAST_DISTANCE))
        # The whole image has no map, and takes the shape of the distances.
        shape = (maps[:, 0] - np.log(measured.scores[:, :1])) / self.spread[0]
        further = (maps[:, 1:] - self.location[2:, None]) / self.spread[2:, None]
        patches = np.maximum(by_bank[:, :2].max(1, keepdims=True) + shape, further.max(1, initial=-np.inf))

        along = (measured.vectors - self.centre) @ self.directions.T
        by_candidate = along * measured.distances[:, :, None] + by_bank[:, :1, None] * self.weights - self.offsets
        farthest = np.argsort(-distances, kind="stable")[:, : self.bank.candidates]
        candidates = np.arange(len(packed))[:, None], farthest
        patches[candidates] = np.maximum(patches[candidates], by_candidate.max(2, initial=-np.inf))
        by_lessons = np.sort(by_candidate, 1)[:, -BEST_CANDIDATES:].mean(1)
        return Levels(by_bank, self.bank.score_names, by_lessons, patches, distances)

    def _grids(self, levels: Levels) -> np.ndarray:
        of_the_image = np.max(list(levels.by_name.values()), 0)[:, None]
        scores = score_of(np.minimum(levels.patches, of_the_image), self.cut[0]) * (levels.distances > 0)
        return scores.astype(np.float32).reshape(-1, *self.bank.watched.shape)
