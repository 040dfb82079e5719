"""What misfiled photos cost with the check of labels and without it, and what the check costs on clean folders.

Each site has about 40 good photos and two defective ones, and runs `recommended`. A spoiled site also has two defects
and a photo of another product among its good ones. It is tested on items, places and modules that no site has.
docs/results.md has the figures. Finished runs are kept in the output folder, so the command can be started again.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from fedrobust.compat import offline
from fedrobust.config.files import load_config
from fedrobust.core.files import write_csv, write_json
from fedrobust.core.hashing import file_digest
from fedrobust.core.progress import silently
from fedrobust.data import elpv
from fedrobust.data.images import Photo
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories
from fedrobust.scoring.cached import Scoring

offline.switch_off()

SETS = ("commutator", "ball_screw", "juice_bottle", "elpv")
SITES, GOOD, TEACHING, MISFILED = 4, 40, 2, 2
MOST_OF_A_GROUP, MOST_TESTED = 10, 100


@dataclass(frozen=True)
class Item:
    path: Path
    group: str
    defective: bool


@dataclass(frozen=True)
class Site:
    good: list[Item]
    teaching: list[Item]
    strays: list[Item]  # the defects, and then the other product


@cache
def items_of(data: str, root: Path, part: str, wafer: str) -> list[Item]:
    """All training images, and the third of the others that settings were chosen on, or the rest."""
    is_tuning = part == "tuning"
    if data == "elpv":
        cells = [cell for cell in elpv.cells() if cell.tuning == is_tuning and cell.wafer == wafer]
        return [Item(cell.path, f"module{cell.module}", cell.label == "NG") for cell in cells]
    tested = sorted((root / data).glob("test/*/*"), key=lambda path: (path.parent.name, file_digest(path)))
    paths = sorted((root / data).glob("train/good/*"))
    paths += [path for at, path in enumerate(tested) if (at % 3 == 0) == is_tuning]

    def group(path: Path) -> str:
        return "/".join(path.parts[-3:]) if data.endswith("bottle") else path.stem.partition("_")[0]

    return [Item(path, group(path), path.parent.name != "good") for path in paths]


def deal(items: list[Item], other_product: list[Path], rng: np.random.Generator) -> tuple[list[Site], list[Item]]:
    """The sites, and the test images. Sites may share photos with each other, but no group with the test."""
    groups = rng.permutation(sorted({item.group for item in items})).tolist()
    tested_groups, shuffled = set(groups[::3]), [items[at] for at in rng.permutation(len(items))]
    known = [item for item in shuffled if item.group not in tested_groups]
    test = []
    for label in (False, True):
        test += [item for item in shuffled if item.group in tested_groups and item.defective == label][:MOST_TESTED]

    defects, sites = [item for item in known if item.defective], []
    for number in range(SITES):
        good: list[Item] = []
        for group in rng.permutation(groups).tolist():
            good += [item for item in known if item.group == group and not item.defective][:MOST_OF_A_GROUP]
        teaching = defects[number * TEACHING : (number + 1) * TEACHING]
        unused = defects[SITES * TEACHING :]
        strays = [unused[at] for at in rng.choice(len(unused), MISFILED, replace=False)]
        strays.append(Item(other_product[rng.integers(len(other_product))], "other product", False))
        sites.append(Site(good[:GOOD], teaching, strays))
    return sites, test


def write_manifest(sites: list[Site], is_spoiled: bool, folder: Path) -> Path:
    rows = []
    for number, site in enumerate(sites):
        filed = [(item, "OK") for item in site.good + site.strays * is_spoiled] + [(i, "NG") for i in site.teaching]
        for at, (item, label) in enumerate(filed):
            link = folder / f"{number}_{at}{item.path.suffix}"  # a manifest lists no path twice
            link.symlink_to(item.path.absolute())
            rows.append([link.name, f"site{number}", label, item.group, "train"])
    write_csv(folder / "manifest.csv", ["path", "site", "label", "group", "split"], rows)
    return folder / "manifest.csv"


def measure(data: str, seed: int, is_spoiled: bool, is_checked: bool, arguments: argparse.Namespace) -> list[dict]:
    from fedrobust.simulation.federate import federate
    from fedrobust.simulation.launch import run_federation

    items = items_of(data, arguments.data_root, arguments.part, ("mono", "poly")[seed % 2])
    others = sorted(path for path in arguments.data_root.glob("*/train/good/*") if path.parts[-4] != data)
    sites, test = deal(items, others, np.random.default_rng(seed))
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"seed": seed, "training.ray_workers": 0, "data.check_labels": is_checked}
        config = load_config(
            "recommended", settings | {"data.manifest": write_manifest(sites, is_spoiled, Path(scratch))}
        )
        plan = make_plan(config, load_categories(config, Path(scratch))[0])
        store = plan.open_store(ArrayCache(arguments.output_dir / "cache"))

        def work(grid):
            outcomes.append(federate(plan, store, grid, Path(scratch), plan.sites))

        run_federation(SITES, config.training, Path(scratch), work)

    photos, is_defective = [Photo.checked(item.path) for item in test], np.array([item.defective for item in test])
    rows = []
    for number, site in enumerate(sites):
        model = outcomes[0].installed[number]
        is_rejected = Scoring(store, keep=True).image_scores(model.model, photos) > model.threshold
        *defects, other = (file_digest(item.path) in model.suspects for item in site.strays)
        rows.append(
            {
                "escapes": float(np.mean(~is_rejected[is_defective])),
                "false alarms": float(np.mean(is_rejected[~is_defective])),
                "stated": model.false_alarms.expected,
                "stated limit": model.false_alarms.upper_limit,
                "defects named": float(np.mean(defects)),
                "other product named": float(other),
                "good named": float(np.mean([file_digest(item.path) in model.suspects for item in site.good])),
            }
        )
    return rows


def results(data: str, arguments: argparse.Namespace) -> pd.DataFrame:
    """Means over the sites, by folders, check and seed."""
    rows = []
    for seed, folders, check in product(range(arguments.seeds), ("clean", "spoiled"), ("off", "on")):
        path = arguments.output_dir / "runs" / f"{data}_{arguments.part}_{seed}_{folders}_{check}.json"
        if not path.exists():
            with silently():
                write_json(path, measure(data, seed, folders == "spoiled", check == "on", arguments))
        rows += [{"folders": folders, "check": check, "seed": seed} | row for row in json.loads(path.read_text())]
    return pd.DataFrame(rows).groupby(["folders", "check", "seed"]).mean()


def in_points(values: pd.Series) -> str:
    """The mean over seeds, with half its 95% interval."""
    return f"{100 * values.mean():.1f} ± {100 * stats.t.ppf(0.975, len(values) - 1) * values.sem():.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", type=Path, required=True, help="holds commutator, ball_screw and juice_bottle")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--part", choices=["final", "tuning"], default="final")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for data in arguments.sets:
        found = results(data, arguments)
        print(f"\n{data}, in percent\n{found.groupby(['folders', 'check']).agg(in_points).to_string()}")
        clean, unchecked = found.loc["clean", "on"], found.loc["clean", "off"]
        print("escapes that the misfiled photos add:", in_points((found.loc["spoiled", "on"] - clean)["escapes"]))
        print("false alarms that the check adds:", in_points((clean - unchecked)["false alarms"]), flush=True)


if __name__ == "__main__":
    main()
