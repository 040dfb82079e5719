"""The method of docs/extending.md, which trains weights over three rounds, as another package's one file."""

import json

import numpy as np
import pytest
from federations import ROUND
from helpers import SMALL, SMALL_FLAGS, joined_sites, python, small_config, write_plants

from fedrobust import load_model
from fedrobust.simulation.run import simulate

FIVE = ("east", "far", "north", "south", "west")
RULES = {
    "mean": {"aggregation.strategy": "fedavg", "aggregation.weighted_by_samples": False},
    "median": {"aggregation.strategy": "coordinate_median"},
    "z-scores": {
        "aggregation.strategy": "fedavg",
        "aggregation.weighted_by_samples": False,
        "aggregation.client_scoring": "zscore",
    },
}
LOGISTIC = {"model.detector": "logistic", "model.precision": "float32", "model.blocks": [], "model.params.steps": 10}
LIAR = """
import sys
from logistic import Logistic
from fedrobust.cli import main
honest = Logistic.local_update
Logistic.local_update = lambda *arguments: -honest(*arguments)
main(sys.argv[1:])
"""


@pytest.fixture
def plants(docs_package, weights, remembered, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(docs_package))
    return write_plants(tmp_path / "plants", FIVE)


def trained_by_hand(sites, rule, liar):
    """The weights after three rounds in which one site sends the opposite of its change."""
    method = sites[0].method
    shared = None
    for round in method.rounds:
        changes = np.array([method.local_update(round, shared, site.images) for site in sites])
        changes[liar] *= -1
        combined = {
            "mean": changes.mean(0),
            "median": np.median(changes, 0),
            "z-scores": np.delete(changes, liar, 0).mean(0),
        }
        shared = method.aggregate(round, shared, combined[rule])
    return shared.weights


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def simulation_settings(plants, rule):
    return LOGISTIC | RULES[rule] | {"data.root": str(plants), "attack.type": "sign_flip"}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_on_ray_each_rule_gives_the_weights_that_it_should(plants, tmp_path, rule):
    settings = simulation_settings(plants, rule) | {"training.ray_workers": 1}
    flags = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    done = python("-m", "fedrobust", "simulate", "--output_dir", tmp_path / "out", *SMALL_FLAGS, *flags)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "out/summary.json").read_text())["categories"]["default"]
    (liar,) = found["attackers"]
    assert found["flagged_clients"] == ([liar] if rule == "z-scores" else [])
    expected = trained_by_hand(joined_sites(small_config(**settings), tmp_path), rule, liar)
    assert_close(load_model(tmp_path / "out/default/sites/north").shared.weights, expected)


def test_the_median_of_weights_is_saved_and_scores_as_the_method_says(plants, tmp_path):
    config = small_config(
        **simulation_settings(plants, "median"), training__ray_workers=0, output__dir=tmp_path / "out"
    )
    (liar,) = simulate(config)["categories"]["default"]["attackers"]
    sites = joined_sites(config, tmp_path)
    model = load_model(tmp_path / "out/default/sites/north")
    assert_close(model.shared.weights, trained_by_hand(sites, "median", liar))
    assert np.linalg.norm(model.shared.weights - trained_by_hand(sites, "mean", liar)) > 0.1 * np.linalg.norm(
        model.shared.weights
    )
    defects = [found.score for found in model.predict_batch(sorted(plants.glob("north/NG/*")))]
    good = [found.score for found in model.predict_batch(sorted(plants.glob("north/OK/*")))]
    assert np.median(defects) > np.median(good)


def test_private_weights_are_clipped_and_spend_the_budget_once_in_all(plants, tmp_path):
    privacy = {"epsilon": 50, "ledger_dir": tmp_path / "ledger"}
    settings = LOGISTIC | {"data.root": plants, "output.dir": tmp_path / "out", "training.ray_workers": 0}
    found = simulate(small_config(**settings, differential_privacy=privacy))["categories"]["default"]
    assert found["privacy"]["epsilon"] == 50
    for page in tmp_path.glob("ledger/*.json"):
        releases = json.loads(page.read_text())["releases"]
        for photos in ("bank", "defective"):
            assert [each["share"] for each in releases if each["group"] == photos] == pytest.approx([1 / 3] * 3)
    assert len(list(tmp_path.glob("ledger/*.json"))) == len(FIVE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_on_real_sites_each_rule_gives_the_weights_that_it_should(plants, federation, tmp_path, rule):
    (tmp_path / "liar.py").write_text(LIAR)
    terms = SMALL | LOGISTIC | RULES[rule]
    federation.start_coordinator(terms)
    federation.run("fedrobust coordinator invite coordinator east far")
    federation.join(*FIVE[:4])
    federation.join("west", program="liar")
    said = federation.run(ROUND[0], code=1 if rule == "z-scores" else 0)
    assert ("west was flagged and left out" in said) == (rule == "z-scores")
    expected = trained_by_hand(joined_sites(small_config(**terms, data__root=plants), tmp_path), rule, liar=4)
    assert_close(load_model(tmp_path / "coordinator/model").shared.weights, expected)
    assert federation.read("north/versions.json")["sent"][-1]["gate"]
