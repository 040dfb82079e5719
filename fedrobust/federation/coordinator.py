"""The coordinator's side of a round: it asks the sites, checks and combines their updates, and publishes the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from fedrobust.bank.search import Search
from fedrobust.config.keys import Config
from fedrobust.core.limits import MAX_IMAGES_PER_SITE
from fedrobust.methods import Method
from fedrobust.models.base import Model, Shape, check_scores
from fedrobust.models.threshold import NO_THRESHOLD
from fedrobust.robustness.defences import check_sites
from fedrobust.updates import Round, Weights
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.messages import SCORES, Published, Replies, Request
from fedrobust.updates.roster import Roster
from fedrobust.updates.scores import Calibration

_MOSTLY = 0.5  # of the rounds; an honest site is outvoted now and then


@dataclass(frozen=True)
class Release:
    """What a round has made, and who is to get it.

    Attributes:
        holds: The sites of which the model can hold something.
        withheld: Why the model does not go to every site, if it does not.
    """

    published: Published
    recipients: list[int]
    holds: list[int]
    withheld: str = ""


@dataclass
class Coordinator:
    """Takes a method through its rounds. It knows nothing of any attack.

    Attributes:
        samples: The sites to ask in each round. By default all.
        model: The shared model so far.
    """

    method: Method
    aggregator: Aggregator
    calibration: Calibration = field(default_factory=Calibration)
    samples: Sequence[Sequence[int]] | None = None
    model: Model | None = None
    attempts_at_a_sum: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self.roster = self.aggregator.roster
        self.threshold = NO_THRESHOLD
        self.rounds_by_name = {round.name: round for round in self.method.rounds}
        self.collectors = {name: round.collector(self.aggregator) for name, round in self.rounds_by_name.items()}
        self._last_round = 0
        self._mixed_in = set[int]()  # the sites whose updates cannot be taken out again

    @classmethod
    def of(cls, config: Config, shape: Shape, search: Search, rows_per_image: float = 0, **others: Any) -> Self:
        """The coordinator that a config describes, for patches of that shape. `others` are further fields."""
        roster = Roster(config.federated.min_clients)
        aggregator = Aggregator(config.rule, roster, search, config.without("attack").guarantee, rows_per_image)
        calibration = Calibration(config.inference.false_alarm_rate, config.inference.anomaly_threshold)
        return cls(config.method_for(shape), aggregator, calibration, **others)

    def admit(self, sites: Iterable[int]) -> None:
        self.roster.admitted.update(sites)

    def remove(self, site: int, reason: str) -> None:
        """The site is not asked again, and the next `merge` holds nothing of it. It counts among the f."""
        self.roster.dropped[site] = reason

    def round(self, server_round: int) -> Round:
        """The method's round of that number, from 1. Any further one repeats the last."""
        rounds = self.method.rounds
        return rounds[min(server_round, len(rounds)) - 1]

    def ask(self, server_round: int) -> dict[int, Request]:
        """The round's request to each site whose turn it is."""
        round = self.round(server_round)
        sites = self._turn(server_round)
        rule = self.aggregator.rule
        check_sites(rule.strategy, len(self.roster.enrolled), self.aggregator.f)
        requests = {}
        for site in sites:
            shared = self.model if self.collectors[round.name].needs_shared(site) else None
            requests[site] = Request(round.name, server_round, shared, round.share, rule.max_rows)
        return requests

    def combine(self, server_round: int, replies: Replies) -> dict[str, float]:
        """Make the next model from the round's replies. Returns figures for the log."""
        self._last_round = server_round
        round = self.round(server_round)
        collector = self.collectors[round.name]
        request = Request(round.name, server_round, self.model, round.share)
        left_out = len(self.roster.left_out)
        collector.receive(request, self.method.update_shape(round, self.model), self._turn(server_round), replies)
        if collector.uploads or len(self.roster.left_out) > left_out:
            self.merge()  # a site that this round has left out must go from the earlier rounds too
        if not collector.uploads:
            self._aggregate(round)
            self._mixed_in.update(self.roster.active)
        return collector.figures

    def merge(self) -> None:
        """Make the model from the uploads of the sites that are still in."""
        for name, collector in self.collectors.items():
            if collector.uploads:
                self._aggregate(self.rounds_by_name[name])

    def _aggregate(self, round: Round) -> None:
        self.model = self.method.next_model(round, self.model, self.collectors[round.name].combine())
        if round.name == self.method.rounds[-1].name:
            for caution in self.method.cautions(self.model, self.aggregator.f):
                self.aggregator.note(caution)

    def ask_scores(self) -> dict[int, Request]:
        """The request for held-out scores. Those photos are in no other release, so they have a whole budget."""
        if not self.method.shares_scores:
            return {}
        if self.model and not self.method.sends_rows:
            check_scores(self.model, self.method.shape, self.aggregator.search)
        return dict.fromkeys(self.roster.active, self._request_for_scores())

    def calibrate(self, replies: Replies) -> None:
        """Set the shared model's threshold from the replies to `ask_scores`."""
        if not self.method.shares_scores:
            return
        asked = self.roster.active
        if self.aggregator.guarantee:
            self.threshold = self.calibration.from_histograms(
                self.aggregator, self._request_for_scores(), asked, replies, under_the_rule=not self.method.sends_rows
            )
        else:
            self.threshold = self.calibration.from_scores(self.aggregator, asked, replies)

    def publish(self) -> Published:
        assert self.model
        return Published(self.model, self.threshold)

    def release(self) -> Release:
        """End the round. Every site that was not dropped gets the model."""
        recipients = sorted(self.roster.admitted - self.roster.dropped.keys())
        holds = sorted(
            self._mixed_in.union(self.roster.active) if self.method.takes_stand_ins else self.roster.admitted
        )
        return Release(self.publish(), recipients, holds)

    @property
    def notes(self) -> list[str]:
        """What there is to say of the defence: where it fell short, and whose weights it mostly left out."""
        rounds = sum(isinstance(round, Weights) for round in self.method.rounds)
        outvoted = [
            f"the weights of site {self.roster.name(site)} pointed against the others', and were left out in {count} "
            f"of {rounds} rounds"
            for site, count in sorted(self.aggregator.outvoted.items())
            if count >= _MOSTLY * rounds
        ]
        return [*self.aggregator.notes, *outvoted]

    def most_values(self, request: Request) -> int:
        """The size past which a reply need not be decoded."""
        if request.statistic == SCORES:
            return MAX_IMAGES_PER_SITE
        round = self.round(request.round)
        return self.collectors[round.name].most_values(self.method.update_shape(round, self.model))

    def uploads_of(self, site: int) -> dict[str, Any]:
        """What the site has sent that can be combined again, by the name of its round."""
        return {name: each.uploads[site] for name, each in self.collectors.items() if site in each.uploads}

    def _request_for_scores(self) -> Request:
        return Request(SCORES, self._last_round, self.model)

    def _turn(self, server_round: int) -> list[int]:
        return self.roster.turn(self.samples[server_round - 1] if self.samples else None)
