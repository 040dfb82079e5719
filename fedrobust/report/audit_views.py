"""What is shown of an audit, as data: the report draws it with Matplotlib, and the dashboard with Plotly."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from fedrobust.report.audit_record import AuditRecord
from fedrobust.report.words import plain

_TOP_MEASURES = 15
_KINDS = ["clean", "corrupted", "adversarial", "novel", "unrecognisable", "dar"]
# Shifts raise these, often from nothing, so no share of them is lost.
_ERRORS = ("false_alarm_rate", "escape_rate", "log_loss")
_GAPS = {
    "performance_gap": "Accuracy, clean less shifted",
    "proportional_performance": "Share of the accuracy lost under shifts",
    "train_val_gap": "Accuracy, training less test",
}
TOPICS = {
    "clean": ("Clean images", "Each model on the whole sample, with nothing done to it."),
    "shifts": (
        "Shifted images",
        "Common corruptions, at the model's own fixed threshold. A gap is clean less shifted.",
    ),
    "adversarial": (
        "Evasion",
        "The share of images still decided rightly after the worst of the attacks that were run.",
    ),
    "dar": ("Five kinds of data", "The detection accuracy rate (DAR): the share handled rightly at one threshold."),
    "explanations": (
        "Explanation stability",
        "Clean against shifted, by whether the decision held. 1 means unchanged.",
    ),
    "uncertainty": ("Attacks on confidence", "Images changed to raise or lower the confidence, and not the answer."),
    "norms": ("Norms", "Measures of the weights, with batch norm folded in. log_ is base 10."),
    "sharpness": ("Sharpness", "The weight noise that costs 0.10 of accuracy, and what follows from it."),
    "train_val_gap": ("Training less test", "Each figure on the training images, less that on the test images."),
    "ranking": (
        "Robustness measures",
        "Kendall's tau between each measure and each gap, with 95% intervals over models.",
    ),
}


@dataclass(frozen=True)
class View:
    """`lines` has a column for each line over a numeric index, `heat` is darker where worse, `table` is only that.

    `intervals` has three columns: the value, and its low and high end.
    """

    kind: Literal["lines", "heat", "intervals", "table"]
    title: str
    frame: pd.DataFrame
    label: str = ""


def frame_of(record: AuditRecord, name: str) -> pd.DataFrame:
    frame = pd.DataFrame(record.tables[name], columns=record.columns[name])
    return frame.dropna(axis="columns", how="all")


def _pivot(frame: pd.DataFrame, index: str | list[str], values: str, columns: str = "model") -> pd.DataFrame:
    return frame.pivot_table(values, index, columns, sort=False)


def _shifts(frame: pd.DataFrame) -> Iterator[View]:
    metrics = [name for name in frame if f"{name}_gap" in frame]
    shifted = frame[frame["shift"] != "clean"]
    for metric in (metric for metric in metrics if metric not in ("log_loss", "f1")):
        yield View("lines", f"{metric}, mean over shifts", _pivot(frame, "severity", metric).sort_index(), metric)
    yield View("heat", f"{metrics[0]}, mean over severities", _pivot(frame, "shift", metrics[0]), metrics[0])
    if "false_alarm_rate" in frame:
        passed = 1 - _pivot(frame, "shift", "false_alarm_rate")
        yield View("heat", "good parts passed, mean over severities", passed, "share passed")
    columns = [name for metric in metrics for name in (metric, f"{metric}_gap", f"{metric}_gap_share") if name in frame]
    columns = [name for name in columns if not (name.startswith(_ERRORS) and name.endswith("_share"))]
    yield View("table", "Mean over all shifts and severities", shifted.groupby("model", sort=False)[columns].mean())


def _adversarial(frame: pd.DataFrame) -> Iterator[View]:
    for (norm, aim), part in frame.groupby(["norm", "aim"], sort=False):
        lines = _pivot(part, "epsilon", "accuracy")
        lines["random noise, worst model"] = part.groupby("epsilon")["accuracy_under_noise"].min()
        if norm == "linf":
            lines.index = pd.Index(255 * lines.index, name="epsilon in grey levels (of 255)")
        yield View("lines", f"{norm}: {aim} ({part['images'].iloc[0]} images)", lines, "share still right")
    yield View("table", "Every step", frame.set_index("model"))


def _dar(frame: pd.DataFrame) -> Iterator[View]:
    names = frame["model"] + (", " + frame["confidence"] if frame["confidence"].nunique() > 1 else "")
    table = frame.set_index(names.rename("model"))[[kind for kind in _KINDS if kind in frame]]
    yield View("heat", "Share handled rightly", table, "share")
    yield View("table", "By kind of data", table)


def _explanations(frame: pd.DataFrame) -> Iterator[View]:
    frame = frame.assign(decision=frame["decision_held"].map({True: "held", False: "changed"}))
    for metric in (metric for metric in ("ssim", "cosine") if metric in frame):
        yield View(
            "heat",
            f"{metric}, clean against shifted",
            _pivot(frame, ["method", "decision"], metric).sort_index(),
            metric,
        )
    columns = [name for name in ("ssim", "cosine", "on_defect", "on_defect_shifted", "defect_area") if name in frame]
    groups = frame.groupby(["model", "method", "decision"], sort=False)
    yield View(
        "table",
        "Means; on_defect is the share that falls on the true defect",
        groups[columns].mean().assign(pairs=groups.size()),
    )


def _uncertainty(frame: pd.DataFrame) -> Iterator[View]:
    yield View("heat", "Unknown images rejected", _pivot(frame, "model", "unknown_rejected", "aim"), "share")
    yield View("table", "By aim", frame.set_index("model"))


def _by_measure(frame: pd.DataFrame) -> Iterator[View]:
    yield View("table", "By model", frame.set_index("model").T.rename_axis("measure"))


def _ranking(frame: pd.DataFrame) -> Iterator[View]:
    for gap, part in frame[frame["gap"].str.endswith("accuracy")].groupby("gap", sort=False):
        top = part.head(_TOP_MEASURES).set_index("measure")[["tau", "tau_low", "tau_high"]]
        title = f"{_GAPS[str(gap).split()[0]]}: the strongest of {len(part)} measures"
        yield View("intervals", title, top, "Kendall's tau")
    yield View("table", "Every measure against every gap", frame.set_index("gap"))


def _in_plain_words(view: View, models: Collection[str]) -> View:
    def word(name: object) -> object:
        return plain(name) if isinstance(name, str) and not name.startswith(tuple(models)) else name

    frame = view.frame.rename(index=word, columns=word)
    frame = frame.map(word) if view.kind == "table" else frame
    title = re.sub(r"[\w.]+", lambda name: plain(name[0]), view.title)
    return View(view.kind, title, frame, plain(view.label))


def views(record: AuditRecord) -> dict[str, list[View]]:
    """By topic, for the parts that the audit ran."""
    makers: dict[str, Callable[[pd.DataFrame], Iterable[View]]] = {
        "clean": lambda frame: [View("table", "Clean figures", frame.set_index("model"))],
        "shifts": _shifts,
        "adversarial": _adversarial,
        "dar": _dar,
        "explanations": _explanations,
        "uncertainty": _uncertainty,
        **dict.fromkeys(("norms", "sharpness", "train_val_gap"), _by_measure),
        "ranking": _ranking,
    }
    models = {source.name for source in record.models}
    found = {name: make(frame_of(record, name)) for name, make in makers.items() if record.tables.get(name)}
    return {name: [_in_plain_words(view, models) for view in made] for name, made in found.items()}


def labels_of(index: pd.Index) -> list[str]:
    return [", ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in index]


def as_text(frame: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """A table's header and rows."""

    def cell(value: object) -> str:
        return (
            "-"
            if pd.isna(value)
            else format(value, ".3f" if abs(value) >= 0.1 or not value else "#.3g")
            if isinstance(value, float)
            else str(value)
        )

    flat = frame.reset_index()
    return labels_of(flat.columns), [list(map(cell, row)) for row in flat.itertuples(index=False)]


def cautions(record: AuditRecord) -> list[str]:
    attacked = {"adversarial", "dar"} & record.tables.keys()
    upper = "An attack that fails proves nothing: figures under attack are upper bounds, on the stated samples."
    return [*(f"Unreliable: {warning}" for warning in record.warnings), *([upper] if attacked else []), *record.notes]
