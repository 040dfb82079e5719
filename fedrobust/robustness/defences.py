"""The table of merging rules. A new one is a function and a line here, or a plug-in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core import plugins
from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.models import merge
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.robustness import quorum, vector_rules

ROBUST = "robust"


@dataclass(frozen=True)
class Rule:
    """How updates are combined: the `aggregation` section of a config, as the maths needs it.

    Attributes:
        strategy: A name in `DEFENCES`, or `package.module:function`.
        zscore_threshold: The z-score at which a site is left out, or None for no screening.
        num_byzantine: The lying sites to withstand, or None for just under a third of all.
    """

    strategy: str = "federated_coreset"
    params: Mapping[str, Any] = field(default_factory=dict)
    bank_size: int = 10_000
    num_byzantine: int | None = None
    zscore_threshold: float | None = None
    nearest_neighbor_mixing: bool = False
    weighted_by_samples: bool = True
    oversample_factor: float = 2.0
    seed: int = 42

    @property
    def max_rows(self) -> int:
        """The largest upload in one round. No rule could use more from one site."""
        return math.ceil(self.bank_size * self.oversample_factor)

    @property
    def is_defended(self) -> bool:
        return self.zscore_threshold is not None or find_defence(self.strategy).sites_needed is not None

    def f(self, sites: int) -> int:
        """The number of liars to withstand among that many sites."""
        return quorum.liars_withstood(sites, self.num_byzantine)


@dataclass(frozen=True)
class RuleInputs:
    """What a rule may ask for by naming a parameter after it. Nothing here tells of an attack."""

    sites: Sequence[int]  # whose each bank is
    weights: Sequence[float]  # the image counts that the sites claim, or ones
    f: int
    enrolled: int  # sites that were asked, whether or not they are still in
    bank_size: int
    seed: int
    search: Search
    latest: Sequence[np.ndarray] = ()  # the rows of this round alone
    previous: MemoryBank | None = None  # the shared bank of the round before
    weighted_by_samples: bool = True
    oversample_factor: float = 2.0

    @property
    def device(self) -> str:
        return self.search.device


@dataclass(frozen=True)
class Defence:
    function: plugins.Function
    aligned: bool = False  # takes a stack of matched rows, not the banks
    sites_needed: Callable[[int], int] | None = None  # for f attackers; None: it withstands none
    one_round: bool = False  # later rounds upload only what others lack, which no quorum could confirm
    own_bank: bool = False
    blends: bool = False  # a row of its bank can mix several sites' rows, as under every aligned rule
    is_plugin: bool = False  # gives plain rows, where the built-in ones give a `MemoryBank`


def _majority(f: int) -> int:
    return 2 * f + 1


DEFENCES = {
    "federated_coreset": Defence(merge.federated_coreset),
    "simple_concatenate": Defence(merge.simple_concatenate),
    "diversity_preserving": Defence(merge.diversity_preserving),
    "kmeans": Defence(merge.kmeans, blends=True),
    "fedavg": Defence(vector_rules.mean, True),
    "coordinate_median": Defence(vector_rules.coordinate_median, True, _majority),
    "trimmed_mean": Defence(vector_rules.trimmed_mean, True, _majority),
    "krum": Defence(vector_rules.krum, True, lambda f: 2 * f + 3),
    "multi_krum": Defence(vector_rules.multi_krum, True, lambda f: 2 * f + 3),
    "bulyan": Defence(vector_rules.bulyan, True, lambda f: 4 * f + 3),
    "geometric_median": Defence(vector_rules.geometric_median, True, _majority),
    "centered_clipping": Defence(vector_rules.centered_clipping, True, _majority),
    "quorum": Defence(quorum.quorum, False, lambda f: max(2, _majority(f)), one_round=True),
    "quorum_scoring": Defence(quorum.quorum_scoring, False, _majority, one_round=True),
    ROBUST: Defence(quorum.robust, False, _majority, one_round=True, own_bank=True),
}


def find_defence(name: str) -> Defence:
    if ":" in name:
        return Defence(plugins.import_function(name), sites_needed=_majority, is_plugin=True)
    require(name in DEFENCES, unknown("strategy", name, [*DEFENCES, "package.module:function"]))
    return DEFENCES[name]


def sum_rule(name: str) -> str | None:
    """The rule that combines sites' sums; None where they are simply added."""
    if name == ROBUST:
        return "trimmed_mean"
    defence = find_defence(name)
    require(
        defence.aligned or not defence.sites_needed,
        f"aggregation.strategy: {name} works on banks, and this kind of model sends sums; "
        "use robust, or a rule over aligned rows such as trimmed_mean",
    )
    return name if defence.sites_needed else None


