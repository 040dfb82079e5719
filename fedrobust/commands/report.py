"""Make a run's report.html, or a study's with Markdown, CSV, LaTeX and figures beside it."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.commands import user_path
from fedrobust.core.errors import require
from fedrobust.evaluation.spro import MAX_FPRS

if TYPE_CHECKING:
    from fedrobust.study.results import Results


def add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--metric", choices=["auc_spro", "image_auroc"], help="default: auc_spro, if there are masks")
    parser.add_argument("--fpr_limit", type=float, choices=MAX_FPRS, help="of AUC-sPRO; default: 0.3")
    parser.add_argument("--max_epsilon", type=float, default=math.inf, help="recommend nothing less private")
    parser.add_argument("--attackers", type=int, default=0, help="lying sites that the recommendation must withstand")
    parser.add_argument(
        "--audits", nargs="+", default=[], type=user_path, metavar="DIR", help="besides those in its folder"
    )
    parser.add_argument("--figure_format", choices=["png", "svg"], default="png")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", type=user_path, metavar="FOLDER", help="the output of a study or of a run")
    parser.add_argument("--output_dir", type=user_path, help="default: that folder")
    add_report_arguments(parser)


def check_limits(arguments: Namespace) -> None:
    require(
        arguments.max_epsilon > 0 and arguments.attackers >= 0, "--max_epsilon must be above 0, --attackers 0 or more"
    )


def report_on(results: "Results", out: Path, arguments: Namespace) -> None:
    from fedrobust.core.text import say
    from fedrobust.report.audit_record import AUDIT_FILE, read_audit
    from fedrobust.report.build import Options, write_report
    from fedrobust.report.findings import Limits
    from fedrobust.report.metrics import Metric

    folders = [*sorted(path.parent for path in results.folder.glob(f"*/{AUDIT_FILE}")), *arguments.audits]
    audits = {folder.resolve().name: read_audit(folder) for folder in folders}
    require(
        len(audits) == len({folder.resolve() for folder in folders}), "--audits: two of these folders have one name"
    )
    asked = arguments.metric or arguments.fpr_limit
    metric = Metric(arguments.metric or "auc_spro", arguments.fpr_limit or 0.3) if asked else None
    options = Options(metric, Limits(arguments.max_epsilon, arguments.attackers), arguments.figure_format, audits)
    for name, answers in write_report(results, out, options).items():
        say("\n".join([f"\n{name}", *(f"  {question} {answer}" for question, answer in answers.items())]))
    say(f"\nThe report is {out / 'report.html'}")


def run(arguments: Namespace) -> None:
    from fedrobust.report.run_page import write_run_page
    from fedrobust.results.outputs import SUMMARY_FILE
    from fedrobust.study.results import MANIFEST, read_results

    check_limits(arguments)
    if not (arguments.study / MANIFEST).exists():
        require(
            (arguments.study / SUMMARY_FILE).exists(),
            f"{arguments.study}: holds no {MANIFEST} and no {SUMMARY_FILE}, so it is not from a study or a run",
        )
        print(f"The report is {write_run_page(arguments.study, arguments.output_dir)}")
        return
    report_on(read_results(arguments.study), arguments.output_dir or arguments.study, arguments)
