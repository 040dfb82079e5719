"""A round at a plant: the plant's model for a new shared one, tried at the gate, and installed."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedrobust.core.errors import FedRobustError
from fedrobust.core.progress import log
from fedrobust.data.intake import Intake
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.site import Site
from fedrobust.line.marks import Mark
from fedrobust.models.base import arrays_digest
from fedrobust.plant.folder import History, ModelFolder, is_there
from fedrobust.plant.gate import GateResult, try_at_gate
from fedrobust.plant.inputs import Inputs, ModelId, SampleSet
from fedrobust.plant.labels import MarkReader, relabelled_defects
from fedrobust.plant.model import AimMissed, FromSource, plant_model
from fedrobust.plant.source import Source

# These reach the coordinator, so they name no file.
_PINNED = "the plant has pinned its model"
_ROLLED_BACK = "the plant has rolled it back before"
_AIM_MISSED = "the plant's operating point cannot be set on it"
_CHANGED_BY_HAND = "the model on the line was replaced or calibrated in a way that a round cannot repeat"


@dataclass(frozen=True)
class Outcome:
    """What became of a version.

    Attributes:
        model: The plant's model for it, whether or not that was taken.
        installed: Its id, if it is on the line now.
        alone: The id of the plant's model alone, if the line had none and so has got that first.
    """

    model: Detector
    gate: GateResult
    installed: ModelId = ""
    alone: ModelId = ""


def line_model(folder: ModelFolder) -> Detector | None:
    """The model on the line, unless there is none that can be opened."""
    current = folder.current()
    with suppress(FedRobustError):
        return folder.load(current) if current else None
    return None


def with_marks(inputs: Inputs, marks: Sequence[Mark], site: Site, accepted: Collection[str] = ()) -> Inputs:
    """The inputs with these marks as labels. No mark can stop a round, so one that cannot be used is only named.

    `accepted` are the images that have passed a gate as false alarms.
    """
    intake = Intake(bit_depth=site.store.spec.bit_depth, depth_is_chosen=True, must_not_fail=True)
    reader = MarkReader(intake, site.config.data.group_pattern)
    inputs = inputs.with_labels(reader.new_labels(marks, inputs.labels, accepted))
    lost = [label for label in inputs.labels if label.photo and not is_there(label.photo)]
    notes = [f"{label.photo.path}: is gone; it teaches nothing" for label in lost if label.photo]
    for note in (*intake.notes, *notes):
        log.warning("%s", note)
    return inputs.with_labels(label.untaught() for label in lost)


def inputs_with_marks(folder: ModelFolder, line: Detector | None, marks: Sequence[Mark], site: Site) -> Inputs:
    """The plant's inputs with its newest marks. `line` is the folder's `line_model`.

    A mark that was rolled back teaches nothing. If it says that a part is defective, that part is still no good one.
    """
    before = folder.own_inputs()
    # A false alarm that the line's model has learned has passed a gate, whichever release or folder that was in.
    marked = with_marks(before, marks, site, accepted=line.trained_on if line else ())
    history = folder.history()
    held_back = [label for label in marked.labels if label.name in history.rolled_back_labels]
    if held_back:
        log.warning("%s", history.labels_held_back)
    taken = [label for label in marked.labels if label.name not in history.rolled_back_labels]
    return before.with_labels([*taken, *(label.untaught() for label in held_back if label.defective)])


def _with_choices_that_hold(start: FromSource, inputs: Inputs) -> tuple[Inputs, Detector]:
    """The plant's model and its inputs, which lack the plant's operating point if that cannot be set."""
    try:
        for photo in inputs.choice_photos:
            if not is_there(photo):
                raise AimMissed(f"{photo.path}: is gone, or has changed")
        return inputs, plant_model(start, inputs).model
    except AimMissed as error:
        log.warning(
            "%s: %s. Run 'calibrate' again, or give the operating point up with 'site take'", _AIM_MISSED, error
        )
    inputs = inputs.changed(aim=None, highest_threshold=None, aim_samples=SampleSet(), reference=SampleSet())
    return inputs, plant_model(start, inputs).model


def _reason_to_wait(history: History, names: set[str], aim_was_missed: bool, was_changed_by_hand: bool) -> str:
    """Which of the plant's choices a version would undo, if any."""
    if history.is_pinned:
        return _PINNED
    if names.intersection(history.rolled_back):
        return _ROLLED_BACK
    if aim_was_missed:
        return _AIM_MISSED
    return _CHANGED_BY_HAND if was_changed_by_hand else ""


def offer(
    folder: ModelFolder,
    source: Source,
    store: FeatureStore,
    marks: Callable[[], Sequence[Mark]] = list,
    earlier_versions: Sequence[ModelId] = (),
    overrule: bool = False,
) -> Outcome:
    """Make the plant's model for a new shared one, and install it unless the gate or a choice of the plant objects.

    Args:
        marks: Reads the line's marks, once the folder is locked.
        earlier_versions: The models that rounds have installed here.
        overrule: Install it all the same.
    """
    with folder.changing() as scratch:
        start = FromSource(source, store)
        history = folder.history()
        line = line_model(folder)
        wanted = inputs_with_marks(folder, line, marks(), source.site(store))
        wanted = wanted.changed(source=source.name, start="", lesson_samples=SampleSet())
        inputs, new = _with_choices_that_hold(start, wanted)

        names = {source.shared_digest, arrays_digest(new.model.dump())}
        is_unchanged = line and (line.model.key, line.threshold) == (new.model.key, new.threshold)
        last = history.steps[-1] if line else None
        by_hand = bool(last and last.cause == "stored" and earlier_versions and last.model not in earlier_versions)
        reason_to_wait = "" if is_unchanged else _reason_to_wait(history, names, inputs != wanted, by_hand)

        alone = ""
        if not line or line.features != store.spec:
            line, alone = _going_alone(folder, scratch, source.alone(), store, inputs, install=not reason_to_wait)
        defects = relabelled_defects(source.filed.known_defects, start.as_seen(inputs).labels)
        chosen_rate = new.false_alarms.expected if inputs.aim and new.false_alarms else None
        gate = try_at_gate(start.site(inputs), line, new, defects, chosen_rate)
        gate = gate.model_copy(update={"objection": reason_to_wait or gate.objection})
        if gate.objection and not overrule:
            return Outcome(new, gate, alone=alone)

        history = folder.history()
        history = history.changed(rolled_back=[name for name in history.rolled_back if name not in names])
        installed = folder.install(scratch, new, inputs, "round", source, history=history)
        return Outcome(new, gate, installed, alone)


def _going_alone(
    folder: ModelFolder, scratch: Path, source: Source, store: FeatureStore, inputs: Inputs, install: bool
) -> tuple[Detector, ModelId]:
    """The plant's model alone, which a line starts with and the first shared model is tested against, and its id."""
    inputs, model = _with_choices_that_hold(FromSource(source, store), inputs.changed(source=source.name))
    return model, folder.install(scratch, model, inputs, "round", source) if install else ""
