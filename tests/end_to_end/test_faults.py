"""Kills, a full memory, scores that are no numbers, and a host program with settings of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, python, small_config

from fedrobust import FedRobustError, Prediction, load_model
from fedrobust.core.folder import as_command, claim, publish, refuse_finished
from fedrobust.core.precision import full_precision
from fedrobust.simulation.run import simulate

QUICK = ("export", "calibrate", "exclude", "predict", "deploy", "train", "corrupt", "save", "rollback")


@pytest.mark.slow
@pytest.mark.parametrize("command", [*QUICK, "simulate", "audit", "study", "timeline"])
def test_after_a_kill_the_result_is_old_or_new_and_the_same_command_finishes(weights, command, tmp_path):
    moments = os.environ.get("KILLS", 20 if command in QUICK else 4)
    result = python(REPOSITORY / "tests/kills.py", command, moments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]


def test_only_the_command_that_was_cut_off_may_replace_what_it_wrote(tmp_path):
    with as_command("a"), pytest.raises(KeyboardInterrupt), claim(tmp_path) as scratch:
        (scratch / "staged").mkdir()
        (scratch / "staged/result").touch()
        publish(scratch / "staged", tmp_path)
        raise KeyboardInterrupt
    with as_command("b"), pytest.raises(FedRobustError, match="finished work"):
        refuse_finished([tmp_path / "result"], False)
    with as_command("a"):
        with claim(tmp_path):
            refuse_finished([tmp_path / "result"], False)
        with pytest.raises(FedRobustError, match="finished work"):
            refuse_finished([tmp_path / "result"], False)


@pytest.fixture
def model(plant_run):
    return load_model(plant_run / "out/default/sites/a", device="cpu")


def test_a_score_that_is_no_number_never_passes(model):
    with pytest.raises(FedRobustError, match="NaN"):
        _ = Prediction(np.full((2, 2), np.nan), 1.0).is_defective
    huge = replace(model, model=replace(model.shared, rows=model.shared.rows * np.float32(1e30)))
    with np.errstate(all="ignore"), pytest.raises(FedRobustError, match="NaN or infinite"):
        huge.predict(np.zeros((64, 64, 3), np.uint8))


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**58)])
def test_a_full_memory_gives_one_line_that_names_the_setting(model, allocate):
    vars(model.embedder)["network"] = lambda _: allocate()
    with pytest.raises(FedRobustError, match=r"^the machine ran out of memory .*preprocessing\.size[^\n]*$"):
        model.warm_up()


def test_a_ledger_that_cannot_be_written_is_named(weights, tmp_path):
    (tmp_path / "ledgers").touch()
    privacy = {"epsilon": 10, "ledger_dir": tmp_path / "ledgers"}
    with pytest.raises(FedRobustError, match=r"ledger in .*ledgers: File exists"):
        simulate(small_config(differential_privacy=privacy, output__dir=tmp_path / "out", training__ray_workers=0))


def test_scoring_in_threads_touches_none_of_torchs_settings(model, monkeypatch):
    frame = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    expected, cudnn, seen = model.predict(frame).score, torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    model.embedder.network.register_forward_hook(lambda *_: seen.add((cudnn.benchmark, cudnn.allow_tf32)))
    with ThreadPoolExecutor(8) as pool:
        assert {each.score for each in pool.map(model.predict, [frame] * 16)} == {expected}
    assert seen == {(True, True)} and cudnn.benchmark


def test_reduced_precision_is_off_for_products_and_gradients_until_the_last_user_leaves():
    def switches():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision("medium")
    try:
        x, seen = torch.ones(2, 2, requires_grad=True), []
        x.register_hook(lambda _: seen.append(switches()))
        with full_precision("cuda"):
            with full_precision("cpu"):
                product = (x @ x).sum()
            product.backward()
        assert seen == [("highest", False)] and switches() == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_a_host_that_uses_fp32_precision_and_doubles_can_score(plant_run, model):
    code = """
import sys, torch, fedrobust
torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
torch.set_default_dtype(torch.float64)
print(fedrobust.load_model(sys.argv[1], device="cpu").predict(sys.argv[2]).score)
assert torch.backends.cudnn.conv.fp32_precision == "ieee" and torch.get_default_dtype() == torch.float64"""
    result = python("-c", code, plant_run / "out/default/sites/a", image := plant_run / "plants/a/NG/n0.png")
    assert result.returncode == 0 and float(result.stdout) == pytest.approx(model.predict(image).score), result.stderr
