"""Write the record of `serve` or `watch` as CSV. They may be running."""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from fedrobust.commands import add_record_argument, user_path
from fedrobust.core.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    add_record_argument(parser)
    parser.add_argument("--csv", type=user_path, help="default: decisions.csv in the record's folder")


def run(arguments: Namespace) -> None:
    from fedrobust.core.text import say
    from fedrobust.line.record import Record

    path = arguments.csv or arguments.output_dir / "decisions.csv"
    require(not (arguments.csv and path.exists()), f"{path}: is there already; choose another --csv")
    with closing(Record(arguments.output_dir)) as record:
        say(f"{record.export(path)} decisions: {path}")
