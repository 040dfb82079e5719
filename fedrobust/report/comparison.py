"""The files of generate_comparison_report.py."""

import re
import warnings
from collections.abc import Collection, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from fedrobust.core.files import atomic, write_csv, write_json, write_text
from fedrobust.core.text import markdown_table, shown
from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.report import charts

Areas = dict[str, dict[str, dict[str, float]]]  # AUC-sPRO by method, object and FPR limit
_HATCHES = ("", "///", "...", "xxx")  # tell apart the bars that share a colour


def paired_statistics(a: Mapping[str, float], b: Mapping[str, float]) -> dict[str, Any]:
    """`a` less `b` over the objects that both have. A test that is undefined for them is None."""
    gaps = np.array([a[item] - b[item] for item in a if item in b])
    varies = gaps.std() > 1e-12

    def outcome(test: Any) -> dict[str, float]:
        return {"statistic": float(test.statistic), "p_value": float(test.pvalue)}

    with warnings.catch_warnings(action="ignore"):  # about small samples
        return {
            "mean_diff": float(gaps.mean()),
            "cohens_d": float(gaps.mean() / gaps.std()) if varies else 0.0,
            "paired_t_test": outcome(stats.ttest_1samp(gaps, 0)) if varies else None,
            "wilcoxon": outcome(stats.wilcoxon(gaps)) if len(gaps) > 1 and gaps.any() else None,
        }


def _frame(methods: Areas, limit: float) -> pd.DataFrame:
    columns = {m: {item: areas.get(str(limit)) for item, areas in objects.items()} for m, objects in methods.items()}
    return pd.DataFrame(columns, dtype=float).sort_index()


def _table(frame: pd.DataFrame) -> tuple[list[str], list[list[Any]]]:
    table = pd.concat([frame, frame.mean().to_frame("Mean").T])
    for method in frame.columns.drop("centralized") if "centralized" in frame else ():
        both = frame[[method, "centralized"]].dropna()  # the mean's gap is over the objects that both have
        ours, theirs = (np.r_[frame[name], both[name].mean()] for name in both)
        table[f"gap_{method}"] = 100 * (ours - theirs) / np.where(theirs, theirs, np.nan)
    rows = [[item, *(None if np.isnan(v) else float(v) for v in values)] for item, values in table.iterrows()]
    return ["object", *table.columns], rows


def _analysis(frame: pd.DataFrame, limit: float) -> dict[str, Any]:
    scores = {method: frame[method].dropna() for method in frame}
    return {
        "format_version": 1,
        "fpr_limit": limit,
        "descriptive": {
            method: {"std": float(s.std(ddof=0)), "n": len(s)} | s.agg(["mean", "min", "max", "median"]).to_dict()
            for method, s in scores.items()
        },
        "comparisons": {
            f"{a}_vs_{b}": paired_statistics(scores[a].to_dict(), scores[b].to_dict())
            for a, b in combinations(scores, 2)
            if len(scores[a].index.intersection(scores[b].index)) >= 2
        },
    }


def _figures(methods: Areas, frame: pd.DataFrame, metric: str) -> dict[str, Figure]:
    bars, axes = charts.canvas(f"{metric} by object", 1.2 + 0.2 * frame.size + 0.15 * len(frame))
    height = 0.8 / len(methods)
    for i, method in enumerate(frame):
        axes.barh(
            np.arange(len(frame)) + i * height,
            frame[method],
            height,
            color=charts.COLOURS[i % 7],
            hatch=_HATCHES[i // 7 % 4],
            edgecolor="white",
            label=method,
        )
    axes.set_yticks(np.arange(len(frame)) + 0.4 - height / 2, map(charts.wrapped, frame.index))
    axes.set(xlabel=metric, xlim=(0, 1))
    axes.invert_yaxis()
    charts.legend_below(bars, axes)
    boxes, axes = charts.canvas(f"{metric} over objects", 1.4 + 0.45 * len(methods))
    axes.boxplot(
        [frame[m].dropna() for m in frame], orientation="horizontal", tick_labels=list(map(charts.wrapped, frame))
    )
    axes.set(xlabel=metric)
    heat = charts.heat_table(metric, list(frame.index), list(frame), frame.to_numpy(), metric)
    figures = {"bar_comparison": bars, "box_comparison": boxes, "performance_heatmap": heat}
    for item in frame.index:
        found = {
            m: sorted((float(x), y) for x, y in objects[item].items())
            for m, objects in methods.items()
            if item in objects
        }
        lines = {method: ([x for x, _ in points], [y for _, y in points]) for method, points in found.items()}
        name = re.sub(r"[/\\]", "_", item)
        figures[f"fpr_spro_curves/{name}"] = charts.curves(item, lines, "false-positive rate limit", "AUC-sPRO")
    return figures


def write_comparison(methods: Areas, out: Path, limit: float, formats: Collection[str]) -> None:
    frame = _frame(methods, limit)
    metric = f"AUC-sPRO@{limit:g}"
    (header, rows) = _table(frame)
    analysis = _analysis(frame, limit)
    if "csv" in formats:
        write_csv(out / "comparison_table.csv", header, rows)
        for other in MAX_FPRS:
            write_csv(out / f"comparison_table_fpr{other}.csv", *_table(_frame(methods, other)))
    if "json" in formats:
        write_json(out / "statistical_analysis.json", analysis)
        results = {
            m: {item: {"localization": {"auc_spro": a}} for item, a in found.items()} for m, found in methods.items()
        }
        combined = {"results_by_method": results, "statistical_analysis": analysis, "fpr_limit": limit}
        write_json(out / "combined_results.json", {"format_version": 1} | combined)
    if "markdown" in formats:
        pairs = [
            [name, shown(c["mean_diff"], "+.3f"), shown(c["cohens_d"], "+.2f")]
            + [shown(c[test] and c[test]["p_value"]) for test in ("paired_t_test", "wilcoxon")]
            for name, c in analysis["comparisons"].items()
        ]
        parts = [
            f"# Comparison in {metric}",
            markdown_table(header, [[row[0], *map(shown, row[1:])] for row in rows]),
            "A gap is in percent of the centralized score.",
            "## Pairs of methods, over the objects that both have",
            markdown_table(["pair", "mean difference", "Cohen's d", "p (paired t)", "p (Wilcoxon)"], pairs),
        ]
        write_text(out / "summary_report.md", "\n\n".join(parts) + "\n")
    if "plots" in formats:
        with charts.styled():
            for name, figure in _figures(methods, frame, metric).items():
                with atomic(out / f"{name}.png") as file:
                    file.write(charts.render(figure, "png"))
