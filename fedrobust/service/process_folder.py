"""The folder of a coordinator's or a site's process: who may read it, and the lock that says that it is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedrobust.core.errors import FedRobustError, require

_LOCK = ".running"


def make_private(folder: Path, marker: str) -> None:
    """Close the folder to other accounts. It holds keys, and whoever can write to it can start a round."""
    require(folder.is_dir() or not folder.exists(), f"{folder}: is a file")
    folder.mkdir(parents=True, exist_ok=True)
    ours = (folder / marker).exists() or (folder / _LOCK).exists()
    require(ours or not any(folder.iterdir()), f"{folder}: holds other files; give a new or empty folder")
    folder.chmod(0o700)


@contextmanager
def running(folder: Path) -> Iterator[None]:
    (folder / _LOCK).touch()
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=1)
    except Timeout:
        raise FedRobustError(f"{folder}: is in use by a process that is still running") from None
    with lock:
        yield


def is_running(folder: Path) -> bool:
    try:
        with FileLock(folder / _LOCK).acquire(timeout=0.1):
            return False
    except Timeout:
        return True
