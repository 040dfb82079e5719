"""The model that each site installed, beside pooling and going alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedrobust.core.hashing import digest
from fedrobust.core.progress import stage
from fedrobust.data.holdout import cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.data.layout import Sample
from fedrobust.detector.detector import Detector
from fedrobust.detector.label_check import Findings
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.models.base import Model
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.results.baselines import Arm, baselines
from fedrobust.results.clean_twin import twin_arms, twin_name
from fedrobust.results.figures import Figures, error_rates, measure, stated_rates
from fedrobust.results.personal_arms import personal_arms, pooled_arms
from fedrobust.results.verdict import Evidence
from fedrobust.scoring.cached import Scoring
from fedrobust.scoring.prediction import Prediction


def dealt_test(test: Sequence[Sample], sites: int, seed: int) -> list[list[int]]:
    """For each site, the positions of its share of a common test set. Each gets as many of each kind, within one."""
    order = sorted(range(len(test)), key=lambda at: (test[at].folder, digest(seed, test[at].photo.sha256)))
    return [order[turn::sites] for turn in range(sites)]


@dataclass(frozen=True)
class Outcome:
    """What a simulated federation leaves behind."""

    plan: Plan  # with its labels checked
    coordinator: Coordinator
    release: Release
    installed: dict[int, Detector]
    rounds: list[dict[str, object]]
    traffic: dict[str, int]


@dataclass(frozen=True)
class Assessment:
    plan: Plan
    installed: Mapping[int, Detector]  # by site; these are the sites that are measured
    published: Model
    scoring: Scoring
    with_clean_twin: bool = False  # a study has cells for that
    with_ablations: bool = True

    @classmethod
    def of(cls, outcome: Outcome, scoring: Scoring) -> Self:
        return cls(outcome.plan, outcome.installed, outcome.release.published.model, scoring)

    @cached_property
    def sites(self) -> list[SitePlan]:
        return [site for site in self.plan.sites if site.number in self.installed]

    @cached_property
    def honest(self) -> list[SitePlan]:
        return [site for site in self.sites if site.number not in self.plan.attackers]

    @cached_property
    def playing(self) -> dict[int, Site]:
        """The measured sites as they played, by number."""
        return {site.number: site_of(self.plan, site, self.scoring.store) for site in self.sites}

    @cached_property
    def arms(self) -> dict[int, dict[str, Arm]]:
        """By site: the models that are compared, by the name of their arm."""
        arms = self._arms_of_the_plan()
        name = twin_name(self.plan)
        if not (self.with_clean_twin and name and any(site.test for site in self.sites)):
            return arms
        twins = twin_arms(self.plan, self.scoring.store)
        return {number: found | {name: twins[number]} for number, found in arms.items()}

    def _arms_of_the_plan(self) -> dict[int, dict[str, Arm]]:
        if self.plan.method.is_personal:
            arms = personal_arms(self.plan, self.installed, self.published, self.scoring.store, self.with_ablations)
            pooled = pooled_arms(self.plan, self.sites, self.scoring.store)
            return {n: found | {"centralized": arm} for (n, found), arm in zip(arms.items(), pooled, strict=True)}
        others = baselines(self.plan, self.installed, self.scoring.store)
        return {n: {"federated": Arm.installed(d)} | others[n] for n, d in self.installed.items()}

    def findings(self, site: SitePlan) -> Findings:
        """What the check of labels found at the site, with the suspects that its installed model added."""
        suspects = set(self.installed[site.number].suspects) if site.number in self.installed else set()
        added = [photo for photo in (*site.photos, *site.held_out) if photo.sha256 in suspects]
        return replace(site.findings, suspects=(*site.findings.suspects, *added))

    def view(self, site: SitePlan, arm: str = "federated") -> tuple[str, float | None, tuple[Photo, ...]]:
        """Equal for sites that have the same model and the same test set."""
        model, threshold, _, left_out = self.arms[site.number][arm]
        return model.key + "".join(f"{at}" for _, at in left_out), threshold, tuple(site.test_photos)

    @cached_property
    def measured(self) -> dict[int, dict[str, Figures]]:
        """Each site's figures in each arm, with each test image's score."""
        name = self.plan.category.name
        limit = self.plan.config.fairness.max_fpr
        figures = {}
        views = {self.view(s, key): (arm, s) for s in self.sites for key, arm in self.arms[s.number].items()}
        self.scoring.prepare(f"{name}: scoring images", [(arm.model, s.test_photos) for arm, s in views.values()])
        with stage(f"{name}: computing metrics", len(views)) as advance:
            for view, (arm, site) in views.items():
                found = measure(self.scoring, arm.model, site.test, limit, self._grids(arm, site))
                rates = error_rates(
                    found["image_scores"], site.test, arm.threshold, self.plan.config.inference.false_alarm_rate
                )
                figures[view] = found | rates | stated_rates(arm.false_alarms) | {"bank_rows": arm.model.bank_rows}
                if self.plan.method.is_personal:
                    figures[view]["estimated_images"] = sum(len(at) for _, at in arm.left_out)
                advance(1)
        return {s.number: {arm: figures[self.view(s, arm)] for arm in self.arms[s.number]} for s in self.sites}

    def on_own_part(self, site: SitePlan) -> Figures | None:
        """The site's figures on its share of a test set that the sites have in common, if it gets any."""
        config = self.plan.config
        if site.own_test or len(self.plan.sites) == 1:
            return None
        turn = [each.number for each in self.plan.sites].index(site.number)
        positions = dealt_test(site.test, len(self.plan.sites), config.seed)[turn]
        if not positions:
            return None
        arm = self.arms[site.number]["federated"]
        part = [site.test[at] for at in positions]
        found = measure(self.scoring, arm.model, part, config.fairness.max_fpr, self.grids(site)[positions])
        rates = error_rates(found["image_scores"], part, arm.threshold, config.inference.false_alarm_rate)
        return found | rates | {"images": len(part)}

    def grids(self, site: SitePlan) -> np.ndarray:
        """The patch scores of the site's test images, under the model that it installed."""
        return self._grids(self.arms[site.number]["federated"], site)

    def _grids(self, arm: Arm, site: SitePlan) -> np.ndarray:
        grids = self.scoring.grids(arm.model, site.test_photos)
        parts = {part.key: self.scoring.grids(part, site.test_photos) for part in arm.model.parts if arm.left_out}
        for model, at in arm.left_out:
            if all(part.key in parts for part in model.parts):  # as it is, unless it has other suspects
                grids[at] = model.from_parts([parts[part.key][at] for part in model.parts])
            else:
                grids[at] = self.scoring.grids(model, [site.test_photos[i] for i in at])
        return grids

    def prediction(self, site: SitePlan, grid: np.ndarray, photo: Photo) -> Prediction:
        return self.scoring.prediction(self.installed[site.number].model, grid, photo)

    @cached_property
    def sites_are_alike(self) -> bool:
        return len(set(map(self.view, self.sites))) == 1

    def evidence(self, sites: Sequence[SitePlan], own_test: bool = True) -> Evidence | None:
        """On those of the sites that have such test images, and a threshold for both models."""
        tested = list[Sample]()
        rejected = {"federated": list[bool](), "local": list[bool]()}
        for site in sites:
            arms = {arm: self.measured[site.number][arm] for arm in rejected}
            if site.own_test == own_test and all(figures["threshold"] is not None for figures in arms.values()):
                tested += site.test
                for arm, figures in arms.items():
                    rejected[arm] += [score > figures["threshold"] for score in figures["image_scores"]]
        if not tested:
            return None
        defective, federated, alone = (
            np.array(flags, bool) for flags in ([s.defective for s in tested], *rejected.values())
        )
        return Evidence.of(defective, federated, alone, cluster_numbers([sample.photo for sample in tested]))

    def verdict(self, *sites: SitePlan, own_test: bool = True) -> Figures | None:
        """Federate or not: for one site, or for several together if each has test images of its own."""
        evidence = self.evidence(sites, own_test)
        return evidence.verdict() if evidence else None
