"""The page of a study: its findings, and any figure by setting and attack."""

from functools import partial
from pathlib import Path

import pandas as pd
import streamlit as st
from matplotlib.figure import Figure

from fedrobust.core.text import markdown_text
from fedrobust.dashboard.drawing import IN_THE_URL, chart, explain
from fedrobust.report import charts
from fedrobust.report.build import usual_metric
from fedrobust.report.caveats import caveats
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import ALONE, FEDERATED, POOLED, Dataset, arrange
from fedrobust.report.metrics import AUROC, ESCAPES, FALSE_ALARMS, OTHER_METRICS, Metric
from fedrobust.report.statistics import half_width
from fedrobust.report.words import Glossary
from fedrobust.study.results import read_results

_INTERVAL = "95% interval over seeds"
_ARMS = {"federated": FEDERATED, "each site alone": ALONE, "all images pooled": POOLED}
_METRICS = {metric.name: metric for metric in (ESCAPES, FALSE_ALARMS, AUROC, Metric("auc_spro"), *OTHER_METRICS)}


def _by_setting(frame: pd.DataFrame, metric: Metric) -> Figure:
    """A row for each setting of a study, with a marker for each attack."""
    settings = list(dict.fromkeys(frame["setting"]))
    series = {}
    for attack, rows in frame.groupby("attack", sort=False):
        aligned = rows.set_index("setting").reindex(settings)
        series[f" {attack}"] = aligned[metric.name], aligned[_INTERVAL]  # a leading _ would hide a name
    return charts.dots(metric.name, settings, series, f"mean and {_INTERVAL}", metric.is_rate)


def _figures(dataset: Dataset, glossary: Glossary) -> None:
    left, right = st.columns(2)
    metric = _METRICS[left.selectbox("Metric", list(_METRICS), key="metric", **IN_THE_URL)]
    model = right.selectbox("Model", list(_ARMS), key="arm", **IN_THE_URL)
    rows = []
    for group in dataset.groups:
        values = group.in_arm(_ARMS[model]).values(metric)
        rows.append((group.method, group.threat, values.mean(), half_width(values), len(values)))
    frame = pd.DataFrame(rows, columns=["setting", "attack", metric.name, _INTERVAL, "seeds"])
    chart(partial(_by_setting, frame, metric))
    explain(glossary, [metric.name, model, "seeds", *frame["setting"], *frame["attack"]])
    st.dataframe(frame, hide_index=True)


def study(folder: Path) -> None:
    results = read_results(folder)
    for status in {cell.status for cell in results.cells if cell.status.startswith("damaged")}:
        st.warning(markdown_text(status))
    datasets = {dataset.name: dataset for dataset in arrange(results)}
    name = st.selectbox("Data", list(datasets), key="data", **IN_THE_URL)
    if not name:
        st.info("No run of this study has finished.")
        return
    metric = usual_metric(list(datasets.values()))
    answers = findings(datasets[name], metric, Limits())
    glossary = Glossary()
    st.subheader("Findings")
    for question, answer in answers.items():
        st.markdown(f"**{question}** {markdown_text(answer)}")
    st.caption(f"Scores are {metric.name}. The study's report.html has all tables.")
    explain(glossary, [metric.name, *answers.values()])
    with st.expander("Before you rely on this"):
        st.markdown("\n".join(f"- {markdown_text(text)}" for text in caveats(results, [datasets[name]])))
    _figures(datasets[name], glossary)
