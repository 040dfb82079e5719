"""What each part of the report shows for one data set."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from fedrobust.evaluation.spro import CURVE_FPRS
from fedrobust.report import charts, fairness_tables, pareto
from fedrobust.report.groups import POOLED, Dataset, Group
from fedrobust.report.metrics import AUROC, ESCAPES, FALSE_ALARMS, OTHER_METRICS, Metric
from fedrobust.report.page import Chart, Item, Table
from fedrobust.report.statistics import compare, half_width, with_interval

_MOST_SITES = 30


def _series(samples: Sequence[np.ndarray]) -> tuple[list[float], list[float]]:
    return [values.mean() for values in samples], [half_width(values) for values in samples]


def _entry(group: Group, metric: Metric) -> str:
    return with_interval(group.values(metric), metric.spec)


def sharing(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    alone = dataset.alone(metric)
    group = dataset.plainest_by_kind[alone.config.model.detector]
    sites = group.honest_sites
    models = {"federated": group, "alone": alone, "pooled": group.in_arm(POOLED)}
    scores = {label: model.by_site(metric, sites).T for label, model in models.items()}
    shown = sorted(np.argsort((scores["federated"] - scores["alone"]).mean(1), kind="stable")[:_MOST_SITES])
    names = [f"site {group.site_name(sites[i])}" for i in shown]
    series = {label: _series(list(values[shown])) for label, values in scores.items()}
    title = f"{dataset.name}: {group.method}" + (", the sites that gain least" if len(sites) > _MOST_SITES else "")
    yield Chart("sites", charts.dots(title, names, series, metric.name))
    yield Table(
        "sharing",
        f"{dataset.name}: each setting less {alone.method}, with no attack",
        ["setting", "metric", "score", "less alone", "95% over seeds", "95% over test images", "verdict"],
        [
            [g.method, m.name, _entry(g, m), *compare(g, alone, m).columns(m)]
            for g in dataset.clean
            for m in dict.fromkeys((ESCAPES, FALSE_ALARMS, metric, AUROC))
            if not np.isnan(g.mean(m) + alone.mean(m))
        ],
    )


def _by_epsilon(dataset: Dataset, private: list[Group], metric: Metric, alone: Group) -> Figure:
    figure, axes = charts.canvas(dataset.name)
    kinds: dict[str, list[Group]] = {}
    for group in private:
        without_epsilon = group.method.replace(f"ε={group.config.differential_privacy.epsilon:g} ", "")
        kinds.setdefault(without_epsilon, []).append(group)
    for (name, groups), colour, marker in zip(kinds.items(), cycle(charts.COLOURS), cycle(charts.MARKERS)):
        values, spread = _series([group.values(metric) for group in groups])
        axes.errorbar([g.epsilon for g in groups], values, spread, marker=marker, color=colour, lw=1.4, label=name)
    plain = {group.method: group for group in map(dataset.without_privacy, private) if group}
    for group, dashes in zip(plain.values(), cycle(("--", "-."))):
        axes.axhline(group.mean(metric), color="black", ls=dashes, lw=1, label=f"{group.method}, no privacy")
    axes.axhline(alone.mean(metric), color=charts.COLOURS[4], lw=1, label=alone.method)
    axes.axhline(private[0].in_arm("floor").mean(metric), color="#777777", ls=":", label="floor: no training data")
    ticks = sorted({group.epsilon for group in private})
    axes.set(xscale="log", xlabel="epsilon for a whole image (smaller is more private)", ylabel=metric.name)
    axes.set_xticks(ticks, [f"{tick:,.4g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_ylim(charts.within_unit(axes.get_ylim()))
    if metric.is_rate:
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid()
    charts.legend_below(figure, axes)
    return figure


def privacy(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    private = sorted((g for g in dataset.clean if g.config.privacy), key=lambda g: g.epsilon)
    if not private:
        return
    alone = dataset.alone(metric)
    for shown in (ESCAPES, metric):
        if not np.isnan(private[0].mean(shown)):
            yield Chart("epsilon", _by_epsilon(dataset, private, shown, alone))

    def row(group: Group, shown: Metric) -> list[str]:
        models = (group, group.in_arm("with_own_bank"), alone, group.in_arm("floor"))
        plain = dataset.without_privacy(group)
        entries = [*(_entry(model, shown) for model in models), _entry(plain, shown) if plain else "not run"]
        return [group.method, f"{group.epsilon:,.4g}", shown.name, *entries]

    models = ["private", "with own bank", "alone", "floor", "same model, no privacy"]
    yield Table(
        "privacy",
        f"{dataset.name}: private settings",
        ["setting", "epsilon for an image", "metric", *models],
        [row(group, shown) for group in private for shown in dict.fromkeys((ESCAPES, FALSE_ALARMS, metric, AUROC))],
    )


def attacks(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    if dataset.clean == dataset.groups:
        return
    threats = dataset.threats
    tried = {group.method for group in dataset.groups if group.attacked}
    tried |= {method for method, threat in dataset.unfinished if threat in threats[1:]}
    methods = [method for method in dataset.methods if method in tried]
    alone = dataset.alone(metric)
    grid = [[*(dataset.find(method, threat) for method in methods), alone] for threat in threats]
    columns = [*methods, "alone"]
    for shown in dict.fromkeys((dataset.judge(metric), metric)):
        values = np.array([[group.mean(shown) if group else np.nan for group in row] for row in grid])
        yield Chart("attacks", charts.heat_table(dataset.name, threats, columns, values, shown.name, shown.is_rate))

    def entry(group: Group | None, method: str, threat: str, shown: Metric) -> str:
        status = dataset.unfinished.get((method, threat), "-").split(":")[0]
        return _entry(group, shown) if group else status

    for shown in dict.fromkeys((ESCAPES, FALSE_ALARMS, metric, AUROC)):
        rows = [
            [threat, *(entry(group, method, threat, shown) for group, method in zip(row, columns, strict=True))]
            for threat, row in zip(threats, grid, strict=True)
        ]
        yield Table(f"attacks_{shown.key}", f"{dataset.name}: {shown.name} under attack", ["attack", *columns], rows)


def detection(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    def share(part: int, whole: int) -> str:
        return f"{part} of {whole} ({part / whole:.0%})" if whole else "-"

    rows = []
    for group in dataset.groups:
        if group.config.aggregation.client_scoring != "none":
            counts = np.zeros(4, int)
            for summary in (cell.summary for cell in group.cells):
                out = {*summary["flagged_clients"], *map(int, summary["dropped_clients"])}
                liars = set(summary["attackers"])
                counts += len(out & liars), len(liars), len(out - liars), len(summary["clients"])
            rows.append([group.method, group.threat, share(*counts[:2]), share(*counts[2:])])
    if rows:
        header = ["setting", "attack", "attackers left out", "honest sites left out"]
        yield Table("detection", f"{dataset.name}: detection over all seeds", header, rows)


def certificates(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    rates = {"certified_catch_rate": "defects certified caught", "certified_pass_rate": "good parts certified passed"}
    rows = []
    for group in dataset.clean:
        found = [cell.summary["certificate"] for cell in group.cells]
        for liars in found[0] if all(found) else ():
            values = (np.array([entry[liars][rate] for entry in found], float) for rate in rates)
            rows.append([group.method, liars, *(with_interval(over_seeds, ".0%") for over_seeds in values)])
    if rows:
        yield Table("certificate", dataset.name, ["setting", "lying sites", *rates.values()], rows)


def errors(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    alone = dataset.alone(metric)
    groups = [*dataset.clean, alone, alone.in_arm(POOLED, "pooled")]
    series = {
        label: _series([group.values(rate) for group in groups])
        for label, rate in (("false alarms: good parts rejected", FALSE_ALARMS), ("escapes: defects passed", ESCAPES))
    }
    title = f"{dataset.name}: {alone.config.inference.false_alarm_rate:.0%} false alarms asked for"
    yield Chart("errors", charts.dots(title, [g.method for g in groups], series, "share of test images", True))


def all_metrics(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    metrics = dict.fromkeys((ESCAPES, FALSE_ALARMS, AUROC, metric, *OTHER_METRICS))
    known = [m for m in metrics if not all(np.isnan(group.mean(m)) for group in dataset.groups)]
    rows = [[g.method, g.threat, *(_entry(g, m) for m in known)] for g in dataset.groups]
    yield Table("metrics", dataset.name, ["setting", "attack", *(m.name for m in known)], rows)


def spro_curves(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    plain = dataset.reference
    others = sorted(
        dataset.clean, key=lambda g: (g is not plain, g.config.aggregation.strategy != "robust", not g.config.privacy)
    )
    alone = dataset.alone(metric)
    chosen = [alone.in_arm(POOLED, "pooled"), alone, *others[:4]]
    shown = (CURVE_FPRS > 0) & (max(metric.limit, 0.3) >= CURVE_FPRS)
    lines = {}
    for group in chosen:
        found = [c.record["curves"][group.arm] for c in group.cells if c.record and group.arm in c.record["curves"]]
        if found:
            lines[group.method] = (CURVE_FPRS[shown].tolist(), np.mean(found, 0)[shown].tolist())
    if lines:
        yield Chart(
            "spro",
            charts.curves(
                dataset.name, lines, "share of defect-free pixels flagged", "sPRO: share of each defect found"
            ),
        )


def traffic(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    def megabytes(group: Group, way: str) -> str:
        return f"{np.mean([cell.summary['bytes_sent'][way] for cell in group.cells]) / 1e6:,.1f}"

    rows = [[g.method, megabytes(g, "to_server"), megabytes(g, "to_sites")] for g in dataset.clean]
    if rows:
        yield Table("bytes", dataset.name, ["setting", "MB to the server", "MB to the sites"], rows)


def gallery(group: Group, thumbnails: Path) -> Iterator[Item]:
    """The first seed's worst misses."""
    cell = group.cells[0]
    misses = [m for m in cell.record["worst_misses"] if (thumbnails / m["thumbnail"]).exists()] if cell.record else []
    if not misses:
        return
    threshold = next(iter(cell.summary["clients"].values()))["federated"]["threshold"]
    images = [Image.open(thumbnails / miss["thumbnail"]).convert("RGB") for miss in misses]
    height = float(np.clip(1.15 * images[0].height / images[0].width, 0.7, 2.0))
    figure = Figure(figsize=(charts.WIDTH, 2 * height + 1.3), layout="constrained")
    figure.suptitle(charts.wrapped(f"{group.data}: {group.method}, {group.threat}", 62), fontsize=11)
    axes = figure.subplots(2, len(misses), squeeze=False)
    values = np.concatenate([np.ravel(miss["grid"]) for miss in misses])
    for (top, bottom), miss, image in zip(axes.T, misses, images, strict=True):
        verdict = "" if threshold is None else ", rejected" if miss["score"] > threshold else ", passed"
        top.imshow(image)
        top.set_title(f"{miss['name'].split('/')[0][:15]}\n{miss['score']:.3g}{verdict}", fontsize=8)
        extent = (0, image.width, image.height, 0)
        heat = bottom.imshow(
            miss["grid"], "inferno", vmin=values.min(), vmax=values.max(), extent=extent, interpolation="bilinear"
        )
    for axis in axes.flat:
        axis.set_axis_off()
    figure.colorbar(heat, ax=axes[1], label="patch score", pad=0.02)
    yield Chart("misses", figure)


