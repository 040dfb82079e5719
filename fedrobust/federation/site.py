"""A site's side of a round: it answers requests from its own photos, and makes its own model from what is shared."""

import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from fedrobust.config.keys import Config
from fedrobust.core.errors import require, unknown
from fedrobust.core.files import atomic
from fedrobust.core.hashing import digest
from fedrobust.data.holdout import all_but, count_different
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.label_check import LabelCheck
from fedrobust.detector.probes import check_decides, with_probes
from fedrobust.detector.reference import Reference
from fedrobust.features.store import FeatureStore
from fedrobust.federation.publishing import as_detector
from fedrobust.methods import Method, SiteImages
from fedrobust.models.base import Model
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.threshold import NO_THRESHOLD, Threshold, at_site, judged
from fedrobust.privacy.guarantee import PrivacyGuarantee
from fedrobust.scoring.cached import Scoring
from fedrobust.updates import Round, Rows, Weights
from fedrobust.updates import scores as score_updates
from fedrobust.updates.messages import SCORES, Published, Request, Update

SITE_FILE = "site.json"
_MEAN_OF = 64  # images


@dataclass(frozen=True)
class Site:
    """One site. Any message may reach a new process, so all that must last between them is in its `folder`.

    Attributes:
        photos: The good photos that it learns from.
        defects: The defective photos that teach.
        own_threshold: It sets its threshold from its own good photos, and does not take the shared one.
        notes: What its model is to say of itself.
        spent: The SHA-256 of the photos that enter nothing that it sends, as they have no privacy budget.
        suspects: Photos that are filed as good, and are in neither `photos` nor `held_out`.
        accepted: False alarms that its model is to pass. They set no threshold.
    """

    number: int
    enrolled: int
    category: str
    photos: list[Photo]
    held_out: list[Photo]
    defects: list[Photo]
    store: FeatureStore
    config: Config
    own_threshold: bool
    notes: list[str]
    folder: Path = Path()
    spent: frozenset[str] = frozenset()
    suspects: tuple[Photo, ...] = ()
    accepted: tuple[Photo, ...] = ()

    @cached_property
    def method(self) -> Method:
        return self.config.method_for(self.store.shape)

    @cached_property
    def images(self) -> SiteImages:
        return SiteImages(
            site=self.number,
            enrolled=self.enrolled,
            store=self.store,
            seed=self.config.seed,
            good=self.photos,
            held_out=self.held_out,
            defective=self.defects,
            accepted=self.accepted,
            suspects=len(self.suspects),
            spent=self.spent,
            smallest_defect=self.config.data.smallest_defect_px,
        )

    @property
    def all_photos(self) -> list[Photo]:
        return [*self.photos, *self.held_out, *self.suspects, *self.accepted, *self.defects]

    @property
    def training_labels(self) -> set[str]:
        """A name for each photo that can train weights, with all that is said of it. A correction changes the name."""
        return {
            digest(photo.key, photo.part, photo.marked, defective)
            for defective, photos in ((False, [*self.photos, *self.held_out, *self.accepted]), (True, self.defects))
            for photo in photos
        }

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        return self.config.guarantee(self.enrolled)

    def join(self, run: Path) -> Self:
        """The site with a folder of its own for this run."""
        joined = replace(self, folder=run / str(self.number))
        with atomic(joined.folder / SITE_FILE) as file:
            file.write(FORMAT.dump_json(joined))
        return joined

    def leave(self) -> None:
        if (self.folder / SITE_FILE).exists():
            shutil.rmtree(self.folder)

    def prepare(self) -> None:
        """Do the work that precedes any request, into the cache."""
        if self.config.data.check_labels:
            LabelCheck(self.store, [*self.photos, *self.held_out]).findings()

    # Answering

    def answer(self, request: Request) -> Update:
        if request.statistic != SCORES:
            return Update(self.compute(request), len(self.photos) if self.method.shares_scores else None)
        require(self.method.shares_scores, "sends no scores, as its terms say")
        assert request.model
        return score_updates.as_update(self.images.held_out_scores(request.model), len(self.photos))

    def round(self, name: str) -> Round:
        rounds = {round.name: round for round in self.method.rounds}
        require(name in rounds, unknown("statistic", name, rounds))
        return rounds[name]

    def compute(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        """The update that is asked for, had the site these further good photos."""
        round = self.round(request.statistic)
        images = replace(self.images, good=[*self.photos, *extra]) if extra else self.images
        update = np.asarray(self.method.local_update(round, request.model, images))
        if isinstance(round, Rows):
            return update[: request.max_rows]
        return update.astype(np.float32).ravel() if isinstance(round, Weights) else update.ravel()

    # Its own model

    def install(self, published: Published) -> Detector:
        """The site's model for what the coordinator has published."""
        return self.personalize(self.receive(published))

    def receive(self, published: Published) -> Published:
        """What the coordinator has published, checked, and as this site is to use it."""
        fits = self.method.could_publish(published.model)
        require(fits, "was sent a model that does not fit the method of its config")
        return replace(published, model=self.method.received(published.model, self.images))

    def personalize(self, received: Published | None) -> Detector:
        """The model that this site's line uses, or with None its model alone. It knows the site's photos."""
        shared = received.model if received else None
        model = self.method.personalize(shared, self.images)
        if received and not (self.own_threshold or self.method.is_personal):
            return self._as_detector(model, received.threshold)
        held_out = self.method.held_out_scores(shared, self.images)
        # Under privacy the shared threshold is mostly noise.
        has_others = received and self.enrolled > 1 and not self.config.privacy and not model.is_scaled_at_site
        threshold = self.threshold(model, held_out.scores, received.threshold if received and has_others else None)
        checked = replace(self, photos=all_but(self.photos, held_out.suspects))
        return replace(checked, suspects=(*self.suspects, *held_out.suspects))._as_detector(model, threshold)

    def threshold(self, model: Model, scores: GoodScores, others: Threshold | None = None) -> Threshold:
        """The model's threshold: the config's if it fixes one, or else from these held-out scores.

        A site that has too few good photos for one takes that of the `others`.
        """
        inference = self.config.inference
        require(np.isfinite(scores.values).all(), "the model gave a score that is NaN or infinite")
        if inference.anomaly_threshold is not None:
            return judged(inference.anomaly_threshold, scores, inference.false_alarm_rate)
        return at_site(scores, inference.false_alarm_rate, others or NO_THRESHOLD, self.different_photos)

    def threshold_of(self, model: Model) -> Threshold:
        """The threshold of any model that has not seen the site's held-out photos."""
        return self.threshold(model, self.images.held_out_scores(model))

    @property
    def different_photos(self) -> int:
        return count_different([*self.photos, *self.held_out])

    def _as_detector(self, model: Model, threshold: Threshold) -> Detector:
        detector = as_detector(Published(model, threshold), self.category, self.store.spec, self.config, self.notes)
        template = self.photos[0].template
        detector = detector.holding_site_data(
            ignore=self.photos[0].ignore,
            template=template.pixels if template else None,
            mm_per_pixel=self.config.data.mm_per_pixel,
            frame_size=statistics.mode(photo.size for photo in self.photos),
            suspects=[photo.sha256 for photo in self.suspects],
        )
        if self.method.trains_on_held_out:
            detector = detector.having_seen(self.held_out)
        return detector.having_learned([*self.photos, *self.accepted], self.defects)

    def for_the_line(self, installed: Detector) -> Detector:
        """The model with all that a line checks its frames and its own machine against. No score depends on it."""
        good = [photo for photo in (*self.photos, *self.held_out) if photo.sha256 not in installed.suspects]
        unseen = [photo for photo in self.held_out if photo.sha256 not in installed.suspects]
        reference = Reference.of(good).scored(Scoring(self.store), installed.model, unseen)
        mean_patch = np.mean([rows.mean(0) for rows in self.store.patches(good[:_MEAN_OF])], 0)
        ready = with_probes(replace(installed, reference=reference, mean_patch=mean_patch), self.store)
        if self.config.inference.anomaly_threshold is not None:
            check_decides(ready, "inference.anomaly_threshold", reference.scores)
        return ready


FORMAT = TypeAdapter(Site)
