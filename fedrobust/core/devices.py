"""Choosing between the CPU and a GPU, and what to say when the GPU is full."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedrobust.core.errors import FedRobustError, require


def pick_device(device: str) -> str:
    """`auto`, `cpu` or `cuda`, as `cpu` or `cuda`."""
    require(device in ("auto", "cpu", "cuda"), f"unknown device {device!r}; valid choices: auto, cpu, cuda")
    if device == "cpu":
        return device
    import torch

    require(device == "auto" or torch.cuda.is_available(), "device: cuda was asked for, but torch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def memory_for(work: str, setting: str) -> Iterator[None]:
    """Turns torch's and faiss's out-of-memory errors into one that names the setting to lower."""
    try:
        yield
    except RuntimeError as error:
        full = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
        if not isinstance(error, full) and "out of memory" not in str(error):
            raise
        raise FedRobustError(
            f"the GPU ran out of memory for {work}: lower {setting}, or training.ray_workers so fewer sites share it"
        ) from error
