"""What lessons gain on ELPV, KolektorSDD and MVTec AD's bottle, and what liars and privacy leave of it.

Every run is `recommended` with lessons and no head, or `plants` for "PatchCore". docs/results.md has the figures.
Finished runs and features are kept in the output folder, so the command can be stopped and started again, or started
twice with different sets.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

from fedrobust.compat import offline
from fedrobust.config.files import load_config
from fedrobust.core.files import write_csv, write_json
from fedrobust.core.hashing import digest
from fedrobust.core.progress import silently
from fedrobust.data import elpv
from fedrobust.data.images import Photo
from fedrobust.evaluation.metrics import auroc
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.plan import Plan, Schedule
from fedrobust.planning.sources import load_categories
from fedrobust.results.assess import Assessment
from fedrobust.results.baselines import Arm
from fedrobust.results.personal_arms import personal_arms
from fedrobust.scoring.cached import Scoring

offline.switch_off()

SITES = 8
DEFECTS = {"elpv": 5, "elpv_by_cell": 5, "commutator": 2, "bottle": 2}
KINDS = ("broken_large", "broken_small", "contamination")
ATTACKS = ("reverse_lesson", "good_as_defective", "cancel_defect", "noise")
LIARS = {"attack.malicious_fraction": 0.25, "attack.set_aside": True, "attack.planted_share": 0.15}
THREE_OF_TEN = LIARS | {"attack.malicious_fraction": 0.3, "enrolled": 10}
ROWS_SHARED = {"model.lessons_only": False}
FIGURES = {"image_auroc": "auroc", "escapes_at_false_alarm_rate": "escapes at 5%", "false_alarm_rate": "false alarms"}
FIGURES |= {"escape_rate": "escapes"}
COLUMNS = ["auroc", "escapes at 5%", "escapes"]
COMPARISONS = {
    "over going alone": ("federated", "local"),
    "for a site with no defect": ("others_lessons", "no_lessons"),
}


class Unpooled(Assessment):
    """Without the baselines that take longest, and that most tables do not show."""

    @cached_property
    def arms(self) -> dict[int, dict[str, Arm]]:
        if self.plan.method.is_personal:
            return personal_arms(self.plan, self.installed, self.published, self.scoring.store)
        return {site: {"federated": Arm.installed(detector)} for site, detector in self.installed.items()}


def variants(table: str, data: str) -> Iterator[tuple[str, dict]]:
    """The keys with no dot are this script's own."""
    if table == "main":
        yield "PatchCore", {"config": "plants"}
        yield "lessons", {} if data == "elpv_by_cell" else {"pooled": True}
        if data != "elpv_by_cell":
            yield "rows shared", ROWS_SHARED
            yield "labels unchecked", {"data.check_labels": False}
    elif table == "good_only":
        yield "PatchCore", {"config": "plants", "defects": 0, "masks": True}
        yield "lessons", {"defects": 0, "masks": True}
    elif table == "unseen":
        yield from ((k, {"data.teaching_folders": [other for other in KINDS if other != k]}) for k in KINDS)
    elif table == "gain":
        yield from ((f"sites {n}", {"sites": n}) for n in (2, 4, SITES))
        yield from ((f"defects {n}", {"defects": n}) for n in ((1, 2, 5, 20) if data == "elpv" else (1, 2, 3)))
    elif table == "liars":
        yield "none", LIARS
        yield from ((attack, LIARS | {"attack.type": attack}) for attack in ATTACKS)
        undefended = {"attack.type": "reverse_lesson", "aggregation.strategy": "federated_coreset"}
        yield "reverse_lesson, undefended", LIARS | undefended
    elif table == "private":
        yield "epsilon 5", {"differential_privacy.epsilon": 5}
    elif table == "private_attacked":
        for epsilon in (1, 5):
            both = THREE_OF_TEN | {"differential_privacy.epsilon": epsilon, "attack.type": "poison_covariance"}
            yield f"epsilon {epsilon}, reverse_lesson", both | {"attack.type": "reverse_lesson"}
            yield f"epsilon {epsilon}, poison_covariance", both
            if data == "commutator":
                yield f"epsilon {epsilon}, poison_covariance, Gaussian", both | {"config": "plants"}
    elif table == "precision":
        masks = {"masks": True} if data == "commutator" else {}
        yield from ((precision, masks | {"model.precision": precision}) for precision in ("float32", "int8"))
    elif table == "false_scores":
        for backbone, shared in product(("dinov2_small", "resnet18"), (False, True)):
            honest = {"config": "plants", "model.backbone": backbone, "inference.expect_other_sites_parts": shared}
            name, lying = f"{backbone}, {'shared' if shared else 'own'} threshold", {"attack.type": "inflate_scores"}
            yield f"{name}: true", THREE_OF_TEN | honest
            for factor in (0.9, 1.1, 10) if shared else (0.1, 10):
                yield f"{name}: x{factor}", THREE_OF_TEN | honest | lying | {"attack.params": {"scale_factor": factor}}


