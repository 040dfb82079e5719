"""The page of runs: each run's own report, alone or beside another's."""

from pathlib import Path

import streamlit as st

from fedrobust.dashboard.finding import last_change, naming_errors
from fedrobust.report.run_page import run_page
from fedrobust.results.outputs import SUMMARY_FILE


@st.cache_data(max_entries=4, show_spinner="Reading the run")
def _page(folder: Path, changed: object) -> str:
    """Made anew, since a report.html that was found on the disk could hold any script."""
    return run_page(folder)


def runs(found: list[Path]) -> None:
    left, right = st.columns(2)
    first = left.selectbox("Run", found)
    second = right.selectbox("Beside", [run for run in found if run != first], None, placeholder="Another run")
    chosen = [run for run in (first, second) if run]
    for column, folder in zip(st.columns(len(chosen)), chosen, strict=True):
        with column, naming_errors(folder):
            st.iframe(_page(folder, last_change(folder / SUMMARY_FILE)))
