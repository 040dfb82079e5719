"""The coordinator of a federation that goes on from round to round, in which sites can be away and it can be killed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from fedrobust.core.errors import require
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.stored_updates import Exchange, Journal, KeptRelease, Releases, Trained, Uploads
from fedrobust.updates import Round, Sums, Weights
from fedrobust.updates.messages import SCORES, Replies, Request, SecureSum, Update

OFFLINE = "is offline"
_LEAST_SHARE_OF_IMAGES = 0.5


def taking_part(members: Collection[str], away: Collection[str], uploads: Uploads, needed: int | None) -> list[str]:
    """The members that are there, or whose last upload can stand in. By default most members are `needed`."""
    names = [name for name in members if name not in away or uploads.of(name)]
    needed = needed or len(members) // 2 + 1
    require(
        len(names) >= needed,
        f"only {len(names)} of {len(members)} sites can take part, and {needed} are needed "
        f"(federated.min_clients); missing: {', '.join(sorted({*members} - {*names})) or 'none'}",
    )
    return names


@dataclass(frozen=True)
class Standing:
    """The version that the sites have now.

    Attributes:
        noisy_images: The good images that it was made from, if it is private and holds only members.
        served: The sites that have been sent any version.
        trained: Its weights, if training may go on from them.
    """

    noisy_images: float | None = None
    served: Collection[str] = ()
    trained: Trained | None = None


@dataclass(kw_only=True)
class LastingCoordinator(Coordinator):
    """The coordinator of one version, whose sites are numbered as their `names` are.

    Attributes:
        absent: Why each site that is not asked any more is away.
        start: The weights that its training goes on from, or None where it starts from zero.
    """

    names: Sequence[str]
    version: int
    uploads: Uploads
    releases: Releases
    journal: Journal
    standing: Standing = field(default_factory=Standing)
    absent: dict[int, str] = field(default_factory=dict)
    start: Trained | None = field(default=None, init=False)
    _earlier_teachers: set[str] = field(default_factory=set, init=False)
    attempts_at_a_sum: ClassVar[int] = 3  # a site that was killed has lost its keys, but not its noisy answer

    def __post_init__(self) -> None:
        self._can_resume = self.method.reports_changes
        if self._can_resume:
            self._go_on_from(self.journal.start(self.standing.trained))
        super().__post_init__()
        self.roster.names = self.names
        self._mixed_in.update(map(self.names.index, self.start.holds if self.start else ()))

    def _go_on_from(self, trained: Trained | None) -> None:
        if not trained or not set(trained.holds) <= set(self.names):
            return
        resumed = self.method.resumed(self.method.load(trained.arrays), has_news=not trained.are_current)
        if resumed:
            self.method, self.model = resumed
            self.start = trained

    def trained_since(self, version: int, release: Release) -> int | None:
        """The version in which the release's weights started from zero. None if no later one may go on from them."""
        distrusted = self.roster.left_out.keys() - self.absent.keys()
        if not self._can_resume or distrusted.intersection(release.holds):
            return None
        return self.start.since if self.start else version

    def ask(self, server_round: int) -> dict[int, Request]:
        return self._unanswered(str(server_round), super().ask(server_round))

    def combine(self, server_round: int, replies: Replies) -> dict[str, float]:
        statistic = self.round(server_round).name
        completed = self._completed(str(server_round), statistic, self._turn(server_round), replies)
        return super().combine(server_round, completed)

    def _aggregate(self, round: Round) -> None:
        """A private site releases each defect once, so this version's release is added to all earlier ones."""
        super()._aggregate(round)
        if not (self.method.adds_up_releases and self.aggregator.guarantee):
            return
        sums = self.collectors[round.name].combine()
        names = [self.names[site] for site in sums.sites]
        self.releases.keep(self.version, KeptRelease(names, sums.rows, sums.noise_std))
        kept = self.releases.all()
        self._earlier_teachers = {name for each in kept for name in each.names}
        everyone = [*self.names, *sorted(self._earlier_teachers.difference(self.names))]
        numbered = (Sums(each.rows, list(map(everyone.index, each.names)), each.noise_std) for each in kept)
        latest = self.model
        self.model = self.method.added_up([self.method.next_model(round, None, each) for each in numbered])
        self.aggregator.note(self.method.news(latest, self.model))

    def names_held(self, release: Release) -> list[str]:
        """The sites of which the model can hold something, with those that are away but released earlier."""
        present = [self.names[site] for site in release.holds]
        return [*present, *sorted(self._earlier_teachers.difference(present))]

    def ask_scores(self) -> dict[int, Request]:
        return self._unanswered(SCORES, super().ask_scores())

    def calibrate(self, replies: Replies) -> None:
        if self.method.shares_scores:
            super().calibrate(self._completed(SCORES, SCORES, self.roster.active, replies))

    def release(self) -> Release:
        """End the round, and keep its uploads. A private model of few images goes only to sites that have none."""
        self._keep_uploads()
        release = super().release()
        present = [site for site in release.recipients if site not in self.absent]
        now = self.noisy_images
        before = self.standing.noisy_images
        # No gate can see that such a model lacks what the others' spent images gave.
        if now is None or before is None or now >= _LEAST_SHARE_OF_IMAGES * before:
            return replace(release, recipients=present)
        return replace(
            release,
            recipients=[site for site in present if self.names[site] not in self.standing.served],
            withheld=(
                f"only about {max(0, now):.0f} good images had budget left, against {before:.0f} in the "
                "version that stands, so this one goes only to sites that have none"
            ),
        )

    @property
    def noisy_images(self) -> float | None:
        """How many good images a private round is made from, as far as the noise lets anyone know."""
        if not self.aggregator.guarantee:
            return None
        for seen in self.aggregator.transcript:
            if seen.request.statistic != SCORES and self.round(seen.request.round).counts_images:
                return float(seen.total.sum())
        return None

    def _keep_uploads(self) -> None:
        if not self.method.takes_stand_ins:
            return
        for site, name in enumerate(self.names):
            if site in self.roster.left_out:
                self.uploads.forget(name)
            else:
                self.uploads.keep(name, self.roster.counts[site], self.uploads_of(site))

    def _unanswered(self, exchange: str, requests: dict[int, Request]) -> dict[int, Request]:
        if self.journal.has(exchange):
            return {}
        return {site: request for site, request in requests.items() if site not in self.absent}

    def _stand_in(self, site: int, statistic: str) -> Update | None:
        """The update that is used in place of an absent site's."""
        if statistic == SCORES:
            return None if self.aggregator.guarantee else Update(np.empty(0))
        uploads = self.uploads.of(self.names[site]) if self.method.takes_stand_ins else {}
        if uploads and isinstance(self.rounds_by_name[statistic], Weights):
            return Update(np.zeros(self.method.num_weights, np.float32))
        return uploads.get(statistic)

    def _completed(self, exchange: str, statistic: str, asked: list[int], replies: Replies) -> Replies:
        """The exchange's replies as the journal has them, with stand-ins for the sites that gave none."""
        if not self.journal.has(exchange):
            self.journal.write(exchange, self._with_stand_ins(statistic, asked, replies))
        updates, absent = self.journal.read(exchange)
        self.absent |= absent
        if isinstance(updates, SecureSum):
            return updates
        reasons: dict[int, Update | str] = {site: self.absent[site] for site in asked if site in self.absent}
        return reasons | updates

    def _with_stand_ins(self, statistic: str, asked: list[int], replies: Replies) -> Exchange:
        if isinstance(replies, SecureSum):
            return Exchange(replies, self.absent)
        updates = {}
        for site in asked:
            reply = replies.get(site, "did not answer in time")
            if isinstance(reply, str):
                self.absent.setdefault(site, reply)
            update = self._stand_in(site, statistic) if isinstance(reply, str) else reply
            if update:
                updates[site] = update
        return Exchange(updates, self.absent)
