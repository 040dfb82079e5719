"""Runs and studies from Python."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, python, write_plants

import fedrobust
from fedrobust import FedRobustError
from fedrobust.config.files import load_config, parse_overrides, with_flags

QUICK = SMALL | {"training.ray_workers": 0}
GUEST = """
import asyncio, faulthandler, gc, logging, os, random, signal, sys, warnings
import matplotlib, numpy as np, torch
import fedrobust
from fedrobust.compat import offline

for name in offline.VARIABLES:
    os.environ.pop(name, None)

def settings():
    loggers = [(l.level, l.propagate, [*l.handlers]) for l in map(logging.getLogger, ("root", "fedrobust"))]
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
    return dict(
        loggers=loggers, handlers=handlers, environment=dict(os.environ), path=[*sys.path], hook=sys.excepthook,
        warnings=[*warnings.filters], gc=gc.get_threshold(), tracing=faulthandler.is_enabled(), folder=os.getcwd(),
        threads=torch.get_num_threads(), plots=dict(matplotlib.rcParams.items()), streams=(sys.stdout, sys.stderr),
        numpy=np.geterr(), seeds=(torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
    )

async def notebook():
    fedrobust.run_simulation  # importing SciPy adds filters for its own warnings
    before, found = settings(), []
    for name, more in (("a", {}), ("b", {}), ("c", {"differential_privacy.epsilon": 5})):
        found.append(fedrobust.run_simulation(CONFIG, output_dir=name, overrides=more))
        assert (changed := [key for key, value in settings().items() if value != before[key]]) == [], changed
    assert found[0].summary == found[1].summary and logging.getLogger("flwr").propagate
    if "ray" in sys.modules:
        assert sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER and not sys.modules["ray"].is_initialized()

asyncio.run(notebook())
"""


def test_a_run_gives_its_summary_its_metrics_and_each_sites_model(weights, remembered, tmp_path, capsys):
    plants, more = write_plants(tmp_path / "plants"), {"attack.type": "sign_flip"}
    run = fedrobust.run_simulation("plants", output_dir=tmp_path / "out", data_root=plants, overrides=QUICK | more)
    assert run.summary == json.loads((tmp_path / "out/summary.json").read_text()) and not capsys.readouterr().out
    assert "withstands no lying" in str(run.notes["default"])
    metrics, category = run.metrics, run.summary["categories"]["default"]
    assert list(metrics.columns[:3]) == ["category", "site", "arm"] and set(metrics.site) == {"b", "c"}
    for arm, rows in metrics.groupby("arm"):
        assert rows.escape_rate.mean() == pytest.approx(category[arm]["escape_rate"])
    assert metrics["auc_spro_0.3"].isna().all() and metrics["auc_spro_0.3"].dtype == float
    assert len(metrics) == 8 and set(metrics.arm) == {"federated", "local", "centralized", "no_attack"}
    assert run.model("default", "b").threshold == run.model("default", 1).threshold == metrics.threshold[0]
    assert run.model("default", "b").own and not run.model("default").own
    for arguments, message in ((["defualt"], "did you mean 'default'"), (["default", 7], "unknown site 7.*a, b, c")):
        with pytest.raises(FedRobustError, match=message):
            run.model(*arguments)


def test_a_dict_is_a_config_and_errors_are_raised(parts, weights, remembered, tmp_path):
    config = QUICK | {"data": {"root": parts}, "federated": {"num_clients": 2}}
    run = fedrobust.run_simulation(config, output_dir=str(tmp_path))
    assert np.array_equal(run.model("plate", 1).shared.rows, run.model("plate").shared.rows)
    assert config["federated"] == {"num_clients": 2} and "output" not in config
    for given, message in (
        (config, "already holds finished work"),
        ({"sed": 1}, "did you mean 'seed'"),
        ("x", "demo"),
        (None, "must be a path"),
    ):
        with pytest.raises(FedRobustError, match=message):
            fedrobust.run_simulation(given, output_dir=tmp_path)


def test_a_study_returns_its_table_and_finishes_the_rest_before_it_raises(parts, remembered, tmp_path, capsys):
    def study(*attacks):
        grid = {"attack": list(attacks), "fraction": [0.8]}
        return fedrobust.run_study(QUICK | {"study": {"grids": [grid]}}, output_dir=tmp_path, data_root=parts)

    with pytest.raises(FedRobustError, match=r"1 cells failed.*attack non_finite.*only 1 of 5 sites"):
        study("non_finite", "none")
    assert (tmp_path / "report.html").exists()
    found, written = study("none"), pd.read_csv(tmp_path / "results.csv", dtype={"site_name": str, "cell": str})
    pd.testing.assert_frame_equal(found, written, check_dtype=False)
    assert len(found) == 5 and not capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_runs_again_in_an_event_loop_and_leaves_the_callers_settings_alone(weights, tmp_path, workers):
    config = SMALL | {"training.ray_workers": workers, "data.synthetic": {"train_images": 15, "test_images": 2}}
    result = python("-c", f"CONFIG = {config}\n{GUEST}", cwd=tmp_path)
    assert result.returncode == 0 and not result.stdout and not result.stderr, result.stderr


def test_a_ray_that_cannot_start_gives_one_line_that_names_the_way_round(weights, tmp_path, monkeypatch, caplog):
    def busy(**_):
        raise Exception("The current node timed out during startup.\nSee the logs.")

    monkeypatch.setattr("fedrobust.compat.ray_start.start", busy)
    config = SMALL | {"training.ray_workers": 2, "data.synthetic": {"train_images": 15, "test_images": 2}}
    with caplog.at_level("INFO", "fedrobust"), pytest.raises(fedrobust.FedRobustError) as raised:
        fedrobust.run_simulation(config, output_dir=tmp_path)
    assert "training.ray_workers: 0" in str(raised.value) and str(raised.value).endswith("during startup.")
    assert "Ray is starting" in caplog.text


@pytest.mark.slow
def test_the_callers_own_ray_is_left_running(weights, tmp_path):
    config = SMALL | {"data.synthetic": {"train_images": 15, "test_images": 2}}
    code = f"""
from fedrobust.compat import offline
offline.switch_off()
import fedrobust, ray
from fedrobust.compat import ray_start
ray_start.start(num_cpus=1)
kept = ray.put("mine")
fedrobust.run_simulation({config}, output_dir="out", overrides={{"training.ray_workers": 2}})
print(ray.get(kept))"""
    result = python("-c", code, cwd=tmp_path)
    assert result.stdout == "mine\n" and "uses a Ray already" in result.stderr, result.stderr


def test_nested_overrides_change_single_keys_and_set_replaces_a_section():
    config = {"differential_privacy": {"epsilon": 0.5, "ledger_dir": "ledger"}}
    nested = with_flags({"differential_privacy": {"delta": 1e-6}}, None, None, None)
    privacy = load_config(config, nested).privacy
    assert (privacy.epsilon, privacy.delta, privacy.ledger_dir.name) == (0.5, 1e-6, "ledger")
    given = with_flags(parse_overrides(["differential_privacy={delta: 1e-6}"]), None, None, None)
    assert load_config(config, given).privacy.epsilon == 1 and {"run_study", "load_model"} <= set(dir(fedrobust))


@pytest.mark.parametrize(("given", "seen"), [({}, "20"), ({"OPENBLAS_THREAD_TIMEOUT": "26"}, "26")])
def test_a_command_shortens_the_spinning_of_numpys_threads_before_they_start(given, seen, tmp_path):
    script = """
import os, sys
def hook(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        print(os.environ.get("OPENBLAS_THREAD_TIMEOUT"), flush=True)
        os._exit(0)
sys.addaudithook(hook)
from fedrobust.cli import main
main(["predict", "--model", "model", "--output_dir", "out", "."])
"""
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_THREAD_TIMEOUT"}
    assert python("-c", script, env=environment | given, cwd=tmp_path).stdout.strip() == seen
