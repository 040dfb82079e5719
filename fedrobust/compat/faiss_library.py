"""Loads faiss with the matrix routines that suit this processor."""

import os
from functools import cache
from typing import Any

import numpy as np  # noqa: F401 (loads the OpenBLAS that is asked below)

_KERNELS = "OPENBLAS_CORETYPE"


@cache
def load() -> Any:
    """faiss ships an old OpenBLAS, which takes a newer processor for a Pentium 4 and is then four times as slow.

    So it is told what NumPy's OpenBLAS has found.
    """
    from threadpoolctl import threadpool_info

    found = [each["architecture"] for each in threadpool_info() if each["prefix"] == "libscipy_openblas"]
    told = bool(found) and _KERNELS not in os.environ
    if told:
        os.environ[_KERNELS] = found[0]
    try:
        import faiss
    finally:
        if told:
            del os.environ[_KERNELS]
    return faiss
