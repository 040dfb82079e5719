"""Finds finished work below some folders, notices when it changes, and names what is damaged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import streamlit as st

from fedrobust.core.errors import FedRobustError
from fedrobust.core.text import markdown_text
from fedrobust.line.record import MODELS
from fedrobust.line.tables import RECORD_FILE

_DEEPEST = 5
_PASSED_OVER = (
    "checkpoints",
    "uploads",
    "cache",
    "cells",
    "share",
    "previous",
    "versions",
    "offered",
    "kept",
    "generated_parts",
    "site-packages",
    "node_modules",
)


def holding(folders: list[Path], *markers: str) -> list[Path]:
    """The folders that hold a file of one of those names."""
    found = []
    for top in folders:
        for place, below, files in os.walk(top):
            is_deep = len(Path(place).relative_to(top).parts) >= _DEEPEST
            passed_over = (*_PASSED_OVER, MODELS) if RECORD_FILE in files else _PASSED_OVER
            below[:] = [] if is_deep else sorted(n for n in below if n not in passed_over and not n.startswith("."))
            if any(marker in files for marker in markers):
                found.append(Path(place))
    return list(dict.fromkeys(found))


def last_change(*paths: Path | str | None) -> list[tuple[str, int, int]]:
    """For a cache's key: differs once one of these files, or a file in one of these folders, is replaced."""
    given = [Path(path) for path in paths if path]
    files = [file for path in given for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files]


@contextmanager
def naming_errors(place: object) -> Iterator[None]:
    """The rest of the page is still shown."""
    try:
        yield
    except (FedRobustError, OSError) as error:
        st.error(markdown_text(str(error)))
    except (LookupError, TypeError, ValueError) as error:
        st.error(markdown_text(f"{place}: cannot be shown, as a file there is not as fedrobust wrote it ({error!r})"))
