"""Which images each site trains, calibrates and is tested on, and which sites attack."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.config import Config, Synthetic
from fedrobust.data import partition, synthetic
from fedrobust.data.images import Photo
from fedrobust.data.layout import (
    AUTOVI_LARGE,
    AUTOVI_SMALL,
    Category,
    Sample,
    find_categories,
    load_category,
    load_site_folders,
)
from fedrobust.errors import require
from fedrobust.features.cache import ArrayCache
from fedrobust.features.embedder import pick_device
from fedrobust.features.spec import DINO, FeatureSpec, input_size
from fedrobust.features.store import FeatureStore
from fedrobust.features.weights import find_weights
from fedrobust.hashing import digest, file_digest
from fedrobust.robustness.attacks import find_attack
from fedrobust.robustness.defences import check_sites, find_defence
from fedrobust.robustness.quorum import default_f
from fedrobust.run.privacy import check_promise


@dataclass(frozen=True)
class SitePlan:
    number: int
    name: str
    indices: list[int]  # into the category's training images, the held-out ones first
    photos: list[Photo]
    held_out: list[Photo]
    test: list[Sample]
    defects: list[Photo]  # those it can plant


@dataclass(frozen=True)
class Plan:
    config: Config
    category: Category
    sites: list[SitePlan]
    attackers: list[int]
    set_aside: list[Sample]
    notes: list[str]

    @property
    def f(self) -> int:
        asked = self.config.aggregation.num_byzantine
        return default_f(len(self.sites)) if asked is None else asked

    @property
    def honest(self) -> list[SitePlan]:
        return [site for site in self.sites if site.number not in self.attackers]

    @property
    def asked_size(self) -> tuple[int, int] | None:
        options = self.config.preprocessing
        small, large = options.resize_small, options.resize_large
        return options.size or (dict.fromkeys(AUTOVI_SMALL, small) | dict.fromkeys(AUTOVI_LARGE, large)).get(
            self.category.name
        )

    def features(self, weights_sha256: str = "") -> FeatureSpec:
        model, options = self.config.model, self.config.preprocessing
        convolutional = model.backbone != DINO
        return FeatureSpec(
            backbone=model.backbone,
            weights_sha256=weights_sha256,
            layers=tuple(model.layers) if convolutional else (),
            neighborhood_size=model.neighborhood_size if convolutional else 1,
            size=input_size(model.backbone, self.asked_size, [p.size for p in self.category.train]),
            mean=options.normalize_mean,
            std=options.normalize_std,
        )

    def open_store(self, cache: ArrayCache) -> FeatureStore:
        model, training = self.config.model, self.config.training
        weights, device = find_weights(model.backbone, model.weights), pick_device(training.device)
        search = Search.best(device, model.use_faiss)
        spec = self.features(file_digest(weights))
        return FeatureStore(spec, weights, cache, search, device, training.batch_size, training.num_workers)


def _variants(parts: Synthetic, count: int) -> list[int]:
    return [i % parts.variants for i in range(count)]


def load_categories(config: Config, scratch: Path) -> list[Category]:
    """The config's data, checked. With no data root, parts are generated in `scratch`."""
    data, by_folders = config.data, config.federated.partitioning == "folders"
    if data.root is None:
        require(not by_folders, "federated.partitioning: 'folders' needs a data root")
        require(
            set(data.categories) <= {synthetic.NAME},
            f"data.categories: {', '.join(data.categories)} needs a data root (--data_root)",
        )
        parts = data.synthetic
        folder = scratch / "synthetic" / digest(config.seed, parts.train_images, parts.test_images, parts.variants)
        synthetic.write_parts(
            folder, config.seed, _variants(parts, parts.train_images), _variants(parts, parts.test_images)
        )
        return [load_category(synthetic.NAME, folder, synthetic=True)]
    if by_folders:
        return load_site_folders(data.root, data.categories)
    return [load_category(name, folder) for name, folder in find_categories(data.root, data.categories).items()]


def _partition(config: Config, category: Category, rng: np.random.Generator) -> partition.Partition:
    federated, images = config.federated, len(category.train)
    if category.sites:
        ends = np.cumsum([len(site.train) for site in category.sites])
        shares = np.split(np.arange(images), ends[:-1])
        return {site: rng.permutation(share).tolist() for site, share in enumerate(shares) if len(share)}
    if federated.partitioning == "category":
        assigned = federated.client_assignments
        shares_by_site = partition.by_category(images, category.name, assigned, federated.qc_sample_ratio, rng)
        require(shares_by_site, f"federated.client_assignments: no client is assigned {category.name!r}")
        return shares_by_site
    sites, parts = federated.num_clients, config.data.synthetic
    require(
        sites <= images,
        f"federated.num_clients: {sites} sites cannot share the {images} training images of {category.name}",
    )
    if category.synthetic and parts.sites_per_variant:
        require(
            parts.sites_per_variant <= sites and federated.partitioning != "quantity",
            f"data.synthetic.sites_per_variant: must be at most the {sites} sites, and not with 'quantity'",
        )
        return partition.by_variant(_variants(parts, images), sites, parts.sites_per_variant, rng)
    if federated.partitioning == "quantity":
        return partition.by_quantity(images, sites, federated.dirichlet_alpha, rng)
    return partition.iid(images, sites, rng)


