"""Updates that are sums of one vector for each image."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedrobust.core.progress import Cancelled, log
from fedrobust.data.images import Photo
from fedrobust.privacy import statistics
from fedrobust.robustness.defences import sum_rule
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.base import DEFECTIVE, GOOD, Collector, Round, UpdateShape
from fedrobust.updates.messages import Replies, Request


@dataclass(frozen=True)
class PerImageVectors(Round):
    """A round in which each site sends the sum of its images' vectors. `aggregate` is given `Sums`.

    Attributes:
        bound: The length to which privacy clips each image's vector.
        of_defects: The sum is over the defective images, and not the good ones.
        kept_apart: Each site's sum is handed on as it is, and the method applies the rule itself.
        uses_shared: The vectors depend on the shared model of the round before.
        is_screened: Z-scores may judge a site by its sum.
        is_count: Each image adds 1, so the round only counts them.
    """

    name: str
    share: float = 1.0
    bound: float = 1.0
    of_defects: bool = False
    kept_apart: bool = False
    uses_shared: bool = True
    is_screened: bool = True
    is_count: bool = False

    def collector(self, aggregator: Aggregator) -> "VectorCollector":
        return VectorCollector(aggregator, self)

    @property
    def photo_sets(self) -> tuple[str, ...]:
        return (DEFECTIVE,) if self.of_defects else (GOOD,)

    @property
    def stands_alone(self) -> bool:
        return self.kept_apart and not self.uses_shared

    @property
    def is_kept(self) -> bool:
        return self.kept_apart

    @property
    def takes_vector_rule(self) -> bool:
        return not self.kept_apart

    @property
    def counts_images(self) -> bool:
        return self.is_count


@dataclass(frozen=True)
class Sums:
    """The sums of one round.

    Attributes:
        rows: One sum for all `sites`; or, where they are kept apart and no secure sum hides them, one for each.
        noise_std: The deviation of the noise in each value of a row.
    """

    rows: np.ndarray
    sites: list[int]
    noise_std: float = 0.0

    @property
    def total(self) -> np.ndarray:
        return np.asarray(self.rows.sum(0))


class VectorCollector(Collector):
    """Adds the sites' sums up, under a rule if one is set. Exact sums that are kept apart can be combined again."""

    def __init__(self, aggregator: Aggregator, round: PerImageVectors) -> None:
        super().__init__(aggregator)
        self._round = round
        self._sums: Sums | None = None

    def needs_shared(self, site: int) -> bool:
        return self._round.uses_shared

    def receive(self, request: Request, shape: UpdateShape, asked: list[int], replies: Replies) -> None:
        aggregator = self.aggregator
        received = aggregator.receive_vectors(request, math.prod(shape), asked, replies)
        if self._round.is_screened and not self._round.is_count:
            received = aggregator.screened(request, received)
        total = received.total
        if self._round.takes_vector_rule and received.by_site:
            rule_name = sum_rule(aggregator.rule.strategy)
            total = len(received.sites) * aggregator.typical(rule_name, received.by_site) if rule_name else total
        noise_std = aggregator.record(request, received, total).noise_std

        if self._round.kept_apart and not aggregator.guarantee:
            self.uploads = {site: vector.reshape(shape) for site, vector in received.by_site.items()}
            return
        are_apart = self._round.kept_apart and received.by_site
        rows = np.array(list(received.by_site.values())) if are_apart else total[None]
        bound = self._round.bound
        self._sums = Sums(bound * rows.reshape(-1, *shape), received.sites, bound * noise_std / math.sqrt(len(rows)))
        self.figures = {"sites": len(received.sites), "share": request.share, "noise-std": noise_std}

    def combine(self) -> Sums:
        if self._sums:
            return self._sums
        sites = [site for site in self.aggregator.active_sites() if site in self.uploads]
        self.figures = {"sites": len(sites)}
        return Sums(self._round.bound * np.array([self.uploads[site] for site in sites]), sites)


def bounded_sum(
    vector_of: Callable[[Photo], np.ndarray], shape: UpdateShape, photos: Sequence[Photo], by_group: bool
) -> np.ndarray:
    """The sum that a private site adds noise to. One photo, or `by_group` one group, moves it by at most 1.

    A model can be made to fail on one chosen photo. That photo then adds nothing, and the site still answers.
    """

    def clipped(photo: Photo) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                return statistics.clipped(vector_of(photo).reshape(shape))
        except Cancelled:
            raise
        except Exception as error:
            log.warning("%s: adds nothing to this release: %s", photo.path, error)
            return np.zeros(shape)

    units = defaultdict(list)
    for position, photo in enumerate(photos):
        units[photo.group if by_group else str(position)].append(photo)
    return sum((statistics.bounded(map(clipped, unit)) for unit in units.values()), np.zeros(shape))
