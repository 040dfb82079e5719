import numpy as np
import pytest
from scipy.stats import binomtest

from fedrobust.evaluation.intervals import interval
from fedrobust.results.verdict import PairedCounts, decide, judge


def test_intervals_are_clopper_and_pearsons():
    assert interval(5, 5) == pytest.approx((0.025 ** (1 / 5), 1)) and interval(0, 0) == (0, 1)
    for count, total in ((0, 22), (1, 22), (7, 9), (50, 1000)):
        assert interval(count, total) == pytest.approx(tuple(binomtest(count, total).proportion_ci()))


def test_a_duel_is_clear_exactly_when_the_two_sided_sign_test_is():
    for wins, losses in np.ndindex(14, 14):
        clear = wins + losses and binomtest(wins, wins + losses).pvalue <= 0.05
        assert PairedCounts(wins, losses, 30).outcome == (
            "open" if not clear else "better" if wins > losses else "worse"
        ) or (not wins + losses)
    assert (PairedCounts(0, 0, 35).outcome, PairedCounts(0, 0, 36).outcome) == (
        "open",
        "same",
    )  # 0.9 ** 36 < 0.025 < 0.9 ** 35
    assert (
        PairedCounts(0, 0, 5).more_needed() == 31
        and PairedCounts(5, 0, 5).more_needed() == 1
        and PairedCounts(6, 0, 9).more_needed() == 0
    )


@pytest.mark.parametrize(
    ("defects", "good", "verdict"),
    [
        ((5, 0, 5), (0, 0, 20), "cannot tell"),
        ((6, 0, 9), (1, 1, 20), "federate"),
        ((0, 0, 5), (9, 0, 20), "federate"),
        ((0, 1, 5), (9, 0, 20), "cannot tell"),
        ((9, 0, 20), (0, 9, 20), "cannot tell"),
        ((0, 7, 20), (0, 0, 20), "don't"),
        ((0, 0, 50), (1, 0, 90), "don't"),
        ((0, 0, 50), (0, 0, 10), "cannot tell"),
        ((0, 0, 0), (20, 0, 20), "cannot tell"),
    ],
)
def test_verdicts(defects, good, verdict):
    assert decide(PairedCounts(*defects), PairedCounts(*good))[0] == verdict


def test_equal_models_are_rarely_told_to_federate_and_a_better_one_usually():
    rng, defective = np.random.default_rng(0), np.arange(120) < 60

    def share(catch_rate):
        draws = (rng.random((2, 120)) < np.where(defective, [[catch_rate], [0.6]], 0.05) for _ in range(200))
        return np.mean([judge(defective, *rejected)["verdict"] == "federate" for rejected in draws])

    assert share(0.6) <= 0.05 and share(0.95) > 0.5
