"""Compare what the shipped configs give with a record of it, for a change that must move no figure.

DATA holds `bottle` and `commutator` in the MVTec layout. Runs under privacy draw fresh noise, so none is pinned.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

TOLERANCE = 2e-3
FIGURES = ("image_auroc", "pixel_auroc", "false_alarm_rate", "escape_rate", "escapes_at_false_alarm_rate", "threshold")
TEACHING = ("data.defects_per_site=2",)
SMALL = ("preprocessing.size=[128, 128]",)  # WideResNet-50 at full size would take an hour on one core
CONFIGS = {
    "recommended": ("recommended", *TEACHING),
    "recommended, attacked": ("recommended", *TEACHING, "attack.type=reverse_lesson"),
    "recommended, with rows": ("recommended", *TEACHING, "model.lessons_only=false"),
    "plants": ("plants", *SMALL, "model.backbone=resnet18"),
    "gaussian": ("plants", *SMALL, "model.backbone=resnet18", "model.detector=gaussian"),
    "federated": ("fedavg_iid_config", *SMALL),
    "centralized": ("patchcore_config", *SMALL),
}


def commands(data_root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each pinned run's name, and its arguments."""
    yield "demo", ["simulate", "--config", "demo", "--set"]
    for category in ("bottle", "commutator"):
        for name, (config, *settings) in CONFIGS.items():
            data = ["--data_root", str(data_root), "--categories", category]
            yield f"{category}: {name}", ["simulate", "--config", config, *data, "--set", *settings]
    yield "elpv", ["elpv", "--set"]


def figures_of(arguments: list[str]) -> dict[str, float]:
    """Run one command, and give the means over its sites for each arm."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedrobust", *arguments, "training.ray_workers=0", "--output_dir", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (category,) = json.loads(Path(folder, "summary.json").read_text())["categories"].values()
    arms = {arm: found for arm, found in category.items() if isinstance(found, dict) and "image_auroc" in found}
    return {
        f"{arm} {figure}": round(found[figure], 4)
        for arm, found in arms.items()
        for figure in FIGURES
        if found[figure] is not None
    }


def differences(pinned: dict[str, float], found: dict[str, float]) -> list[str]:
    moved = []
    for name in pinned | found:
        before, now = pinned.get(name), found.get(name)
        if before is None or now is None or abs(now - before) > TOLERANCE * max(1, abs(before)):
            moved.append(f"{name}: {before} is now {now}")
    return moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, metavar="DATA")
    parser.add_argument("--record", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--only", default="", help="take the runs whose name holds this text")
    parser.add_argument("--write", action="store_true", help="record the figures in place of comparing them")
    arguments = parser.parse_args()
    record = json.loads(arguments.record.read_text()) if arguments.record.exists() else {}
    any_moved = False
    for name, command in commands(arguments.data_root):
        if arguments.only not in name:
            continue
        found = figures_of(command)
        if arguments.write:
            record[name] = found
            arguments.record.write_text(json.dumps(record, indent=1) + "\n")
            continue
        moved = differences(record[name], found)
        any_moved |= bool(moved)
        print(
            f"{name}: {len(found) - len(moved)} of {len(found)} figures are unchanged", *moved, sep="\n  ", flush=True
        )
    sys.exit(any_moved)


if __name__ == "__main__":
    main()
