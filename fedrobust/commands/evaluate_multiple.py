"""Evaluate every object of a data set for every experiment in a JSON file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pydantic import BaseModel, Field

from fedrobust.commands import user_path
from fedrobust.commands.evaluate import DEFAULT_THREADS
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_json, write_json
from fedrobust.core.progress import log
from fedrobust.core.schema import validate
from fedrobust.core.text import say
from fedrobust.data.files import subfolders
from fedrobust.data.masks import Annotations
from fedrobust.data.truth import GOOD
from fedrobust.evaluation.folders import evaluate_folder, list_objects


class _Experiments(BaseModel):
    exp_base_dir: Path
    anomaly_maps_dirs: dict[str, Path] = Field(min_length=1)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dataset_base_dir", required=True, type=user_path)
    parser.add_argument("--experiment_configs", default="experiment_configs.json", type=user_path)
    parser.add_argument("--output_dir", default="./metrics/", type=user_path)
    parser.add_argument("--curve_max_distance", type=float, default=0.001, help="no effect: the curve is exact")
    parser.add_argument(
        "--dry_run", nargs="?", const="True", default="False", type=str.title, choices=["True", "False"]
    )


def _objects_with_maps(dataset: Path, objects: list[str], maps: Path) -> list[str]:
    """A folder that holds `good` and the defect folders directly serves the one object that they fit."""
    named = [name for name in objects if (maps / name).is_dir()]
    present = {folder.name for folder in subfolders(maps)} - {GOOD}
    fitting = [name for name in objects if present and present == set(Annotations.of(dataset / name).folders())]
    return named or (fitting if len(fitting) == 1 else [])


def run(arguments: Namespace) -> None:
    source = arguments.experiment_configs
    dataset = arguments.dataset_base_dir
    experiments = validate(_Experiments, read_json(source), source)
    objects = list_objects(dataset)
    require(objects, f"{dataset}: holds no object with a defects_config.json or a ground_truth folder")
    base = experiments.exp_base_dir.expanduser()
    if not base.exists() and (source.parent / base).exists():
        base = source.parent / base
    work = []
    for experiment, relative in experiments.anomaly_maps_dirs.items():
        name = Path(experiment)
        require(
            name.parts and not name.is_absolute() and ".." not in name.parts,
            f"{source}: the experiment name {experiment!r} would lead out of the output folder",
        )
        maps = base / relative.expanduser()
        found = _objects_with_maps(dataset, objects, maps)
        work += [(experiment, item, maps) for item in found]
        for item in sorted(set(objects) - set(found)):
            log.warning("%s: skipping %s, which has no maps in %s", experiment, item, maps)
    require(work, f"{source}: no experiment has maps for any object")
    failed = 0
    for experiment, item, maps in work:
        target = arguments.output_dir / experiment / item / "metrics.json"
        try:
            if arguments.dry_run == "False":
                write_json(target, evaluate_folder(dataset, item, maps, DEFAULT_THREADS))
            say(f"{experiment}, {item}: {maps} -> {target}")
        except FedRobustError as error:
            failed += 1
            log.error("%s, %s: %s", experiment, item, error)
    require(not failed, f"{failed} of {len(work)} evaluations failed; they are named above")
