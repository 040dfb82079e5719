"""Choosing between the CPU and a GPU, and what to say when memory is full."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from fedrobust.core.errors import FedRobustError, require

_GPU_FILES = [Path("/dev", name) for name in ("nvidiactl", "dxg", "kfd")]  # of NVIDIA's driver, WSL's and AMD's
_GPU_FULL = "out of memory"
_HOST_FULL = re.compile(r"(can't|cannot|failed to) allocate|bad_alloc|not enough memory", re.IGNORECASE)


def pick_device(device: str, precision: str = "float32") -> str:
    """`auto`, `cpu` or `cuda`, as `cpu` or `cuda`. A GPU can only imitate `int8`, so `auto` keeps that on the CPU."""
    require(device in ("auto", "cpu", "cuda"), f"unknown device {device!r}; valid choices: auto, cpu, cuda")
    # Importing torch takes seconds, and a line may not have it.
    possible = sys.modules.get("torch") or (any(path.exists() for path in _GPU_FILES) and find_spec("torch"))
    if device == "cpu" or (device == "auto" and (precision == "int8" or not possible)):
        return "cpu"
    require(find_spec("torch"), "device: cuda needs torch, which is not installed")
    import torch

    require(device == "auto" or torch.cuda.is_available(), "device: cuda was asked for, but torch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def memory_for(work: str, setting: str) -> Iterator[None]:
    """Turns the libraries' out-of-memory errors into one that names the setting to lower."""
    try:
        yield
    except FedRobustError:
        raise
    except Exception as error:  # ONNX Runtime's are of no narrower class
        on_gpu = isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())) or _GPU_FULL in str(error)
        if not (on_gpu or isinstance(error, MemoryError) or _HOST_FULL.search(str(error))):
            raise
        raise FedRobustError(
            f"the {'GPU' if on_gpu else 'machine'} ran out of memory for {work}: lower {setting}, or "
            "training.ray_workers so fewer sites share it"
        ) from error
