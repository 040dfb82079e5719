"""Membership inference: from what the server saw, did a site use this image?

Non-members come from the same source, and were kept out of all that the site sent. The attacker holds each candidate
image, is told which site it belongs to, and has the images of one other site.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from fedrobust.bank.search import row_distances, unit_rows
from fedrobust.evaluation.metrics import auroc
from fedrobust.federation.coordinator import Coordinator, RoundTranscript
from fedrobust.federation.lesson_site import LessonSite
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.site import Site
from fedrobust.models.base import LESSONS, ROWS, SCORES
from fedrobust.privacy.gaussian import exact_multiplier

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
        for rows in site.contributions(site.step(ROWS), None, [*site.photos, *site.held_out]):
            scores.append(-row_distances(rows, bank[index.nearest(rows, 1)[:, 0]]).min())
    return np.array(scores, float)


def _attack_sums(sites: Sequence[Site], transcript: Sequence[RoundTranscript]) -> np.ndarray:
    """Tracing (Dwork et al., 2015): a member's share correlates with how a sum departs from its expected value."""
    photos = [photo for site in sites for photo in (*site.photos, *site.held_out)]
    owners = np.repeat([site.number for site in sites], [len(site.photos) + len(site.held_out) for site in sites])
    scores, energy = np.zeros((2, len(photos)))
    for seen in transcript:
        if (request := seen.request).statistic in (SCORES, LESSONS):
            continue
        added = sites[0].contributions(sites[0].step(request.statistic), request.model, photos)
        shares = np.array([array.ravel().astype(np.float32) for array in added])
        typical = shares.mean(0)
        shares -= typical
        for site in sites:
            view = seen.by_site.get(site.number, seen.total)
            counted = len(site.photos) if seen.by_site else sum(len(other.photos) for other in sites)
            scores[owners == site.number] += shares[owners == site.number] @ (view - counted * typical)
        energy += np.square(shares).sum(1)
    return scores / np.sqrt(energy.clip(1e-12))


def _attack_lessons(sites: Sequence[Site], coordinator: Coordinator, defective: bool) -> np.ndarray:
    """Tracing again. A defective image draws its site's lesson towards itself, and a good one pushes it away."""
    (seen,) = [seen for seen in coordinator.transcript if seen.request.statistic == LESSONS]
    scores = []
    for site, peer in zip(sites, [*sites[1:], sites[0]], strict=True):
        assert isinstance(peer, LessonSite)
        candidates = site.defects if defective else [*site.photos, *site.held_out]
        if not candidates:
            continue
        if isinstance(peer, PrivateSite):
            step, model = peer.step(LESSONS), seen.request.model
            shares = np.array([peer.total(step, model, [photo]) for photo in candidates])
        else:
            shares = peer.taught(candidates) if defective else -peer.baseline_shares(candidates)
        others = [lesson for number, lesson in seen.by_site.items() if number != site.number]
        usual = unit_rows(np.sum(others, 0) if others else shares.mean(0))
        own = seen.by_site.get(site.number, seen.total)
        departure = unit_rows(own - (own @ usual) * usual)
        scores.append((shares if defective else shares - shares.mean(0)) @ departure)
    return np.concatenate(scores)


def attack_on_defects(sites: Sequence[Site], coordinator: Coordinator) -> np.ndarray:
    """The score of each of the sites' defective images, higher for a likelier member."""
    return _attack_lessons(sites, coordinator, defective=True)


def attack(sites: Sequence[Site], coordinator: Coordinator) -> np.ndarray:
    """Each good image's score, higher for a likelier member."""
    if coordinator.config.sends_rows:
        return _attack_banks(sites, coordinator.uploads)
    if coordinator.config.lessons and not coordinator.config.privacy:
        return _attack_lessons(sites, coordinator, defective=False)
    return _attack_sums(sites, coordinator.transcript)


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
