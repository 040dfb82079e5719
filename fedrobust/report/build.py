"""Puts a study's report together."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.files import write_text
from fedrobust.report import charts, overview
from fedrobust.report.audit_record import AuditRecord
from fedrobust.report.audits import audit_sections
from fedrobust.report.caveats import caveats, notes_table
from fedrobust.report.fairness_tables import across_data
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import Dataset, arrange
from fedrobust.report.metrics import AUROC, Metric
from fedrobust.report.page import Page, Section, Table, write_page
from fedrobust.report.sections import PARTS, gallery
from fedrobust.study.results import Results


@dataclass(frozen=True)
class Options:
    metric: Metric | None = None  # by default the `usual_metric`
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    figure_format: str = "png"
    audits: dict[str, AuditRecord] = field(default_factory=dict)


def usual_metric(datasets: list[Dataset]) -> Metric:
    """AUC-sPRO@0.3, or image AUROC where some data has no masks."""
    spro = Metric("auc_spro")
    return AUROC if any(np.isnan(dataset.reference.mean(spro)) for dataset in datasets) else spro


def _sections(results: Results, datasets: list[Dataset], metric: Metric) -> list[Section]:
    measured = [dataset for dataset in datasets if not np.isnan(dataset.reference.mean(metric))]
    sections = {
        title: Section(title, text, [i for d in measured for i in part(d, metric)]) for title, text, part in PARTS
    }
    sections["Fairness"].items += across_data(measured, metric)
    misses = Section(
        "The worst misses",
        "The lowest-scoring defects, outlined in cyan, and the highest-scoring good parts: for the plainest setting, "
        "and under the attack that hurt it most.",
    )
    for dataset in measured:
        plain = dataset.reference
        for group in {
            g.threat: g for g in (plain, dataset.worst(plain.method, dataset.judge(metric)) or plain)
        }.values():
            misses.items += gallery(group, results.folder / "thumbnails")
    hashes = {(d.name, c.data_sha256, c.weights_sha256 or "") for d in datasets for c in d.reference.cells}
    repeating = Section(
        "Repeating this study",
        "The same versions, config and data give the same figures, but for private ones, whose noise has no seed.",
        [
            Table(
                "versions", "Versions", ["package", "version"], [list(v) for v in results.manifest["versions"].items()]
            ),
            Table(
                "hashes",
                "Data and weights",
                ["data", "SHA-256 of images and masks", "of weights"],
                sorted(map(list, hashes)),
            ),
        ],
    )
    notes = notes_table(datasets)
    noted = Section("What the runs noted", "Each run's record has its own figures.", [notes] if notes.rows else [])
    return [section for section in (*sections.values(), misses, noted, repeating) if section.items]


def write_report(results: Results, out: Path, options: Options) -> dict[str, dict[str, str]]:
    """Returns the findings, by data set and question."""
    require(results.finished, f"{results.folder}: no run of this study has finished")
    datasets = arrange(results)
    metric = options.metric or usual_metric(datasets)
    title = results.manifest["study"]["title"]
    seeds = {cell.config.seed for cell in results.finished}
    lead = f"{len(results.finished)} simulated runs over {len(seeds)} seeds. Scores are {metric.name}."
    found = {dataset.name: findings(dataset, metric, options.limits) for dataset in datasets}
    methods = overview.Overview(datasets)
    if len(datasets) > 1 and methods.winners():
        found = {"All methods and baselines": methods.winners()} | found
    config = results.manifest["config"] | {"study": results.manifest["study"]}
    with charts.styled():
        sections = [Section("Methods against categories", overview.ABOUT, methods.items(metric), is_open=True)]
        sections += _sections(results, datasets, metric)
        for name, record in options.audits.items():
            sections += audit_sections(record, f"Audit {name}: ")
        write_page(Page(title, lead, found, caveats(results, datasets), sections, config), out, options.figure_format)
    write_text(out / "table.tex", methods.table(metric).as_latex())
    methods.write_figures(out / "table.csv", metric)
    return found
