"""Which images each site trains, calibrates and is tested on, and which sites attack."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedrobust.config import Config
from fedrobust.data import holdout, partition
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category, Sample
from fedrobust.errors import require
from fedrobust.features.cache import ArrayCache
from fedrobust.features.spec import FeatureSpec
from fedrobust.features.store import FeatureStore
from fedrobust.robustness.attacks import find_attack
from fedrobust.run.backbone import feature_spec, open_store
from fedrobust.run.cautions import data_notes
from fedrobust.run.privacy import check_promise
from fedrobust.run.schedule import Schedule
from fedrobust.run.sources import variants
from fedrobust.threshold import images_needed


@dataclass(frozen=True)
class SitePlan:
    number: int
    name: str
    indices: list[int]  # into the category's training images, the held-out ones first
    photos: list[Photo]
    held_out: list[Photo]
    test: list[Sample]
    defects: list[Photo]  # those it can plant
    own_test: bool  # it is a real site, tested on its own images


@dataclass(frozen=True)
class Plan:
    """`sites` are all of the federation's, or in a deployment the one that this process knows."""

    config: Config
    category: Category
    sites: list[SitePlan]
    schedule: Schedule
    attackers: list[int]
    set_aside: list[Sample]
    notes: list[str]

    @property
    def f(self) -> int:
        return self.schedule.f

    @property
    def real(self) -> bool:
        return bool(self.category.sites)

    @property
    def own_thresholds(self) -> bool:
        """Real sites have unlike cameras, so a threshold from all their scores would suit none."""
        inference = self.config.inference
        return self.real and inference.anomaly_threshold is None and not inference.expect_other_sites_parts

    @cached_property
    def honest(self) -> list[SitePlan]:
        attackers = set(self.attackers)
        return [site for site in self.sites if site.number not in attackers]

    @property
    def measured(self) -> list[SitePlan]:
        """Simulated sites are dealt their images at random, so the last of them are a fair sample, and honest."""
        return self.sites if self.real else self.sites[-self.config.output.max_measured_sites :]

    def features(self) -> FeatureSpec:
        return feature_spec(self.config, self.category.name, [photo.size for photo in self.category.train])

    def open_store(self, cache: ArrayCache) -> FeatureStore:
        return open_store(self.config, self.features(), cache)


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
        return partition.by_variant(variants(parts, images), sites, parts.sites_per_variant, rng)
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


def _held_out_first(
    config: Config, category: Category, real: Category | None, indices: list[int]
) -> tuple[list[int], int]:
    """A site's images with those for its threshold in front, and how many those are."""
    if not real or not real.groups:
        return indices, partition.held_out_count(len(indices))
    chosen = holdout.for_calibration(real, images_needed(config.inference.false_alarm_rate), config.seed)
    return sorted(indices, key=lambda i: (category.train[i].path not in chosen, i)), len(chosen)


def make_plan(config: Config, category: Category, deployed_as: int | None = None) -> Plan:
    """With `deployed_as`, the category holds only that site of the `federated.num_clients`."""
    category = _test_part(category, config.data.test_part)
    shares = _partition(config, category, np.random.default_rng(config.seed))
    attackers, set_aside = _attackers(config, list(shares)), _set_aside(config, category)
    aside = {sample.photo.path for sample in set_aside}
    everyones = [sample for sample in category.test if sample.photo.path not in aside]
    held = category.test if config.attack.plant_test_defects else set_aside
    sites = []
    for number, indices in shares.items():
        look = partition.site_look(number) if config.federated.partitioning == "appearance" else None
        real = category.sites[number] if category.sites else None
        indices, kept_out = _held_out_first(config, category, real, indices)
        photos = [replace(category.train[i], look=look) for i in indices]
        own_test = bool(real and (real.test or real.groups))
        test = [s for s in real.test if s.photo.path not in aside] if real and own_test else everyones
        test = [replace(s, photo=replace(s.photo, look=look)) for s in test] if look else test
        defects = [replace(s.photo, look=look) for s in held if s.defective] if number in attackers else []
        number, name = deployed_as or number, real.name if real else str(number)
        sites.append(SitePlan(number, name, indices, photos[kept_out:], photos[:kept_out], test, defects, own_test))

    if config.output.save_maps:
        require(
            config.data.test_part == "all",
            "output.save_maps: the evaluator needs the whole test set, and data.test_part takes a part",
        )
        require(
            all(len({(s.folder, s.photo.path.stem) for s in site.test}) == len(site.test) for site in sites),
            "output.save_maps: two test images of a site have one name, so their maps would too",
        )
    numbers = list(shares) if deployed_as is None else list(range(config.federated.num_clients))
    plan = Plan(config, category, sites, Schedule.of(config, numbers), attackers, set_aside, [])
    check_promise(plan)
    return replace(plan, notes=data_notes(plan))
