"""The dashboard's frame, and its pages for studies and audits."""

import html
from pathlib import Path

import pandas as pd
import plotly.express as px
import streamlit as st
from plotly.graph_objects import Figure

from fedrobust.core.errors import FedRobustError
from fedrobust.core.text import markdown_text
from fedrobust.dashboard.finding import holding
from fedrobust.report.audit_record import AUDIT_FILE, read_audit
from fedrobust.report.audit_views import TOPICS, View, cautions, labels_of, views
from fedrobust.report.charts import COLOURS
from fedrobust.report.groups import AUROC, ESCAPES, FALSE_ALARMS, Metric, arrange
from fedrobust.report.statistics import half_width
from fedrobust.study.results import MANIFEST, read_results

_ARMS = {"federated": "federated", "alone": "local", "pooled": "centralized"}


def _names(index: pd.Index) -> list[str]:
    return [html.escape(label, quote=False) for label in labels_of(index)]  # Plotly reads tags in its text


def _figure(view: View) -> Figure:
    frame = view.frame.set_axis(_names(view.frame.columns), axis="columns")
    if view.kind == "lines":
        labels = {"value": view.label, "variable": ""}
        return px.line(frame, markers=True, labels=labels, range_y=(-0.03, 1.03), color_discrete_sequence=COLOURS)
    frame = frame.set_axis(_names(frame.index))
    height = 220 + 24 * len(frame)
    if view.kind == "heat":
        options = {"text_auto": ".2f", "aspect": "auto", "color_continuous_scale": "cividis", "range_color": (0, 1)}
        return px.imshow(frame, height=height, **options).update_xaxes(type="category")
    value, low, high = frame.to_numpy().T
    errors = {"error_x": high - value, "error_x_minus": value - low}
    figure = px.scatter(x=value, y=frame.index, labels={"x": view.label, "y": ""}, height=height, **errors)
    return figure.update_yaxes(autorange="reversed")


def _audits(folders: list[Path]) -> None:
    if not (folder := st.sidebar.selectbox("Audit", holding(folders, AUDIT_FILE))):
        st.info("No audit was found. Make one with `fedrobust audit detector`.")
        return
    record = read_audit(folder)
    names = [source.name for source in record.models]
    shown = st.sidebar.multiselect("Models", names, names) or names
    tables = {
        name: [row for row in rows if row.get("model", shown[0]) in shown] for name, rows in record.tables.items()
    }
    warnings, notes = st.container(), st.expander("Before you rely on this")
    for text in cautions(record):
        (warnings.warning if text.startswith("Unreliable") else notes.caption)(markdown_text(text))
    found = views(record.model_copy(update={"tables": tables}))
    for tab, (name, items) in zip(st.tabs([TOPICS[name][0] for name in found]), found.items(), strict=True):
        tab.caption(TOPICS[name][1])
        drawn = [view for view in items if view.kind != "table"]
        for at in range(0, len(drawn), 2):
            for column, view in zip(tab.columns(2), drawn[at : at + 2], strict=False):
                column.plotly_chart(
                    _figure(view).update_layout(title=view.title, legend={"orientation": "h", "y": -0.25})
                )
        for view in (view for view in items if view.kind == "table"):
            tab.caption(markdown_text(view.title))
            tab.dataframe(view.frame.reset_index(), hide_index=True)


def _studies(folders: list[Path]) -> None:
    if not (folder := st.sidebar.selectbox("Study", holding(folders, MANIFEST))):
        st.info("No study was found. Make one with `fedrobust study`.")
        return
    datasets = {dataset.name: dataset for dataset in arrange(read_results(folder))}
    if not (name := st.sidebar.selectbox("Data", list(datasets))):
        st.info("No cell of this study has finished.")
        return
    metrics = {metric.name: metric for metric in (Metric("auc_spro"), AUROC, FALSE_ALARMS, ESCAPES)}
    metric, arm = st.sidebar.selectbox("Metric", list(metrics)), st.sidebar.selectbox("Arm", list(_ARMS))
    runs = [(group, group.values(metrics[metric], _ARMS[arm])) for group in datasets[name].groups]
    rows = [(g.method, g.threat, values.mean(), half_width(values), len(values)) for g, values in runs]
    frame = pd.DataFrame(rows, columns=["setting", "attack", metric, "95% interval over seeds", "seeds"])
    escaped = frame.assign(setting=_names(frame["setting"]), attack=_names(frame["attack"]))
    options = {"error_x": "95% interval over seeds", "color_discrete_sequence": COLOURS, "symbol": "attack"}
    figure = px.scatter(escaped, metric, "setting", color="attack", height=260 + 22 * len(frame), **options)
    st.plotly_chart(
        figure.update_traces(marker_size=10).update_layout(scattermode="group").update_traces(orientation="h")
    )
    st.dataframe(frame, hide_index=True)
    st.caption("The study's report.html has the findings, the intervals over test images, and the caveats.")


def show(data_root: Path | None, folders: list[Path]) -> None:
    st.set_page_config("fedrobust", layout="wide")
    page = st.sidebar.radio("fedrobust", ["Live lab", "Audits", "Studies"])
    st.header(page)
    try:
        if page == "Live lab":
            from fedrobust.dashboard.lab import lab

            lab(folders, data_root)
        else:
            (_audits if page == "Audits" else _studies)(folders)
    except (FedRobustError, OSError) as error:
        st.error(markdown_text(str(error)))
