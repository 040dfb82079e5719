"""Many sites, sampled sites, and what runs with little installed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import REPOSITORY, distances, python

from fedrobust import FedRobustError
from fedrobust.bank.search import Search
from fedrobust.data.partition import sampled
from fedrobust.detector.detector import load_stored
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.simulation.cluster import gpu_share


def test_sites_take_turns():
    rounds = sampled(list(range(100, 200)), 0.3, 4, 0)
    assert [len(set(sample)) for sample in rounds] == [30] * 4 and rounds != sampled(list(range(100, 200)), 0.3, 4, 1)
    assert len({*rounds[0], *rounds[1], *rounds[2]}) == 90 and set().union(*rounds) == set(range(100, 200))


@pytest.mark.parametrize("shift", [-30, -3, 0, 3, 30])
def test_a_crowd_of_sites_scores_as_brute_force_does_with_no_search_of_each(shift, monkeypatch):
    rng = np.random.default_rng(0)
    banks = [3 + rng.standard_normal((rng.integers(1, 6), 8), np.float32) for _ in range(50)]
    bank = replace(MemoryBank.joined(banks, rng.permutation(50)), quorum=16, consensus=25).shifted(shift)
    patches = 3 + rng.standard_normal((40, 8), np.float32)
    ranked = np.r_[
        np.zeros((30, 40)), np.sort([distances(patches, b).min(1) for b in banks], 0), np.full((30, 40), np.inf)
    ]
    monkeypatch.setattr(Search, "index", None)
    expected = np.minimum(ranked[30 + 25 + shift], 1.4 * ranked[30 + 16 + shift])
    np.testing.assert_allclose(bank.scorer(Search("torch-cpu"))(patches), expected, rtol=1e-5)


def test_only_sampled_sites_are_asked_and_only_some_measured(run, in_process, tmp_path):
    federated = {"num_clients": 16, "sample_share": 0.25, "num_rounds": 3}
    found = run(federated=federated, aggregation__strategy="robust", output__max_measured_sites=2)
    bank, heard = load_stored(tmp_path / "out/plate").shared, set().union(*sampled(list(range(16)), 0.25, 3, 42))
    assert set(bank.sites) == heard and (bank.quorum, bank.consensus, found["num_byzantine"]) == (3, 6, 3)
    kinds = [reply.metadata.message_type for reply in in_process]
    assert (kinds.count("train"), kinds.count("evaluate")) == (12, 12) and not found["dropped_clients"]
    assert list(found["clients"]) == ["14", "15"] and "last 2 of 16 sites" in str(found["notes"])
    for changes, message in (
        ({"num_rounds": 5}, "one round from each site"),
        ({"min_clients": 5}, "4 sites of a round"),
    ):
        with pytest.raises(FedRobustError, match=message):
            run(federated=federated | changes, aggregation__strategy="robust")
    with pytest.raises(FedRobustError, match="noise is sized for all its sites"):
        run(federated=federated, differential_privacy={"epsilon": 5, "unit": "patch"})


def test_a_sites_first_turn_sends_a_whole_bank_and_its_second_what_is_missing(run, tmp_path):
    run(federated={"num_clients": 4, "sample_share": 0.5, "num_rounds": 3}, model__coreset_ratio=0.2)
    rounds = json.loads((tmp_path / "out/plate/training_log.json").read_text())["rounds"]
    assert [entry["sites"] for entry in rounds] == [2, 4, 4]
    assert [entry["rows_received"] for entry in rounds[:2]] == [2 * 288] * 2 and rounds[2]["rows_received"] < 288


def test_workers_fit_their_gpus():
    assert [gpu_share(gpus, workers) for gpus, workers in ((0, 4), (1, 3), (2, 3), (2, 2))] == [0, 0.333, 0.5, 1]


@pytest.mark.slow
def test_the_gpu_command_needs_only_torch_torchvision_and_timm():
    absent = "pydantic scipy rich flwr ray faiss opacus pandas matplotlib pytest threadpoolctl psutil"
    code = f"import sys, runpy; sys.modules.update(dict.fromkeys({absent.split()})); "
    code += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    result = python("-c", code, REPOSITORY / "experiments/benchmarks/gpu.py", "--images", 2)
    assert result.returncode == 0 and "10% coreset: CPU" in result.stdout and "Ran 16 tests" in result.stderr, (
        result.stderr
    )
