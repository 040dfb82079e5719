"""A site's work on the heads: a round of training, heads of its own, and what any heads make of its photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.methods.head.examples import Examples, TrainingPhotos
from fedrobust.methods.head.fitting import HeadLearner, Logits
from fedrobust.methods.head.kinds import Kinds, direction_of
from fedrobust.methods.head.network import FOLDS, Heads, fold_of, image_logits, untrained
from fedrobust.methods.head.scale import DistanceScale
from fedrobust.methods.head.shared import SharedHead
from fedrobust.methods.lessons.bank import WhitenedBank
from fedrobust.methods.lessons.shared import NO_LESSONS, SharedLessons
from fedrobust.methods.lessons.site import MeasuredSite

MOMENTUM = 0.6  # of the combined changes, from round to round


@dataclass(frozen=True)
class TrainingSite:
    """A site with enough good photos to set a head up.

    Attributes:
        rounds: How many it trains its own heads for.
        agreed_kinds: The kinds of defect that the federation has names for.
    """

    measured: MeasuredSite
    rounds: int
    agreed_kinds: Sequence[str]

    @cached_property
    def _photos(self) -> TrainingPhotos:
        return TrainingPhotos.of(self.measured)

    @property
    def scale(self) -> DistanceScale:
        return self._photos.scale

    # Training

    def _suspects(self, shared: SharedLessons) -> list[Photo]:
        """The good photos that stand out under these lessons. They are found once for all rounds."""
        site = self.measured
        store = site.images.store
        key = store.key("suspects", self._photos.key, site.images.site, site.settings, shared.lessons, shared.teachers)
        positions = store.cache.fetch(key, lambda: np.array(site.learner(shared).learn(shared).suspects, np.int64))
        return [site.measured_photos[position] for position in positions]

    def _round(self, heads: np.ndarray, number: int, examples: Examples) -> np.ndarray:
        from fedrobust.methods.head.training import trained_change

        images = self.measured.images
        rng = np.random.default_rng([images.seed, images.site, number])
        return trained_change(heads, examples, rng, images.store.device)

    def _key(self, *parts: object, suspects: Sequence[Photo]) -> str:
        images = self.measured.images
        return images.store.key(*parts, images.site, self._photos.key, [photo.key for photo in suspects])

    def change(self, shared: SharedHead, heads: np.ndarray) -> np.ndarray:
        """What the site adds to these heads in the federation's next round."""
        suspects = self._suspects(shared)
        key = self._key("change", heads, shared.trained_rounds, suspects=suspects)
        return self.measured.images.store.cache.fetch(
            key, lambda: self._round(heads, shared.trained_rounds, self._photos.examples(suspects))
        )

    def _own_heads(self, shared: SharedLessons) -> np.ndarray:
        """The heads of a federation of this one site. They never leave it."""
        images = self.measured.images
        suspects = self._suspects(shared)

        def train() -> np.ndarray:
            examples = self._photos.examples(suspects)
            heads = untrained(images.store.shape[2], images.seed)
            velocity = np.zeros_like(heads)
            for number in range(self.rounds):
                velocity = MOMENTUM * velocity + self._round(heads, number, examples)
                heads = heads + velocity
            return heads

        return images.store.cache.fetch(self._key("own heads", self.rounds, suspects=suspects), train)

    # Measuring

    def patch_logits(
        self, weights: np.ndarray, photos: Sequence[Photo], bank: WhitenedBank, distances: np.ndarray
    ) -> np.ndarray:
        """`[photos, heads, patches]`, for photos that lie at these distances from that bank."""
        heads = Heads.at_site(weights, bank)
        logits = np.array([heads.logits(patches) for patches in self.measured.images.store.patches(photos)])
        shape = (len(photos), len(weights), distances.shape[1])
        return heads.with_distances(logits.reshape(shape), distances, self.scale)

    def _unaware(
        self, weights: np.ndarray, photos: Sequence[Photo], bank: WhitenedBank, distances: np.ndarray
    ) -> np.ndarray:
        """`[photos, teams, patches]`, each by the team's head that has never seen the photo's fold."""
        logits = self.patch_logits(weights, photos, bank, distances)
        by_team = logits.reshape(len(photos), len(weights) // FOLDS, FOLDS, distances.shape[1])
        return by_team[np.arange(len(photos)), :, np.array(list(map(fold_of, photos)), np.int64)]

    def _on_defects(self, weights: np.ndarray) -> np.ndarray:
        site = self.measured
        return self._unaware(weights, site.images.defective, site.bank, site.distances(site.images.defective))

    def sums_by_kind(self, weights: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """`[kinds, d + 1]`: for each name, the sum of the directions of its defects here, and their count."""
        images = self.measured.images
        sums = np.zeros((len(names), images.store.shape[2] + 1), np.float32)
        if not any(photo.kind in names for photo in images.defective):
            return sums
        logits = self._on_defects(weights[:FOLDS])[:, 0]
        for photo, example, scores in zip(images.defective, self._photos.defective, logits, strict=True):
            if photo.kind in names:
                where_marked = np.where(example.counts, scores, -np.inf)
                direction = direction_of(example.patches(), where_marked, self.measured.bank)
                sums[names.index(photo.kind)] += np.append(direction, np.float32(1))
        return sums

    def _kinds(self, shared: SharedLessons, weights: np.ndarray) -> Kinds:
        """The kinds that any site has taught, and the site's own that the federation has no name for."""
        own = {photo.kind for photo in self.measured.images.defective if photo.kind}
        names = [*self.agreed_kinds, *sorted(own.difference(self.agreed_kinds))]
        sums = self.sums_by_kind(weights, names)
        if isinstance(shared, SharedHead):
            for position in np.flatnonzero(shared.kinds.any(1)):
                sums[position] = shared.kinds[position]
        return Kinds.of(names, sums)

    def _teams(self, shared: SharedLessons) -> np.ndarray:
        """The weights of the federation's heads, and of the site's own where it has real defects or goes alone."""
        if not isinstance(shared, SharedHead) or not shared.heads.size:
            return self._own_heads(NO_LESSONS)
        if not self.measured.images.defective:
            return shared.heads
        return np.vstack([shared.heads, self._own_heads(shared)])

    def learner(self, shared: SharedLessons) -> HeadLearner:
        """All that the site measures of its photos with these heads."""
        site = self.measured

        def measure() -> HeadLearner:
            weights = self._teams(shared)
            good = [image_logits(self._unaware(weights, *fold)) for fold in site.out_of_fold]
            return HeadLearner(
                lessons=site.learner(shared),
                heads=Heads.at_site(weights, site.bank),
                scale=self.scale,
                logits=Logits(np.concatenate(good), image_logits(self._on_defects(weights))),
                folds=np.array(list(map(fold_of, site.measured_photos))),
                kinds=self._kinds(shared, weights),
            )

        return site.images.remember(digest(HeadLearner.__name__, shared.key), measure)
