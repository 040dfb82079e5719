"""Train a federated detector for each category, and compare it with pooling and with going alone."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fedrobust.commands import add_set_argument


def add_run_arguments(parser: ArgumentParser, data_root_required: bool = False) -> None:
    parser.add_argument("--config", required=True, help="a YAML file, or a shipped config such as demo")
    parser.add_argument(
        "--data_root", required=data_root_required, help="a folder of categories or of sites, or one of them"
    )
    parser.add_argument("--categories", nargs="+", metavar="NAME", help="default: all that are found")
    parser.add_argument("--output_dir", help="default: output.dir of the config")
    add_set_argument(parser, "model.backbone=resnet18")
    parser.add_argument("--overwrite", action="store_true", help="replace finished work in the output folder")
    parser.add_argument("--dry_run", action="store_true", help="check config and data, print the plan, and stop")
    parser.add_argument("--verbose", action="store_true", help="show Flower's and Ray's own logs")


def overrides_of(arguments: Namespace, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """Config keys set on the command line. A flag of its own wins over --set."""
    from fedrobust.config_files import parse_overrides

    flags = {
        "data.root": arguments.data_root,
        "data.categories": arguments.categories,
        "output.dir": arguments.output_dir,
    } | (flags or {})
    return parse_overrides(arguments.set) | {key: value for key, value in flags.items() if value is not None}


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)


def run(arguments: Namespace, flags: dict[str, Any] | None = None, flat: bool = False) -> None:
    from fedrobust.config_files import load_config

    config = load_config(arguments.config, overrides_of(arguments, flags))

    from fedrobust.run.simulation import dry_run, simulate
    from fedrobust.run.table import print_summary

    if arguments.dry_run:
        dry_run(config)
        return
    print_summary(simulate(config, overwrite=arguments.overwrite, verbose=arguments.verbose, flat=flat))
    print(f"\nModels, sample images and summary.json are in {config.output.dir}")
