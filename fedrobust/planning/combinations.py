"""Which settings a method can work with, and what stands in for those that it cannot."""

from collections.abc import Iterator

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.methods import Method
from fedrobust.methods.registry import find_attack, is_private_form
from fedrobust.robustness.defences import ROBUST, sum_rule


def _is_felt_in_sums(config: Config) -> bool:
    attack = find_attack(config.attack.type)
    return attack.on_sums or bool(attack.for_sums and config.method.sends_sums_of_terms)


def _settings_that_need_rows(config: Config, method: Method) -> Iterator[str]:
    privacy = config.privacy
    attack = config.attack.type
    if attack != "none" and method.shares_scores and not (_is_felt_in_sums(config) or find_attack(attack).on_scores):
        yield f"attack.type: {attack} needs a bank"
    if config.aggregation.client_scoring != "none" and privacy and method.trains_weights:
        yield "aggregation.client_scoring: z-scores cannot judge changes under so much noise"
    if config.inference.num_neighbors != 1:
        yield "inference.num_neighbors: counts a bank's rows"
    if privacy and privacy.unit == "patch":
        yield "differential_privacy.unit: 'patch' adds noise to a bank's rows"
    if config.federated.sample_share < 1:
        yield "federated.sample_share: a bank can grow site by site"


def check_method(config: Config) -> None:
    """Refuse the first setting that the config's method cannot work with."""
    method = config.method
    name = config.detector
    attack = config.attack.type
    target = find_attack(attack).only if attack != "none" else ""
    require(
        not target or any(round.name == target for round in method.rounds),
        f"attack.type: {attack} falsifies {target}, which this {name} run never sends",
    )
    for setting in method.refusals():
        raise FedRobustError(f"{setting}, so this cannot work with model.detector: {name}")
    if any(round.takes_vector_rule for round in method.rounds):
        sum_rule(config.aggregation.strategy)
    if method.sends_rows:
        require(
            not config.privacy or config.privacy.unit == "patch",
            f"differential_privacy: a {name} model sends rows, and no noise on those can protect whole images",
        )
        return
    sent = "weights" if method.trains_weights else "sums"
    for setting in _settings_that_need_rows(config, method):
        raise FedRobustError(f"{setting}, and a site of a {name} model sends {sent}")
    require(
        method.keeps_own_bank or method.is_personal or not config.aggregation.keep_own_bank,
        f"aggregation.keep_own_bank: a {name} model's scores are not on the scale of a bank's distances",
    )


def substitutions(config: Config) -> Iterator[str]:
    """Where a run does otherwise than its config suggests."""
    method = config.method
    attack = config.attack.type
    asked = config.model.detector
    if not is_private_form(config.detector, asked):
        own_bank = ", which each site uses beside a bank of its own" if method.settings.own_bank_leads else ""
        yield (
            f"no bank can protect whole images, so the private model is a {config.detector} one{own_bank}; the "
            f"baselines use {asked} with no privacy (model.detector: {config.detector} compares like with like)"
        )
    if config.privacy and config.privacy.noise == "shared" and config.aggregation.strategy == ROBUST:
        yield (
            f"a secure sum hides each site's release from {ROBUST}, so one liar can undo all that the others teach; "
            "it cannot hide what a site's own bank clearly catches"
        )
    yield from method.substitutions(attack)
    if attack != "none" and not (method.shares_scores or method.sends_rows or _is_felt_in_sums(config)):
        yield (
            f"the attack {attack} changes nothing, as it falsifies rows or scores and no site sends those; "
            "model.lessons_only: false measures it where they are shared"
        )
    if method.is_personal and config.inference.expect_other_sites_parts:
        yield (
            f"with {config.detector} each site sets its threshold on its own parts, whatever "
            "inference.expect_other_sites_parts"
        )
