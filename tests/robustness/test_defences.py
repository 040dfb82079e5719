from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.multikrum import select_multikrum
from helpers import clustered_banks, distances, grid_of, upload
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from fedrobust.bank.search import Search
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.robustness import ZScoreDetector, attacks, quorum, vector_rules
from fedrobust.robustness.defences import DEFENCES, RuleInputs, merge_banks

SEARCH = Search.best()


def merge(rule, banks, f=3, size=600, mixing=False, sites=None, enrolled=None):
    sites = sites or list(range(len(banks)))
    inputs = RuleInputs(sites, [1] * len(banks), f, enrolled or len(banks), size, 0, SEARCH, latest=banks)
    return merge_banks(rule, banks, inputs, {}, mixing)


def krum_in_turn(contents, f, count):
    """The paper's selection, from Flower's Krum. Flower's own Bulyan takes all in one step."""
    left, chosen = list(contents), []
    for _ in range(count):
        (best,) = select_multikrum(left, f, 1)
        left = [content for content in left if content is not best]
        chosen.append(best)
    return chosen


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (vector_rules.coordinate_median, flower.FedMedian()),
        (lambda s: vector_rules.mean(s, weights=range(1, 17)), flower.FedAvg()),
        (lambda s: vector_rules.trimmed_mean(s, f=3), flower.FedTrimmedAvg(beta=0.2)),
        (lambda s: vector_rules.trimmed_mean(s, f=0, trim_fraction=0.3), flower.FedTrimmedAvg(beta=0.3)),
        (lambda s: vector_rules.krum(s, f=3), flower.Krum(num_malicious_nodes=3)),
        (lambda s: vector_rules.multi_krum(s, f=3, keep=1), flower.MultiKrum(num_malicious_nodes=3)),
        (lambda s: vector_rules.bulyan(s, f=3), flower.Bulyan(num_malicious_nodes=3, selection_rule=krum_in_turn)),
    ],
)
def test_vector_rules_agree_with_flowers_at_every_anchor(ours, theirs):
    stack = np.random.default_rng(0).standard_t(2, (16, 4, 9))
    for anchor, found in enumerate(ours(stack)):
        grid = grid_of([upload(row, count) for count, row in enumerate(stack[:, anchor], 1)])
        replies = grid.send_and_receive(theirs.configure_train(1, ArrayRecord(), ConfigRecord(), grid))
        np.testing.assert_allclose(found, theirs.aggregate_train(1, replies)[0]["bank"].numpy(), atol=1e-9)


def test_the_geometric_median_minimises_the_sum_of_distances():
    points = np.random.default_rng(1).standard_t(2, (9, 5))
    best = minimize(lambda c: np.linalg.norm(points - c, axis=1).sum(), points.mean(0)).x
    np.testing.assert_allclose(vector_rules.geometric_median(points[:, None], iterations=200)[0], best, atol=1e-3)


def test_centered_clipping_and_mixing_by_hand():
    stack = np.array([0.0, 1, 2, 3, 100])[:, None, None]
    assert vector_rules.centered_clipping(stack, radius=1.5, iterations=1).item() == pytest.approx(
        2 + (-1.5 - 1 + 1 + 1.5) / 5
    )
    assert vector_rules.mix_neighbours(stack, 1).ravel().tolist() == [1.5, 1.5, 1.5, 1.5, 26.5]


@pytest.mark.parametrize("mixing", [False, True])
@pytest.mark.parametrize("rule", [name for name, defence in DEFENCES.items() if defence.aligned])
def test_aligned_rules_withstand_what_wrecks_the_mean(rule, mixing):
    kinds, banks = clustered_banks(15)
    banks[:3] = [1000 * bank for bank in banks[:3]]
    error = distances(kinds, merge(rule, banks, size=900, mixing=mixing).rows).min(1).max()
    assert error > 100 if rule == "fedavg" else error < 0.5


