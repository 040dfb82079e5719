"""`calibrate`: the plant's model with another operating point, another reference for drift, or more good images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.reference import LEAST_IMAGES
from fedrobust.detector.storage import WEIGHTS_FILE
from fedrobust.line.operating_point import Aim, Scores
from fedrobust.line.samples import Labelled, Samples, listed, scores_on, unseen
from fedrobust.plant.bench import Bench, as_it_stands, open_bench
from fedrobust.plant.folder import ModelFolder, Step
from fedrobust.plant.inputs import Inputs, Label, SampleSet
from fedrobust.plant.model import plant_model, with_good_images


@dataclass(frozen=True)
class Wish:
    """What the user has asked `calibrate` for. Each path is a file or a folder.

    Attributes:
        aim: What the threshold is to achieve, or None if it stays.
        add: Good images for the model's own bank.
        pattern: Finds a sample's group in its path, in place of the model's own.
    """

    aim: Aim | None = None
    good: Sequence[Path] = ()
    defective: Sequence[Path] = ()
    add: Sequence[Path] = ()
    pattern: re.Pattern[str] | None = None


@dataclass(frozen=True)
class Calibrated:
    """The new model, and the samples' scores under the old one and under it.

    Attributes:
        added: How many images have joined its bank.
        tuned: How many of the good samples have set up one of its lessons, and so flatter it.
    """

    model: Detector
    before: Scores
    after: Scores
    added: int
    tuned: int


@dataclass(frozen=True)
class _Photos:
    """The photos of a wish. `pictures` are all the good ones, and `samples` those that the model has not seen."""

    added: Sequence[Photo]
    samples: Labelled
    pictures: Sequence[Photo]


def _read(wish: Wish, model: Detector, samples: Samples) -> _Photos:
    all_good = samples.photos(listed(wish.good, False))
    defective = samples.photos(listed(wish.defective, True))
    added = samples.photos(listed(wish.add, False))
    known_good = {photo.pixels for photo in (*all_good, *added)}
    for photo in defective:
        require(photo.pixels not in known_good, f"{photo.path}: is given as defective, and as good")

    added = list(samples.checked(Labelled(unseen(added, model.has_learned, "is in the bank")), model).good)
    larger = with_good_images(model, samples.scoring.store, added) if added else model
    only_pictures = not wish.aim and all(map(larger.has_learned, all_good))
    good = [] if only_pictures else unseen(all_good, larger.has_learned, "is in the bank")
    defective = unseen(defective, larger.has_learned, "has taught the model")
    checked = samples.checked(samples.grouped(Labelled(good, defective), wish.good, wish.defective), larger)
    return _Photos(added, checked, [*checked.good, *filter(larger.has_learned, all_good)])


def _changed(inputs: Inputs, wish: Wish, photos: _Photos) -> Inputs:
    labels = [Label(sha256=photo.sha256, defective=False, photo=photo, was_mistake=False) for photo in photos.added]
    inputs = inputs.with_labels(labels)
    if wish.aim:
        inputs = inputs.changed(aim=wish.aim, aim_samples=SampleSet.of(photos.samples), highest_threshold=None)
    if len(photos.pictures) < LEAST_IMAGES and inputs.reference.good:
        log.warning("the reference for drift is left as it is: a new one takes %d good images", LEAST_IMAGES)
    elif photos.pictures:
        inputs = inputs.changed(reference=SampleSet(good=list(photos.pictures), suspects=len(photos.samples.suspects)))
    return inputs


def _bench(
    origin: ModelFolder, target: ModelFolder, step: Step | None, model: Detector, wish: Wish, samples: Samples
) -> Bench:
    """The inputs of the model in `origin`. Where the `target` has made that very model, in `step`, it has them all."""
    if not step:
        return as_it_stands(model, origin.present_inputs(), samples)
    inputs = target.inputs(step)
    needed = [
        *inputs.lesson_samples.photos,
        *([] if wish.aim else inputs.aim_samples.photos),
        *([] if wish.good else inputs.reference.photos),
    ]
    return open_bench(target, step, model, samples, needed)


def calibrate(origin: ModelFolder, target: ModelFolder, scratch: Path, model: Detector, wish: Wish) -> Calibrated:
    """Put on the `target`'s line what the wish makes of the model in `origin`, which is opened as `model`."""
    samples = Samples(model, scratch, keep=True, pattern=wish.pattern)
    photos = _read(wish, model, samples)
    history = target.history()
    step = next((step for step in reversed(history.steps) if step.model == origin.current()), None)
    bench = _bench(origin, target, step, model, wish, samples)
    inputs = _changed(bench.inputs, wish, photos)
    new = plant_model(bench.start, inputs).model
    if wish.aim and wish.aim.follows_defects:
        inputs = inputs.changed(highest_threshold=new.threshold)
    new = replace(new, group_pattern=wish.pattern or new.group_pattern)
    before = scores_on(samples.scoring, model, photos.samples)
    after = scores_on(samples.scoring, new, photos.samples)
    is_bundle = (origin.path / WEIGHTS_FILE).exists()
    is_in_place = origin.path.resolve() == target.path.resolve()
    is_from_elsewhere = history.is_of_a_line and not step
    target.install(
        scratch, new, inputs, "stored" if is_from_elsewhere else "calibrate", bundle=None if is_in_place else is_bundle
    )
    tuned = len({photo.sha256 for photo in photos.samples.good}.intersection(new.tuned_on))
    return Calibrated(new, before, after, len(photos.added), tuned)
