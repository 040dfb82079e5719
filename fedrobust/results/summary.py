"""The content of summary.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import bdtrc

from fedrobust.core import __version__
from fedrobust.fairness import FairnessConfig
from fedrobust.federation.coordinator import Coordinator
from fedrobust.models.base import NO_SITE
from fedrobust.models.false_alarms import images_needed
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.combinations import rule_in_effect
from fedrobust.planning.plan import SitePlan
from fedrobust.results import privacy
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.certificate import certificate
from fedrobust.results.figures import Figures, mean_of
from fedrobust.results.parity import parity

FORMAT_VERSION = 1
SHARED_PART_ONLY = "the model in the category's folder is the shared part alone; the run's figures are for sites/<name>"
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


def _by_wording(said: Mapping[str, str]) -> list[str]:
    """Sites with the same note share one line."""
    sites = defaultdict(list)
    for name, note in said.items():
        sites[note].append(name)
    return [
        f"site{'s' * (len(names) > 1)} {', '.join(names[:10])}{' and more' * (len(names) > 10)}: {note}"
        for note, names in sites.items()
        if note
    ]


def _notes(
    assessment: Assessment, coordinator: Coordinator, kept: Counter[int] | None, federated: Figures
) -> list[str]:
    """What this run could not measure or promise."""
    plan, inference = assessment.plan, assessment.plan.config.inference
    test, rate = plan.category.test, inference.false_alarm_rate
    defective = [sample for sample in test if sample.defective]
    notes = [*plan.notes, "" if plan.own_thresholds else coordinator.threshold.note, *coordinator.notes]
    if not test:
        notes.append("there are no test images, so the model is trained but nothing is measured")
    elif not defective:
        notes.append("there are no defective test images, so only false alarms are measured")
    elif len(defective) == len(test):
        notes.append("there are no good test images, so image AUROC and false alarms are not measured")
    if defective and not any(sample.truth for sample in defective):
        notes.append("there are no masks, so pixel AUROC and AUC-sPRO are not measured")
    short = [site for site in plan.honest if len(site.held_out) < images_needed(rate)]
    if plan.own_thresholds:
        said = {site.name: assessment.installed[site.number].threshold_note for site in assessment.honest}
        notes += _by_wording(said)
    elif short and test and len(plan.sites) > 1 and inference.anomaly_threshold is None:
        notes.append(
            f"going alone, {len(short)} sites hold out too few images for a false alarm rate of {rate:g} "
            f"(it needs {images_needed(rate)}), so they use their highest score"
        )
    checked = {"": (federated, assessment.honest[0])}
    if plan.real:
        checked = {f"site {s.name}: ": (assessment.measured[s.number]["federated"], s) for s in assessment.honest}
    for where, (figures, site) in checked.items():
        alarms, good = figures["false_alarm_rate"], sum(not sample.defective for sample in site.test)
        if alarms and alarms > 2 * rate and bdtrc(round(alarms * good) - 1, good, rate) < 0.05:
            hint = " (see inference.expect_other_sites_parts)" * (
                plan.own_thresholds and not (plan.real or plan.config.lessons)
            )
            notes.append(
                f"{where}{alarms:.0%} of the good test images are rejected, for {rate:.0%} asked: the threshold is "
                f"rough, or they differ from the held-out images{hint}"
            )
    if plan.site_models:
        notes.append(SHARED_PART_ONLY)
    notes += majority_notes(plan.config, plan.schedule)
    if kept and NO_SITE not in kept:
        silent = set(coordinator.roster.active) - set(kept)
        if names := [site.name for site in plan.sites if site.number in silent]:
            notes.append(f"the rule kept no row of {len(names)} sites: {', '.join(names[:10])}")
    if plan.attackers and len(plan.attackers) > plan.f and plan.config.aggregation.defended:
        notes.append(f"{len(plan.attackers)} sites attack, but the defence is set for f = {plan.f}")
    return [note for note in notes if note]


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
                "test_images": dict(Counter(sample.folder for sample in site.test)),
                "rows_sent": len(coordinator.uploads.get(site.number, ())),
                "rows_kept": kept[site.number] if kept else 0 if out else None,
                "left_out_because": out,
                "gain_over_local": _gain(arms["federated"], arms["local"]),
                "verdict": assessment.verdict(site),
            }
            | _lessons(assessment, site, arms)
        )
    honest = [clients[str(site.number)] for site in assessment.honest]
    means = {arm: mean_of([site[arm] for site in honest]) for arm in assessment.arms[assessment.honest[0].number]}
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
        "notes": _notes(assessment, coordinator, kept, means["federated"]) + privacy.notes(plan, coordinator, means),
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
