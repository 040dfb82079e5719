"""The content of summary.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedrobust.core import __version__
from fedrobust.fairness import FairnessConfig
from fedrobust.models.base import NO_SITE
from fedrobust.planning.combinations import rule_in_effect
from fedrobust.planning.plan import SitePlan
from fedrobust.results import privacy
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.certificate import certificate
from fedrobust.results.figures import Figures, mean_of
from fedrobust.results.notes import run_notes
from fedrobust.results.parity import parity

FORMAT_VERSION = 1
ARMS = {
    "federated": "federated",
    "with_own_bank": "federated, with own bank",
    "others_lessons": "federated, others' lessons only",
    "no_lessons": "federated, no lessons",
    "centralized": "all images pooled",
    "local": "each site alone",
    "local_no_lessons": "each site alone, no lessons",
    "floor": "floor: no training data",
}
Summary = dict[str, Any]


def _without_scores(figures: Figures) -> Figures:
    return {key: value for key, value in figures.items() if key not in ("image_scores", "influence", "curve")}


def _gain(ours: Figures, theirs: Figures) -> Figures:
    def less(a: float | None, b: float | None) -> float | None:
        return None if a is None or b is None else a - b

    return {
        "image_auroc": less(ours["image_auroc"], theirs["image_auroc"]),
        "auc_spro": {limit: less(value, theirs["auc_spro"][limit]) for limit, value in ours["auc_spro"].items()},
        "escapes_at_false_alarm_rate": less(ours["escapes_at_false_alarm_rate"], theirs["escapes_at_false_alarm_rate"]),
    }


def _lessons(assessment: Assessment, site: SitePlan, arms: Mapping[str, Figures]) -> Summary:
    if not assessment.plan.config.lessons:
        return {}
    model = assessment.installed[site.number].shared.dump()
    lessons = {"defects": len(site.teaching)} | {k: sorted(map(int, model.get(k, ()))) for k in ("adopted", "declined")}
    return {
        "lessons": lessons,
        "gain_from_own_defects": _gain(arms["local"], arms.get("local_no_lessons", arms["local"])),
    }


def summarise_category(assessment: Assessment, outcome: Outcome) -> Summary:
    plan, coordinator, store = assessment.plan, outcome.coordinator, assessment.scoring.store
    roster, origins = coordinator.roster, coordinator.publish().model.dump()["sites"] if coordinator.uploads else ()
    kept = Counter(map(int, origins)) if set(origins) - {NO_SITE} else None  # where rows can be traced to sites
    clients: dict[str, Summary] = {}
    for site in assessment.sites:
        arms = {arm: _without_scores(figures) for arm, figures in assessment.measured[site.number].items()}
        out = roster.left_out.get(site.number)
        clients[str(site.number)] = (
            arms
            | {
                "name": site.name,
                "images": len(site.photos),
                "held_out": len(site.held_out),
                "suspects": len(assessment.findings(site).suspects),
                "test_images": dict(Counter(sample.folder for sample in site.test)),
                "rows_sent": len(coordinator.uploads.get(site.number, ())),
                "rows_kept": kept[site.number] if kept else 0 if out else None,
                "left_out_because": out,
                "gain_over_local": _gain(arms["federated"], arms["local"]),
                "verdict": assessment.verdict(site),
                "verdict_on_common_test": assessment.verdict(site, own_test=False),
            }
            | _lessons(assessment, site, arms)
        )
    honest = [clients[str(site.number)] for site in assessment.honest]
    means = {arm: mean_of([site[arm] for site in honest]) for arm in assessment.arms[assessment.honest[0].number]}
    notes = run_notes(assessment, coordinator, kept, means["federated"]) + privacy.notes(plan, coordinator, means)
    return means | {
        "clients": clients,
        "verdict": assessment.verdict(*assessment.honest),
        "attackers": plan.attackers,
        "flagged_clients": sorted(roster.flagged),
        "dropped_clients": {str(site): reason for site, reason in roster.dropped.items()},
        "privacy": privacy.entry(plan, coordinator) if plan.config.privacy else None,
        "certificate": certificate(assessment),
        "false_alarm_rate_asked": plan.config.inference.false_alarm_rate,
        "detector": plan.config.detector,
        "rule": rule_in_effect(plan.config),
        "strategy": plan.config.aggregation.strategy,
        "keep_own_bank": plan.config.own_bank,
        "num_byzantine": plan.f,
        "sites_are_alike": assessment.sites_are_alike,
        "synthetic": plan.category.synthetic,
        "backbone": store.spec.backbone,
        "input_size": list(store.spec.size),
        "search": store.search.backend,
        "bytes_sent": outcome.traffic,
        "notes": list(map(str, notes)),
        "note_types": [note.type.value for note in notes],
    }


def summarise_run(categories: Mapping[str, Summary], config: FairnessConfig) -> Summary:
    fairness = parity(categories, config)
    return {"format_version": FORMAT_VERSION, "fedrobust": __version__, "categories": categories, "fairness": fairness}


def metric_rows(summary: Summary) -> list[dict[str, Any]]:
    """One for each category, honest site and arm. A figure that could not be measured is NaN."""
    rows = []
    for name, category in summary["categories"].items():
        for number, site in sorted(category["clients"].items(), key=lambda item: int(item[0])):
            for arm in (arm for arm in ARMS if arm in site and int(number) not in category["attackers"]):
                figures = {key: value for key, value in site[arm].items() if not isinstance(value, dict)}
                figures |= {f"auc_spro_{limit}": value for limit, value in site[arm]["auc_spro"].items()}
                known = {key: np.nan if value is None else value for key, value in figures.items()}
                rows.append({"category": name, "site": site["name"], "arm": arm} | known)
    return rows
