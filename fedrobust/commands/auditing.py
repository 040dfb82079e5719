"""What the audits of detectors and of classifiers share on the command line."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedrobust.commands import add_device_argument, add_output_arguments, add_set_argument, user_path
from fedrobust.core.errors import require, require_extra

if TYPE_CHECKING:
    from fedrobust.audit.settings import AuditConfig
    from fedrobust.report.audit_record import AuditRecord, Source

PARTS = ("shifts", "adversarial", "dar", "explanations")
MODULES = ("captum", "skimage", "pyautoattack", "foolbox")


def add_shift_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--shift", nargs="+", metavar="NAME", help="such as fog or slight_blur; default: the 19 corruptions"
    )
    parser.add_argument("--severity", nargs="+", type=int, choices=range(6), metavar="N", help="1 to 5; default: all")


def add_audit_arguments(parser: ArgumentParser, model_help: str, parts: Sequence[str]) -> None:
    parser.add_argument("--model", required=True, nargs="+", action="extend", help=model_help)
    parser.add_argument("--weights", nargs="+", action="extend", default=[], type=user_path, help="safetensors files")
    parser.add_argument("--names", nargs="+", default=[], metavar="NAME", help="for the models, in tables and plots")
    parser.add_argument("--config", help="a YAML file with the settings to change")
    add_set_argument(parser, "adversarial.images=20")
    parser.add_argument("--parts", nargs="+", choices=parts)
    add_shift_arguments(parser)
    parser.add_argument("--norm", nargs="+", type=str.lower, choices=["linf", "l2"], help="default: both")
    parser.add_argument("--epsilons", nargs="+", metavar="EPSILON", help="of one norm, by default linf; such as 8/255")
    add_device_argument(parser)
    add_output_arguments(parser)


def prepare(arguments: Namespace, has_logits: bool) -> tuple["AuditConfig", list["Source"]]:
    """Checks all that needs no model and no image."""
    require_extra("audit", *MODULES)
    from fedrobust.audit.naming import name_sources
    from fedrobust.audit.settings import load_audit_config
    from fedrobust.config.files import parse_overrides

    norms = arguments.norm or (arguments.epsilons and ["linf"])
    require(not arguments.epsilons or len(norms) == 1, "--epsilons: the norms have unlike scales, so give one --norm")
    flags = {"adversarial.norms": norms, f"adversarial.{(norms or ['linf'])[0]}": arguments.epsilons}
    for section in ("shifts", "explanations"):
        flags |= {f"{section}.names": arguments.shift, f"{section}.severities": arguments.severity}
    overrides = parse_overrides(arguments.set) | {key: value for key, value in flags.items() if value}
    config = load_audit_config(arguments.kind, arguments.config, overrides)
    sources = name_sources(arguments.model, arguments.weights, arguments.names)

    from fedrobust.audit.runner import check_attacks, refuse_to_replace

    refuse_to_replace(arguments.output_dir, arguments.overwrite)
    check_attacks(config, logits=has_logits)
    sys.path.append("")  # last, so that a module:function may lie in the working folder and still shadows nothing
    return config, sources


def print_audit(record: "AuditRecord", arguments: Namespace) -> None:
    from fedrobust.core.text import say
    from fedrobust.report.audit_views import cautions
    from fedrobust.report.audits import findings

    for name, answers in findings(record).items():
        say("\n".join([f"\n{name}", *(f"  {question} {answer}" for question, answer in answers.items())]))
    say("\n".join(["", *(f"note: {text}" for text in cautions(record))]))
    say(f"\nThe report is {arguments.output_dir / 'report.html'}")
