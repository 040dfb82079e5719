import numpy as np
import pytest
from scipy.stats import binomtest

from fedrobust.evaluation.intervals import interval
from fedrobust.results.verdict import Evidence, PairedCounts, decide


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
        ((6, 0, 9), (1, 1, 20), "cannot tell"),
        ((6, 0, 9), (1, 1, 60), "federate"),
        ((0, 0, 1), (20, 0, 20), "cannot tell"),
        ((0, 0, 36), (9, 0, 20), "federate"),
        ((6, 0, 9), (6, 0, 9), "federate"),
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
    rng, defective = np.random.default_rng(0), np.arange(360) < 60

    def share(catch_rate):
        draws = (rng.random((2, 360)) < np.where(defective, [[catch_rate], [0.6]], 0.05) for _ in range(200))
        return np.mean(
            [Evidence.of(defective, *rejected, np.arange(360)).verdict()["verdict"] == "federate" for rejected in draws]
        )

    assert share(0.6) <= 0.05 and share(0.95) > 0.5


def test_more_photos_of_the_same_parts_are_no_more_evidence():
    images = np.arange(43) < 3, np.arange(43) < 3, np.zeros(43, bool), np.arange(43)
    once, often = (Evidence.of(*(np.repeat(column, times) for column in images)).verdict() for times in (1, 10))
    assert once["verdict"] == often["verdict"] == "cannot tell" and often["caught"]["federated"]["count"] == 30
    assert once["caught"]["federated"]["interval"] == pytest.approx(often["caught"]["federated"]["interval"])
    assert often["caught"]["more_groups_needed"] == 3 and often["caught"]["more_images_needed"] == 30


def test_sites_together_have_the_evidence_that_each_lacks():
    site = Evidence.of(np.arange(17) < 2, np.arange(17) < 2, np.zeros(17, bool), np.arange(17))
    assert (site.verdict()["verdict"], Evidence.joined([site] * 3).verdict()["verdict"]) == ("cannot tell", "federate")


def test_one_sites_huge_counts_cannot_end_the_federations_verdict():
    most = {"images": 10**9, "groups": 10**9, "federated": 0, "local": 0, "wins": 0, "losses": 0}
    site = Evidence.model_validate({"caught": most, "false_alarms": most})
    assert Evidence.joined([site, site]).verdict()["caught"]["images"] == 2 * 10**9
