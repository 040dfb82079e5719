"""Each cell's plan, and a key that changes exactly when its result could."""

from dataclasses import dataclass
from pathlib import Path

from fedrobust.config.keys import Config, Output
from fedrobust.core import __version__, plugins
from fedrobust.core.errors import FedRobustError
from fedrobust.core.hashing import digest
from fedrobust.data.layout import Category
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.methods import registry
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.plan import Plan
from fedrobust.planning.sources import load_categories
from fedrobust.study.grid import Point

# Where files lie and how the work is spread do not change a result.
_INCIDENTAL = {
    "output": set(Output.model_fields) - {"max_measured_sites"},
    "training": {"num_workers", "ray_workers", "ray_address"},
    "data": {"root", "manifest", "ignore_masks", "templates", "categories"},
    "model": {"weights"},
    "federated": {"round_timeout"},
}


@dataclass(frozen=True)
class Cell:
    """`plan` is None if the cell cannot be run, and `impossible` then says why."""

    key: str
    labels: dict[str, str]
    config: Config
    category: str
    data_sha256: str
    store: FeatureStore | None
    plan: Plan | None
    impossible: str = ""

    def __str__(self) -> str:
        labels = {"category": self.category} | self.labels | {"seed": self.config.seed}
        return ", ".join(f"{axis} {label}" for axis, label in labels.items())


def _data_digest(category: Category) -> str:
    tests = [(s.photo.sha256, s.photo.cluster, s.folder, s.truth and s.truth.key) for s in category.test]
    sites = [(site.name, len(site.train), len(site.test), [p.sha256 for p in site.teaching]) for site in category.sites]
    return digest(category.name, [(p.key, p.cluster, p.calibration) for p in category.train], tests, sites)


def make_cells(points: list[Point], scratch: Path, cache: ArrayCache | None) -> list[Cell]:
    """Without a cache no weights are fetched, for a dry run, and keys then match no finished cell."""
    data: dict[str, list[tuple[Category, str]]] = {}
    stores: dict[str, FeatureStore] = {}
    cells: dict[str, Cell] = {}
    # Privacy splits plants' images in its own way, and cells are compared on one test set.
    privacy = next(filter(None, (point.config.privacy for point in points)), None)
    split = {"differential_privacy": privacy} if privacy else {}
    for point in points:
        config = point.config
        given = config.data.root or config.data.manifest
        folders = config.federated.partitioning == "folders"
        depth = config.preprocessing.bit_depth
        source = digest(config.data, folders, depth, given or config.seed)
        if source not in data:
            found = load_categories(config.model_copy(update=split), scratch)
            data[source] = [(category, _data_digest(category)) for category in found]
        for category, data_sha256 in data[source]:
            plan = None
            store = None
            impossible = ""
            try:
                plan = make_plan(config, category)
            except FedRobustError as error:
                impossible = str(error)
            if plan and cache:
                features = digest(data_sha256, config.model, config.preprocessing, config.training)
                store = stores[features] = stores.get(features) or plan.open_store(cache)
            sources = [plugins.source_digest(name) for name in (config.aggregation.strategy, config.attack.type)]
            sources.append(registry.source_digest(config.detector))
            settings = config.model_dump_json(exclude=_INCIDENTAL, exclude_defaults=True)
            taught = []
            if plan and plan.method.learns_from_defects:
                taught = [[(p.sha256, p.group) for p in (*s.teaching, *s.test_photos)] for s in plan.sites]
            key = digest(__version__, settings, data_sha256, store and store.spec, sources, taught)[:24]
            cells.setdefault(key, Cell(key, point.labels, config, category.name, data_sha256, store, plan, impossible))
    return list(cells.values())
