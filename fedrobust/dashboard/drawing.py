"""What the dashboard's pages share in drawing."""

import html
import textwrap
from collections.abc import Iterable

import streamlit as st
from plotly.graph_objects import Figure

from fedrobust.core.text import markdown_text
from fedrobust.report.words import Glossary


def label(text: str, width: int = 20) -> str:
    """Plotly reads tags in its text. Short lines leave a phone room for the chart."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(text, width))


def chart(figure: Figure, title: str = "") -> None:
    if title:
        st.markdown(f"**{markdown_text(title)}**")
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "title": None}
    figure.update_layout(legend=legend, margin={"t": 10, "r": 0}, dragmode=False, coloraxis_showscale=False)
    st.plotly_chart(figure.update_yaxes(automargin=True), config={"displayModeBar": False})


def explain(glossary: Glossary, texts: Iterable[str]) -> None:
    if terms := glossary.new_in(texts):
        st.caption("  \n".join(f"*{markdown_text(term)}*: {markdown_text(text)}." for term, text in terms.items()))
