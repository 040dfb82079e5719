"""The content of summary.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedrobust.core import __version__
from fedrobust.data.holdout import all_but
from fedrobust.fairness import FairnessConfig
from fedrobust.federation.coordinator import Coordinator
from fedrobust.models.base import NO_SITE
from fedrobust.planning.plan import SitePlan
from fedrobust.results import privacy
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.certificate import certificate
from fedrobust.results.figures import Figures, mean_of, without_scores
from fedrobust.results.notes import run_notes
from fedrobust.results.parity import parity
from fedrobust.results.sight import measure_sight
from fedrobust.updates.messages import ROWS

FORMAT_VERSION = 1
ARMS = {
    "federated": "federated",
    "with_own_bank": "federated, with own bank",
    "no_attack": "federated, had nobody lied",
    "no_privacy": "federated, with no privacy or liar",
    "no_head": "federated, lessons with no head",
    "others_lessons": "federated, others' lessons only",
    "no_lessons": "federated, no lessons",
    "centralized": "all images pooled",
    "local": "each site alone",
    "local_no_lessons": "each site alone, no lessons",
    "floor": "floor: no training data",
}
Summary = dict[str, Any]


def _gain(ours: Figures, theirs: Figures) -> Figures:
    def less(a: float | None, b: float | None) -> float | None:
        return None if a is None or b is None else a - b

    return {
        "image_auroc": less(ours["image_auroc"], theirs["image_auroc"]),
        "auc_spro": {limit: less(value, theirs["auc_spro"][limit]) for limit, value in ours["auc_spro"].items()},
        "escapes_at_false_alarm_rate": less(ours["escapes_at_false_alarm_rate"], theirs["escapes_at_false_alarm_rate"]),
    }


def _rows_kept(coordinator: Coordinator) -> Counter[int] | None:
    """The rows of the shared bank by site, where they can be traced to sites."""
    if not coordinator.method.sends_rows:
        return None
    origins = Counter(map(int, coordinator.publish().model.dump().get("sites", ())))
    return origins if origins.keys() - {NO_SITE} else None


def _summarise_site(
    assessment: Assessment, site: SitePlan, coordinator: Coordinator, kept: Counter[int] | None
) -> Summary:
    arms = {arm: without_scores(figures) for arm, figures in assessment.measured[site.number].items()}
    left_out_because = coordinator.roster.left_out.get(site.number)
    summary: Summary = arms | {
        "name": site.name,
        "images": len(site.photos),
        "held_out": len(site.held_out),
        "suspects": len(assessment.findings(site).suspects),
        "test_images": dict(Counter(sample.folder for sample in site.test)),
        "has_own_test": site.own_test,
        "rows_sent": len(coordinator.uploads_of(site.number).get(ROWS, ())),
        "rows_kept": kept[site.number] if kept else 0 if left_out_because else None,
        "left_out_because": left_out_because,
        "rounds_outvoted": coordinator.aggregator.outvoted[site.number],
        "gain_over_local": _gain(arms["federated"], arms["local"]),
        "verdict": assessment.verdict(site),
        "verdict_on_common_test": assessment.verdict(site, own_test=False),
    }
    own_part = assessment.on_own_part(site)
    if own_part:
        summary["own_test_part"] = without_scores(own_part)
    method = coordinator.method
    images = assessment.playing[site.number].images
    installed = assessment.installed[site.number]
    if assessment.plan.config.output.measure_sight:
        held_out = all_but(site.held_out, assessment.findings(site).suspects)
        summary["sight"] = measure_sight(assessment.scoring, installed, held_out, images.smallest_defect)
    summary |= method.site_facts(installed.model, images)
    summary["kinds_from_others"] = method.kinds_from_others(assessment.published, images)
    if method.is_personal:
        summary["gain_from_own_defects"] = _gain(arms["local"], arms.get("local_no_lessons", arms["local"]))
    return summary


def summarise_category(assessment: Assessment, outcome: Outcome) -> Summary:
    plan = assessment.plan
    store = assessment.scoring.store
    coordinator = outcome.coordinator
    roster = coordinator.roster
    kept = _rows_kept(coordinator)
    clients = {str(site.number): _summarise_site(assessment, site, coordinator, kept) for site in assessment.sites}
    honest = [clients[str(site.number)] for site in assessment.honest]
    means = {arm: mean_of([site[arm] for site in honest]) for arm in assessment.arms[assessment.honest[0].number]}
    notes = run_notes(assessment, coordinator, kept, means["federated"]) + privacy.notes(plan, coordinator, means)
    return means | {
        "sites": len(plan.sites),
        "clients": clients,
        "verdict": assessment.verdict(*assessment.honest),
        "attackers": plan.attackers,
        "flagged_clients": sorted(roster.flagged),
        "dropped_clients": {str(site): reason for site, reason in roster.dropped.items()},
        "privacy": privacy.entry(plan, coordinator) if plan.config.privacy else None,
        "certificate": certificate(assessment),
        "false_alarm_rate_asked": plan.config.inference.false_alarm_rate,
        "detector": plan.config.detector,
        "rule": plan.method.rule_in_effect,
        "strategy": plan.config.aggregation.strategy,
        "keep_own_bank": plan.method.keeps_own_bank,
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
