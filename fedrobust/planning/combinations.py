"""Which settings a kind of model can work with, and what stands in for those that it cannot."""

from collections.abc import Iterator

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.robustness.attacks import find_attack
from fedrobust.robustness.defences import sum_rule


def check_kind(config: Config) -> None:
    if config.sends_rows:
        return
    aggregation, attack, privacy = config.aggregation, config.attack.type, config.privacy
    sum_rule(aggregation.strategy)
    needing_rows = {
        "aggregation.client_scoring: z-scores describe banks": aggregation.client_scoring != "none",
        f"attack.type: {attack} needs a bank": attack != "none"
        and not (find_attack(attack).on_sums or find_attack(attack).on_scores),
        "inference.num_neighbors: counts a bank's rows": config.inference.num_neighbors != 1,
        "differential_privacy.unit: 'patch' adds noise to a bank's rows": privacy and privacy.unit == "patch",
        "federated.sample_share: a bank can grow site by site": config.federated.sample_share < 1,
    }
    for setting, given in needing_rows.items():
        require(not given, f"{setting}, and a site of a {config.detector} model sends sums")
    require(
        config.own_bank or not aggregation.keep_own_bank,
        f"aggregation.keep_own_bank: a {config.detector} model's scores are not on the scale of a bank's distances",
    )


def rule_in_effect(config: Config) -> str:
    strategy = config.aggregation.strategy
    return strategy if config.sends_rows else sum_rule(strategy) or "sum"


def substitutions(config: Config) -> Iterator[str]:
    if config.detector != config.model.detector:
        yield (
            f"no bank can protect whole images, so the private model is a {config.detector} one; the baselines are "
            f"{config.model.detector} (model.detector: {config.detector} compares like with like)"
        )
    if config.aggregation.strategy == "robust" and not config.sends_rows:
        yield (
            f"robust works on banks, so these sums are combined by {rule_in_effect(config)}, with "
            f"{'' if config.own_bank else 'no own bank and '}no certificate"
        )
