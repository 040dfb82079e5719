"""Puts a study's report together."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.files import write_text
from fedrobust.core.notes import NoteType
from fedrobust.core.text import latex_table, latex_text
from fedrobust.report import charts
from fedrobust.report.audit_record import AuditRecord
from fedrobust.report.audits import audit_sections
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import Dataset, Metric, arrange
from fedrobust.report.page import Page, Section, Table, write_page
from fedrobust.report.sections import PARTS, fairness_columns, gallery
from fedrobust.study.results import Result, Results

_SAID_OTHERWISE = (NoteType.SYNTHETIC, NoteType.SET_ASIDE, NoteType.SECURE_SUM, NoteType.SITE_MODELS)
_NOTES_OF_A_TYPE = 3


@dataclass(frozen=True)
class Options:
    metric: Metric | None = None  # by default AUC-sPRO@0.3, or image AUROC where there are no masks
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    figure_format: str = "png"
    audits: dict[str, AuditRecord] = field(default_factory=dict)


def _overview(datasets: list[Dataset], metric: Metric) -> str:
    """Methods by objects: the mean and the sample standard deviation over seeds."""
    rows: dict[str, dict[str, np.ndarray]] = {"pooled": {}, "alone": {}}
    for dataset in datasets:
        for name, arm in (("pooled", "centralized"), ("alone", "local")):
            rows[name][dataset.name] = dataset.reference.values(metric, arm)
        for group in dataset.groups:
            name = f"{group.method}, {group.threat}" if group.attacked else group.method
            rows.setdefault(name, {})[dataset.name] = group.values(metric)

    def entry(values: np.ndarray | None) -> str:
        if values is None or np.isnan(values).any():
            return "--"
        return f"${values.mean():.3f}" + (rf" \pm {values.std(ddof=1):.3f}$" if len(values) > 1 else "$")

    body = [[latex_text(name), *(entry(row.get(d.name)) for d in datasets)] for name, row in rows.items()]
    header = ["Method", *(latex_text(dataset.name) for dataset in datasets)]
    return latex_table(f"{metric.name}: mean and standard deviation over seeds", header, body)


def _noted(cells: list[Result]) -> Iterator[str]:
    """The commonest notes of each type. Those of the first release have no type, and count as one."""
    notes = defaultdict[str, Counter[str]](Counter)
    for summary in (cell.summary for cell in cells):
        for note, kind in zip(summary["notes"], summary.get("note_types") or repeat(""), strict=False):
            notes[kind][note] += 1
    for kind, counts in notes.items():
        if kind not in _SAID_OTHERWISE:
            shown = counts.most_common(_NOTES_OF_A_TYPE if kind else len(NoteType))
            yield from (f"{count} of the runs noted: {note}." for note, count in shown)
            yield from (
                [f"The runs' records hold {len(counts) - len(shown)} more notes like these."]
                if len(counts) > len(shown)
                else []
            )


def _caveats(results: Results, datasets: list[Dataset]) -> list[str]:
    cells = results.finished
    configs = [cell.config for cell in cells]
    part = {config.data.test_part for config in configs}
    private = [config.privacy for config in configs if config.privacy]
    conditions = {privacy["condition"] for cell in cells if "condition" in (privacy := cell.summary["privacy"] or {})}
    missing = Counter(cell.status for cell in results.cells if not cell.record)
    caveats = {
        "Some parts are synthetic, and their figures say nothing about real ones.": any(
            c.summary["synthetic"] for c in cells
        ),
        "A difference is called clear only if its 95% intervals over seeds and over test images both leave out zero. "
        "They are not widened for the number of comparisons.": True,
        "Some settings ran with one seed, so no difference of theirs is called clear.": any(
            len(group.cells) == 1 for dataset in datasets for group in dataset.groups
        ),
        "Picking the best setting on the test set flatters it. Choose with data.test_part: tuning, then report that "
        "setting with data.test_part: final.": part != {"tuning"},
        "These figures are from the tuning part of the test set. Report the setting that you choose with "
        "data.test_part: final.": "tuning" in part,
        f"Every private run spends its own budget: releasing all {len(private)} would cost up to epsilon "
        f"{sum(p.epsilon for p in private):g}. This report itself is not private.": bool(private),
        "Each setting's 'alone' and 'pooled' are of its own kind of model, so a setting can gain over them and still "
        "be worse than another kind alone. Compare kinds by their scores.": len({c.model.detector for c in configs})
        > 1,
        "Defects that attackers plant are left out of every setting's test set.": any(
            c.attack.set_aside for c in configs
        ),
    }
    return [
        *(text for text, applies in caveats.items() if applies),
        *(f"With shared noise, {condition}." for condition in conditions),
        *_noted(cells),
        *(f"No result for {count} of the runs; {status}." for status, count in missing.items()),
    ]


def _across_data(datasets: list[Dataset], metric: Metric) -> list[Table]:
    scores: dict[str, dict[str, float]] = {}
    for dataset in datasets:
        for group in dataset.clean:
            scores.setdefault(group.method, {})[dataset.name] = group.mean(metric)
    rows = [[method, str(len(found)), *fairness_columns(found)] for method, found in scores.items() if len(found) > 1]
    header = ["setting", "data sets", "Jain's index", "gap", "worst"]
    return [Table("fairness_across_data", f"Across categories ({metric.name})", header, rows)] if rows else []


def _sections(results: Results, datasets: list[Dataset], metric: Metric) -> list[Section]:
    measured = [dataset for dataset in datasets if not np.isnan(dataset.reference.mean(metric))]
    sections = {
        title: Section(title, text, [i for d in measured for i in part(d, metric)]) for title, text, part in PARTS
    }
    sections["Fairness"].items += _across_data(measured, metric)
    misses = Section(
        "The worst misses",
        "The lowest-scoring defects, outlined in cyan, and the highest-scoring good parts: for the plainest setting, "
        "and under the attack that hurt it most.",
    )
    for dataset in measured:
        plain = dataset.reference
        for group in {g.threat: g for g in (plain, dataset.worst(plain.method, metric) or plain)}.values():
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
    return [section for section in (*sections.values(), misses, repeating) if section.items]


def write_report(results: Results, out: Path, options: Options) -> dict[str, dict[str, str]]:
    """Returns the findings, by data set and question."""
    require(results.finished, f"{results.folder}: no run of this study has finished")
    datasets = arrange(results)
    metric = options.metric or Metric("auc_spro")
    if not options.metric and any(np.isnan(dataset.reference.mean(metric)) for dataset in datasets):
        metric = Metric("image_auroc")
    title = results.manifest["study"]["title"]
    seeds = {cell.config.seed for cell in results.finished}
    lead = f"{len(results.finished)} simulated runs over {len(seeds)} seeds. Scores are {metric.name}."
    found = {dataset.name: findings(dataset, metric, options.limits) for dataset in datasets}
    config = results.manifest["config"] | {"study": results.manifest["study"]}
    with charts.styled():
        sections = _sections(results, datasets, metric)
        for name, record in options.audits.items():
            sections += audit_sections(record, f"Audit {name}: ")
        write_page(Page(title, lead, found, _caveats(results, datasets), sections, config), out, options.figure_format)
    write_text(out / "table.tex", _overview(datasets, metric))
    return found
