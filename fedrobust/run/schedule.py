"""Which sites are asked in each round, and whether the rule can work with that many."""

from dataclasses import dataclass

from fedrobust.config import Config
from fedrobust.data.partition import sampled
from fedrobust.errors import require
from fedrobust.robustness.defences import check_sites, find_defence
from fedrobust.robustness.quorum import default_f


@dataclass(frozen=True)
class Schedule:
    enrolled: int
    rounds: list[list[int]] | None  # None: every site, every round
    heard: int  # sites that are asked at least once
    f: int

    @classmethod
    def of(cls, config: Config, sites: list[int]) -> "Schedule":
        federated, strategy, asked = config.federated, config.aggregation.strategy, config.aggregation.num_byzantine
        rounds, each = None, len(sites)
        if federated.sample_share < 1:
            require(not config.privacy, "federated.sample_share: a private run's noise is sized for all its sites")
            rounds = sampled(sites, federated.sample_share, federated.num_rounds, config.seed)
            each = len(rounds[0])
        least = federated.min_clients or 0
        require(least <= each, f"federated.min_clients: {least} is more than the {each} sites of a round")
        check_sites(strategy, each, default_f(each) if asked is None else asked)
        turns = each * federated.num_rounds
        require(
            turns <= len(sites) or config.privacy or not find_defence(strategy).one_round,
            f"federated.num_rounds: {strategy} takes one round from each site, because in later ones it would send "
            "only what the others lack, which no quorum could confirm",
        )
        heard = min(turns, len(sites))
        return cls(len(sites), rounds, heard, default_f(heard) if asked is None else asked)
