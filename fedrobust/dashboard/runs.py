"""The page of runs: each run's own report, alone or beside another's."""

from pathlib import Path

import streamlit as st

from fedrobust.dashboard.drawing import IN_THE_URL
from fedrobust.dashboard.finding import last_change, naming_errors
from fedrobust.report.run_page import run_page
from fedrobust.results.outputs import SUMMARY_FILE


@st.cache_data(max_entries=4, show_spinner="Reading the run")
def _page(folders: list[Path], changed: object) -> str:
    """Made anew, since a report.html that was found on the disk could hold any script."""
    return run_page(*folders)


def runs(found: list[Path]) -> None:
    left, right = st.columns(2)
    first = left.selectbox("Run", found, key="run", **IN_THE_URL)
    second = right.selectbox("Beside", found, None, key="beside", placeholder="Another run", **IN_THE_URL)
    chosen = list(dict.fromkeys(run for run in (first, second) if run))
    with naming_errors(" or ".join(map(str, chosen))):
        st.iframe(_page(chosen, last_change(*(folder / SUMMARY_FILE for folder in chosen))))
