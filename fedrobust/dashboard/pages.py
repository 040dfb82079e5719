"""The dashboard's frame, and its pages for studies and audits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import streamlit as st
from matplotlib.figure import Figure

from fedrobust.core.text import markdown_text
from fedrobust.dashboard.drawing import chart, explain
from fedrobust.dashboard.finding import holding, naming_errors
from fedrobust.dashboard.line import forget_queue, line
from fedrobust.dashboard.runs import runs
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.line.record import RECORD_FILE
from fedrobust.report import charts
from fedrobust.report.audit_record import AUDIT_FILE, read_audit
from fedrobust.report.audit_views import TOPICS, cautions, labels_of, views
from fedrobust.report.audits import figure_of
from fedrobust.report.groups import AUROC, ESCAPES, FALSE_ALARMS, OTHER_METRICS, Metric, arrange
from fedrobust.report.statistics import half_width
from fedrobust.report.words import Glossary
from fedrobust.results.outputs import SUMMARY_FILE
from fedrobust.study.results import MANIFEST, read_results

_INTERVAL = "95% interval over seeds"
_ARMS = {"federated": "federated", "each site alone": "local", "all images pooled": "centralized"}


def _by_setting(frame: pd.DataFrame, metric: str) -> Figure:
    """A row for each setting of a study, with a marker for each attack."""
    settings = list(dict.fromkeys(frame["setting"]))
    series = {}
    for attack, rows in frame.groupby("attack", sort=False):
        aligned = rows.set_index("setting").reindex(settings)
        series[f" {attack}"] = aligned[metric], aligned[_INTERVAL]  # a leading _ would hide a name
    return charts.dots(metric, settings, series, f"mean and {_INTERVAL}")


def _audit(folder: Path) -> None:
    record = read_audit(folder)
    glossary = Glossary()
    names = [source.name for source in record.models]
    shown = st.multiselect("Models", names, names) or names
    tables = {
        name: [row for row in rows if row.get("model", shown[0]) in shown] for name, rows in record.tables.items()
    }
    warnings = st.container()
    notes = st.expander("Before you rely on this")
    for text in cautions(record):
        (warnings.warning if text.startswith("Unreliable") else notes.caption)(markdown_text(text))
    found = views(record.model_copy(update={"tables": tables}))
    for tab, (name, items) in zip(st.tabs([TOPICS[name][0] for name in found]), found.items(), strict=True):
        with tab:
            st.caption(TOPICS[name][1])
            explain(glossary, (text for view in items for text in (view.title, *labels_of(view.frame.columns))))
            drawn = [view for view in items if view.kind != "table"]
            for at in range(0, len(drawn), 2):
                for column, view in zip(st.columns(2), drawn[at : at + 2], strict=False):
                    with column:
                        chart(partial(figure_of, view))
            for view in (view for view in items if view.kind == "table"):
                st.caption(markdown_text(view.title))
                st.dataframe(view.frame.reset_index(), hide_index=True)


def _study(folder: Path) -> None:
    results = read_results(folder)
    columns = st.columns(3)
    for status in {cell.status for cell in results.cells if cell.status.startswith("damaged")}:
        st.warning(markdown_text(status))
    datasets = {dataset.name: dataset for dataset in arrange(results)}
    name = columns[0].selectbox("Data", list(datasets))
    if not name:
        st.info("No run of this study has finished.")
        return
    metrics = {metric.name: metric for metric in (ESCAPES, FALSE_ALARMS, AUROC, Metric("auc_spro"), *OTHER_METRICS)}
    metric = columns[1].selectbox("Metric", list(metrics))
    arm = columns[2].selectbox("Model", list(_ARMS))
    found = [(group, group.values(metrics[metric], _ARMS[arm])) for group in datasets[name].groups]
    rows = [(g.method, g.threat, values.mean(), half_width(values), len(values)) for g, values in found]
    frame = pd.DataFrame(rows, columns=["setting", "attack", metric, _INTERVAL, "seeds"])
    chart(partial(_by_setting, frame, metric))
    explain(Glossary(), [metric, arm, "seeds", *frame["setting"], *frame["attack"]])
    st.dataframe(frame, hide_index=True)
    st.caption("The study's report.html has the findings, the intervals over test images, and the caveats.")


def _one_of(name: str, draw: Callable[[Path], None]) -> Callable[[list[Path]], None]:
    def page(found: list[Path]) -> None:
        folder = st.selectbox(name, found)
        with naming_errors(folder):
            draw(folder)

    return page


def show(data_root: Path | None, folders: list[Path]) -> None:
    def live_lab(_: list[Path]) -> None:
        from fedrobust.dashboard.lab import lab

        with naming_errors("this model"):
            lab(folders, data_root)

    pages = {  # what each needs, the command that makes it, and how it is drawn
        "Runs": ([SUMMARY_FILE], "simulate", runs),
        "Line": ([RECORD_FILE], "serve", line),
        "Studies": ([MANIFEST], "study", _one_of("Study", _study)),
        "Audits": ([AUDIT_FILE], "audit", _one_of("Audit", _audit)),
        "Live lab": ([MODEL_FILE, AUDIT_FILE], "simulate", live_lab),
    }
    st.set_page_config("fedrobust", layout="wide")
    found = {name: holding(folders, *markers) for name, (markers, _, _) in pages.items()}
    st.session_state.setdefault("page", next((name for name in pages if found[name]), "Runs"))
    page = st.radio("fedrobust", list(pages), key="page", horizontal=True, on_change=forget_queue)
    _, command, draw = pages[page]
    if found[page]:
        draw(found[page])
    else:
        st.info(f"Nothing was found for this page. `fedrobust {command}` makes what it shows.")
