"""A site of the `lessons` kind: it teaches from its defective images, and makes its own model from what it is sent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.holdout import all_but, can_standardise, cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.federation.learner import Learner, Origins
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.federation.own_bank import OwnBank, measured
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.site import Site
from fedrobust.models.base import LESSONS, ROWS, SCORES, Model
from fedrobust.models.discriminant import taught_by
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.sharp_bank import Measured
from fedrobust.models.threshold import NO_THRESHOLD, Threshold, calibrate, too_few_photos
from fedrobust.privacy.ledger import Refusal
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

    def baseline_shares(self, photos: Sequence[Photo]) -> np.ndarray:
        """`[photos, d]`: what each good image would add to the mean that a lesson is measured from."""
        return measured(self.store, self._own.bank, photos).vectors.mean(1)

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
        may_be_suspect = np.array([self.config.data.check_labels and not photo.confirmed for photo in self._measured])
        origins = Origins(*self._own.owners(self._measured), may_be_suspect)
        return Learner(self.number, self.config, f, bank, good, folds, self._groups, own.scores, *defects, origins)

    def install(self, published: Published) -> Detector:
        """The site's own model. With too few good images to use lessons, it is the shared bank or a bare own one."""
        require(self.kind.could_publish(published.model), "was sent a model that does not fit the method of its config")
        shared = self.received(published.model)
        if not self.learns:
            model = published.model if shared.normal else self.alone(self.config.bank_size)
            threshold = self.threshold(model, self.other_sites_threshold(published))
            return self.holding(replace(published, model=model)).with_threshold(threshold)
        learner = self.learner(shared).checked(shared)
        found = [self._measured[at] for at in learner.suspects]
        checked = replace(self, photos=all_but(self.photos, found), suspects=(*self.suspects, *found))
        detector = checked.holding(replace(published, model=learner.model(shared)))
        return detector.with_threshold(self.threshold_of(learner))

    def threshold_of(self, learner: Learner) -> Threshold:
        """A model with lessons is scaled to a threshold of 1, at the rank that the bank's own scores would take."""
        inference = self.config.inference
        if inference.anomaly_threshold is not None:
            return Threshold(inference.anomaly_threshold, _FIXED)
        if none := too_few_photos(self.different_photos):
            return none
        under_lessons = len(learner.suspects) / len(self._measured)
        suspect_share = 1 - (1 - self.suspect_share) * (1 - under_lessons)
        scores = GoodScores(learner.own_scores[:, 0], learner.groups, suspect_share)
        return replace(calibrate([scores], inference.false_alarm_rate), value=1.0)

    def going_alone(self) -> Detector:
        return self.install(Published(SharedLessons(), NO_THRESHOLD))

    def alone(self, bank_size: int, advance: Advance = check_cancelled) -> Model:
        if self.learns:
            return self.going_alone().model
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
        return cluster_numbers(self._measured)

    @cached_property
    def _measured(self) -> list[Photo]:
        return [photo for fold in self.folds for photo in fold]


class PrivateLessonSite(PrivateSite, LessonSite):
    """All that it sends is a `PrivateSite`'s. Its own bank and its exact lesson stay in the model that it installs."""

    def answer(self, request: Request) -> Update:
        if self.config.model.lessons_only and request.statistic == SCORES:
            raise Refusal("sends no scores (model.lessons_only)")
        return super().answer(request)

    def sent(self, photos: Sequence[Photo], shared: SharedLessons) -> np.ndarray:
        return self.total(self.step(LESSONS), shared, self.with_budget(photos))
