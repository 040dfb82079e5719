"""The files of trade_off_analysis.py."""

import re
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
from fedrobust.report.methods import Methods

# By folder: label, epsilon, robust, under attack.
_METHODS: dict[str, tuple[str, float | None, bool, bool]] = {
    "centralized": ("Centralized", None, False, False),
    "federated_iid": ("Federated (IID)", None, False, False),
    **{f"federated_dp_eps{e}": (f"Federated + DP (ε={e:.1f})", float(e), False, False) for e in (1, 5, 10)},
    "federated_robust_clean": ("Federated + Robust", None, True, False),
    "federated_robust_attack": ("Federated + Robust (under attack)", None, True, True),
}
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

    @property
    def label(self) -> str:
        kind = "Standard" if not self.use_robust else "Robust+Scoring" if self.use_client_scoring else "Robust"
        return f"{kind} ({self.attack_type}, {self.malicious_fraction:.0%} mal.)"


class _Robustness(BaseModel):
    results: list[_Scenario]


def _facts(name: str) -> tuple[str, float | None, bool | None, bool | None]:
    """A method's label, its epsilon, and whether it is robust and under attack. Of an unknown name, only the label."""
    if name in _METHODS:
        return _METHODS[name]
    private = re.fullmatch(r"federated_dp_eps(\d+(?:\.\d+)?)", name)
    if private:
        return f"Federated + DP (ε={float(private[1])})", float(private[1]), False, False
    return name, None, None, None


def _describe(name: str, by_object: dict[str, float]) -> dict[str, Any]:
    values = np.array(list(by_object.values()))
    return dict(zip(("label", "epsilon", "robust", "under_attack"), _facts(name), strict=True)) | {
        "per_object": by_object,
        "mean": float(values.mean()),
        "std": float(values.std()),
        "jains_index": compute_jains_index(values) if values.any() else None,
        "worst_case": float(values.min()),
    }


def _plot(path: Path, experiments: dict[str, dict[str, Any]], metric: str) -> None:
    private = sorted((entry for entry in experiments.values() if entry["epsilon"]), key=lambda entry: entry["epsilon"])
    figure = Figure(figsize=(11, 4), layout="constrained")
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


def write_trade_off(methods: Methods, robustness: Path, out: Path, limit: float) -> None:
    names = [*(name for name in _METHODS if name in methods), *sorted(methods.keys() - _METHODS.keys())]
    scores = {name: {item: areas[str(limit)] for item, areas in methods[name].items()} for name in names}
    experiments = {name: _describe(name, by_object) for name, by_object in scores.items()}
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
        f"Best method: {ranked[-1]['label']} ({ranked[-1]['mean']:.3f}). "
        f"Worst method: {ranked[0]['label']} ({ranked[0]['mean']:.3f})."
        + (" The methods cover different objects, so their means cannot be compared." if uneven else ""),
    ]
    write_text(out / "trade_off_summary.md", "\n\n".join(summary) + "\n")
    analysis = {
        "format_version": 1,
        "timestamp": datetime.now().astimezone().isoformat(),
        "experiments": experiments,
        "robustness_evaluation": [scenario.model_dump() for scenario in scenarios],
        "summary": {"fpr_limit": limit, "best_method": ranked[-1]["label"], "worst_method": ranked[0]["label"]},
    }
    plain = scores.get("federated_iid", {})
    comparisons = {
        f"{name}_vs_federated_iid": paired_statistics(by_object, plain)
        for name, by_object in scores.items()
        if name != "federated_iid" and by_object.keys() & plain.keys()
    }
    write_json(out / "comparison_analysis.json", analysis | ({"comparisons": comparisons} if comparisons else {}))
