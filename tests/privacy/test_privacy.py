import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from helpers import SMALL_FLAGS, LocalGrid, joined_sites, python, small_config
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import integrate, stats

from fedrobust import FedRobustError, load_model
from fedrobust.audit.privacy.canary import lower_bounds
from fedrobust.bank.search import Search
from fedrobust.cli import main
from fedrobust.compat import secagg
from fedrobust.data.holdout import held_out_privately
from fedrobust.data.images import Photo
from fedrobust.detector.detector import SITE_DATA
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.private_site import PrivateSite
from fedrobust.methods import PerImageVectors, Settings
from fedrobust.methods.gaussian import Gaussian
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.gaussian.moments import moment_matrix
from fedrobust.models import threshold
from fedrobust.privacy import guarantee, noise, statistics
from fedrobust.privacy.accountant import noise_multiplier
from fedrobust.privacy.gaussian import exact_delta, exact_epsilon, exact_multiplier
from fedrobust.privacy.ledger import Ledger, LedgerEntry, Refusal, Release
from fedrobust.simulation.launch import simulated_sites
from fedrobust.strategies.adapter import SecureSumStrategy
from fedrobust.transport import protocol
from fedrobust.updates.aggregator import Received
from fedrobust.updates.messages import Request

MATRIX = np.random.default_rng(0).standard_normal((384, 16)).astype(np.float32)
GAUSSIAN = Gaussian(Settings())


def moments(patches, matrix):
    return GAUSSIAN.contribute(PerImageVectors("moments"), Whitening(matrix), patches, np.ones(len(patches), bool))


@pytest.fixture(autouse=True)
def _repeatable_noise(request, monkeypatch):
    """So that no test of accuracy can fail by chance. Those about the noise's source keep the real one."""
    if "seed" not in request.node.name:
        monkeypatch.setattr(noise, "secret_bytes", np.random.default_rng(0).bytes)


@pytest.mark.parametrize("epsilon", [0.1, 1, 5, 100])
def test_the_noise_is_never_less_than_exact_and_barely_more(epsilon):
    exact = exact_multiplier(epsilon, 1e-5)
    assert exact <= noise_multiplier(epsilon, 1e-5) <= 1.01 * exact
    assert exact_epsilon(exact, 1e-5) == pytest.approx(epsilon)


def test_the_exact_curve_is_the_integral_that_defines_it():
    def excess(x):
        return max(0, stats.norm.pdf(x, 1, 0.8) - math.exp(2) * stats.norm.pdf(x, 0, 0.8))

    assert exact_delta(2, 0.8) == pytest.approx(integrate.quad(excess, 0, 12, points=[1.78])[0], rel=1e-7)


@given(arrays("f4", (5, 3), elements=st.floats(width=32)), arrays("f8", 4, elements=st.floats()), st.floats())
def test_no_patches_vector_or_score_adds_more_than_length_one(patches, vector, score):
    with np.errstate(all="ignore"):
        for added in (moments(patches, MATRIX[:3]), vector, threshold.bump(score)):
            assert np.linalg.norm(statistics.clipped(added)) <= 1 + 1e-12
    assert statistics.clipped(np.array([0.3, 0.4])).tolist() == [0.3, 0.4]


def test_a_moment_share_is_the_second_moment_at_unit_frobenius_norm():
    patches = np.random.default_rng(1).standard_normal((30, 384))
    second = (patches @ MATRIX).T @ (patches @ MATRIX)
    found = moment_matrix(moments(patches, MATRIX), 16)
    np.testing.assert_allclose(found, second / np.linalg.norm(second), atol=1e-12)


@pytest.fixture
def sites(make_config, tmp_path):
    """Saves the sites of a private config, and returns them with a grid that reaches them."""

    def make(**privacy):
        config = make_config(differential_privacy={"epsilon": 5} | privacy)
        return joined_sites(config, tmp_path), LocalGrid(simulated_sites(tmp_path), 5)

    return make


def ask(grid, kind="train", matrix=MATRIX, **config):
    given = {"job": "job", "server-round": 1, "max-rows": 100, "share": 1.0, "statistic": "rows"} | config
    arrays = protocol.pack(matrix=matrix) if given["statistic"] != "rows" else ArrayRecord()
    content = {"arrays": arrays, "config": ConfigRecord(given)}
    return grid.send_and_receive([Message(RecordDict(content), next(iter(grid.nodes)), kind)])[0]


