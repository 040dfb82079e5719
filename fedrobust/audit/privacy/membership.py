"""Membership inference: from what the server saw, did a site use this image?

Non-members come from the same source, and were kept out of all that the site sent. The attacker holds each candidate
image, is told which site it belongs to, and has the images of one other site.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from fedrobust.bank.search import row_distances
from fedrobust.core.errors import require
from fedrobust.evaluation.metrics import auroc
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.site import Site
from fedrobust.privacy.gaussian import exact_multiplier
from fedrobust.privacy.statistics import clipped
from fedrobust.updates.base import GOOD
from fedrobust.updates.messages import ROWS, SCORES, RoundTranscript

FALSE_POSITIVE_RATE = 0.01


def is_member(sites: Sequence[Site]) -> np.ndarray:
    """In the order in which the attacks give their scores."""
    return np.concatenate([np.arange(len(site.photos) + len(site.held_out)) < len(site.photos) for site in sites])


def _attack_banks(sites: Sequence[Site], uploads: Mapping[int, np.ndarray]) -> np.ndarray:
    """A bank's rows are real patches, so a member has a patch at or near distance zero from its site's upload."""
    scores = []
    for site in sites:
        bank = uploads[site.number]
        index = site.store.search.index(bank)
        for rows in site.method.contributions(site.round(ROWS), None, site.images, [*site.photos, *site.held_out]):
            scores.append(-row_distances(rows, bank[index.nearest(rows, 1)[:, 0]]).min())
    return np.array(scores, float)


def _attack_sums(sites: Sequence[Site], transcript: Sequence[RoundTranscript]) -> np.ndarray:
    """Tracing (Dwork et al., 2015): a member's share correlates with how a sum departs from its expected value."""
    photos = [photo for site in sites for photo in (*site.photos, *site.held_out)]
    owners = np.repeat([site.number for site in sites], [len(site.photos) + len(site.held_out) for site in sites])
    first = sites[0]
    scores = np.zeros(len(photos))
    energy = np.zeros(len(photos))
    for seen in transcript:
        request = seen.request
        if request.statistic == SCORES or GOOD not in first.round(request.statistic).photo_sets:
            continue
        added = first.method.contributions(first.round(request.statistic), request.model, first.images, photos)
        if first.config.privacy:
            added = map(clipped, added)
        shares = np.array([array.ravel().astype(np.float32) for array in added])
        typical = shares.mean(0)
        shares -= typical
        for site in sites:
            view = seen.by_site.get(site.number, seen.total)
            counted = len(site.photos) if seen.by_site else sum(len(other.photos) for other in sites)
            scores[owners == site.number] += shares[owners == site.number] @ (view - counted * typical)
        energy += np.square(shares).sum(1)
    return scores / np.sqrt(energy.clip(1e-12))


def attack(sites: Sequence[Site], coordinator: Coordinator, defective: bool = False) -> np.ndarray:
    """The score of each of the sites' good or defective images, higher for a likelier member."""
    method = coordinator.method
    transcript = coordinator.aggregator.transcript
    scores = method.membership_scores(transcript, [site.images for site in sites], defective)
    if scores is not None:
        return scores
    require(
        not defective and not method.trains_weights,
        f"model.detector: {sites[0].config.detector} has no membership attack on what it sends",
    )
    if method.sends_rows:
        return _attack_banks(sites, coordinator.collectors[ROWS].uploads)
    return _attack_sums(sites, transcript)


def success(scores: np.ndarray, members: np.ndarray) -> dict[str, Any]:
    outsiders = np.sort(scores[~members])[::-1]
    rank = max(1, int(FALSE_POSITIVE_RATE * (len(outsiders) + 1)))
    cut = outsiders[rank - 1]
    return {
        "auc": auroc(outsiders, scores[members]),
        "tpr_at_1_percent_fpr": float(np.mean(scores[members] > cut)),
        "false_positive_rate": rank / (len(outsiders) + 1),  # expected; over 1% with under 99 non-members
        "members": int(members.sum()),
        "non_members": len(outsiders),
    }


def allowed(epsilon: float, delta: float, false_positive_rate: float) -> dict[str, float]:
    """The most that any attack can reach against Gaussian noise of this budget (Dong et al., 2022)."""
    shift = 1 / exact_multiplier(epsilon, delta)
    return {
        "auc": float(ndtr(shift / math.sqrt(2))),
        "tpr_at_1_percent_fpr": float(ndtr(shift + ndtri(false_positive_rate))),
    }
