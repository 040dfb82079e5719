"""The dashboard's frame, and its page for audits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import streamlit as st

from fedrobust.core.text import markdown_text
from fedrobust.dashboard.drawing import IN_THE_URL, chart, explain
from fedrobust.dashboard.finding import holding, naming_errors
from fedrobust.dashboard.runs import runs
from fedrobust.dashboard.studies import study
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.line.tables import RECORD_FILE
from fedrobust.report.audit_record import AUDIT_FILE, read_audit
from fedrobust.report.audit_views import TOPICS, cautions, labels_of, views
from fedrobust.report.audits import figure_of
from fedrobust.report.words import Glossary
from fedrobust.results.outputs import SUMMARY_FILE
from fedrobust.study.results import MANIFEST


def _audit(folder: Path) -> None:
    record = read_audit(folder)
    names = [source.name for source in record.models]
    shown = st.multiselect("Models", names, names, key="models", **IN_THE_URL) or names
    tables = {
        name: [row for row in rows if row.get("model", shown[0]) in shown] for name, rows in record.tables.items()
    }
    warnings = st.container()
    notes = st.expander("Before you rely on this")
    for text in cautions(record):
        (warnings.warning if text.startswith("Unreliable") else notes.caption)(markdown_text(text))
    found = views(record.model_copy(update={"tables": tables}))
    topics = {TOPICS[name][0]: name for name in found}
    topic = topics.get(st.radio("Topic", list(topics), key="topic", horizontal=True, **IN_THE_URL) or "")
    if not topic:
        return
    items = found[topic]
    st.caption(TOPICS[topic][1])
    explain(Glossary(), (text for view in items for text in (view.title, *labels_of(view.frame.columns))))
    drawn = [view for view in items if view.kind != "table"]
    for at in range(0, len(drawn), 2):
        for column, view in zip(st.columns(2), drawn[at : at + 2], strict=False):
            with column:
                chart(partial(figure_of, view))
    for view in (view for view in items if view.kind == "table"):
        st.caption(markdown_text(view.title))
        st.dataframe(view.frame.reset_index(), hide_index=True)


def _one_of(name: str, draw: Callable[[Path], None]) -> Callable[[list[Path]], None]:
    def page(found: list[Path]) -> None:
        folder = st.selectbox(name, found, key=name.lower(), **IN_THE_URL)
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
        "Studies": ([MANIFEST], "study", _one_of("Study", study)),
        "Audits": ([AUDIT_FILE], "audit", _one_of("Audit", _audit)),
        "Live lab": ([MODEL_FILE, AUDIT_FILE, RECORD_FILE], "simulate", live_lab),
    }
    st.set_page_config("fedrobust", layout="wide")
    found = {name: holding(folders, *markers) for name, (markers, _, _) in pages.items()}
    first = next((at for at, name in enumerate(pages) if found[name]), 0)
    page = st.radio("fedrobust", list(pages), first, key="page", horizontal=True, **IN_THE_URL)
    _, command, draw = pages[page]
    if found[page]:
        draw(found[page])
    else:
        st.info(f"Nothing was found for this page. `fedrobust {command}` makes what it shows.")
