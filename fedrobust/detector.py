"""A finished model: saving it, loading it, and scoring images with it. Needs neither Flower nor Ray."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fedrobust.bank.memory import MemoryBank, Scorer, with_own
from fedrobust.bank.search import Search
from fedrobust.data.ignore import blanked
from fedrobust.data.images import Frame, as_picture
from fedrobust.devices import pick_device
from fedrobust.errors import FedRobustError, require
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.features.embedder import Embedder
from fedrobust.features.spec import FeatureSpec
from fedrobust.features.weights import find_weights
from fedrobust.files import atomic, read_arrays, read_versioned, write_arrays, write_json
from fedrobust.folder import INCOMING
from fedrobust.hashing import file_digest
from fedrobust.prediction import Prediction
from fedrobust.schema import Record, validate

FORMAT_VERSION = 1
MODEL_FILE = "model.json"
BANK_FILE = "global_memory_bank.npz"
WEIGHTS_FILE = "backbone.safetensors"
SITE_DATA = "holds what this site's own images gave, which no privacy guarantee covers: keep it at the site"


class _Stored(Record):
    format_version: int
    category: str
    features: FeatureSpec
    weights: Path | None
    threshold: float | None
    quorum: NonNegativeInt | None
    consensus: NonNegativeInt | None
    neighbors: PositiveInt
    clip: PositiveFloat | None
    notes: list[str]
    threshold_note: str
    bank_sha256: str
    frame_size: tuple[PositiveInt, PositiveInt] | None
    trained_on: list[str]


@dataclass(frozen=True, eq=False)
class Detector:
    """One category's model, from `load_model`. docs/api.md says which members are public."""

    category: str
    features: FeatureSpec
    bank: MemoryBank
    threshold: float | None
    own: MemoryBank | None = None  # a site's own rows, where it keeps them beside the shared bank
    weights: Path | None = None
    notes: list[str] = field(default_factory=list)
    threshold_note: str = ""  # what the threshold cannot promise
    device: str = "auto"
    ignore: np.ndarray | None = None
    frame_size: tuple[int, int] | None = None  # that of most training images
    trained_on: list[str] = field(default_factory=list)  # SHA-256 of a site's own bank images

    @cached_property
    def embedder(self) -> Embedder:
        weights = find_weights(self.features.backbone, self.weights)
        require(
            file_digest(weights) == self.features.weights_sha256,
            f"{weights}: not the {self.features.backbone} weights that this model was built with "
            f"(SHA-256 {self.features.weights_sha256})",
        )
        return Embedder(self.features, weights, pick_device(self.device))

    @property
    def banks(self) -> list[MemoryBank]:
        return [bank for bank in (self.bank, self.own) if bank]

    @cached_property
    def _scorers(self) -> list[Scorer]:
        return [bank.scorer(Search.best(self.embedder.device)) for bank in self.banks]

    def warm_up(self) -> None:
        """Load and check the backbone now, not at the first image."""
        self.predict(Image.new("RGB", self.features.size))

    def patches(self, pictures: list[Image.Image]) -> list[np.ndarray]:
        return list(self.embedder.embed(self.embedder.prepare(blanked(picture, self.ignore)) for picture in pictures))

    def from_patches(self, patches: np.ndarray, size: tuple[int, int]) -> Prediction:
        require(patches.shape[2] == self.bank.input_dim, "the model's bank does not fit its backbone's features")
        grid = reduce(with_own, [score(patches) for score in self._scorers])
        return Prediction(heat_map(grid, self.features.size, size, self.ignore), self.threshold)

    def predict(self, image: Frame) -> Prediction:
        """Score a file, a Pillow image, or an array `[height, width]` or `[height, width, channels]` in RGB order.

        An array holds uint8, uint16, or floats from 0 to 1. The map has the image's own size.
        """
        return self.predict_batch([image])[0]

    def predict_batch(self, images: Iterable[Frame]) -> list[Prediction]:
        """Score several images, which may differ in size; or a stack `[n, height, width, channels]`."""
        require(not isinstance(images, str | PathLike | Image.Image), "predict_batch takes several images; use predict")
        require(not isinstance(images, np.ndarray) or images.ndim == 4, "a stack must be [n, height, width, channels]")
        frames, found = iter(images), []
        while pictures := [as_picture(frame) for frame in islice(frames, self.embedder.batch_size)]:
            found += [self.from_patches(rows, p.size) for rows, p in zip(self.patches(pictures), pictures, strict=True)]
        return found

    def save(self, folder: str | PathLike[str], *, bundle: bool = False) -> None:
        """With `bundle` the backbone's weights go into the folder too, and it then works with no network."""
        folder, bank = Path(folder), self.bank
        arrays = {"features": bank.rows, "feature_dim": bank.rows.shape[1], "sites": bank.sites}
        if bank.matrix is not None:
            arrays["matrix"] = bank.matrix
        if self.own:
            arrays |= {"own_features": self.own.rows, "own_sites": self.own.sites}
        if self.ignore is not None:
            arrays["ignore"] = self.ignore
        if bundle:
            with self.embedder.weights.open("rb") as source, atomic(folder / WEIGHTS_FILE) as target:
                shutil.copyfileobj(source, target)
        write_arrays(folder / BANK_FILE, arrays)
        stored = _Stored(
            format_version=FORMAT_VERSION,
            category=self.category,
            features=self.features,
            weights=self.weights.absolute() if self.weights and not bundle else None,
            threshold=self.threshold,
            quorum=bank.quorum,
            consensus=bank.consensus,
            neighbors=bank.neighbors,
            clip=bank.clip,
            notes=self.notes,
            threshold_note=self.threshold_note,
            bank_sha256=file_digest(folder / BANK_FILE),
            frame_size=self.frame_size,
            trained_on=self.trained_on,
        )
        write_json(folder / MODEL_FILE, stored.model_dump(mode="json"))


