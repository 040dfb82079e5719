"""What the dashboard's pages share in drawing. Its charts are those of the reports."""

import html
import threading
from collections.abc import Callable, Iterable

import streamlit as st
from matplotlib.figure import Figure

from fedrobust.core.text import markdown_text
from fedrobust.report import charts
from fedrobust.report.page import draw
from fedrobust.report.words import Glossary

_DRAWING = threading.Lock()  # each visitor has a thread, and matplotlib's style is the whole process's


def chart(make: Callable[[], Figure]) -> None:
    with _DRAWING, charts.styled():
        drawn = draw(make(), "png")
    for_a_phone = f'<source media="(max-width: 600px)" srcset="{drawn.narrow}">' if drawn.narrow else ""
    image = f'<img alt="{html.escape(drawn.title)}" src="{drawn.uri}" style="max-width: 100%">'
    st.html(f"<picture>{for_a_phone}{image}</picture>")


def explain(glossary: Glossary, texts: Iterable[str]) -> None:
    terms = glossary.new_in(texts)
    if terms:
        st.caption("  \n".join(f"*{markdown_text(term)}*: {markdown_text(text)}." for term, text in terms.items()))
