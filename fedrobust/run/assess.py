"""The federated model beside pooling and going alone, for each site. Only a simulation can know this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from fedrobust.bank.memory import NO_SITE, MemoryBank, OwnMeanPatch, with_own
from fedrobust.data.images import Photo
from fedrobust.progress import stage
from fedrobust.run.federate import Outcome
from fedrobust.run.plan import Plan, SitePlan
from fedrobust.run.scoring import Figures, Scorable, Scoring, error_rates
from fedrobust.threshold import calibrate
from fedrobust.verdict import judge


@dataclass(frozen=True)
class SiteModel:
    """What one site scores with in one arm of the comparison."""

    bank: Scorable
    own: MemoryBank | None = None
    threshold: float | None = None
    calibrate_on: Sequence[Photo] = ()  # if given, these set the threshold

    @property
    def banks(self) -> list[Scorable]:
        return [bank for bank in (self.bank, self.own) if bank]


def mean_of(values: Sequence[Any]) -> Any:
    """The mean of numbers, or key by key of dicts of them, leaving out those that are None."""
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        keys = dict.fromkeys(key for entry in known for key in entry)
        return {key: mean_of([entry.get(key) for entry in known]) for key in keys}
    if not known:
        return None
    return known[0] if len(set(known)) == 1 else float(np.mean(known))


def _photos(site: SitePlan) -> list[Photo]:
    return [sample.photo for sample in site.test]


@dataclass(frozen=True)
class Assessment:
    plan: Plan
    outcome: Outcome
    scoring: Scoring
    sites: list[SitePlan]  # those to measure

    @cached_property
    def honest(self) -> list[SitePlan]:
        return [site for site in self.sites if site.number not in self.plan.attackers]

    @cached_property
    def models(self) -> dict[int, dict[str, SiteModel]]:
        """Each site's model in each arm. Baselines get the federated model's bank size and held-out images."""
        plan, outcome, config = self.plan, self.outcome, self.plan.config
        size, fixed = len(outcome.bank.rows), config.inference.anomaly_threshold
        if (
            outcome.bank.matrix is not None
        ):  # it has no rows to speak of, so take the bank of the same run without privacy
            height, width, _ = self.scoring.store.shape
            offered = [config.upload_rows(len(site.photos) * height * width) for site in plan.sites]
            size = min(config.bank_size, sum(offered) * plan.schedule.enrolled // len(offered))
        groups = {site.number: site.photos for site in self.sites}
        groups[NO_SITE] = [photo for site in plan.sites for photo in site.photos]
        banks, owns = {}, {}
        with stage(f"{plan.category.name}: building baselines", size * len(groups)) as advance:
            for number, photos in groups.items():
                if number != NO_SITE and (
                    config.privacy or config.aggregation.own_bank
                ):  # the larger, so it goes first
                    owns[number] = outcome.bank.beside(
                        self.scoring.store.bank(photos, config.bank_size, config.seed), number
                    )
                # A plant's verdict must not credit the federation with a larger bank of the plant's own images.
                count = config.bank_size if plan.real and number in owns else size
                rows = self.scoring.store.bank(photos, count, config.seed, advance=advance)
                banks[number] = MemoryBank.of(rows, number, config.inference.num_neighbors)
        held_out = [photo for site in plan.sites for photo in site.held_out]
        models = {}
        for site in self.sites:
            own_scores = site.held_out if fixed is None else ()
            at_site = site.held_out if plan.own_thresholds else ()
            arms = {
                "federated": SiteModel(outcome.bank, None, outcome.threshold.value, at_site),
                "centralized": SiteModel(banks[NO_SITE], None, fixed, at_site or (held_out if fixed is None else ())),
                "local": SiteModel(banks[site.number], None, fixed, own_scores),
            }
            own = owns.get(site.number)
            if config.privacy:  # nothing computed from its own bank may leave a site, so it sets its own threshold
                arms["with_own_bank"] = SiteModel(outcome.bank, own, fixed, own_scores)
                arms["floor"] = SiteModel(OwnMeanPatch(), calibrate_on=at_site or held_out)
            if config.aggregation.own_bank:
                pooled = (outcome.own_threshold or outcome.threshold).value
                arms["federated"] = arms.get("with_own_bank") or SiteModel(outcome.bank, own, pooled, at_site)
            models[site.number] = arms
        return models

    def grids(self, model: SiteModel, photos: Sequence[Photo]) -> np.ndarray:
        shared = self.scoring.grids(model.bank, photos)
        return with_own(shared, self.scoring.grids(model.own, photos)) if model.own else shared

    def threshold(self, model: SiteModel) -> float | None:
        if not model.calibrate_on:
            return model.threshold
        scores = self.scoring.image_scores(self.grids(model, model.calibrate_on), model.calibrate_on)
        return calibrate([scores], self.plan.config.inference.false_alarm_rate).value

    def _view(self, model: SiteModel, site: SitePlan) -> tuple[object, ...]:
        """Equal for sites that have the same model and the same test set."""
        return *(bank.key for bank in model.banks), model.threshold, *model.calibrate_on, None, *_photos(site)

    @cached_property
    def measured(self) -> dict[int, dict[str, Figures]]:
        """Each site's figures in each arm, with each test image's score."""
        name = self.plan.category.name
        pairs = [(model, site) for site in self.sites for model in self.models[site.number].values()]
        views = {self._view(model, site): (model, site) for model, site in pairs}
        requests = [(b, p) for m, site in views.values() for b in m.banks for p in (_photos(site), m.calibrate_on)]
        self.scoring.prepare(f"{name}: scoring images", requests)
        figures = {}
        with stage(f"{name}: computing metrics", len(views)) as advance:
            for view, (model, site) in views.items():
                grids = self.grids(model, _photos(site))
                found = self.scoring.figures(grids, site.test, self.plan.config.fairness.max_fpr)
                rates = error_rates(found["image_scores"], site.test, self.threshold(model))
                figures[view] = found | rates | {"bank_rows": sum(len(bank.rows) for bank in model.banks)}
                advance(1)
        return {
            site.number: {arm: figures[self._view(m, site)] for arm, m in self.models[site.number].items()}
            for site in self.sites
        }

    @property
    def sites_are_alike(self) -> bool:
        return len({self._view(self.models[s.number]["federated"], s) for s in self.sites}) == 1

    def verdict(self, site: SitePlan) -> Figures | None:
        """Federate or not, on the site's own test images. None if either model has no threshold."""
        arms = [self.measured[site.number][arm] for arm in ("federated", "local")]
        if any(arm["threshold"] is None for arm in arms):
            return None
        federated, alone = (np.array(arm["image_scores"]) > arm["threshold"] for arm in arms)
        return judge(np.array([sample.defective for sample in site.test], bool), federated, alone)

    @cached_property
    def _shifted(self) -> Callable[[int], MemoryBank]:
        return cache(self.outcome.bank.shifted)

    def certify(self, site: SitePlan, liars: int) -> list[str]:
        """For each test image, its verdict had any `liars` sites sent anything else: caught, passed or open."""
        model, photos = self.models[site.number]["federated"], _photos(site)
        threshold = self.measured[site.number]["federated"]["threshold"]
        low, high = (self.scoring.grids(self._shifted(places), photos) for places in (-liars, liars))
        if model.own:
            own = self.scoring.grids(model.own, photos)
            low, high = with_own(low, own), with_own(high, own)
        caught = self.scoring.image_scores(low, photos) > threshold
        passed = np.isfinite(high).all() and self.scoring.image_scores(high, photos) <= threshold
        return np.where(caught, "caught", np.where(passed, "passed", "open")).tolist()

    @property
    def certifiable(self) -> bool:
        """Z-score detection lets other sites decide whose bank is in, which the proof does not allow."""
        decides = all(arms["federated"]["threshold"] is not None for arms in self.measured.values())
        return bool(self.outcome.bank.quorum) and decides and self.plan.config.aggregation.client_scoring == "none"

    def certificate(self) -> dict[str, Figures] | None:
        """By number of lying sites: the shares of defective images certified caught, and good ones passed."""
        if not self.certifiable:
            return None
        honest = self.honest
        views = [self._view(self.models[site.number]["federated"], site) for site in honest]
        f = self.outcome.bank.quorum or 0
        certificate = {}
        for liars in sorted({*range(0, f, max(1, f // 4)), f}):
            shares = {}
            for view, site in dict(zip(views, honest, strict=True)).items():
                verdicts = list(zip(self.certify(site, liars), site.test, strict=True))
                shares[view] = {
                    "certified_catch_rate": mean_of([float(v == "caught") for v, s in verdicts if s.defective]),
                    "certified_pass_rate": mean_of([float(v == "passed") for v, s in verdicts if not s.defective]),
                    "open_rate": mean_of([float(v == "open") for v, _ in verdicts]),
                }
            certificate[str(liars)] = mean_of([shares[view] for view in views])
        return certificate
