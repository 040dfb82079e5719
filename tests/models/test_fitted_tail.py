"""A threshold that is fitted to few good scores, against the known distributions that they are drawn from."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.fitted_tail import fitted_threshold
from fedrobust.models.threshold import NO_THRESHOLD, at_site


def thresholds(distribution, count, suspect_share=0.0, trials=400):
    for values in draws(distribution, count, trials):
        scores = GoodScores.of(values, suspect_share=suspect_share)
        yield at_site(replace(scores, fitted=fitted_threshold(scores, 0.05)), 0.05, NO_THRESHOLD, count)


def draws(distribution, count, trials):
    return distribution.rvs(size=(trials, count), random_state=np.random.default_rng(0))


@pytest.mark.parametrize("count", [10, 30, 37])
@pytest.mark.parametrize("distribution", [stats.norm(), stats.gumbel_r(), stats.logistic()])
def test_few_scores_spend_about_the_false_alarms_that_were_asked(distribution, count):
    assert 0.03 < np.mean([distribution.sf(each.value) for each in thresholds(distribution, count)]) < 0.08


@pytest.mark.parametrize("count", [10, 36, 80])
@pytest.mark.parametrize("distribution", [stats.norm(), stats.cauchy(), stats.pareto(1), stats.uniform()])
def test_the_stated_limit_holds_whatever_the_shape_of_the_tail(distribution, count):
    broken = [distribution.sf(each.value) > each.false_alarms.upper_limit for each in thresholds(distribution, count)]
    assert sum(broken) <= stats.binom.ppf(0.99, len(broken), 0.05)


def test_the_limit_is_that_of_a_fixed_rank_and_counts_suspects():
    limits = {round(each.false_alarms.upper_limit, 9) for each in thresholds(stats.norm(), 36, trials=20)}
    assert list(limits) == pytest.approx([stats.beta.ppf(0.95, 3, 34)])
    assert next(thresholds(stats.norm(), 36, suspect_share=0.1)).false_alarms.upper_limit > max(limits) + 0.1


def test_one_wild_score_does_not_lift_the_threshold():
    (values,) = draws(stats.norm(), 36, 1)
    wild = np.where(values == values.max(), 50, values)
    assert fitted_threshold(GoodScores.of(wild), 0.05) == fitted_threshold(GoodScores.of(values), 0.05) < 3


def test_enough_groups_need_no_fit():
    (values,) = draws(stats.norm(), 199, 1)
    assert fitted_threshold(GoodScores.of(values), 0.05) == np.sort(values)[189]
