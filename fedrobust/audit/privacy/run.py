"""Runs a config with and without privacy, and attacks what the server saw."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.audit.privacy import canary, membership
from fedrobust.config.keys import Attack, Config, Privacy
from fedrobust.core.errors import require
from fedrobust.core.files import write_json
from fedrobust.core.folder import claim, refuse_finished
from fedrobust.core.progress import stage
from fedrobust.core.text import print_table, say, shown
from fedrobust.data import holdout
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.opening import site_of
from fedrobust.federation.private_site import PrivateSite
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.sources import load_categories
from fedrobust.results.privacy import guarantee
from fedrobust.simulation.federate import federate
from fedrobust.simulation.launch import run_federation
from fedrobust.transport.grid import WatchedGrid

AUDIT_FILE = "privacy_audit.json"
FORMAT_VERSION = 1
CONTROL_NOISE = 0.1
_CANARIES = {"canary": "", "defective_canary": "a defective image, "}


def _as_released(site: SitePlan, seed: int) -> SitePlan:
    """With the split that its releases have, which tells members from non-members."""
    good = [*site.photos, *site.held_out]
    order, held_out = holdout.draw_privately(good, seed)
    return replace(site, photos=[good[i] for i in order[held_out:]], held_out=[good[i] for i in order[:held_out]])


def _plans(config: Config, category: Category, runs: int) -> list[tuple[Plan, Plan | None]]:
    """For each seed, one split without privacy and with it. An audit spends from no lasting ledger."""
    lasting = dict.fromkeys(("ledger_dir", "lifetime_epsilon", "lifetime_delta"))
    privacy = config.privacy and config.privacy.model_copy(update=lasting)

    def pair(seed: int) -> tuple[Plan, Plan | None]:
        changes = {"seed": seed, "differential_privacy": privacy or Privacy(enabled=False), "attack": Attack()}
        changes["data"] = config.data.model_copy(update={"check_labels": False})  # or a member might be left out
        plan = make_plan(config.model_copy(update=changes), category)
        plan = replace(plan, sites=[_as_released(site, seed) for site in plan.sites]) if privacy else plan
        return replace(plan, config=plan.config.without("differential_privacy")), plan if privacy else None

    plans = list(map(pair, range(config.seed, config.seed + runs)))
    require(
        any(site.held_out for site in plans[0][0].sites), f"{category.name}: no site holds an image out to attack with"
    )
    return plans


def _members_only(plan: Plan) -> Plan:
    """The plan that is run: every other defective image is withheld, as are held-out ones that would shape a lesson."""
    shapes_lesson = not plan.method.shares_scores and not plan.config.privacy
    sites = [replace(site, teaching=site.teaching[::2]) for site in plan.sites]
    if shapes_lesson:
        sites = [replace(site, held_out=[], indices=site.indices[len(site.held_out) :]) for site in sites]
    return replace(plan, sites=sites)


def _canary(folder: Path, size: tuple[int, int]) -> Photo:
    path = folder / "canary.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return Photo.checked(path)


def _audit_category(
    plans: list[tuple[Plan, Plan | None]], grid: WatchedGrid, scratch: Path, trials: int
) -> dict[str, Any]:
    first = plans[0][0]
    store = first.open_store(ArrayCache(scratch / "cache"))
    name = first.category.name
    scores = dict[str, list[np.ndarray]]()
    members = []
    defect_scores = dict[str, list[np.ndarray]]()
    defect_members = list[bool]()
    has_defects = any(len(site.teaching) > 1 for site in first.sites)
    with stage(f"{name}: membership inference", len(plans)) as advance:
        for pair in plans:
            for arm, plan in zip(("plain", "private"), filter(None, pair), strict=False):
                coordinator = federate(_members_only(plan), store, grid, scratch).coordinator
                require(not coordinator.roster.dropped, f"{name}: a site was dropped, so its images cannot be audited")
                sites = [site_of(plan, site, store) for site in plan.sites]
                scores.setdefault(arm, []).append(membership.attack(sites, coordinator))
                if has_defects:
                    defect_scores.setdefault(arm, []).append(membership.attack(sites, coordinator, defective=True))
            members.append(membership.is_member(sites))
            defect_members += [at % 2 == 0 for site in sites for at in range(len(site.defects))]
            advance(1)
    result = {arm: membership.success(np.concatenate(found), np.concatenate(members)) for arm, found in scores.items()}
    of_defects = {
        arm: membership.success(np.concatenate(found), np.array(defect_members)) for arm, found in defect_scores.items()
    }
    site = sites[0]
    if not isinstance(site, PrivateSite):
        return {"privacy": None, "membership": result, "membership_of_defects": of_defects or None, "canary": None}
    privacy = plan.config.differential_privacy
    transcript = coordinator.aggregator.transcript
    result["allowed"] = membership.allowed(privacy.epsilon, privacy.delta, result["private"]["false_positive_rate"])
    found: dict[str, Any] = {"privacy": guarantee(plan), "membership": result}
    found["membership_of_defects"] = of_defects or None
    planted = _canary(scratch, store.spec.size)
    for key in list(_CANARIES)[: 1 + plan.method.learns_from_defects]:
        with stage(f"{name}: canary audit", len(transcript)) as advance:
            games = canary.play(site, planted, transcript, trials, (1, CONTROL_NOISE), advance, key != "canary")
        real, control = (canary.lower_bounds(absent, present, privacy.delta) for absent, present in games)
        found[key] = {"trials": trials, "confidence": canary.CONFIDENCE, "as_run": real, "tenth_of_the_noise": control}
        found[key]["violation"] = max(real["epsilon"], real["epsilon_if_gaussian"]) > privacy.epsilon
    return found


def violated(category: dict[str, Any]) -> bool:
    return any(game["violation"] for key in _CANARIES if (game := category.get(key)))


def audit_privacy(config: Config, runs: int, trials: int, overwrite: bool, verbose: bool) -> dict[str, Any]:
    require(runs >= 1 and trials >= 50, "--runs must be 1 or more, and --trials 50 or more")
    require(
        not config.privacy or config.privacy.unit != "patch",
        "differential_privacy.unit: the audit plants and traces whole images, which unit 'patch' does not protect",
    )
    out = config.output.dir
    found = dict[str, Any]()
    refuse_finished([out / AUDIT_FILE], overwrite)
    with claim(out) as scratch:
        plans = {category.name: _plans(config, category, runs) for category in load_categories(config, scratch)}

        def work(grid: WatchedGrid) -> None:
            for name, pairs in plans.items():
                found[name] = _audit_category(pairs, grid, scratch, trials)

        nodes = 1 + max(site.number for pairs in plans.values() for plan, _ in pairs for site in plan.sites)
        run_federation(nodes, config.training, scratch, work, verbose)
        write_json(out / AUDIT_FILE, {"format_version": FORMAT_VERSION, "runs": runs, "categories": found})
    return found


def _print_membership(name: str, images: str, attacks: dict[str, Any]) -> None:
    labels = {"plain": "with no privacy", "private": "private run", "allowed": "most that the budget allows"}
    print_table(
        f"{name}: membership inference for {images} images on what the server saw, {attacks['plain']['members']} "
        f"members and {attacks['plain']['non_members']} non-members over all runs",
        ["", "AUC", f"true positives at {attacks['plain']['false_positive_rate']:.1%} false positives"],
        [[labels[arm], shown(a["auc"]), shown(a["tpr_at_1_percent_fpr"], ".1%")] for arm, a in attacks.items()],
    )


def print_audit(categories: dict[str, Any]) -> None:
    for name, found in categories.items():
        _print_membership(name, "good", found["membership"])
        if found["membership_of_defects"]:
            _print_membership(name, "defective", found["membership_of_defects"])
        game = found["canary"]
        if not game:
            say("note: this config has no differential_privacy section, so only a plain run was attacked")
            continue
        print_table(
            f"{name}: lower bounds on epsilon at {game['confidence']:.0%} confidence; the claim is "
            f"{found['privacy']['epsilon']:g}, and {game['trials']} trials could show up to "
            f"{game['as_run']['most_it_could_show']:.1f} with no assumption",
            ["", "no assumption", "if the noise is Gaussian"],
            [
                [what + label, *(shown(found[key][arm][bound], ".2f") for bound in ("epsilon", "epsilon_if_gaussian"))]
                for key, what in _CANARIES.items()
                if key in found
                for arm, label in (("as_run", "as run"), ("tenth_of_the_noise", "control: a tenth of the noise"))
            ],
        )
        condition = found["privacy"].get("condition")
        if condition:
            say(f"note: {condition}")
