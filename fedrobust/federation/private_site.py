"""A private site. It chooses its own noise and keeps its own ledger, whatever it is asked."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from filelock import FileLock

from fedrobust.config.keys import Config
from fedrobust.core.hashing import digest
from fedrobust.core.progress import Cancelled, log
from fedrobust.data.holdout import cluster_numbers, held_out_privately
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.scoring import Scoring
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.federation.site import Site, Without
from fedrobust.models.base import LESSONS, ROWS, SCORES, Kind, Model, Step, blank_contribution, check_scores
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.kinds import LEAST_SHARE
from fedrobust.models.threshold import LOG_SCORES, NO_THRESHOLD, Threshold, bump, judged, too_few_photos
from fedrobust.privacy import DPConfig, EmbeddingSanitizer, statistics
from fedrobust.privacy.ledger import LedgerEntry, Refusal, Release, booked

_MOST_VALUE = 1e6
_NONE_HELD_OUT = "chance held out no good image, so its false alarms are not known; run 'fedrobust calibrate'"
_PAID = np.ones(1, bool)  # in place of an answer that is in the ledger, but was cut off before it could leave
_GROUPS = {SCORES: "held out", LESSONS: "defective"}  # the images behind a release, where they are not the bank's


def rows_per_image(config: Config, patches: int, images: int) -> int:
    """How many of an image's patches go out in each round under `unit: patch`."""
    return max(1, min(math.ceil(config.model.coreset_ratio * patches), config.max_rows // images))


def _check_model(model: Model | None, kind: Kind) -> None:
    """A complex or wider type would carry a sum where the noise does not reach; huge values fail on some images."""
    for array in model.dump().values() if model else ():
        if not (np.can_cast(array.dtype, np.float64) and np.abs(array).max(initial=0) <= _MOST_VALUE):
            raise Refusal(f"refuses a model that holds other than real numbers of up to {_MOST_VALUE:,.0f}")
    if model and not kind.could_publish(model):
        raise Refusal("refuses a model that does not fit the method of its config")


class PrivateSite(Site):
    def prepare(self) -> None:
        """Embed every image, so that no request has to read a file that could be slow or gone."""
        super().prepare()
        deque(self.store.patches([*self._filed_as_good, *self.defects]), maxlen=0)

    @property
    def _filed_as_good(self) -> list[Photo]:
        """With the suspects, since whether a photo is one depends on all the others."""
        return sorted([*self.photos, *self.held_out, *self.suspects], key=lambda photo: photo.sha256)

    def answer(self, request: Request) -> Update:
        """One request has one answer, so that asking again does not average the noise away."""
        release, sent = self._release_of(request), ArrayCache(self.folder / "sent")
        key = digest(release, request.round, request.model and request.model.key)
        with FileLock(self.folder / ".lock"):
            if (answer := sent.get(key)) is None:
                self._pay(release)
                sent.put(key, answer := _PAID, durable=True)
            if answer.dtype == _PAID.dtype:
                sent.put(key, answer := self.compute(request), durable=True)
        return Update(answer)

    def _pay(self, release: Release) -> None:
        privacy, photos = (
            self.config.differential_privacy,
            self.with_budget([*self._filed_as_good, *self.defects]),
        )
        ledger, run = privacy.ledger(self.folder / "ledger"), self.folder.parent.name
        if privacy.unit != "group" and ledger.protected(photos):
            raise Refusal("refuses to release single images of groups that an earlier run protected whole")
        images = booked(photos, privacy.unit == "group")
        ledger.enter(
            LedgerEntry(run=run, site=self.number, epsilon=privacy.epsilon, delta=privacy.delta, images=images), release
        )

    def with_budget(self, photos: Sequence[Photo]) -> list[Photo]:
        return [photo for photo in photos if photo.sha256 not in self.spent]

    def install(self, published: Published) -> Detector:
        _check_model(published.model, self.kind)
        return super().install(published)

    def threshold(self, model: Model, others: Threshold = NO_THRESHOLD, without: Without | None = None) -> Threshold:
        """From the site's own good images. Where chance has held out too few, the others can raise it."""
        found, inference = super().threshold(model, NO_THRESHOLD, without), self.config.inference
        is_rough = not found.false_alarms or found.false_alarms.more_groups
        if not is_rough or inference.anomaly_threshold is not None or too_few_photos(self.different_photos):
            return found
        good = [*self.photos, *self.held_out]
        scores = GoodScores(Scoring(self.store, keep=True).image_scores(model, good), cluster_numbers(good))
        value = max(found.value or 0, scores.quantile(inference.false_alarm_rate))
        if not self.held_out:
            return Threshold(value, _NONE_HELD_OUT)
        return judged(value, self.good_scores(model), inference.false_alarm_rate)

    def _release_of(self, request: Request) -> Release:
        """What the request would spend, unless it is refused."""
        statistic, share, model = request.statistic, request.share, request.model
        if statistic not in (allowed := dict.fromkeys([*(step.name for step in self.kind.steps), SCORES])):
            raise Refusal(f"is private, and releases only {', '.join(allowed)}")
        if statistic == ROWS:
            if self.config.differential_privacy.unit != "patch" or not 1 <= request.round <= len(self.kind.steps):
                raise Refusal("refuses a round of rows that its config does not have")
            return Release(statistic=ROWS, group=f"rows of round {request.round:d}", share=1)
        if not LEAST_SHARE <= share <= 1:
            raise Refusal(f"refuses a share of the budget outside {LEAST_SHARE} to 1")
        _check_model(model, self.kind)
        try:  # on a blank image, so that a request that cannot be answered costs nothing
            if statistic == SCORES:
                assert model
                check_scores(model, self.store.shape, self.store.search)
            else:
                blank_contribution(self.kind, self.step(statistic), model, self.store.shape)
        except Exception as error:
            raise Refusal(f"refuses a model that does not fit its features or this round: {error}") from None
        return Release(statistic=statistic, group=_GROUPS.get(statistic, "bank"), share=share)

    def compute(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        if request.statistic == ROWS:
            return self._noisy_rows(request.round, extra)
        assert self.guarantee
        exact = self.exact(request, () if request.statistic == LESSONS else extra)
        return self.guarantee.with_noise(exact, request.share)

    def contributions(self, step: Step, model: Model | None, photos: Sequence[Photo]) -> Iterator[np.ndarray]:
        """What each protected unit adds, at length 1 or less."""
        shape = blank_contribution(self.kind, step, model, self.store.shape).shape

        def contribution(photo: Photo) -> np.ndarray:
            return next(Site.contributions(self, step, model, [photo]))

        return self._bounded(contribution, shape, photos)

    def _bounded(
        self, contribution: Callable[[Photo], np.ndarray], shape: tuple[int, ...], photos: Sequence[Photo]
    ) -> Iterator[np.ndarray]:
        """A model can be made to fail on one chosen image. That image then adds nothing, and the site answers."""

        def or_nothing(photo: Photo) -> np.ndarray:
            try:
                with np.errstate(all="ignore"):
                    return statistics.clipped(contribution(photo).reshape(shape))
            except Cancelled:
                raise
            except Exception as error:
                log.warning("%s: adds nothing to this release: %s", photo.path, error)
                return np.zeros(shape)

        return (statistics.bounded(map(or_nothing, unit)) for unit in self._units(photos))

    def exact(self, request: Request, extra: Sequence[Photo] = ()) -> np.ndarray:
        """A sum before its noise, had the site these further images. One image or group moves it by at most 1."""
        photos = [*self.with_budget(self._behind(request.statistic)), *extra]
        if request.statistic != SCORES:
            step = self.step(request.statistic)
            blank = blank_contribution(self.kind, step, request.model, self.store.shape)  # the shape of a sum of none
            return (np.zeros(blank.shape) + self.total(step, request.model, photos)).ravel()
        model = request.model
        assert model
        scoring, score_patches = Scoring(self.store), model.scorer(self.store.search)

        def bump_of(photo: Photo) -> np.ndarray:
            patches, _ = next(self.store.grids([photo]))
            return bump(scoring.prediction(model, score_patches(patches), photo).score)

        return sum(self._bounded(bump_of, LOG_SCORES.shape, photos), np.zeros(len(LOG_SCORES)))

    def _behind(self, statistic: str) -> list[Photo]:
        if statistic == LESSONS:
            return self.defects
        good = self._filed_as_good
        return [photo for photo in good if held_out_privately(photo, self.config.seed) == (statistic == SCORES)]

    def _units(self, photos: Sequence[Photo]) -> list[list[Photo]]:
        """The photos that the guarantee protects together."""
        units, grouped = defaultdict(list), self.config.differential_privacy.unit == "group"
        for at, photo in enumerate(photos):
            units[photo.group if grouped else str(at)].append(photo)
        return list(units.values())

    def _noisy_rows(self, server_round: int, extra: Sequence[Photo]) -> np.ndarray:
        """Patches chosen without looking at them, and others in each round, so that rounds share one budget."""
        config, privacy, (height, width, _) = self.config, self.config.differential_privacy, self.store.shape
        photos = [*extra, *(self._behind(ROWS) or self._filed_as_good)][: config.max_rows]
        count = rows_per_image(config, height * width, len(photos))
        rng = np.random.default_rng([config.seed, self.number])
        rows = [
            patches[rng.permutation(len(patches))[(server_round - 1) * count : server_round * count]]
            for patches in Site.contributions(self, self.step(ROWS), None, photos)
        ]
        sanitizer = EmbeddingSanitizer(DPConfig(True, privacy.epsilon, privacy.delta, privacy.clipping_norm))
        return sanitizer.sanitize(np.concatenate(rows))
