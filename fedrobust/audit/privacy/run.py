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
        plan = make_plan(config.model_copy(update=changes), category)
        plan = replace(plan, sites=[_as_released(site, seed) for site in plan.sites]) if privacy else plan
        return replace(plan, config=plan.config.without("differential_privacy")), plan if privacy else None

    plans = list(map(pair, range(config.seed, config.seed + runs)))
    require(
        any(site.held_out for site in plans[0][0].sites), f"{category.name}: no site holds an image out to attack with"
    )
    return plans


def _canary(folder: Path, size: tuple[int, int]) -> Photo:
    path = folder / "canary.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return Photo.checked(path)


def _audit_category(
    plans: list[tuple[Plan, Plan | None]], grid: WatchedGrid, scratch: Path, trials: int
) -> dict[str, Any]:
    first = plans[0][0]
    store, name = first.open_store(ArrayCache(scratch / "cache")), first.category.name
    scores, members = dict[str, list[np.ndarray]](), []
    with stage(f"{name}: membership inference", len(plans)) as advance:
        for pair in plans:
            for arm, plan in zip(("plain", "private"), filter(None, pair), strict=False):
                coordinator = federate(plan, store, grid, scratch).coordinator
                require(not coordinator.roster.dropped, f"{name}: a site was dropped, so its images cannot be audited")
                sites = [site_of(plan, site, store) for site in plan.sites]
                scores.setdefault(arm, []).append(membership.attack(sites, coordinator))
            members.append(membership.is_member(sites))
            advance(1)
    result = {arm: membership.success(np.concatenate(found), np.concatenate(members)) for arm, found in scores.items()}
    if not isinstance(site := sites[0], PrivateSite):
        return {"privacy": None, "membership": result, "canary": None}
    privacy, transcript = plan.config.differential_privacy, coordinator.transcript
    result["allowed"] = membership.allowed(privacy.epsilon, privacy.delta, result["private"]["false_positive_rate"])
    found, planted = {"privacy": guarantee(plan), "membership": result}, _canary(scratch, store.spec.size)
    for key in list(_CANARIES)[: 1 + plan.config.lessons]:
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
    require(
        not config.model.lessons_only,
        "model.lessons_only: the audit traces good images in banks and sums, and no site sends those",
    )
    out, found = config.output.dir, dict[str, Any]()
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


def print_audit(categories: dict[str, Any]) -> None:
    labels = {"plain": "with no privacy", "private": "private run", "allowed": "most that the budget allows"}
    for name, found in categories.items():
        attacks, game = found["membership"], found["canary"]
        print_table(
            f"{name}: membership inference on what the server saw, {attacks['plain']['members']} members and "
            f"{attacks['plain']['non_members']} non-members over all runs",
            ["", "AUC", f"true positives at {attacks['plain']['false_positive_rate']:.1%} false positives"],
            [[labels[arm], shown(a["auc"]), shown(a["tpr_at_1_percent_fpr"], ".1%")] for arm, a in attacks.items()],
        )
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
        if condition := found["privacy"].get("condition"):
            say(f"note: {condition}")
