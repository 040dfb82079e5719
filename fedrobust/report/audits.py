"""An audit's sections of a report."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedrobust.report import charts
from fedrobust.report.audit_record import AuditRecord
from fedrobust.report.audit_views import TOPICS, View, as_text, cautions, frame_of, labels_of, views
from fedrobust.report.page import Chart, Item, Page, Section, Table, write_page
from fedrobust.report.words import plain

_MOST_PICTURES = 6


def _correlations(view: View) -> Figure:
    frame = view.frame
    figure, axes = charts.canvas(view.title, 1.2 + 0.25 * len(frame))
    value, low, high = frame.to_numpy().T
    axes.hlines(frame.index, low, high, color=charts.COLOURS[0], linewidth=1)
    axes.plot(value, frame.index, "o", color=charts.COLOURS[0])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlim=(-1.03, 1.03), ylim=(len(frame) - 0.5, -0.5), xlabel=view.label)
    axes.tick_params("y", labelsize=8)
    return figure


def figure_of(view: View) -> Figure:
    """The chart of any view but a table."""
    frame = view.frame
    if view.kind == "heat":
        values = frame.to_numpy(float)
        return charts.heat_table(view.title, labels_of(frame.index), labels_of(frame.columns), values, view.label)
    if view.kind == "lines":
        lines = {f" {column}": (frame.index, frame[column]) for column in frame}  # a leading _ would hide a name
        return charts.curves(view.title, lines, frame.index.name, view.label)
    return _correlations(view)


def _item(name: str, view: View) -> Item:
    if view.kind == "table":
        return Table(name, view.title, *as_text(view.frame))
    return Chart(name, figure_of(view))


def _picture(picture: dict[str, Any]) -> Chart:
    figure = Figure(figsize=(charts.WIDTH, 3.6), layout="constrained")
    figure.suptitle(picture["model"], fontsize=11)
    grid = figure.subplots(2, len(picture["columns"]), squeeze=False)
    for column, (name, pair) in zip(grid.T, picture["columns"], strict=True):
        column[0].set_title(plain(name), fontsize=9)
        for axes, values in zip(column, pair, strict=True):
            axes.imshow(np.array(values, np.uint8), cmap="inferno", vmin=0)
            axes.set(xticks=[], yticks=[])
    for axes, label in zip(grid[:, 0], ("clean", plain("{} {}".format(*picture["shift"]))), strict=True):
        axes.set_ylabel(label, fontsize=9)
    return Chart("explained", figure)


def audit_sections(record: AuditRecord, prefix: str = "") -> list[Section]:
    """With a `prefix` they are for another report, and the first one carries the audit's cautions."""
    sections = {
        name: Section(prefix + TOPICS[name][0], TOPICS[name][1], [_item(name, view) for view in found])
        for name, found in views(record).items()
    }
    if "explanations" in sections:
        sections["explanations"].items += map(_picture, record.pictures[:_MOST_PICTURES])
    if prefix:
        sections["clean"].text = " ".join(
            [sections["clean"].text, *(f"{text.rstrip('.')}." for text in cautions(record))]
        )
    return list(sections.values())


def findings(record: AuditRecord) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {source.name: {} for source in record.models}
    frames = {name: frame_of(record, name) for name in TOPICS if record.tables.get(name)}
    metric = record.columns["clean"][1]
    for model, answers in found.items():
        own = {name: frame[frame["model"] == model] for name, frame in frames.items() if "model" in frame}
        answers["Clean:"] = (
            f"{plain(metric)} {own['clean'][metric].iloc[0]:.3f} on {own['clean']['images'].iloc[0]} images."
        )
        if len(own.get("shifts", ())) > 1:
            shifted = own["shifts"][own["shifts"]["shift"] != "clean"]
            means = shifted.groupby("shift")[metric].mean()
            answers["Shifted:"] = (
                f"{plain(metric)} {means.mean():.3f} on average, and {means.min():.3f} under {plain(means.idxmin())}."
            )
            if "false_alarm_rate" in shifted:
                answers["Shifted:"] += f" {shifted['false_alarm_rate'].mean():.0%} of good parts are rejected."
        if "adversarial" in own:
            last = own["adversarial"].groupby(["norm", "aim"], sort=False).tail(1).itertuples()
            left = [
                f"{r.accuracy:.0%} of {r.images} at a {plain(r.norm)} of {r.epsilon:.3g} ({plain(r.aim)})" for r in last
            ]
            answers["Still right under attack:"] = "; ".join(left) + "."
        if "dar" in own:
            answers["DAR:"] = ", ".join(f"{r.dar:.1%} by {r.confidence}" for r in own["dar"].itertuples()) + "."
    return found


def write_audit_report(record: AuditRecord, out: Path) -> None:
    lead = "How the models stand up to shifted, attacked and unknown images. Each table is a CSV file too."
    with charts.styled():
        title = f"Audit of {len(record.models)} {record.kind}" + ("s" if len(record.models) > 1 else "")
        sections = audit_sections(record)
        write_page(Page(title, lead, findings(record), cautions(record), sections, record.settings), out)
