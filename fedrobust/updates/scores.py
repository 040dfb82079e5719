"""The exchange that follows a method's rounds: held-out scores, from which the shared threshold is set."""

from dataclasses import dataclass

import numpy as np

from fedrobust.core.errors import require
from fedrobust.models import threshold
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.threshold import LOG_SCORES, Threshold
from fedrobust.robustness.defences import sum_rule
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.checks import finite_floats
from fedrobust.updates.messages import Replies, Request, SecureSum, Update


def as_update(scores: GoodScores, images: int) -> Update:
    """What a site without privacy sends. The coordinator takes no more scores than the site has `images`."""
    groups = scores.groups[:images]
    is_grouped = len(set(groups)) < len(groups)
    return Update(scores.values[:images], groups=groups if is_grouped else None, suspect_share=scores.suspect_share)


def _checked(update: Update, images: int) -> GoodScores:
    scores = finite_floats(update.values, "a list of scores")
    require(scores.ndim == 1 and (scores >= 0).all(), "sent scores that are not a list of distances")
    require(len(scores) <= images, "sent more held-out scores than it claimed images")
    groups = update.groups
    require(
        groups is None or (groups.shape == scores.shape and groups.dtype.kind in "iu"),
        "sent groups that are not a whole number for each score",
    )
    share = update.suspect_share
    require(isinstance(share, float) and 0 <= share < 1, "sent a share of suspects that is not from 0 to 1")
    return GoodScores.of(scores, groups, share)


@dataclass(frozen=True)
class Calibration:
    """Sets the shared threshold for a `false_alarm_rate`, or states the false alarms of a `fixed` one."""

    false_alarm_rate: float = 0.05
    fixed: float | None = None

    def from_scores(self, aggregator: Aggregator, asked: list[int], replies: Replies) -> Threshold:
        assert not isinstance(replies, SecureSum)
        roster = aggregator.roster
        accepted = roster.accept(asked, replies, lambda site, update: _checked(update, roster.counts[site]))
        scores = list(accepted.values())
        if self.fixed is not None:
            return threshold.judged(self.fixed, GoodScores.joined(scores), self.false_alarm_rate)

        f = aggregator.f if aggregator.rule.is_defended else 0
        liars_left = max(0, f - len(roster.left_out))
        if liars_left < f:
            aggregator.note(
                f"sites that were left out count among the f = {f}, so the shared threshold withstands "
                f"{liars_left} more"
            )
        photos = sum(roster.counts.values()) + sum(len(each.values) for each in scores)
        return threshold.too_few_photos(photos) or threshold.calibrate(scores, self.false_alarm_rate, liars_left)

    def from_histograms(
        self, aggregator: Aggregator, request: Request, asked: list[int], replies: Replies, under_the_rule: bool
    ) -> Threshold:
        """The threshold of a private run, in which each site sends a noisy histogram of its scores."""
        received = aggregator.receive_vectors(request, len(LOG_SCORES), asked, replies)
        total: np.ndarray = received.total
        rule_name = sum_rule(aggregator.rule.strategy) if under_the_rule and received.by_site else None
        if rule_name:
            total = len(received.sites) * aggregator.typical(rule_name, received.by_site)
        noise_std = aggregator.record(request, received, total).noise_std
        if self.fixed is not None:
            return Threshold(self.fixed)
        return threshold.from_histogram(total, noise_std, self.false_alarm_rate)
