"""Reads what a run's page shows from the run's folder, of this release or an earlier one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_csv, read_versioned
from fedrobust.core.folder import settle
from fedrobust.detector.loading import load_model
from fedrobust.results import doubtful_photos, wrong_images
from fedrobust.results.outputs import SUMMARY_FILE
from fedrobust.results.per_image import SCORES_FILE
from fedrobust.results.rates import honest_sites
from fedrobust.results.summary import FORMAT_VERSION, Summary

ALL_ALIKE = "all"


class Row(NamedTuple):
    """A row of test_scores.csv, with its number there."""

    number: int
    decided: wrong_images.Decided


@dataclass(frozen=True)
class CategoryRun:
    """One category of a run.

    Attributes:
        fairness: Its indices, by what they are taken across.
        problem: Why there are no `rows`, where there should be.
    """

    name: str
    folder: Path
    summary: Summary
    fairness: Summary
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

    def pictures(self) -> Iterator[tuple[wrong_images.Decided, bytes]]:
        """The worst first. A run of the first release has none, so they are drawn now if its images and model open."""
        stored = self.folder / wrong_images.FOLDER
        decided = [row.decided for row in self.rows]
        if stored.is_dir():
            names = {path.name for path in stored.iterdir()}
            for row in (self.rows[at] for at in wrong_images.worst_first(decided)):
                if f"{row.number}.jpg" in names:
                    yield row.decided, (stored / f"{row.number}.jpg").read_bytes()
            return
        model_in = cache(load_model)
        for each in (decided[at] for at in wrong_images.to_show(decided)):
            with suppress(FedRobustError, OSError):
                model = model_in(self.model_of(each.site))
                image = model.read(each.image)
                yield each, wrong_images.picture(image, None, model.predict(image))


def _rows(path: Path, category: Summary) -> list[Row]:
    """Without the attackers', whose figures are in no mean."""
    honest = {s["name"]: s for n, s in category["clients"].items() if int(n) not in category["attackers"]}
    sites: dict[str, Any] = {ALL_ALIKE: next(iter(honest.values()))} if category["sites_are_alike"] else honest
    thresholds = {name: site["federated"]["threshold"] for name, site in sites.items()}
    return [
        Row(number, wrong_images.Decided(name, row["path"], row["folder"], float(row["score"]), thresholds[name]))
        for number, row in enumerate(read_csv(path), 1)
        if (name := row["site"]) in thresholds
    ]


def read_run(folder: Path) -> list[CategoryRun]:
    settle(folder)
    require((folder / SUMMARY_FILE).is_file(), f"{folder}: holds no {SUMMARY_FILE}, so it is not the output of a run")
    summary = read_versioned(folder / SUMMARY_FILE, FORMAT_VERSION)
    categories = summary["categories"]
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
        fairness = {across: by_name[name] for across, by_name in summary["fairness"].items() if across != "category"}
        found.append(CategoryRun(name, own, category, fairness, rows, problem))
    return found
