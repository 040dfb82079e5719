"""Exact AUC-sPRO and AUC-ROC of one object's anomaly maps."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from fedrobust.commands import user_path

DEFAULT_THREADS = min(os.cpu_count() or 1, 4)


def _workers(text: str) -> int | None:
    if text != "None" and not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number or None, not {text!r}")
    return None if text == "None" else int(text)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--object_name", required=True)
    parser.add_argument("--dataset_base_dir", required=True, type=user_path)
    parser.add_argument("--anomaly_maps_dir", required=True, type=user_path)
    parser.add_argument("--output_dir", type=user_path, help="for metrics.json; without it nothing is written")
    parser.add_argument("--num_parallel_workers", type=_workers, help="threads that read files, or None")
    parser.add_argument("--curve_max_distance", type=float, default=0.001, help="no effect: the curve is exact")
    parser.add_argument("--niceness", type=int, default=19, choices=range(20), metavar="0..19")


def run(arguments: Namespace) -> None:
    from fedrobust.core.files import write_json
    from fedrobust.evaluation.folders import evaluate_folder
    from fedrobust.evaluation.tables import print_object

    if hasattr(os, "nice"):
        os.nice(max(0, arguments.niceness - os.nice(0)))
    threads = DEFAULT_THREADS if arguments.num_parallel_workers is None else min(arguments.num_parallel_workers, 16)
    metrics = evaluate_folder(arguments.dataset_base_dir, arguments.object_name, arguments.anomaly_maps_dir, threads)
    if arguments.output_dir:
        write_json(arguments.output_dir / "metrics.json", metrics)
    print_object(metrics)
