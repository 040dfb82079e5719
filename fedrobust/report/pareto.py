"""The trade-offs between a study's settings, going alone among them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedrobust.report import charts
from fedrobust.report.groups import ALONE, Dataset, Group
from fedrobust.report.metrics import ESCAPES, FALSE_ALARMS, Metric
from fedrobust.report.page import Chart, Item, Table
from fedrobust.report.statistics import pareto_front

ABOUT = (
    "A setting is on the Pareto front if no other is at least as good on escapes plus false alarms, the score, "
    "privacy, the worst attack and the worst site, and better on one. Going alone has epsilon 0, and no attack reaches "
    "it. A setting that met no attack counts as withstanding none, and one that decides no better than chance is "
    "never on the front. Noise is ignored here, and so is how many attacks each met: see the table."
)


class Candidate(NamedTuple):
    """A setting with no attack, and the same under each attack that it met."""

    clean: Group
    attacked: list[Group]

    def under_worst_attack(self, metric: Metric) -> float:
        if self.clean.arm == ALONE:
            return self.clean.mean(metric)
        if not self.attacked:
            return np.nan
        return min(self.clean, *self.attacked, key=lambda group: group.merit(metric)).mean(metric)

    def at_worst_site(self, metric: Metric) -> float:
        merits = np.ma.masked_invalid(metric.sign * self.clean.by_site(metric))
        return float(metric.sign * merits.min(1).filled(np.nan).mean())

    def figures(self, metric: Metric) -> list[float]:
        return [self.clean.mean(metric), self.under_worst_attack(metric), self.at_worst_site(metric)]


def on_the_front(candidates: list[Candidate], judge: Metric, metric: Metric) -> np.ndarray:
    merits = [
        [-each.clean.epsilon, *(m.sign * figure for m in (judge, metric) for figure in each.figures(m))]
        for each in candidates
    ]
    points = np.nan_to_num(merits, nan=-np.inf, neginf=-np.inf)
    can_see = np.array([not each.clean.is_blind for each in candidates])
    front = np.zeros(len(candidates), bool)
    front[can_see] = pareto_front(points[can_see])
    return front


def _row(candidate: Candidate, judge: Metric, metric: Metric, is_on_front: bool) -> list[str]:
    def shown(value: float, of: Metric) -> str:
        return "-" if np.isnan(value) else format(value, of.spec)

    group = candidate.clean
    return [
        group.method,
        "none" if np.isinf(group.epsilon) else f"{group.epsilon:,.4g}",
        *(shown(group.mean(rate), rate) for rate in (ESCAPES, FALSE_ALARMS)),
        shown(candidate.under_worst_attack(judge), judge) if judge.is_rate else "-",
        *(shown(figure, metric) for figure in candidate.figures(metric)),
        "-" if group.arm == ALONE else str(len(candidate.attacked)),
        "yes" if is_on_front else "",
    ]


def trade_offs(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    if not dataset.clean:
        return
    candidates = [
        Candidate(clean, [group for group in dataset.groups if group.attacked and group.method == clean.method])
        for clean in dataset.clean
    ]
    candidates.append(Candidate(dataset.alone(metric), []))
    judge = dataset.judge(metric)
    front = on_the_front(candidates, judge, metric)

    names = [each.clean.method + (" ★" if is_on else "") for each, is_on in zip(candidates, front, strict=True)]
    counts = ["no attack", "worst attack tried", "worst site"]
    figures = np.array([each.figures(judge) for each in candidates])
    series = {count: (values.tolist(), None) for count, values in zip(counts, figures.T, strict=True)}
    title = f"{dataset.name} (★: on the Pareto front)"
    yield Chart("pareto", charts.dots(title, names, series, judge.name, judge.is_rate))
    header = ["setting", "epsilon", "escapes", "false alarms", "both, under the worst attack"]
    yield Table(
        "pareto",
        f"{dataset.name}: mistakes, and then {metric.name} on three counts",
        [*header, *counts, "attacks tried", "Pareto front"],
        [_row(each, judge, metric, is_on) for each, is_on in zip(candidates, front, strict=True)],
    )
