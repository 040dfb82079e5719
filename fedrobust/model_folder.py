"""Where a model that was made from another one goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedrobust.detector import BANK_FILE, MODEL_FILE, WEIGHTS_FILE
from fedrobust.errors import require
from fedrobust.folder import claim, publish, refuse_finished

_FILES = (MODEL_FILE, BANK_FILE, WEIGHTS_FILE)


@contextmanager
def new_model_folder(source: Path, target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a folder to save in, whose files then move to `target`."""
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    refuse_finished([target / name for name in _FILES], overwrite)
    with claim(target) as scratch:
        yield scratch / "staged"
        publish(scratch / "staged", target, _FILES)
