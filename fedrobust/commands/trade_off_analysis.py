"""Accuracy, privacy, robustness and fairness of the documented methods, side by side."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path
from fedrobust.evaluation.spro import MAX_FPRS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--metrics_dir", default="outputs/evaluation/metrics", type=user_path, help="or a study's folder"
    )
    parser.add_argument("--robustness_dir", default="results/robustness", type=user_path)
    parser.add_argument("--output_dir", default="results", type=user_path)
    parser.add_argument("--fpr_limit", type=float, default=0.05, choices=MAX_FPRS)


def run(arguments: Namespace) -> None:
    from fedrobust.report.methods import read_methods
    from fedrobust.report.trade_off import write_trade_off

    methods = read_methods(arguments.metrics_dir, arguments.fpr_limit)
    robustness = arguments.robustness_dir / "robustness_results.json"
    write_trade_off(methods, robustness, arguments.output_dir, arguments.fpr_limit)
    print(f"The table, plot and summary are in {arguments.output_dir}")
