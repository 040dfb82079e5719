import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import Strategy
from helpers import LocalGrid, clustered_banks, distances, grid_of, upload

from fedrobust import FedRobustError
from fedrobust.robustness import RobustnessConfig
from fedrobust.robustness.defences import DEFENCES
from fedrobust.strategies import BankStrategy, CoordinateMedian, FedAvg, FederatedCoreset, ZScoreFilter, robust_strategy
from fedrobust.transport import protocol


def merged(rule, contents, **options):
    grid = grid_of(contents)
    strategy = BankStrategy(rule, sites=grid.nodes, **{"bank_size": 100} | options)
    strategy.start(grid, ArrayRecord())
    return strategy


@pytest.mark.parametrize("kind", [FederatedCoreset, FedAvg, CoordinateMedian])
def test_a_flower_user_needs_only_the_strategy_and_a_grid(kind):
    kinds, banks = clustered_banks(5)
    strategy = kind(bank_size=300)
    result = strategy.start(grid_of([upload(bank) for bank in banks]), ArrayRecord(), num_rounds=2)
    assert isinstance(strategy, Strategy)
    assert distances(kinds, result.arrays["bank"].numpy()).min(1).max() < 0.3
    assert result.evaluate_metrics_clientapp == {2: {"threshold": 3.0}}


@pytest.mark.parametrize("rule", DEFENCES)
def test_the_bank_depends_on_neither_reply_order_nor_node_ids(rule):
    contents = [upload(bank) for bank in clustered_banks(7)[1]]
    first, second = (merged(rule, contents, num_byzantine=1).bank for _ in range(2))
    assert np.array_equal(first.rows, second.rows) and len(first.rows) <= 100


def test_fedavg_weighs_by_images():
    rows = [np.array([[0.0, 0], [100, 0]]), np.array([[100.0, 4], [0, 4]])]
    contents = [upload(rows[0], 30), upload(rows[1], 10)]
    assert set(map(tuple, merged("fedavg", contents).bank.rows.tolist())) == {(0, 1), (100, 1)}
    assert set(merged("fedavg", contents, weighted_by_samples=False).bank.rows[:, 1]) == {2}


def test_the_three_unions_share_rows_out_as_documented():
    rng = np.random.default_rng(0)
    contents = [upload(scale * rng.standard_normal((n, 8))) for n, scale in ((900, 1), (100, 50))]

    def kept(rule, **options):
        return np.bincount(merged(rule, contents, bank_size=500, **options).bank.sites).tolist()

    assert kept("simple_concatenate") == [400, 100]
    assert kept("federated_coreset", oversample_factor=1.8) == [410, 90]
    assert kept("federated_coreset", oversample_factor=1.8, weighted_by_samples=False) == [400, 100]
    contents[1] = upload(rng.standard_normal((300, 8)))
    assert kept("diversity_preserving") == [100 + 225, 100 + 75]


GOOD = clustered_banks(1)[1][0]
BAD_REPLIES = {
    "NaN or infinity": upload(np.where(GOOD > 5, np.nan, GOOD)),
    "NaN or infinity ": upload(np.where(GOOD > 5, np.inf, GOOD)),
    "enormous": upload(GOOD.astype(float) * 1e300),
    "not [rows, features]": upload(GOOD[None]),
    "3 features, not 16": upload(GOOD[:, :3]),
    "does not hold floats": upload(GOOD.astype(int)),
    "oversize": upload(np.tile(GOOD, (4, 1))),
    "empty": upload(GOOD[:0]),
    "no array": RecordDict(),
    "cannot be decoded": RecordDict(
        {"arrays": ArrayRecord({"bank": Array("float32", (2, 16), "numpy.ndarray", b"x")})}
    ),
    "impossible number": upload(GOOD, -1),
    "impossible number ": upload(GOOD, 2.5),
    "impossible number  ": upload(GOOD, 10**12),
    "more than its 60 rows": upload(GOOD, 50),
    "failed: out of disk": RuntimeError("out of disk"),
    "did not answer": None,
}


@pytest.mark.parametrize("cause", BAD_REPLIES)
def test_a_bad_reply_drops_and_names_its_site(cause, caplog):
    contents = [upload(bank) for bank in clustered_banks(4)[1]]
    strategy = merged("simple_concatenate", [*contents[:2], BAD_REPLIES[cause], *contents[2:]], rows_per_image=6)
    assert list(strategy.roster.dropped) == [2] and cause.strip() in strategy.roster.dropped[2]
    assert "site 2 is dropped" in caplog.text
    assert np.array_equal(strategy.bank.rows, merged("simple_concatenate", contents).bank.rows)


