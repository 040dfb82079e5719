"""The shipped study for AutoVI, from generated images in its layout to the three reports."""

import numpy as np
import pytest
from helpers import table, write_autovi

from fedrobust.cli import main, run_command
from fedrobust.data.layout import AUTOVI_LARGE, AUTOVI_SMALL


@pytest.mark.slow
def test_autovi_study_runs_through_to_its_reports(weights, tmp_path):
    """With one seed, a small backbone and small inputs."""
    write_autovi(data := tmp_path / "autovi", train=15, test=4)
    small = ["model.backbone=resnet18", "preprocessing.resize_small=[64, 64]", "preprocessing.resize_large=[96, 64]"]
    small += ["study.seeds=[0]", "aggregation.global_bank_size=100", "training.ray_workers=0"]
    main(
        [
            "study",
            "--config",
            "autovi_study",
            "--data_root",
            str(data),
            "--output_dir",
            f"{tmp_path}/s",
            "--set",
            *small,
        ]
    )
    rows, objects = table(tmp_path / "s/results.csv"), sorted(AUTOVI_SMALL + AUTOVI_LARGE)
    assert sorted({row["category"] for row in rows}) == objects and len(list(tmp_path.glob("s/cells/*.json"))) == 6 * 10
    assert all(name in (tmp_path / "s/report.html").read_text() for name in objects)

    study = ["--metrics_dir", f"{tmp_path}/s", "--output_dir", str(tmp_path)]
    run_command("trade_off_analysis", study)
    run_command("comparison_report", [*study, "--format", "csv"])
    means = {row["Method"]: float(row["AUC-sPRO (mean)"]) for row in table(tmp_path / "trade_off_table.csv")}
    compared = [row for row in table(tmp_path / "comparison_table.csv") if row["object"] in objects]
    attacked = {
        f"{rule}, under {attack}" for rule in ("federated_coreset", "robust") for attack in ("scaling", "plant_defects")
    }
    assert {"Centralized", "alone", *attacked} < means.keys() and len(means) == 14 and len(compared) == 6
    assert np.mean([float(row["federated_iid"]) for row in compared]) == pytest.approx(
        means["Federated (IID)"], abs=1e-3
    )
    few = ["--num_clients", "5", "--num_runs", "1", "--malicious_fractions", "0.2", "--attack_types", "scaling"]
    run_command(
        "robustness_evaluation", ["--data_root", str(data), "--output_dir", str(tmp_path), *few, "--set", *small[:3]]
    )
    assert sorted({row["category"] for row in table(tmp_path / "robustness_results.csv")}) == objects
