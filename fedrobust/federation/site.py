"""One site: it joins, answers requests from its own images, installs a model, and leaves."""

import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from fedrobust.bank.coreset import projection
from fedrobust.bank.search import nearest_distances
from fedrobust.config.keys import Config
from fedrobust.core.errors import require, unknown
from fedrobust.core.files import atomic
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.holdout import all_but, cluster_numbers, count_different, folds_of
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.label_check import LabelCheck
from fedrobust.detector.probes import check_decides, with_probes
from fedrobust.detector.reference import Reference
from fedrobust.detector.scoring import Scoring
from fedrobust.features.store import FeatureStore
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.models.base import NO_SITE, ROWS, SCORES, Kind, Model, Step, fitted
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.suspects import find_suspects
from fedrobust.models.threshold import NO_THRESHOLD, Threshold, at_site, judged
from fedrobust.privacy.guarantee import PrivacyGuarantee

SITE_FILE = "site.json"
_LEAST_SCORE = 1e-30
_MEAN_OF = 64  # images

Without = Callable[["Site"], Model]  # makes a model again, for the site that lacks one fold


@dataclass(frozen=True)
class Site:
    """Any message may reach a new process, so all that must last between them is in the site's `folder`."""

    number: int
    enrolled: int
    category: str
    photos: list[Photo]
    held_out: list[Photo]
    defects: list[Photo]  # those that teach
    store: FeatureStore
    config: Config
    own_threshold: bool
    notes: list[str]  # for its model
    folder: Path = Path()
    spent: frozenset[str] = frozenset()  # images with no privacy budget left, which enter nothing that it sends
    suspects: tuple[Photo, ...] = ()  # filed as good, and neither in `photos` nor `held_out`

    def join(self, run: Path) -> Self:
        """The site with a folder of its own for this run."""
        joined = replace(self, folder=run / str(self.number))
        with atomic(joined.folder / SITE_FILE) as file:
            file.write(FORMAT.dump_json(joined))
        return joined

    def prepare(self) -> None:
        """Do the work that precedes any request, into the cache."""
        if self.config.data.check_labels:
            LabelCheck(self.store, [*self.photos, *self.held_out]).findings()

    def answer(self, request: Request) -> Update:
        if request.statistic != SCORES:
            return Update(self.compute(request), len(self.photos))
        assert request.model
        # The coordinator takes no more scores than the site has images, and a manifest can hold out more than that.
        scores = self.good_scores(request.model)
        values, groups = scores.values[: len(self.photos)], scores.groups[: len(self.photos)]
        is_grouped = len(set(groups)) < len(groups)
        return Update(values, groups=groups if is_grouped else None, suspect_share=scores.suspect_share)

    def install(self, published: Published) -> Detector:
        """The model that this site's line uses. It stays at the site, so it may know the site's images."""
        if not self.own_threshold:
            return self.holding(published).with_threshold(published.threshold)
        site = self.checked_by(published.model)
        threshold = site.threshold_under(published.model, self.other_sites_threshold(published))
        return site.holding(published).with_threshold(threshold)

    def other_sites_threshold(self, published: Published) -> Threshold:
        """For a site that has too few images for its own. Under privacy it would be mostly noise."""
        return NO_THRESHOLD if self.config.privacy or self.enrolled == 1 else published.threshold

    def checked_by(self, shared: Model) -> Self:
        """The site without the held-out images that stand out under a model which sees more than a bank does."""
        if self.config.sends_rows or not self.config.data.check_labels:
            return self
        stand_out = find_suspects(np.log(self.scores(shared).clip(_LEAST_SCORE)))
        found = [photo for photo, out in zip(self.held_out, stand_out, strict=True) if out and not photo.confirmed]
        return replace(self, held_out=all_but(self.held_out, found), suspects=(*self.suspects, *found))

    def holding(self, published: Published) -> Detector:
        detector = published.detector(self.category, self.store.spec, self.config, self.notes).holding_site_data(
            own=self.own_bank(published.model) if self.config.own_bank else None,
            ignore=self.photos[0].ignore,
            frame_size=statistics.mode(photo.size for photo in self.photos),
            suspects=[photo.sha256 for photo in self.suspects],
        )
        return detector.having_learned(self.photos, self.defects)

    def for_the_line(self, installed: Detector) -> Detector:
        """With all that the line checks its frames and its own machine against. No score depends on it."""
        good = [photo for photo in (*self.photos, *self.held_out) if photo.sha256 not in installed.suspects]
        unseen = [photo for photo in self.held_out if photo.sha256 not in installed.suspects]
        reference = Reference.of(good).scored(Scoring(self.store), installed.model, unseen)
        mean_patch = np.mean([rows.mean(0) for rows in self.store.patches(good[:_MEAN_OF])], 0)
        ready = with_probes(replace(installed, reference=reference, mean_patch=mean_patch), self.store)
        if self.config.inference.anomaly_threshold is not None:
            check_decides(ready, "inference.anomaly_threshold", reference.scores)
        return ready

    def leave(self) -> None:
        if (self.folder / SITE_FILE).exists():
            shutil.rmtree(self.folder)

    @cached_property
    def kind(self) -> Kind:
        return self.config.kind(self.store.shape)

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        return self.config.guarantee(self.enrolled)

    def step(self, name: str) -> Step:
        steps = {step.name: step for step in self.kind.steps}
        require(name in steps, unknown("statistic", name, steps))
        return steps[name]

    def upload_size(self, request: Request) -> int:
        height, width, _ = self.store.shape
        return min(request.max_rows, self.config.upload_rows(len(self.photos) * height * width))

    def compute(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        """The rows or the sum that are asked for, had the site these further good images."""
        step, photos, store, seed = self.step(request.statistic), [*self.photos, *extra], self.store, self.config.seed
        if step.name != ROWS:
            return self.total(step, request.model, photos).ravel()
        size = self.upload_size(request)
        first = store.bank(photos, size, seed)
        if not isinstance(request.model, MemoryBank):
            return first
        # Go on farthest-first from the shared bank, while patches lie farther from it than the first upload does.
        # That distance is how finely the coordinator covers what it was sent; it would not keep anything closer.
        shared, matrix = request.model.rows, projection(store.shape[2], seed)
        radius = float(nearest_distances(first @ matrix, shared @ matrix, store.search).max())
        return store.bank(photos, size, seed, shared, radius)

    def contributions(self, step: Step, model: Model | None, photos: Sequence[Photo]) -> Iterator[np.ndarray]:
        """What each image adds, in units of the step's bound."""
        for patches, watched in self.store.grids(photos):
            yield np.asarray(self.kind.contribute(step, model, patches, watched)) / step.bound

    def total(self, step: Step, model: Model | None, photos: Sequence[Photo]) -> np.ndarray:
        return np.asarray(sum(self.contributions(step, model, photos), np.float64(0)))

    def scores(self, model: Model) -> np.ndarray:
        return Scoring(self.store, keep=True).image_scores(model, self.held_out)

    @cached_property
    def folds(self) -> list[list[Photo]]:
        return folds_of(self.photos, self.held_out, self.config.seed)

    @property
    def suspect_share(self) -> float:
        return len(self.suspects) / (len(self.photos) + len(self.held_out) + len(self.suspects))

    @property
    def different_photos(self) -> int:
        return count_different([*self.photos, *self.held_out])

    def good_scores(self, model: Model, without: Without | None = None) -> GoodScores:
        """Of the held-out images; or of all `folds`, each by the model that the site would have without it."""
        if not without:
            return GoodScores(self.scores(model), cluster_numbers(self.held_out), self.suspect_share)
        scoring, found = Scoring(self.store, keep=True), [np.empty(0)]
        for fold in self.folds:
            rest = replace(self, photos=all_but(self.photos, fold))
            found.append(scoring.image_scores(model if rest.photos == self.photos else without(rest), fold))
        groups = cluster_numbers([photo for fold in self.folds for photo in fold])
        return GoodScores(np.concatenate(found), groups, self.suspect_share)

    def threshold(self, model: Model, others: Threshold = NO_THRESHOLD, without: Without | None = None) -> Threshold:
        """The config's if it fixes one, or else from the site's own good images."""
        inference, scores = self.config.inference, self.good_scores(model, without)
        require(np.isfinite(scores.values).all(), "the model gave a score that is NaN or infinite")
        if inference.anomaly_threshold is not None:
            return judged(inference.anomaly_threshold, scores, inference.false_alarm_rate)
        return at_site(scores, inference.false_alarm_rate, others, self.different_photos)

    def threshold_under(self, shared: Model, others: Threshold = NO_THRESHOLD) -> Threshold:
        """For the model that the site would make of that shared one. No other site's scores enter it."""

        def without(rest: Site) -> Model:
            assert isinstance(shared, MemoryBank)
            own = shared.sites == self.number
            rows = self.store.bank(rest.photos, int(own.sum()), self.config.seed) if own.any() else shared.rows[:0]
            return rest._beside_own_bank(shared.with_rows(rows, self.number))

        return self.threshold(self._beside_own_bank(shared), others, without if self.can_fold(shared) else None)

    def can_fold(self, shared: Model) -> bool:
        """Only from a bank whose rows are known by site can the site take its own images out again."""
        return isinstance(shared, MemoryBank) and not self.config.privacy and shared.sites.min() > NO_SITE

    def _beside_own_bank(self, shared: Model) -> Model:
        return WithOwnBank(shared, self.own_bank(shared)) if self.config.own_bank else shared

    def own_bank(self, shared: Model) -> Model:
        """Its size follows from the config alone: the certificate needs it to depend on no other site."""
        rows = self.store.bank(self.photos, self.config.bank_size, self.config.seed)
        return shared.own_bank(shared.transform(rows), self.number)

    def alone(self, bank_size: int, advance: Advance = check_cancelled) -> Model:
        """The model that the site would make with no federation."""
        model: Model | None = None
        total: MemoryBank | np.ndarray
        for step in self.kind.steps:
            if step.name == ROWS:
                total = MemoryBank.of(self.store.bank(self.photos, bank_size, self.config.seed, advance=advance))
            else:
                total = step.bound * self.total(step, model, self.photos)
            model = fitted(self.kind, step, model, total, 0.0)
        assert model
        return model

    def going_alone(self) -> Detector:
        """That model with its threshold, as the site would install it."""
        detector = self.holding(Published(self.alone(self.config.bank_size), NO_THRESHOLD))
        return detector.with_threshold(self.threshold(detector.model))


FORMAT = TypeAdapter(Site)
