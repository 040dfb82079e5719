"""The versioned JSON files of a coordinator's or a site's folder, and the lock that says that it is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_versioned, write_json
from fedrobust.core.schema import Record, validate

FORMAT_VERSION = 1
_LOCK = ".running"


class Stored(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        return validate(cls, read_versioned(path, FORMAT_VERSION), path)

    def write(self, path: Path) -> Self:
        write_json(path, self.model_dump(mode="json"), durable=True)
        return self


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def make_private(folder: Path, marker: str) -> None:
    """It holds keys, and whoever can write to a coordinator's can start a round."""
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
