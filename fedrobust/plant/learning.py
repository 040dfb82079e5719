"""`feedback learn`: the plant's model with its newest marks, and the gate that it must pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.data.files import subfolders
from fedrobust.data.images import Photo
from fedrobust.data.intake import Intake
from fedrobust.detector.detector import Detector
from fedrobust.evaluation.metrics import auroc
from fedrobust.line.live_model import NO_THRESHOLD
from fedrobust.line.marks import Mark
from fedrobust.line.operating_point import Costs, Outcome, Scores
from fedrobust.line.samples import LABELS, Labelled, Samples, listed, scores_on, unseen
from fedrobust.plant.bench import Bench, open_bench
from fedrobust.plant.folder import ModelFolder
from fedrobust.plant.inputs import Inputs, Label, ModelId, SampleSet
from fedrobust.plant.labels import MarkReader
from fedrobust.plant.model import plant_model, with_good_images

EQUAL_COSTS = Costs(1, 1, 0.5)  # of the two rates
_LEAST_GOOD_SAMPLES = 10
_MOST_NARROWING = 0.005
_NOTHING_NEW = "no decision is marked wrong that this model has not learned from"


@dataclass(frozen=True)
class Judged:
    """The samples' scores under a model, and its threshold."""

    scores: Scores
    threshold: float

    @property
    def outcome(self) -> Outcome:
        return self.scores.at(self.threshold)

    @property
    def auroc(self) -> float:
        return auroc(self.scores.good.values, self.scores.defective.values) or 0


@dataclass(frozen=True)
class Trial:
    """The old model and the new one on the samples.

    Attributes:
        narrowing: Of the gap between defective and good samples' mean log-scores, by the new false alarms alone.
    """

    before: Judged
    after: Judged
    narrowing: float = 0.0

    def objection(self, costs: Costs) -> str:
        """Why the new model is worse. Few samples lie near the threshold, so their cost is not all that is tested."""
        if self.narrowing > _MOST_NARROWING:
            return "the images that were marked as good make defective samples look normal, more than good ones"
        if self.after.outcome.cost(costs) > self.before.outcome.cost(costs) * (1 + 1e-9):
            return "its mistakes on the samples cost more"
        if self.after.auroc < self.before.auroc - 1e-12:
            return (
                "it parts good from defective samples less well "
                f"(AUROC {self.after.auroc:.4f}, from {self.before.auroc:.4f})"
            )
        return ""


@dataclass(frozen=True)
class Candidate:
    """The plant's model with its newest marks, and how many of them it has taken in of each sort."""

    model: Detector
    inputs: Inputs
    trial: Trial
    false_alarms: int
    defects: int
    corrections: int
    threshold_samples: int  # how many of the gate's samples also set the plant's operating point


def _has_the_other_label(model: Detector, label: Label) -> bool:
    return label.sha256 in (model.trained_on if label.defective else model.taught_by)


def _gate_samples(folder: Path, model: Detector, labels: Sequence[Label], samples: Samples) -> Labelled:
    """The samples in a folder's OK and NG, without the images that either model has learned from."""
    photos = {}
    for defective in (False, True):
        folders = [each for each in subfolders(folder) if LABELS.defective(each.name) is defective]
        require(folders, f"--samples: {folder} must hold good and defective parts, in folders such as OK and NG")
        photos[defective] = samples.photos(listed(folders, defective))
        opposed = {label.sha256 for label in labels if label.defective != defective}
        for photo in photos[defective]:
            require(photo.sha256 not in opposed, f"{photo.path}: an operator has given this image the other label")
    to_be_learned = {label.sha256 for label in labels if label.photo}

    def is_known(photo: Photo) -> bool:
        return model.has_learned(photo) or photo.sha256 in to_be_learned

    good = unseen(photos[False], is_known, "is in the bank, or about to be")
    defects = unseen(photos[True], is_known, "has taught the model, or is about to")
    checked = samples.checked(samples.grouped(Labelled(good, defects), [folder], [folder]), model)
    groups = len({photo.cluster for photo in checked.good})
    require(
        groups >= _LEAST_GOOD_SAMPLES and checked.defective,
        f"--samples: the gate needs {_LEAST_GOOD_SAMPLES} good parts and a defective one that the model has not seen; "
        f"there are {groups} and {len(checked.defective)}",
    )
    return checked


