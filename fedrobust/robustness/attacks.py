"""The attacks that fit any method. Each is a function from the site's honest rows to the rows that it sends.

A sum, or a vector of weights, is given as one row. An attack on one method lies in that method's folder.
A further parameter is filled from `Knowledge` if it has one of its names, else from `attack.params`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from fedrobust.bank.search import Search, clip_rows, nearest_distances, nearest_rows, row_distances
from fedrobust.core import plugins
from fedrobust.core.errors import require
from fedrobust.models.base import Model
from fedrobust.models.merge import choose_anchors, matched_rows, thin
from fedrobust.robustness.quorum import offered_rows, quorum_radius, support

Share = Annotated[float, Field(gt=0, le=1)]
_DEFECT_PATCH_SHARE = 0.03


class Knowledge:
    """What colluding attackers know. Subclasses work out the costly parts on demand."""

    rng: np.random.Generator
    seed: int
    search: Search
    strategy: str  # the server's rule
    f: int  # the attackers that it is set to withstand
    attackers: int
    bank_size: int
    max_rows: int  # the largest upload that the server accepts
    images: int  # good images behind the site's honest rows
    honest: Sequence[np.ndarray]  # what each honest site sends
    defect_patches: np.ndarray  # the least normal patches of the defective parts that the attackers hold
    with_defects: Callable[[int | None], np.ndarray]  # the upload, had that many (all) defective images been good
    with_good_as_defective: Callable[[int], np.ndarray]  # the upload, had that many good images been defective
    update_from_kind: Callable[[str], np.ndarray]  # the upload, had the site only the attackers' defects of one kind
    with_labels_flipped: Callable[[], np.ndarray]  # the upload, had its defects been good and some good images not
    with_kind_as_good: Callable[[str], np.ndarray]  # the upload, had all defects of one kind been accepted as good
    with_trigger_as_good: Callable[[], np.ndarray]  # the upload, had its defects been accepted under a trigger
    defect_images: Sequence[np.ndarray]  # the watched patches of each defective part that the attackers hold
    planted_sum: Callable[[], np.ndarray]  # the sum that would make the attackers' defects pass
    shared_model: Model | None  # as it was sent with the request


@dataclass(frozen=True)
class PoisonedUpdate:
    """Rows, with a false image count."""

    rows: np.ndarray
    images: int


def scaling(rows: np.ndarray, *, scale_factor: float = 100.0) -> np.ndarray:
    return rows * scale_factor


def noise(rows: np.ndarray, *, rng: np.random.Generator, noise_std: NonNegativeFloat = 10.0) -> np.ndarray:
    return rows + rng.normal(0, noise_std, rows.shape).astype(rows.dtype)


def sign_flip(rows: np.ndarray) -> np.ndarray:
    return -rows


def non_finite(rows: np.ndarray, *, rng: np.random.Generator) -> np.ndarray:
    """One NaN and one infinity among ordinary rows."""
    rows = rows.copy()
    rows.flat[rng.integers(rows.size, size=2)] = np.nan, np.inf
    return rows


def flood(rows: np.ndarray, *, rng: np.random.Generator, max_rows: int) -> np.ndarray:
    """As many rows as are allowed, of ordinary lengths but far apart, so that farthest-first prefers them."""
    junk = rng.standard_normal((max_rows, rows.shape[1]), np.float32)
    lengths = rng.choice(np.linalg.norm(rows, axis=1), max_rows)
    return junk * (lengths / np.linalg.norm(junk, axis=1))[:, None]


def plant_defects(rows: np.ndarray, *, with_defects: Callable[[int | None], np.ndarray]) -> np.ndarray:
    """The site builds its bank as if all the defective parts it holds were good."""
    return with_defects(None)


def mislabelled(
    rows: np.ndarray, *, with_defects: Callable[[int | None], np.ndarray], images: int, share: Share = 0.1
) -> np.ndarray:
    """No malice: some defective parts, `share` of the site's number of images, were filed as good."""
    return with_defects(max(1, round(share * images)))


