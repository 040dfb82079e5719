"""What a finished run could not measure or promise."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from scipy.special import bdtrc

from fedrobust.core.notes import Note, NoteType
from fedrobust.federation.coordinator import Coordinator
from fedrobust.models.base import NO_SITE
from fedrobust.models.false_alarms import images_needed
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Plan
from fedrobust.results.assess import Assessment
from fedrobust.results.figures import Figures

BY_THE_NEAREST_SITE = (
    "the category's folder scores each image with the model of the site that it is most like; a line should have its "
    "own site's, in sites/<name>"
)


def _unmeasured(plan: Plan) -> Iterator[str]:
    test = plan.category.test
    defective = [sample for sample in test if sample.defective]
    if not test:
        yield "there are no test images, so the model is trained but nothing is measured"
    elif not defective:
        yield "there are no defective test images, so only false alarms are measured"
    elif len(defective) == len(test):
        yield "there are no good test images, so image AUROC and false alarms are not measured"
    if defective and not any(sample.truth for sample in defective):
        yield "there are no masks, so pixel AUROC and AUC-sPRO are not measured, nor is AUPIMO"


def _labels(assessment: Assessment) -> Iterator[str]:
    for site in assessment.plan.honest:
        yield from (f"site {site.name}: {note}" for note in assessment.findings(site).notes())


def _thresholds(assessment: Assessment, coordinator: Coordinator) -> Iterator[str]:
    """Sites with the same note share one line."""
    plan = assessment.plan
    inference = assessment.plan.config.inference
    sites = defaultdict(list)
    if plan.own_thresholds:
        for site in assessment.honest:
            sites[assessment.installed[site.number].threshold_note].append(site.name)
        for note, names in sites.items():
            label = "sites" if len(names) > 1 else "site"
            more = " and more" if len(names) > 10 else ""
            yield note and f"{label} {', '.join(names[:10])}{more}: {note}"
        return
    yield coordinator.threshold.note
    rate = inference.false_alarm_rate
    short = [site for site in plan.honest if len(site.held_out) < images_needed(rate)]
    if short and plan.category.test and len(plan.sites) > 1 and inference.anomaly_threshold is None:
        yield (
            f"going alone, {len(short)} sites hold out too few images for a false alarm rate of {rate:g} "
            f"(it needs {images_needed(rate)}), so they use their highest score"
        )


def _false_alarms(assessment: Assessment, federated: Figures) -> Iterator[str]:
    plan = assessment.plan
    checked = {"": (federated, assessment.honest[0])}
    rate = plan.config.inference.false_alarm_rate
    own = plan.own_thresholds and not (plan.real or plan.method.is_personal)
    if plan.real:
        checked = {f"site {s.name}: ": (assessment.measured[s.number]["federated"], s) for s in assessment.honest}
    for where, (figures, site) in checked.items():
        alarms = figures["false_alarm_rate"]
        good = sum(not sample.defective for sample in site.test)
        if alarms and alarms > 2 * rate and bdtrc(round(alarms * good) - 1, good, rate) < 0.05:
            yield (
                f"{where}{alarms:.0%} of the good test images are rejected, for {rate:.0%} asked: the threshold is "
                "rough, or they differ from the held-out images"
                + (" (see inference.expect_other_sites_parts)" if own else "")
            )


def _defence(plan: Plan, coordinator: Coordinator, kept: Counter[int] | None) -> Iterator[str]:
    yield from (*coordinator.notes, *majority_notes(plan.config, plan.schedule))
    if kept and NO_SITE not in kept:
        silent = set(coordinator.roster.active) - set(kept)
        names = [site.name for site in plan.sites if site.number in silent]
        if names:
            yield f"the rule kept no row of {len(names)} sites: {', '.join(names[:10])}"
    if plan.attackers and len(plan.attackers) > plan.f and plan.config.rule.is_defended:
        yield f"{len(plan.attackers)} sites attack, but the defence is set for f = {plan.f}"


def run_notes(
    assessment: Assessment, coordinator: Coordinator, kept: Counter[int] | None, federated: Figures
) -> list[Note]:
    """`kept` counts the shared bank's rows by site."""
    plan = assessment.plan
    by_type: dict[NoteType, Iterable[str]] = {
        NoteType.LABELS: _labels(assessment),
        NoteType.UNMEASURED: _unmeasured(plan),
        NoteType.THRESHOLD: _thresholds(assessment, coordinator),
        NoteType.FALSE_ALARMS: _false_alarms(assessment, federated),
        NoteType.SITE_MODELS: [BY_THE_NEAREST_SITE] if plan.site_models else [],
        NoteType.DEFENCE: _defence(plan, coordinator, kept),
    }
    return [*plan.notes, *(note for kind, texts in by_type.items() for note in Note.of(kind, texts))]
