"""What `serve` and `watch` share: their models, their record, and MQTT."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.commands import add_device_argument, add_record_argument, open_model, user_path
from fedrobust.core.errors import require, require_extra, unknown

if TYPE_CHECKING:
    from fedrobust.line.line import Line
    from fedrobust.line.mqtt import Broker

MEGABYTE = 2**20
_LONGEST_SECRET = 8192


def add_line_arguments(parser: ArgumentParser) -> None:
    models = parser.add_mutually_exclusive_group(required=True)
    models.add_argument("--model", type=user_path, help="RUN/CATEGORY, or RUN/CATEGORY/sites/NAME")
    models.add_argument(
        "--product", nargs=2, action="append", metavar=("NAME", "MODEL"), help="once for each product or camera"
    )
    parser.add_argument(
        "--views",
        nargs="+",
        action="append",
        default=[],
        metavar="NAME",
        help="a part's name, and then the products that are its views; it passes only if they all do",
    )
    parser.add_argument("--view_seconds", type=float, default=10, help="that a part waits for its views; default: 10")
    parser.add_argument("--weights", type=user_path, help="the backbone's safetensors file, for use offline")
    add_device_argument(parser)
    add_record_argument(parser)
    parser.add_argument("--keep_megabytes", type=int, default=1024, help="of unmarked images; default: 1024")
    parser.add_argument(
        "--sample_passes", type=float, default=0.02, help="the share of clear passes kept for review; default: 0.02"
    )
    parser.add_argument("--idle_seconds", type=float, default=60, help="without a frame, until an alarm; default: 60")
    parser.add_argument("--mqtt", metavar="ADDRESS", help="publish to a broker, such as mqtts://user@host/plant/line1")
    parser.add_argument("--mqtt_password_file", type=user_path)
    parser.add_argument("--mqtt_ca", type=user_path, help="the PEM certificate to trust; default: the system's")


def read_secret(path: Path) -> str:
    from fedrobust.core.files import read_limited

    return read_limited(path, _LONGEST_SECRET).decode("utf-8-sig", "replace").strip()


def model_folders(arguments: Namespace) -> dict[str, Path]:
    """By product. A single `--model` has no name."""
    if arguments.model:
        return {"": arguments.model}
    folders = dict[str, Path]()
    for name, folder in arguments.product:
        require(name.strip() and name.isprintable(), f"--product: {name!r} is no name")
        require(name not in folders, f"--product: {name} is given twice")
        folders[name] = user_path(folder)
    return folders


def _views(arguments: Namespace, products: list[str]) -> dict[str, list[str]]:
    views = dict[str, list[str]]()
    for name, *own in arguments.views:
        require(len(set(own)) == len(own) > 1, f"--views: after {name}, give two or more different products")
        require(name and name not in (*products, *views), f"--views: {name!r} needs a name of its own")
        for view in own:
            require(view and view in products, f"--views: {unknown('product', view, filter(None, products))}")
            require(not any(view in others for others in views.values()), f"--views: {view} is a view of two parts")
        views[name] = own
    return views


def _broker(arguments: Namespace) -> "Broker | None":
    if not arguments.mqtt:
        require(
            not (arguments.mqtt_password_file or arguments.mqtt_ca), "--mqtt_password_file and --mqtt_ca need --mqtt"
        )
        return None
    require_extra("mqtt", "paho")
    from fedrobust.line.mqtt import Broker

    password = read_secret(arguments.mqtt_password_file) if arguments.mqtt_password_file else None
    return Broker.of(arguments.mqtt, password, arguments.mqtt_ca)


@contextmanager
def running_line(arguments: Namespace) -> Iterator["Line"]:
    from fedrobust.core.folder import claim
    from fedrobust.line.inspector import Inspector
    from fedrobust.line.line import Line
    from fedrobust.line.live_model import LiveModel
    from fedrobust.line.record import Record
    from fedrobust.line.views import OpenParts

    folders = model_folders(arguments)
    parts = OpenParts(_views(arguments, list(folders)), arguments.view_seconds)
    broker = _broker(arguments)
    require(arguments.keep_megabytes >= 0, "--keep_megabytes: must be 0 or more")
    require(0 <= arguments.sample_passes <= 1, "--sample_passes: must be from 0 to 1; for 2%, give 0.02")
    require(
        arguments.view_seconds > 0 and arguments.idle_seconds > 0, "--view_seconds and --idle_seconds: must be above 0"
    )
    require(
        arguments.output_dir.resolve() not in map(Path.resolve, folders.values()),
        "--output_dir: must differ from --model",
    )
    models = {
        product: LiveModel(folder, partial(open_model, Namespace(**vars(arguments) | {"model": folder})))
        for product, folder in folders.items()
    }
    with (
        claim(arguments.output_dir),
        closing(Record(arguments.output_dir, create=True)) as record,
        ExitStack() as running,
    ):
        room = arguments.keep_megabytes * MEGABYTE
        inspectors = {
            name: Inspector(each, record, room, name, arguments.sample_passes) for name, each in models.items()
        }
        line = Line(inspectors, parts, arguments.idle_seconds)
        if broker:
            from fedrobust.line.mqtt import Publisher

            line.listeners.append(running.enter_context(Publisher(broker).connected()))
        for model in models.values():
            running.enter_context(model.followed())
        running.enter_context(line.checked())
        yield line
