"""Times a study's settings, each by itself and with nothing cached."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrobust.core.progress import silently
from fedrobust.features.cache import ArrayCache
from fedrobust.simulation.federate import federate
from fedrobust.study.cells import Cell
from fedrobust.transport.grid import WatchedGrid


def cells_to_time(cells: Sequence[Cell]) -> list[Cell]:
    """Each setting that has no attack, on the first category and the first seed."""
    first = dict[tuple[object, ...], Cell]()
    for cell in cells:
        if cell.plan and not cell.plan.attackers and cell.category == cells[0].category:
            first.setdefault(tuple(cell.labels.items()), cell)
    return list(first.values())


def seconds_to_federate(cell: Cell, grid: WatchedGrid, scratch: Path) -> float:
    """From the sites' image files to their installed models. The backbone is loaded before the clock starts."""
    assert cell.plan and cell.store
    with tempfile.TemporaryDirectory(dir=scratch) as folder, silently():
        store = replace(cell.store, cache=ArrayCache(Path(folder)))
        store.probes()
        start = time.perf_counter()
        federate(cell.plan, store, grid, scratch, cell.plan.sites)
        return time.perf_counter() - start
