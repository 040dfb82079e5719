"""What each part of the report shows for one data set."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fedrobust.evaluation.spro import CURVE_FPRS
from fedrobust.fairness import compute_all_metrics
from fedrobust.report import charts
from fedrobust.report.groups import AUROC, ESCAPES, FALSE_ALARMS, OTHER_METRICS, Dataset, Group, Metric
from fedrobust.report.page import Chart, Item, Table
from fedrobust.report.statistics import compare, half_width, pareto_front, with_interval

_ARMS = {"federated": "federated", "local": "alone", "centralized": "pooled"}
_MOST_SITES = 30


def _series(samples: Sequence[np.ndarray]) -> tuple[list[float], list[float]]:
    return [values.mean() for values in samples], [half_width(values) for values in samples]


def sharing(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    group = dataset.reference
    sites = group.honest_sites
    scores = {label: group.by_site(metric, arm, sites).T for arm, label in _ARMS.items()}
    shown = sorted(np.argsort((scores["federated"] - scores["alone"]).mean(1), kind="stable")[:_MOST_SITES])
    names = [f"site {group.cells[0].summary['clients'][sites[i]]['name']}" for i in shown]
    series = {label: _series(list(values[shown])) for label, values in scores.items()}
    title = f"{dataset.name}: {group.method}" + (", the sites that gain least" if len(sites) > _MOST_SITES else "")
    yield Chart("sites", charts.dots(title, names, series, metric.name))
    yield Table(
        "sharing",
        f"{dataset.name}: each setting less going alone, with no attack",
        ["setting", "metric", "score", "less alone", "95% over seeds", "95% over test images", "verdict"],
        [
            [g.method, m.name, with_interval(g.values(m)), *compare(g, g, m, ("federated", "local")).columns]
            for g in dataset.clean
            for m in dict.fromkeys((metric, AUROC))
            if not np.isnan(g.mean(m))
        ],
    )


def privacy(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    private = sorted((g for g in dataset.clean if g.config.privacy), key=lambda g: g.epsilon)
    if not private:
        return
    figure, axes = charts.canvas(dataset.name)
    kinds: dict[str, list[Group]] = {}
    for group in private:
        kinds.setdefault(group.method.replace(f"ε={group.config.differential_privacy.epsilon:g} ", ""), []).append(
            group
        )
    for (name, groups), colour, marker in zip(kinds.items(), cycle(charts.COLOURS), cycle(charts.MARKERS)):
        values, spread = _series([group.values(metric) for group in groups])
        axes.errorbar([g.epsilon for g in groups], values, spread, marker=marker, color=colour, lw=1.4, label=name)
    plain = {group.method: dataset.without_privacy(group) for group in private}
    for group, dashes in zip({g.method: g for g in plain.values() if g}.values(), cycle(("--", "-."))):
        axes.axhline(group.mean(metric), color="black", ls=dashes, lw=1, label=f"{group.method}, no privacy")
    axes.axhline(private[0].mean(metric, "floor"), color="#777777", ls=":", label="floor: no training data")
    ticks = sorted({group.epsilon for group in private})
    axes.set(xscale="log", xlabel="epsilon for a whole image (smaller is more private)", ylabel=metric.name)
    axes.set_xticks(ticks, [f"{tick:,.4g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_ylim(charts.within_unit(axes.get_ylim()))
    axes.grid()
    charts.legend_below(figure, axes)
    yield Chart("epsilon", figure)
    yield Table(
        "privacy",
        f"{dataset.name}: private settings",
        [
            "setting",
            "epsilon for an image",
            "metric",
            "private",
            "with own bank",
            "alone",
            "floor",
            "same model, no privacy",
        ],
        [
            [g.method, f"{g.epsilon:,.4g}", m.name]
            + [with_interval(g.values(m, arm)) for arm in ("federated", "with_own_bank", "local", "floor")]
            + [with_interval(same.values(m)) if (same := plain[g.method]) else "not run"]
            for g in private
            for m in dict.fromkeys((metric, AUROC, ESCAPES, FALSE_ALARMS))
        ],
    )


def attacks(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    if dataset.clean == dataset.groups:
        return
    threats = dataset.threats
    tried = {g.method for g in dataset.groups if g.attacked} | {
        m for m, threat in dataset.unfinished if threat in threats[1:]
    }
    methods = [method for method in dataset.methods if method in tried]
    grid = [[dataset.find(method, threat) for method in methods] for threat in threats]
    values = np.array([[group.mean(metric) if group else np.nan for group in row] for row in grid])
    alone = np.full((len(threats), 1), dataset.reference.mean(metric, "local"))
    columns = [*methods, "alone"]
    yield Chart("attacks", charts.heat_table(dataset.name, threats, columns, np.hstack([values, alone]), metric.name))

    def entry(group: Group | None, method: str, threat: str, shown: Metric) -> str:
        status = dataset.unfinished.get((method, threat), "-").split(":")[0]
        return with_interval(group.values(shown)) if group else status

    for shown in dict.fromkeys((metric, AUROC, ESCAPES, FALSE_ALARMS)):
        rows = [
            [threat, *(entry(group, method, threat, shown) for group, method in zip(row, methods, strict=True))]
            for threat, row in zip(threats, grid, strict=True)
        ]
        rows = [[*row, with_interval(dataset.reference.values(shown, "local"))] for row in rows]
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


def trade_offs(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    groups = dataset.clean
    if len(groups) < 2:
        return
    threats = {g.method: {other.threat for other in dataset.groups if other.method == g.method} for g in groups}
    worst = [dataset.worst(g.method, metric) if len(threats[g.method]) > 1 else None for g in groups]
    points = np.array(
        [
            [
                g.mean(metric),
                -g.epsilon,
                w.mean(metric) if w else np.nan,
                np.nanmin(g.by_site(metric, sites=g.honest_sites), 1).mean(),
            ]
            for g, w in zip(groups, worst, strict=True)
        ]
    )
    front = pareto_front(np.nan_to_num(points, nan=-np.inf, neginf=-np.inf))
    names = [group.method + (" ★" if on else "") for group, on in zip(groups, front, strict=True)]
    columns = {"no attack": 0, "worst attack tried": 2, "worst site": 3}
    series = {label: (points[:, i].tolist(), None) for label, i in columns.items() if not np.isnan(points[:, i]).all()}
    yield Chart("pareto", charts.dots(f"{dataset.name} (★: on the Pareto front)", names, series, metric.name))
    yield Table(
        "pareto",
        f"{dataset.name}: {metric.name} on four counts",
        ["setting", "no attack", "epsilon", "worst attack tried", "attacks tried", "worst site", "Pareto front"],
        [
            [
                g.method,
                f"{p[0]:.3f}",
                "none" if np.isinf(p[1]) else f"{-p[1]:,.4g}",
                f"{p[2]:.3f}" if w else "-",
                str(len(threats[g.method]) - 1),
                f"{p[3]:.3f}",
                "yes" if on else "",
            ]
            for g, w, p, on in zip(groups, worst, points, front, strict=True)
        ],
    )


def fairness_columns(scores: dict[str, float]) -> list[str]:
    scores = {name: score for name, score in scores.items() if not np.isnan(score)}
    if len(scores) < 2 or not any(scores.values()):
        return ["-", "-", "-"]
    indices = compute_all_metrics(scores)
    worst = min(scores, key=lambda name: scores[name])
    return [f"{indices.jains_index:.3f}", f"{indices.performance_gap:.3f}", f"{worst}: {indices.worst_case:.3f}"]


def fairness(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    rows = []
    spro = Metric("auc_spro", metric.limit)
    for group in dataset.clean:
        summary = group.cells[0].summary
        sites = group.honest_sites
        names = [f"site {summary['clients'][site]['name']}" for site in sites]
        scores = dict(zip(names, group.by_site(metric, sites=sites).mean(0), strict=True))
        alike = ["same model and test set", "-", "-"] if summary["sites_are_alike"] else None
        rows.append([group.method, f"sites ({metric.name})", *(alike or fairness_columns(scores))])
        kinds: dict[str, list[float]] = {}
        for cell in group.cells:
            for kind, areas in cell.summary["federated"]["per_defect_type"].items():
                kinds.setdefault(kind, []).append(spro.of({"auc_spro": areas}))
        if len(kinds) > 1:
            means = {kind: float(np.mean(values)) for kind, values in kinds.items()}
            rows.append([group.method, f"defect types ({spro.name})", *fairness_columns(means)])
    if rows:
        yield Table("fairness", dataset.name, ["setting", "across", "Jain's index", "gap", "worst"], rows)


def errors(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    plain = dataset.reference
    rows = [(g.method, g, "federated") for g in dataset.clean] + [
        ("alone", plain, "local"),
        ("pooled", plain, "centralized"),
    ]
    series = {
        label: _series([group.values(rate, arm) for _, group, arm in rows])
        for label, rate in (("false alarms: good parts rejected", FALSE_ALARMS), ("escapes: defects passed", ESCAPES))
    }
    title = f"{dataset.name}: {plain.config.inference.false_alarm_rate:.0%} false alarms asked for"
    yield Chart("errors", charts.dots(title, [name for name, _, _ in rows], series, "share of test images", True))


def all_metrics(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    metrics = dict.fromkeys((ESCAPES, FALSE_ALARMS, AUROC, metric, *OTHER_METRICS))
    known = [m for m in metrics if not all(np.isnan(group.mean(m)) for group in dataset.groups)]
    rows = [[g.method, g.threat, *(with_interval(g.values(m)) for m in known)] for g in dataset.groups]
    yield Table("metrics", dataset.name, ["setting", "attack", *(m.name for m in known)], rows)


def spro_curves(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    plain = dataset.reference
    others = sorted(
        dataset.clean, key=lambda g: (g is not plain, g.config.aggregation.strategy != "robust", not g.config.privacy)
    )
    chosen = [
        ("pooled", plain, "centralized"),
        ("alone", plain, "local"),
        *((g.method, g, "federated") for g in others[:4]),
    ]
    shown = (CURVE_FPRS > 0) & (max(metric.limit, 0.3) >= CURVE_FPRS)
    lines = {}
    for name, group, arm in chosen:
        found = [c.record["curves"][arm] for c in group.cells if c.record and arm in c.record["curves"]]
        if found:
            lines[name] = (CURVE_FPRS[shown].tolist(), np.mean(found, 0)[shown].tolist())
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
        "All three have the same held-out images and bank size, though a site that keeps its own bank has both. "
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
    (
        "Trade-offs",
        "A setting is on the Pareto front if no other is at least as good on accuracy, privacy, the worst attack and "
        "the worst site, and better on one. One that met no attack counts as withstanding none. Noise is ignored here, "
        "and so is how many attacks each met: see the table.",
        trade_offs,
    ),
    ("Fairness", "Jain's index is 1 when all score alike. The gap is the best less the worst.", fairness),
    (
        "False alarms and escapes",
        "With no attack, at each model's own threshold, which was set from held-out good training images only.",
        errors,
    ),
    ("All metrics", "Means over seeds and honest sites, with half the 95% interval over seeds.", all_metrics),
    ("Where the defects are found", "How much of each defect is covered as more good pixels are flagged.", spro_curves),
    ("Bytes sent", "The payload of all messages in one run, for all sites together.", traffic),
]
