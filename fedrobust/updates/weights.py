"""Updates that are changes to the weights of a trained model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedrobust.core.progress import Cancelled, log
from fedrobust.privacy import statistics
from fedrobust.robustness.defences import weights_rule
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.base import DEFECTIVE, GOOD, Collector, Round, UpdateShape
from fedrobust.updates.messages import Replies, Request

# Any two updates of this length lie at most 1 apart, which is the sensitivity that the noise is sized for.
_RELEASED_LENGTH = 0.5


@dataclass(frozen=True)
class Weights(Round):
    """A round in which each site trains, and sends its change to the shared weights as one flat vector.

    `aggregate` is given the one change that the rule makes of them: their mean, their median, and so on.

    Attributes:
        bound: The length to which privacy clips a site's whole change.
    """

    name: str = "weights"
    share: float = 1.0
    bound: float = 1.0

    def collector(self, aggregator: Aggregator) -> "WeightCollector":
        return WeightCollector(aggregator, self)

    @property
    def photo_sets(self) -> tuple[str, ...]:
        return GOOD, DEFECTIVE

    @property
    def takes_vector_rule(self) -> bool:
        return True


class WeightCollector(Collector):
    """Screens the changes by z-scores, and applies the rule to those of the sites that are left."""

    def __init__(self, aggregator: Aggregator, round: Weights) -> None:
        super().__init__(aggregator)
        self._unit = round.bound / _RELEASED_LENGTH  # of a private site's release
        self._change = np.empty(0)

    def receive(self, request: Request, shape: UpdateShape, asked: list[int], replies: Replies) -> None:
        aggregator = self.aggregator
        (length,) = shape
        received = aggregator.receive_vectors(request, length, asked, replies)
        if aggregator.guarantee:
            aggregator.record(request, received, received.total)
        aggregator.flag_outliers({site: change[None] for site, change in received.by_site.items()}, "its weights: ")

        active = set(aggregator.active_sites())
        sites = [site for site in received.sites if site in active]
        if received.by_site:
            rule_name = weights_rule(aggregator.rule.strategy)
            change = aggregator.typical(rule_name, {site: received.by_site[site] for site in sites})
        else:
            change = received.total / len(sites)
        self._change = self._unit * change if aggregator.guarantee else change
        self.figures = {"sites": len(sites), "length-of-change": float(np.linalg.norm(self._change))}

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
