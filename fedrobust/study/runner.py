"""Runs the cells that are not finished yet. A cell is finished when its file is there."""

import gc
import importlib.metadata
import json
import logging
import platform
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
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
from fedrobust.study.baselines import NOT_INSTALLED, Baseline, anomalib_version, make_baselines, measure_baseline
from fedrobust.study.cells import Cell, make_cells
from fedrobust.study.grid import Point, Study
from fedrobust.study.record import cell_record
from fedrobust.study.results import FORMAT_VERSION, MANIFEST, baseline_path, cell_path, timing_path
from fedrobust.study.timing import cells_to_time, seconds_to_federate
from fedrobust.transport.grid import WatchedGrid, WorkerDied

_PACKAGES = ("flwr", "ray", "torch", "timm", "numpy", "scipy", "pillow")
_CELLS_BETWEEN_TRIMS = 10
_RECORDS = ("cells", "timings", "baselines")


def _is_finished(path: Path) -> bool:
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


def _write_manifest(
    out: Path, study: Study, base: Config, cells: list[Cell], baselines: list[Baseline], failures: dict[str, str]
) -> None:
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
    installed = anomalib_version()
    if baselines and installed:
        versions["anomalib"] = installed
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
        "baselines": [
            {
                "key": each.key,
                "name": each.name,
                "trained": each.model.trained,
                "cells": each.cells,
                "failure": failures.get(each.key, "") if installed else NOT_INSTALLED,
            }
            for each in baselines
        ],
    }
    write_json(out / MANIFEST, manifest)


def _cause(error: Exception) -> str:
    """Why one piece of work failed. An error that would stop all the others too is raised again."""
    if isinstance(error, Cancelled | WorkerDied | OSError):
        raise error
    return str(error) if isinstance(error, FedRobustError) else f"{type(error).__name__}: {error}"


def _work_through(
    waiting: list[Cell], grid: WatchedGrid, out: Path, scratch: Path, cache_bytes: float, failures: dict[str, str]
) -> None:
    """A cell is measured in a second thread while the sites work on the next."""

    def fail(cell: Cell, error: Exception) -> None:
        failures[cell.key] = _cause(error)
        log.error("%s: %s", cell, failures[cell.key])

    def measure(cell: Cell, outcome: Outcome) -> None:
        assert cell.plan and cell.store
        try:
            with silently():
                assessment = replace(Assessment.of(outcome, Scoring(cell.store, keep=True)), with_ablations=False)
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
            gc.collect()  # the sites of the cell before refer to themselves, and hold hundreds of megabytes
            if number % _CELLS_BETWEEN_TRIMS == 0:
                cell.store.cache.trim(cache_bytes)
            advance(1)
        if measuring:
            measuring.result()


def _time(cells: list[Cell], grid: WatchedGrid, out: Path, scratch: Path) -> None:
    with stage("timing the settings", len(cells)) as advance:
        for cell in cells:
            if _is_finished(cell_path(out, cell.key)):
                seconds = seconds_to_federate(cell, grid, scratch)
                write_json(timing_path(out, cell.key), {"format_version": FORMAT_VERSION, "seconds": seconds})
            advance(1)


def _measure_baselines(baselines: list[Baseline], out: Path, scratch: Path, failures: dict[str, str]) -> None:
    waiting = [each for each in baselines if not _is_finished(baseline_path(out, each.key))]
    if not waiting:
        return
    if not anomalib_version():
        log.warning("study.anomalib: its baselines are left out, as %s", NOT_INSTALLED)
        return
    with stage("baselines from anomalib", len(waiting)) as advance:
        for baseline in waiting:
            try:
                write_json(baseline_path(out, baseline.key), measure_baseline(baseline, scratch))
            except Exception as error:
                failures[baseline.key] = _cause(error)
                log.error("%s: %s", baseline.name, failures[baseline.key])
            advance(1)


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
            finished = [path for name in _RECORDS for path in out.glob(f"{name}/{'[0-9a-f]' * 24}.json")]
            publish(scratch / "staged", out, [path.relative_to(out) for path in finished])
        waiting = [cell for cell in cells if cell.plan and not _is_finished(cell_path(out, cell.key))]
        waiting.sort(key=lambda cell: cell.category)  # a category's features then leave the cache only once
        timed = cells_to_time(cells) if study.timed else []
        untimed = [cell for cell in timed if not _is_finished(timing_path(out, cell.key))]
        baselines = make_baselines(study, cells)
        if log.isEnabledFor(logging.INFO):
            _print_plan(cells, waiting)
        _write_manifest(out, study, base, cells, baselines, failures)
        if waiting or untimed:
            nodes = 1 + max(site.number for cell in (*waiting, *untimed) if cell.plan for site in cell.plan.sites)

            def work(grid: WatchedGrid) -> None:
                if waiting:
                    _work_through(waiting, grid, out, scratch, study.cache_gb * 1e9, failures)
                if untimed:
                    _time(untimed, grid, out, scratch)

            run_federation(nodes, base.training, scratch, work, verbose)
        _measure_baselines(baselines, out, scratch, failures)
        _write_manifest(out, study, base, cells, baselines, failures)
        cache.trim(study.cache_gb * 1e9)
    names = {cell.key: str(cell) for cell in cells} | {each.key: each.name for each in baselines}
    return [f"{name}: {failures[key]}" for key, name in names.items() if key in failures]
