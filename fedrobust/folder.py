"""An output folder that one run owns at a time, and in which nothing finished is lost."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedrobust.errors import FedRobustError, require

_SCRATCH = ".partial"


def refuse_finished(markers: Iterable[Path], overwrite: bool) -> None:
    for marker in markers:
        require(
            overwrite or not marker.exists(),
            f"{marker}: already holds finished work; choose another --output_dir, or pass --overwrite",
        )


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock `folder` and yield an empty scratch folder in it, which is removed afterwards."""
    require(folder.is_dir() or not folder.exists(), f"{folder}: the output folder is a file")
    folder.mkdir(parents=True, exist_ok=True)
    scratch = (folder / _SCRATCH).absolute()
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FedRobustError(f"{folder}: another run is writing to this folder") from None
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed run left
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def publish(staged: Path, target: Path, owned: Iterable[str]) -> None:
    """Move finished files into place. Of what was there, only entries with an `owned` name go."""
    target.mkdir(parents=True, exist_ok=True)
    replaced = staged.with_name(f"{staged.name}.replaced")
    replaced.mkdir()
    new = sorted(path.name for path in staged.iterdir())
    for name in {*owned, *new}:
        if (target / name).exists():
            (target / name).rename(replaced / name)
    for name in new:
        (staged / name).rename(target / name)
    shutil.rmtree(replaced)
