"""`fedrobust simulate` with flags for the most common keys. One category is written to the folder itself."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import simulate


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser, data_root_required=True)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--num_rounds", type=int)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], help="default: auto")
    parser.add_argument("--checkpoint_every", type=int, help="in rounds; default: 1")
    parser.add_argument("--dp_epsilon", type=float, help="sets epsilon and turns privacy on")
    parser.add_argument("--robust_aggregation", choices=["coordinate_median", "trimmed_mean", "krum"])
    parser.add_argument("--simulate_attack", choices=["scaling", "noise", "sign_flip"])
    parser.add_argument("--malicious_fraction", type=float, help="default: 0.2")


def run(arguments: Namespace) -> None:
    from fedrobust.config.files import load_config

    flags = {
        "seed": arguments.seed,
        "federated.num_rounds": arguments.num_rounds,
        "training.device": arguments.device,
        "output.checkpoint_every": arguments.checkpoint_every,
        "differential_privacy.epsilon": arguments.dp_epsilon,
        "differential_privacy.enabled": None if arguments.dp_epsilon is None else True,
        "aggregation.strategy": arguments.robust_aggregation,
        "attack.type": arguments.simulate_attack,
        "attack.malicious_fraction": arguments.malicious_fraction,
    }
    overrides = simulate.overrides_of(arguments) | {key: value for key, value in flags.items() if value is not None}
    if arguments.dry_run:
        simulate.dry_run(arguments, overrides)
        return
    config = load_config(arguments.config, overrides)

    from fedrobust.report.run_page import write_run_page
    from fedrobust.simulation import run

    summary = run.simulate(
        config, overwrite=arguments.overwrite, verbose=arguments.verbose, flat=True, write_page=write_run_page
    )
    simulate.show(summary, config.output.dir)
