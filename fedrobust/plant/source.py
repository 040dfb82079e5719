"""A shared model together with the plant's own photos: what a plant in a federation makes its model from."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fedrobust.config.keys import AGREED, Config
from fedrobust.core.files import read_arrays, write_arrays
from fedrobust.core.hashing import digest
from fedrobust.core.schema import validate
from fedrobust.core.stored import Stored
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import as_configured, without_privacy
from fedrobust.federation.site import Site
from fedrobust.methods.registry import find_method
from fedrobust.models.base import Arrays, arrays_digest
from fedrobust.models.threshold import NO_THRESHOLD, Threshold
from fedrobust.updates.messages import Published

_FILED_FILE = "site.json"
_SHARED_FILE = "shared.npz"


class FiledSite(Stored):
    """A site as its folders had it when a round began, before any mark.

    Attributes:
        known_defects: All its defective photos, for the gate. Those that teach are `defects`.
        cache: Where its photos' features are kept.
    """

    config: dict[str, Any]
    number: int
    enrolled: int
    category: str
    own_threshold: bool
    notes: list[str]
    good: list[Photo]
    held_out: list[Photo]
    suspects: list[Photo]
    accepted: list[Photo]
    defects: list[Photo]
    known_defects: list[Photo]
    cache: Path

    @classmethod
    def of(cls, site: Site, known_defects: list[Photo]) -> Self:
        return cls(
            config=site.config.model_dump(mode="json"),
            number=site.number,
            enrolled=site.enrolled,
            category=site.category,
            own_threshold=site.own_threshold,
            notes=site.notes,
            good=site.photos,
            held_out=site.held_out,
            suspects=list(site.suspects),
            accepted=list(site.accepted),
            defects=site.defects,
            known_defects=known_defects,
            cache=site.store.cache.folder.absolute(),
        )

    def site(self, store: FeatureStore) -> Site:
        site = Site(
            number=self.number,
            enrolled=self.enrolled,
            category=self.category,
            photos=self.good,
            held_out=self.held_out,
            defects=self.defects,
            store=store,
            config=validate(Config, self.config, "the site's stored config", AGREED),
            own_threshold=self.own_threshold,
            notes=self.notes,
            suspects=tuple(self.suspects),
            accepted=tuple(self.accepted),
        )
        return as_configured(site)

    @property
    def photos(self) -> list[Photo]:
        """Those that a model is made from."""
        return [*self.good, *self.held_out, *self.accepted, *self.defects]


class _StoredSource(Stored):
    site: FiledSite
    threshold: Threshold


@dataclass(frozen=True)
class Source:
    """A site and the shared model that it has received. With no `shared` arrays, the site goes alone."""

    filed: FiledSite
    shared: Arrays
    threshold: Threshold = NO_THRESHOLD

    @classmethod
    def of(cls, filed: FiledSite, received: Published) -> Self:
        return cls(filed, received.model.dump(), received.threshold)

    def alone(self) -> Self:
        return replace(self, shared={}, threshold=NO_THRESHOLD)

    def site(self, store: FeatureStore) -> Site:
        site = self.filed.site(store)
        return site if self.shared else without_privacy(site)

    def received(self, site: Site) -> Published | None:
        if not self.shared:
            return None
        return Published(find_method(site.config.detector).load(self.shared), self.threshold)

    @cached_property
    def shared_digest(self) -> str:
        """Equal for two versions in which the federation made the same model."""
        return arrays_digest(self.shared)

    @cached_property
    def name(self) -> str:
        return digest(self.shared_digest, self.threshold, self.filed.model_dump_json())[:24]

    def write(self, folder: Path) -> None:
        write_arrays(folder / _SHARED_FILE, self.shared, durable=True)
        _StoredSource(site=self.filed, threshold=self.threshold).write(folder / _FILED_FILE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = _StoredSource.read(folder / _FILED_FILE)
        return cls(stored.site, read_arrays(folder / _SHARED_FILE), stored.threshold)
