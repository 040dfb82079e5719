"""The `fairness` entry of summary.json: how evenly sites, categories and kinds of defect are served."""

from collections import Counter
from collections.abc import Mapping

from fedrobust.fairness import FairnessConfig, compute_all_metrics
from fedrobust.results.figures import Figures


def _indices(groups: Mapping[str, tuple[Figures, int]], config: FairnessConfig) -> Figures:
    """Fairness over groups, each given as (its figures, its number of test images)."""
    counted = {name: figures for name, (figures, size) in groups.items() if size >= config.min_samples_per_group}
    limit = str(float(config.max_fpr))
    metric = f"auc_spro@{limit}"
    scores = {name: figures["auc_spro"][limit] for name, figures in counted.items()}
    if None in scores.values():
        metric = "image_auroc"
        scores = {name: figures.get("image_auroc") for name, figures in counted.items()}
    scores = {name: score for name, score in scores.items() if score is not None}
    if len(scores) < 2 or not any(scores.values()):
        return {"note": "not computed: it needs two groups with a score, one of them above zero"}
    indices = compute_all_metrics(scores)
    detail = {"group_performances": scores} if config.export_detailed_results else {}
    return {"metric": metric, "n_groups": len(scores)} | {m: getattr(indices, m) for m in config.metrics} | detail


def _across_sites(category: Figures, config: FairnessConfig) -> Figures:
    honest = {n: site for n, site in category["clients"].items() if int(n) not in category["attackers"]}
    gains = {
        n: (s["gain_over_local"]["image_auroc"], s["gain_over_local"]["auc_spro"]["0.3"]) for n, s in honest.items()
    }
    losers = {"worse_than_alone": [int(n) for n, pair in gains.items() if any((g or 0) < -0.02 for g in pair)]}
    if category["sites_are_alike"]:
        return losers | {"note": "all sites have the same model and test set, so parity is trivially 1"}
    groups = {n: (site["federated"], sum(site["test_images"].values())) for n, site in honest.items()}
    return losers | _indices(groups, config)


def _test_images(category: Figures) -> Counter[str]:
    """By folder: the most that any one site is tested on."""
    counts: Counter[str] = Counter()
    for site in category["clients"].values():
        counts |= Counter(site["test_images"])
    return counts


def _across_defects(category: Figures, config: FairnessConfig) -> Figures:
    areas = category["federated"]["per_defect_type"]
    counts = _test_images(category)
    return _indices({kind: ({"auc_spro": areas[kind]}, counts[kind]) for kind in areas}, config)


def parity(categories: Mapping[str, Figures], config: FairnessConfig) -> Figures:
    dimensions = config.evaluation_dimensions if config.enabled else []
    fairness: Figures = {}
    if "category" in dimensions:
        groups = {name: (c["federated"], _test_images(c).total()) for name, c in categories.items()}
        fairness["category"] = _indices(groups, config)
    for dimension, across in (("client", _across_sites), ("defect_type", _across_defects)):
        if dimension in dimensions:
            fairness[dimension] = {name: across(category, config) for name, category in categories.items()}
    return fairness
