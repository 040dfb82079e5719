"""Which of the others' lessons a site adopts, and how it pools them with its own. Each lesson is a row."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedrobust.bank.search import Search, clip_rows, unit_rows
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.lessons.discriminant import LEAST_LENGTH
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.robustness.defences import ROBUST, Rule, RuleInputs, find_defence, merge_banks, vector_rule

SUM = "sum"
_CHANCE = 2  # standard deviations of the cosine between unrelated directions
_NOISE_DEVIATIONS = 3


def lesson_rule(strategy: str) -> str:
    """The rule that pools lessons under a strategy. The quorums need many rows, so `robust` stands for them."""
    defence = find_defence(strategy)
    if not defence.sites_needed:
        return SUM
    return ROBUST if defence.one_round else strategy


def too_few_teachers(strategy: str, teachers: int, f: int) -> str:
    """Why that many lessons cannot be pooled as the strategy promises, if they cannot."""
    needed = find_defence(strategy).sites_needed
    if needed and 1 < teachers < needed(0):
        return f"{strategy} needs {needed(0)} lessons and a site has {teachers}, so they are pooled by {ROBUST}"
    if not (needed and f and 0 < teachers < needed(f)):
        return ""
    return (
        f"a site has {teachers} lessons to pool, and it takes {needed(f)} to outvote f = {f}; a false one can spoil "
        "the others, but not the bank's share of the false alarms"
    )


def nonzero(lessons: np.ndarray) -> np.ndarray:
    return lessons[np.linalg.norm(lessons, axis=1) > LEAST_LENGTH]


def _are_opposed(cosines: np.ndarray, dim: int) -> np.ndarray:
    return cosines < -_CHANCE / np.sqrt(dim)


def are_outvoted(lessons: np.ndarray) -> np.ndarray:
    """True for each lesson that points against most others."""
    count = len(lessons)
    if count <= 2:
        return np.zeros(count, bool)
    directions = unit_rows(lessons)
    cosines = (directions @ directions.T)[~np.eye(count, dtype=bool)].reshape(count, -1)
    return _are_opposed(np.median(cosines, 1), lessons.shape[1])


def _robust_sum(lessons: np.ndarray) -> np.ndarray:
    """The sum of the lessons that are not outvoted, each cut to the median length."""
    median_length = float(np.median(np.linalg.norm(lessons, axis=1)))
    return clip_rows(lessons, median_length)[~are_outvoted(lessons)].sum(0)


def pooled(lessons: np.ndarray, rule: Rule, f: int) -> np.ndarray:
    """One lesson from many. Sites with no defect send none, so it withstands as many of the f as the rest allow."""
    name = lesson_rule(rule.strategy)
    count = len(lessons)
    if name == SUM or count < 2:
        return lessons.sum(0)
    defence = find_defence(name)
    affordable = [liars for liars in range(f + 1) if defence.sites_needed and defence.sites_needed(liars) <= count]
    if name == ROBUST or not affordable:
        return _robust_sum(lessons)
    inputs = RuleInputs(
        sites=range(count),
        weights=[1] * count,
        f=affordable[-1],
        enrolled=count,
        bank_size=count,
        seed=0,
        search=Search.best(),
    )
    if defence.aligned:
        return count * vector_rule(name, inputs, rule.params, rule.nearest_neighbor_mixing)(lessons[:, None])[0]
    banks = list(lessons[:, None])  # a defence of the user's own takes each lesson as a bank of one row
    return count * merge_banks(name, banks, replace(inputs, latest=banks), rule.params).rows.mean(0)


class Chosen(NamedTuple):
    """The lessons that a site scores with. The `single` ones must score higher to count as much as the `main` one."""

    main: np.ndarray
    single: np.ndarray


@dataclass(frozen=True)
class Offer:
    """The other sites' lessons, as one site sees them.

    Attributes:
        lessons: Those that it adopts, in its own whitened space. Noisy ones have been pooled into one, or none.
        adopted: The sites that they come from.
        declined: The sites whose lessons it has turned down.
    """

    lessons: np.ndarray
    adopted: np.ndarray
    declined: np.ndarray
    is_noisy: bool = False

    @classmethod
    def of_exact(cls, shared: SharedLessons, site: int, own: np.ndarray) -> Self:
        """All lessons but those that point against the site's `own`, which is one row or none."""
        dim = own.shape[1]
        is_other = shared.teachers != site
        lessons = shared.lessons[is_other].reshape(-1, dim)
        is_offered = np.linalg.norm(lessons, axis=1) > LEAST_LENGTH
        is_opposed = _are_opposed(unit_rows(lessons) @ unit_rows(own.sum(0)), dim)
        is_adopted = is_offered & ~is_opposed
        sites = shared.teachers[is_other]
        return cls(lessons[is_adopted], sites[is_adopted], sites[is_offered & is_opposed])

    @classmethod
    def of_noisy(
        cls, shared: SharedLessons, site: int, axes: np.ndarray, usual: np.ndarray, rule: Rule, f: int
    ) -> Self:
        """The pooled lesson, if it stands out from its noise. It is brought from the released Gaussian's space.

        Args:
            axes: The site's whitening.
            usual: The mean of its good images' candidates, in that whitening.
        """
        assert isinstance(shared.normal, Whitening)
        is_other = shared.teachers != site
        lessons = shared.lessons if shared.is_summed else shared.lessons[is_other]
        to_released = np.linalg.solve(axes.astype(np.float64), shared.normal.matrix)
        total = nonzero(pooled(lessons, rule, f)[None]).sum(0)
        usual_direction = unit_rows(usual @ to_released)
        total -= (total @ usual_direction) * usual_direction  # good parts' candidates have that in them too
        dim = len(total)
        noise_energy = len(lessons) * shared.noise_std**2 * (dim + _NOISE_DEVIATIONS * np.sqrt(2 * dim))
        lesson = (total @ np.linalg.pinv(to_released))[None]
        sites = shared.teachers[is_other]
        offer = cls(lesson, adopted=sites, declined=sites[:0], is_noisy=True)
        return offer if total @ total > noise_energy else offer.turned_down()

    def turned_down(self) -> Self:
        declined = np.sort(np.concatenate([self.adopted, self.declined]))
        return replace(self, lessons=self.lessons[:0], adopted=self.adopted[:0], declined=declined)

    def beside(self, own: np.ndarray, rule: Rule, f: int) -> Chosen:
        """These lessons together with the site's own."""
        if self.is_noisy:
            return Chosen(own, self.lessons)
        everyones = np.vstack([own, self.lessons])
        if len(everyones) <= 1:
            single = everyones[:0]  # a single lesson is the pooled one already
        elif lesson_rule(rule.strategy) == ROBUST:
            single = everyones  # so that no site can cancel another's
        else:
            single = own
        return Chosen(nonzero(pooled(everyones, rule, f)[None]), single)
