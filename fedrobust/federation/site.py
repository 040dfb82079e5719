"""One site: it joins, answers requests from its own images, installs a model, and leaves."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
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
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.scoring import Scoring
from fedrobust.features.store import FeatureStore
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.models.base import ROWS, SCORES, Kind, Model, Step, fitted
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import NO_THRESHOLD, Threshold, at_site
from fedrobust.privacy.guarantee import PrivacyGuarantee

SITE_FILE = "site.json"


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

    def join(self, run: Path) -> Self:
        """The site with a folder of its own for this run."""
        joined = replace(self, folder=run / str(self.number))
        with atomic(joined.folder / SITE_FILE) as file:
            file.write(FORMAT.dump_json(joined))
        return joined

    def answer(self, request: Request) -> Update:
        if request.statistic != SCORES:
            return Update(self.compute(request), len(self.photos))
        assert request.model
        # The coordinator takes no more scores than the site has images, and a manifest can hold out more than that.
        shared, most = request.model, len(self.photos)
        own = self.scores(WithOwnBank(shared, self.own_bank(shared)))[:most] if self.config.own_bank else None
        return Update(self.scores(shared)[:most], own_scores=own)

    def install(self, published: Published) -> Detector:
        """The model that this site's line uses. It stays at the site, so it may know the site's images."""
        config, others = self.config, published.site_threshold
        detector = self.holding(published)
        if config.privacy and config.own_bank:  # nothing of an own bank may leave, so no other threshold fits it
            return detector.with_threshold(self.threshold(detector.model))
        return detector.with_threshold(self.threshold(detector.model, others) if self.own_threshold else others)

    def holding(self, published: Published) -> Detector:
        return published.detector(self.category, self.store.spec, self.config, self.notes).holding_site_data(
            own=self.own_bank(published.model) if self.config.own_bank else None,
            ignore=self.photos[0].ignore,
            frame_size=statistics.mode(photo.size for photo in self.photos),
            trained_on=[photo.sha256 for photo in self.photos],
        )

    def leave(self) -> None:
        if (self.folder / SITE_FILE).exists():
            shutil.rmtree(self.folder)

    @cached_property
    def kind(self) -> Kind:
        return self.config.kind(self.store.shape)

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        return self.config.privacy.guarantee(self.enrolled) if self.config.privacy else None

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

    def threshold(self, model: Model, others: Threshold = NO_THRESHOLD) -> Threshold:
        """The config's if it fixes one, or else from the site's own held-out images."""
        inference = self.config.inference
        if inference.anomaly_threshold is not None:
            return Threshold(inference.anomaly_threshold)
        return at_site(self.scores(model), inference.false_alarm_rate, others)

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


FORMAT = TypeAdapter(Site)
