"""Attack a config's privacy: membership inference, and a canary's lower bound on epsilon."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import simulate
from fedrobust.core.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser)
    parser.add_argument("--runs", type=int, default=3, help="federations to attack, each with its own seed")
    parser.add_argument("--trials", type=int, default=2000, help="releases with the canary, and as many without")


def run(arguments: Namespace) -> None:
    from fedrobust.config.files import load_config

    if arguments.dry_run:
        simulate.dry_run(arguments, simulate.overrides_of(arguments))
        return
    config = load_config(arguments.config, simulate.overrides_of(arguments))

    from fedrobust.audit.privacy.run import AUDIT_FILE, audit_privacy, print_audit, violated

    found = audit_privacy(config, arguments.runs, arguments.trials, arguments.overwrite, arguments.verbose)
    print_audit(found)
    print(f"\nWritten to {config.output.dir / AUDIT_FILE}")
    require(
        not any(map(violated, found.values())),
        "a lower bound is above the claimed epsilon; chance alone does that in under 5% of audits, so run it again",
    )
