"""The coordinator of a federation that goes on from round to round, in which sites can be away and it can be killed."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.files import read_arrays, write_arrays
from fedrobust.core.hashing import digest
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.messages import Replies, Request, SecureSum, Update
from fedrobust.models.base import LESSONS, ROWS, SCORES
from fedrobust.models.gaussian import COUNT

FORMAT_VERSION = 1
_ABOUT = "about"
_LEAST_SHARE_OF_IMAGES = 0.5


def _write(path: Path, about: dict[str, object], arrays: dict[str, np.ndarray]) -> None:
    write_arrays(
        path, arrays | {_ABOUT: np.array(json.dumps(about | {"format_version": FORMAT_VERSION}))}, durable=True
    )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays = read_arrays(path)
    about = json.loads(str(arrays.pop(_ABOUT)))
    require(about["format_version"] <= FORMAT_VERSION, f"{path}: is from a later release; upgrade fedrobust")
    return about, arrays


@dataclass(frozen=True)
class Uploads:
    """Each site's latest rows and lesson, which stand in for it while it is away. They hold for these `terms` alone."""

    folder: Path
    terms: str

    def _path(self, name: str) -> Path:
        return self.folder / f"{digest(name)}.npz"

    def of(self, name: str) -> dict[str, Update]:
        if not self._path(name).exists():
            return {}
        about, arrays = _read(self._path(name))
        return {
            step: Update(values, about["images"]) for step, values in arrays.items() if about["terms"] == self.terms
        }

    def keep(self, name: str, images: int, values: dict[str, np.ndarray]) -> None:
        _write(self._path(name), {"terms": self.terms, "images": images}, values)

    def forget(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


def check_attendance(config: Config, members: Collection[str], taking_part: Collection[str]) -> None:
    needed = config.federated.min_clients or len(members) // 2 + 1
    require(
        len(taking_part) >= needed,
        f"only {len(taking_part)} of {len(members)} sites can take part, and {needed} are needed "
        f"(federated.min_clients); missing: {', '.join(sorted({*members} - {*taking_part})) or 'none'}",
    )


@dataclass(kw_only=True)
class LastingCoordinator(Coordinator):
    """One round, of sites that are numbered as their `names` are.

    Attributes:
        journal: Holds each exchange's replies. Started again on it, the round asks only for what is not there.
        absent: Why each site that is not asked any more is away.
    """

    names: Sequence[str]
    kept: Uploads
    journal: Path
    absent: dict[int, str] = field(default_factory=dict)
    attempts_at_a_sum: ClassVar[int] = 3  # a site that was killed has lost its keys, but not its noisy answer

    def __post_init__(self) -> None:
        super().__post_init__()
        self.roster.names = self.names

    def ask(self, server_round: int) -> dict[int, Request]:
        return self._unanswered(str(server_round), super().ask(server_round))

    def combine(self, server_round: int, replies: Replies) -> dict[str, float]:
        statistic, asked = self._step(server_round).name, self._turn(server_round)
        return super().combine(server_round, self._completed(str(server_round), statistic, asked, replies))

    def ask_scores(self) -> dict[int, Request]:
        return self._unanswered(SCORES, super().ask_scores())

    def calibrate(self, replies: Replies) -> None:
        if not self.config.model.lessons_only:
            super().calibrate(self._completed(SCORES, SCORES, self._turn(None), replies))

    @property
    def present(self) -> list[int]:
        """The sites that are to get the model."""
        return sorted(self.roster.admitted - self.roster.dropped.keys() - self.absent.keys())

    @property
    def held(self) -> list[str]:
        """The sites of which the model can hold something. Only rows and exact lessons can be taken out again."""
        return [self.names[site] for site in (self.roster.active if self._keeps else sorted(self.roster.admitted))]

    @property
    def noisy_images(self) -> float | None:
        """How many good images a private round is made from, as far as the noise lets anyone know."""
        counts = (float(seen.total.sum()) for seen in self.transcript if seen.request.statistic == COUNT)
        return next(counts, None) if self.config.privacy else None

    def too_thin(self, before: float | None) -> str:
        """Why this model is for newcomers alone. No gate can see that it lacks what others' spent images gave."""
        if self.noisy_images is None or before is None or self.noisy_images >= _LEAST_SHARE_OF_IMAGES * before:
            return ""
        return (
            f"only about {max(0, self.noisy_images):.0f} good images had budget left, against {before:.0f} in the "
            "version that stands, so this one goes only to sites that have none"
        )

    def keep_uploads(self) -> None:
        for site, name in enumerate(self.names if self._keeps else ()):
            if site in self.roster.left_out:
                self.kept.forget(name)
            else:
                sent = {step: by[site] for step, by in ((ROWS, self.uploads), (LESSONS, self.lessons)) if site in by}
                self.kept.keep(name, self.counts[site], sent)

    @property
    def _keeps(self) -> bool:
        """Any other answer depends on the model that it was asked with, which the next round does not have."""
        return not self.config.privacy and [s.name for s in self.kind.steps] in ([ROWS], [LESSONS], [ROWS, LESSONS])

    def _unanswered(self, exchange: str, requests: dict[int, Request]) -> dict[int, Request]:
        done = (self.journal / f"{exchange}.npz").exists()
        return {site: request for site, request in requests.items() if not done and site not in self.absent}

    def _in_place_of(self, site: int, statistic: str) -> Update | None:
        if statistic == SCORES:
            return None if self.config.privacy else Update(np.empty(0))
        return self.kept.of(self.names[site]).get(statistic) if self._keeps else None

    def _completed(self, exchange: str, statistic: str, asked: list[int], replies: Replies) -> Replies:
        if not (path := self.journal / f"{exchange}.npz").exists():
            if isinstance(replies, SecureSum):
                _write(path, {"summed": replies.sites, "absent": self.absent}, {"total": replies.total})
            else:
                self._note_down(path, statistic, {site: replies.get(site, "did not answer in time") for site in asked})
        about, arrays = _read(path)
        self.absent |= {int(site): why for site, why in about["absent"].items()}
        if "summed" in about:
            return SecureSum(arrays["total"], about["summed"])
        suspects = about.get("suspects", {})
        return {site: self.absent[site] for site in asked if site in self.absent} | {
            int(site): Update(arrays[f"values{site}"], images, arrays.get(f"groups{site}"), suspects.get(site, 0.0))
            for site, images in about["images"].items()
        }

    def _note_down(self, path: Path, statistic: str, replies: Mapping[int, Update | str]) -> None:
        images, suspects, arrays = {}, {}, {}
        for site, reply in replies.items():
            if isinstance(reply, str):
                self.absent.setdefault(site, reply)
            if update := self._in_place_of(site, statistic) if isinstance(reply, str) else reply:
                images[site], arrays[f"values{site}"] = update.images, update.values
                suspects[site] = update.suspect_share
                arrays |= {} if update.groups is None else {f"groups{site}": update.groups}
        _write(path, {"images": images, "suspects": suspects, "absent": self.absent}, arrays)
