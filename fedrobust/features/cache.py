"""Arrays on disk under the hash of what they were computed from, shared by all processes of a run."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fedrobust.core.files import atomic


@dataclass(frozen=True)
class ArrayCache:
    folder: Path

    def path(self, key: str) -> Path:
        # Not .npy: NumPy parses its headers with `ast`, which early Python 3.11 cannot do in two threads at once.
        return self.folder / f"{key}.safetensors"

    def get(self, key: str) -> np.ndarray | None:
        """None if it is missing, or damaged and now removed."""
        try:
            array = load_file(self.path(key))["array"]
            os.utime(self.path(key))
        except FileNotFoundError:
            return None
        except (SafetensorError, KeyError):
            self.path(key).unlink(missing_ok=True)
            return None
        return array

    def put(self, key: str, array: np.ndarray, durable: bool = False) -> None:
        with atomic(self.path(key), durable) as file:
            file.write(save({"array": np.ascontiguousarray(array)}))

    def fetch(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        array = self.get(key)
        if array is None:
            array = compute()
            self.put(key, array)
        return array

    def trim(self, limit_bytes: float) -> None:
        """Delete the arrays that were used longest ago until the rest fit."""
        entries = []
        for path in self.folder.glob("?" * 64 + ".safetensors"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            limit_bytes -= size
            if limit_bytes < 0:
                path.unlink(missing_ok=True)
