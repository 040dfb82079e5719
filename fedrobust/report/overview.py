"""The table that a paper has: methods against data sets, with their cost and their fairness to the sites."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedrobust.core.files import write_csv
from fedrobust.core.text import shown
from fedrobust.fairness import compute_jains_index
from fedrobust.report import charts
from fedrobust.report.groups import ALONE, FEDERATED, NO_ATTACK, POOLED, Dataset, Group
from fedrobust.report.metrics import AUROC, EQUAL_ESCAPES, ESCAPES, FALSE_ALARMS, MISTAKES, Metric
from fedrobust.report.page import Chart, Item, Table
from fedrobust.report.statistics import half_width, with_interval

ABOUT = (
    "Means over the sites that are honest in every setting. † marks a figure that leaves out sites with no threshold. "
    "Seconds are for the first data set and seed, from the image files to every site's model, with all sites on one "
    "machine; pooling and going alone are timed only for other libraries' models. The worst site and Jain's index are "
    "found for each seed and data set, and then averaged."
)
_MEAN = "mean"


def _references(dataset: Dataset) -> Iterator[Group]:
    for kind, group in dataset.plainest_by_kind.items():
        yield group.in_arm(ALONE, f"{kind}, alone")
        yield group.in_arm(POOLED, f"{kind}, pooled")
    yield from dataset.baselines


def _label(group: Group) -> str:
    return f"{group.method}, under {group.threat}" if group.attacked and group.arm == FEDERATED else group.method


class Overview:
    """Each method's group on each data set. References come first, and attacked settings last."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        categories = [dataset.reference.cells[0].category for dataset in datasets]
        self.columns = categories if len(set(categories)) == len(datasets) else [each.name for each in datasets]
        self.rows = dict[str, dict[str, Group]]()
        for column, dataset in zip(self.columns, datasets, strict=True):
            for group in (*_references(dataset), *sorted(dataset.groups, key=lambda group: group.threat != NO_ATTACK)):
                self.rows.setdefault(_label(group), {})[column] = group

    def _columns_with(self, metric: Metric) -> list[str]:
        def has_it(column: str) -> bool:
            return any(not np.isnan(row[column].mean(metric)) for row in self.rows.values() if column in row)

        return list(filter(has_it, self.columns))

    def _samples(self, row: dict[str, Group], metric: Metric) -> dict[str, np.ndarray]:
        """The figure for each seed, by column. A mean needs the same seeds on all the data."""
        columns = self._columns_with(metric)
        samples = {column: row[column].values(metric) if column in row else np.array([np.nan]) for column in columns}
        if len(columns) < 2:
            return samples
        seeds = {tuple(cell.config.seed for cell in row[c].cells) if c in row else () for c in columns}
        return samples | {_MEAN: np.mean(list(samples.values()), 0) if len(seeds) == 1 else np.array([np.nan])}

    def table(self, metric: Metric) -> Table:
        def entry(row: dict[str, Group], column: str, values: np.ndarray) -> str:
            groups = row.values() if column == _MEAN else [row[column]] if column in row else []
            lacks_sites = metric in (ESCAPES, FALSE_ALARMS) and any(np.isnan(g.by_site(metric)).any() for g in groups)
            text = with_interval(100 * values, ".1f") if metric.is_rate else with_interval(values)
            return text + ("†" if lacks_sites and text != "-" else "")

        samples = {name: self._samples(row, metric) for name, row in self.rows.items()}
        rows = [
            [name, *(entry(self.rows[name], column, values) for column, values in by_column.items())]
            for name, by_column in samples.items()
        ]
        title = metric.name + (", in %" if metric.is_rate else "")
        return Table(f"methods_{metric.key}", title, ["method", *next(iter(samples.values()))], rows)

    def costs(self) -> Table:
        header = ["method", "seconds", "MB sent", "worst site's escapes", "worst site's false alarms", "Jain's index"]
        rows = [[name, *_cost(list(row.values())), *_fairness(list(row.values()))] for name, row in self.rows.items()]
        return Table("methods_cost", "Cost, and fairness to the sites by the defects that they catch", header, rows)

    def _chart(self, metric: Metric) -> Chart:
        last = [list(self._samples(row, metric).values())[-1] for row in self.rows.values()]
        series = {"": ([values.mean() for values in last], [half_width(values) for values in last])}
        title = "Mean over the data sets" if len(self.columns) > 1 else self.columns[0]
        return Chart("methods", charts.dots(title, list(self.rows), series, metric.name, metric.is_rate))

    def _metrics(self, metric: Metric) -> list[Metric]:
        wanted = dict.fromkeys((EQUAL_ESCAPES, ESCAPES, FALSE_ALARMS, AUROC, metric, Metric("auc_spro", metric.limit)))
        return [each for each in wanted if self._columns_with(each)]

    def items(self, metric: Metric) -> list[Item]:
        metrics = self._metrics(metric)
        return [*map(self._chart, metrics[:1]), *map(self.table, metrics), self.costs()]

    def winners(self) -> dict[str, str]:
        """For each data set, the method with the fewest escapes, whatever it needs to share."""
        answers = {}
        for column in self._columns_with(EQUAL_ESCAPES):
            groups = {name: row[column] for name, row in self.rows.items() if column in row}
            clean = {name: group for name, group in groups.items() if name == group.method}
            least = -max(group.merit(EQUAL_ESCAPES) for group in clean.values())
            best = [name for name, group in clean.items() if np.isclose(group.mean(EQUAL_ESCAPES), least)]
            named = "; ".join(best) if len(best) <= 3 else f"{len(best)} methods"
            answers[column] = f"The fewest {EQUAL_ESCAPES.name}, {least:.0%}, are those of {named}."
        return answers

    def write_figures(self, path: Path, metric: Metric) -> None:
        """Every figure of the tables as a number, for other programs."""
        rows = [
            [name, column, each.name, values.mean(), half_width(values), len(values)]
            for name, row in self.rows.items()
            for each in (*self._metrics(metric), MISTAKES)
            for column, values in self._samples(row, each).items()
            if not np.isnan(values).any()
        ]
        known = [[None if isinstance(value, float) and np.isnan(value) else value for value in row] for row in rows]
        write_csv(path, ["method", "data", "figure", "mean", "half_interval", "seeds"], known)


