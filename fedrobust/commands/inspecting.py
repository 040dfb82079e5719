"""What `serve` and `watch` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from fedrobust.commands import add_model_arguments, add_record_argument, open_model
from fedrobust.core.errors import require

if TYPE_CHECKING:
    from fedrobust.line.inspector import Inspector

MEGABYTE = 2**20


def add_line_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_record_argument(parser)
    parser.add_argument(
        "--keep_megabytes", type=int, default=1024, help="of rejected and borderline images; default: 1024"
    )


@contextmanager
def inspector(arguments: Namespace) -> Iterator["Inspector"]:
    from fedrobust.core.folder import claim
    from fedrobust.line.inspector import Inspector
    from fedrobust.line.live_model import LiveModel
    from fedrobust.line.record import Record

    require(arguments.keep_megabytes >= 0, "--keep_megabytes: must be 0 or more")
    require(arguments.model.resolve() != arguments.output_dir.resolve(), "--output_dir: must differ from --model")
    model = LiveModel(arguments.model, lambda: open_model(arguments))
    with claim(arguments.output_dir), closing(Record(arguments.output_dir, create=True)) as record:
        ready = Inspector(model, record, arguments.keep_megabytes * MEGABYTE)
        with model.followed():
            yield ready
