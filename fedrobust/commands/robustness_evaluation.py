"""The coordinate median, with and without z-scores, against the union under textbook attacks."""

import tempfile
from argparse import ArgumentParser, Namespace
from datetime import datetime
from pathlib import Path
from typing import Any

from fedrobust.commands import user_path
from fedrobust.core.errors import require

_ATTACKS = ["scaling", "noise", "sign_flip"]
_COUNTS = {"num_clients": 10, "feature_dim": 64, "samples_per_client": 100, "global_bank_size": 500, "num_runs": 5}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", default="results/robustness", type=user_path)
    for name, default in (_COUNTS | {"seed": 42}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--malicious_fractions", type=float, nargs="+", default=[0.1, 0.2, 0.3, 0.4])
    parser.add_argument("--attack_types", nargs="+", choices=_ATTACKS, default=_ATTACKS)
    parser.add_argument("--zscore_threshold", type=float, default=2.5)
    parser.add_argument("--data_root", help="use banks of real images, not N(0, 1) updates, and add their accuracy")
    parser.add_argument("--categories", nargs="+", default=[], help="with --data_root; default: all")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="with --data_root")


def _rows(arguments: Namespace) -> list[dict[str, Any]]:
    from fedrobust.config.files import overridden, parse_overrides
    from fedrobust.config.keys import Config
    from fedrobust.core.schema import validate
    from fedrobust.planning.sources import load_categories
    from fedrobust.study.scenarios import gaussian_trial, image_trial, scenario_rows

    seeds = range(arguments.seed, arguments.seed + arguments.num_runs)
    size = arguments.samples_per_client
    grid = arguments.malicious_fractions, arguments.attack_types, arguments.global_bank_size, arguments.zscore_threshold
    if not arguments.data_root:
        require(not arguments.set and not arguments.categories, "--set and --categories need --data_root")
        return scenario_rows(
            {s: gaussian_trial(s, arguments.num_clients, size, arguments.feature_dim) for s in seeds}, *grid
        )
    keys = {"data.root": arguments.data_root, "data.categories": arguments.categories}
    keys |= {"federated.num_clients": arguments.num_clients} | parse_overrides(arguments.set)
    for key in keys:
        require(
            key.startswith(("data", "federated", "model", "preprocessing", "training")),
            f"--set {key}: has no effect here",
        )
    config = validate(Config, overridden({}, keys), "the command line")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for category in load_categories(config, Path(scratch)):
            trials = {
                s: image_trial(config.model_copy(update={"seed": s}), category, size, Path(scratch)) for s in seeds
            }
            rows += [row | {"category": category.name} for row in scenario_rows(trials, *grid)]
    return rows


def run(arguments: Namespace) -> None:
    from fedrobust.core.files import write_csv, write_json, write_text
    from fedrobust.core.text import markdown_table

    for name in _COUNTS:
        require(getattr(arguments, name) >= 1, f"--{name}: must be 1 or more")
    require(arguments.seed >= 0, "--seed: must be 0 or more")
    require(all(0 <= share < 1 for share in arguments.malicious_fractions), "--malicious_fractions: must be in [0, 1)")
    rows = [{"experiment_id": number} | row for number, row in enumerate(_rows(arguments))]
    out = arguments.output_dir
    header = list(rows[0])
    write_csv(out / "robustness_results.csv", header, [list(row.values()) for row in rows])
    stamp = {"format_version": 1, "timestamp": datetime.now().astimezone().isoformat(), "num_experiments": len(rows)}
    write_json(out / "robustness_results.json", stamp | {"results": rows})
    parts = ["# Robustness to textbook attacks"]
    if not arguments.data_root:
        parts.append("The updates are synthetic N(0, 1). A sign flip leaves those unchanged, so its rows show nothing.")
    columns = [name for name in header[1:] if name not in ("attack_type", "num_clients", "feature_dim", "num_runs")]
    for attack in dict.fromkeys(row["attack_type"] for row in rows):
        chosen = [[row[name] for name in columns] for row in rows if row["attack_type"] == attack]
        cells = [[f"{value:.3f}" if isinstance(value, float) else str(value) for value in row] for row in chosen]
        parts += [f"## {attack}", markdown_table(columns, cells)]
    write_text(out / "robustness_summary.md", "\n\n".join(parts) + "\n")
    print(f"{len(rows)} rows are in {out}")
