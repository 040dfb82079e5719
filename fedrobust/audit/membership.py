"""Membership inference: from what the server saw, was this image in a site's bank images?

Non-members are the sites' held-out images, which come from the same source. The attacker holds each
candidate image and is told which site it belongs to.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from fedrobust.bank.search import row_distances
from fedrobust.evaluation.metrics import auroc
from fedrobust.features.store import FeatureStore
from fedrobust.privacy.gaussian import exact_multiplier
from fedrobust.privacy.statistics import MOMENTS, moment_share
from fedrobust.run.plan import SitePlan
from fedrobust.strategies.private_whitening import Seen

FALSE_POSITIVE_RATE = 0.01


def is_member(sites: Sequence[SitePlan]) -> np.ndarray:
    """In the order in which the attacks give their scores."""
    return np.concatenate([np.arange(len(site.indices)) < len(site.photos) for site in sites])


def attack_banks(sites: Sequence[SitePlan], store: FeatureStore, uploads: Mapping[int, np.ndarray]) -> np.ndarray:
    """A bank's rows are real patches, so a member has a patch at or near distance zero from its site's upload."""
    scores = []
    for site in sites:
        bank = uploads[site.number]
        index = store.search.index(bank)
        for rows in store.watched([*site.photos, *site.held_out]):
            scores.append(-row_distances(rows, bank[index.nearest(rows, 1)[:, 0]]).min())
    return np.array(scores, float)


def attack_sums(sites: Sequence[SitePlan], store: FeatureStore, transcript: Sequence[Seen]) -> np.ndarray:
    """Tracing (Dwork et al., 2015): a member's share correlates with how a sum departs from its expected value."""
    photos = [photo for site in sites for photo in (*site.photos, *site.held_out)]
    owners = np.repeat([site.number for site in sites], [len(site.indices) for site in sites])
    scores, energy = np.zeros((2, len(photos)))
    for seen in transcript:
        if seen.statistic != MOMENTS or seen.matrix is None:
            continue
        shares = np.array([moment_share(rows, seen.matrix) for rows in store.watched(photos)], np.float32)
        typical = shares.mean(0)
        shares -= typical
        for site in sites:
            view = seen.by_site.get(site.number, seen.total)
            counted = len(site.photos) if seen.by_site else sum(len(other.photos) for other in sites)
            scores[owners == site.number] += shares[owners == site.number] @ (view - counted * typical)
        energy += np.square(shares).sum(1)
    return scores / np.sqrt(energy.clip(1e-12))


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