def test_one_arbitrary_image_moves_each_release_by_at_most_one(sites, tmp_path):
    site, model = sites()[0][0], Whitening(MATRIX)
    exact = {name: site.exact(Request(name, 1, model)) for name in ("count", "moments", "scores")}

    @given(arrays("u1", st.tuples(st.integers(1, 40), st.integers(1, 40), st.just(3))), st.booleans())
    def check(pixels, held_out):
        Image.fromarray(pixels).save(tmp_path / "extra.png")
        extra = replace(Photo.checked(tmp_path / "extra.png"), calibration=held_out)
        neighbour, held_out = replace(site, photos=[extra, *site.photos]), held_out_privately(extra, site.config.seed)
        for name, before in exact.items():
            moved = np.linalg.norm(neighbour.exact(Request(name, 1, model)) - before)
            assert moved == pytest.approx(1 if (name == "scores") == held_out else 0, abs=1e-9)

    check()


def test_a_site_adds_the_noise_that_its_share_calls_for(sites):
    made, grid = sites()
    wide = np.eye(384, 128, dtype=np.float32)
    sent = ask(grid, matrix=wide, statistic="moments", share=0.25).content["arrays"]["release"].numpy()
    assert (sent - made[0].exact(Request("moments", 1, Whitening(wide)))).std() == pytest.approx(2 * 0.892, rel=0.05)


def test_the_steps_spend_one_budget_on_each_image():
    for rounds in (1, 50, 1000):
        assert sum(step.share for step in Gaussian(Settings(rounds=rounds)).rounds) == pytest.approx(1)


def test_a_site_refuses_to_overspend_whatever_it_is_asked(sites):
    _, grid = sites()
    assert not ask(grid, statistic="moments", share=0.7).has_error()
    refused = [
        ask(grid, statistic="count", share=0.31),
        *(ask(grid, statistic="moments", share=share) for share in (-0.5, 0.0, math.nan, math.inf, "0.1")),
        ask(grid, statistic="rows"),
        ask(grid, "evaluate", statistic="own_scores"),
        ask(grid, matrix=MATRIX[:5], statistic="moments", share=0.1),
        *(ask(grid, matrix=MATRIX.astype(kind), statistic="moments", share=0.1) for kind in (complex, np.longdouble)),
        ask(grid, job="../job", statistic="count", share=0.1),
        ask(grid, matrix=MATRIX * 1e30, statistic="scores", share=0.1),
    ]
    assert all(reply.has_error() for reply in refused) and "overspend" in refused[0].error.reason
    assert not ask(grid, statistic="count", share=0.3).has_error()


def test_rows_of_one_round_are_released_once(sites):
    _, grid = sites(unit="patch")
    first, again, later = (ask(grid, statistic="rows", **{"server-round": n}) for n in (1, 1, 2))
    assert first.content["arrays"]["bank"].numpy().std() == pytest.approx(1.7837, rel=0.02)
    assert np.array_equal(*(reply.content["arrays"]["bank"].numpy() for reply in (first, again))) and later.has_error()


def test_attackers_that_copy_an_honest_site_give_the_server_no_second_look(run, in_process):
    run(differential_privacy={"epsilon": 5}, attack={"type": "mimic", "malicious_fraction": 0.4})
    releases = [reply for reply in in_process if reply.metadata.message_type == "train"]
    second_round = {reply.content["arrays"]["release"].data for reply in releases[5:10]}
    assert len(second_round) == 3


def test_a_file_that_occurs_twice_is_refused(run, own_parts):
    shutil.copy(own_parts / "plate/train/good/0000.png", own_parts / "plate/train/good/again.png")
    with pytest.raises(FedRobustError, match=r"again\.png: is a copy of"):
        run(data__root=own_parts, differential_privacy={"epsilon": 5})


