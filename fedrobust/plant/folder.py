"""A model's folder at a plant: the model on the line, its inputs, and every model that was there before.

model.json, global_memory_bank.npz    the model on the line
versions/<id>/                        each one that a line has had, under the id that the line's record has for it
plant/history.json                    their order, and the plant's rollbacks and its pin
plant/inputs/, sources/, photos/      what each was made from
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import Field

from fedrobust.core.errors import require
from fedrobust.core.files import copy_file
from fedrobust.core.folder import FolderInUse, claim, flush_files, publish, settle
from fedrobust.core.hashing import digest, file_digest
from fedrobust.core.schema import Record
from fedrobust.core.stored import Stored
from fedrobust.data.images import Framing, Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_with_sites
from fedrobust.detector.storage import BANK_FILE, FILES, MODEL_FILE, SITES, WEIGHTS_FILE, model_version
from fedrobust.models.base import arrays_digest
from fedrobust.plant.inputs import Inputs, ModelId
from fedrobust.plant.source import Source

_VERSIONS = Path("versions")
_HISTORY = Path("plant/history.json")
_INPUTS = Path("plant/inputs")
_SOURCES = Path("plant/sources")
_PHOTOS = Path("plant/photos")
_LOCK = ".lock"
_PREVIOUS = "previous"  # where version 0.2 kept each model, under the id of the one that replaced it
_NAME = r"^[0-9a-f]*$"

# How a model came to be on the line. A `stored` one was put there from outside, and an `earlier` one by version 0.2.
Cause = Literal["round", "learn", "calibrate", "stored", "earlier"]


class Step(Record):
    """One model on the line. `inputs` names its inputs, unless it was not made here."""

    model: ModelId = Field(pattern=_NAME)
    cause: Cause
    inputs: str = Field(default="", pattern=_NAME)


class History(Stored):
    """The models that a rollback can go back through, and the choices that hold for every version.

    Attributes:
        rolled_back: The digests of the shared models and the plant's models that no round may bring back.
        rolled_back_labels: The names of the labels that teach nothing until `feedback learn` takes them again.
        is_pinned: No round may replace the model.
    """

    steps: list[Step] = Field(default_factory=list)
    rolled_back: list[str] = Field(default_factory=list)
    rolled_back_labels: list[str] = Field(default_factory=list)
    is_pinned: bool = False

    @property
    def labels_held_back(self) -> str:
        count = len(self.rolled_back_labels)
        return f"{count} marks were rolled back, and teach this model nothing until 'feedback learn' takes them again"

    @property
    def is_of_a_line(self) -> bool:
        """Whether the folder learns or takes part in rounds, and so must keep what its models are made from."""
        return any(step.cause in ("round", "learn", "earlier") for step in self.steps)


def is_there(photo: Photo) -> bool:
    return photo.path.is_file() and file_digest(photo.path) == photo.sha256


def _copy_model(source: Path, target: Path) -> None:
    for name in (BANK_FILE, MODEL_FILE):
        copy_file(source / name, target / name)


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    # Reading

    def current(self) -> ModelId | None:
        settle(self.path)
        return model_version(self.path) if (self.path / MODEL_FILE).exists() else None

    def history(self) -> History:
        """The history, whose last step is the model on the line, however that came there."""
        current = self.current()
        if (self.path / _HISTORY).exists():
            history = History.read(self.path / _HISTORY)
        else:
            history = History(steps=self._steps_of_version_0_2(current))
        if current and (not history.steps or history.steps[-1].model != current):
            known = [step for step in history.steps if self._folder_of(step.model)]
            return history.changed(steps=[*known, Step(model=current, cause="stored")])
        return history

    def _folders_of_version_0_2(self) -> list[Path]:
        return [path.parent for path in self.path.glob(f"{_PREVIOUS}/*/{MODEL_FILE}")]

    def _steps_of_version_0_2(self, current: ModelId | None) -> list[Step]:
        models = [current] if current else []
        while models and (self.path / _PREVIOUS / models[0] / MODEL_FILE).exists():
            earlier = model_version(self.path / _PREVIOUS / models[0])
            if earlier in models:
                break
            models.insert(0, earlier)
        return [Step(model=model, cause="earlier" if position else "stored") for position, model in enumerate(models)]

    def inputs(self, step: Step) -> Inputs:
        """What that model was made from. Its photos are the folder's own copies, where it keeps them."""
        stored = Inputs.read(self.path / _INPUTS / f"{step.inputs}.json") if step.inputs else Inputs()
        inputs = stored if stored.source or stored.start else stored.changed(start=step.model)

        def own_copy(photo: Photo) -> Photo:
            copy = (self.path / self._place_of(photo)).absolute()
            return replace(photo, path=copy) if copy.exists() else photo

        return inputs.mapped(own_copy)

    def present_inputs(self) -> Inputs:
        steps = self.history().steps
        return self.inputs(steps[-1]) if steps else Inputs()

    def own_inputs(self) -> Inputs:
        """The inputs of the last model that was made here, whatever has been put in its place since."""
        made_here = [step for step in self.history().steps if step.cause != "stored"]
        return self.inputs(made_here[-1]) if made_here else self.present_inputs()

    def source(self, name: str) -> Source:
        return Source.read(self.path / _SOURCES / Path(name).name)

    def _folder_of(self, model: ModelId) -> Path | None:
        if model == self.current():
            return self.path
        if (self.path / _VERSIONS / Path(model).name / MODEL_FILE).exists():
            return self.path / _VERSIONS / Path(model).name
        return next((folder for folder in self._folders_of_version_0_2() if model_version(folder) == model), None)

    def has(self, model: ModelId) -> bool:
        return self._folder_of(model) is not None

    def load(self, model: ModelId, weights: Path | None = None, device: str = "auto") -> Detector:
        folder = self._folder_of(model)
        require(folder, f"{self.path}: no longer holds the model {model}")
        assert folder
        return load_with_sites(folder, self.path / SITES, weights, device)

    # Changing

    @contextmanager
    def changing(self) -> Iterator[Path]:
        """Lock the folder, and yield a scratch folder. Raises `FolderInUse` at once if another process has it."""
        with ExitStack() as held:
            if self.path.is_dir() and ((self.path / MODEL_FILE).exists() or (self.path / _LOCK).exists()):
                try:
                    held.enter_context(FileLock(self.path / _LOCK, timeout=0))
                except Timeout:
                    raise FolderInUse(self.path) from None
            yield held.enter_context(claim(self.path))

    def install(
        self,
        scratch: Path,
        model: Detector,
        inputs: Inputs,
        cause: Cause,
        source: Source | None = None,
        bundle: bool | None = None,
        history: History | None = None,
    ) -> ModelId:
        """Put a model on the line, in one step with its inputs. The same model again adds no step to roll back.

        Args:
            source: The one that the inputs name, if it is new here.
            bundle: Whether the backbone is saved too. With None, the folder's own stays as it is.
            history: The history to add to, if the change also alters the plant's choices.
        """
        staged = scratch / "staged"
        history = history or self.history()
        uses_own_backbone = bundle is None and (self.path / WEIGHTS_FILE).exists()
        replace(model, weights=None if uses_own_backbone else model.weights).save(staged, bundle=bool(bundle))
        name = self._stage_inputs(staged, inputs, source, keeps_photos=history.is_of_a_line or cause == "round")
        step = Step(model=model_version(staged), cause=cause, inputs=name)
        steps = history.steps
        if steps and steps[-1].model == step.model:
            steps = [*steps[:-1], step.model_copy(update={"cause": steps[-1].cause})]
        else:
            steps = [*steps, step]
        history = history.changed(steps=steps)
        if history.is_of_a_line:  # now, since a model that is copied over it would leave no trace of it
            _copy_model(staged, staged / _VERSIONS / step.model)
        self._commit(staged, history, () if bundle is None else FILES)
        return step.model

    def set_pin(self, scratch: Path, is_pinned: bool) -> None:
        self._commit(scratch / "staged", self.history().changed(is_pinned=is_pinned))

    def roll_back(self, scratch: Path) -> None:
        """Put back the model before this one, with its inputs. No round brings back what made the difference."""
        history = self.history()
        require(
            len(history.steps) > 1 and (history.steps[-1].inputs or history.steps[-1].cause != "stored"),
            f"{self.path}: its model did not come from a round, 'feedback learn' or 'calibrate' here, so there is none "
            "to go back to",
        )
        *_, earlier, last = history.steps
        self.load(earlier.model)  # so that a damaged one is named, and not put on the line
        folder = self._folder_of(earlier.model)
        assert folder
        staged = scratch / "staged"
        _copy_model(folder, staged)
        self._commit(staged, self._holding_back(history, earlier, last).changed(steps=history.steps[:-1]))

    def _holding_back(self, history: History, earlier: Step, last: Step) -> History:
        """The history in which no round brings back what the last step brought."""
        before = self.inputs(earlier)
        after = self.inputs(last)
        if last.cause == "learn":
            new_labels = {label.name for label in after.labels} - {label.name for label in before.labels}
            return history.changed(rolled_back_labels=sorted({*history.rolled_back_labels, *new_labels}))
        if last.cause in ("calibrate", "stored"):
            return history
        digests = {*history.rolled_back, arrays_digest(self.load(last.model).model.dump())}
        if after.source:
            shared = self.source(after.source).shared_digest
            if not before.source or self.source(before.source).shared_digest != shared:
                digests.add(shared)
        return history.changed(rolled_back=sorted(digests))

    @staticmethod
    def _place_of(photo: Photo) -> Path:
        return _PHOTOS / Path(f"{photo.sha256}{photo.path.suffix}").name

    def _stage_inputs(self, staged: Path, inputs: Inputs, source: Source | None, keeps_photos: bool) -> str:
        """Write the inputs, and return their name.

        Marked photos are copied, since a record may be archived. With `keeps_photos`, so are the added ones and the
        samples, which every later model needs.
        """
        if source and not (self.path / _SOURCES / source.name).exists():
            source.write(staged / _SOURCES / source.name)
        marked = [label.photo for label in inputs.labels if label.photo and (label.was_mistake or label.defective)]
        for photo in [*inputs.label_photos, *inputs.choice_photos] if keeps_photos else marked:
            if not (self.path / self._place_of(photo)).exists() and is_there(photo):
                copy_file(photo.path, staged / self._place_of(photo))
        inputs = inputs.mapped(lambda photo: photo.framed(Framing()))
        name = digest(inputs.model_dump_json())[:24]
        inputs.write(staged / _INPUTS / f"{name}.json")
        return name

    def _commit(self, staged: Path, history: History, replaced: tuple[str, ...] = ()) -> None:
        """Publish what is staged, with the history and a copy of each model that is not yet under its id."""
        is_new_model = (staged / MODEL_FILE).exists()
        earlier = self._folders_of_version_0_2()
        for folder in [*earlier, self.path] if is_new_model and self.current() else earlier:
            place = _VERSIONS / model_version(folder)
            is_whole = (folder / BANK_FILE).exists()
            if is_whole and not (self.path / place).exists():
                _copy_model(folder, staged / place)
        history.write(staged / _HISTORY)
        publish(staged, self.path, replaced)
        flush_files(self.path)  # a bundle's backbone may have been copied here a moment ago
        for folder in earlier:
            shutil.rmtree(folder)
        if earlier and not any((self.path / _PREVIOUS).iterdir()):
            (self.path / _PREVIOUS).rmdir()
