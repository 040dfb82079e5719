"""Print tables of the metrics.json files in a folder: a row for each experiment, a column for each object."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path
from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.evaluation.tables import print_experiments, read_experiments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--metrics_folder", required=True, type=user_path)
    parser.add_argument("--metric_type", default="localization", choices=["localization", "classification"])
    parser.add_argument("--integration_limit", type=float, default=0.05, choices=MAX_FPRS)


def run(arguments: Namespace) -> None:
    limit = str(arguments.integration_limit) if arguments.metric_type == "localization" else None
    print_experiments(read_experiments(arguments.metrics_folder), limit)
