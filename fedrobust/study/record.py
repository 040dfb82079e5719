"""What is stored of a finished cell: its summary, and what a report needs beyond that."""

from pathlib import Path
from typing import Any

import numpy as np

from fedrobust.core.files import atomic
from fedrobust.core.hashing import digest
from fedrobust.data.layout import Sample
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.summary import summarise_category
from fedrobust.results.wrong_images import outlined
from fedrobust.study.results import FORMAT_VERSION

_THUMBNAIL = 256


def _thumbnail(sample: Sample, folder: Path) -> str:
    """A small copy with the true defect outlined, so that a report needs no data folder."""
    name = f"{digest(sample.photo.key, sample.truth and sample.truth.key)[:24]}.jpg"
    if not (folder / name).exists():
        with atomic(folder / name) as file:
            outlined(sample.photo.read(), sample.truth, _THUMBNAIL).save(file, "JPEG", quality=85)
    return name


def _worst_misses(assessment: Assessment, thumbnails: Path) -> list[dict[str, Any]]:
    """At the first honest site: the three lowest-scoring defective images and the two highest-scoring good ones."""
    site = assessment.honest[0]
    scores = assessment.measured[site.number]["federated"]["image_scores"]
    grids = assessment.grids(site)
    order = np.argsort(scores, kind="stable").tolist()
    chosen = [i for i in order if site.test[i].defective][:3] + [i for i in order if not site.test[i].defective][-2:]
    step = max(1, max(grids.shape[1:]) // 32)
    return [
        {
            "name": f"{site.test[i].folder}/{site.test[i].photo.path.name}",
            "defective": site.test[i].defective,
            "score": scores[i],
            "thumbnail": _thumbnail(site.test[i], thumbnails),
            "grid": grids[i, ::step, ::step].astype(float).round(3).tolist(),
        }
        for i in chosen
    ]


def cell_record(assessment: Assessment, outcome: Outcome, thumbnails: Path) -> dict[str, Any]:
    """Equal lists of scores and of test images are stored once, and sites refer to them by position.

    A test image is known by its group's hash, so that a bootstrap draws whole groups.
    """
    views: dict[tuple[float, ...], int] = {}
    influence: list[object] = []
    tests: dict[tuple[tuple[str, bool], ...], int] = {}
    sites = {}
    curves = dict[str, list[list[float]]]()
    for site in assessment.sites:
        test = tuple((digest(sample.photo.cluster)[:12], sample.defective) for sample in site.test)
        sites[str(site.number)] = {"test": tests.setdefault(test, len(tests))}
        for arm, figures in assessment.measured[site.number].items():
            sites[str(site.number)][arm] = view = views.setdefault(tuple(figures["image_scores"]), len(views))
            if view == len(influence):
                influence.append(figures["influence"])
            if figures["curve"]:
                curves.setdefault(arm, []).append(figures["curve"])
    return {
        "format_version": FORMAT_VERSION,
        "summary": summarise_category(assessment, outcome),
        "images": {"sites": sites, "tests": list(tests), "scores": list(views), "influence": influence},
        "curves": {arm: np.mean(found, 0).round(4).tolist() for arm, found in curves.items()},
        "worst_misses": _worst_misses(assessment, thumbnails),
    }