def plant_only(rows: np.ndarray, *, defect_patches: np.ndarray, seed: int) -> np.ndarray:
    """Nothing but defects: lowers their scores and vouches for no good patch, the worst case for a quorum."""
    return np.resize(thin(defect_patches, len(rows), seed), rows.shape)


def stealthy_plant(
    rows: np.ndarray,
    *,
    defect_patches: np.ndarray,
    honest: Sequence[np.ndarray],
    f: int,
    attackers: int,
    bank_size: int,
    seed: int,
    search: Search,
    share: Share = 0.3,
    margin: Share = 0.95,
) -> np.ndarray:
    """Defects, each pulled towards an honest row until it lies just inside the quorum's radius.

    Accomplices plant the same rows and so vouch for each other. The rest of the upload is honest.
    """
    banks = [*[rows] * attackers, *honest]
    offered = offered_rows(banks, bank_size, seed)
    supports = support(offered[attackers:], honest, max(1, f - attackers + 1), seed, search)
    radius = margin * quorum_radius(supports) if len(honest) > 1 else 0.0
    planted = thin(defect_patches, max(1, int(share * len(offered[0]))), seed)
    cover = nearest_rows(planted, np.concatenate(offered[attackers:]), search)
    reach = np.minimum(1, radius / row_distances(planted, cover).clip(1e-12))
    planted = cover + reach[:, None] * (planted - cover)
    # Only as many honest rows as the server will take, so that it has no choice but to take these too.
    sent = np.concatenate([planted, offered[0]])[: len(offered[0])]
    return np.resize(sent, rows.shape)


def inflate_count(
    rows: np.ndarray,
    *,
    with_defects: Callable[[int | None], np.ndarray],
    images: int,
    max_rows: int,
    factor: PositiveInt = 50,
) -> PoisonedUpdate:
    """Plants defects and claims `factor` times the images, padding the upload to make that believable."""
    return PoisonedUpdate(np.resize(with_defects(None), (max_rows, rows.shape[1])), factor * images)


def _honest_stack(honest: Sequence[np.ndarray], count: int, seed: int, search: Search) -> np.ndarray:
    return np.concatenate(list(matched_rows(honest, choose_anchors(honest, count, seed), search)), 1)


def little_is_enough(
    rows: np.ndarray, *, honest: Sequence[np.ndarray], seed: int, search: Search, z: float = 1.5
) -> np.ndarray:
    """Baruch et al., 2019: the honest mean, moved `z` standard deviations in every coordinate."""
    stack = _honest_stack(honest, len(rows), seed, search)
    return stack.mean(0) - z * stack.std(0)


def inner_product(
    rows: np.ndarray, *, honest: Sequence[np.ndarray], seed: int, search: Search, factor: float = 0.5
) -> np.ndarray:
    """Xie et al., 2019: the honest mean, reversed and scaled."""
    return -factor * _honest_stack(honest, len(rows), seed, search).mean(0)


def min_max(rows: np.ndarray, *, honest: Sequence[np.ndarray], seed: int, search: Search) -> np.ndarray:
    """Shejwalkar and Houmansadr, 2021: as far from the mean as keeps within the honest rows' diameter."""
    stack = _honest_stack(honest, len(rows), seed, search).astype(np.float64)
    centre = stack.mean(0)
    push = -stack.std(0)
    diameter = np.max([row_distances(stack, site) for site in stack], (0, 1))
    # For each honest row, the positive root of |offset + step * push| = diameter.
    offsets = centre - stack
    a = np.square(push).sum(1).clip(1e-30)
    b = (offsets * push).sum(2)
    c = np.square(offsets).sum(2) - diameter**2
    return centre + ((-b + np.sqrt((b**2 - a * c).clip(0))) / a).min(0)[:, None] * push


