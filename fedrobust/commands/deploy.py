"""Write a Flower app for a config, to start with `flwr run` on real sites. docs/deployment.md has the steps."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_output_arguments, add_set_argument


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file, or a shipped config such as plants")
    add_set_argument(parser, "federated.num_clients=3")
    add_output_arguments(parser)


def run(arguments: Namespace) -> None:
    from fedrobust.config.files import load_config, parse_overrides
    from fedrobust.core.folder import claim, publish, refuse_finished
    from fedrobust.deployment.terms import schedule_of, write_app

    config = load_config(arguments.config, parse_overrides(arguments.set))
    out = arguments.output_dir
    refuse_finished([out / name for name in ("pyproject.toml", "config.yaml")], arguments.overwrite)
    schedule_of(config)  # refuses what cannot be deployed, before a folder is made
    with claim(out) as scratch:
        write_app(config, scratch / "staged")
        publish(scratch / "staged", out)
    print(
        f"{out}: an app for {config.federated.num_clients} sites. Source {out / 'offline.sh'} before any Flower command"
    )
