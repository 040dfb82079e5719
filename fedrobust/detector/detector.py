"""A finished model: saving it, loading it, and scoring images with it. Needs neither Flower nor Ray."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from fedrobust.bank.search import Search
from fedrobust.core.devices import pick_device
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import atomic, copy_file
from fedrobust.core.folder import staging
from fedrobust.core.hashing import file_digest
from fedrobust.core.progress import log
from fedrobust.data.ignore import blanked
from fedrobust.data.images import Frame, Photo, as_picture, peak_of, shallow_note
from fedrobust.data.part import Pose, Template
from fedrobust.data.specks import with_contrasts
from fedrobust.detector.reference import Reference
from fedrobust.detector.storage import (
    BANK_FILE,
    MODEL_FILE,
    ONNX_FILE,
    WEIGHTS_FILE,
    Description,
    read_model,
    write_model,
)
from fedrobust.features.embedder import Embedder, check_weights
from fedrobust.features.probes import score_factor, score_probes
from fedrobust.features.spec import FeatureSpec
from fedrobust.features.weights import find_weights
from fedrobust.methods.registry import DEFAULT_METHOD, load_stored_model
from fedrobust.models.base import Judge, Model
from fedrobust.models.false_alarms import FalseAlarms
from fedrobust.models.threshold import Threshold
from fedrobust.scoring.prediction import Prediction

SITE_DATA = "holds what this site's own images gave, which no privacy guarantee covers: keep it at the site"
_BACKBONES = WeakValueDictionary[Hashable, Embedder]()  # models with the same features share one
_REFERENCE = "reference_"
_PLAIN_ARRAYS = ("ignore", "template", "mean_patch")


class View(NamedTuple):
    """What a model sees of a frame of that size: the part if it follows one, with what is ignored painted over.

    Attributes:
        error: Why the frame cannot be judged, if it cannot.
    """

    picture: Image.Image
    frame_size: tuple[int, int]
    pose: Pose | None
    error: str


@dataclass(frozen=True, eq=False)
class Detector:
    """One category's model, from `load_model`. docs/api.md says which members are public."""

    category: str
    features: FeatureSpec
    model: Model
    threshold: float | None
    kind: str = DEFAULT_METHOD  # the name of its method
    private: bool = False  # the shared model is from a private run
    weights: Path | None = None
    notes: list[str] = field(default_factory=list)
    threshold_note: str = ""  # what the threshold cannot promise
    false_alarms: FalseAlarms | None = None  # at the threshold, where its good images can tell
    device: str = "auto"
    ignore: np.ndarray | None = None
    template: np.ndarray | None = None  # the pixels of the `Template` by which it finds the part
    mm_per_pixel: float | None = None
    frame_size: tuple[int, int] | None = None  # that of most training images
    trained_on: list[str] = field(default_factory=list)  # SHA-256 of a site's own bank images
    taught_by: list[str] = field(default_factory=list)  # and of the defective images behind its own lessons
    tuned_on: list[str] = field(default_factory=list)  # and of the good samples that set up a lesson from feedback
    seen_pixels: list[str] = field(default_factory=list)  # all that it has learned from, as files get saved anew
    suspects: list[str] = field(default_factory=list)  # SHA-256 of the good images that the check of labels left out
    probe_scores: list[float] = field(default_factory=list)  # on the machine that set the threshold
    site_models: list[str] = field(default_factory=list)  # of a run's category: the sites whose models score for it
    mean_patch: np.ndarray | None = None  # of a site's good images
    use_faiss: bool = True
    group_pattern: re.Pattern[str] | None = None  # finds an image's part or lot in its path
    reference: Reference | None = None
    onnx: Path | None = None  # a bundle's backbone, which needs no torch
    onnx_sha256: str = ""

    @cached_property
    def embedder(self) -> Embedder:
        weights = find_weights(self.features.backbone, self.weights)
        if not self.onnx or weights.parent != self.onnx.absolute().parent:  # a bundle's own may never be read
            check_weights(weights, self.features)
        require(
            not self.onnx or file_digest(self.onnx) == self.onnx_sha256,
            f"{self.onnx}: is damaged, or not the backbone that {MODEL_FILE} describes",
        )
        device = pick_device(self.device, self.features.precision)
        embedder = Embedder(self.features, weights, device, onnx=self.onnx)
        return _BACKBONES.setdefault((self.features, device, self.onnx_sha256 if self.onnx else ""), embedder)

    @cached_property
    def search(self) -> Search:
        return Search.best(pick_device(self.device, self.features.precision), self.use_faiss)

    @property
    def shared(self) -> Model:
        """The model without a site's own bank."""
        return self.model.shared_and_own()[0]

    @property
    def own(self) -> Model | None:
        """A site's own bank, where it keeps one beside the shared model."""
        return self.model.shared_and_own()[1]

    @cached_property
    def _judge(self) -> Judge:
        return self.model.judge(self.search)

    @cached_property
    def _probe_scores_here(self) -> list[float]:
        return score_probes(lambda patches: self._judge(patches).grid, self.embedder.probes(), self.model.speck_steps)

    @cached_property
    def _score_factor(self) -> float:
        factor = score_factor(self.probe_scores, self._probe_scores_here) if self.probe_scores else 1.0
        if factor != 1:
            log.warning("this machine scores %.3f times as high as the model's own did, which is corrected", factor)
        return factor

    def on_this_machine(self) -> "Detector":
        """The model whose threshold fits this machine's uncorrected scores, as any work on its arrays needs."""
        if self.threshold is None or self._score_factor == 1:
            return self
        return replace(self, threshold=self.threshold * self._score_factor, probe_scores=self._probe_scores_here)

    def having_learned(self, good: Sequence[Photo], defective: Sequence[Photo] = ()) -> "Detector":
        """The model that knows that it has learned from these photos too."""
        return replace(
            self,
            trained_on=[*self.trained_on, *(photo.sha256 for photo in good)],
            taught_by=[*self.taught_by, *(photo.sha256 for photo in defective)],
            seen_pixels=[*self.seen_pixels, *(photo.pixels for photo in (*good, *defective))],
        )

    def having_seen(self, photos: Sequence[Photo]) -> "Detector":
        """The model that knows that these photos cannot test it, although they are not in its bank."""
        return replace(self, seen_pixels=[*self.seen_pixels, *(photo.pixels for photo in photos)])

    @cached_property
    def _learned(self) -> set[str]:
        return {*self.trained_on, *self.taught_by, *self.seen_pixels} - {""}

    def has_learned(self, photo: Photo) -> bool:
        return photo.sha256 in self._learned or photo.pixels in self._learned

    def misfit(self, size: tuple[int, int]) -> str:
        """Why a frame of that size cannot be judged, if it cannot."""
        return self.reference.misfit(size) if self.reference else ""

    def with_threshold(self, threshold: Threshold) -> "Detector":
        return replace(
            self, threshold=threshold.value, threshold_note=threshold.note, false_alarms=threshold.false_alarms
        )

    def holding_site_data(self, **changes: Any) -> "Detector":
        """The model with changes that come of one site's images, which a private model then has to warn of."""
        return replace(
            self, notes=list(dict.fromkeys([*self.notes, *([SITE_DATA] if self.private else [])])), **changes
        )

    def warm_up(self) -> None:
        """Load and check the backbone now, not at the first image."""
        if self.probe_scores:
            self.on_this_machine()
        else:
            self.predict(Image.new("RGB", self.features.size))

    def checked(self, picture: Image.Image) -> Image.Image:
        """Says once that a picture looks shallower than this model reads it."""
        note = shallow_note(peak_of(picture), self.features.bit_depth)
        if note and not vars(self).get("_warned"):
            vars(self)["_warned"] = True
            log.warning("an image's %s", note)
        return picture

    def read(self, frame: Frame) -> Image.Image:
        return self.checked(as_picture(frame, self.features.bit_depth))

    @cached_property
    def part_finder(self) -> Template | None:
        return None if self.template is None else Template(self.template, self.ignore)

    def view(self, picture: Image.Image) -> View:
        pose = self.part_finder.locate(picture) if self.part_finder else None
        error = self.misfit(picture.size) or (pose.error if pose else "")
        return View(blanked(pose.cut_out(picture) if pose else picture, self.ignore), picture.size, pose, error)

    def patches(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """What the model scores of these views' pictures."""
        pairs = zip(self.embedder.embed(map(self.embedder.prepare, pictures)), pictures, strict=True)
        return [with_contrasts(patches, picture, self.model.speck_steps) for patches, picture in pairs]

    def from_patches(
        self, patches: np.ndarray, size: tuple[int, int], pose: Pose | None = None, error: str = ""
    ) -> Prediction:
        judgement = self._judge(patches)
        grid = judgement.grid / np.float32(self._score_factor)
        require(np.isfinite(grid).all(), f"the {self.kind} model gave a score that is NaN or infinite")
        prediction = Prediction.of(self.model, grid, self.features.size, size, self.ignore, pose)
        prediction = replace(prediction, threshold=self.threshold, error=error, mm_per_pixel=self.mm_per_pixel)
        if error or not prediction.is_defective:
            return prediction
        return replace(prediction, rejected_by=judgement.score_name, kind=judgement.kind)

    def from_views(self, views: Sequence[View]) -> list[Prediction]:
        pairs = zip(self.patches([view.picture for view in views]), views, strict=True)
        return [self.from_patches(patches, view.frame_size, view.pose, view.error) for patches, view in pairs]

    def predict(self, image: Frame) -> Prediction:
        """Score a file, a Pillow image, or an array `[height, width]` or `[height, width, channels]` in RGB order.

        An array holds uint8, uint16, or floats from 0 to 1. The map has the image's own size.
        """
        return self.predict_batch([image])[0]

    def predict_batch(self, images: Iterable[Frame]) -> list[Prediction]:
        """Score several images, which may differ in size; or a stack `[n, height, width, channels]`."""
        require(not isinstance(images, str | PathLike | Image.Image), "predict_batch takes several images; use predict")
        require(not isinstance(images, np.ndarray) or images.ndim == 4, "a stack must be [n, height, width, channels]")
        frames = iter(images)
        found = []
        while views := [self.view(self.read(frame)) for frame in islice(frames, self.embedder.batch_size)]:
            found += self.from_views(views)
        return found

    def _bundle(self, folder: Path) -> str:
        """Returns the hash of the backbone in ONNX."""
        copy_file(self.embedder.weights, folder / WEIGHTS_FILE)
        try:
            graph = self.embedder.graph()
        except FedRobustError as error:
            log.warning("this bundle needs torch: %s", error)
            return ""
        with atomic(folder / ONNX_FILE) as target:
            target.write(graph)
        return file_digest(folder / ONNX_FILE)

    def save(self, folder: str | PathLike[str], *, bundle: bool = False) -> None:
        """With `bundle` the backbone goes into the folder too, and it then works with no network and no torch."""
        fields = {name: getattr(self, name) for name in Description.model_fields}
        fields["weights"] = self.weights.absolute() if self.weights and not bundle else None
        others = {name: array for name in _PLAIN_ARRAYS if (array := getattr(self, name)) is not None}
        others |= {_REFERENCE + name: array for name, array in (vars(self.reference) if self.reference else {}).items()}
        with staging(Path(folder)) as staged:
            if bundle:
                fields["onnx_sha256"] = self._bundle(staged)
            write_model(staged, Description(**fields), self.model.dump(), others)


def load_stored(folder: Path, weights: Path | None = None, device: str = "auto") -> Detector:
    """The model in the folder's own files. Of a run's category, that is the shared part."""
    stored, arrays, others = read_model(folder)
    try:
        seen = {name.removeprefix(_REFERENCE): array for name, array in others.items() if name.startswith(_REFERENCE)}
        reference = Reference(**seen) if seen else None
        ignore = others.get("ignore")
        model = load_stored_model(stored.kind, arrays)
        require(ignore is None or (ignore.dtype == bool and ignore.ndim == 2 and ignore.size), "its mask is no image")
        if "template" in others:
            Template(others["template"], ignore)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise FedRobustError(f"{folder / BANK_FILE}: cannot be opened as {MODEL_FILE} describes it: {error}") from error
    local = next((file for file in (folder / WEIGHTS_FILE, stored.weights) if file and os.path.isfile(file)), None)  # noqa: PTH113
    fields: dict[str, Any] = dict(stored) | {"weights": weights or local}
    fields["onnx"] = folder / ONNX_FILE if stored.onnx_sha256 and (folder / ONNX_FILE).is_file() else None
    fields |= {name: others.get(name) for name in _PLAIN_ARRAYS}
    return Detector(model=model, device=device, reference=reference, **fields)