def _set_aside(config: Config, category: Category) -> list[Sample]:
    """Defective test images for attackers to plant. The choice depends on the seed alone, not on the attack."""
    attack = config.attack
    if not attack.set_aside and (attack.type == "none" or not find_attack(attack.type).plants):
        return []
    defective = [sample for sample in category.test if sample.defective]
    require(len(defective) >= 2, f"attack: {category.name} needs 2 defective test images, to plant and to test")
    require(not config.output.save_maps, "output.save_maps: the evaluator needs the defects that this run sets aside")
    count = min(max(1, round(attack.planted_share * len(defective))), len(defective) - 1)
    return [defective[i] for i in sorted(np.random.default_rng([config.seed, 1]).permutation(len(defective))[:count])]


def _attackers(config: Config, sites: list[int]) -> list[int]:
    if config.attack.type == "none":
        return []
    require(config.attack.malicious_fraction, "attack.malicious_fraction: 0 means no attack; set attack.type to none")
    require(len(sites) > 1, "attack: there is only one site, so none would be left honest")
    return sites[: max(1, math.floor(round(len(sites) * config.attack.malicious_fraction, 9)))]


def _test_part(category: Category, part: str) -> Category:
    """`tuning` is a third of each test folder and `final` the rest. Content decides which, so no seed mixes them."""
    if part == "all":
        return category
    ordered = sorted(category.test, key=lambda sample: (sample.folder, sample.photo.sha256))
    tuning = {sample.photo.path for sample in ordered[::3]}

    def cut(whole: Category) -> Category:
        test = [sample for sample in whole.test if (sample.photo.path in tuning) == (part == "tuning")]
        return replace(whole, test=test, sites=list(map(cut, whole.sites)))

    return cut(category)


def make_plan(config: Config, category: Category) -> Plan:
    require(
        config.data.test_part == "all" or not config.output.save_maps,
        "output.save_maps: the evaluator needs the whole test set, and data.test_part takes a part",
    )
    category = _test_part(category, config.data.test_part)
    shares = _partition(config, category, np.random.default_rng(config.seed))
    attackers, set_aside = _attackers(config, list(shares)), _set_aside(config, category)
    aside = {sample.photo.path for sample in set_aside}
    sites = []
    for number, indices in shares.items():
        look = partition.site_look(number) if config.federated.partitioning == "appearance" else None
        real = category.sites[number] if category.sites else None
        photos = [replace(category.train[i], look=look) for i in indices]
        samples = [s for s in (real.test if real and real.test else category.test) if s.photo.path not in aside]
        test = [replace(s, photo=replace(s.photo, look=look)) for s in samples] if look else samples
        held = category.test if config.attack.plant_test_defects else set_aside
        defects = [replace(s.photo, look=look) for s in held if s.defective] if number in attackers else []
        kept_out = partition.held_out_count(len(photos))
        name = real.name if real else str(number)
        sites.append(SitePlan(number, name, indices, photos[kept_out:], photos[:kept_out], test, defects))

    notes = ["these parts are synthetic: the figures say nothing about real ones"] if category.synthetic else []
    if unused := len(category.train) - sum(map(len, shares.values())):
        notes.append(f"{unused} training images go unused, as federated.client_assignments gives them to no site")
    trained_on = {photo.sha256 for photo in category.train}
    if copies := [sample.photo.path.name for sample in category.test if sample.photo.sha256 in trained_on]:
        notes.append(f"{len(copies)} test images, such as {copies[0]}, are copies of training images: figures are off")
    if set_aside:
        notes.append(f"{len(set_aside)} defective images are set aside for planting and left out of the test set")
    if attackers and config.attack.plant_test_defects:
        notes.append("the attackers hold the very defects that are tested")
    plan = Plan(config, category, sites, attackers, set_aside, notes)
    least = config.federated.min_clients or 0
    require(least <= len(sites), f"federated.min_clients: {least} is more than the {len(sites)} sites")
    strategy = config.aggregation.strategy
    check_sites(strategy, len(sites), plan.f)
    require(
        config.federated.num_rounds == 1 or config.privacy or not find_defence(strategy).one_round,
        f"federated.num_rounds: {strategy} takes one round, because in later ones a site sends only "
        "what the others lack, which no quorum could confirm",
    )
    check_promise(plan)
    return plan
