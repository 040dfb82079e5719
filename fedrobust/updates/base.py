"""What a shape of update provides: a round that declares it, and a collector that combines it."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.messages import Replies, Request

LEAST_SHARE = 0.009  # of a privacy budget; less would need more noise than a secure sum has room for
# The photos that a release is about. Each set has the whole privacy budget, as no photo is in two.
GOOD = "bank"
HELD_OUT = "held out"
DEFECTIVE = "defective"

UpdateShape = tuple[int, ...]


class Round(ABC):
    """One round of a method, in which every site sends an update of one shape.

    Attributes:
        name: What the coordinator asks for. Rounds of one name must be alike in all but their `share`.
        share: The part of the privacy budget that the round spends.
    """

    name: str
    share: float

    @abstractmethod
    def collector(self, aggregator: Aggregator) -> "Collector":
        """The coordinator's side of all rounds of this name."""

    @property
    def photo_sets(self) -> tuple[str, ...]:
        """The photos that an update is made from."""
        return (GOOD,)

    @property
    def stands_alone(self) -> bool:
        """Whether a site's first update depends on no shared model, and so holds for later versions too."""
        return False

    @property
    def is_kept(self) -> bool:
        """Whether the coordinator keeps each site's update, and so can combine them again without a site."""
        return self.stands_alone

    @property
    def takes_vector_rule(self) -> bool:
        """Whether the coordinator combines the updates by a rule over vectors, which not every strategy has."""
        return False

    @property
    def counts_images(self) -> bool:
        """Whether the updates only count the good images."""
        return False


class Collector(ABC):
    """Checks, screens and combines the updates of the rounds of one name.

    Attributes:
        uploads: By site, the updates that can be combined again once a site is taken out. Other shapes keep none.
        figures: What there is to log of the last combination.
    """

    def __init__(self, aggregator: Aggregator) -> None:
        self.aggregator = aggregator
        self.uploads: dict[int, np.ndarray] = {}
        self.figures: dict[str, float] = {}

    def needs_shared(self, site: int) -> bool:
        """Whether the site is to be sent the shared model with its request."""
        return True

    def most_values(self, shape: UpdateShape) -> int:
        """The size past which a reply need not be decoded."""
        return math.prod(shape)

    @abstractmethod
    def receive(self, request: Request, shape: UpdateShape, asked: list[int], replies: Replies) -> None:
        """Check the replies, and leave out the sites that fail or stand out."""

    @abstractmethod
    def combine(self) -> Any:
        """What the method's `aggregate` is given, from the sites that are still in."""
