"""The coordinator: it admits sites, asks them, combines their updates, removes sites, and publishes the model."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_IMAGES_PER_SITE
from fedrobust.core.progress import log
from fedrobust.federation import checks
from fedrobust.federation.messages import Published, Replies, Request, SecureSum, Update
from fedrobust.federation.roster import Roster
from fedrobust.models import threshold
from fedrobust.models.base import LESSONS, ROWS, SCORES, Model, Shape, Step, blank_contribution, check_scores, fitted
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.threshold import LOG_SCORES, NO_THRESHOLD, Threshold
from fedrobust.privacy.guarantee import PrivacyGuarantee
from fedrobust.robustness import ClientScore, ZScoreDetector
from fedrobust.robustness.defences import RuleInputs, check_sites, lowered_f, merge_banks, sum_rule, vector_rule
from fedrobust.robustness.lesson_rules import bank_rule, too_few_teachers
from fedrobust.robustness.quorum import liars_withstood

_MAX_FEATURES = 8192
_MAX_TIMES_MEDIAN = 100


@dataclass(frozen=True)
class RoundTranscript:
    """All that the coordinator saw of one sum, in units of its bound. `by_site` is empty under a secure sum."""

    request: Request
    total: np.ndarray
    noise_std: float
    by_site: dict[int, np.ndarray]


@dataclass
class Coordinator:
    """It is given nothing of the config's `attack` section.

    Attributes:
        shape: Of an image's patches. Where only rows are sent it may be zeros, and most sites then decide the width.
        samples: The sites to ask in each round. By default all.
        rows_per_image: Rows that a site should send for each image it claims, to check that claim.
    """

    config: Config
    shape: Shape
    search: Search
    samples: Sequence[Sequence[int]] | None = None
    rows_per_image: float = 0
    model: Model | None = None
    uploads: dict[int, np.ndarray] = field(default_factory=dict)  # each site's rows, over all rounds
    lessons: dict[int, np.ndarray] = field(default_factory=dict)  # those sent without noise
    counts: dict[int, int] = field(default_factory=dict)
    transcript: list[RoundTranscript] = field(default_factory=list)
    client_scores: dict[int, ClientScore] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # where a defence withstands fewer liars than f
    attempts_at_a_sum: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self.config = self.config.without("attack")
        self.kind, self.roster = self.config.kind(self.shape), Roster(self.config.federated.min_clients)
        self.threshold = NO_THRESHOLD
        self._round, self._width, self._latest = 0, self.kind.row_width(self.shape[2]), dict[int, np.ndarray]()

    def admit(self, sites: Iterable[int]) -> None:
        self.roster.admitted.update(sites)

    def ask(self, server_round: int) -> dict[int, Request]:
        """A site's first turn at sending rows, every private one, and an exact lesson start from no shared model."""
        step, sites = self._step(server_round), self._turn(server_round)
        check_sites(self.config.aggregation.strategy, len(self.roster.enrolled), self.f)
        private = self.config.privacy
        afresh = [
            (private or site not in self.uploads) if step.name == ROWS else step.name == LESSONS and not private
            for site in sites
        ]
        return {
            site: Request(step.name, server_round, None if fresh else self.model, step.share, self.config.max_rows)
            for site, fresh in zip(sites, afresh, strict=True)
        }

    def combine(self, server_round: int, replies: Replies) -> dict[str, float]:
        """Make the next model from the round's replies. Returns figures for the log."""
        step, asked, self._round = self._step(server_round), self._turn(server_round), server_round
        if step.name == ROWS:
            assert not isinstance(replies, SecureSum)
            self._receive_rows(asked, replies)
            self._flag_outliers({site: self.uploads[site] for site in self.roster.active})
            return self.merge()
        shape = blank_contribution(self.kind, step, self.model, self.shape).shape
        seen = self._add_up(Request(step.name, server_round, self.model, step.share), math.prod(shape), asked, replies)
        if step.name == LESSONS:
            return self._publish_lessons(seen, replies)
        self.model = fitted(
            self.kind, step, self.model, step.bound * seen.total.reshape(shape), step.bound * seen.noise_std
        )
        sites = len(replies.sites if isinstance(replies, SecureSum) else seen.by_site)
        return {"sites": sites, "share": step.share, "noise-std": seen.noise_std}

    def ask_scores(self) -> dict[int, Request]:
        """Held-out images are in no other release, so they have the whole privacy budget again."""
        if self.config.model.lessons_only:
            return {}
        if self.model and not self.config.sends_rows:
            check_scores(self.model, self.shape, self.search)
        request = Request(SCORES, self._round, self.model)
        return dict.fromkeys(self._turn(None), request)

    def calibrate(self, replies: Replies) -> None:
        """Set the shared model's threshold from the replies to `ask_scores`."""
        inference, asked = self.config.inference, self._turn(None)
        rate, fixed = inference.false_alarm_rate, inference.anomaly_threshold
        if self.config.model.lessons_only:
            return
        if self.config.privacy:
            seen = self._add_up(Request(SCORES, self._round, self.model), len(LOG_SCORES), asked, replies)
            self.threshold = (
                threshold.from_histogram(seen.total, seen.noise_std, rate) if fixed is None else Threshold(fixed)
            )
            return
        assert not isinstance(replies, SecureSum)
        sent = list(self.roster.accept(asked, replies, lambda site, u: checks.scores(u, self.counts[site])).values())
        if fixed is None:
            f = self.f * self.config.aggregation.defended
            left = max(0, f - len(self.roster.left_out))
            self._note(
                f"sites that were left out count among the f = {f}, so the shared threshold withstands {left} more"
                * (left < f)
            )
            photos = sum(self.counts.values()) + sum(len(scores.values) for scores in sent)
            self.threshold = threshold.too_few_photos(photos) or threshold.calibrate(sent, rate, left)
        else:
            self.threshold = threshold.judged(fixed, GoodScores.joined(sent), rate)

    def remove(self, site: int, reason: str) -> None:
        """The site is not asked again, and the next `merge` holds nothing of it. It counts among the f."""
        self.roster.dropped[site] = reason

    def publish(self) -> Published:
        assert self.model
        return Published(self.model, self.threshold)

    @property
    def f(self) -> int:
        return liars_withstood(len(self.roster.enrolled), self.config.aggregation.num_byzantine)

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        return self.config.guarantee(len(self.roster.admitted))

    def most_values(self, request: Request) -> int:
        """The size past which a reply need not be decoded."""
        if request.statistic == ROWS:
            return self.config.max_rows * (self._width or _MAX_FEATURES)
        if request.statistic == SCORES:
            return MAX_IMAGES_PER_SITE
        return blank_contribution(self.kind, self._step(request.round), self.model, self.shape).size

    def _note(self, note: str) -> None:
        if note and note not in self.notes:
            self.notes.append(note)
            log.warning("%s", note)

    def _step(self, server_round: int) -> Step:
        return self.kind.steps[min(server_round, len(self.kind.steps)) - 1]

    def _turn(self, server_round: int | None) -> list[int]:
        """The sites of that round, or with None all that have had a turn."""
        if server_round is None:
            return self.roster.active
        return self.roster.turn(self.samples[server_round - 1] if self.samples else None)

    def _inputs(self, sites: list[int]) -> RuleInputs:
        aggregation, counts = self.config.aggregation, [self.counts.get(site, 1) for site in sites]
        # A count far above the others is cut down, and drops nobody: one liar could make an honest count look so.
        most = _MAX_TIMES_MEDIAN * statistics.median(counts) if aggregation.weighted_by_samples else 1
        return RuleInputs(
            sites=sites,
            weights=[min(count, most) for count in counts],
            f=self.f,
            enrolled=len(self.roster.enrolled),
            bank_size=self.config.bank_size,
            seed=self.config.seed,
            search=self.search,
            latest=[self._latest.get(site, self.uploads[site]) for site in sites if site in self.uploads],
            previous=self.model if isinstance(self.model, MemoryBank) else None,
            weighted_by_samples=aggregation.weighted_by_samples,
            oversample_factor=aggregation.oversample_factor,
        )

    def _accept(
        self,
        asked: list[int],
        replies: Mapping[int, Update | str],
        check: Callable[[int, Update], tuple[np.ndarray, int]],
    ) -> dict[int, np.ndarray]:
        """`check` gives a site's values and its number of images."""
        accepted = self.roster.accept(asked, replies, check)
        self.counts |= {site: count for site, (_, count) in accepted.items()}
        return {site: values for site, (values, _) in accepted.items()}

    def _receive_rows(self, asked: list[int], replies: Mapping[int, Update | str]) -> None:
        def check(site: int, update: Update) -> tuple[np.ndarray, int]:
            rows, most = checks.rows(update, self.config.max_rows), self.config.max_rows
            # A later round may find nothing missing, and cannot revise the count.
            return rows, self.counts.get(site) or checks.images_behind(update, most, self.rows_per_image)

        accepted = self._accept(asked, replies, check)
        self._width = self._width or statistics.mode(rows.shape[1] for rows in accepted.values())
        self._latest = {site: rows for site, rows in accepted.items() if rows.shape[1] == self._width}
        for site, rows in accepted.items():
            if site in self._latest:
                self.uploads[site] = np.concatenate([self.uploads[site], rows]) if site in self.uploads else rows
            else:
                self.roster.drop(site, f"sent rows of {rows.shape[1]} features, not {self._width}")
        self.roster.check_enough()

    def _publish_lessons(self, seen: RoundTranscript, replies: Replies) -> dict[str, float]:
        """They are kept apart, so that each site can test them and apply the rule to those that it adopts."""
        if not self.guarantee:
            self.lessons = seen.by_site
            # By direction alone: a site with many defects has a long lesson, and one with none has no direction.
            self._flag_outliers(
                {site: unit_rows(v)[None] for site, v in self.lessons.items() if v.any()}, "its lesson: "
            )
            return self.merge()
        sites = replies.sites if isinstance(replies, SecureSum) else list(seen.by_site)
        rows = np.array(list(seen.by_site.values()) or [seen.total])
        noise_std = seen.noise_std / math.sqrt(len(rows))
        self._note(too_few_teachers(self.config.aggregation.strategy, len(rows) - 1, self.f))  # none pools its own
        self.model = fitted(self.kind, Step(LESSONS), self.model, SharedLessons(None, rows, np.array(sites)), noise_std)
        return {"sites": len(sites), "share": seen.request.share, "noise-std": seen.noise_std}

    def _flag_outliers(self, updates: Mapping[int, np.ndarray], about: str = "") -> None:
        aggregation, seed = self.config.aggregation, self.config.seed
        if aggregation.client_scoring == "none" or not updates:
            return
        detector = ZScoreDetector(aggregation.zscore_threshold, num_byzantine=self.f, seed=seed, search=self.search)
        for site, score in zip(updates, detector.score_clients(list(updates.values())), strict=True):
            if not about or score.is_outlier or site not in self.client_scores:
                self.client_scores[site] = score
            if score.is_outlier:
                self.roster.flagged[site] = about + score.reason
                log.warning("site %s is flagged and left out: %s", self.roster.name(site), self.roster.flagged[site])

    def merge(self) -> dict[str, float]:
        """Make the model from the rows and the lessons of the sites that are still in."""
        rule, sites = self.config.aggregation, self.roster.active
        require(sites, "every site was dropped or flagged, so there is no bank to merge")
        if teachers := [site for site in sites if site in self.lessons]:
            taught = SharedLessons(None, np.array([self.lessons[site] for site in teachers]), np.array(teachers))
            self.model = fitted(self.kind, Step(LESSONS), self.model, taught, 0.0)
            self._note(too_few_teachers(rule.strategy, int(taught.lessons.any(1).sum()), self.f))
        if not self.uploads:
            return {"sites": len(sites)}
        banks, name = (
            [self.uploads[site] for site in sites],
            bank_rule(rule.strategy) if self.config.lessons else rule.strategy,
        )
        options = (rule.params, rule.nearest_neighbor_mixing) if name == rule.strategy else ({}, False)
        self._note(lowered_f(name, self._inputs(sites)))
        bank = merge_banks(name, banks, self._inputs(sites), *options)
        self.model = fitted(self.kind, Step(ROWS), self.model, bank, 0.0)
        return {"sites": len(sites), "rows-received": sum(map(len, self._latest.values())), "bank-rows": len(bank.rows)}

    def _add_up(self, request: Request, length: int, asked: list[int], replies: Replies) -> RoundTranscript:
        def check(site: int, update: Update) -> tuple[np.ndarray, int]:
            count = 1 if self.guarantee else self.counts.get(site) or checks.claimed_images(update)
            return checks.vector(update, length), count

        if isinstance(replies, SecureSum):
            total, sites, by_site = replies.total, replies.sites, {}
            for site in sorted(set(self.roster.active) - set(sites)):
                self.roster.drop(site, f"was missing from the secure sum of round {request.round}")
        else:
            by_site, rule = self._accept(asked, replies, check), self.config.aggregation
            sites, stack = list(by_site), np.array(list(by_site.values()))
            total = stack.sum(0)
            if name := not self.config.sends_rows and request.statistic != LESSONS and sum_rule(rule.strategy):
                self._note(lowered_f(name, self._inputs(sites)))
                typical = vector_rule(name, self._inputs(sites), rule.params, rule.nearest_neighbor_mixing)
                total = len(sites) * typical(stack[:, None])[0]
        std = self.guarantee.site_std(request.share, length) * math.sqrt(len(sites)) if self.guarantee else 0.0
        self.transcript.append(RoundTranscript(request, total, std, by_site))
        return self.transcript[-1]
