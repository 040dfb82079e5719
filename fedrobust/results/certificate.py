"""What a quorum's decisions on the test images would have been, had some sites sent anything else."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedrobust.models.memory_bank import MemoryBank
from fedrobust.planning.plan import SitePlan
from fedrobust.results.assess import Assessment
from fedrobust.results.figures import Figures, mean_of

_shifted = lru_cache(2)(MemoryBank.shifted)


def certified_liars(assessment: Assessment) -> int:
    """0 for no certificate. Z-score detection lets other sites decide whose bank is in, which the proof rules out."""
    detectors = list(assessment.installed.values())
    shared, decides = detectors[0].shared, all(detector.threshold is not None for detector in detectors)
    holds = decides and assessment.plan.config.aggregation.client_scoring == "none"
    return shared.quorum or 0 if holds and isinstance(shared, MemoryBank) else 0


def certify(assessment: Assessment, site: SitePlan, liars: int) -> list[str]:
    """For each test image: caught, passed or open."""
    detector, scoring, photos = assessment.installed[site.number], assessment.scoring, site.test_photos
    low, high = (replace(detector, shared=_shifted(detector.shared, places)).model for places in (-liars, liars))
    caught = scoring.image_scores(low, photos) > detector.threshold
    passed = np.isfinite(scoring.grids(high, photos)).all() and scoring.image_scores(high, photos) <= detector.threshold
    return np.where(caught, "caught", np.where(passed, "passed", "open")).tolist()


def certificate(assessment: Assessment) -> dict[str, Figures] | None:
    """By number of lying sites: the shares of defective images certified caught, and good ones passed."""
    if not (f := certified_liars(assessment)):
        return None
    views, found = [assessment.view(site) for site in assessment.honest], {}
    for liars in sorted({*range(0, f, max(1, f // 4)), f}):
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