def test_too_few_replies_end_the_run():
    with pytest.raises(FedRobustError, match=r"only 2 of 5 sites.*site 0 did not answer"):
        merged("fedavg", [None, None, None, upload(GOOD), upload(GOOD)])


def test_a_rule_checks_the_sites_it_needs():
    with pytest.raises(FedRobustError, match="bulyan needs at least 15 sites to withstand f = 3"):
        merged("bulyan", [upload(GOOD)] * 10)


def test_dropped_sites_count_among_the_f_and_that_is_said(caplog):
    assert len(merged("krum", [None] * 3 + [upload(GOOD)] * 7).bank.rows) == 100
    assert "among the f = 3, so krum withstands 2 more" in caplog.text and "threshold withstands 0 more" in caplog.text


def test_a_false_count_drops_nobody_and_weighs_at_most_a_hundred_times_the_median():
    assert not merged(
        "robust", [upload(GOOD, count) for count in (1, 6, 8, 600, 900)], false_alarm_rate=None
    ).roster.dropped
    contents = [upload(np.full((1, 2), value), count) for value, count in ((0.0, 10), (0.0, 10), (1.0, 50_000))]
    assert merged("fedavg", contents).bank.rows[0, 0] == pytest.approx(1000 / 1020)


@pytest.mark.parametrize("rule", ["fedavg", "federated_coreset"])
def test_flagged_sites_are_really_left_out(rule):
    banks = clustered_banks(7)[1]
    grid = grid_of([upload(bank) for bank in (100 * banks[0], -banks[1], *banks[2:])])
    screen = ZScoreFilter(BankStrategy(rule, bank_size=100, sites=grid.nodes))
    screen.start(grid, ArrayRecord(), 1)
    flagged = screen.strategy.roster.flagged
    assert list(flagged) == [0, 1] and all("against a median of" in reason for reason in flagged.values())
    assert np.array_equal(screen.strategy.bank.rows, merged(rule, [upload(bank) for bank in banks[2:]]).bank.rows)


def test_a_robustness_config_makes_a_strategy():
    strategy = robust_strategy(RobustnessConfig(True, "trimmed_mean", trim_fraction=0.2, zscore_threshold=4))
    assert (strategy.threshold, strategy.strategy.rule, strategy.strategy.params) == (
        4,
        "trimmed_mean",
        {"trim_fraction": 0.2},
    )
    assert robust_strategy(RobustnessConfig()).rule == "federated_coreset"


@pytest.mark.parametrize(("rule", "threshold"), [("federated_coreset", 50), ("coordinate_median", 1)])
def test_only_a_defence_bounds_the_threshold(rule, threshold):
    def app(message, context):
        scores = np.full(10, (1.0, 1.0, 1.0, 50.0)[context.node_config["partition-id"]])
        training = message.metadata.message_type == "train"
        return Message(
            upload(GOOD) if training else RecordDict({"arrays": protocol.pack(scores=scores)}), reply_to=message
        )

    strategy = BankStrategy(rule, num_byzantine=1)
    strategy.start(LocalGrid(app, 4), ArrayRecord())
    assert strategy.threshold.value == threshold


def test_a_strategy_aggregates_replies_that_it_did_not_ask_for():
    """As Flower's own tests of strategies do."""
    grid = grid_of([upload(bank) for bank in clustered_banks(3)[1]])
    replies = grid.send_and_receive(Message(RecordDict(), node, "train") for node in grid.nodes)
    arrays, metrics = FederatedCoreset(bank_size=50).aggregate_train(1, replies)
    assert arrays["bank"].shape == (50, 16) and metrics["sites"] == 3


def test_a_filter_uses_its_present_settings_and_leaves_its_strategy_and_the_users_keys_alone():
    banks, seen = clustered_banks(7)[1], []
    grid = grid_of([upload(bank) for bank in (100 * banks[0], *banks[1:])])
    app, first, second = grid.app, *(BankStrategy("fedavg", bank_size=50, sites=grid.nodes) for _ in range(2))
    grid.app = lambda message, context: seen.append(dict(message.content["config"])) or app(message, context)
    screen = ZScoreFilter(first, threshold=1e9)
    screen.strategy, screen.threshold = second, 2.5
    screen.start(grid, ArrayRecord(), 2, train_config=ConfigRecord({"share": "mine"}))
    first.start(grid, ArrayRecord())
    assert list(second.roster.flagged) == [0] and not first.roster.flagged
    assert seen[0].items() >= {"share": "mine", "server-round": 1, "max-rows": 100}.items()
