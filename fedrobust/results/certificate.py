"""What the decisions on the test images would have been, had some sites sent anything else.

Each method says what it can certify. docs/robustness.md has the argument.
"""

import math

from fedrobust.methods.evidence import Certified
from fedrobust.models.base import Model
from fedrobust.planning.plan import SitePlan
from fedrobust.results.assess import Assessment
from fedrobust.results.figures import Figures, mean_of


def certified_liars(assessment: Assessment) -> int | None:
    """The most liars that the certificate speaks of, or None for no certificate."""
    plan = assessment.plan
    detectors = list(assessment.installed.values())
    is_fixed = plan.config.inference.anomaly_threshold is not None
    # A shared threshold is the liars' to move, so each site must have one of its own, or the config's.
    has_own = plan.own_thresholds and all(detector.false_alarms for detector in detectors)
    if not (has_own or is_fixed):
        return None
    return plan.method.certified_liars([detector.model for detector in detectors], plan.schedule.enrolled, is_fixed)


def certify(assessment: Assessment, planned: SitePlan, liars: int) -> list[Certified]:
    """The certified decision on each of the site's test images."""
    site = assessment.playing[planned.number]
    fixed = site.config.inference.anomaly_threshold

    def threshold_under(shared: Model | None) -> float:
        if fixed is not None or shared is None:
            return math.inf if fixed is None else fixed
        scores = site.method.held_out_scores(shared, site.images).scores
        value = site.threshold(shared, scores).value
        return math.inf if value is None else value

    received = site.method.received(assessment.published, site.images)
    return site.method.certify(received, site.images, planned.test_photos, liars, threshold_under)


def _shares(verdicts: list[Certified], site: SitePlan) -> Figures:
    pairs = list(zip(verdicts, site.test, strict=True))
    return {
        "certified_catch_rate": mean_of([float(verdict == "caught") for verdict, s in pairs if s.defective]),
        "certified_pass_rate": mean_of([float(verdict == "passed") for verdict, s in pairs if not s.defective]),
        "open_rate": mean_of([float(verdict == "open") for verdict in verdicts]),
    }


def certificate(assessment: Assessment) -> dict[str, Figures] | None:
    """By number of lying sites: the shares of defective images certified caught, and good ones passed."""
    f = certified_liars(assessment)
    if f is None:
        return None
    fewer = range(0, f, max(1, f // 4)) if assessment.plan.method.sends_rows else ()
    views = [assessment.view(site) for site in assessment.honest]
    site_of_view = dict(zip(views, assessment.honest, strict=True))
    by_liars = {}
    for liars in sorted({*fewer, f}):
        shares = {view: _shares(certify(assessment, site, liars), site) for view, site in site_of_view.items()}
        by_liars[str(liars)] = mean_of([shares[view] for view in views])
    return by_liars
