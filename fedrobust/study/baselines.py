"""Models of anomalib as a study's baselines, on the very sites and test images of its cells."""

import importlib.metadata
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust.core.devices import pick_device
from fedrobust.core.hashing import digest
from fedrobust.data.holdout import cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.threshold import calibrate
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.results.figures import Figures, error_rates, figures_of, without_scores
from fedrobust.study.cells import Cell
from fedrobust.study.grid import AnomalibModel, Study
from fedrobust.study.results import FORMAT_VERSION

NOT_INSTALLED = 'anomalib is not installed; run pip install "fedrobust[anomalib]"'


@dataclass(frozen=True)
class Baseline:
    """One model, to be measured on the plan that all of `cells` have in common."""

    key: str
    name: str
    model: AnomalibModel
    plan: Plan
    cells: list[str]


def anomalib_version() -> str | None:
    return importlib.metadata.version("anomalib") if find_spec("anomalib") else None


def _images_digest(cell: Cell) -> str:
    """Equal for cells whose sites learn from, and are tested on, the same images."""
    assert cell.plan
    sites = [[[p.key for p in photos] for photos in (s.photos, s.held_out, s.test_photos)] for s in cell.plan.sites]
    config = cell.config
    return digest(cell.data_sha256, config.seed, config.inference.false_alarm_rate, sites)


def make_baselines(study: Study, cells: Sequence[Cell]) -> list[Baseline]:
    """A private cell holds out other images, so it gets no baseline of its own."""
    alike = dict[str, list[Cell]]()
    for cell in cells:
        if study.anomalib and cell.plan and not cell.plan.attackers and not cell.config.privacy:
            alike.setdefault(_images_digest(cell), []).append(cell)
    return [
        Baseline(digest(images, model, anomalib_version())[:24], name, model, plan, [cell.key for cell in same])
        for images, same in alike.items()
        for name, model in study.anomalib.items()
        if (plan := same[0].plan)
    ]


def _trainings(baseline: Baseline) -> Iterator[tuple[Sequence[SitePlan], Sequence[SitePlan]]]:
    """For each model that is needed, the sites that it learns from and those that it is tested at."""
    plan = baseline.plan
    if baseline.model.trained == "pooled":
        yield plan.sites, plan.measured
    else:
        yield from (([site], [site]) for site in plan.measured)


def measure_baseline(baseline: Baseline, scratch: Path) -> dict[str, Any]:
    """Its record. The threshold is set as for any other model, from the held-out good images."""
    from fedrobust.study.anomalib_models import train

    config = baseline.plan.config
    model = baseline.model
    rate = config.inference.false_alarm_rate
    device = pick_device(config.training.device, "float32")
    clients = dict[str, Figures]()
    seconds = 0.0
    for teachers, tested in _trainings(baseline):
        photos = [photo for site in teachers for photo in site.photos]
        held_out = [photo for site in teachers for photo in site.held_out]
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            predict = train(model.model, model.params, model.epochs, photos, config.seed, device, Path(folder))
        scores = np.array([predict(photo).score for photo in held_out])
        seconds += time.perf_counter() - start
        threshold = calibrate([GoodScores(scores, cluster_numbers(held_out))], rate).value
        by_test = dict[tuple[Photo, ...], Figures]()
        for site in tested:
            test = tuple(site.test_photos)
            if test not in by_test:
                found = figures_of(map(predict, test), site.test, config.fairness.max_fpr)
                by_test[test] = without_scores(found | error_rates(found["image_scores"], site.test, threshold, rate))
            clients[str(site.number)] = by_test[test]
    return {"format_version": FORMAT_VERSION, "clients": clients, "seconds": seconds}
