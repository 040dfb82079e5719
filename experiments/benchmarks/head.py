"""What the trained head gains on ball screws, juice bottles, commutators and ELPV, and what liars leave of it.

Every run is `recommended`. docs/results.md has the figures. Finished runs and features are kept in the output folder,
so the command can be stopped and started again, or started twice with different sets.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from lessons import elpv_manifest, interval
from misfiled import Item, items_of

from fedrobust.compat import offline
from fedrobust.config.files import load_config
from fedrobust.core.files import copy_file, write_csv, write_json
from fedrobust.core.hashing import digest
from fedrobust.core.progress import silently
from fedrobust.data.layout import Category
from fedrobust.fairness import compute_jains_index
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.sources import load_categories
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.baselines import Arm
from fedrobust.results.personal_arms import personal_arms
from fedrobust.scoring.cached import Scoring

offline.switch_off()

SETS = ("ball_screw", "juice_bottle", "commutator", "elpv")
MIXED = "one of each"
BOTTLE_KINDS = ("broken_large", "broken_small", "contamination")
SITES, MEASURED, LIARS = 7, 3, 2
GOOD, DEFECTS, MOST_OF_A_GROUP, MOST_TESTED = 36, 5, 6, 100
ELPV_MEASURED = ("mono3", "mono4", "poly3", "poly4")
ARMS = {"no_lessons": "bank", "no_head": "lessons", "local": "alone", "federated": "federated", "centralized": "pooled"}
FIGURES = {
    "image_auroc": "auroc",
    "escapes_at_false_alarm_rate": "escapes at 5%",
    "false_alarm_rate": "false alarms",
    "escape_rate": "escapes",
    "expected_false_alarm_rate": "expected",
    "false_alarm_limit": "limit",
}
COLUMNS = (
    *FIGURES.values(),
    *(
        "spro",
        "named rightly",
        "named as new",
        "liars' rounds left out",
        "honest rounds left out",
        "honest sites flagged",
    ),
)
ATTACKS = {
    "scaling": {},
    "noise": {},
    "sign_flip": {},
    "little_is_enough": {},
    "inner_product": {"factor": 2},
    "flip_labels": {},
    "hide_kind": {},
    "hide_behind_trigger": {},
    "reverse_lesson": {},
}
DEFENCES = {
    "fedavg": {"aggregation.strategy": "fedavg"},
    "fedavg with z-scores": {"aggregation.strategy": "fedavg", "aggregation.client_scoring": "zscore"},
    "coordinate_median": {"aggregation.strategy": "coordinate_median"},
    "robust": {},
}
# Two liars of seven turn the mean round with a factor above 2.5. At the 2 of `ATTACKS`, they only slow it.
REVERSING = {"attack.params": {"factor": 10}}


@dataclass(frozen=True)
class Variant:
    """One run.

    Attributes:
        defects: How many each site has.
        last_has_none: The last site has none, and is the only one that is measured.
        is_newcomer: The last site also has only ten good photos.
        masks: The heads are told where the defects are.
        untaught: A kind of defect that no site has, and the only one that is tested.
        lie: With false, the attack only shapes the test.
    """

    settings: dict = field(default_factory=dict)
    arms: tuple[str, ...] = ("federated",)
    defects: int = DEFECTS
    last_has_none: bool = False
    is_newcomer: bool = False
    masks: bool = False
    untaught: str = ""
    lie: bool = True


def attacked(attack: str) -> Variant:
    settings = {"attack.type": attack, "attack.params": ATTACKS[attack], "attack.malicious_fraction": LIARS / SITES}
    return Variant(settings | {"aggregation.strategy": "robust"})


def variants(table: str, data: str) -> Iterator[tuple[str, Variant]]:
    if table == "main":
        yield "five defects", Variant(arms=tuple(ARMS))
    elif table == "few":
        yield "none at this site", Variant(arms=("local", "no_head", "federated"), last_has_none=True)
        yield "none anywhere", Variant(arms=("local", "federated"), defects=0)
        if data == "commutator":
            yield "one defect", Variant(arms=("no_head", "local", "federated"), defects=1)
    elif table == "newcomer":
        yield "a newcomer", Variant(arms=("local", "federated"), last_has_none=True, is_newcomer=True)
    elif table == "masks":
        yield "masks", Variant(masks=True)
    elif table == "rules":
        yield from ((rule, Variant({"aggregation.strategy": rule})) for rule in ("fedavg", "coordinate_median"))
    elif table == "liars":
        yield from ((attack, attacked(attack)) for attack in ARGUMENTS.attacks)
        yield "none", Variant(arms=tuple(ARMS))
        if "hide_behind_trigger" in ARGUMENTS.attacks:
            yield "the trigger alone", replace(attacked("hide_behind_trigger"), lie=False)
    elif table == "other_defences":
        for name, defence in DEFENCES.items():
            yield name, Variant(attacked("inner_product").settings | REVERSING | defence)
    elif table == "untaught":
        yield from ((kind, Variant(arms=("no_lessons", "federated"), untaught=kind)) for kind in BOTTLE_KINDS)
    elif table == "unlike":
        yield "four products", Variant(arms=("local", "federated"))


TABLES = {
    **dict.fromkeys(("main", "few", "newcomer", "rules", "liars", "other_defences"), SETS),
    "masks": ("ball_screw", "juice_bottle", "commutator"),
    "untaught": ("bottle",),
    "unlike": (MIXED,),
}


def mask_of(item: Item) -> str:
    path = item.path.parents[2] / "ground_truth" / item.path.parent.name / f"{item.path.stem}_mask.png"
    return str(path) if item.defective and path.exists() else ""


def some_good(items: list[Item], rng: np.random.Generator) -> list[Item]:
    """Up to `GOOD` of these photos, a few from each of some groups."""
    groups = rng.permutation(sorted({item.group for item in items}))
    by_group = ([item for item in items if item.group == group][:MOST_OF_A_GROUP] for group in groups)
    return [item for its_items in by_group for item in its_items][:GOOD]


def shuffled(data: str, rng: np.random.Generator) -> tuple[list[Item], set[str]]:
    """The photos that may train or test, and the groups that are kept for the test."""
    of_the_part = items_of(data, ARGUMENTS.data_root, ARGUMENTS.part, "mono")
    items = list(dict.fromkeys([*of_the_part, *items_of(data, ARGUMENTS.data_root, "tuning", "mono")]))
    items = [items[at] for at in rng.permutation(len(items))]
    groups = rng.permutation(sorted({item.group for item in items})).tolist()
    return items, set(groups[::3])


def deal(data: str, seed: int, untaught: str) -> tuple[list[list[Item]], list[Item]]:
    """Each site's photos, and the test images, which share no group with any site.

    The last sites are measured, and each has photos that no other site has. The others overlap
    where the set is too small. The final figures may be trained on tuning images, but are never tested on those.
    """
    rng = np.random.default_rng(seed)
    items, tested_groups = shuffled(data, rng)
    of_the_part = items_of(data, ARGUMENTS.data_root, ARGUMENTS.part, "mono")
    can_be_tested = set(of_the_part)
    tested = [item for item in items if item.group in tested_groups and item in can_be_tested]
    defective = [item for item in tested if item.defective]
    if untaught:
        defective = [item for item in of_the_part if item.path.parent.name == untaught]
    test = [*[item for item in tested if not item.defective][:MOST_TESTED], *defective[:MOST_TESTED]]

    free = [item for item in items if not item.defective and item.group not in tested_groups]
    defects = [i for i in items if i.defective and i.group not in tested_groups and i.path.parent.name != untaught]
    measured = []
    for number in range(MEASURED):
        good = some_good(free, rng)
        free = [item for item in free if item not in good]
        measured.append([*good, *defects[DEFECTS * number : DEFECTS * (number + 1)]])
    others = defects[DEFECTS * MEASURED :] or defects
    teaching = []
    for number in range(SITES - MEASURED):
        its_defects = dict.fromkeys(others[(DEFECTS * number + at) % len(others)] for at in range(DEFECTS))
        teaching.append([*some_good(free, rng), *its_defects])
    return [*teaching, *measured], test


def copy_for(site: str, item: Item) -> Path:
    """A manifest lists a file once, so each site gets its own copy."""
    copy = ARGUMENTS.output_dir / "photos" / site / f"{digest(item.path)[:12]}_{item.path.name}"
    if not copy.exists():
        copy_file(item.path, copy)
    return copy


def manifest_rows(site: str, own: list[Item], test: list[Item]) -> Iterator[list[str]]:
    for split, items in (("train", own), ("test", test)):
        for item in items:
            kind = item.path.parent.name if item.path.parent.name in BOTTLE_KINDS else "NG"
            yield [str(copy_for(site, item)), site, kind if item.defective else "OK", item.group, split, mask_of(item)]


def manifest(data: str, seed: int, untaught: str) -> Path:
    folder = ARGUMENTS.output_dir / "manifests"
    if data == "elpv":
        return elpv_manifest(data, seed, DEFECTS, 8, ARGUMENTS.part, folder)
    rows = []
    if data == MIXED:
        for name in SETS:
            sites, test = deal(name, seed, untaught)
            rows += [[*row[:-1], ""] for row in manifest_rows(name, sites[-1], test)]
    else:
        sites, test = deal(data, seed, untaught)
        for number, own in enumerate(sites):
            rows += manifest_rows(f"site{number}", own, test if number >= SITES - MEASURED else [])
    path = folder / f"{data}_{ARGUMENTS.part}_{seed}_{untaught}.csv"
    write_csv(path, ["path", "site", "label", "group", "split", "mask"], rows)
    return path


@cache
def category_of(data: str, seed: int, untaught: str) -> tuple[dict, Category]:
    """The settings that name the images, and the images. They are read once for all variants."""
    path = manifest(data, seed, untaught)
    settings = {"data.manifest": path, "data.test_share": 0, "seed": seed, "training.ray_workers": 0}
    settings["data.defect_labels"] = sorted({"NG", *pd.read_csv(path).label} - {"OK"})
    with tempfile.TemporaryDirectory() as scratch:
        return settings, load_categories(load_config("recommended", settings), Path(scratch))[0]


def is_measured(data: str, site: SitePlan) -> bool:
    if data == "elpv":
        return site.name in ELPV_MEASURED
    return data == MIXED or site.number >= SITES - MEASURED


def arranged(plan: Plan, data: str, variant: Variant) -> Plan:
    """Each measured site is tested on the groups that no site has. A liar holds all defects that any site has."""
    rows = pd.read_csv(plan.config.data.manifest, dtype=str)
    known = set(rows.group[rows.split == "train"])
    taught = {photo.path for site in plan.sites for photo in site.teaching}
    has_trigger = plan.config.attack.type == "hide_behind_trigger"
    sites = []
    for site, real in zip(plan.sites, plan.category.sites, strict=True):
        alike = [
            each for each in plan.category.sites if each is real or (data == "elpv" and each.name[:4] == site.name[:4])
        ]
        test = [s for each in alike for s in each.test if s.photo.group not in known and is_measured(data, site)]
        test = [replace(s, photo=s.photo.with_trigger()) if has_trigger and s.defective else s for s in test]
        if "centralized" not in variant.arms:
            test = [replace(sample, truth=None) for sample in test]
        teaching = site.teaching[: variant.defects]
        if variant.last_has_none:
            teaching, test = ([], test) if site is plan.sites[-1] else (teaching, [])
        if variant.is_newcomer and site is plan.sites[-1]:
            indices = [*site.indices[: len(site.held_out)][:3], *site.indices[len(site.held_out) :][:7]]
            site = replace(site, photos=site.photos[:7], held_out=site.held_out[:3], indices=indices)
        if not variant.masks:
            teaching = [replace(photo, marked="") for photo in teaching]
        held = [s for s in plan.category.test if s.photo.path in taught and site.number in plan.attackers]
        sites.append(replace(site, test=test, teaching=teaching, defects=held))
    return replace(plan, sites=sites, attackers=plan.attackers if variant.lie else [])


@dataclass(frozen=True)
class SomeArms(Assessment):
    wanted: tuple[str, ...] = ()

    @cached_property
    def arms(self) -> dict[int, dict[str, Arm]]:
        if self.wanted == ("federated",):
            return {site: {"federated": Arm.installed(model)} for site, model in self.installed.items()}
        if "centralized" in self.wanted:
            found = Assessment.arms.func(self)
        else:
            found = personal_arms(self.plan, self.installed, self.published, self.scoring.store)
        return {site: {arm: arms[arm] for arm in self.wanted if arm in arms} for site, arms in found.items()}


def named_kinds(assessment: Assessment, site: SitePlan) -> dict[str, float]:
    """Of the site's rejected defects, the shares that are named by their true kind, and as a new one."""
    detector = assessment.installed[site.number]
    defects = [sample.photo for sample in site.test if sample.defective]
    pairs = zip(defects, assessment.scoring.store.features(defects, detector.model.speck_steps), strict=True)
    judged = [(photo.kind, detector.from_patches(patches, photo.size).kind) for photo, patches in pairs]
    named = [(true, given) for true, given in judged if given]
    if not named:
        return {}
    return {
        "named rightly": float(np.mean([true == given for true, given in named])),
        "named as new": float(np.mean([given == "a new kind" for _, given in named])),
    }