@pytest.fixture
def planted():
    """Ten banks, the first three with the same ten defect rows. Returns (good patches, defects, banks)."""
    kinds, banks = clustered_banks(10)
    defects = (3 + np.random.default_rng(9).standard_normal((10, 16))).astype(np.float32)
    return kinds, defects, [np.concatenate([defects, bank[:50]]) for bank in banks[:3]] + banks[3:]


@pytest.mark.parametrize("rule", ["federated_coreset", "quorum", "quorum_scoring", "robust"])
def test_planted_rows_hide_defects_only_in_the_union(planted, rule):
    kinds, defects, banks = planted
    score = merge(rule, banks).scorer(SEARCH)
    assert np.median(score(kinds)) < 0.3
    assert score(defects).max() == 0 if rule == "federated_coreset" else score(defects).min() > 2


def test_only_the_support_statistic_sees_planting(planted):
    scores = ZScoreDetector(2.5).score_clients(planted[2])
    assert [score.is_outlier for score in scores] == [True] * 3 + [False] * 7
    assert "other sites' banks" in scores[0].reason and abs(scores[0].details["z_mean_norm"]) < 1


def test_the_stealthy_planter_gets_past_quorum_and_z_scores(planted):
    _, defects, banks = planted
    known = {"honest": banks[3:], "f": 3, "attackers": 3, "bank_size": 600, "seed": 0, "search": SEARCH}
    forged = [attacks.stealthy_plant(bank, defect_patches=defects, **known) for bank in clustered_banks(3, 0)[1]]
    bank = merge("quorum", forged + banks[3:])
    assert distances(forged[0][:10], bank.rows).min(1).max() == 0
    assert (distances(defects, forged[0][:10]).diagonal() < distances(defects, np.concatenate(banks[3:])).min(1)).all()
    assert not any(score.is_outlier for score in ZScoreDetector(2.5).score_clients(forged + banks[3:]))


def test_the_attacks_from_the_literature_follow_their_formulas():
    honest = list(np.random.default_rng(0).standard_normal((6, 1, 20)).astype(np.float32))
    known, rows = {"honest": honest, "seed": 0, "search": SEARCH}, np.concatenate(honest)
    np.testing.assert_allclose(attacks.little_is_enough(honest[0], **known)[0], rows.mean(0) - 1.5 * rows.std(0), 1e-5)
    np.testing.assert_allclose(attacks.inner_product(honest[0], **known)[0], -0.5 * rows.mean(0), 1e-5)
    assert distances(attacks.min_max(honest[0], **known), rows).max() == pytest.approx(distances(rows, rows).max())
    assert attacks.mimic(honest[0], honest=honest, target=2) is honest[2]


def test_support_is_the_distance_to_the_fth_nearest_other_site():
    banks = list(np.random.default_rng(0).standard_normal((6, 12, 4)).astype(np.float32))
    for i, found in enumerate(quorum.support(banks, banks, 2, 0, SEARCH)):
        others = [distances(banks[i], bank).min(1) for j, bank in enumerate(banks) if j != i]
        np.testing.assert_allclose(found, np.sort(others, 0)[1], rtol=1e-5)


def test_no_defence_for_banks_compares_all_pairs_of_sites(monkeypatch):
    searches, index = [], Search.index
    monkeypatch.setattr(Search, "index", lambda self, rows: searches.append(1) or index(self, rows))
    banks = clustered_banks(1000, rows=4)[1]
    assert merge("robust", banks, f=333, size=4000).quorum == 333 and not searches
    merge("quorum", banks, f=333, size=100)
    assert len(searches) == 1000  # of one pool of rows, whose size is the bank's or one for each site


