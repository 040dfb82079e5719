"""Runs the cells that are not finished yet. A cell is finished when its file is there."""

import importlib.metadata
import json
import logging
import platform
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from fedrobust.config.keys import Config
from fedrobust.core import __version__
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_versioned, write_json, write_text
from fedrobust.core.folder import claim, publish, refuse_finished, was_cut_off
from fedrobust.core.parallel import cores
from fedrobust.core.progress import Cancelled, log, silently, stage
from fedrobust.core.text import print_table, say
from fedrobust.features.cache import ArrayCache
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.scoring.cached import Scoring
from fedrobust.simulation.federate import federate
from fedrobust.simulation.launch import run_federation
from fedrobust.study.cells import Cell, make_cells
from fedrobust.study.grid import Point, Study
from fedrobust.study.record import cell_record
from fedrobust.study.results import FORMAT_VERSION, MANIFEST, cell_path
from fedrobust.transport.grid import WatchedGrid, WorkerDied

_PACKAGES = ("flwr", "ray", "torch", "timm", "numpy", "scipy", "pillow")
_CELLS_BETWEEN_TRIMS = 10


def _is_finished(out: Path, cell: Cell) -> bool:
    path = cell_path(out, cell.key)
    with suppress(FedRobustError):  # a damaged file is done again
        return path.exists() and bool(read_versioned(path, FORMAT_VERSION))
    return False


def _print_plan(cells: list[Cell], waiting: list[Cell]) -> None:
    labels: dict[str, dict[str, None]] = {}
    for cell in cells:
        for axis, label in ({"category": cell.category} | cell.labels | {"seed": str(cell.config.seed)}).items():
            labels.setdefault(axis, {})[label] = None
    for axis, values in labels.items():
        say(f"{axis}: {', '.join(values)}")
    impossible = Counter(cell.impossible for cell in cells if not cell.plan)
    counts = (len(cells), len(cells) - len(waiting) - impossible.total(), len(waiting), impossible.total())
    print_table("Plan", ["cells", "finished", "to run", "not applicable"], [[str(count) for count in counts]])
    for reason, count in impossible.items():
        say(f"not applicable, {count} cells: {reason}")


def _write_manifest(out: Path, study: Study, base: Config, cells: list[Cell], failures: dict[str, str]) -> None:
    entries = [
        {
            "key": cell.key,
            "labels": cell.labels,
            "category": cell.category,
            "config": cell.config.model_dump(
                mode="json",
                exclude={"output": True, "data": {"root", "manifest", "ignore_masks", "templates"}},
                exclude_defaults=True,
            ),
            "data_sha256": cell.data_sha256,
            "weights_sha256": cell.store and cell.store.spec.weights_sha256,
            "impossible": cell.impossible,
            "failure": failures.get(cell.key, ""),
        }
        for cell in cells
    ]
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    manifest = {
        "format_version": FORMAT_VERSION,
        "study": study.model_dump(mode="json", exclude={"cache_dir"}),
        "config": base.model_dump(
            mode="json",
            exclude={"output": True, "data": {"root", "manifest", "ignore_masks", "templates"}},
            exclude_defaults=True,
        ),
        "versions": {"fedrobust": __version__, "python": platform.python_version()} | versions,
        "cells": entries,
    }
    write_json(out / MANIFEST, manifest)


def _work_through(
    waiting: list[Cell], grid: WatchedGrid, out: Path, scratch: Path, cache_bytes: float, failures: dict[str, str]
) -> None:
    """A cell is measured in a second thread while the sites work on the next."""

    def fail(cell: Cell, error: Exception) -> None:
        if isinstance(error, Cancelled | WorkerDied | OSError):
            raise error
        failures[cell.key] = str(error) if isinstance(error, FedRobustError) else f"{type(error).__name__}: {error}"
        log.error("%s: %s", cell, failures[cell.key])

    def measure(cell: Cell, outcome: Outcome) -> None:
        assert cell.plan and cell.store
        try:
            with silently():
                assessment = Assessment.of(outcome, Scoring(cell.store, keep=True))
                write_text(cell_path(out, cell.key), json.dumps(cell_record(assessment, outcome, out / "thumbnails")))
        except Exception as error:
            fail(cell, error)

    measuring: Future[None] | None = None
    threads = max(1, cores() // 2)  # this thread, the measuring one and the workers share the cores
    pool = ThreadPoolExecutor(1, initializer=threadpool_limits, initargs=(threads, "openmp"))  # OpenMP's is per thread
    with threadpool_limits(threads), stage("cells", len(waiting)) as advance, pool:
        for number, cell in enumerate(waiting, 1):
            assert cell.plan and cell.store
            try:
                honest = [site for site in cell.plan.measured if site.number not in cell.plan.attackers]
                with silently():
                    outcome = federate(cell.plan, cell.store, grid, scratch, honest)
            except Exception as error:
                fail(cell, error)
            else:
                if measuring:
                    measuring.result()
                measuring = pool.submit(measure, cell, outcome)
            if number % _CELLS_BETWEEN_TRIMS == 0:
                cell.store.cache.trim(cache_bytes)
            advance(1)
        if measuring:
            measuring.result()


def dry_run(points: list[Point]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cells = make_cells(points, Path(scratch), None)
    _print_plan(cells, [cell for cell in cells if cell.plan])


def run_cells(study: Study, base: Config, points: list[Point], overwrite: bool, verbose: bool) -> list[str]:
    """Returns why each failed cell failed. Such cells are tried again by the next call."""
    out = base.output.dir
    failures = dict[str, str]()
    refuse_finished([out / "summary.json"], overwrite)
    with claim(out) as scratch:
        if (out / MANIFEST).exists():
            read_versioned(out / MANIFEST, FORMAT_VERSION)
        cache = ArrayCache((study.cache_dir or out / "cache").absolute())
        cells = make_cells(points, scratch, cache)
        require(any(cell.plan for cell in cells), f"no cell can be run: {cells[0].impossible}")
        if overwrite and not was_cut_off(out):  # started again, it keeps the cells that it had made anew
            finished = out.glob("cells/" + "[0-9a-f]" * 24 + ".json")
            publish(scratch / "staged", out, [path.relative_to(out) for path in finished])
        waiting = [cell for cell in cells if cell.plan and not _is_finished(out, cell)]
        waiting.sort(key=lambda cell: cell.category)  # a category's features then leave the cache only once
        if log.isEnabledFor(logging.INFO):
            _print_plan(cells, waiting)
        _write_manifest(out, study, base, cells, failures)
        if waiting:
            nodes = 1 + max(site.number for cell in waiting if cell.plan for site in cell.plan.sites)

            def work(grid: WatchedGrid) -> None:
                _work_through(waiting, grid, out, scratch, study.cache_gb * 1e9, failures)

            run_federation(nodes, base.training, scratch, work, verbose)
            _write_manifest(out, study, base, cells, failures)
        cache.trim(study.cache_gb * 1e9)
    return [f"{cell}: {failures[cell.key]}" for cell in cells if cell.key in failures]