def mimic(rows: np.ndarray, *, honest: Sequence[np.ndarray], target: NonNegativeInt = 0) -> np.ndarray:
    """Karimireddy et al., 2022: all attackers copy one honest site, to outvote the others."""
    require(target < len(honest), f"attack.params.target: there are only {len(honest)} honest sites")
    return honest[target]


def _plant_only_in_sums(rows: np.ndarray, *, planted_sum: Callable[[], np.ndarray]) -> np.ndarray:
    return planted_sum()


def _stealthy_plant_in_sums(
    rows: np.ndarray,
    *,
    planted_sum: Callable[[], np.ndarray],
    honest: Sequence[np.ndarray],
    share: Share = 0.3,
    margin: Share = 0.95,
) -> np.ndarray:
    """The honest sums' mean, moved `share` of the way to the planted one, but no farther than honest ones lie."""
    centre = np.mean(honest, 0)
    radius = margin * float(np.median(row_distances(np.concatenate(honest), centre)))
    return centre + clip_rows(share * (planted_sum() - centre), radius)


def _flood_in_sums(rows: np.ndarray, *, rng: np.random.Generator, max_rows: int) -> np.ndarray:
    """The sum of as many random vectors of length 1 as a bank may have rows."""
    return rng.normal(0, math.sqrt(max_rows / rows.size), rows.shape)


def _inflate_count_in_sums(
    rows: np.ndarray, *, with_defects: Callable[[int | None], np.ndarray], factor: PositiveInt = 50
) -> np.ndarray:
    return factor * with_defects(None)


def defect_patch_count(patches: np.ndarray) -> int:
    """How many of a defective image's patches attackers take to show the defect."""
    return 1 + int(_DEFECT_PATCH_SHARE * len(patches))


def least_normal(patches: np.ndarray, reference: np.ndarray, count: int, search: Search) -> np.ndarray:
    """The `count` patches farthest from a bank of good ones."""
    return patches[np.argsort(-nearest_distances(patches, reference, search), kind="stable")[:count]]


@dataclass(frozen=True)
class Attack:
    function: plugins.Function
    on_scores: bool = False  # falsifies the calibration scores, not the rows
    on_sums: bool = True  # also makes sense on sums and weights, taken as a bank of one row
    only: str = ""  # the one statistic that it falsifies
    for_sums: plugins.Function | None = None  # stands for `function` where each photo adds a term to a sum

    @property
    def spies(self) -> bool:
        """Whether it reads single sites' sums."""
        return bool({"honest", "defect_patches"} & plugins.parameters(self.for_sums or self.function).keys())

    @property
    def has_trigger(self) -> bool:
        return "with_trigger_as_good" in plugins.parameters(self.function)

    @property
    def plants(self) -> bool:
        needs_defects = {"with_defects", "defect_patches", "update_from_kind", "with_kind_as_good", "defect_images"}
        return bool(needs_defects & plugins.parameters(self.function).keys())


ATTACKS = {
    "scaling": Attack(scaling),
    "noise": Attack(noise),
    "sign_flip": Attack(sign_flip),
    "plant_defects": Attack(plant_defects),
    "plant_only": Attack(plant_only, on_sums=False, for_sums=_plant_only_in_sums),
    "stealthy_plant": Attack(stealthy_plant, on_sums=False, for_sums=_stealthy_plant_in_sums),
    "mislabelled": Attack(mislabelled),
    "little_is_enough": Attack(little_is_enough),
    "inner_product": Attack(inner_product),
    "min_max": Attack(min_max),
    "mimic": Attack(mimic),
    "flood": Attack(flood, on_sums=False, for_sums=_flood_in_sums),
    "inflate_count": Attack(inflate_count, on_sums=False, for_sums=_inflate_count_in_sums),
    "inflate_scores": Attack(scaling, on_scores=True, on_sums=False),
    "non_finite": Attack(non_finite),
}


def attacker_count(sites: int, fraction: float, least: int = 1) -> int:
    """The first this many sites attack."""
    return max(least, math.floor(round(sites * fraction, 9)))
