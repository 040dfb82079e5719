"""Write the record of `serve` or `watch` as CSV, or the part of it that a search finds. They may be running."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime

from fedrobust.commands import add_record_argument, user_path
from fedrobust.core.errors import require


def date_and_time(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone()


def add_arguments(parser: ArgumentParser) -> None:
    add_record_argument(parser)
    parser.add_argument("--csv", type=user_path, help="default: decisions.csv in the record's folder")
    parser.add_argument("--source", default="", help="any part of a serial number or a file's name")
    parser.add_argument("--since", type=date_and_time, help="a local time, such as 2027-01-05 or 2027-01-05T06:00")
    parser.add_argument("--until", type=date_and_time, help="the first time that is left out")
    parser.add_argument("--decision", choices=["good", "defective", "error"])
    parser.add_argument("--model", default="", metavar="ID", help="a model's id, or its start")
    parser.add_argument("--product")


def run(arguments: Namespace) -> None:
    from fedrobust.core.files import write_csv
    from fedrobust.core.text import say
    from fedrobust.line.history import History, Search
    from fedrobust.line.record import COLUMNS

    path = arguments.csv or arguments.output_dir / "decisions.csv"
    require(not (arguments.csv and path.exists()), f"{path}: is there already; choose another --csv")
    search = Search(
        arguments.source, arguments.since, arguments.until, arguments.decision, arguments.model, arguments.product
    )
    count = 0

    def rows(history: History) -> Iterator[list[object]]:
        nonlocal count
        for row in history.export(search):
            count += 1
            yield row

    with closing(History(arguments.output_dir)) as history:
        write_csv(path, COLUMNS, rows(history))
    say(f"{count} decisions: {path}")
