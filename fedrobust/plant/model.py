"""The function that gives a plant's model: `operating_point(personalize(shared, images), choices)`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedrobust.core.errors import FedRobustError
from fedrobust.core.progress import log
from fedrobust.data.holdout import count_different
from fedrobust.data.images import Framing, Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.probes import check_decides, with_probes
from fedrobust.detector.reference import LEAST_IMAGES, Reference
from fedrobust.features.store import FeatureStore
from fedrobust.federation.site import Site
from fedrobust.line.operating_point import Aim, Scores
from fedrobust.line.samples import scores_of
from fedrobust.methods.evidence import GoodSamples
from fedrobust.methods.images import new_images
from fedrobust.methods.registry import find_method
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.threshold import Threshold, judged
from fedrobust.plant.inputs import Inputs, SampleSet
from fedrobust.plant.labels import all_but_labelled, relabelled
from fedrobust.plant.source import Source
from fedrobust.scoring.cached import Scoring


class AimMissed(FedRobustError):
    """The plant's operating point cannot be set on this model."""


@dataclass(frozen=True)
class Made:
    """A plant's model. If it was set up on `lesson_samples`, `sample_scores` are theirs, each without its own fold."""

    model: Detector
    sample_scores: GoodScores | None = None


class Start(ABC):
    """What a plant's model starts from, with the means to score the plant's photos."""

    scoring: Scoring
    framing: Framing

    @abstractmethod
    def personalize(self, inputs: Inputs) -> Made:
        """The model that has learned the plant's labels."""

    def masked(self, photos: Sequence[Photo]) -> list[Photo]:
        """The photos under the model's own ignore mask and template."""
        return [photo.framed(self.framing) for photo in photos]

    def as_seen(self, inputs: Inputs) -> Inputs:
        """The inputs with all their photos `masked`."""
        return inputs.mapped(lambda photo: self.masked([photo])[0])


def plant_model(start: Start, inputs: Inputs) -> Made:
    """The model that these inputs give. It depends on nothing else, and so not on the order in which they came."""
    inputs = start.as_seen(inputs)
    made = start.personalize(inputs)
    return replace(made, model=_at_operating_point(made.model, inputs, start.scoring))


class FromSource(Start):
    """A plant that has its photos makes its model as a site does in a round, with its labels among the photos'."""

    def __init__(self, source: Source, store: FeatureStore) -> None:
        self.source = source
        self.scoring = Scoring(store, keep=True)
        self.framing = source.filed.good[0].framing

    @cached_property
    def _filed(self) -> Site:
        return self.source.site(self.scoring.store)

    def site(self, inputs: Inputs) -> Site:
        return relabelled(self._filed, self.as_seen(inputs).labels)

    def personalize(self, inputs: Inputs) -> Made:
        site = self.site(inputs)
        return Made(site.for_the_line(site.personalize(self.source.received(site))))


@dataclass
class FromStoredModel(Start):
    """A line that has only a stored model adds to it: false alarms to its bank, and missed defects as a lesson."""

    model: Detector
    scoring: Scoring
    framing: Framing

    def personalize(self, inputs: Inputs) -> Made:
        start = self.model
        false_alarms = [photo for photo in inputs.learned(defective=False) if not start.has_learned(photo)]
        missed = [
            label.photo
            for label in inputs.labels
            if label.photo and label.defective and label.was_mistake and not start.has_learned(label.photo)
        ]
        model = with_good_images(start, self.scoring.store, false_alarms) if false_alarms else start
        samples = _usable(inputs.lesson_samples, model, inputs).good
        if not (samples and (false_alarms or missed)):
            return Made(model)

        scores = self._scores(model, samples, inputs)
        threshold = start.threshold or _at_operating_point(start, inputs, self.scoring).threshold
        assert threshold
        if missed:
            were_rejected = self._scores(start, samples, inputs).values > threshold
            good = GoodSamples(samples, scores, were_rejected)
            taught = find_method(model.kind).learn_defects(model.model, threshold, missed, good, self.scoring)
            if taught:
                tuned_on = sorted({*model.tuned_on, *(photo.sha256 for photo in samples)})
                model = model.holding_site_data(model=taught.model, tuned_on=tuned_on).having_learned((), missed)
                scores = taught.good_scores
        model = model.with_threshold(_with_false_alarms(threshold, scores))
        reference = model.reference and replace(model.reference, scores=np.sort(scores.values))
        return Made(replace(model, reference=reference), scores)

    def _scores(self, model: Detector, samples: Sequence[Photo], inputs: Inputs) -> GoodScores:
        return _scores_of(
            self.scoring, model, SampleSet(good=list(samples), suspects=inputs.lesson_samples.suspects)
        ).good


