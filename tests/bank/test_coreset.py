import numpy as np
import pytest
from helpers import distances, python
from hypothesis import given
from hypothesis import strategies as st

from fedrobust.bank import build, coreset, select_coreset
from fedrobust.bank.coreset import farthest_first, projection


def plain_greedy(rows, k, start=None):
    rows = rows.astype(np.float64)
    nearest = np.full(len(rows), np.inf) if start is None else np.square(rows[:, None] - start).sum(2).min(1)
    picks = []
    for _ in range(k):
        picks.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, np.square(rows - rows[picks[-1]]).sum(1))
        nearest[picks[-1]] = -np.inf
    return picks


@pytest.mark.parametrize("offset", [0, 1e4])
def test_picks_are_those_of_plain_greedy(offset):
    rng = np.random.default_rng(0)
    rows = (offset + rng.standard_normal((12_000, 24)) * rng.uniform(0.2, 2, (12_000, 1))).astype(np.float32)
    assert select_coreset(rows, 1500).tolist() == plain_greedy(rows, 1500)


@given(st.integers(0, 10**6), st.integers(1, 150), st.integers(1, 8), st.booleans())
def test_ties_and_duplicates_across_small_blocks(seed, n, block, continued):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 4, (n, 3)).astype(np.float32)
    start = rng.integers(0, 4, (3, 3)).astype(np.float32) if continued else None
    k = int(rng.integers(0, n + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coreset, "_BLOCK", block)
        assert farthest_first(rows, k, start).tolist() == plain_greedy(rows, k, start)


def test_selection_stops_at_the_radius():
    rows = np.random.default_rng(1).standard_normal((500, 4))
    picks = farthest_first(rows, 500, radius=1.0)
    assert distances(rows, rows[picks]).min(1).max() <= 1 < distances(rows, rows[picks[:-1]]).min(1).max()


def test_asking_for_more_rows_than_there_are_gives_each_once():
    assert sorted(select_coreset(np.zeros((5, 2)), 9)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("rows", "k"), [(np.full((3, 2), np.nan), 1), (np.zeros(3), 1), (np.zeros((3, 2)), -1)])
def test_bad_arguments(rows, k):
    with pytest.raises(ValueError):
        select_coreset(rows, k)


@pytest.mark.parametrize("memory", [0, 2**28])
def test_a_bank_is_greedy_on_the_projection_in_memory_or_on_disk(memory, monkeypatch):
    monkeypatch.setattr(build, "_BYTES_IN_MEMORY", memory)
    images = list(np.random.default_rng(2).standard_normal((7, 40, 200)).astype(np.float32))
    pooled = np.concatenate(images)
    expected = pooled[plain_greedy(pooled @ projection(200, 5), 30)]
    np.testing.assert_array_equal(build.build_bank(images, images.__getitem__, 30, 5), expected)


def test_the_maths_imports_with_numpy_alone():
    absent = "flwr ray faiss scipy pydantic rich yaml pandas"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); import numpy, fedrobust.bank as b"
    result = python("-c", code + "; print(b.select_coreset(numpy.eye(3), 2))")
    assert result.stdout == "[0 1]\n", result.stderr
