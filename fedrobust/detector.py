"""A finished model: saving it, loading it, and scoring images with it. Needs neither Flower nor Ray."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fedrobust.bank.memory import MemoryBank, Scorer, with_own
from fedrobust.bank.search import Search
from fedrobust.data.images import read_image, to_rgb
from fedrobust.errors import FedRobustError, require
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.features.embedder import Embedder, pick_device
from fedrobust.features.spec import FeatureSpec
from fedrobust.features.weights import find_weights
from fedrobust.files import read_arrays, read_versioned, write_arrays, write_json
from fedrobust.hashing import file_digest
from fedrobust.schema import Record, validate

FORMAT_VERSION = 1
MODEL_FILE = "model.json"
BANK_FILE = "global_memory_bank.npz"


@dataclass(frozen=True)
class Prediction:
    """`score` is the maximum of `anomaly_map`. `is_defective` is None if the model has no threshold."""

    score: float
    is_defective: bool | None
    anomaly_map: np.ndarray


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
    bank_sha256: str


@dataclass(frozen=True, eq=False)
class Detector:
    """One category's model. `own` holds a site's own rows, where it keeps them beside the shared bank."""

    category: str
    features: FeatureSpec
    bank: MemoryBank
    threshold: float | None
    own: MemoryBank | None = None
    weights: Path | None = None
    notes: list[str] = field(default_factory=list)
    device: str = "auto"

    @cached_property
    def _engine(self) -> tuple[Embedder, list[Scorer]]:
        weights = find_weights(self.features.backbone, self.weights)
        require(
            file_digest(weights) == self.features.weights_sha256,
            f"{weights}: not the {self.features.backbone} weights that this model was built with "
            f"(SHA-256 {self.features.weights_sha256})",
        )
        device = pick_device(self.device)
        banks = [bank for bank in (self.bank, self.own) if bank]
        return Embedder(self.features, weights, device), [bank.scorer(Search.best(device)) for bank in banks]

    def warm_up(self) -> None:
        """Load and check the backbone now, not at the first image."""
        self.predict(Image.new("RGB", self.features.size))

    def predict(self, image: str | PathLike[str] | Image.Image) -> Prediction:
        """Score an image file or a Pillow image. The map has the image's own size."""
        if isinstance(image, Image.Image):
            picture = to_rgb(ImageOps.exif_transpose(image))
        else:
            picture = read_image(Path(image).expanduser())
        embedder, scorers = self._engine
        patches = next(embedder.embed([embedder.prepare(picture)]))
        require(patches.shape[2] == self.bank.input_dim, "the model's bank does not fit its backbone's features")
        scores = heat_map(reduce(with_own, [score(patches) for score in scorers]), self.features.size, picture.size)
        peak = float(scores.max())
        return Prediction(peak, None if self.threshold is None else peak > self.threshold, scores)

    def save(self, folder: str | PathLike[str]) -> None:
        folder, bank = Path(folder), self.bank
        arrays = {"features": bank.rows, "feature_dim": bank.rows.shape[1], "sites": bank.sites}
        if bank.matrix is not None:
            arrays["matrix"] = bank.matrix
        if self.own:
            arrays |= {"own_features": self.own.rows, "own_sites": self.own.sites}
        write_arrays(folder / BANK_FILE, arrays)
        stored = _Stored(
            format_version=FORMAT_VERSION,
            category=self.category,
            features=self.features,
            weights=self.weights and self.weights.absolute(),
            threshold=self.threshold,
            quorum=bank.quorum,
            consensus=bank.consensus,
            neighbors=bank.neighbors,
            clip=bank.clip,
            notes=self.notes,
            bank_sha256=file_digest(folder / BANK_FILE),
        )
        write_json(folder / MODEL_FILE, stored.model_dump(mode="json"))


def load_model(
    folder: str | PathLike[str], *, weights: str | PathLike[str] | None = None, device: str = "auto"
) -> Detector:
    """Open the model in `RUN/CATEGORY`. `weights` is the backbone's file, for a machine with no network."""
    folder = Path(folder).expanduser()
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
    except (ValueError, KeyError) as error:
        raise FedRobustError(f"{path}: is not a bank: {error}") from error
    recorded = stored.weights if stored.weights and stored.weights.is_file() else None
    local = Path(weights).expanduser() if weights else recorded
    return Detector(stored.category, stored.features, bank, stored.threshold, own, local, stored.notes, device)
