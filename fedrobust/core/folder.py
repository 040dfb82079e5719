"""An output folder that one run owns at a time, and in which nothing finished is lost."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedrobust.core.errors import FedRobustError, require

SHARE, PRIVACY_REPORT = "share", "privacy_report.json"  # the folder that a guarantee covers, and its mark
_SCRATCH = ".partial"
INCOMING = ".incoming"  # finished files on their way into place
_STALE = ".stale"  # within it: an empty file for each old one that is to go


def refuse_finished(markers: Iterable[Path], overwrite: bool) -> None:
    for marker in markers:
        require(
            overwrite or not marker.exists(),
            f"{marker}: already holds finished work; choose another --output_dir, or pass --overwrite",
        )


def refuse_shared(folder: Path) -> None:
    for each in (folder.resolve(), *folder.resolve().parents):
        require(
            not (each.name == SHARE and (each / PRIVACY_REPORT).exists()),
            f"{each}: may hold only what the privacy guarantee covers; work on a copy, and write elsewhere",
        )


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock `folder` and yield an empty scratch folder in it, which is removed afterwards."""
    require(folder.is_dir() or not folder.exists(), f"{folder}: the output folder is a file")
    refuse_shared(folder)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = (folder / _SCRATCH).absolute()
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FedRobustError(f"{folder}: another run is writing to this folder") from None
    try:
        for incoming in [*folder.glob(INCOMING), *folder.glob(f"*/{INCOMING}")]:  # what a killed run left
            _settle(incoming)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _settle(incoming: Path) -> None:
    """Can be cut off anywhere, and done again."""
    for marker in list(incoming.glob(f"{_STALE}/*")):
        _remove(incoming.parent / marker.name)
    _remove(incoming / _STALE)
    for path in list(incoming.iterdir()):
        _remove(incoming.parent / path.name)
        path.rename(incoming.parent / path.name)
    incoming.rmdir()


def publish(staged: Path, target: Path, owned: Iterable[str]) -> None:
    """Move finished files into place. Of what was there, only entries with an `owned` name go.

    One rename commits it: before that the old files are whole, and after it the next `claim` finishes the move.
    """
    target.mkdir(parents=True, exist_ok=True)
    (staged / _STALE).mkdir()
    for name in owned:
        (staged / _STALE / name).touch()
    _settle(staged.rename(target / INCOMING))
