"""The documented classes for plain arrays, called as their examples call them."""

import numpy as np
import pytest
from helpers import clustered_banks, distances

from fedrobust import fairness
from fedrobust.privacy import DPConfig, EmbeddingSanitizer, GaussianMechanism, PrivacyAccountant
from fedrobust.robustness import CoordinateMedianAggregator, ModelPoisoningAttack, RobustnessConfig, ZScoreDetector


def gaussian_updates(clients, seed=0, dim=64):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((100 + i, dim)).astype(np.float32) for i in range(clients)]


def test_the_privacy_example():
    rows = np.ones((400, 50), np.float32)
    sanitizer = EmbeddingSanitizer(DPConfig(epsilon=5.0, delta=1e-5, clipping_norm=1.0))
    noisy = sanitizer.sanitize(rows)
    assert (noisy.shape, noisy.dtype, rows.min()) == (rows.shape, np.float32, 1)
    assert noisy.std() == pytest.approx(1.783737, rel=0.03)
    assert not np.array_equal(noisy, sanitizer.sanitize(rows))
    assert sanitizer.get_privacy_spent() == (5.0, 1e-5)
    counts = {"num_sanitizations": 2, "total_embeddings_processed": 800, "embeddings_clipped": 800}
    assert sanitizer.get_stats() == pytest.approx(counts | {"sigma": 1.783737})
    budget = PrivacyAccountant(epsilon=5.0, delta=1e-5)
    budget.step()
    assert budget.remaining_epsilon == 0.0 and budget.check_budget()
    budget.step(0.5, 0)
    assert budget.get_total_privacy() == (5.5, 1e-5) and not budget.check_budget()
    assert budget.get_report() == {
        "total_epsilon": 5.5,
        "total_delta": 1e-5,
        "num_expenditures": 2,
        "target_epsilon": 5.0,
        "remaining_budget": 0.0,
        "budget_exceeded": True,
        "expenditures_by_round": {"1": {"epsilon": 5.0, "delta": 1e-5}, "2": {"epsilon": 0.5, "delta": 0.0}},
    }
    assert PrivacyAccountant().remaining_epsilon is None


@pytest.mark.parametrize(("epsilon", "sigma"), [(1, 7.461263), (5, 1.783737), (10, 0.999777)])
def test_sigma_is_the_exact_one(epsilon, sigma):
    assert GaussianMechanism(epsilon, 1e-5, 2).sigma == pytest.approx(sigma, abs=1e-6)


def test_rows_are_clipped_before_the_noise_and_left_alone_when_off():
    rows, sanitizer = np.array([[6.0, 8.0], [0.3, 0.4], [0, 0]]), EmbeddingSanitizer(DPConfig(clipping_norm=2))
    signal = sanitizer.sanitize(rows, seed=1) - sanitizer.sanitize(0 * rows, seed=1)
    np.testing.assert_allclose(signal, [[1.2, 1.6], [0.3, 0.4], [0, 0]], atol=1e-6)  # the step of the noise
    off = EmbeddingSanitizer(DPConfig(enabled=False))
    assert np.array_equal(off.sanitize(rows), rows) and off.get_privacy_spent() == (0.0, 0.0)


@pytest.mark.parametrize("clients", [5, 10])
def test_the_robustness_example(clients):
    RobustnessConfig(
        enabled=True, aggregation_method="coordinate_median", client_scoring_method="zscore", zscore_threshold=2.5
    )
    updates = gaussian_updates(clients)
    poisoned = ModelPoisoningAttack(attack_type="scaling", scale_factor=100.0).apply(updates, malicious_indices=[0, 1])
    flagged = [s for s in ZScoreDetector(threshold=2.5).score_clients(poisoned) if s["is_outlier"]]
    bank, stats = CoordinateMedianAggregator().aggregate(poisoned)
    assert [score.client_id for score in flagged] == [0, 1] and flagged[0].is_outlier is True
    assert flagged[0].details["mean_norm"] == pytest.approx(np.linalg.norm(poisoned[0], axis=1).mean())
    assert {"std_norm", "max_norm", "z_mean_norm", "z_std_norm", "z_max_norm"} <= flagged[0].details.keys()
    assert bank.shape == stats["output_shape"] == (100, 64) and np.abs(bank).max() < 6
    assert (stats["num_clients_used"], stats["client_sizes"][:2]) == (clients, [100, 101])
    assert all(np.array_equal(a, b) for a, b in zip(updates, gaussian_updates(clients), strict=True))


