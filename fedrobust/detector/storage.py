"""A model's files. docs/run-folder.md describes them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from fedrobust.core.errors import require
from fedrobust.core.files import read_arrays, read_versioned, write_arrays, write_json
from fedrobust.core.folder import claim, flush_files, publish, refuse_finished, settle
from fedrobust.core.hashing import file_digest
from fedrobust.core.schema import Record, validate
from fedrobust.features.spec import FeatureSpec
from fedrobust.models.base import Arrays
from fedrobust.models.false_alarms import FalseAlarms

FORMAT_VERSION = 3
MODEL_FILE = "model.json"
SITES = "sites"  # in a run's category: the folder of the sites' own models
BANK_FILE = "global_memory_bank.npz"
# A bundle has these too.
WEIGHTS_FILE = "backbone.safetensors"
ONNX_FILE = "backbone.onnx"
FILES = (MODEL_FILE, BANK_FILE, WEIGHTS_FILE, ONNX_FILE)
_STORED_AS = {
    "bank": "features",
    "sites": "sites",
    "matrix": "matrix",
    "own_bank": "own_features",
    "own_sites": "own_sites",
}
_PREFIX = "model_"  # of a kind's other arrays


class Description(Record):
    category: str
    kind: str
    private: bool
    features: FeatureSpec
    weights: Path | None
    onnx_sha256: str = ""
    threshold: float | None
    notes: list[str]
    threshold_note: str
    false_alarms: FalseAlarms | None = None
    frame_size: tuple[PositiveInt, PositiveInt] | None
    mm_per_pixel: PositiveFloat | None = None
    trained_on: list[str]
    taught_by: list[str] = []  # noqa: RUF012 (pydantic copies it)
    tuned_on: list[str] = []  # noqa: RUF012
    seen_pixels: list[str] = []  # noqa: RUF012
    suspects: list[str] = []  # noqa: RUF012
    probe_scores: list[float] = []  # noqa: RUF012
    site_models: list[str] = []  # noqa: RUF012
    use_faiss: bool = True
    group_pattern: re.Pattern[str] | None = None


def write_model(folder: Path, description: Description, model: Arrays, others: Arrays) -> None:
    """`others` are the arrays that do not depend on the kind of model, such as the ignore mask."""
    arrays: dict[str, Any] = {_STORED_AS.get(name, _PREFIX + name): array for name, array in model.items()}
    if "bank" in model:
        arrays["feature_dim"] = model["bank"].shape[-1]
    write_arrays(folder / BANK_FILE, arrays | others)
    stamp = {"format_version": FORMAT_VERSION, "bank_sha256": file_digest(folder / BANK_FILE)}
    write_json(folder / MODEL_FILE, description.model_dump(mode="json") | stamp)


def _from_format_1(content: dict[str, Any], model: Arrays) -> None:
    """Migrate format 1, which named no method. A linear map meant a Gaussian, and a map or a clip meant privacy."""
    for name in ("quorum", "consensus", "neighbors", "clip"):
        value = content.pop(name, None)
        if value is not None:
            model[name] = np.array(value, object)
    content["kind"] = "gaussian" if "matrix" in model else "patchcore"
    content["private"] = "matrix" in model or "clip" in model


def read_model(folder: Path) -> tuple[Description, Arrays, Arrays]:
    """The description, the model's arrays and all arrays by their stored names, of this release or an earlier one."""
    settle(folder)
    inside = ", ".join(str(path.parent) for path in sorted(folder.glob(f"*/{MODEL_FILE}")))
    require(
        (folder / MODEL_FILE).exists(),
        f"{folder}: holds no {MODEL_FILE}" + (f"; the models in it are {inside}" if inside else ""),
    )
    content = read_versioned(folder / MODEL_FILE, FORMAT_VERSION)
    path = folder / BANK_FILE
    require(path.is_file(), f"{path}: is missing")
    sha256 = content.pop("bank_sha256", None)
    require(file_digest(path) == sha256, f"{path}: is damaged, or not the bank that {MODEL_FILE} describes")
    arrays = read_arrays(path)
    model = {name: arrays[stored] for name, stored in _STORED_AS.items() if stored in arrays}
    model |= {name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)}
    if content.pop("format_version") == 1:
        _from_format_1(content, model)
    return validate(Description, content, folder / MODEL_FILE), model, arrays


def model_version(folder: Path) -> str:
    """The start of the description's hash. That holds the hash of the arrays, so any change gives another version."""
    return file_digest(folder / MODEL_FILE)[:12]


@contextmanager
def new_model_folder(source: Path, target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a folder to save in, whose files then move to `target`."""
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    refuse_finished([target / name for name in FILES], overwrite)
    with claim(target) as scratch:
        yield scratch / "staged"
        publish(scratch / "staged", target, FILES)
        flush_files(target)
