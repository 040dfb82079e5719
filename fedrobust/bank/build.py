"""A bank from any number of images, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from fedrobust.bank.coreset import farthest_first, projection
from fedrobust.bank.rows import RowsOnDisk

_BYTES_IN_MEMORY = 2**28


def build_bank(
    patches: Iterable[np.ndarray],
    reread: Callable[[int], np.ndarray],
    k: int,
    seed: int,
    *,
    start: np.ndarray | None = None,
    radius: float | None = None,
    scratch: Path | None = None,
    advance: Callable[[int], None] = lambda steps: None,
    device: str = "cpu",
) -> np.ndarray:
    """Up to `k` patch rows in farthest-first order, chosen on a random projection.

    Args:
        patches: Each image's `[rows, d]` features. Only their projection is kept, on disk if large.
        reread: Gives image `i` again, as the rows that the bank is to hold for its patches.
        start: A bank to continue from.
        radius: Stop when no patch is farther than this from the bank, in the projection.
    """
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder) / "projected"
        offsets = [0]
        with path.open("wb") as file:
            for image in patches:
                if len(offsets) == 1:
                    matrix = projection(image.shape[1], seed)
                file.write((image @ matrix).data)
                offsets.append(offsets[-1] + len(image))
        shape = (offsets[-1], matrix.shape[1])
        small = path.stat().st_size <= _BYTES_IN_MEMORY
        rows = np.fromfile(path, np.float32).reshape(shape) if small else RowsOnDisk(path, shape)
        picks = farthest_first(rows, k, None if start is None else start @ matrix, radius, advance, device)
    bank = np.empty((len(picks), reread(0).shape[1]), np.float32)
    owners = np.searchsorted(offsets, picks, side="right") - 1
    for owner in np.unique(owners):
        bank[owners == owner] = reread(int(owner))[picks[owners == owner] - offsets[owner]]
    return bank
