"""Writes report.html, and beside it Markdown, CSV, LaTeX and figure files."""

import base64
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import yaml

from fedrobust.errors import require
from fedrobust.files import atomic, read_versioned, write_csv, write_json, write_text
from fedrobust.report import charts
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import Dataset, Metric, arrange
from fedrobust.report.sections import PARTS, Chart, Section, Table, fairness_columns, gallery
from fedrobust.study.results import Results
from fedrobust.text import markdown_table, markdown_text

_FILE_LIST = ".report_files.json"
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "ε": r"$\varepsilon$",
}


@dataclass(frozen=True)
class Options:
    metric: Metric | None = None  # by default AUC-sPRO@0.3, or image AUROC where there are no masks
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    figure_format: str = "png"


def latex_table(datasets: list[Dataset], metric: Metric) -> str:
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

    def text(name: str) -> str:
        return " ".join(name.split()).translate(str.maketrans(_LATEX))

    body = [
        " & ".join([text(name), *(entry(row.get(d.name)) for d in datasets)]) + r" \\" for name, row in rows.items()
    ]
    header = " & ".join(["Method", *(text(dataset.name) for dataset in datasets)]) + r" \\"
    lines = [
        f"% {metric.name}: mean and standard deviation over seeds. Needs the booktabs package.",
        rf"\begin{{tabular}}{{l{'c' * len(datasets)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""),
    ]
    return "\n".join(lines)


def _caveats(results: Results, datasets: list[Dataset]) -> list[str]:
    cells = results.finished
    configs = [cell.config for cell in cells]
    part = {config.data.test_part for config in configs}
    private = [config.privacy for config in configs if config.privacy]
    conditions = {privacy["condition"] for cell in cells if "condition" in (privacy := cell.summary["privacy"] or {})}
    missing = Counter(cell.status for cell in results.cells if not cell.record)
    notes: dict[str, list[str]] = {}  # by their wording without its numbers
    for cell in cells:
        for note in cell.summary["notes"]:
            if not re.search("synthetic|set aside|secure sum|shared part|very defects", note):  # said otherwise
                notes.setdefault(re.sub(r"[\d.,]+", "", note), []).append(note)
    caveats = {
        "Some parts are synthetic, and their figures say nothing about real ones.": any(
            c.summary["synthetic"] for c in cells
        ),
        "A difference is called clear only if its 95% intervals over seeds and over test images both leave out zero. "
        "They are not widened for the number of comparisons.": True,
        "Some settings ran with one seed, so only the test images' noise is known for them.": any(
            len(group.cells) == 1 for dataset in datasets for group in dataset.groups
        ),
        "Picking the best setting on the test set flatters it. Choose with data.test_part: tuning, then report that "
        "setting with data.test_part: final.": part != {"tuning"},
        "These figures are from the tuning part of the test set. Report the setting that you choose with "
        "data.test_part: final.": "tuning" in part,
        f"Every private cell spends its own budget: releasing all {len(private)} would cost up to epsilon "
        f"{sum(p.epsilon for p in private):g}. This report itself is not private.": bool(private),
        "Defects that attackers plant are left out of every setting's test set.": any(
            c.attack.set_aside for c in configs
        ),
    }
    return [
        *(text for text, applies in caveats.items() if applies),
        *(f"With shared noise, {condition}." for condition in conditions),
        *(f"{len(found)} of the runs noted, for example: {found[0]}." for found in notes.values()),
        *(f"No result for {count} of the cells; {status}." for status, count in missing.items()),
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
    repeat = Section(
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
    return [section for section in (*sections.values(), misses, repeat) if section.items]


def _write_items(section: Section, out: Path, kind: str, used: Counter[str], markdown: list[str]) -> dict[str, Any]:
    """Each chart and table as a file and as Markdown. Returns what the page needs."""
    drawn = []
    markdown += [f"## {section.title}", section.text]
    for item in section.items:
        folder = "figures" if isinstance(item, Chart) else "tables"
        used[f"{folder}/{item.name}"] += 1
        name = f"{folder}/{item.name}_{used[f'{folder}/{item.name}']}"
        if isinstance(item, Table):
            write_csv(out / f"{name}.csv", ["table", *item.header], [[item.title, *row] for row in item.rows])
            markdown += [f"### {markdown_text(item.title)}", markdown_table(item.header, item.rows)]
            continue
        image = charts.render(item.figure, kind)
        with atomic(out / f"{name}.{kind}") as file:
            file.write(image)
        title = re.sub(r"\s+", " ", item.figure.get_suptitle())
        markdown.append(f"![{markdown_text(title)}]({name}.{kind})")
        uri = f"data:image/{'svg+xml' if kind == 'svg' else kind};base64,{base64.b64encode(image).decode()}"
        drawn.append({"title": title, "uri": uri, "wide": item.figure.get_figwidth() > 1.2 * charts.WIDTH})
    tables = [item for item in section.items if isinstance(item, Table)]
    return {"title": section.title, "text": section.text, "charts": drawn, "tables": tables}


def write_report(results: Results, out: Path, options: Options) -> dict[str, dict[str, str]]:
    """Returns the findings, by data set and question."""
    require(results.finished, f"{results.folder}: no cell of this study has finished")
    datasets, metric = arrange(results), options.metric or Metric("auc_spro")
    if not options.metric and any(np.isnan(dataset.reference.mean(metric)) for dataset in datasets):
        metric = Metric("image_auroc")
    title, seeds = results.manifest["study"]["title"], {cell.config.seed for cell in results.finished}
    meaning = "how well the heat maps cover the defects" if metric.key == "auc_spro" else "how well scores rank parts"
    lead = f"{len(results.finished)} simulated runs over {len(seeds)} seeds. "
    lead += f"Scores are {metric.name}: {meaning}, where 1 is best."
    found = {dataset.name: findings(dataset, metric, options.limits) for dataset in datasets}
    caveats = _caveats(results, datasets)
    markdown = [f"# {markdown_text(title)}", lead, "## Findings"]
    for name, answers in found.items():
        markdown += [
            f"### {markdown_text(name)}",
            "\n".join(f"- **{q}** {markdown_text(a)}" for q, a in answers.items()),
        ]
    markdown += ["### Before you rely on this", "\n".join(f"- {markdown_text(caveat)}" for caveat in caveats)]
    if (out / _FILE_LIST).exists():  # an earlier report's numbered files would pass for this one's
        listed = read_versioned(out / _FILE_LIST, 1)["files"]
        for path in [*out.glob("figures/*"), *out.glob("tables/*")]:
            if f"{path.parent.name}/{path.stem}" in listed:
                path.unlink()
    with charts.styled():
        used: Counter[str] = Counter()
        sections = [
            _write_items(s, out, options.figure_format, used, markdown) for s in _sections(results, datasets, metric)
        ]
    config = yaml.safe_dump(results.manifest["config"] | {"study": results.manifest["study"]}, allow_unicode=True)
    template = jinja2.Template((Path(__file__).parent / "page.html.j2").read_text("utf-8"), autoescape=True)
    page = template.render(title=title, lead=lead, findings=found, caveats=caveats, sections=sections, config=config)
    files = [f"{name}_{number + 1}" for name, count in used.items() for number in range(count)]
    write_json(out / _FILE_LIST, {"format_version": 1, "files": files})
    write_text(out / "table.tex", latex_table(datasets, metric))
    write_text(out / "report.md", "\n\n".join(markdown) + "\n")
    write_text(out / "report.html", page)
    return found