Part = Callable[[Dataset, Metric], Iterator[Item]]
PARTS: list[tuple[str, str, Part]] = [
    (
        "Alone, federated or pooled",
        "Each site with only its own images, with the federated model, and with all images in one place. "
        "Going alone has one meaning throughout: each site by itself, with the kind of model that serves it best. "
        "Bars are 95% intervals over seeds.",
        sharing,
    ),
    (
        "What privacy costs",
        "A private model has learned something only where it beats the floor, a detector that uses no training data.",
        privacy,
    ),
    (
        "Attacks against defences",
        "Means over the sites that are honest in every setting. n/a marks a setting that cannot be or was not run.",
        attacks,
    ),
    ("Finding the attackers", "Sites that z-scores flagged, or whose replies were invalid.", detection),
    (
        "What is certain",
        "Decisions that would stand whatever that many sites had sent.",
        certificates,
    ),
    ("Trade-offs", pareto.ABOUT, pareto.trade_offs),
    ("Fairness", fairness_tables.ABOUT, fairness_tables.fairness),
    (
        "False alarms and escapes",
        "With no attack, at each model's own threshold, which was set from held-out good training images only.",
        errors,
    ),
    ("All metrics", "Means over seeds and honest sites, with half the 95% interval over seeds.", all_metrics),
    ("Where the defects are found", "How much of each defect is covered as more good pixels are flagged.", spro_curves),
    ("Bytes sent", "The payload of all messages in one run, for all sites together.", traffic),
]
