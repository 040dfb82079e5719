"""PatchCore (Roth et al., 2022): each site sends a coreset of its patches, and the merged bank is the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fedrobust.bank.coreset import projection
from fedrobust.bank.search import nearest_distances
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.images import Photo
from fedrobust.methods.base import Method
from fedrobust.methods.evidence import Certified
from fedrobust.methods.images import HeldOut, SiteImages
from fedrobust.methods.settings import Settings
from fedrobust.models.base import NO_SITE, Arrays, Model
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.updates import Rows

_shifted = lru_cache(2)(MemoryBank.shifted)  # every site asks for the same two bounds


class PatchCore(Method):
    """A patch scores its distance to the nearest good patch that any site has sent."""

    has_own_bank = True
    when_private = "gaussian"  # no bank can protect whole images

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.rounds = [Rows()] * settings.rounds

    def contribute(self, round: Rows, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        return patches[watched]

    def local_update(self, round: Rows, shared: MemoryBank | None, images: SiteImages) -> np.ndarray:
        """A coreset of the site's patches; in later rounds, of those that the shared bank lacks."""
        store = images.store
        seed = self.settings.seed
        photos = [*images.good, *images.accepted]
        size = self.settings.upload_rows(len(images.good) * self.shape[0] * self.shape[1])
        coreset = store.bank(photos, size, seed)
        if shared is None:
            return coreset
        # Go on farthest-first from the shared bank, while patches lie farther from it than the first upload does.
        # That distance is how finely the coordinator covers what it was sent; it would not keep anything closer.
        matrix = projection(self.shape[2], seed)
        radius = float(nearest_distances(coreset @ matrix, shared.rows @ matrix, store.search).max())
        return store.bank(photos, size, seed, shared.rows, radius)

    def aggregate(self, round: Rows, shared: Any, combined: MemoryBank) -> MemoryBank:
        """The merged bank. Where its rows were clipped for privacy, it clips test patches as well."""
        return replace(combined, neighbors=self.settings.num_neighbors, clip=self.settings.clipping_norm)

    @staticmethod
    def load(arrays: Arrays) -> MemoryBank:
        return MemoryBank.load(arrays)

    def alone(self, images: SiteImages, bank_size: int, advance: Advance = check_cancelled) -> Model:
        rows = images.store.bank([*images.good, *images.accepted], bank_size, self.settings.seed, advance=advance)
        return self.next_model(Rows(), None, MemoryBank.of(rows))

    def uses_folds(self, shared: Model) -> bool:
        """Only from a bank whose rows are known by site can a site take its own photos out again."""
        return isinstance(shared, MemoryBank) and not self.settings.private and shared.sites.min() > NO_SITE

    def held_out_scores(self, shared: MemoryBank | None, images: SiteImages) -> HeldOut:
        if shared is None or not self.uses_folds(shared):
            return super().held_out_scores(shared, images)
        own_row_count = int((shared.sites == images.site).sum())

        def without_fold(rest: SiteImages) -> Model:
            rows = rest.store.bank(rest.good, own_row_count, self.settings.seed) if own_row_count else shared.rows[:0]
            return self.beside_own_bank(shared.with_rows(rows, images.site), rest)

        return HeldOut(images.fold_scores(self.beside_own_bank(shared, images), without_fold))

    def certified_liars(self, models: Sequence[Model], enrolled: int, threshold_is_fixed: bool) -> int | None:
        """The bank's quorum. Z-scores let other sites decide whose bank is in, which the proof rules out."""
        shared, _ = models[0].shared_and_own()
        if self.settings.rule.zscore_threshold is not None or not isinstance(shared, MemoryBank):
            return None
        return shared.quorum or None

    def certify(
        self,
        shared: MemoryBank,
        images: SiteImages,
        test: Sequence[Photo],
        liars: int,
        threshold_under: Callable[[Model | None], float],
    ) -> list[Certified]:
        """A silent site is infinitely far, and a site trusts its own bank. docs/robustness.md has the argument."""

        def scores_and_threshold(places: int) -> tuple[np.ndarray, float]:
            bound = _shifted(shared, places)
            model = self.personalize(bound, images)
            if np.isfinite(images.scoring.grids(model, test)).all():
                return images.scoring.image_scores(model, test), threshold_under(bound)
            return np.full(len(test), np.inf), threshold_under(None)  # too few sites are left to bound a score

        lowest, lowest_threshold = scores_and_threshold(-liars)
        highest, highest_threshold = scores_and_threshold(liars)
        not_caught = np.where(highest <= lowest_threshold, "passed", "open")
        return np.where(lowest > highest_threshold, "caught", not_caught).tolist()
