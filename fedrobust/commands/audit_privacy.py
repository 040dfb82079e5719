"""Attack a config's privacy: membership inference, and a canary's lower bound on epsilon."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import simulate
from fedrobust.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser)
    parser.add_argument("--runs", type=int, default=3, help="federations to attack, each with its own seed")
    parser.add_argument("--trials", type=int, default=2000, help="releases with the canary, and as many without")


def run(arguments: Namespace) -> None:
    from fedrobust.config_files import load_config

    config = load_config(arguments.config, simulate.overrides_of(arguments))

    from fedrobust.audit.privacy import AUDIT_FILE, audit_privacy, print_audit
    from fedrobust.run.simulation import dry_run

    if arguments.dry_run:
        dry_run(config)
        return
    found = audit_privacy(config, arguments.runs, arguments.trials, arguments.overwrite, arguments.verbose)
    print_audit(found)
    print(f"\nWritten to {config.output.dir / AUDIT_FILE}")
    require(
        not any(category["canary"] and category["canary"]["violation"] for category in found.values()),
        "a lower bound is above the claimed epsilon; chance alone does that in under 5% of audits, so run it again",
    )
