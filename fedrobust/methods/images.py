"""A site's labelled photos, as a method is given them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from fedrobust.data.holdout import all_but, cluster_numbers, folds_of
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.models.base import Model
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.growth import NewImages
from fedrobust.models.suspects import find_suspects
from fedrobust.scoring.cached import Scoring

_LEAST_SCORE = 1e-30  # as a logarithm is taken

T = TypeVar("T")


@dataclass(frozen=True)
class HeldOut:
    """The scores that a site's threshold is set by, each from a model that saw neither the photo nor its group.

    Attributes:
        suspects: Photos that were filed as good and stand out. They are in neither the scores nor the model.
    """

    scores: GoodScores
    suspects: Sequence[Photo] = ()


def new_images(store: FeatureStore, photos: Sequence[Photo], known: int) -> NewImages:
    """These photos, for a model whose own bank covers `known` others."""
    return NewImages(
        patches=lambda position: next(store.watched([photos[position]])),
        features=lambda position, steps: next(store.features([photos[position]], steps)),
        count=len(photos),
        known=known,
    )


@dataclass(frozen=True, eq=False)
class SiteImages:
    """One site's photos, with the means to get their features.

    Attributes:
        site: The site's number, among those `enrolled`.
        good: The good photos to learn from.
        held_out: The good photos that are kept for the threshold.
        defective: The defective photos to learn from.
        accepted: False alarms that an operator has marked as good. A model is to pass them, but they are no fair
            sample of good parts, so they set no threshold.
        suspects: How many photos the check of labels has already left out.
        spent: The SHA-256 of the photos that have no privacy budget left.
        smallest_defect: The smallest that matters, in pixels across, if the user has said.
    """

    site: int
    enrolled: int
    store: FeatureStore
    seed: int
    good: Sequence[Photo]
    held_out: Sequence[Photo] = ()
    defective: Sequence[Photo] = ()
    accepted: Sequence[Photo] = ()
    suspects: int = 0
    spent: frozenset[str] = frozenset()
    smallest_defect: float | None = None
    _remembered: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def patches(self, photos: Sequence[Photo]) -> Iterator[np.ndarray]:
        """Each photo's patches `[rows, d]`, less those that an ignore mask covers."""
        return self.store.watched(photos)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called only once for these photos and that key."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        result: T = self._remembered[key]
        return result

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.store, keep=True)

    @property
    def suspect_share(self) -> float:
        return self.suspects / (len(self.good) + len(self.held_out) + self.suspects)

    @cached_property
    def folds(self) -> list[list[Photo]]:
        """The held-out photos, and then as many of the others as a threshold needs. No group spans two folds."""
        return folds_of(self.good, self.held_out, self.seed)

    def without(self, photos: Sequence[Photo]) -> Self:
        """The site that has not learned from these good photos."""
        return replace(self, good=all_but(self.good, photos))

    def held_out_scores(self, model: Model) -> GoodScores:
        scores = self.scoring.unaware_scores(model, self.held_out)
        return GoodScores(scores, cluster_numbers(self.held_out), self.suspect_share)

    def fold_scores(self, model: Model, make_again: Callable[[Self], Model]) -> GoodScores:
        """The scores of all `folds`, each by the model that `make_again` gives for the site without that fold."""
        scores = [np.empty(0)]
        for fold in self.folds:
            rest = self.without(fold)
            unaware = model if len(rest.good) == len(self.good) else make_again(rest)
            scores.append(self.scoring.image_scores(unaware, fold))
        groups = cluster_numbers([photo for fold in self.folds for photo in fold])
        return GoodScores(np.concatenate(scores), groups, self.suspect_share)

    def checked_scores(self, model: Model, judge: Model) -> HeldOut:
        """The model's held-out scores, less those of the photos that stand out under the `judge`."""
        judged = self.held_out_scores(judge).values
        stand_out = find_suspects(np.log(judged.clip(_LEAST_SCORE)))
        suspects = [photo for photo, odd in zip(self.held_out, stand_out, strict=True) if odd and not photo.confirmed]
        rest = replace(self, held_out=all_but(self.held_out, suspects), suspects=self.suspects + len(suspects))
        return HeldOut(rest.held_out_scores(model), suspects)
