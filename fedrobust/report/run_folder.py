"""Reads what a run's page shows from the run's folder, of this release or an earlier one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_csv, read_versioned
from fedrobust.core.folder import settle
from fedrobust.data.truth import GOOD
from fedrobust.detector.loading import load_model
from fedrobust.results import doubtful_photos, wrong_images
from fedrobust.results.headlines import honest_sites
from fedrobust.results.outputs import SUMMARY_FILE
from fedrobust.results.per_image import SCORES_FILE
from fedrobust.results.summary import FORMAT_VERSION, Summary

ALL_ALIKE = "all"


@dataclass(frozen=True)
class Row:
    """Of test_scores.csv."""

    number: int
    site: str
    kind: str
    decided: wrong_images.Decided

    @property
    def path(self) -> str:
        return str(self.decided.image)


@dataclass(frozen=True)
class CategoryRun:
    """`problem` says why there are no `rows`, where there should be."""

    name: str
    folder: Path
    summary: Summary
    rows: list[Row]
    problem: str

    @property
    def honest(self) -> list[Summary]:
        return honest_sites(self.summary)

    def model_of(self, site: str) -> Path:
        own = self.folder / "sites" / Path(site).name
        return own if own.is_dir() and not self.summary["sites_are_alike"] else self.folder

    def doubtful_photos(self) -> Iterator[tuple[dict[str, str], bytes | None]]:
        """Each row of the table of doubtful labels, with its picture if one was kept."""
        table = self.folder / doubtful_photos.TABLE
        for number, row in enumerate(read_csv(table) if table.is_file() else (), 1):
            picture = self.folder / doubtful_photos.FOLDER / f"{number}.jpg"
            yield row, picture.read_bytes() if picture.is_file() else None

    def pictures(self, most: int) -> Iterator[tuple[Row, bytes]]:
        """A run of the first release has none, so they are drawn now if its images and its model still open."""
        stored = self.folder / wrong_images.FOLDER
        model_in = cache(load_model)
        for at in wrong_images.to_show([row.decided for row in self.rows])[:most]:
            row = self.rows[at]
            with suppress(FedRobustError, OSError):
                if stored.is_dir():
                    yield row, (stored / f"{row.number}.jpg").read_bytes()
                else:
                    image = model_in(self.model_of(row.site)).read(row.path)
                    yield row, wrong_images.picture(image, None, model_in(self.model_of(row.site)).predict(image))


def _rows(path: Path, category: Summary) -> list[Row]:
    """Without the attackers', whose figures are in no mean."""
    honest = {s["name"]: s for n, s in category["clients"].items() if int(n) not in category["attackers"]}
    sites: dict[str, Any] = {ALL_ALIKE: next(iter(honest.values()))} if category["sites_are_alike"] else honest
    return [
        Row(
            number,
            row["site"],
            row["folder"],
            wrong_images.Decided(
                row["path"], row["folder"] != GOOD, float(row["score"]), site["federated"]["threshold"]
            ),
        )
        for number, row in enumerate(read_csv(path), 1)
        if (site := sites.get(row["site"]))
    ]


def read_run(folder: Path) -> list[CategoryRun]:
    settle(folder)
    require((folder / SUMMARY_FILE).is_file(), f"{folder}: holds no {SUMMARY_FILE}, so it is not the output of a run")
    categories = read_versioned(folder / SUMMARY_FILE, FORMAT_VERSION)["categories"]
    found = []
    for name, category in categories.items():
        own = folder / Path(name).name
        rows = []
        problem = ""
        own = folder if len(categories) == 1 and not own.is_dir() else own
        try:
            rows = (
                _rows(own / SCORES_FILE, category)
                if any(s["test_images"] for s in category["clients"].values())
                else []
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            problem = f"{own / SCORES_FILE} cannot be read ({getattr(error, 'strerror', None) or error!r})"
        found.append(CategoryRun(name, own, category, rows, problem))
    return found
