"""Finds finished work below some folders."""

import os
from pathlib import Path

_DEEPEST = 5
_PASSED_OVER = ("checkpoints", "uploads", "cache", "cells", "share", "site-packages", "node_modules")


def holding(folders: list[Path], marker: str) -> list[Path]:
    """The folders that hold a file of that name."""
    found = []
    for top in folders:
        for place, below, files in os.walk(top):
            deep = len(Path(place).relative_to(top).parts) >= _DEEPEST
            below[:] = [] if deep else sorted(n for n in below if n not in _PASSED_OVER and not n.startswith("."))
            found += [Path(place)] * (marker in files)
    return list(dict.fromkeys(found))
