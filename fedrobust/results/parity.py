"""The `fairness` entry of summary.json: how evenly sites, categories and kinds of defect are served."""

from collections import Counter
from collections.abc import Mapping

from fedrobust.fairness import FairnessConfig, compute_all_metrics
from fedrobust.results.figures import Figures

OWN_PARTS = "each site's own part of the test images, as all have one model; the sites differ only by chance"


def _indices_of(scores: Mapping[str, float], metric: str, config: FairnessConfig) -> Figures:
    if len(scores) < 2 or not any(scores.values()):
        return {"note": "not computed: it needs two groups with a score, one of them above zero"}
    indices = compute_all_metrics(scores)
    detail = {"group_performances": scores} if config.export_detailed_results else {}
    return {"metric": metric, "n_groups": len(scores)} | {m: getattr(indices, m) for m in config.metrics} | detail


def _indices(groups: Mapping[str, tuple[Figures, int]], config: FairnessConfig) -> Figures:
    """Fairness over groups, each given as (its figures, its number of test images)."""
    counted = {name: figures for name, (figures, size) in groups.items() if size >= config.min_samples_per_group}
    limit = str(float(config.max_fpr))
    metric = f"auc_spro@{limit}"
    scores = {name: figures["auc_spro"][limit] for name, figures in counted.items()}
    if None in scores.values():
        metric = "image_auroc"
        scores = {name: figures.get("image_auroc") for name, figures in counted.items()}
    return _indices_of({name: score for name, score in scores.items() if score is not None}, metric, config)


def _across_sites(category: Figures, config: FairnessConfig) -> Figures:
    honest = {n: site for n, site in category["clients"].items() if int(n) not in category["attackers"]}
    gains = {
        n: (s["gain_over_local"]["image_auroc"], s["gain_over_local"]["auc_spro"]["0.3"]) for n, s in honest.items()
    }
    losers = {"worse_than_alone": [int(n) for n, pair in gains.items() if any((g or 0) < -0.02 for g in pair)]}
    if not category["sites_are_alike"]:
        groups = {n: (site["federated"], sum(site["test_images"].values())) for n, site in honest.items()}
        return losers | _indices(groups, config)
    parts = {n: site["own_test_part"] for n, site in honest.items() if "own_test_part" in site}
    indices = _indices({n: (part, part["images"]) for n, part in parts.items()}, config)
    return losers | indices | {"tested_on": OWN_PARTS}


def _test_images(category: Figures) -> Counter[str]:
    """By folder: the most that any one site is tested on."""
    counts: Counter[str] = Counter()
    for site in category["clients"].values():
        counts |= Counter(site["test_images"])
    return counts


def _across_defects(category: Figures, config: FairnessConfig) -> Figures:
    """Every kind is judged at the same thresholds: by AUC-sPRO, or where there are no masks by the share caught."""
    areas = category["federated"]["auc_spro_by_kind"]
    escapes = category["federated"]["escape_rate_by_kind"]
    counts = _test_images(category)
    if areas:
        return _indices({kind: ({"auc_spro": areas[kind]}, counts[kind]) for kind in areas}, config)
    caught = {kind: 1 - rate for kind, rate in escapes.items() if counts[kind] >= config.min_samples_per_group}
    return _indices_of(caught, "catch_rate", config)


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
