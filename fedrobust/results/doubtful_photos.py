"""The photos whose label a run doubts: a table of all of them, and small pictures for the run's page."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedrobust.core.errors import FedRobustError
from fedrobust.core.files import atomic, write_csv
from fedrobust.data.images import Photo
from fedrobust.results.assess import Assessment
from fedrobust.results.wrong_images import outlined

TABLE = "doubtful_labels.csv"
FOLDER = "doubtful_labels"  # holds `<row of the table, from 1>.jpg`
MOST_SHOWN = 60
_SIDE = 280
_FINDINGS = {
    "suspects": "filed as good, and left out",
    "suspects_in_test": "filed as good, and tested as good",
    "look_good": "filed as defective, and looks good",
}


def write(folder: Path, assessment: Assessment, path_of: Callable[[Photo], str]) -> None:
    by_site = {site.name: assessment.findings(site) for site in assessment.plan.honest}
    doubted = [
        (site, photo, finding)
        for name, finding in _FINDINGS.items()
        for site, findings in by_site.items()
        for photo in getattr(findings, name)
    ]
    if doubted:
        rows = [(site, path_of(photo), finding) for site, photo, finding in doubted]
        write_csv(folder / TABLE, ["site", "path", "finding"], rows)
    for number, (_, photo, _) in enumerate(doubted[:MOST_SHOWN], 1):
        with suppress(FedRobustError, FileNotFoundError):  # the user may have moved it already
            picture = outlined(photo.read(), None, _SIDE)
            with atomic(folder / FOLDER / f"{number}.jpg") as file:
                picture.save(file, "JPEG", quality=80)
