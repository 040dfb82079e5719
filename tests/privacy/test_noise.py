"""The noise itself: its distribution, its source, and its grid."""

import numpy as np
import pytest
from scipy import stats

from fedrobust.privacy import GaussianMechanism
from fedrobust.privacy.guarantee import PrivacyGuarantee
from fedrobust.privacy.noise import discrete_gaussian


@pytest.mark.parametrize("scale", [1, 3, 8])
def test_each_whole_number_has_the_discrete_gaussians_probability(scale):
    drawn, values = (
        discrete_gaussian(scale, 400_000, np.random.default_rng(0).bytes),
        np.arange(-20 * scale, 20 * scale + 1),
    )
    weights, edge = np.exp(-(values**2) / (2 * scale**2)), 4 * scale
    expected = np.bincount(values.clip(-edge, edge) + edge, weights / weights.sum()) * len(drawn)
    assert stats.chisquare(np.bincount(drawn.clip(-edge, edge) + edge), expected).pvalue > 1e-3


def test_the_noise_is_normal_and_no_global_seed_repeats_it():
    import torch

    mechanism, draws = GaussianMechanism(1, 1e-5, 2), []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        draws.append(mechanism.add_noise(np.zeros(300_000)) / mechanism.sigma)
    assert stats.kstest(draws[0], "norm").pvalue > 1e-9 and abs(np.corrcoef(draws)[0, 1]) < 0.02


@pytest.mark.parametrize(("given", "returned"), [("f2", "f2"), ("f4", "f4"), ("f8", "f8"), ("i4", "f8")])
def test_a_seed_repeats_it_and_the_type_stays(given, returned):
    first, again, other = (GaussianMechanism(1, 1e-5, 1).add_noise(np.ones((3, 5), given), seed) for seed in (1, 1, 2))
    assert first.dtype == returned and np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    "release",
    [
        GaussianMechanism(1, 1e-5, 1).add_noise,
        lambda exact: PrivacyGuarantee(1, 1e-5, 5).with_noise(exact, 1.0),
        lambda exact: PrivacyGuarantee(1, 1e-5, 5, shared=True).with_noise(exact, 1.0),
    ],
)
def test_releases_of_any_input_lie_on_one_grid_and_fill_it(release):
    steps = set()
    for signal in (0, 1 / 128, 1e-9, np.pi):
        whole = release(np.full(4000, signal, float)) * 2**30
        assert (whole % 1 == 0).all()
        steps.add(int(np.gcd.reduce(whole.astype(np.int64))))
    assert len(steps) == 1
