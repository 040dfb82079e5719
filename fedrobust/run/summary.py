"""The content of summary.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import bdtrc

from fedrobust import __version__
from fedrobust.bank.memory import NO_SITE
from fedrobust.clients.private import rows_per_image
from fedrobust.fairness import FairnessConfig
from fedrobust.privacy.sanitizer import image_epsilon
from fedrobust.privacy.whitening import LEAST_SIGNAL
from fedrobust.run.assess import Assessment, mean_of
from fedrobust.run.cautions import majority_notes, own_threshold_note
from fedrobust.run.parity import parity
from fedrobust.run.privacy import SECURE_SUM_CONDITION, guarantee
from fedrobust.run.scoring import Figures
from fedrobust.threshold import images_needed

FORMAT_VERSION = 1
SHARED_PART_ONLY = "the model in the category's folder is the shared part alone; the run's figures are for sites/<name>"
Summary = dict[str, Any]


def _without_scores(figures: Figures) -> Figures:
    return {key: value for key, value in figures.items() if key not in ("image_scores", "influence", "curve")}


def _gain(arms: Mapping[str, Figures]) -> Figures:
    def less(a: float | None, b: float | None) -> float | None:
        return None if a is None or b is None else a - b

    shared, alone = arms["federated"], arms["local"]
    return {
        "image_auroc": less(shared["image_auroc"], alone["image_auroc"]),
        "auc_spro": {limit: less(value, alone["auc_spro"][limit]) for limit, value in shared["auc_spro"].items()},
    }


def _notes(assessment: Assessment, federated: Figures) -> list[str]:
    """What this run could not measure or promise."""
    plan, outcome = assessment.plan, assessment.outcome
    test, rate = plan.category.test, plan.config.inference.false_alarm_rate
    defective = [sample for sample in test if sample.defective]
    notes = [*plan.notes, "" if plan.own_thresholds else (outcome.own_threshold or outcome.threshold).note]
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
        notes += [f"site {site.name}: {own_threshold_note(site, rate)}" for site in short]
    elif short and test and len(plan.sites) > 1 and plan.config.inference.anomaly_threshold is None:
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
            hint = " (see inference.expect_other_sites_parts)" * bool(outcome.own_threshold and not plan.real)
            notes.append(
                f"{where}{alarms:.0%} of the good test images are rejected, for {rate:.0%} asked: the threshold is "
                f"rough, or they differ from the held-out images{hint}"
            )
    if plan.config.aggregation.own_bank or plan.real:
        notes.append(SHARED_PART_ONLY)
    notes += majority_notes(plan.config, plan.schedule)
    if outcome.uploads and NO_SITE not in outcome.bank.sites:
        silent = set(outcome.uploads) - set(outcome.bank.sites.tolist()) - {*outcome.dropped, *outcome.flagged}
        if names := [site.name for site in plan.sites if site.number in silent]:
            notes.append(f"the rule kept no row of {len(names)} sites: {', '.join(names[:10])}")
    if plan.attackers and len(plan.attackers) > plan.f and plan.config.aggregation.defended:
        notes.append(f"{len(plan.attackers)} sites attack, but the defence is set for f = {plan.f}")
    return [note for note in notes if note]


def _privacy(assessment: Assessment) -> Summary:
    plan, whitening = assessment.plan, assessment.outcome.whitening
    if whitening:
        releases = [{"statistic": statistic, "share": share} for statistic, share in whitening.schedule]
        found = {"noisy_count": whitening.noisy_count, "dimensions": assessment.outcome.bank.rows.shape[1]}
        return guarantee(plan) | found | {"releases": releases}
    config, (height, width, _) = plan.config, assessment.scoring.store.shape
    each_round = max(rows_per_image(config, height * width, len(site.photos)) for site in plan.sites)
    rows, privacy = min(height * width, each_round * config.federated.num_rounds), config.differential_privacy
    return guarantee(plan) | {
        "rows_per_image": rows,
        "image_epsilon": image_epsilon(privacy.epsilon, privacy.delta, rows),
    }


def _privacy_notes(assessment: Assessment, means: Mapping[str, Figures]) -> list[str]:
    privacy, whitening = assessment.plan.config.privacy, assessment.outcome.whitening
    if not privacy:
        return []
    notes = [SECURE_SUM_CONDITION] if privacy.noise == "shared" else []
    if not whitening:
        implied = _privacy(assessment)["image_epsilon"]
        notes.append(f"epsilon {privacy.epsilon:g} protects one patch; for a whole image it implies {implied:,.0f}")
    elif whitening.signal < LEAST_SIGNAL:
        notes.append(
            f"epsilon {privacy.epsilon:g} is probably too small for this many images to beat the floor; "
            "use more images, a larger epsilon" + (" or noise: shared" if privacy.noise == "site" else "")
        )
    gain = _gain({"federated": means["federated"], "local": means["floor"]})
    for name, value in (("image AUROC", gain["image_auroc"]), ("AUC-sPRO@0.3", gain["auc_spro"]["0.3"])):
        if value is not None and value <= 0:
            notes.append(f"on {name} the private model does no better than a detector with no training data")
    return notes


def summarise_category(assessment: Assessment) -> Summary:
    plan, outcome, store = assessment.plan, assessment.outcome, assessment.scoring.store
    traced = not (outcome.bank.sites == NO_SITE).all()
    clients: dict[str, Summary] = {}
    for site in assessment.sites:
        arms = {arm: _without_scores(figures) for arm, figures in assessment.measured[site.number].items()}
        out = outcome.dropped.get(site.number) or outcome.flagged.get(site.number)
        clients[str(site.number)] = arms | {
            "name": site.name,
            "images": len(site.photos),
            "held_out": len(site.held_out),
            "test_images": dict(Counter(sample.folder for sample in site.test)),
            "rows_sent": len(outcome.uploads.get(site.number, ())),
            "rows_kept": int(np.sum(outcome.bank.sites == site.number)) if traced else 0 if out else None,
            "left_out_because": out,
            "gain_over_local": _gain(arms),
            "verdict": assessment.verdict(site) if site.own_test else None,
        }
    honest = [clients[str(site.number)] for site in assessment.honest]
    means = {arm: mean_of([site[arm] for site in honest]) for arm in assessment.models[assessment.honest[0].number]}
    return means | {
        "clients": clients,
        "attackers": plan.attackers,
        "flagged_clients": sorted(outcome.flagged),
        "dropped_clients": {str(site): reason for site, reason in outcome.dropped.items()},
        "privacy": _privacy(assessment) if plan.config.privacy else None,
        "certificate": assessment.certificate(),
        "strategy": plan.config.aggregation.strategy,
        "keep_own_bank": plan.config.aggregation.own_bank,
        "num_byzantine": plan.f,
        "sites_are_alike": assessment.sites_are_alike,
        "synthetic": plan.category.synthetic,
        "backbone": store.spec.backbone,
        "input_size": list(store.spec.size),
        "search": store.search.backend,
        "bytes_sent": outcome.traffic,
        "notes": _notes(assessment, means["federated"]) + _privacy_notes(assessment, means),
    }


def summarise_run(categories: Mapping[str, Summary], config: FairnessConfig) -> Summary:
    fairness = parity(categories, config)
    return {"format_version": FORMAT_VERSION, "fedrobust": __version__, "categories": categories, "fairness": fairness}
