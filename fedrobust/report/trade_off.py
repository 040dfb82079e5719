"""The files of trade_off_analysis.py."""

from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from pydantic import BaseModel

from fedrobust.core.files import atomic, read_json, write_csv, write_json, write_text
from fedrobust.core.schema import validate
from fedrobust.core.text import markdown_table, shown
from fedrobust.fairness import compute_jains_index
from fedrobust.report import charts
from fedrobust.report.comparison import paired_statistics
from fedrobust.report.methods import CENTRALIZED, Methods, ScoredMethod

_DOCUMENTED = (
    *(CENTRALIZED, "federated_iid", "federated_dp_eps1", "federated_dp_eps5", "federated_dp_eps10"),
    *("federated_robust_clean", "federated_robust_attack"),
)
_UNKNOWN = "Unknown"
_YES_OR_NO = {True: "Yes", False: "No", None: _UNKNOWN}
_COLUMNS = [
    *("Method", "AUC-sPRO (mean)", "AUC-sPRO (std)", "Privacy (epsilon)", "Robust Aggregation", "Under Attack"),
    *("Jain's Index", "Worst-Case AUC"),
]


class _Scenario(BaseModel, extra="allow"):
    malicious_fraction: float
    attack_type: str
    use_robust: bool
    use_client_scoring: bool
    mean_deviation: float
    tpr: float = 0
    fpr: float = 0
    category: str = ""
    image_auroc: float | None = None

    @property
    def label(self) -> str:
        kind = "Standard" if not self.use_robust else "Robust+Scoring" if self.use_client_scoring else "Robust"
        return f"{kind} ({self.attack_type}, {self.malicious_fraction:.0%} mal.)"


class _Robustness(BaseModel):
    results: list[_Scenario]


def _describe(method: ScoredMethod, by_object: dict[str, float]) -> dict[str, Any]:
    values = np.array(list(by_object.values()))
    return {key: getattr(method, key) for key in ("label", "epsilon", "robust", "under_attack")} | {
        "per_object": by_object,
        "mean": float(values.mean()),
        "std": float(values.std()),
        "jains_index": compute_jains_index(values) if values.any() else None,
        "worst_case": float(values.min()),
    }


def _plot(path: Path, experiments: dict[str, dict[str, Any]], metric: str) -> None:
    private = [entry for name, entry in experiments.items() if entry["epsilon"] and name.startswith("federated_dp")]
    private.sort(key=lambda entry: entry["epsilon"])
    figure = Figure(figsize=(11, max(4, 1 + 0.45 * len(experiments))), layout="constrained")
    left, right = figure.subplots(1, 2)
    labels, means, spreads = ([entry[key] for entry in experiments.values()] for key in ("label", "mean", "std"))
    charts.draw_dots(left, labels, {"": (means, spreads)}, f"{metric}: mean and deviation over objects")
    right.errorbar(
        *([entry[key] for entry in private] for key in ("epsilon", "mean", "std")), marker="o", label="private"
    )
    if "federated_iid" in experiments:
        right.axhline(experiments["federated_iid"]["mean"], color="black", ls="--", lw=1, label="no privacy")
    right.set(xlabel="epsilon (smaller is more private)", ylabel=metric, title="" if private else "no private runs")
    right.legend()
    right.grid()
    with atomic(path) as file:
        file.write(charts.render(figure, "png"))


def _robustness_section(scenarios: list[_Scenario]) -> list[str]:
    """Every defence under every attack, as Markdown."""
    if not scenarios:
        return []
    header = ["Scenario", "Category", "Mean Deviation", "Detection TPR", "Detection FPR", "Image AUROC"]
    rows = [
        [s.label, s.category or "-", *map(shown, (s.mean_deviation, s.tpr, s.fpr, s.image_auroc))] for s in scenarios
    ]
    return ["## Robustness", markdown_table(header, rows)]


def write_trade_off(methods: Methods, robustness: Path, out: Path, limit: float) -> None:
    names = [*(name for name in _DOCUMENTED if name in methods), *sorted(methods.keys() - _DOCUMENTED)]
    scores = {name: {item: areas[str(limit)] for item, areas in methods[name].areas.items()} for name in names}
    experiments = {name: _describe(methods[name], by_object) for name, by_object in scores.items()}
    scenarios = validate(_Robustness, read_json(robustness), robustness).results if robustness.exists() else []
    rows: list[list[Any]] = [
        [e["label"], e["mean"], e["std"], e["epsilon"] or (_UNKNOWN if e["robust"] is None else "None")]
        + [_YES_OR_NO[e[key]] for key in ("robust", "under_attack")]
        + [e["jains_index"], e["worst_case"]]
        for e in experiments.values()
    ]
    attacked = [[s.label, *[None] * 7, s.mean_deviation, s.tpr, s.fpr] for s in scenarios if s.malicious_fraction]
    extra = ["Mean Deviation", "Detection TPR", "Detection FPR"] if attacked else []
    write_csv(out / "trade_off_table.csv", _COLUMNS + extra, [*(row + [None] * len(extra) for row in rows), *attacked])

    metric = f"AUC-sPRO@{limit:g}"
    ranked = sorted(experiments.values(), key=lambda entry: entry["mean"])
    with charts.styled():
        _plot(out / "trade_off_plot.png", experiments, metric)
    uneven = len({frozenset(by_object) for by_object in scores.values()}) > 1
    summary = [
        f"# Trade-offs in {metric}",
        "## Methods",
        markdown_table(_COLUMNS[:6], [[row[0], shown(row[1]), shown(row[2]), *map(str, row[3:6])] for row in rows]),
        "## Fairness across objects",
        markdown_table([_COLUMNS[0], *_COLUMNS[6:]], [[row[0], *map(shown, row[6:])] for row in rows]),
        *_robustness_section(scenarios),
        f"Best method: {ranked[-1]['label']} ({ranked[-1]['mean']:.3f}). "
        f"Worst method: {ranked[0]['label']} ({ranked[0]['mean']:.3f})."
        + (" The methods cover different objects, so their means cannot be compared." if uneven else ""),
    ]
    write_text(out / "trade_off_summary.md", "\n\n".join(summary) + "\n")
    analysis = {
        "format_version": 1,
        "timestamp": datetime.now().astimezone().isoformat(),
        "experiments": experiments,
        "robustness_evaluation": [
            scenario.model_dump(exclude_unset=True) | {"tpr": scenario.tpr, "fpr": scenario.fpr}
            for scenario in scenarios
        ],
        "summary": {"fpr_limit": limit, "best_method": ranked[-1]["label"], "worst_method": ranked[0]["label"]},
    }
    plain = scores.get("federated_iid", {})
    comparisons = {
        f"{name}_vs_federated_iid": paired_statistics(by_object, plain)
        for name, by_object in scores.items()
        if name != "federated_iid" and by_object.keys() & plain.keys()
    }
    write_json(out / "comparison_analysis.json", analysis | ({"comparisons": comparisons} if comparisons else {}))