def test_a_failure_at_a_private_site_tells_the_server_nothing_and_is_paid_for(sites, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("secret-part.png")

    _, grid = sites()
    monkeypatch.setattr(PrivateSite, "exact", fail)
    config = protocol.write_request(Request("count", 1, share=0.5), ConfigRecord({"job": "job"}))
    message = Message(RecordDict({"arrays": ArrayRecord(), "config": config}), 5, "train")
    with pytest.raises(Refusal) as error:
        grid.app(message, Context(1, 5, {"partition-id": 0}, RecordDict(), {}))
    assert "secret" not in str(error.value) and error.value.__context__ is None
    assert len(json.loads((tmp_path / "job/0/ledger/job-site0.json").read_text())["releases"]) == 1


def fields(reply):
    return {(name, key) for name, record in reply.content.items() for key in record}


SECURE_SUM_FIELDS = {
    ("secaggplus_configs", key) for key in ("pk1", "pk2", "dsts", "ctxts", "masked_params", "nids", "shares")
}
SECURE_SUM_FIELDS |= {("fitres.num_examples", "num_examples"), ("fitres.status", "code"), ("fitres.status", "message")}


@pytest.mark.parametrize(
    ("privacy", "expected"),
    [
        ({}, {("arrays", "release")}),
        ({"noise": "shared"}, SECURE_SUM_FIELDS),
        ({"unit": "patch"}, {("arrays", "bank"), ("arrays", "release")}),
    ],
)
def test_a_private_run_and_every_field_that_its_sites_send(run, in_process, parts, tmp_path, privacy, expected):
    found, folder = run(differential_privacy={"epsilon": 50} | privacy), tmp_path / "out/plate"
    assert set().union(*map(fields, in_process)) == expected | {("metrics", "partition-id")}
    weights = [reply.content.get("fitres.num_examples") for reply in in_process]
    assert {record["num_examples"] for record in weights if record} <= {1}

    assert (
        found["privacy"].items() >= ({"epsilon": 50, "delta": 1e-5, "unit": "image", "noise": "site"} | privacy).items()
    )
    assert {"floor", "with_own_bank", "no_privacy", "centralized", "local"} <= found.keys()
    report = json.loads((folder / "share/privacy_report.json").read_text())
    assert (report["total_epsilon"], report["num_expenditures"], report["budget_exceeded"]) == (50, 1, False)
    assert sorted(path.name for path in (folder / "share").iterdir()) == [
        "global_memory_bank.npz",
        "model.json",
        "privacy_report.json",
    ]
    assert not (folder / "uploads").exists()
    assert ("conditional on the secure sum" in str(found["notes"])) == ("condition" in report) == ("noise" in privacy)
    recorded = (folder / "test_scores.csv").read_text().splitlines()[-1].split(",")
    scored = folder / ("share" if "unit" in privacy else "sites/4")
    assert load_model(scored).predict(recorded[1]).score == pytest.approx(float(recorded[3]), rel=1e-4)
    if "unit" in privacy:
        assert report["rows_per_image"] == 15  # a tenth of 12 x 12
        assert exact_delta(report["image_epsilon"], exact_multiplier(50, 1e-5) / math.sqrt(15)) == pytest.approx(1e-5)
        assert "protects one patch" in str(found["notes"])
    else:
        assert found["federated"]["auc_spro"]["0.3"] > found["floor"]["auc_spro"]["0.3"] + 0.1


def test_one_seed_gives_different_noise_and_a_small_budget_a_warning(run):
    first, second = (run(differential_privacy={"epsilon": 1}) for _ in range(2))
    assert first["privacy"]["noisy_count"] != second["privacy"]["noisy_count"]
    assert first["local"] == second["local"] and "probably too small" in str(first["notes"])


def test_a_robust_rule_holds_a_private_model_that_a_sum_loses(run):
    attacked = {"differential_privacy": {"epsilon": 100}, "attack": {"type": "noise", "params": {"noise_std": 1000}}}
    attacked["model__detector"] = "gaussian"  # with no own bank to fall back on
    summed, median = run(**attacked), run(**attacked, aggregation__strategy="coordinate_median")
    assert median["federated"]["auc_spro"]["0.3"] > max(0.7, summed["federated"]["auc_spro"]["0.3"] + 0.1)


@pytest.mark.parametrize("epsilon", [0.5, 100])
def test_a_private_patchcore_site_scores_by_its_own_bank_and_a_weak_gaussian_changes_nothing(run, tmp_path, epsilon):
    found = run(differential_privacy={"epsilon": epsilon}, federated__num_clients=2)
    installed = load_model(tmp_path / "out/plate/sites/0")
    assert installed.model.weight == (0.1 if epsilon == 100 else 0) and SITE_DATA in installed.notes
    assert load_model(tmp_path / "out/plate/share").model.bank_rows == 1
    patches = np.random.default_rng(0).standard_normal((1, 3, 3, 384), np.float32)
    scores = installed.model.scorer(Search.best())(patches[0])
    np.testing.assert_allclose(installed.model.module()(torch.tensor(patches))[0], scores, rtol=1e-3)
    assert found["federated"]["image_auroc"] > found["local"]["image_auroc"] - 0.03
    if epsilon < 1:
        assert found["federated"] == found["local"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "flagged"), [("plant_only", [0]), ("flood", [0]), ("stealthy_plant", []), ("none", [])]
)
def test_z_scores_see_planted_sums_but_for_stealthy_ones(run, attack, flagged):
    found = run(model__detector="gaussian", aggregation__client_scoring="zscore", attack__type=attack)
    assert found["flagged_clients"] == flagged


