import csv
import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import yaml
from helpers import SMALL, write_plants
from PIL import Image

from fedrobust.cli import main
from fedrobust.config.files import overridden
from fedrobust.core.progress import log, silently
from fedrobust.features.embedder import Embedder
from fedrobust.features.store import FeatureStore
from fedrobust.study import runner
from fedrobust.study.cells import make_cells
from fedrobust.study.grid import load_study

EMBED = FeatureStore._embed


@pytest.fixture
def flags(own_parts, weights, tmp_path):
    def flags(*grids, out="out", seeds=(0,), **study):
        settings = overridden({"study": {"seeds": list(seeds), "grids": list(grids)} | study}, SMALL)
        (tmp_path / "s.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        return [
            "study",
            "--config",
            f"{tmp_path}/s.yaml",
            "--data_root",
            str(own_parts),
            "--output_dir",
            f"{tmp_path}/{out}",
        ]

    return flags


@pytest.fixture
def ran(in_process, monkeypatch):
    """The strategies of the cells that are run. No report is drawn."""
    names, federate = [], runner.federate
    monkeypatch.setattr(
        runner, "federate", lambda plan, *a: names.append(plan.config.aggregation.strategy) or federate(plan, *a)
    )
    monkeypatch.setattr("fedrobust.commands.report.report_on", lambda *a: None)
    return names