def with_good_images(model: Detector, store: FeatureStore, photos: Sequence[Photo]) -> Detector:
    """The model whose own bank also covers these photos. Its threshold stays."""
    larger = model.model.with_good_images(new_images(store, photos, known=len(model.trained_on)))
    reference = model.reference
    if reference:
        sizes = np.unique([*reference.sizes, *(photo.size for photo in photos)], axis=0)
        reference = replace(reference.unscored(), sizes=sizes)
    return model.holding_site_data(model=larger, reference=reference, probe_scores=[]).having_learned(photos)


def _usable(samples: SampleSet, model: Detector, inputs: Inputs) -> SampleSet:
    """The samples that still test the model: it has not learned them, and no label says otherwise of them."""

    def usable(photos: Sequence[Photo], defective: bool) -> list[Photo]:
        opposed = [label for label in inputs.labels if label.defective != defective]
        return [photo for photo in all_but_labelled(photos, opposed) if not model.has_learned(photo)]

    return SampleSet(
        good=usable(samples.good, False), defective=usable(samples.defective, True), suspects=samples.suspects
    )


def _scores_of(scoring: Scoring, model: Detector, samples: SampleSet) -> Scores:
    suspect_share = samples.suspects / max(1, len(samples.good) + samples.suspects)
    good = replace(scores_of(scoring, model, samples.good), suspect_share=suspect_share)
    return Scores(good, scores_of(scoring, model, samples.defective))


def _with_false_alarms(threshold: float, good: GoodScores) -> Threshold:
    return Threshold(threshold, "", judged(threshold, good, 1).false_alarms)


def _at_operating_point(model: Detector, inputs: Inputs, scoring: Scoring) -> Detector:
    """The model with the plant's threshold and its reference for drift."""
    model = with_probes(model, scoring.store)
    if inputs.aim:
        model = _aimed(model, inputs.aim, _usable(inputs.aim_samples, model, inputs), inputs.highest_threshold, scoring)
    if not inputs.reference.good:
        return model
    unseen = _usable(inputs.reference, model, inputs)
    set_the_threshold = {photo.sha256 for photo in inputs.aim_samples.good}
    if model.threshold and not set_the_threshold.issuperset(photo.sha256 for photo in unseen.good):
        threshold = _with_false_alarms(model.threshold, _scores_of(scoring, model, unseen).good)
        model = model.holding_site_data().with_threshold(threshold)
    good = all_but_labelled(inputs.reference.good, (label for label in inputs.labels if label.defective))
    return _with_reference(model, scoring, good, unseen.good)


def _aimed(model: Detector, aim: Aim, samples: SampleSet, highest: float | None, scoring: Scoring) -> Detector:
    scores = _scores_of(scoring, model, samples)
    try:
        aim.check_enough(count_different(samples.good), len(samples.defective))
        model = model.holding_site_data() if samples.good or aim.threshold is None else model
        threshold = aim.choose(scores)
        if highest and threshold.value and threshold.value > highest:
            threshold = replace(aim, threshold=highest).choose(scores)
        model = with_probes(model.with_threshold(threshold), scoring.store)
        check_decides(model, "the operating point", scores.good.values, scores.defective.values)
    except FedRobustError as error:
        raise AimMissed(str(error)) from error
    return model


def _with_reference(model: Detector, scoring: Scoring, good: Sequence[Photo], unseen: Sequence[Photo]) -> Detector:
    """The model that measures drift against these pictures of the line. `unseen` are those that are not in its bank."""
    if len(good) < LEAST_IMAGES:
        log.warning("the reference for drift is left as it is: a new one takes %d good images", LEAST_IMAGES)
        return model
    reference = Reference.of(good).scored(scoring, model.model, unseen)
    log.info("drift is measured against %d images of the line", len(reference.pictures))
    # One stray image must not make its size one of the line's.
    counts = Counter(photo.size for photo in good)
    usual = [size for size, count in counts.items() if count > 1 or not model.misfit(size)]
    if sum(counts[size] for size in usual) > len(good) / 2:
        reference = replace(reference, sizes=np.array(sorted(usual)))
    return model.holding_site_data(reference=reference)