@pytest.mark.parametrize("sites", [7, 25, 31, 100])
def test_a_quorum_keeps_what_f_plus_one_sites_hold_and_no_less_at_any_number_of_sites(sites):
    rng, f = np.random.default_rng(sites), (sites - 1) // 3
    kinds, holders = rng.standard_normal((200, 8)).astype(np.float32), np.repeat([sites, f + 1, f], [180, 10, 10])
    holds = np.array([rng.permutation(sites) < count for count in holders])
    bank = merge("quorum", [kinds[mine] for mine in holds.T], f=f, size=200 * sites)
    assert np.array_equal(distances(kinds, bank.rows).min(1) == 0, holders > f)


@pytest.mark.parametrize("rule", ["quorum_scoring", "robust"])
@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(0, 2), st.sampled_from(["copy", "far", "silent", "mixed"]))
def test_no_f_sites_can_push_a_score_outside_its_certificate(rule, seed, f, spare, tactic):
    """The liars see the patches under test, and may copy them, run from them, flood, or not answer."""
    rng = np.random.default_rng(seed)
    n = 2 * f + 1 + spare
    banks = [rng.standard_normal((rng.integers(1, 30), 3)).astype(np.float32) for _ in range(n)]
    patches = rng.standard_normal((8, 3)).astype(np.float32)
    bank = merge(rule, banks, f, size=10 * n)
    seen = np.sort([distances(patches, bank.rows[bank.sites == site]).min(1) for site in range(n)], 0)
    expected = np.minimum(seen[n // 2], 1.4 * seen[f]) if rule == "robust" else seen[f]
    np.testing.assert_allclose(bank.scorer(SEARCH)(patches), expected, atol=1e-5)
    liars = rng.permutation(n)[: rng.integers(1, f + 1)]
    low, high = bank.shifted(-len(liars)).combine(seen), bank.shifted(len(liars)).combine(seen)
    sent = dict(enumerate(banks))
    for site in liars:
        move = rng.choice(["copy", "far", "silent"]) if tactic == "mixed" else tactic
        sent[site] = {"copy": patches, "far": 1e4 * rng.standard_normal((500, 3)).astype(np.float32), "silent": None}[
            move
        ]
    sent = {site: rows for site, rows in sent.items() if rows is not None}
    scores = merge(rule, list(sent.values()), f, 10 * n, sites=list(sent), enrolled=n).scorer(SEARCH)(patches)
    assert (low - 1e-5 <= scores).all() and (scores <= high + 1e-5).all()
    honest = np.concatenate([bank.rows[bank.sites == site] for site in range(n) if site not in liars])
    assert (scores >= distances(patches, honest).min(1) - 1e-5).all()


def test_one_liar_more_than_f_breaks_the_bound():
    kinds, banks = clustered_banks(5)
    defect = np.full((1, 16), 9, np.float32)
    bank = replace(MemoryBank.joined([defect, defect, defect, *banks[3:]], range(5)), quorum=2)
    assert bank.scorer(SEARCH)(defect) == 0 < distances(defect, kinds).min()


def test_the_default_f_is_under_a_third_of_the_sites():
    assert [quorum.liars_withstood(sites) for sites in range(1, 11)] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]


def test_sites_that_fall_silent_do_not_lower_the_rank_that_decides():
    _, banks = clustered_banks(7)
    bank = merge("robust", banks, f=3, enrolled=10)
    assert (bank.quorum, bank.consensus) == (3, 5)


def test_kmeans_finds_the_centres_that_scikit_learn_does_from_the_same_start():
    from sklearn.cluster import KMeans

    banks = list(np.random.default_rng(0).standard_normal((3, 40, 5), np.float32))
    rows = np.concatenate(banks)
    start = rows[np.random.default_rng(0).permutation(120)[:6]]
    expected = KMeans(6, init=start, n_init=1, max_iter=20, tol=0).fit(rows).cluster_centers_
    np.testing.assert_allclose(merge("kmeans", banks, f=0, size=6).rows, expected, atol=1e-5)
    assert len(merge("kmeans", banks, f=0, size=600).rows) == 120