@pytest.mark.slow
def test_z_scores_see_an_inflated_private_sum(run):
    screened = {"aggregation__client_scoring": "zscore", "attack__type": "inflate_count"}
    assert run(differential_privacy={"epsilon": 100}, **screened)["flagged_clients"] == [0]


def test_z_scores_blame_a_reversed_release_and_not_one_that_is_only_noise():
    config = small_config(differential_privacy={"epsilon": 5}, aggregation__client_scoring="zscore")
    aggregator = Coordinator.of(config, (4, 4, 8), Search.best()).aggregator
    aggregator.roster.enrolled = set(range(7))
    sums = np.random.default_rng(0).normal(0, 0.9, (7, 400))
    sums[:, 0] += [-60, 0, 60, 60, 60, 60, 60]
    kept = aggregator.screened(
        Request("sum", 1, None, 1.0), Received(list(range(7)), dict(enumerate(sums)), sums.sum(0))
    )
    assert list(aggregator.roster.flagged) == [0] and np.allclose(kept.total, sums[1:].sum(0))


def secure_round(made, grid, **privacy):
    """The count and one round of moments. Returns the coordinator, and its sum less the exact one of these sites."""
    config = made[0].config
    config = config.model_copy(update={"differential_privacy": config.privacy.model_copy(update=privacy)})
    coordinator = Coordinator.of(config, made[0].store.shape, made[0].store.search)
    SecureSumStrategy(coordinator, grid.nodes, 9, timeout=60).start(
        grid, ArrayRecord(), 2, train_config=ConfigRecord({"job": "job"})
    )
    seen = coordinator.aggregator.transcript[-1]
    return coordinator, seen.total - sum(site.exact(seen.request) for site in made)


def test_the_secure_sum_holds_the_noise_of_one_release_and_survives_a_planned_dropout(sites):
    made, grid = sites(noise="shared", dropouts=1, colluders=1)
    made[4].leave()
    coordinator, added = secure_round(made[:4], grid)
    assert list(coordinator.roster.dropped) == [4]
    assert added.std() == pytest.approx(0.892 * math.sqrt(8 / 0.97) * math.sqrt(4 / 3), rel=0.13)
    made[3].leave()
    with pytest.raises(FedRobustError, match="abandoned"):
        secure_round(made, grid)


def test_the_secure_sum_is_exact_but_for_its_rounding(sites, monkeypatch):
    monkeypatch.setattr(noise, "discrete_gaussian", lambda scale, count, entropy: np.zeros(count, int))
    _, error = secure_round(*sites(noise="shared"))
    assert 0 < np.abs(error).max() <= 5 / 2 * 2**15 / 2**29


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_the_secure_sum_survives_two_dropouts_at_any_stage_and_asks_them_no_more(sites, monkeypatch, stage):
    monkeypatch.setattr(noise, "discrete_gaussian", lambda scale, count, entropy: np.zeros(count, int))
    (made, grid), missed = sites(noise="shared", dropouts=2), []
    deliver = grid.app

    def offline(message, context):
        site, now = grid.nodes[context.node_id], message.content["secaggplus_configs"]["stage"]
        if site > 2 and (site in missed or now == stage):
            return missed.append(site)
        return deliver(message, context)

    grid.app = offline
    coordinator, error = secure_round(made[:3], grid)
    assert sorted(coordinator.roster.dropped) == [3, 4] and np.abs(error).max() < 1e-3
    assert len(missed) == (4 if stage == "unmask" else 2)  # the sum that they were in stands, and the next misses them