def rows(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_a_cell_is_the_run_of_its_config_and_each_image_is_embedded_once(
    flags, ran, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(FeatureStore, "_embed", EMBED)  # not the one that `run` speeds up
    prepared, prepare = [], Embedder.prepare
    monkeypatch.setattr(Embedder, "prepare", lambda self, image: prepared.append(1) or prepare(self, image))
    main(
        flags(
            {"strategy": ["fedavg", "bulyan"], "attack": ["none", "plant_defects"], "fraction": [0.2, 0.4]},
            seeds=(0, 1),
        )
    )
    assert len(prepared) == 50 + 24 and len(ran) == 2 * 3
    assert "not applicable, 6 cells: aggregation.strategy: bulyan needs at least 7" in capsys.readouterr().out
    found = rows(tmp_path / "out")
    assert len(found) == 2 * (5 + 4 + 3)
    (clean,) = (row for row in found if (row["attack"], row["seed"], row["site"]) == ("none", "1", "4"))
    alone = run(seed=1, aggregation__strategy="fedavg", attack__set_aside=True, output__dir=tmp_path / "one")[
        "clients"
    ]["4"]
    assert float(clean["auc_spro_0.3"]) == pytest.approx(alone["federated"]["auc_spro"]["0.3"], abs=1e-6)
    assert float(clean["local_image_auroc"]) == alone["local"]["image_auroc"]


def test_only_the_cells_that_a_change_affects_are_run_again(flags, ran, own_parts, tmp_path, monkeypatch):
    def again(*strategies):
        ran.clear()
        main(flags({"strategy": list(strategies)}))
        return list(ran)

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_rules.py").write_text("def first(banks):\n    return banks[0]\n")
    both = ["fedavg", "my_rules:first"]
    assert again("fedavg") == ["fedavg"] and again(*both) == both[1:] and again(*both) == []
    (tmp_path / "my_rules.py").write_text("def first(banks):\n    return banks[1]\n")
    assert again(*both) == both[1:]
    Image.new("RGB", (192, 192)).save(own_parts / "plate/train/good/0000.png")
    assert again(*both) == both
    monkeypatch.setattr("fedrobust.study.cells.__version__", "9")
    assert again("fedavg") == ["fedavg"] and len(rows(tmp_path / "out")) == 5


def test_a_failed_cell_is_reported_and_the_rest_go_on(flags, ran, tmp_path, capsys):
    command = flags({"attack": ["non_finite", "scaling"], "fraction": [0.8]})
    with pytest.raises(SystemExit, match="1 cells failed"):
        main(command)
    assert "only 1 of 5 sites" in capsys.readouterr().err and {row["attack"] for row in rows(tmp_path / "out")} == {
        "scaling"
    }
    with pytest.raises(SystemExit):
        main(command)
    assert len(ran) == 3


def test_the_cache_keeps_to_its_limit_and_mends_itself(flags, ran, tmp_path):
    main(flags({}, cache_gb=0.005))
    files, before = list((tmp_path / "out/cache").glob("*.safetensors")), rows(tmp_path / "out")
    assert 0 < sum(path.stat().st_size for path in files) <= 5e6
    for path in [*files, *(tmp_path / "out/cells").iterdir()]:
        path.write_bytes(path.read_bytes()[:150])
    main(flags({}, cache_gb=0.005))
    assert len(ran) == 2 and rows(tmp_path / "out") == before


def test_each_bit_depth_of_a_grid_reads_the_images_its_own_way(tmp_path):
    (good := tmp_path / "part/train/good").mkdir(parents=True)
    for number in range(5):
        Image.fromarray(np.full((32, 32), 4095 - number, np.uint16)).save(good / f"{number}.png")
    grid = {"study": {"grids": [{"preprocessing.bit_depth": [14, 12]}]}}
    cells = make_cells(load_study(grid, {"data.root": tmp_path / "part"})[2], tmp_path, None)
    assert [cell.plan.category.train[0].read().getpixel((0, 0)) for cell in cells] == [(64,) * 3, (255,) * 3]


def test_all_cells_on_plants_are_tested_on_the_images_that_a_private_run_would_draw(tmp_path):
    root = {"data.root": write_plants(tmp_path / "plants", "ab")}

    def tested(*epsilons):
        points = load_study({"study": {"grids": [{"epsilon": epsilons}]}}, root)[2]
        return [
            [sample.photo.path for sample in cell.plan.category.test] for cell in make_cells(points, tmp_path, None)
        ]

    assert tested("none", 5) == tested(5, "none") == 2 * tested(5) != 2 * tested("none")


def test_a_cell_stays_silent_after_a_silent_step_within_it():
    warning = log.makeRecord(log.name, logging.WARNING, "", 0, "", (), None)
    with silently():
        with silently():
            assert not log.filter(warning)
        assert not log.filter(warning)
    assert log.filter(warning)


def test_the_tuning_and_final_parts_share_no_image(flags, ran, tmp_path):
    main(flags({"data.test_part": ["tuning", "final"]}, seeds=(0, 1)))
    tests = [json.loads(path.read_text())["images"]["tests"][0] for path in (tmp_path / "out/cells").iterdir()]
    tuning, final = sorted({frozenset(name for name, _ in test) for test in tests}, key=len)
    assert (len(tuning), len(final), len(tuning | final)) == (8, 16, 24)


@pytest.mark.parametrize(
    "name", ["accuracy", "autovi_study", "demo_study", "detection", "poisoning", "privacy", "sharing", "unlike_sites"]
)
def test_shipped_studies_load(name):
    assert len(load_study(name, {})[2]) > 1


def test_a_misspelt_axis_or_value_is_an_error_and_not_an_impossible_cell(flags):
    for grid, message in (({"strategie": ["krum"]}, "did you mean 'strategy'"), ({"strategy": ["crum"]}, "'krum'")):
        with pytest.raises(SystemExit, match=message):
            main(flags(grid))


@pytest.mark.slow
def test_killed_halfway_on_ray_and_resumed_it_equals_an_unbroken_run(flags, tmp_path, request):
    grid = {"strategy": ["federated_coreset", "robust"], "attack": ["none", "noise", "plant_defects"]}
    command, cells = [sys.executable, "-m", "fedrobust", *flags(grid, seeds=(0, 1))], tmp_path / "out/cells"
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while len(list(cells.glob("[!.]*.json"))) < 5:
        assert process.poll() is None
        time.sleep(0.05)
    for ours in [*psutil.Process(process.pid).children(recursive=True), process][::-1]:
        with suppress(ProcessLookupError):
            os.kill(ours.pid, signal.SIGKILL)
    process.wait()
    done = {path: path.stat().st_mtime_ns for path in cells.glob("[!.]*.json")}
    assert len(done) < 12

    request.getfixturevalue("ran")
    main(flags(grid, seeds=(0, 1)))
    main(flags(grid, seeds=(0, 1), out="whole"))
    assert len(request.getfixturevalue("ran")) == 24 - len(done)
    assert done == {path: path.stat().st_mtime_ns for path in done}
    for resumed, unbroken in zip(rows(tmp_path / "out"), rows(tmp_path / "whole"), strict=True):
        for name, value in unbroken.items():  # workers and this process use different numbers of threads
            assert resumed[name] == value or float(resumed[name]) == pytest.approx(float(value), abs=1e-5)
