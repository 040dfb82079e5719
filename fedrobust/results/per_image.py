"""The files that a run writes about single test images: their scores, their maps, and pictures of the wrong ones."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.core.files import atomic, write_csv
from fedrobust.data.images import Photo
from fedrobust.planning.plan import SitePlan
from fedrobust.results import wrong_images
from fedrobust.results.assess import Assessment
from fedrobust.results.certificate import certified_liars, certify

SCORES_FILE = "test_scores.csv"


def _write_wrong_images(folder: Path, assessment: Assessment, tested: Sequence[tuple[SitePlan, int]]) -> None:
    """`tested` has the site and its test image's position for each row of the scores."""
    numbers = []
    decided = []
    for number, (site, at) in enumerate(tested, 1):
        if assessment.sites_are_alike or site.number not in assessment.plan.attackers:
            figures = assessment.measured[site.number]["federated"]
            sample = site.test[at]
            numbers.append(number)
            score = figures["image_scores"][at]
            decided.append(
                wrong_images.Decided(site.name, str(sample.photo.path), sample.folder, score, figures["threshold"])
            )
    grids = dict[int, np.ndarray]()
    for row in sorted(wrong_images.to_show(decided)):
        site, at = tested[numbers[row] - 1]
        grids = grids if site.number in grids else {site.number: assessment.grids(site)}
        sample = site.test[at]
        prediction = assessment.prediction(site, grids[site.number][at], sample.photo)
        with atomic(folder / f"{numbers[row]}.jpg") as file:
            file.write(wrong_images.picture(sample.photo.read(), sample.truth, prediction))


def write_test_scores(folder: Path, assessment: Assessment, path_of: Callable[[Photo], str]) -> None:
    rows = list[list[object]]()
    tested = list[tuple[SitePlan, int]]()
    liars = certified_liars(assessment)
    for site in assessment.sites[: 1 if assessment.sites_are_alike else None]:
        figures = assessment.measured[site.number]["federated"]
        threshold = figures["threshold"]
        name = "all" if assessment.sites_are_alike else site.name
        verdicts = certify(assessment, site, liars) if liars is not None else [""] * len(site.test)
        estimated = {at for _, images in assessment.arms[site.number]["federated"].left_out for at in images}
        for at, (sample, score, verdict) in enumerate(zip(site.test, figures["image_scores"], verdicts, strict=True)):
            decision = None if threshold is None else score > threshold
            rows.append([name, path_of(sample.photo), sample.folder, score, decision, verdict, at in estimated])
            tested.append((site, at))
    header = ["site", "path", "folder", "score", "is_defective", "certified"]
    header += ["estimate"] if assessment.plan.method.is_personal else []
    write_csv(folder / SCORES_FILE, header, [row[: len(header)] for row in rows])
    _write_wrong_images(folder / wrong_images.FOLDER, assessment, tested)


def write_maps(folder: Path, assessment: Assessment) -> None:
    """float32 maps in the evaluator's layout; a set for each site where sites differ."""
    for site in assessment.sites[: 1 if assessment.sites_are_alike else None]:
        base = folder if assessment.sites_are_alike else folder / f"site_{site.number}"
        for sample, grid in zip(site.test, assessment.grids(site), strict=True):
            with atomic(base / "test" / sample.folder / f"{sample.photo.path.stem}.tiff") as file:
                Image.fromarray(assessment.prediction(site, grid, sample.photo).anomaly_map).save(file, "TIFF")
