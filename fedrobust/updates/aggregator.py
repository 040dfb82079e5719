"""What the coordinator combines every shape of update with: its rule, its z-scores and its roster."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.privacy.guarantee import PrivacyGuarantee
from fedrobust.robustness import ClientScore, ZScoreDetector
from fedrobust.robustness.defences import Rule, RuleInputs, lowered_f, vector_rule
from fedrobust.updates.checks import claimed_images, finite_floats
from fedrobust.updates.messages import Replies, Request, RoundTranscript, SecureSum, Update
from fedrobust.updates.roster import Roster

_MAX_TIMES_MEDIAN = 100
_NOISE_DEVIATIONS = 2.5  # of one value, by which the length of pure noise almost never exceeds its mean
_MOST_NOISY_LENGTH = 20  # times the median


@dataclass(frozen=True)
class Received:
    """The flat vectors of one round that have passed the checks. `by_site` is empty under a secure sum."""

    sites: list[int]
    by_site: dict[int, np.ndarray]
    total: np.ndarray


@dataclass
class Aggregator:
    """Applies a rule to the updates of a roster's sites, and keeps what there is to report of that.

    Attributes:
        guarantee_for: Gives the privacy guarantee for a number of sites, or None in a run without privacy.
        rows_per_image: Rows that a site should send for each image it claims, to check that claim.
        outvoted: For each site, the rounds in which its change to the weights was left out as opposed to the others'.
        notes: Where a defence withstands fewer liars than f.
    """

    rule: Rule
    roster: Roster
    search: Search
    guarantee_for: Callable[[int], PrivacyGuarantee | None] = lambda sites: None
    rows_per_image: float = 0
    transcript: list[RoundTranscript] = field(default_factory=list)
    client_scores: dict[int, ClientScore] = field(default_factory=dict)
    outvoted: Counter[int] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def f(self) -> int:
        return self.rule.f(len(self.roster.enrolled))

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        return self.guarantee_for(len(self.roster.admitted))

    def note(self, note: str) -> None:
        if note and note not in self.notes:
            self.notes.append(note)
            log.warning("%s", note)

    def inputs(self, sites: Sequence[int]) -> RuleInputs:
        """What a rule may ask to know of these sites."""
        counts = [self.roster.counts.get(site, 1) for site in sites]
        # A count far above the others is cut down, and drops nobody: one liar could make an honest count look so.
        most = _MAX_TIMES_MEDIAN * statistics.median(counts) if self.rule.weighted_by_samples else 1
        return RuleInputs(
            sites=sites,
            weights=[min(count, most) for count in counts],
            f=self.f,
            enrolled=len(self.roster.enrolled),
            bank_size=self.rule.bank_size,
            seed=self.rule.seed,
            search=self.search,
            weighted_by_samples=self.rule.weighted_by_samples,
            oversample_factor=self.rule.oversample_factor,
        )

    def active_sites(self) -> list[int]:
        require(self.roster.active, "every site was dropped or flagged, so there is nothing to combine")
        return self.roster.active

    def receive_vectors(self, request: Request, length: int, asked: list[int], replies: Replies) -> Received:
        """Check the sites' flat vectors, and drop each site that sent none of that length."""
        if isinstance(replies, SecureSum):
            for site in sorted(set(self.roster.active) - set(replies.sites)):
                self.roster.drop(site, f"was missing from the secure sum of round {request.round}")
            return Received(replies.sites, {}, replies.total)

        def check(site: int, update: Update) -> np.ndarray:
            count = 1 if self.guarantee else self.roster.counts.get(site) or claimed_images(update)
            vector = finite_floats(update.values, "a sum")
            require(vector.shape == (length,), f"sent a sum of shape {list(vector.shape)}, not [{length}]")
            self.roster.counts[site] = count
            return vector

        by_site = self.roster.accept(asked, replies, check)
        return Received(list(by_site), by_site, np.sum(list(by_site.values()), 0))

    def screened(self, request: Request, received: Received) -> Received:
        """The sums that z-scores leave in. A site with many images has a long one, so directions decide."""
        if self.rule.zscore_threshold is None or not received.by_site:
            return received
        noise_std = self.guarantee.site_std(request.share, len(received.total)) if self.guarantee else 0.0
        most_by_noise = noise_std * (math.sqrt(len(received.total)) + _NOISE_DEVIATIONS)
        lengths = {site: float(np.linalg.norm(vector)) for site, vector in received.by_site.items()}
        # Noise alone has no direction to be blamed for, but it counts in what is usual.
        directions = {site: unit_rows(received.by_site[site])[None] for site, length in lengths.items() if length}
        blameless = {site for site, length in lengths.items() if length <= most_by_noise}
        self.flag_outliers(directions, f"the direction of its {request.statistic}: ", blameless)
        if noise_std:  # scaled-up noise would drown the others, and its direction is as usual as theirs
            usual = statistics.median(lengths.values())
            for site in (site for site, length in lengths.items() if length > _MOST_NOISY_LENGTH * usual):
                self._flag(
                    site, f"the length of its {request.statistic} is {lengths[site] / usual:.0f} times the median"
                )
        kept = {site: vector for site, vector in received.by_site.items() if site in self.active_sites()}
        return Received(list(kept), kept, np.sum(list(kept.values()), 0))

    def typical(self, rule_name: str, by_site: Mapping[int, np.ndarray]) -> np.ndarray:
        """The one vector that a rule, such as the mean or the median, makes of the sites'."""
        inputs = self.inputs(list(by_site))
        self.note(lowered_f(rule_name, inputs))
        rule = vector_rule(rule_name, inputs, self.rule.params, self.rule.nearest_neighbor_mixing)
        stack = np.array(list(by_site.values()))
        return rule(stack[:, None])[0]

    def record(self, request: Request, received: Received, total: np.ndarray) -> RoundTranscript:
        """Add a sum to the transcript, with the noise that it holds."""
        noise_std = 0.0
        if self.guarantee:
            noise_std = self.guarantee.site_std(request.share, len(total)) * math.sqrt(len(received.sites))
        self.transcript.append(RoundTranscript(request, total, noise_std, received.by_site))
        return self.transcript[-1]

    def flag_outliers(self, banks: Mapping[int, np.ndarray], about: str = "", blameless: Collection[int] = ()) -> None:
        """Leave out the sites whose rows z-scores find unlike the others'. `about` starts each reason."""
        if self.rule.zscore_threshold is None or not banks:
            return
        detector = ZScoreDetector(
            self.rule.zscore_threshold, num_byzantine=self.f, seed=self.rule.seed, search=self.search
        )
        for site, score in zip(banks, detector.score_clients(list(banks.values())), strict=True):
            if site in blameless:
                continue
            if not about or score.is_outlier or site not in self.client_scores:
                self.client_scores[site] = score
            if score.is_outlier:
                self._flag(site, about + score.reason)

    def _flag(self, site: int, reason: str) -> None:
        self.roster.flagged[site] = reason
        log.warning("site %s is flagged and left out: %s", self.roster.name(site), reason)
