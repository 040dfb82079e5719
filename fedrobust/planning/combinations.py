"""Which settings a kind of model can work with, and what stands in for those that it cannot."""

from collections.abc import Iterator

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.models.base import LESSONS
from fedrobust.models.kinds import GAUSSIAN
from fedrobust.robustness.attacks import find_attack
from fedrobust.robustness.defences import sum_rule
from fedrobust.robustness.lesson_rules import ROBUST, SUM, bank_rule, lesson_rule


def _check_lessons(config: Config) -> None:
    federated, privacy = config.federated, config.privacy
    refused = {
        "federated.sample_share: every site must be asked for its lesson": federated.sample_share < 1,
        "federated.num_rounds: a site sends its rows and its lesson once": federated.num_rounds > 1 and not privacy,
        "inference.num_neighbors: a site's bank scores the nearest row": config.inference.num_neighbors != 1,
    }
    for setting, given in refused.items():
        require(not given, f"{setting}, so this cannot work with model.detector: {LESSONS}")


def check_kind(config: Config) -> None:
    if config.attack.type != "none" and (target := find_attack(config.attack.type).only):
        covariance = config.detector == GAUSSIAN or (config.lessons and config.privacy)
        require(
            config.lessons if target == LESSONS else covariance,
            f"attack.type: {config.attack.type} falsifies {target}, which this {config.detector} run never sends",
        )
    if config.lessons:
        _check_lessons(config)
    if config.sends_rows or (config.model.lessons_only and not config.privacy):
        return
    aggregation, attack, privacy = config.aggregation, config.attack.type, config.privacy
    sum_rule(aggregation.strategy)
    needing_rows = {
        "aggregation.client_scoring: z-scores describe banks": aggregation.client_scoring != "none",
        f"attack.type: {attack} needs a bank": attack != "none"
        and not config.model.lessons_only
        and not (find_attack(attack).on_sums or find_attack(attack).on_scores),
        "inference.num_neighbors: counts a bank's rows": config.inference.num_neighbors != 1,
        "differential_privacy.unit: 'patch' adds noise to a bank's rows": privacy and privacy.unit == "patch",
        "federated.sample_share: a bank can grow site by site": config.federated.sample_share < 1,
    }
    for setting, given in needing_rows.items():
        require(not given, f"{setting}, and a site of a {config.detector} model sends sums")
    require(
        config.own_bank or config.lessons or not aggregation.keep_own_bank,
        f"aggregation.keep_own_bank: a {config.detector} model's scores are not on the scale of a bank's distances",
    )


def rule_in_effect(config: Config) -> str:
    strategy = config.aggregation.strategy
    if config.lessons:
        return lesson_rule(strategy)
    return strategy if config.sends_rows else sum_rule(strategy) or "sum"


def _lesson_substitutions(config: Config) -> Iterator[str]:
    aggregation, attack = config.aggregation, config.attack.type
    strategy = aggregation.strategy
    if lesson_rule(strategy) == ROBUST != strategy:
        yield f"{strategy} works on banks, so the lessons are pooled by {ROBUST}"
    if config.sends_rows and bank_rule(strategy) != strategy:
        yield f"{strategy} pools the lessons, but the rows must stay apart, so they are merged by {bank_rule(strategy)}"
    if aggregation.nearest_neighbor_mixing and lesson_rule(strategy) == SUM:
        yield f"{strategy} adds the lessons up, so aggregation.nearest_neighbor_mixing does nothing"
    if config.model.lessons_only and attack != "none" and not find_attack(attack).on_sums:
        yield (
            f"the attack {attack} changes nothing, as it falsifies rows or scores and no site sends those; "
            "model.lessons_only: false measures it where they are shared"
        )
    elif config.model.lessons_only and not config.privacy and attack in ("plant_defects", "mislabelled"):
        yield (
            f"the attack {attack} spoils the attackers' own banks, and reaches other sites only through their lessons; "
            "model.lessons_only: false measures it where rows are shared"
        )


def substitutions(config: Config) -> Iterator[str]:
    if config.lessons:
        yield from _lesson_substitutions(config)
    if config.detector != config.model.detector:
        yield (
            f"no bank can protect whole images, so the private model is a {config.detector} one; the baselines are "
            f"{config.model.detector} (model.detector: {config.detector} compares like with like)"
        )
    if config.lessons and config.inference.expect_other_sites_parts:
        yield "with lessons each site sets its threshold on its own parts, whatever inference.expect_other_sites_parts"
    if config.aggregation.strategy == "robust" and config.lessons and config.privacy:
        yield "robust works on banks and lessons, so the private covariances are combined by trimmed_mean"
    elif config.aggregation.strategy == "robust" and not (config.sends_rows or config.lessons):
        yield (
            f"robust works on banks, so these sums are combined by {rule_in_effect(config)}, with "
            f"{'' if config.own_bank else 'no own bank and '}no certificate"
        )
