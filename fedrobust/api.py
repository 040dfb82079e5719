"""Runs and studies from Python. They raise instead of exiting, and leave the caller's logging and settings alone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust.compat import offline
from fedrobust.config.files import Source, load_config, with_flags
from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.folder import as_command
from fedrobust.core.host import settings_kept
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_model

if TYPE_CHECKING:
    from pandas import DataFrame

_TEXT = ("cell", "category", "site_name")  # columns that may look like numbers
_Path = str | PathLike[str] | None


@dataclass(frozen=True)
class Run:
    """A finished simulation. `summary` is the `summary.json` in its `output_dir`."""

    output_dir: Path
    summary: dict[str, Any] = field(repr=False)

    @property
    def metrics(self) -> "DataFrame":
        """A row for each category, honest site and arm. The mean of an arm's rows is its figure in `summary`."""
        from pandas import DataFrame

        from fedrobust.results.summary import metric_rows

        return DataFrame(metric_rows(self.summary))

    @property
    def notes(self) -> dict[str, list[str]]:
        """By category: what the run could not measure or promise. Read them before relying on its figures."""
        return {name: category["notes"] for name, category in self.summary["categories"].items()}

    def model(self, category: str, site: str | int | None = None) -> Detector:
        """The category's model, or the one that a site installed, given by its name or number."""
        categories = self.summary["categories"]
        require(category in categories, unknown("category", category, categories))
        folder = self.output_dir / category
        names = {n: s["name"] for n, s in categories[category]["clients"].items()}
        if site is None:
            return load_model(folder)
        name = site if site in names.values() else names.get(str(site))
        require(name, unknown("site", site, names.values()))
        return load_model(folder / "sites" / str(name) if (folder / "sites").is_dir() else folder)


class CellsFailed(FedRobustError):
    """The study's other cells are finished, and its files are written."""


@contextmanager
def _as_a_guest() -> Iterator[None]:
    with settings_kept(), offline.switched_off():
        yield


def run_simulation(
    config: Source,
    *,
    output_dir: _Path = None,
    data_root: _Path = None,
    categories: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verbose: bool = False,
) -> Run:
    """What `fedrobust simulate` does, with the same arguments.

    Args:
        config: A YAML file, the name of a shipped config, or a dict of the same keys.
        overrides: Dotted or nested keys, each of which replaces that one value of the config.
    """
    with _as_a_guest():
        settings = load_config(config, with_flags(overrides, output_dir, data_root, categories))

        from fedrobust.report.run_page import write_run_page
        from fedrobust.simulation.run import simulate

        with as_command(settings.model_dump_json()):
            summary = simulate(settings, overwrite=overwrite, verbose=verbose, write_page=write_run_page)
    return Run(settings.output.dir.absolute(), json.loads(json.dumps(summary)))


def run_study(
    config: Source,
    *,
    output_dir: _Path = None,
    data_root: _Path = None,
    categories: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verbose: bool = False,
    report: bool = True,
) -> "DataFrame":
    """What `fedrobust study` does, with the arguments of `run_simulation`. Returns `results.csv`.

    Finished cells are not run again. If a cell fails, the others are finished before this raises.
    """
    with _as_a_guest():
        from fedrobust.study.grid import load_study

        study, base, points = load_study(config, with_flags(overrides, output_dir, data_root, categories))

        from pandas import read_csv

        from fedrobust.study.results import read_results, write_results_csv
        from fedrobust.study.runner import run_cells

        failures = run_cells(study, base, points, overwrite, verbose)
        results = read_results(base.output.dir)
        write_results_csv(results)
        if report and results.finished:
            from fedrobust.report.build import Options, write_report

            write_report(results, results.folder, Options())
        if failures:
            raise CellsFailed(f"{len(failures)} cells failed, and run again next time; the first: {failures[0]}")
        return read_csv(
            results.folder / "results.csv", dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=""
        )
