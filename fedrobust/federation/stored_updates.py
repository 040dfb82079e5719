"""The updates that a lasting coordinator keeps on disk: those of the open round, each site's latest, and releases."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.files import read_arrays, write_arrays
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log
from fedrobust.models.base import Arrays
from fedrobust.updates.messages import SecureSum, Update

FORMAT_VERSION = 1
_ABOUT = "about"


def _write(path: Path, about: Mapping[str, object], arrays: Arrays) -> None:
    text = json.dumps({**about, "format_version": FORMAT_VERSION})
    write_arrays(path, arrays | {_ABOUT: np.array(text)}, durable=True)


def _read(path: Path) -> tuple[dict[str, Any], Arrays]:
    arrays = read_arrays(path)
    about = json.loads(str(arrays.pop(_ABOUT)))
    require(about["format_version"] <= FORMAT_VERSION, f"{path}: is from a later release; upgrade fedrobust")
    return about, arrays


@dataclass(frozen=True)
class Uploads:
    """Each site's latest updates, which stand in for it while it is away. They hold for these `terms` alone."""

    folder: Path
    terms: str

    def _path(self, name: str) -> Path:
        return self.folder / f"{digest(name)}.npz"

    def of(self, name: str) -> dict[str, Update]:
        """That site's, by the name of their round."""
        if not self._path(name).exists():
            return {}
        about, arrays = _read(self._path(name))
        if about["terms"] != self.terms:
            return {}
        return {statistic: Update(values, about["images"]) for statistic, values in arrays.items()}

    def keep(self, name: str, images: int, values: Arrays) -> None:
        _write(self._path(name), {"terms": self.terms, "images": images}, values)

    def forget(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def take_over(self, other_terms: str) -> None:
        """Keep the uploads that were stored under another name for the same terms."""
        for path in self.folder.glob("[!.]*.npz"):
            about, arrays = _read(path)
            if about["terms"] == other_terms:
                _write(path, about | {"terms": self.terms}, arrays)


class KeptRelease(NamedTuple):
    """One version's noisy sums: a row for each of the `names`, or from a secure sum one row for all."""

    names: list[str]
    rows: np.ndarray
    noise_std: float


@dataclass(frozen=True)
class Releases:
    """All private releases so far. Their photos are spent, so they outlast any change of terms but of `features`."""

    folder: Path
    features: str = ""

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.npz"))

    def keep(self, version: int, release: KeptRelease) -> None:
        about = {"features": self.features, "names": release.names, "noise_std": release.noise_std}
        _write(self.folder / f"{version:06}.npz", about, {"rows": release.rows})

    def all(self) -> list[KeptRelease]:
        return [
            KeptRelease(about["names"], arrays["rows"], about["noise_std"])
            for about, arrays in map(_read, self._paths())
            if about["features"] == self.features
        ]

    def forget(self, name: str) -> None:
        """Delete what that site has released. A secure sum cannot be parted, so it goes whole."""
        for path in self._paths():
            about, arrays = _read(path)
            names = about["names"]
            if name not in names:
                continue
            if len(arrays["rows"]) == 1:
                path.unlink(missing_ok=True)
                if len(names) > 1:
                    log.warning("a secure sum held %s, so it is deleted, with what the other sites put into it", name)
            else:
                rest = {"names": [each for each in names if each != name]}
                _write(path, about | rest, {"rows": np.delete(arrays["rows"], names.index(name), 0)})


class Exchange(NamedTuple):
    """The replies to one request, and why each site that is away is so."""

    updates: dict[int, Update] | SecureSum
    absent: dict[int, str]


class Trained(NamedTuple):
    """A shared model whose weights a later version can go on training.

    Attributes:
        since: The version in which they started from zero.
        holds: The sites that have trained them since.
        are_current: They have been trained on all that the sites have now.
    """

    arrays: Arrays
    since: int
    holds: Sequence[str]
    are_current: bool = False


@dataclass(frozen=True)
class Journal:
    """The replies of a round so far. A round that is started again on it asks only for what is not there."""

    folder: Path

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def start(self, proposed: Trained | None) -> Trained | None:
        """The weights that the round starts from. The first answer holds, as the replies here were made for it."""
        path = self._path("start")
        if not path.exists():
            kept = proposed or Trained({}, 0, ())
            _write(path, {"since": kept.since, "holds": list(kept.holds), "are_current": kept.are_current}, kept.arrays)
        about, arrays = _read(path)
        return Trained(arrays, about["since"], about["holds"], about["are_current"]) if arrays else None

    def write(self, name: str, exchange: Exchange) -> None:
        updates, absent = exchange
        if isinstance(updates, SecureSum):
            _write(self._path(name), {"summed": updates.sites, "absent": absent}, {"total": updates.total})
            return
        about = {
            "images": {site: update.images for site, update in updates.items()},
            "suspects": {site: update.suspect_share for site, update in updates.items()},
            "absent": absent,
        }
        arrays = {f"values{site}": update.values for site, update in updates.items()}
        arrays |= {f"groups{site}": update.groups for site, update in updates.items() if update.groups is not None}
        _write(self._path(name), about, arrays)

    def read(self, name: str) -> Exchange:
        about, arrays = _read(self._path(name))
        absent = {int(site): why for site, why in about["absent"].items()}
        if "summed" in about:
            return Exchange(SecureSum(arrays["total"], about["summed"]), absent)
        suspect_shares = about.get("suspects", {})
        updates = {
            int(site): Update(
                arrays[f"values{site}"], images, arrays.get(f"groups{site}"), suspect_shares.get(site, 0.0)
            )
            for site, images in about["images"].items()
        }
        return Exchange(updates, absent)
