"""What the dashboard's pages share in drawing. Its charts are those of the reports."""

import html
import threading
from collections.abc import Callable, Iterable
from typing import Any

import streamlit as st
from matplotlib.figure import Figure

from fedrobust.core.text import markdown_text
from fedrobust.report import charts
from fedrobust.report.page import draw
from fedrobust.report.words import Glossary

# For a widget with a key: its value is in the page's address, and stays while another page is shown.
IN_THE_URL: dict[str, Any] = {"bind": "query-params", "persist_state": "session"}
_DRAWING = threading.Lock()  # each visitor has a thread, and matplotlib's style is the whole process's
# Streamlit takes the sources out of a <picture>, so both layouts are sent, and one is hidden.
_STYLE = """<style>
img.chart { max-width: 100%; }
@media (max-width: 600px) { img.chart.wide { display: none; } }
@media (min-width: 601px) { img.chart.narrow { display: none; } }
</style>"""


def chart(make: Callable[[], Figure]) -> None:
    with _DRAWING, charts.styled():
        drawn = draw(make(), "png")
    title = html.escape(drawn.title)
    layouts = {"wide": drawn.uri, "narrow": drawn.narrow or drawn.uri}
    images = "".join(f'<img class="chart {name}" alt="{title}" src="{uri}">' for name, uri in layouts.items())
    st.html(f"<div>{_STYLE}{images}</div>")


def explain(glossary: Glossary, texts: Iterable[str]) -> None:
    terms = glossary.new_in(texts)
    if terms:
        st.caption("  \n".join(f"*{markdown_text(term)}*: {markdown_text(text)}." for term, text in terms.items()))
