"""Updates that are changes to the weights of a trained model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedrobust.core.progress import Cancelled, log
from fedrobust.privacy import statistics
from fedrobust.robustness.defences import ROBUST, weights_rule
from fedrobust.robustness.weight_filter import are_opposed, clipped_mean
from fedrobust.updates.aggregator import Aggregator, Received
from fedrobust.updates.base import DEFECTIVE, GOOD, Collector, Round, UpdateShape
from fedrobust.updates.messages import Replies, Request, RoundTranscript

WEIGHTS = "weights"
# Any two updates of this length lie at most 1 apart, which is the sensitivity that the noise is sized for.
_RELEASED_LENGTH = 0.5


@dataclass(frozen=True)
class Weights(Round):
    """A round in which each site trains, and sends its change to the shared weights as one flat vector.

    `aggregate` is given the one change that the rule makes of them: their mean, their median, and so on.

    Attributes:
        bound: The length to which privacy clips a site's whole change.
        momentum: The share of the last round's change that is added to this one's (FedAvgM; Hsu et al., 2019).
    """

    name: str = WEIGHTS
    share: float = 1.0
    bound: float = 1.0
    momentum: float = 0.0

    def collector(self, aggregator: Aggregator) -> "WeightCollector":
        return WeightCollector(aggregator, self)

    @property
    def photo_sets(self) -> tuple[str, ...]:
        return GOOD, DEFECTIVE

    @property
    def takes_vector_rule(self) -> bool:
        return True


class WeightCollector(Collector):
    """Screens the changes by z-scores, and applies the rule to those of the sites that are left.

    A change of zero is that of a site which is away or cannot train, and does not count.
    """

    def __init__(self, aggregator: Aggregator, round: Weights) -> None:
        super().__init__(aggregator)
        self._unit = round.bound / _RELEASED_LENGTH  # of a private site's release
        self._momentum = round.momentum
        self._change = np.zeros((), np.float32)
        self._sent: dict[int, np.ndarray] = {}

    def receive(self, request: Request, shape: UpdateShape, asked: list[int], replies: Replies) -> None:
        aggregator = self.aggregator
        (length,) = shape
        received = aggregator.receive_vectors(request, length, asked, replies)
        self._record(request, received)
        changes = {site: change for site, change in received.by_site.items() if change.any()}
        aggregator.flag_outliers({site: change[None] for site, change in changes.items()}, "its weights: ")

        active = set(aggregator.active_sites())
        sites = [site for site in received.sites if site in active]
        if received.by_site:
            change = self._by_the_rule({site: changes[site] for site in sites if site in changes}, length)
        else:
            change = received.total / len(sites)
        self._change = self._momentum * self._change + (self._unit * change if aggregator.guarantee else change)
        self.figures = {"sites": len(sites), "length-of-change": float(np.linalg.norm(self._change))}

    def _record(self, request: Request, received: Received) -> None:
        """Each noisy round enters the transcript. Exact ones would fill the memory, and enter as one sum."""
        aggregator = self.aggregator
        if aggregator.guarantee:
            aggregator.record(request, received, received.total)
            return
        self._sent |= {site: self._sent.get(site, 0) + change for site, change in received.by_site.items()}
        others = [each for each in aggregator.transcript if each.request.statistic != request.statistic]
        total = np.sum(list(self._sent.values()), 0)
        aggregator.transcript = [*others, RoundTranscript(request, total, 0.0, self._sent)]

    def _by_the_rule(self, changes: dict[int, np.ndarray], length: int) -> np.ndarray:
        aggregator = self.aggregator
        if not changes:
            return np.zeros(length, np.float32)
        rule_name = weights_rule(aggregator.rule.strategy)
        if rule_name != ROBUST:
            return aggregator.typical(rule_name, changes)
        stack = np.array(list(changes.values()))
        is_opposed = are_opposed(stack, aggregator.f)
        aggregator.outvoted.update(site for site, opposed in zip(changes, is_opposed, strict=True) if opposed)
        return clipped_mean(stack, ~is_opposed)

    def combine(self) -> np.ndarray:
        return self._change


def bounded_change(train: Callable[[], np.ndarray], length: int, bound: float) -> np.ndarray:
    """The change that a private site adds noise to. It is clipped whole, so training may use the photos in any way.

    Training can be made to fail on one chosen photo. The change is then zero, and the site still answers.
    """
    try:
        with np.errstate(all="ignore"):
            return _RELEASED_LENGTH * statistics.clipped(np.reshape(train(), length) / bound)
    except Cancelled:
        raise
    except Exception as error:
        log.warning("training failed, so this release holds only noise: %s", error)
        return np.zeros(length)
