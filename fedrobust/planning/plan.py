"""Which images each site trains, calibrates and is tested on, and which sites attack."""

from dataclasses import dataclass
from functools import cached_property

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.notes import Note
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category, Sample
from fedrobust.data.partition import sampled
from fedrobust.detector.label_check import NO_FINDINGS, Findings
from fedrobust.features.cache import ArrayCache
from fedrobust.features.spec import FeatureSpec
from fedrobust.features.store import FeatureStore
from fedrobust.methods import Method
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.robustness.defences import check_sites, find_defence
from fedrobust.robustness.quorum import liars_withstood


@dataclass(frozen=True)
class Schedule:
    """Which sites are asked in each round. A rule that cannot work with that many is refused."""

    enrolled: int
    rounds: list[list[int]] | None  # None: every site, every round
    heard: int  # sites that are asked at least once
    f: int

    @classmethod
    def of(cls, config: Config, sites: list[int]) -> "Schedule":
        federated = config.federated
        strategy = config.aggregation.strategy
        asked = config.aggregation.num_byzantine
        rounds = None
        each = len(sites)
        if federated.sample_share < 1:
            require(not config.privacy, "federated.sample_share: a private run's noise is sized for all its sites")
            rounds = sampled(sites, federated.sample_share, federated.num_rounds, config.seed)
            each = len(rounds[0])
        least = federated.min_clients or 0
        require(least <= each, f"federated.min_clients: {least} is more than the {each} sites of a round")
        check_sites(strategy, each, liars_withstood(each, asked))
        turns = each * federated.num_rounds
        require(
            turns <= len(sites)
            or config.privacy
            or not config.method.sends_rows
            or not find_defence(strategy).one_round,
            f"federated.num_rounds: {strategy} takes one round from each site, because in later ones it would send "
            "only what the others lack, which no quorum could confirm",
        )
        heard = min(turns, len(sites))
        return cls(len(sites), rounds, heard, liars_withstood(heard, asked))


@dataclass(frozen=True)
class SitePlan:
    number: int
    name: str
    indices: list[int]  # into the category's training images: the held-out ones, the bank's, and then the suspects
    photos: list[Photo]
    held_out: list[Photo]
    test: list[Sample]
    teaching: list[Photo]  # the defective images that it learns from
    defects: list[Sample]  # those that it can attack with
    own_test: bool  # it is a real site, tested on its own images
    spent: frozenset[str] = frozenset()  # its images that have no privacy budget left
    findings: Findings = NO_FINDINGS  # of the check of its labels
    accepted: tuple[Photo, ...] = ()  # operators' false alarms, which set no threshold

    @cached_property
    def test_photos(self) -> list[Photo]:
        return [sample.photo for sample in self.test]


@dataclass(frozen=True)
class Plan:
    """`sites` are all of the federation's, or in a deployment the one that this process knows."""

    config: Config
    category: Category
    sites: list[SitePlan]
    schedule: Schedule
    attackers: list[int]
    set_aside: list[Sample]
    notes: list[Note]

    @property
    def f(self) -> int:
        return self.schedule.f

    @property
    def real(self) -> bool:
        return bool(self.category.sites)

    @property
    def own_thresholds(self) -> bool:
        """Whether each site sets its threshold from its own good images.

        Other sites' scores would not suit a real site's camera or an own bank. Under a quorum they may be lies, and
        under privacy they are mostly noise.
        """
        config = self.config
        if config.inference.anomaly_threshold is not None:
            return False
        if self.method.is_personal or config.privacy:
            return True
        are_apart = self.real or self.method.keeps_own_bank or find_defence(config.aggregation.strategy).one_round
        return are_apart and not config.inference.expect_other_sites_parts

    @property
    def site_models(self) -> bool:
        """Whether each site installs a model of its own."""
        return self.real or self.method.keeps_own_bank or self.method.is_personal or self.own_thresholds

    @cached_property
    def method(self) -> Method:
        return self.config.method

    @cached_property
    def honest(self) -> list[SitePlan]:
        attackers = set(self.attackers)
        return [site for site in self.sites if site.number not in attackers]

    @property
    def measured(self) -> list[SitePlan]:
        """Simulated sites are dealt their images at random, so the last of them are a fair sample, and honest."""
        return self.sites if self.real else self.sites[-self.config.output.max_measured_sites :]

    @property
    def model_notes(self) -> list[str]:
        return ["trained on synthetic parts"] if self.category.synthetic else []

    def spending(self, site: SitePlan) -> list[Photo]:
        """The images behind what a private site sends."""
        good = (*site.photos, *site.held_out, *site.findings.suspects) if self.method.sends_of_good_photos else ()
        return [photo for photo in (*good, *site.teaching) if photo.sha256 not in site.spent]

    def known_defects(self, site: SitePlan) -> list[Photo]:
        """The defective images that the site has, other than those that are kept for a test alone."""
        real = next((each for each in self.category.sites if each.name == site.name), None)
        if not real or self.config.data.defects_per_site is not None:
            return site.teaching
        return (
            real.teaching
            if real.listed
            else [sample.photo for sample in site.test if sample.defective and site.own_test]
        )

    def features(self) -> FeatureSpec:
        return feature_spec(self.config, self.category.name, [photo.view_size for photo in self.category.train])

    def open_store(self, cache: ArrayCache) -> FeatureStore:
        return open_store(self.config, self.features(), cache)
