"""How a site pools the lessons that it adopts. Each is a row, and the sum of one site's defective images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedrobust.bank.search import Search, clip_rows, unit_rows
from fedrobust.robustness.defences import RuleInputs, find_defence, merge_banks, vector_rule

SUM, ROBUST = "sum", "robust"
_CHANCE = 2  # standard deviations of the cosine between unrelated directions


def lesson_rule(strategy: str) -> str:
    """The rule that pools lessons under a strategy. The quorums need many rows, so `robust` stands for them."""
    defence = find_defence(strategy)
    if not defence.sites_needed:
        return SUM
    return ROBUST if defence.one_round else strategy


def bank_rule(strategy: str) -> str:
    """A site must be able to tell other sites' rows from its own, so none are blended."""
    defence = find_defence(strategy)
    return strategy if not defence.aligned else ROBUST if defence.sites_needed else "simple_concatenate"


def too_few_teachers(strategy: str, teachers: int, f: int) -> str:
    needed = find_defence(strategy).sites_needed
    if needed and 1 < teachers < needed(0):
        return f"{strategy} needs {needed(0)} lessons and a site has {teachers}, so they are pooled by {ROBUST}"
    if not (needed and f and 0 < teachers < needed(f)):
        return ""
    return (
        f"a site has {teachers} lessons to pool, and it takes {needed(f)} to outvote f = {f}; a false one can spoil "
        "the others, but not the bank's share of the false alarms"
    )


def opposed(cosines: np.ndarray, dim: int) -> np.ndarray:
    return cosines < -_CHANCE / np.sqrt(dim)


def _robust(lessons: np.ndarray) -> np.ndarray:
    """The sum of those that do not point against most others, each cut to the median length."""
    units, count = unit_rows(lessons), len(lessons)
    kept = np.ones(count, bool)
    if count > 2:
        cosines = (units @ units.T)[~np.eye(count, dtype=bool)].reshape(count, -1)
        kept = ~opposed(np.median(cosines, 1), lessons.shape[1])
    return clip_rows(lessons, float(np.median(np.linalg.norm(lessons, axis=1))))[kept].sum(0)


def pooled(lessons: np.ndarray, strategy: str, f: int, params: Mapping[str, Any], mixing: bool) -> np.ndarray:
    """Sites with no defect send no lesson, so the rule withstands as many of the f liars as the rest allow."""
    rule, count = lesson_rule(strategy), len(lessons)
    if rule == SUM or count < 2:
        return lessons.sum(0)
    needed = find_defence(rule).sites_needed
    affordable = [liars for liars in range(f + 1) if needed and needed(liars) <= count]
    if rule == ROBUST or not affordable:
        return _robust(lessons)
    inputs = RuleInputs(range(count), [1] * count, affordable[-1], count, count, 0, Search.best())
    if find_defence(rule).aligned:
        return count * vector_rule(rule, inputs, params, mixing)(lessons[:, None])[0]
    banks = list(lessons[:, None])  # a defence of the user's own takes each lesson as a bank of one row
    kept = merge_banks(rule, banks, replace(inputs, latest=banks), params)
    return count * kept.rows.mean(0)
