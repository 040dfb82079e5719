"""A private site. It chooses its own noise and keeps its own ledger, whatever it is asked."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from filelock import FileLock

from fedrobust.core.hashing import digest
from fedrobust.data.holdout import cluster_numbers, held_out_privately
from fedrobust.data.images import Photo
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.site import Site
from fedrobust.models.base import Model, check_scores
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.threshold import LOG_SCORES, Threshold, bump, judged, too_few_photos
from fedrobust.planning.privacy import spent_photos
from fedrobust.privacy import DPConfig
from fedrobust.privacy.ledger import Ledger, LedgerEntry, Refusal, Release, booked
from fedrobust.scoring.cached import Scoring
from fedrobust.updates import Rows, Weights
from fedrobust.updates.base import DEFECTIVE, HELD_OUT, LEAST_SHARE
from fedrobust.updates.messages import SCORES, Published, Request, Update
from fedrobust.updates.rows import private_rows_per_image, release_rows
from fedrobust.updates.vectors import bounded_sum
from fedrobust.updates.weights import bounded_change

_MOST_VALUE = 1e6
_NONE_HELD_OUT = "chance held out no good image, so its false alarms are not known; run 'fedrobust calibrate'"
_PAID = np.ones(1, bool)  # in place of an answer that is in the ledger, but was cut off before it could leave


class PrivateSite(Site):
    """All that it sends has noise. Its own model and its threshold never leave it, so they have none."""

    def prepare(self) -> None:
        """Embed every image, so that no request has to read a file that could be slow or gone."""
        super().prepare()
        deque(self.store.patches(self.all_photos), maxlen=0)

    # Answering

    def answer(self, request: Request) -> Update:
        """One request has one answer, so that asking again does not average the noise away."""
        releases = self._releases_for(request)
        sent = ArrayCache(self.folder / "sent")
        key = digest(*releases, request.round, request.model and request.model.key)
        with FileLock(self.folder / ".lock"):
            answer = sent.get(key)
            if answer is None:
                self._pay(releases)
                answer = _PAID
                sent.put(key, answer, durable=True)
            if answer.dtype == _PAID.dtype:
                answer = self._within_the_ledger().compute(request)
                sent.put(key, answer, durable=True)
        return Update(answer)

    def _releases_for(self, request: Request) -> list[Release]:
        """What the request would spend from each set of photos, unless it is refused."""
        statistic = request.statistic
        allowed = list(dict.fromkeys(round.name for round in self.method.rounds))
        if self.method.shares_scores:
            allowed.append(SCORES)
        if statistic not in allowed:
            raise Refusal(f"is private, and releases only {', '.join(allowed)}")
        if statistic != SCORES and isinstance(self.round(statistic), Rows):
            if self.config.differential_privacy.unit != "patch" or not 1 <= request.round <= len(self.method.rounds):
                raise Refusal("refuses a round of rows that its config does not have")
            return [Release(statistic=statistic, group=f"rows of round {request.round:d}", share=1)]
        if not LEAST_SHARE <= request.share <= 1:
            raise Refusal(f"refuses a share of the budget outside {LEAST_SHARE} to 1")
        self._check_model(request.model)
        self._try_on_a_blank_image(request)
        photo_sets = (HELD_OUT,) if statistic == SCORES else self.round(statistic).photo_sets
        return [Release(statistic=statistic, group=photos, share=request.share) for photos in photo_sets]

    def _check_model(self, model: Model | None) -> None:
        """Refuse a type that would carry a sum where the noise does not reach, and values that fail on some images."""
        if not model:
            return
        for array in model.dump().values():
            if not (np.can_cast(array.dtype, np.float64) and np.abs(array).max(initial=0) <= _MOST_VALUE):
                raise Refusal(f"refuses a model that holds other than real numbers of up to {_MOST_VALUE:,.0f}")
        if not self.method.could_publish(model):
            raise Refusal("refuses a model that does not fit the method of its config")

    def _try_on_a_blank_image(self, request: Request) -> None:
        """Refuse a request that cannot be answered, before it has cost anything."""
        try:
            if request.statistic == SCORES:
                assert request.model
                check_scores(request.model, self.store.shape, self.store.search)
            else:
                self.method.update_shape(self.round(request.statistic), request.model)
        except Exception as error:
            raise Refusal(f"refuses a model that does not fit its features or this round: {error}") from None

    @property
    def _ledger(self) -> Ledger:
        return self.config.differential_privacy.ledger(self.folder / "ledger")

    def _within_the_ledger(self) -> Self:
        """The site less the defects that others have spent since it got ready, or once it has paid, less the unpaid.

        A site that releases defects alone must not refuse over those, as that would show that it has some.
        """
        if self.method.sends_of_good_photos:
            return self
        entries = self._ledger.entries(self.folder.parent.name)
        paid = [entry for entry in entries if entry.site == self.number]
        if paid:
            listed = set(paid[0].images)
            return replace(self, spent=self.spent.union(p.sha256 for p in self.defects if p.sha256 not in listed))
        taken = {name for entry in entries for name in entry.images}
        by_group = self.method.settings.protects_groups
        elsewhere = [photo.sha256 for photo in self.defects if taken.intersection(booked([photo], by_group))]
        return replace(self, spent=self.spent.union(elsewhere, spent_photos(self.config, self.defects)))

    def _pay(self, releases: Sequence[Release]) -> None:
        with self._ledger.held():
            self._within_the_ledger()._enter(releases)

    def _enter(self, releases: Sequence[Release]) -> None:
        privacy = self.config.differential_privacy
        good = self._filed_as_good if self.method.sends_of_good_photos else []
        photos = self._with_budget([*good, *self.defects])
        ledger = self._ledger
        if privacy.unit != "group" and ledger.protected(photos):
            raise Refusal("refuses to release single images of groups that an earlier run protected whole")
        entry = LedgerEntry(
            run=self.folder.parent.name,
            site=self.number,
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            images=booked(photos, privacy.unit == "group"),
        )
        for release in releases:
            ledger.enter(entry, release)

    def compute(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        if request.statistic != SCORES:
            round = self.round(request.statistic)
            if isinstance(round, Rows):
                return self._noisy_rows(round, request.round, extra)
            if round.photo_sets == (DEFECTIVE,):
                extra = ()  # no good photo adds to such a sum
        assert self.guarantee
        return self.guarantee.with_noise(self.exact(request, extra), request.share)

    def exact(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        """A release before its noise, had the site these further photos. One photo or group moves it by at most 1."""
        if request.statistic == SCORES:
            assert request.model
            return self._histogram(request.model, [*self._good_photos(held_out=True), *extra])
        round = self.round(request.statistic)
        good = self._good_photos(held_out=False)
        defects = self._with_budget(self.defects)
        if isinstance(round, Weights):
            images = replace(self.images, good=[*good, *extra], held_out=(), defective=defects, accepted=(), suspects=0)
            return bounded_change(
                lambda: self.method.local_update(round, request.model, images), self.method.num_weights, round.bound
            )
        photos = defects if DEFECTIVE in round.photo_sets else good
        return self.method.private_sum(round, request.model, self.images, [*photos, *extra]).ravel()

    def _histogram(self, model: Model, photos: Sequence[Photo]) -> np.ndarray:
        scoring = Scoring(self.store)
        score_patches = model.scorer(self.store.search)

        def bump_of(photo: Photo) -> np.ndarray:
            patches, _ = next(self.store.grids([photo]))
            return bump(scoring.prediction(model, score_patches(patches), photo).score)

        return bounded_sum(bump_of, LOG_SCORES.shape, photos, self.method.settings.protects_groups)

    def _noisy_rows(self, round: Rows, server_round: int, extra: Sequence[Photo]) -> np.ndarray:
        settings = self.method.settings
        privacy = self.config.differential_privacy
        height, width, _ = self.store.shape
        photos = [*extra, *(self._good_photos(held_out=False) or self._filed_as_good)][: settings.rule.max_rows]
        return release_rows(
            self.method.contributions(round, None, self.images, photos),
            private_rows_per_image(settings.coreset_ratio, settings.rule.max_rows, height * width, len(photos)),
            server_round,
            np.random.default_rng([settings.seed, self.number]),
            DPConfig(epsilon=privacy.epsilon, delta=privacy.delta, clipping_norm=privacy.clipping_norm),
        )

    @property
    def _filed_as_good(self) -> list[Photo]:
        """The good photos with the suspects among them, since whether a photo is one depends on all the others."""
        return sorted([*self.photos, *self.held_out, *self.suspects], key=lambda photo: photo.sha256)

    def _with_budget(self, photos: Sequence[Photo]) -> list[Photo]:
        return [photo for photo in photos if photo.sha256 not in self.spent]

    def _good_photos(self, held_out: bool) -> list[Photo]:
        """The good photos of a release. Each photo alone decides whether it is held out."""
        photos = self._with_budget(self._filed_as_good)
        return [photo for photo in photos if held_out_privately(photo, self.config.seed) == held_out]

    # Its own model

    def receive(self, published: Published) -> Published:
        self._check_model(published.model)
        return super().receive(published)

    def threshold(self, model: Model, scores: GoodScores, others: Threshold | None = None) -> Threshold:
        """The threshold from the site's own photos. Where chance has held out too few, the others can raise it."""
        found = super().threshold(model, scores)
        inference = self.config.inference
        is_rough = not found.false_alarms or found.false_alarms.more_groups
        is_settled = inference.anomaly_threshold is not None or too_few_photos(self.different_photos)
        if not is_rough or is_settled or model.is_scaled_at_site:
            return found
        good = [*self.photos, *self.held_out]
        all_scores = GoodScores(self.images.scoring.image_scores(model, good), cluster_numbers(good))
        value = max(found.value or 0, all_scores.quantile(inference.false_alarm_rate))
        if not self.held_out:
            return Threshold(value, _NONE_HELD_OUT)
        return judged(value, scores, inference.false_alarm_rate)