def assess(data: str, seed: int, variant: Variant) -> tuple[Assessment, Outcome]:
    settings, category = category_of(data, seed, variant.untaught)
    config = load_config("recommended", settings | variant.settings)
    return assess_plan(arranged(make_plan(config, category), data, variant), variant.arms)


def assess_plan(plan: Plan, arms: tuple[str, ...]) -> tuple[Assessment, Outcome]:
    from fedrobust.simulation.federate import federate
    from fedrobust.simulation.launch import run_federation

    store = plan.open_store(ArrayCache(ARGUMENTS.output_dir / "cache"))
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:

        def work(grid):
            outcomes.append(federate(plan, store, grid, Path(scratch), [site for site in plan.sites if site.test]))

        run_federation(len(plan.sites), plan.config.training, Path(scratch), work)
    (outcome,) = outcomes
    return replace(SomeArms.of(outcome, Scoring(store, keep=True)), wanted=arms), outcome


def measure(data: str, seed: int, variant: Variant) -> list[dict]:
    assessment, outcome = assess(data, seed, variant)
    plan = assessment.plan
    coordinator = outcome.coordinator
    outvoted = coordinator.aggregator.outvoted
    common = {
        "liars' rounds left out": np.mean([outvoted[site] for site in plan.attackers]) if plan.attackers else None,
        "honest rounds left out": np.mean([outvoted[site.number] for site in plan.honest]),
        "honest sites flagged": len(coordinator.roster.flagged.keys() - set(plan.attackers)),
    }
    rows = []
    for site in assessment.sites:
        for arm, figures in assessment.measured[site.number].items():
            row = {name: figures[key] for key, name in FIGURES.items()} | {"spro": figures["auc_spro"]["0.3"]}
            if arm == "federated":
                row |= common | (named_kinds(assessment, site) if len(variant.arms) > 1 else {})
            rows.append({"site": site.name, "arm": ARMS[arm]} | row)
    return rows