@pytest.mark.parametrize(("clients", "dim"), [(5, 64), (10, 64), (5, 8)])
def test_honest_gaussian_clients_are_rarely_flagged(clients, dim):
    scores = [s for seed in range(30) for s in ZScoreDetector(2.5).score_clients(gaussian_updates(clients, seed, dim))]
    assert np.mean([score.is_outlier for score in scores]) <= 0.02


@pytest.mark.parametrize("attack", ["scaling", "noise", "sign_flip"])
def test_the_median_keeps_real_patches_under_any_minority(attack):
    kinds, banks = clustered_banks(7)
    poisoned = ModelPoisoningAttack(attack, seed=0).apply(banks, [0, 1, 2])
    bank, stats = CoordinateMedianAggregator(420).aggregate([*poisoned, np.empty((0, 16))])
    assert distances(kinds, bank).min(1).max() < 0.5  # the kinds lie about 5 apart
    assert stats["num_clients"] == 8 and stats["num_clients_used"] == 7
    assert [score.is_outlier for score in ZScoreDetector(2.5).score_clients(poisoned)] == [True] * 3 + [False] * 4


def test_the_attacks_are_the_documented_formulas():
    updates = gaussian_updates(2)
    assert np.array_equal(ModelPoisoningAttack("sign_flip").apply(updates, [1, 1])[1], -updates[1])
    assert np.array_equal(ModelPoisoningAttack("scaling", 3).apply(updates, [1])[1], 3 * updates[1])
    first, second = ModelPoisoningAttack("noise", noise_std=2, seed=0).apply(updates, [1])
    assert (second - updates[1]).std() == pytest.approx(2, rel=0.05)
    assert np.array_equal(first, updates[0]) and first is not updates[0]


def test_a_nan_client_is_an_outlier_and_no_clients_give_no_scores():
    updates = gaussian_updates(5)
    updates[3][0, 0] = np.nan
    assert [score.is_outlier for score in ZScoreDetector().score_clients(updates)] == [False, False, False, True, False]
    assert ZScoreDetector().score_clients([]) == []


def test_the_fairness_example():
    groups = {"client_0": 0.85, "client_1": 0.82, "client_2": 0.78, "client_3": 0.88, "client_4": 0.80}
    metrics = vars(fairness.compute_all_metrics(groups)).copy()
    assert metrics.pop("group_performances") == groups
    expected = {"jains_index": 0.9981508032, "performance_gap": 0.1, "worst_case": 0.78, "mean": 0.826, "n_groups": 5}
    expected |= {"coefficient_of_variation": 0.0430421037, "variance": 0.001264, "std": 0.0355527777}
    assert metrics == pytest.approx(expected, abs=1e-9)
    assert fairness.compute_coefficient_of_variation([0, 0]) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: DPConfig(epsilon=float("inf")),
        lambda: DPConfig(epsilon=float("nan")),
        lambda: DPConfig(delta=1),
        lambda: DPConfig(clipping_norm=0),
        lambda: EmbeddingSanitizer(DPConfig()).sanitize(np.ones(3)),
        lambda: EmbeddingSanitizer(DPConfig()).sanitize(np.full((1, 3), np.nan)),
        lambda: PrivacyAccountant().step(),
        lambda: PrivacyAccountant(1, 1e-5).step(-1),
        lambda: RobustnessConfig(aggregation_method="mean"),
        lambda: RobustnessConfig(trim_fraction=0.5),
        lambda: RobustnessConfig(num_byzantine=-1),
        lambda: ZScoreDetector(0),
        lambda: CoordinateMedianAggregator().aggregate([np.empty((0, 3))]),
        lambda: CoordinateMedianAggregator().aggregate([np.ones((2, 3)), np.ones((2, 4))]),
        lambda: ModelPoisoningAttack("other"),
        lambda: ModelPoisoningAttack().apply([np.ones((2, 3))], [-1]),
        lambda: ModelPoisoningAttack().apply([np.ones((2, 3))], [1]),
        lambda: fairness.compute_all_metrics({}),
        lambda: fairness.compute_all_metrics({"a": 0, "b": 0}),
        lambda: fairness.FairnessConfig(evaluation_dimensions=["site"]),
        lambda: fairness.FairnessConfig(max_fpr=0),
    ],
)
def test_invalid_arguments_raise_value_error(call):
    with pytest.raises(ValueError):
        call()