@pytest.mark.parametrize(
    ("stage", "forge"),
    [
        ("unmask", lambda asked, node: {"dead_nids": asked["active_nids"][:1]}),
        ("unmask", lambda asked, node: {"active_nids": [node] * 5}),
        ("unmask", lambda asked, node: {"active_nids": list({*asked["active_nids"]} - {node}), "dead_nids": [node]}),
        ("collect_masked_vectors", lambda asked, node: {key: asked[key][:1] * 4 for key in ("srcs", "ctxts")}),
    ],
)
def test_a_site_refuses_lists_that_would_unmask_one_node(sites, stage, forge):
    made, grid = sites(noise="shared", dropouts=1)
    deliver = grid.app

    def forging(message, context):
        if (asked := message.content["secaggplus_configs"])["stage"] == stage:
            asked.update(forge(asked, context.node_id))
        return deliver(message, context)

    grid.app = forging
    with pytest.raises(FedRobustError, match="abandoned"):
        secure_round(made, grid)
    assert all("refuses a secure sum" in reply.error.reason for reply in grid.replies[-5:])


def test_masks_take_the_whole_key_on_both_sides(sites, monkeypatch):
    first, second = (secagg.masks(key, 2**32, [(), (3, 4)]) for key in (bytes(32), b"ab" * 16))  # both fold to 0
    assert [mask.shape for mask in first] == [(), (3, 4)] and not (first[1] == second[1]).any()
    monkeypatch.setattr("flwr.common.secure_aggregation.secaggplus_utils.np", None)  # which Flower's own masks need
    assert secure_round(*sites(noise="shared"))[1].std() < 4


def test_the_report_gives_the_epsilon_that_is_left_against_a_dishonest_server():
    sized = guarantee.PrivacyGuarantee(5, 1e-5, 10, shared=True, dropouts=1)
    assert exact_delta(sized.epsilon_of_one_site, 0.892 / 3) == pytest.approx(1e-5, rel=0.1)


def test_a_site_with_a_share_of_the_noise_answers_only_the_agreed_secure_sum(sites):
    made, grid = sites(noise="shared")
    assert "only under a secure sum" in ask(grid, statistic="count", share=0.1).error.reason
    with pytest.raises(FedRobustError, match="abandoned"):
        secure_round(made, grid, dropouts=3)
    assert "threshold is not 5" in grid.replies[-1].error.reason


@pytest.mark.parametrize(
    ("privacy", "others", "reason"),
    [
        ({"noise": "shared"}, {"aggregation__strategy": "coordinate_median"}, "a secure sum hides"),
        ({"noise": "shared"}, {"attack__type": "scaling"}, "may not add their noise"),
        ({"noise": "shared", "dropouts": 2, "colluders": 3}, {}, "too few"),
        ({"noise": "shared", "colluders": 1}, {"attack__type": "mimic"}, "reads single sites"),
        ({"noise": "shared", "unit": "patch"}, {}, "cannot merge banks"),
        ({"unit": "patch", "ledger_dir": "x"}, {}, "whole images"),
        ({}, {"aggregation__strategy": "quorum"}, "sends sums"),
        ({"noise": "shared"}, {"aggregation__client_scoring": "zscore"}, "a secure sum hides"),
    ],
)
def test_a_combination_that_cannot_keep_its_promise_is_refused(run, privacy, others, reason):
    with pytest.raises(FedRobustError, match=reason):
        run(differential_privacy=privacy, **others)


def test_a_lifetime_budget_follows_the_images_from_run_to_run(run, tmp_path):
    privacy = {"epsilon": 4, "ledger_dir": tmp_path / "ledger", "lifetime_epsilon": 10}
    run(differential_privacy=privacy)
    run(differential_privacy=privacy, seed=7, federated__num_clients=2)
    with pytest.raises(FedRobustError, match="have spent epsilon 8"):
        run(differential_privacy=privacy, federated__num_clients=3)