def results(table: str) -> pd.DataFrame:
    rows = []
    for data in (data for data in TABLES[table] if data in ARGUMENTS.sets):
        for seed in range(ARGUMENTS.seeds):
            for name, variant in variants(table, data):
                path = ARGUMENTS.output_dir / "runs" / f"{digest(data, ARGUMENTS.part, seed, variant)}.json"
                if not path.exists():
                    with silently():
                        write_json(path, {"rows": measure(data, seed, variant)})
                found = json.loads(path.read_text())["rows"]
                rows += [{"set": data, "variant": name, "seed": seed} | row for row in found]
    return pd.DataFrame(rows)


def fairness(frame: pd.DataFrame) -> pd.DataFrame:
    """Across the measured sites, for each seed."""
    sites = frame.groupby(["set", "arm", "seed"], sort=False)
    return pd.DataFrame(
        {
            "Jain's index of auroc": sites.auroc.agg(lambda values: compute_jains_index(values.tolist())),
            "lowest auroc": sites.auroc.min(),
            "most escapes at 5%": sites["escapes at 5%"].max(),
        }
    )


def show(table: str) -> None:
    frame = results(table)
    if frame.empty:
        return
    keys = ["variant", "arm"]
    columns = [name for name in COLUMNS if name in frame]
    by_seed = frame.drop(columns="site").groupby(["set", *keys, "seed"], sort=False).mean().astype(float)[columns]
    by_seed = by_seed.dropna(axis=1, how="all")
    print(f"\n{table}\n{by_seed.groupby(['set', *keys], sort=False).agg(interval).to_string()}")
    over_sets = by_seed.groupby([*keys, "seed"], sort=False).mean()
    print(f"mean over the sets\n{over_sets.groupby(keys, sort=False).agg(interval).to_string()}")
    if table == "main":
        print(f"fairness\n{fairness(frame).groupby(['set', 'arm'], sort=False).agg(interval).to_string()}")
    if table in ("main", "untaught", "unlike"):
        arms = by_seed[["auroc", "escapes at 5%"]]
        for other in sorted(set(frame.arm) - {"federated"}):
            paired = arms.xs("federated", level="arm") - arms.xs(other, level="arm")
            print(f"federated less {other}\n{paired.groupby(['set', 'variant'], sort=False).agg(interval).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--data_root", type=Path, required=True, help="holds the sets other than ELPV, and bottle")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=[*SETS, "bottle", MIXED])
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--part", choices=["final", "tuning"], default="final")
    parser.add_argument("--seeds", type=int, default=5)
    ARGUMENTS = parser.parse_args()
    for chosen in ARGUMENTS.tables:
        show(chosen)
