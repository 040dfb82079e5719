"""How evenly each setting of a study serves the sites, the kinds of defect and the data sets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedrobust.fairness import compute_all_metrics
from fedrobust.report.groups import Dataset, Group
from fedrobust.report.metrics import ESCAPES, FALSE_ALARMS, Metric
from fedrobust.report.page import Item, Table

ABOUT = (
    "Jain's index is 1 when all score alike. The gap is the best less the worst. Kinds of defect are judged at the "
    "same thresholds. Where the sites have one test set, it is also dealt out to them, and those parts differ by "
    "chance as well."
)
_INDICES = ["Jain's index", "gap", "worst"]
_OWN_PART = "own_test_part"
_MOST_SITES = 12


def _indices(scores: dict[str, float]) -> list[str] | None:
    scores = {name: score for name, score in scores.items() if not np.isnan(score)}
    if len(scores) < 2 or not any(scores.values()):
        return None
    indices = compute_all_metrics(scores)
    worst = min(scores, key=scores.__getitem__)
    return [f"{indices.jains_index:.3f}", f"{indices.performance_gap:.3f}", f"{worst}: {indices.worst_case:.3f}"]


def _site_means(group: Group, metric: Metric) -> dict[str, float]:
    """Over the seeds in which each site has the figure."""
    means = np.ma.masked_invalid(group.by_site(metric, group.honest_sites)).mean(0).filled(np.nan)
    return {f"site {group.site_name(site)}": mean for site, mean in zip(group.honest_sites, means, strict=True)}


def _kind_means(group: Group, key: str, limit: float) -> dict[str, float]:
    """`key` names a figure that a summary has for each kind. Cells of earlier releases have none."""
    found = defaultdict[str, list[float]](list)
    for cell in group.cells:
        for kind, figure in (cell.summary[group.arm].get(key) or {}).items():
            value = figure[str(limit)] if isinstance(figure, dict) else figure
            if value is not None:
                found[kind].append(value)
    return {kind: float(np.mean(values)) for kind, values in found.items()}


def _scores_across(group: Group, metric: Metric) -> dict[str, dict[str, float]]:
    """Each way to cut the group's figures, by its name."""
    caught = {site: 1 - rate for site, rate in _site_means(group, ESCAPES).items()}
    escapes_by_kind = _kind_means(group, "escape_rate_by_kind", metric.limit)
    spro = Metric("auc_spro", metric.limit)
    sites = {f"sites ({metric.name})": _site_means(group, metric), "sites (defects caught)": caught}
    own_parts = _site_means(group.in_arm(_OWN_PART), metric) if group.arm == "federated" else {}
    are_alike = group.arm == "federated" and group.cells[0].summary["sites_are_alike"]
    return ({} if are_alike else sites) | {
        f"sites, on their own parts ({metric.name})": own_parts,
        f"defect types ({spro.name})": _kind_means(group, "auc_spro_by_kind", metric.limit),
        "defect types (defects caught)": {kind: 1 - rate for kind, rate in escapes_by_kind.items()},
    }


def _each_site(dataset: Dataset, groups: Sequence[Group]) -> Table:
    sites = dataset.reference.sites[-_MOST_SITES:]

    def entry(group: Group, site: str) -> str:
        escapes, alarms = (group.by_site(rate, [site]).mean() for rate in (ESCAPES, FALSE_ALARMS))
        return "-" if np.isnan(escapes + alarms) else f"{escapes:.0%} / {alarms:.0%}"

    header = ["setting", "attack", *(f"site {dataset.reference.site_name(site)}" for site in sites)]
    rows = [[group.method, group.threat, *(entry(group, site) for site in sites)] for group in groups]
    return Table("sites", f"{dataset.name}: each site's escapes / false alarms", header, rows)


def fairness(dataset: Dataset, metric: Metric) -> Iterator[Item]:
    groups = [*dataset.groups, dataset.alone(metric)]
    rows = [
        [group.method, group.threat, across, *columns]
        for group in groups
        for across, scores in _scores_across(group, metric).items()
        if (columns := _indices(scores))
    ]
    if rows:
        yield Table("fairness", dataset.name, ["setting", "attack", "across", *_INDICES], rows)
    if all(set(dataset.reference.sites) <= set(group.honest_sites) for group in groups):
        yield _each_site(dataset, groups)


def across_data(datasets: Sequence[Dataset], metric: Metric) -> Iterator[Item]:
    scores = defaultdict[tuple[str, str], dict[str, float]](dict)
    for dataset in datasets:
        for group in dataset.groups:
            scores[group.method, group.threat][dataset.name] = group.mean(metric)
    rows = [[*key, str(len(found)), *columns] for key, found in scores.items() if (columns := _indices(found))]
    if rows:
        header = ["setting", "attack", "data sets", *_INDICES]
        yield Table("fairness_across_data", f"Across categories ({metric.name})", header, rows)
