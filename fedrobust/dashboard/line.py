"""The page of a running line: its rates, its drift, and a queue of decisions for an operator to mark."""

import io
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.text import markdown_text, shown
from fedrobust.dashboard.drawing import IN_THE_URL, chart
from fedrobust.dashboard.finding import naming_errors
from fedrobust.data.images import read_image
from fedrobust.line.marks import mark
from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, Record
from fedrobust.report import charts

_CHARTED = 100_000
_LISTED = 50
_QUEUED = 6
_SHOWN_SIDE = 480
_PERIODS = {"1s": "second", "1min": "minute", "1h": "hour", "1D": "day"}
_MOST_PERIODS = 300
_MOST_DIGITS = 20


def _mark_shown(folder: Path, shown_row: dict[str, Any], right: bool) -> None:
    """Mark the decision of a card, unless the record was begun afresh and its number now means another."""
    number = shown_row["id"]
    try:
        with closing(Record(folder)) as record:
            require(record.get(number)["time"] == shown_row["time"], f"decision {number} is another one now; refresh")
            outcome = f"Decision {number}: the part was {mark(record, number, right)}."
    except FedRobustError as error:
        outcome = f"Not marked: {error}"
    st.session_state[f"outcome {number}"] = outcome


def _mark_typed(folder: Path, right: bool) -> None:
    """Mark the decision whose number was sent with this very click."""
    typed = st.session_state["number"].strip()
    upload = st.session_state["image"]
    try:
        require(typed.isdecimal() and len(typed) < _MOST_DIGITS, "Type the number of the decision first.")
        with closing(Record(folder)) as record:
            label = mark(record, int(typed), right, upload.getvalue() if upload else None)
        st.session_state["marked"] = st.success, f"Decision {int(typed)}: the part was {label}."
    except FedRobustError as error:
        st.session_state["marked"] = st.error, str(error)


def forget_queue() -> None:
    for key in list(st.session_state):
        if str(key).startswith(("queue", "outcome ")):
            del st.session_state[key]


def _rates(decisions: pd.DataFrame) -> Figure:
    span = decisions["time"].max() - decisions["time"].min()
    period = next((each for each in _PERIODS if span <= _MOST_PERIODS * pd.Timedelta(each)), "1D")
    flags = {
        "rejected": decisions["decision"] == DEFECTIVE,
        "errors": decisions["decision"] == ERROR,
        "with drift": decisions["drift"] != "",
    }
    shares = pd.DataFrame(flags).groupby(decisions["time"].dt.floor(period)).mean()
    lines = {name: (shares.index, shares[name]) for name in flags}
    figure = charts.curves(f"Share of the frames in each {_PERIODS[period]}", lines, "", "")
    (axes,) = figure.axes
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(shares.index[0] - pd.Timedelta(period), shares.index[-1] + pd.Timedelta(period))
    figure.set_figheight(2.8)
    highest = max(0.1, shares.to_numpy().max())
    axes.set_ylim(-0.03 * highest, 1.05 * highest)
    return figure


def _drift(decisions: pd.DataFrame) -> None:
    last = decisions.iloc[0]
    drifting = decisions[decisions["drift"] != ""]
    if last["drift"]:
        st.warning(markdown_text(f"Drift: {last['drift']}. Check the lamp, the lens and the camera."))
    elif len(drifting):
        earlier = drifting.iloc[0]
        st.info(markdown_text(f"No drift now. The last ended at {earlier['time']:%Y-%m-%d %H:%M}: {earlier['drift']}."))
    else:
        st.info("No drift has been named.")


def _queued(record: Record, row: dict[str, Any]) -> None:
    try:
        picture = read_image(record.image_path(row["image"]), None, None)
        file = io.BytesIO()
        picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        picture.save(file, "PNG", compress_level=1)
        st.image(file, width="stretch")
    except FedRobustError as error:
        st.warning(markdown_text(str(error)))
    verdict = "Passed" if row["decision"] == GOOD else "Rejected"
    score, threshold = (shown(row[key], ".3g") for key in ("score", "threshold"))
    st.markdown(f"**{row['id']}: {verdict}**, score {score}, threshold {threshold}")
    st.text(Path(row["source"]).name)
    with st.container(horizontal=True):
        for name, right in (("Right", True), ("Wrong", False)):
            st.button(name, f"{name} {row['id']}", on_click=_mark_shown, args=(record.folder, row, right))
    st.text(st.session_state.get(f"outcome {row['id']}", "Not marked yet."))


def _queue(record: Record) -> None:
    """The cards stay where they are until the operator asks for others, so that no click can land on another part."""
    st.subheader("Was the decision right?")
    rows = st.session_state.get(f"queue {record.folder}") or record.unmarked(_QUEUED)
    st.session_state[f"queue {record.folder}"] = rows
    st.caption(
        "Rejected and borderline frames that nobody has marked, the newest first." if rows else "None is waiting."
    )
    for at in range(0, len(rows), 3):
        for column, row in zip(st.columns(3), rows[at : at + 3], strict=False):
            with column.container(border=True):
                _queued(record, row)
    if rows:
        st.button("Show the next ones", on_click=forget_queue)


def _any_decision(record: Record) -> None:
    with st.expander("Mark any other decision, or correct a mark"):
        with st.form("any decision", border=False, enter_to_submit=False):
            st.text_input("Its number", key="number")
            st.file_uploader("Its image, if it passed clearly and was wrong", key="image")
            with st.container(horizontal=True):
                for name, right in (("It was right", True), ("It was wrong", False)):
                    st.form_submit_button(name, on_click=_mark_typed, args=(record.folder, right))
        say, text = st.session_state.pop("marked", (None, ""))
        if say:
            say(markdown_text(text))


def line(found: list[Path]) -> None:
    folder = st.selectbox("Line", found, key="line", on_change=forget_queue, **IN_THE_URL)
    st.button("Refresh", on_click=forget_queue)
    with naming_errors(folder), closing(Record(folder)) as record:
        decisions = pd.DataFrame(record.latest(_CHARTED))
        if not len(decisions):
            st.info("This line has made no decision yet.")
            return
        local = datetime.now().astimezone().tzinfo
        decisions["time"] = pd.to_datetime(decisions["time"]).dt.tz_convert(local).dt.tz_localize(None)
        counts = decisions["decision"].value_counts()
        st.markdown(
            f"Of the last {len(decisions):,} frames, **{counts.get(GOOD, 0):,} passed**, "
            f"**{counts.get(DEFECTIVE, 0):,} were rejected** and **{counts.get(ERROR, 0):,} gave an error**."
        )
        _drift(decisions)
        chart(partial(_rates, decisions))
        _queue(record)
        _any_decision(record)
        st.subheader("Recent decisions")
        names = {"id": "number", "label": "marked as"}
        columns = ["id", "decision", "score", "time", "source", "label", "error", "drift"]
        st.dataframe(
            decisions.head(_LISTED)[columns].fillna({"label": "", "error": ""}).rename(columns=names), hide_index=True
        )
