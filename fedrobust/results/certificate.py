"""What the decisions on the test images would have been, had some sites sent anything else.

docs/robustness.md has the argument. A silent site is infinitely far, and a site trusts its own bank.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedrobust.federation.lesson_site import LessonSite
from fedrobust.federation.opening import site_of
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.planning.plan import SitePlan
from fedrobust.results.assess import Assessment
from fedrobust.results.figures import Figures, mean_of

_shifted = lru_cache(2)(MemoryBank.shifted)


def certified_liars(assessment: Assessment) -> int | None:
    """None for no certificate. Z-scores let other sites decide whose bank is in, which the proof rules out."""
    detectors, config = list(assessment.installed.values()), assessment.plan.config
    shared, unscreened = detectors[0].shared, config.aggregation.client_scoring == "none"
    if config.lessons:
        banks = [detector.shared.bank for detector in detectors if isinstance(detector.shared, BankWithLessons)]
        if len(banks) < len(detectors) or any(detector.threshold is None for detector in detectors):
            return None
        if config.inference.anomaly_threshold is not None:
            return None
        if not config.sends_rows:
            return assessment.plan.schedule.enrolled - 1
        return min((bank.others and bank.others.quorum) or 0 for bank in banks) * unscreened
    # A shared threshold is the liars' to move, so the site must have one of its own, or the config's.
    own = assessment.plan.own_thresholds and all(detector.false_alarms for detector in detectors)
    decides = own or config.inference.anomaly_threshold is not None
    return shared.quorum or None if decides and unscreened and isinstance(shared, MemoryBank) else None


def _with_suspects(assessment: Assessment, site: SitePlan, model: BankWithLessons) -> BankWithLessons:
    """With the rows that lessons have had taken out of its bank, since other lessons might have left them in."""
    if assessment.findings(site) == site.findings:
        return model
    learning = site_of(assessment.plan, site, assessment.scoring.store)
    assert isinstance(learning, LessonSite)
    return replace(model, bank=learning.learner(learning.received(assessment.published)).bank)


def certify(assessment: Assessment, site: SitePlan, liars: int) -> list[str]:
    """For each test image: caught, passed or open."""
    detector, scoring, photos = assessment.installed[site.number], assessment.scoring, site.test_photos
    if isinstance(model := detector.shared, BankWithLessons):  # a lesson can reject any one image, so none is "passed"
        lowest = scoring.image_scores(_with_suspects(assessment, site, model).at_least(liars), photos)
        return np.where(lowest > model.most_threshold, "caught", "open").tolist()
    bounds = []
    for places in (-liars, liars):
        shared = _shifted(detector.shared, places)
        model = replace(detector, shared=shared).model
        if np.isfinite(scoring.grids(model, photos)).all():
            threshold = site_of(assessment.plan, site, scoring.store).threshold_under(shared).value
            bounds.append((scoring.image_scores(model, photos), threshold))
        else:  # too few sites are left to bound a score from above, or a threshold that is not fixed
            fixed = assessment.plan.config.inference.anomaly_threshold
            bounds.append((np.full(len(photos), np.inf), np.inf if fixed is None else fixed))
    (low, low_threshold), (high, high_threshold) = bounds
    caught, passed = low > high_threshold, high <= low_threshold
    return np.where(caught, "caught", np.where(passed, "passed", "open")).tolist()


def certificate(assessment: Assessment) -> dict[str, Figures] | None:
    """By number of lying sites: the shares of defective images certified caught, and good ones passed."""
    if (f := certified_liars(assessment)) is None:
        return None
    views, found = [assessment.view(site) for site in assessment.honest], {}
    fewer = range(0, f, max(1, f // 4)) if assessment.plan.config.sends_rows else ()
    counts, models = sorted({*fewer, f}), [(assessment.installed[s.number].shared, s) for s in assessment.honest]
    bounds = [(m.at_least(n), site.test_photos) for m, site in models if isinstance(m, BankWithLessons) for n in counts]
    assessment.scoring.prepare(f"{assessment.plan.category.name}: certifying decisions", bounds)
    for liars in counts:
        shares = {}
        for view, site in dict(zip(views, assessment.honest, strict=True)).items():
            verdicts = list(zip(certify(assessment, site, liars), site.test, strict=True))
            shares[view] = {
                "certified_catch_rate": mean_of([float(v == "caught") for v, s in verdicts if s.defective]),
                "certified_pass_rate": mean_of([float(v == "passed") for v, s in verdicts if not s.defective]),
                "open_rate": mean_of([float(v == "open") for v, _ in verdicts]),
            }
        found[str(liars)] = mean_of([shares[view] for view in views])
    return found