def load_model(
    folder: str | PathLike[str], *, weights: str | PathLike[str] | None = None, device: str = "auto"
) -> Detector:
    """Open the model in `RUN/CATEGORY`, or a site's in `RUN/CATEGORY/sites/NAME`.

    `weights` is the backbone's file, for a machine with no network and a model that is not bundled.
    """
    folder = Path(folder).expanduser()
    require(not (folder / INCOMING).exists(), f"{folder}: its writing was cut off; run the command that made it again")
    inside = ", ".join(str(path.parent) for path in sorted(folder.glob(f"*/{MODEL_FILE}")))
    require(
        (folder / MODEL_FILE).exists(),
        f"{folder}: holds no {MODEL_FILE}" + (f"; the models in it are {inside}" if inside else ""),
    )
    stored = validate(_Stored, read_versioned(folder / MODEL_FILE, FORMAT_VERSION), folder / MODEL_FILE)
    path = folder / BANK_FILE
    require(path.is_file(), f"{path}: is missing")
    require(file_digest(path) == stored.bank_sha256, f"{path}: is damaged, or not the bank that {MODEL_FILE} describes")
    arrays = read_arrays(path)

    def read(prefix: str, quorum: int | None = None, consensus: int | None = None) -> MemoryBank:
        rows, sites = arrays[f"{prefix}features"].astype(np.float32), arrays[f"{prefix}sites"]
        return MemoryBank(rows, sites, quorum, stored.neighbors, arrays.get("matrix"), stored.clip, consensus)

    try:
        bank, own = read("", stored.quorum, stored.consensus), read("own_") if "own_features" in arrays else None
        ignore = arrays.get("ignore")
        require(not own or own.input_dim == bank.input_dim, "its two banks differ in width")
        require(ignore is None or (ignore.dtype == bool and ignore.ndim == 2 and ignore.size), "its mask is no image")
    except (ValueError, KeyError, TypeError) as error:
        raise FedRobustError(f"{path}: is not a bank: {error}") from error
    local = next((file for file in (folder / WEIGHTS_FILE, stored.weights) if file and os.path.isfile(file)), None)  # noqa: PTH113
    return Detector(
        stored.category,
        stored.features,
        bank,
        stored.threshold,
        own,
        weights=Path(weights).expanduser() if weights else local,
        notes=stored.notes,
        threshold_note=stored.threshold_note,
        device=device,
        ignore=ignore,
        frame_size=stored.frame_size,
        trained_on=stored.trained_on,
    )
