"""A site's record of what it has released. An entry is on disk before the release leaves."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import PositiveFloat

from fedrobust.errors import FedRobustError
from fedrobust.files import read_versioned, write_json
from fedrobust.privacy.accountant import PrivacyAccountant
from fedrobust.schema import Record, validate

FORMAT_VERSION = 1


class Refusal(FedRobustError):
    """A site will not answer. Unlike its other errors, the text may leave the site."""


class Release(Record):
    statistic: str
    group: str  # releases in different groups are about different images
    share: PositiveFloat


class Page(Record):
    """One site's part in one run. The run's whole budget counts as spent from its first release."""

    format_version: int = FORMAT_VERSION
    run: str
    site: int
    epsilon: PositiveFloat
    delta: PositiveFloat
    images: list[str]  # SHA-256 of each file
    releases: list[Release] = []  # noqa: RUF012 (pydantic copies defaults)


def _read(path: Path) -> Page:
    return validate(Page, read_versioned(path, FORMAT_VERSION), path)


@dataclass(frozen=True)
class Ledger:
    """Spending follows the images, so it adds up even when a later run shares them out differently."""

    folder: Path
    lifetime_epsilon: float | None = None
    lifetime_delta: float | None = None

    def spent(self, images: Collection[str], other_than: str = "") -> tuple[float, float]:
        """The most epsilon, and the most delta, that recorded runs have spent on any one of these images."""
        runs: dict[str, dict[str, Page]] = defaultdict(dict)
        for page in map(_read, sorted(self.folder.glob("[!.]*.json"))):
            for image in set(page.images).intersection(images) if page.run != other_than else ():
                runs[image][page.run] = page
        epsilon = max((math.fsum(page.epsilon for page in pages.values()) for pages in runs.values()), default=0)
        delta = max((math.fsum(page.delta for page in pages.values()) for pages in runs.values()), default=0)
        return epsilon, delta

    def allows(self, page: Page) -> bool:
        if not self.lifetime_epsilon and not self.lifetime_delta:
            return True
        epsilon, delta = self.spent(page.images, other_than=page.run)
        budget = PrivacyAccountant(self.lifetime_epsilon, self.lifetime_delta)
        budget.step(epsilon, min(delta, 1 - 1e-9))
        budget.step(page.epsilon, page.delta)
        return budget.check_budget()

    def enter(self, page: Page, release: Release) -> None:
        """Record `release` on the site's page, or refuse it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{page.run}-site{page.site}.json"
        with FileLock(self.folder / ".lock"):
            if path.exists():
                page = _read(path)
            elif not self.allows(page):
                raise Refusal("refuses to overspend: this run would take its images past their lifetime budget")
            releases = [*page.releases, release]
            if math.fsum(entry.share for entry in releases if entry.group == release.group) > 1 + 1e-12:
                raise Refusal("refuses to overspend: this run's budget is used up")
            write_json(path, page.model_copy(update={"releases": releases}).model_dump(), durable=True)
