"""The model that a site installs: its bank and lessons, and the heads."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.methods.head.kinds import Kinds, direction_of
from fedrobust.methods.head.network import FOLDS, Heads, fold_of, image_logits
from fedrobust.methods.head.scale import LIFT, STEEPNESS, DistanceScale
from fedrobust.methods.lessons.model import BankWithLessons, Levels
from fedrobust.models.base import Arrays, Judge, Judgement, Model, arrays_digest

if TYPE_CHECKING:
    from torch import nn

HEAD = "head"  # the name of its score
_PREFIX = "head_"  # before the names of the heads' arrays
VOTES = "votes"


@dataclass(frozen=True, eq=False)
class BankWithHead(BankWithLessons):
    """An image scores the highest of the bank's scores, the lessons', and one that the heads give together.

    The heads come in teams, of one head for each fold: the federation's, the site's own, or both.

    Attributes:
        votes: `[teams]`, the weight of each team's logit in the standardised score.
        fold_shares: `[FOLDS]`. Within a team, a head counts as much as it did in the scores that set the threshold.
        blend: What is added to the heads' score: the weights of the bank's score of the patches and of the first
            lesson's, and a constant.
        head_starts: What is added to each of the bank's levels, where that has proved itself on the site's defects.
    """

    heads: Heads
    scale: DistanceScale
    votes: np.ndarray
    fold_shares: np.ndarray
    blend: np.ndarray
    head_starts: np.ndarray
    kinds: Kinds

    def __post_init__(self) -> None:
        super().__post_init__()
        numbers = np.hstack([self.votes, self.fold_shares, self.blend, self.head_starts, self.scale])
        require(
            self.heads.fits(len(self.bank.origin))
            and self.votes.shape == (len(self.heads.intercepts) // FOLDS,)
            and (self.fold_shares.shape, self.blend.shape, self.head_starts.shape)
            == ((FOLDS,), (3,), self.spread.shape)
            and np.isfinite(numbers).all()
            and self.scale.spread > 0,
            "its heads must be finite, and fit its bank",
        )

    @property
    def without_heads(self) -> BankWithLessons:
        return BankWithLessons(**{field.name: getattr(self, field.name) for field in fields(BankWithLessons)})

    @cached_property
    def _started(self) -> BankWithLessons:
        """The model without heads, whose bank's levels have their head starts."""
        return replace(self.without_heads, location=self.location - self.head_starts * self.spread)

    def by_fold(self, fold: int) -> Self:
        """The model that asks only the heads that have never seen that fold."""
        return replace(self, fold_shares=np.eye(FOLDS, dtype=np.float32)[fold])

    def unaware_of(self, photo: Photo) -> Self:
        return self.by_fold(fold_of(photo))

    def lower_bound(self, liars: int) -> BankWithLessons:
        return self.without_heads.lower_bound(liars)

    @cached_property
    def key(self) -> str:
        return digest(self.without_heads.key, self.heads.key, arrays_digest(self._settings()))

    def _settings(self) -> Arrays:
        return {
            VOTES: self.votes,
            "fold_shares": self.fold_shares,
            "blend": self.blend,
            "head_starts": self.head_starts,
            "distance_scale": np.array(self.scale),
        }

    def dump(self) -> Arrays:
        heads = {_PREFIX + name: array for name, array in self.heads.dump().items()}
        return self.without_heads.dump() | heads | self._settings() | self.kinds.dump()

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        lessons = BankWithLessons.load(arrays)
        return cls(
            **{field.name: getattr(lessons, field.name) for field in fields(lessons)},
            heads=Heads(*(arrays[_PREFIX + field.name] for field in fields(Heads))),
            scale=DistanceScale(*arrays["distance_scale"].tolist()),
            votes=arrays[VOTES],
            fold_shares=arrays["fold_shares"],
            blend=arrays["blend"],
            head_starts=arrays["head_starts"],
            kinds=Kinds.load(arrays, len(lessons.centre)),
        )

    @property
    def parts(self) -> list[Model]:
        return [self.bank, self.heads]

    @property
    def _head_weights(self) -> np.ndarray:
        return np.outer(self.votes, self.fold_shares).ravel()

    def levels(self, parts: Sequence[np.ndarray]) -> Levels:
        packed, logits = parts
        levels = self._started.levels([packed])
        by_patch = self.heads.with_distances(logits, levels.distances, self.scale)
        bank_weight, lesson_weight, constant = self.blend
        level = image_logits(by_patch) @ self._head_weights + bank_weight * levels.bank[:, 0] + constant
        level += lesson_weight * levels.lessons[:, :1].sum(1)
        heat = self._head_weights @ by_patch
        peaks = level[:, None] + STEEPNESS * (heat - heat.max(1, keepdims=True))
        lifted = levels.patches + LIFT * (level - levels.patches.max(1)).clip(0)[:, None]
        return replace(levels, further={HEAD: level}, patches=np.maximum(lifted, peaks))

    def judge(self, search: Search) -> Judge:
        unnamed = super().judge(search)

        def with_kind(features: np.ndarray) -> Judgement:
            judgement = unnamed(features)
            patches = self.features_for(self.heads, features)
            direction = direction_of(patches.reshape(judgement.grid.size, -1), judgement.grid, self.bank)
            return judgement._replace(kind=self.kinds.name(direction))

        return with_kind

    def module(self) -> "nn.Module":
        from fedrobust.methods.head.modules import DecideWithHeads

        return DecideWithHeads(
            measure=self.bank.module(),
            decide=self._started.decision_module(),
            logits=self.heads.module(),
            distance_weights=self.heads.distance_weights,
            scale=self.scale,
            head_weights=self._head_weights,
            blend=self.blend,
        )
