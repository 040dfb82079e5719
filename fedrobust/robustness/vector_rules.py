"""Rules from a `[sites, anchors, d]` stack to `[anchors, d]`. Each anchor is decided on its own."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedrobust.bank.search import clip_rows


def _squared_distances(stack: np.ndarray) -> np.ndarray:
    """`[anchors, sites, sites]`."""
    x = stack.transpose(1, 0, 2).astype(np.float64)
    products = x @ x.transpose(0, 2, 1)
    norms = np.einsum("aii->ai", products)
    return (norms[:, :, None] + norms[:, None, :] - 2 * products).clip(0)


def _rows_of(stack: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`[k, anchors, d]` from `[anchors, k]` site numbers."""
    return stack[chosen.T, np.arange(stack.shape[1])]


def _krum_scores(distances: np.ndarray, closest: int) -> np.ndarray:
    return np.sort(distances, 2)[:, :, 1 : max(1, closest) + 1].sum(2)


def mean(stack: np.ndarray, *, weights: Sequence[float]) -> np.ndarray:
    return np.tensordot(np.divide(weights, sum(weights)), stack, 1)


def coordinate_median(stack: np.ndarray) -> np.ndarray:
    ordered = np.sort(stack, 0)  # several times faster than np.median along a short axis
    return (ordered[(len(stack) - 1) // 2] + ordered[len(stack) // 2]) / 2


def trimmed_mean(
    stack: np.ndarray, *, f: int, trim_fraction: Annotated[float, Field(gt=0, lt=0.5)] | None = None
) -> np.ndarray:
    """Yin et al., 2018. Cuts `f` values from each end, or `trim_fraction` of them if that is more."""
    cut = max(f, int((trim_fraction or 0) * len(stack)))
    return np.sort(stack, 0)[cut : len(stack) - cut].mean(0)


def multi_krum(stack: np.ndarray, *, f: int, keep: PositiveInt | None = None) -> np.ndarray:
    """Blanchard et al., 2017. The mean of the `keep` (n - f) rows closest to their n - f - 2 neighbours."""
    scores = _krum_scores(_squared_distances(stack), len(stack) - f - 2)
    return _rows_of(stack, scores.argsort(1, kind="stable")[:, : keep or len(stack) - f]).mean(0)


def krum(stack: np.ndarray, *, f: int) -> np.ndarray:
    return multi_krum(stack, f=f, keep=1)


def bulyan(stack: np.ndarray, *, f: int) -> np.ndarray:
    """El Mhamdi et al., 2018. Krum picks n - 2f rows in turn; the n - 4f values nearest the median remain."""
    n, anchors = stack.shape[:2]
    distances = _squared_distances(stack)
    each = np.arange(anchors)
    chosen = np.empty((anchors, n - 2 * f), np.int64)
    for step in range(n - 2 * f):
        scores = _krum_scores(distances, n - step - f - 2)
        np.put_along_axis(scores, chosen[:, :step], np.inf, 1)
        # The last row left has no neighbour, so its score is infinite too; it must still beat those taken.
        scores[np.isinf(scores) & np.isfinite(np.einsum("aii->ai", distances))] = np.finfo(float).max
        chosen[:, step] = best = scores.argmin(1)
        distances[each, best, :] = distances[each, :, best] = np.inf
    selected = _rows_of(stack, chosen)
    order = np.abs(selected - coordinate_median(selected)).argsort(0)
    return np.take_along_axis(selected, order[: n - 4 * f], 0).mean(0)


def geometric_median(stack: np.ndarray, *, iterations: PositiveInt = 8) -> np.ndarray:
    """Smoothed Weiszfeld steps (Pillutla et al., 2022) from the coordinate median."""
    centre = coordinate_median(stack)
    for _ in range(iterations):
        offsets = stack - centre
        weights = 1 / np.maximum(np.sqrt(np.einsum("sad,sad->sa", offsets, offsets)), 1e-6)
        centre = np.einsum("sa,sad->ad", weights / weights.sum(0), stack)
    return centre


def centered_clipping(
    stack: np.ndarray, *, radius: PositiveFloat | None = None, iterations: PositiveInt = 3
) -> np.ndarray:
    """Karimireddy et al., 2021, from the coordinate median. By default clips at the sites' median distance."""
    centre = coordinate_median(stack)
    scale = radius or np.maximum(np.median(np.linalg.norm(stack - centre, axis=2), 0), 1e-6)[:, None]
    for _ in range(iterations):
        centre = centre + scale * clip_rows((stack - centre) / scale, 1).mean(0)
    return centre


def mix_neighbours(stack: np.ndarray, f: int) -> np.ndarray:
    """Nearest-neighbour mixing (Allouah et al., 2023): each row becomes the mean of its n - f nearest."""
    n = len(stack)
    weights = np.zeros((stack.shape[1], n, n), stack.dtype)
    np.put_along_axis(weights, _squared_distances(stack).argsort(2)[:, :, : n - f], 1 / (n - f), 2)
    return (weights @ stack.transpose(1, 0, 2)).transpose(1, 0, 2)