def _cost(groups: list[Group]) -> list[str]:
    """The seconds on the first data set, and the mean megabytes over all. Pooling sends the images themselves."""
    is_baseline = FEDERATED not in next(iter(groups[0].cells[0].summary["clients"].values()))
    seconds = groups[0].cells[0].seconds if groups[0].arm == FEDERATED or is_baseline else None
    took = shown(seconds, ",.0f")
    if groups[0].arm != FEDERATED:
        return [took, "0" if groups[0].arm == ALONE else "all images"]
    sent = [np.mean([sum(cell.summary["bytes_sent"].values()) for cell in group.cells]) for group in groups]
    return [took, f"{np.mean(sent) / 1e6:,.1f}"]


def _fairness(groups: list[Group]) -> list[str]:
    """The worst site's escapes and false alarms, and Jain's index of the shares of defects that the sites catch."""

    def by_run(rate: Metric) -> list[np.ndarray]:
        runs = [sites[~np.isnan(sites)] for group in groups for sites in group.by_site(rate)]
        return [sites for sites in runs if len(sites)]

    worst = [[sites.max() for sites in by_run(rate)] for rate in (ESCAPES, FALSE_ALARMS)]
    indices = [compute_jains_index(1 - sites) for sites in by_run(ESCAPES) if sites.min() < 1]
    return [*(f"{np.mean(each):.0%}" if each else "-" for each in worst), f"{np.mean(indices):.3f}" if indices else "-"]