def test_a_ledger_outlives_a_kill_and_is_never_taken_as_empty(tmp_path):
    code = f"""
import os, pathlib
from fedrobust.privacy.ledger import *
entry = LedgerEntry(run="a", site=0, epsilon=3, delta=1e-5, images=["x", "y"])
Ledger(pathlib.Path({str(tmp_path)!r})).enter(entry, Release(statistic="count", group="bank", share=0.01))
os.kill(os.getpid(), 9)"""
    assert python("-c", code).returncode == -9
    release = Release(statistic="count", group="bank", share=0.5)
    entry = LedgerEntry(run="b", site=1, epsilon=3, delta=1e-5, images=["y"])
    for ledger in (Ledger(tmp_path, lifetime_epsilon=5), Ledger(tmp_path, lifetime_delta=1.5e-5)):
        with pytest.raises(Refusal, match="lifetime"):
            ledger.enter(entry, release)
    Ledger(tmp_path, 5).enter(entry.model_copy(update={"images": ["z"]}), release)
    (tmp_path / "a-site0.json").write_text("{")
    with pytest.raises(FedRobustError, match="a-site0"):
        Ledger(tmp_path, 50).enter(entry.model_copy(update={"run": "c"}), release)


def test_the_noisy_threshold_is_near_the_true_quantile():
    rng = np.random.default_rng(0)
    histogram = sum(map(threshold.bump, np.exp(rng.normal(-2, 0.15, 400))))
    found = threshold.from_histogram(histogram + rng.normal(0, 2, histogram.shape), 2, 0.05)
    assert found.value == pytest.approx(math.exp(-2 + 1.645 * 0.15), rel=0.04)
    assert threshold.from_histogram(rng.normal(0, 2, histogram.shape), 2, 0.05).value is None


def test_the_lower_bound_is_sound_and_tight_on_a_known_gaussian():
    rng = np.random.default_rng(0)
    found = [lower_bounds(*rng.normal([[0], [1 / 0.892]], 1, (2, 2000)), 1e-5) for _ in range(40)]
    plain, gaussian = (np.array([bound[key] for bound in found]) for key in ("epsilon", "epsilon_if_gaussian"))
    assert plain.max() < 5 and np.mean(gaussian > 5) <= 0.05  # the true epsilon is 5
    assert np.median(plain) > 1.5 and np.median(gaussian) > 3.5
    assert lower_bounds(*rng.normal(0, 1, (2, 2000)), 1e-5)["epsilon"] == 0


@pytest.mark.slow
def test_the_audit_sees_plain_banks_leak_and_notices_too_little_noise(
    in_process, parts, weights, tmp_path, monkeypatch
):
    def audit():
        flags = [
            "--data_root",
            str(parts),
            "--output_dir",
            str(tmp_path),
            "--runs",
            "2",
            "--trials",
            "300",
            "--overwrite",
        ]
        main(["audit", "privacy", "--config", "fedavg_dp_config", *flags, *SMALL_FLAGS])
        return json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["plate"]

    found = audit()
    assert found["membership"]["plain"]["auc"] > 0.9 > found["membership"]["private"]["auc"]
    assert found["canary"]["as_run"]["epsilon"] < 1 < found["canary"]["tenth_of_the_noise"]["epsilon"]
    monkeypatch.setattr(guarantee, "with_noise", lambda exact, std, step: noise.with_noise(exact, std / 1000, step))
    with pytest.raises(SystemExit, match="above the claimed epsilon"):
        audit()
    leaky = json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["plate"]["membership"]
    assert leaky["private"]["auc"] > 0.8 > leaky["allowed"]["auc"]


def test_deltas_add_up_over_runs_as_epsilons_do(tmp_path):
    ledger = Ledger(tmp_path, lifetime_delta=2.5e-5)
    entries = [LedgerEntry(run=run, site=0, epsilon=1, delta=1e-5, images=["x", run]) for run in "abc"]
    for entry in entries[:2]:
        ledger.enter(entry, Release(statistic="count", group="bank", share=0.5))
    for other in ({"site": 1}, {"images": ["x", "new"]}, {"epsilon": 2}):
        with pytest.raises(Refusal, match=r"spend twice|began on other images"):
            ledger.enter(entries[0].model_copy(update=other), Release(statistic="count", group="bank", share=0.1))
    assert ledger.spent(["x"]) == (2, 2e-5) and ledger.spent(["a"]) == (1, 1e-5) and not ledger.allows(entries[2])


def test_a_histogram_whose_image_is_changed_and_not_added_gets_root_two_the_noise(sites):
    (site, *_), _ = sites(unit="patch")
    assert site.guarantee.with_noise(np.zeros(20_000), 1.0).std() == pytest.approx(2**0.5 * 0.892, rel=0.03)
