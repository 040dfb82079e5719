"""Opens the inputs of the model in a folder, for a command that is about to change one of them."""

from dataclasses import dataclass, replace

from fedrobust.core.progress import log
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.features.cache import ArrayCache
from fedrobust.line.operating_point import Aim
from fedrobust.line.samples import Samples
from fedrobust.plant.folder import ModelFolder, Step, is_there
from fedrobust.plant.inputs import Inputs, SampleSet
from fedrobust.plant.model import FromSource, FromStoredModel, Start


@dataclass(frozen=True)
class Bench:
    """A model's inputs, and what they start from."""

    inputs: Inputs
    start: Start


def as_it_stands(model: Detector, inputs: Inputs, samples: Samples) -> Bench:
    """The bench on which the model itself is the start. It keeps the labels and choices whose photos are there."""
    if not all(map(is_there, inputs.aim_samples.photos)):
        aim = Aim(inputs.aim.false_alarm_rate, model.threshold) if inputs.aim and model.threshold else None
        inputs = inputs.changed(aim=aim, aim_samples=SampleSet())
        log.warning(
            "the samples that set the operating point are gone, so the threshold stays until the next 'calibrate'"
        )
    if not all(map(is_there, inputs.reference.photos)):
        inputs = inputs.changed(reference=SampleSet())
    inputs = inputs.changed(source="", start="", lesson_samples=SampleSet())
    return Bench(inputs, FromStoredModel(model, samples.scoring, samples.framing))


def open_bench(folder: ModelFolder, step: Step, model: Detector, samples: Samples, needed: list[Photo]) -> Bench:
    """The bench of one of the folder's models, which is opened as `model`.

    If any of the `needed` photos or of the plant's own is gone, the model as it stands takes their place.
    """
    inputs = folder.inputs(step)
    source = folder.source(inputs.source) if inputs.source else None
    photos = [*needed, *inputs.label_photos, *(source.filed.photos if source else ())]
    gone = next((photo for photo in photos if not is_there(photo)), None)
    if gone or not (source or folder.has(inputs.start)):
        what = gone.path if gone else f"the model {inputs.start}"
        log.warning("%s: is gone or has changed, so this starts from the model as it stands", what)
        bench = as_it_stands(model, inputs, samples)
        return replace(bench, inputs=bench.inputs.changed(start=step.model))
    if source:
        store = samples.scoring.store
        if source.filed.cache.is_dir():
            store = replace(store, cache=ArrayCache(source.filed.cache))
        return Bench(inputs, FromSource(source, store))
    start = model
    if inputs.start != step.model:
        stored = folder.load(inputs.start, model.weights, model.device)
        start = replace(stored, onnx=model.onnx, onnx_sha256=model.onnx_sha256).on_this_machine()
    return Bench(inputs, FromStoredModel(start, samples.scoring, samples.framing))