def weights_rule(name: str) -> str:
    """The rule that combines sites' weights. `robust` stands for the quorums, and the mean for any other merge."""
    if find_defence(name).one_round:
        return ROBUST
    return sum_rule(name) or "fedavg"


def traceable_rule(name: str) -> str:
    """The rule that merges banks in place of this one, where no row may blend those of several sites."""
    defence = find_defence(name)
    if not (defence.aligned or defence.blends):
        return name
    return ROBUST if defence.sites_needed else "simple_concatenate"


def check_sites(name: str, sites: int, f: int) -> None:
    needed = find_defence(name).sites_needed
    if needed and sites < needed(f):
        raise FedRobustError(
            f"aggregation.strategy: {name} needs at least {needed(f)} sites to withstand f = {f} "
            f"(aggregation.num_byzantine), and there are {sites}: with no honest majority, "
            "a liar cannot be told from an unusual site"
        )


def _affordable(name: str, inputs: RuleInputs) -> RuleInputs:
    """Sites that were dropped or flagged count among the f, where the rule would otherwise be short."""
    defence = find_defence(name)
    f = inputs.f
    present = len(inputs.sites)
    if defence.function in (quorum.quorum_scoring, quorum.robust):  # an absent site is simply infinitely far
        return inputs
    while (
        defence.sites_needed and present < defence.sites_needed(f) and f > max(0, inputs.f - inputs.enrolled + present)
    ):
        f -= 1
    check_sites(name, present, f)
    return replace(inputs, f=f)


def lowered_f(name: str, inputs: RuleInputs) -> str:
    left = _affordable(name, inputs).f
    note = f"sites that were left out count among the f = {inputs.f}, so {name} withstands {left} more"
    return note * (left < inputs.f)


def vector_rule(
    name: str, inputs: RuleInputs, params: Mapping[str, Any], mixing: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """An aligned rule, as a function of the `[sites, anchors, d]` stack alone."""
    inputs = _affordable(name, inputs)
    function = find_defence(name).function

    def rule(stack: np.ndarray) -> np.ndarray:
        stack = vector_rules.mix_neighbours(stack, inputs.f) if mixing else stack
        return plugins.call(function, stack, inputs, params)

    return rule


def merge_banks(
    name: str, banks: Sequence[np.ndarray], inputs: RuleInputs, params: Mapping[str, Any], mixing: bool = False
) -> MemoryBank:
    defence = find_defence(name)
    if defence.aligned:
        rule = vector_rule(name, inputs, params, mixing)
        return MemoryBank.of(merge.merge_aligned(banks, rule, inputs.bank_size, inputs.seed, inputs.search))
    result = plugins.call(defence.function, list(banks), _affordable(name, inputs), params)
    rows = np.asarray(result) if defence.is_plugin else result.rows
    require(
        rows.shape[1:] == banks[0].shape[1:] and len(rows) and np.isfinite(rows).all(),
        f"aggregation.strategy: {name} must return finite rows of shape [n, {banks[0].shape[1]}], "
        f"not an array of shape {list(rows.shape)}",
    )
    bank: MemoryBank = MemoryBank.of(rows) if defence.is_plugin else result
    if bank.quorum is not None:
        return bank
    return bank.take(merge.spread(bank.rows, inputs.bank_size, inputs.seed, inputs.device))
