"""Tables, paired tests and plots of AUC-sPRO by method and object."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path
from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.evaluation.spro import MAX_FPRS

_USUAL = ["centralized", "federated_iid", "federated_category"]
_FORMATS = ["csv", "json", "markdown", "plots"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--metrics_dir", required=True, type=user_path, help="or a study's folder")
    parser.add_argument("--output_dir", default="outputs/reports", type=user_path)
    parser.add_argument("--methods", nargs="+", help=f"default: {' '.join(_USUAL)}, and all others that are found")
    parser.add_argument("--objects", nargs="+", help="default: all")
    parser.add_argument("--fpr_limit", type=float, default=0.05, choices=MAX_FPRS)
    parser.add_argument("--format", nargs="+", default=_FORMATS, choices=[*_FORMATS, "all"])


def run(arguments: Namespace) -> None:
    from fedrobust.report.comparison import write_comparison
    from fedrobust.report.methods import read_methods

    found = read_methods(arguments.metrics_dir, arguments.fpr_limit)
    methods = {}
    for method in arguments.methods or dict.fromkeys([*_USUAL, *found]):
        areas = found[method].areas if method in found else {}
        objects = {k: v for k, v in areas.items() if not arguments.objects or k in arguments.objects}
        if objects:
            methods[method] = objects
        else:
            log.warning("%s: has no metrics for the method %s", arguments.metrics_dir, method)
    require(
        methods, f"{arguments.metrics_dir}: has none of the methods and objects asked for; it has {', '.join(found)}"
    )
    for item in sorted(set(arguments.objects or ()).difference(*methods.values())):
        log.warning("%s: has no metrics for the object %s", arguments.metrics_dir, item)
    formats = _FORMATS if "all" in arguments.format else arguments.format
    write_comparison(methods, arguments.output_dir, arguments.fpr_limit, formats)
    print(f"The comparison is in {arguments.output_dir}")
