"""A site of the `lessons` kind: it teaches from its defective images, and makes its own model from what it is sent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.holdout import can_standardise, cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.federation.learner import Learner
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.federation.own_bank import OwnBank, measured
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.site import Site, Without
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.base import LESSONS, ROWS, Model
from fedrobust.models.discriminant import taught_by
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.sharp_bank import Measured
from fedrobust.models.threshold import NO_THRESHOLD, Threshold, calibrate
from fedrobust.robustness.quorum import liars_withstood

_FIXED = "its threshold is fixed, so its false alarms are not known; 'fedrobust calibrate --keep_threshold' counts them"


class LessonSite(Site):
    def answer(self, request: Request) -> Update:
        if not self.config.model.lessons_only:
            return super().answer(request)
        require(request.statistic == LESSONS, "sends nothing but its lesson (model.lessons_only)")
        return Update(self.compute(request))

    def compute(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        site = replace(self, photos=[*self.photos, *extra]) if extra else self
        if self.step(request.statistic).name == ROWS:
            return site._own.rows(self.upload_size(request))
        return site.taught(self.defects).sum(0, np.float64)

    def taught(self, photos: Sequence[Photo]) -> np.ndarray:
        """What each would add to the site's lesson. It depends on no other site, and on no other defect."""
        if not photos or not self.learns:
            return np.zeros((len(photos), self.store.shape[2]))
        return taught_by(measured(self.store, self._own.bank, photos), self._good)

    def sent(self, photos: Sequence[Photo], shared: SharedLessons) -> np.ndarray:
        """Their part of what the site sent."""
        return self.taught(photos).sum(0, np.float64)

    def received(self, shared: Model) -> SharedLessons:
        """A secure sum holds this site's noisy lesson too, which is worth nothing beside the exact one."""
        assert isinstance(shared, SharedLessons)
        summed = len(shared.lessons) < len(shared.teachers)
        return shared.less(self.number, self.sent(self.defects, shared)) if summed else shared

    def learner(self, shared: SharedLessons) -> Learner:
        bank, own = self._own.bank.beside(shared.normal, self.number), self._good
        good = self._own.out_of_fold(self.folds, shared.normal, self.number) if bank.others else own
        folds = np.repeat(np.arange(len(self.folds)), [len(fold) for fold in self.folds])
        f = liars_withstood(self.enrolled, self.config.aggregation.num_byzantine)
        defects = measured(self.store, bank, self.defects), self.taught(self.defects)
        return Learner(self.number, self.config, f, bank, good, folds, self._groups, own.scores, *defects)

    def install(self, published: Published) -> Detector:
        """With too few good images to standardise on, it takes the shared model as it is."""
        detector = self.holding(published)
        if not self.learns:
            return detector.with_threshold(self.threshold(detector.model, published.threshold))
        shared = self.received(published.model)
        model = self.learner(shared).model(shared)
        return replace(detector, shared=model).with_threshold(self.threshold(model))

    def threshold(self, model: Model, others: Threshold = NO_THRESHOLD, without: Without | None = None) -> Threshold:
        """A model with lessons is scaled to a threshold of 1, at the rank that the bank's own scores would take."""
        inference = self.config.inference
        if not isinstance(model, BankWithLessons):
            return super().threshold(model, others, without)
        if inference.anomaly_threshold is not None:
            return Threshold(inference.anomaly_threshold, _FIXED)
        return replace(
            calibrate([GoodScores(self._good.scores[:, 0], self._groups)], inference.false_alarm_rate), value=1.0
        )

    def alone(self, bank_size: int, advance: Advance = check_cancelled) -> Model:
        if self.learns:
            return self.learner(SharedLessons()).model(SharedLessons())
        return SharedLessons(MemoryBank.of(self._own.rows(bank_size)))

    @cached_property
    def learns(self) -> bool:
        return can_standardise(self.photos, self.held_out)

    @cached_property
    def _own(self) -> OwnBank:
        return OwnBank(self.store, self.photos, self.config.bank_size, self.config.seed)

    @cached_property
    def _good(self) -> Measured:
        return self._own.out_of_fold(self.folds, None, self.number)

    @cached_property
    def _groups(self) -> np.ndarray:
        return cluster_numbers([photo for fold in self.folds for photo in fold])


class PrivateLessonSite(PrivateSite, LessonSite):
    """All that it sends is a `PrivateSite`'s. Its own bank and its exact lesson stay in the model that it installs."""

    def sent(self, photos: Sequence[Photo], shared: SharedLessons) -> np.ndarray:
        return self.total(self.step(LESSONS), shared, self.with_budget(photos))
