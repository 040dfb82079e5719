"""Try a model on parts whose labels are known, and write one printable page for an auditor."""

import re
from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_model_arguments, add_output_arguments, open_model, user_path
from fedrobust.commands.sample_flags import add_group_argument, group_pattern_of
from fedrobust.core.errors import require, require_extra


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("samples", type=user_path, metavar="SAMPLES", help="holds OK and NG; a folder in NG is a kind")
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument(
        "--part_pattern",
        help="a regular expression that finds the part in a file's name, where parts have several photos",
    )
    add_group_argument(parser)
    parser.add_argument("--before", type=user_path, help="the model to compare with; default: the folder's last one")


def run(arguments: Namespace) -> None:
    require_extra("", "jinja2", "matplotlib")
    from fedrobust.core.folder import claim, publish, refuse_finished
    from fedrobust.core.schema import validate
    from fedrobust.core.text import print_table, say
    from fedrobust.detector.storage import model_version
    from fedrobust.report.validation import PAGE_FILE, PHOTOS_FILE, Subject, model_before, write_validation

    out = arguments.output_dir
    require(arguments.samples.is_dir(), f"{arguments.samples}: is not a folder")
    parts = validate(re.Pattern[str], arguments.part_pattern, "--part_pattern") if arguments.part_pattern else None
    lots = group_pattern_of(arguments)
    refuse_finished([out / PAGE_FILE, out / PHOTOS_FILE], arguments.overwrite)
    subject = Subject(open_model(arguments), model_version(arguments.model))
    if arguments.before:
        earlier = open_model(Namespace(**vars(arguments) | {"model": arguments.before}))
        before: Subject | None = Subject(earlier, model_version(arguments.before))
    else:
        before = model_before(arguments.model, arguments.weights, arguments.device)
    with claim(out) as scratch:
        results = write_validation(subject, before, arguments.model, arguments.samples, parts, lots, scratch / "staged")
        publish(scratch / "staged", out, [PAGE_FILE, PHOTOS_FILE])
    print_table(f"Model {subject.version}", results.header, results.rows)
    say(f"\nThe report is {out / PAGE_FILE}")
