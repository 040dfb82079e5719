"""Keeps torch from computing float32 in fewer bits, which would make a GPU's scores differ from the CPU's."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock = threading.Lock()
_restore = ExitStack()
_users = 0


def _set(owner: Any, name: str, value: object) -> None:
    before = getattr(owner, name)
    if before != value:
        setattr(owner, name, value)
        _restore.callback(setattr, owner, name, before)


def _switch_off_reduced_precision(device: str) -> None:
    """torch has two sets of switches, and the older set raises once a program has used the newer."""
    import torch

    backends: Any = torch.backends
    try:
        before = torch.get_float32_matmul_precision()
        if before != "highest":
            torch.set_float32_matmul_precision("highest")
            _restore.callback(torch.set_float32_matmul_precision, before)
    except RuntimeError:
        _set(backends.cuda.matmul, "fp32_precision", "ieee")
        _set(backends.mkldnn.matmul, "fp32_precision", "ieee")
    if device.startswith("cuda"):
        try:
            _set(backends.cudnn, "allow_tf32", False)
        except RuntimeError:
            _set(backends.cudnn.conv, "fp32_precision", "ieee")


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """No TF32 or bfloat16 in convolutions and matrix products, nor in their gradients.

    The switches hold for the whole program, so they are put back when the last thread leaves.
    """
    global _users
    with _lock:
        _switch_off_reduced_precision(device)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