TABLES = {
    "main": ("elpv", "elpv_by_cell", "commutator"),
    "good_only": ("elpv", "commutator", "bottle"),
    "unseen": ("bottle",),
    **dict.fromkeys(("gain", "liars", "private", "private_attacked", "precision"), ("elpv", "commutator")),
    "false_scores": ("commutator",),
}


def elpv_manifest(data: str, seed: int, defects: int, sites: int, part: str, folder: Path) -> Path:
    cells = [cell for cell in elpv.cells() if cell.tuning == (part == "tuning")]
    if data == "elpv_by_cell":
        cells = [replace(cell, module=number) for number, cell in enumerate(cells)]
    # A third of the modules are for the test, dealt as if to a third plant of each wafer type.
    tested = {plant[:4]: found for plant, found in elpv.deal(cells, 6, seed).items() if plant.endswith("1")}
    rest, rows = [c for c in cells if c not in tested[c.wafer]], []
    for plant, found in elpv.deal(rest, sites, seed).items():
        teaching = sorted((c for c in found if c.label == "NG"), key=lambda c: digest(seed, c.path.name))[:defects]
        splits = ["train" if c.label == "OK" or c in teaching else "test" for c in found]
        rows += [[str(c.path), plant, c.label, c.module, split] for c, split in zip(found, splits, strict=True)]
        share = tested[plant[:4]][int(plant[4:]) - 1 :: sites // 2]
        rows += [[str(c.path), plant, c.label, c.module, "test"] for c in share]
    path = folder / f"{data}_{part}_{seed}_{defects}_{sites}.csv"
    write_csv(path, ["path", "site", "label", "group", "split"], rows)
    return path


def tested_on_new_modules(plan: Plan) -> Plan:
    """Each plant is tested on all test modules of its wafer type. A liar holds the defects of its own modules."""
    manifest = pd.read_csv(plan.config.data.manifest, dtype=str)
    known = set(manifest.group[manifest.split == "train"])
    tested = [(site.name[:4], s) for site in plan.category.sites for s in site.test if s.photo.group not in known]
    sites = []
    for site, real in zip(plan.sites, plan.category.sites, strict=True):
        held = [s for s in real.test if s.photo.group in known and site.number in plan.attackers]
        sites.append(replace(site, test=[s for wafer, s in tested if wafer == site.name[:4]], defects=held))
    return replace(plan, sites=sites)


def wrong_frames(data: str) -> list[Photo]:
    """Five blank frames from black to white, and five good parts of each other set."""
    paths = [ARGUMENTS.output_dir / f"blank_{level}.png" for level in (0, 64, 128, 192, 255)]
    for path in (path for path in paths if not path.exists()):
        Image.new("L", (256, 256), int(path.stem[6:])).save(path)
    products = {name: sorted(ARGUMENTS.data_root.glob(f"{name}/train/good/*")) for name in ("bottle", "commutator")}
    products["elpv"] = [cell.path for cell in elpv.cells() if cell.label == "OK"]
    paths += [path for name, found in products.items() if name != data for path in found[:: len(found) // 5][:5]]
    return [Photo.checked(path) for path in paths]


def measure(data: str, seed: int, variant: dict) -> list[dict]:
    from fedrobust.simulation.federate import federate
    from fedrobust.simulation.launch import run_federation

    settings = {key: value for key, value in variant.items() if "." in key} | {"seed": seed, "training.ray_workers": 0}
    defects, enrolled = variant.get("defects", DEFECTS[data]), variant.get("enrolled", SITES)
    if data.startswith("elpv"):
        folder = ARGUMENTS.output_dir / "manifests"
        settings["data.manifest"] = elpv_manifest(data, seed, defects, enrolled, ARGUMENTS.part, folder)
    else:
        settings |= {"data.root": ARGUMENTS.data_root / data, "data.test_part": ARGUMENTS.part}
        settings |= {"data.defects_per_site": defects, "federated.num_clients": enrolled}
        settings |= {"data.group_pattern": r"kos\d+"} if data == "commutator" else {}
    if "config" not in variant:
        settings["model.detector"] = "lessons"
    config, outcomes = load_config(variant.get("config", "recommended"), settings), []
    with tempfile.TemporaryDirectory() as scratch:
        plan = make_plan(config, load_categories(config, Path(scratch))[0])
        plan = tested_on_new_modules(plan) if data.startswith("elpv") else plan
        # Fewer sites are some of the same eight, so that each has as many images as before.
        sites = plan.sites[:: SITES // variant.get("sites", SITES)]
        if not variant.get("masks"):
            sites = [replace(site, test=[replace(sample, truth=None) for sample in site.test]) for site in sites]
        plan = replace(plan, sites=sites, schedule=Schedule.of(config, [site.number for site in sites]))
        store = plan.open_store(ArrayCache(ARGUMENTS.output_dir / "cache"))

        def work(grid):
            outcomes.append(federate(plan, store, grid, Path(scratch), plan.honest))

        run_federation(enrolled, config.training, Path(scratch), work)
    assessing = Assessment if variant.get("pooled") else Unpooled
    assessment, rows = assessing.of(outcomes[0], Scoring(store, keep=True)), []
    for site in assessment.honest:
        folders = np.array([sample.folder for sample in site.test])
        for arm, figures in assessment.measured[site.number].items():
            scores, row = np.array(figures["image_scores"]), {name: figures[key] for key, name in FIGURES.items()}
            row |= {kind: auroc(scores[folders == "good"], scores[folders == kind]) for kind in KINDS}
            if variant.get("masks") and arm == "federated":
                detector = assessment.installed[site.number]
                wrong = assessment.scoring.image_scores(detector.model, wrong_frames(data))
                row["wrong frames passed"] = float(np.mean(wrong <= detector.threshold))
            row["stated false alarms"] = figures["expected_false_alarm_rate"]
            rows.append({"site": site.number, "arm": arm, "spro": figures["auc_spro"]["0.3"]} | row)
    return rows


@cache
def results(table: str, data: str) -> pd.DataFrame:
    rows = []
    for seed in range(ARGUMENTS.seeds):
        for name, variant in variants(table, data):
            full = {"defects": DEFECTS[data], "sites": SITES} | variant
            path = ARGUMENTS.output_dir / "runs" / f"{digest(data, ARGUMENTS.part, seed, sorted(full.items()))}.json"
            if not path.exists():
                with silently():
                    write_json(path, {"rows": measure(data, seed, variant)})
            rows += [{"variant": name, "seed": seed} | row for row in json.loads(path.read_text())["rows"]]
    frame = pd.DataFrame(rows)
    # Variants are compared on the sites that all of them measure: the honest ones, or those of the smallest federation.
    family = frame.variant.str.startswith("sites")
    present = frame.groupby([family, "site"]).variant.transform("nunique")
    return frame[present == frame.groupby(family).variant.transform("nunique")]


def half_width(values: pd.Series) -> float:
    """Of the 95% interval of the mean over seeds."""
    return stats.t.ppf(0.975, len(values) - 1) * values.sem()


def interval(values: pd.Series) -> str:
    return f"{values.mean():.3f} ± {half_width(values):.3f}"


def by_seed(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns="site").groupby(["variant", "arm", "seed"], sort=False).mean().dropna(axis=1, how="all")


def gains(frame: pd.DataFrame, arm: str, over: str) -> pd.DataFrame:
    """By variant, seed and site."""
    ours, theirs = (frame[frame.arm == a].set_index(["variant", "seed", "site"]) for a in (arm, over))
    return ours[COLUMNS] - theirs[COLUMNS]


def show(table: str, data: str) -> None:
    frame = results(table, data)
    print(f"\n{table}, {data}")
    print(by_seed(frame).astype(float).groupby(["variant", "arm"], sort=False).agg(interval).to_string())
    if table == "false_scores":
        rates = frame.set_index(["variant", "seed", "site"])[["false alarms", "escapes"]]
        true = rates.loc[[(f"{name.split(':')[0]}: true", *rest) for name, *rest in rates.index]].to_numpy()
        print(f"largest move at any site and seed\n{(rates - true).abs().groupby('variant').max().to_string()}")
    if table == "precision":
        means = by_seed(frame).astype(float).filter([*COLUMNS, "spro"])
        change = (means.loc["int8"] - means.loc["float32"]).groupby("arm", sort=False).agg(interval)
        print(f"int8 less float32\n{change.to_string()}")
    for label, arms in COMPARISONS.items():
        if len(found := gains(frame, *arms).dropna()):
            means = found.groupby(["variant", "seed"], sort=False).mean().groupby("variant", sort=False).agg(interval)
            means["lowest auroc of any site and seed"] = found.auroc.groupby("variant").min().round(3)
            print(f"gain {label}\n{means.to_string()}")


def plot(path: Path) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots(2, 2, sharey="row")
    for row, data in zip(axes, TABLES["gain"], strict=True):
        for axis, varied in zip(row, ("sites", "defects"), strict=True):
            for label, arms in COMPARISONS.items():
                fewer = -gains(results("gain", data), *arms)["escapes at 5%"].groupby(["variant", "seed"]).mean()
                points = sorted((int(n.split()[1]), v) for n, v in fewer.groupby("variant") if n.startswith(varied))
                x, y, error = zip(*((n, 100 * v.mean(), 100 * half_width(v)) for n, v in points), strict=True)
                axis.errorbar(x, y, error, marker="o", capsize=3, label=label)
            fixed = f"{DEFECTS[data]} defects each" if varied == "sites" else f"{SITES} sites"
            axis.axhline(0, color="grey", linewidth=0.8)
            axis.set(title=f"{data.replace('elpv', 'ELPV')}, {fixed}", xticks=x)
            axis.set_xlabel("sites" if varied == "sites" else "defects at each site")
    figure.supylabel("fewer escapes at 5% false alarms, in points")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, title="The federation's gain"
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--data_root", type=Path, required=True, help="holds bottle and commutator")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=DEFECTS, default=list(DEFECTS))
    parser.add_argument("--part", choices=["final", "tuning"], default="final")
    parser.add_argument("--seeds", type=int, default=5)
    ARGUMENTS = parser.parse_args()
    for chosen in ARGUMENTS.tables:
        for name in (name for name in TABLES[chosen] if name in ARGUMENTS.sets):
            show(chosen, name)
    if "gain" in ARGUMENTS.tables and set(TABLES["gain"]) <= set(ARGUMENTS.sets):
        plot(ARGUMENTS.output_dir / "gain.png")