def _gap(scores: Scores) -> float:
    """How far defective samples' mean log-score lies above good samples'."""
    good = np.log(scores.good.values.clip(1e-30)).mean()
    defective = np.log(scores.defective.values.clip(1e-30)).mean()
    return float(defective - good)


def candidate(model: Detector, bench: Bench, labels: Sequence[Label], gate: Labelled) -> Candidate:
    """The plant's model with these further labels, tried on the `gate`'s samples beside the present `model`."""
    inputs = bench.inputs.with_labels(labels)
    if not inputs.source:
        inputs = inputs.changed(lesson_samples=SampleSet.of(replace(gate, defective=())))
    made = plant_model(bench.start, inputs)
    new = made.model
    assert model.threshold and new.threshold

    photos = bench.start.masked([label.photo for label in labels if label.photo])
    false_alarms = [p for p in photos if p.sha256 in new.trained_on and p.sha256 not in model.trained_on]
    defects = [p for p in photos if p.sha256 in new.taught_by and p.sha256 not in model.taught_by]
    corrections = [label for label in labels if _has_the_other_label(model, label)]
    for label in corrections:
        require(
            not _has_the_other_label(new, label),
            f"the marked image {label.photo.path if label.photo else label.sha256} is one that the stored model has "
            "learned with the other label; correct the mark, or make the model again without that image",
        )
    untaught = [
        label for label in labels if label.defective and label.was_mistake and label.sha256 not in new.taught_by
    ]
    cannot_learn = (
        f"{len(untaught)} missed defects teach nothing, as this {model.kind} model does not learn from defects; "
        "lower its threshold with 'fedrobust calibrate --defective'"
    )
    require(false_alarms or defects or corrections, cannot_learn if untaught else _NOTHING_NEW)
    if untaught:
        log.warning("%s", cannot_learn)

    scoring = bench.start.scoring
    gate = replace(gate, good=bench.start.masked(gate.good), defective=bench.start.masked(gate.defective))
    before = scores_on(scoring, model, gate)
    after = scores_on(scoring, new, gate)
    after = replace(after, good=made.sample_scores or after.good)
    larger = with_good_images(model, scoring.store, false_alarms) if false_alarms else model
    narrowing = _gap(before) - _gap(scores_on(scoring, larger, gate))
    trial = Trial(Judged(before, model.threshold), Judged(after, new.threshold), narrowing)
    set_the_threshold = {photo.sha256 for photo in inputs.aim_samples.photos}
    threshold_samples = sum(photo.sha256 in set_the_threshold for photo in (*gate.good, *gate.defective))
    return Candidate(
        model=new,
        inputs=inputs,
        trial=trial,
        false_alarms=len(false_alarms),
        defects=len(defects),
        corrections=len(corrections),
        threshold_samples=0 if inputs.aim and inputs.aim.threshold else threshold_samples,
    )


def learn(
    folder: ModelFolder,
    scratch: Path,
    model: Detector,
    marks: Sequence[Mark],
    samples_folder: Path,
    pattern: re.Pattern[str] | None = None,
) -> Candidate:
    """The candidate that the marks give, in a folder whose present model is opened as `model`."""
    require(model.threshold, f"{folder.path}: {NO_THRESHOLD}")
    samples = Samples(model, scratch, keep=True, pattern=pattern)
    step = folder.history().steps[-1]
    bench = open_bench(folder, step, model, samples, needed=folder.inputs(step).choice_photos)
    reader = MarkReader(Intake(bit_depth=model.features.bit_depth), pattern or model.group_pattern)
    labels = reader.new_labels(marks, bench.inputs.labels, accepted={mark.sha256 for mark in marks})
    require(any(label.photo or _has_the_other_label(model, label) for label in labels), _NOTHING_NEW)
    gate = _gate_samples(samples_folder, model, bench.inputs.with_labels(labels).labels, samples)
    return candidate(model, bench, labels, gate)


def take(folder: ModelFolder, scratch: Path, found: Candidate) -> ModelId:
    """Put the candidate on the line. Labels that were rolled back before count again."""
    history = folder.history()
    names = {label.name for label in found.inputs.labels}
    history = history.changed(rolled_back_labels=sorted(set(history.rolled_back_labels) - names))
    return folder.install(scratch, found.model, found.inputs, "learn", history=history)
