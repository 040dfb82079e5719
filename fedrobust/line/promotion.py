"""Replaces the model in a line's folder, and puts the earlier one back.

`previous/<version>` holds the model that this version replaced, so a model that came another way has none.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.files import atomic
from fedrobust.core.folder import flush_files, publish
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_model
from fedrobust.detector.storage import BANK_FILE, MODEL_FILE, WEIGHTS_FILE, model_version

_PREVIOUS = "previous"


def _copy(source: Path, target: Path) -> None:
    for name in (BANK_FILE, MODEL_FILE):
        with (source / name).open("rb") as old, atomic(target / name, durable=True) as new:
            shutil.copyfileobj(old, new)


def promote(model: Detector, folder: Path, scratch: Path) -> None:
    staged, bundled = scratch / "staged", (folder / WEIGHTS_FILE).exists()
    replace(model, weights=None if bundled else model.weights).save(staged)
    _copy(folder, folder / _PREVIOUS / model_version(staged))
    publish(staged, folder)
    flush_files(folder)  # a bundle's backbone stays as it is


def roll_back(folder: Path, scratch: Path) -> None:
    earlier = folder / _PREVIOUS / model_version(folder)
    require(
        earlier.is_dir(),
        f"{folder}: its model did not come from 'feedback learn' or a round, so there is none to go back to",
    )
    load_model(earlier)
    _copy(earlier, scratch / "staged")
    publish(scratch / "staged", folder)
    shutil.rmtree(earlier)
