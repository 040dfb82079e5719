"""Arrays on disk under the hash of what they were computed from, shared by all processes of a run."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedrobust.files import atomic


@dataclass(frozen=True)
class ArrayCache:
    folder: Path

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.npy"

    def get(self, key: str) -> np.ndarray | None:
        """The array, mapped read-only; None if it is missing, or damaged and now removed."""
        try:
            array = np.load(self.path(key), mmap_mode="r")
            os.utime(self.path(key))
        except FileNotFoundError:
            return None
        except (ValueError, EOFError):
            self.path(key).unlink(missing_ok=True)
            return None
        return np.asarray(array)

    def put(self, key: str, array: np.ndarray) -> None:
        with atomic(self.path(key)) as file:
            np.save(file, array)

    def fetch(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        array = self.get(key)
        if array is None:
            array = compute()
            self.put(key, array)
        return array

    def trim(self, limit_bytes: float) -> None:
        """Delete the arrays that were used longest ago until the rest fit."""
        entries = []
        for path in self.folder.glob("*.npy"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            limit_bytes -= size
            if limit_bytes < 0:
                path.unlink(missing_ok=True)
