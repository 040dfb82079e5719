"""Whole runs of the real apps, over an in-process grid. test_ray.py has those that need Ray."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import SMALL_FLAGS, distances, joined_sites, write_autovi

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main, run_command
from fedrobust.data import partition
from fedrobust.data.synthetic import write_parts
from fedrobust.detector.detector import load_stored
from fedrobust.evaluation.folders import evaluate_folder
from fedrobust.methods.registry import ATTACKS
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories
from fedrobust.simulation import attacker
from fedrobust.simulation.run import simulate
from fedrobust.updates.messages import Request


def read(path):
    return json.loads(path.read_text())


def plan_of(config, tmp_path):
    return make_plan(config, load_categories(config, tmp_path)[0])


def test_a_run_its_files_and_its_maps_agree(run, parts, tmp_path):
    found, out = run(output__save_maps=True), tmp_path / "out"
    assert found["federated"]["image_auroc"] > 0.9 and found["federated"]["auc_spro"]["0.3"] > 0.8
    assert {found[arm]["bank_rows"] for arm in ("federated", "centralized", "local")} == {400}
    assert (found["attackers"], found["flagged_clients"], found["privacy"]) == ([], [], None)
    parts_of_the_test = [site["own_test_part"] for site in found["clients"].values()]
    assert sum(part["images"] for part in parts_of_the_test) == 24
    assert read(out / "summary.json")["fairness"]["client"]["plate"]["worst_case"] == min(
        part["auc_spro"]["0.05"] for part in parts_of_the_test
    )
    assert any("10 good images are too few" in note for note in found["notes"])

    evaluated = evaluate_folder(parts, "plate", out / "anomaly_maps")
    assert evaluated["localization"]["auc_spro"] == pytest.approx(found["federated"]["auc_spro"], abs=1e-12)
    assert evaluated["classification"]["image_auroc"] == found["federated"]["image_auroc"]

    model, split = load_model(out / "plate"), read(out / "plate/partition.json")
    assert sorted(i for indices in split["partition"].values() for i in indices) == list(range(50))
    held_out = [model.predict(split["images"][i]).score for indices in split["held_out"].values() for i in indices]
    assert len(held_out) == 10 and model.threshold == pytest.approx(max(held_out), rel=1e-5)

    main(["predict", "--model", str(out / "plate"), "--output_dir", str(tmp_path), str(parts / "plate/test")])
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "score", "is_defective"] and len(rows) == 24
    wrong = [(row["is_defective"] == "True") == ("/good/" in row["path"]) for row in rows]
    assert (np.mean(wrong[:12]), np.mean(wrong[12:])) == (
        found["federated"]["false_alarm_rate"],
        found["federated"]["escape_rate"],
    )


def test_each_row_is_a_patch_of_its_own_sites_bank_images(run, make_config, tmp_path):
    from fedrobust.features.cache import ArrayCache

    run()
    bank, plan = load_model(tmp_path / "out/plate").shared, plan_of(make_config(), tmp_path)
    store = plan.open_store(ArrayCache(tmp_path / "cache"))
    for site in plan.sites:
        rows = bank.rows[bank.sites == site.number][:20]
        assert distances(rows, np.concatenate(list(store.patches(site.photos)))).min(1).max() < 1e-3


def test_the_same_seed_gives_the_same_run_and_another_does_not(run):
    first, second, other = run(), run(), run(seed=1)
    assert first == second and first["federated"] != other["federated"]


@pytest.mark.parametrize("strategy", ["federated_coreset", "fedavg"])
def test_later_rounds_send_what_is_missing(run, make_config, tmp_path, strategy):
    from fedrobust.features.cache import ArrayCache

    run(federated__num_rounds=3, model__coreset_ratio=0.01, aggregation__strategy=strategy)
    plan = plan_of(make_config(), tmp_path)
    store = plan.open_store(ArrayCache(tmp_path / "cache"))
    patches = np.concatenate([rows for site in plan.sites for rows in store.patches(site.photos)])
    banks = [load_model(tmp_path / f"out/plate/checkpoints/round_00{n}").shared for n in (1, 3)]
    before, after = (bank.scorer(store.search)(patches).mean() for bank in banks)
    assert after < 0.9 * before


def test_a_site_that_is_fully_covered_sends_less(run, tmp_path):
    run(federated__num_rounds=2, model__coreset_ratio=0.3)
    first, second = (entry["rows_received"] for entry in read(tmp_path / "out/plate/training_log.json")["rounds"])
    assert second < first / 4


def test_finished_work_is_kept_unless_overwriting_is_asked_for(run, make_config, tmp_path):
    run()
    (tmp_path / "out/plate/mine.txt").write_text("kept")
    before = read(tmp_path / "out/summary.json")
    with pytest.raises(FedRobustError, match="--overwrite"):
        simulate(make_config())
    with pytest.raises(FedRobustError, match="only 1 of 5 sites"):
        run(attack__type="non_finite", attack__malicious_fraction=0.8)
    assert read(tmp_path / "out/summary.json") == before and load_model(tmp_path / "out/plate").threshold
    run(seed=1)
    assert read(tmp_path / "out/summary.json") != before and (tmp_path / "out/plate/mine.txt").exists()
    assert not list((tmp_path / "out").glob(".fedrobust-partial*"))


def test_a_users_own_files_are_never_replaced(run, tmp_path):
    (tmp_path / "out/plate/sites").mkdir(parents=True)
    with pytest.raises(FedRobustError, match="sites: would be replaced, and is not from a run"):
        run()


@pytest.mark.slow
def test_a_site_that_falls_silent_cannot_overturn_a_certified_verdict(run, tmp_path):
    run(aggregation__strategy="robust")
    run(aggregation__strategy="robust", attack__type="non_finite", output__dir=tmp_path / "silent")
    before, after = (load_model(tmp_path / name / "plate/sites/1") for name in ("out", "silent"))
    assert np.array_equal(before.own.rows, after.own.rows) and "sites/<name>" in str(
        load_model(tmp_path / "out/plate").notes
    )
    rows = csv.DictReader((tmp_path / "out/plate/test_scores.csv").read_text().splitlines())
    certified = [row for row in rows if row["site"] == "1" and row["certified"] != "open"]
    assert certified
    for row in certified:
        assert (after.predict(row["path"]).score > before.threshold) == (row["certified"] == "caught")


def test_two_runs_cannot_share_a_folder(make_config, tmp_path):
    from fedrobust.core.folder import claim

    with claim(tmp_path / "out"), pytest.raises(FedRobustError, match="another run"):
        simulate(make_config())


@pytest.mark.parametrize("attack", ["scaling", "noise", "sign_flip"])
def test_z_scores_flag_exactly_the_attackers(run, attack):
    found = run(
        federated__num_clients=10,
        aggregation__strategy="fedavg",
        aggregation__client_scoring="zscore",
        attack={"type": attack, "malicious_fraction": 0.3},
    )
    assert found["attackers"] == found["flagged_clients"] == [0, 1, 2] and found["federated"]["image_auroc"] > 0.85
    assert found["clients"]["0"]["rows_kept"] == 0 and "z = " in found["clients"]["0"]["left_out_because"]


def test_planting_hurts_the_union_and_not_robust(run):
    attack = {"type": "plant_defects", "plant_test_defects": True}
    clean, planted = run(attack__set_aside=True), run(attack=attack)
    defended = run(attack=attack, aggregation__strategy="robust")
    assert clean["clients"]["1"]["test_images"] == planted["clients"]["1"]["test_images"]
    assert sum(clean["clients"]["1"]["test_images"].values()) == 24 - 4
    best = clean["federated"]["auc_spro"]["0.3"]
    assert (
        planted["federated"]["auc_spro"]["0.3"] < best - 0.15 and defended["federated"]["auc_spro"]["0.3"] > best - 0.05
    )
    rates = defended["certificate"]
    assert rates["0"]["certified_catch_rate"] == pytest.approx(1 - defended["federated"]["escape_rate"])
    assert rates["0"]["open_rate"] == 0 and 0 < rates["1"]["certified_catch_rate"] <= rates["0"]["certified_catch_rate"]


def test_lying_about_scores_moves_only_an_undefended_threshold(run):
    assert run(attack__type="inflate_scores")["federated"]["escape_rate"] == 1
    assert run(attack__type="inflate_scores", aggregation__strategy="quorum_scoring")["federated"]["escape_rate"] < 0.7


def test_every_attack_changes_what_its_site_sends_and_no_other(make_config, tmp_path):
    def sent(attack):
        config = make_config(attack={"type": attack, "set_aside": True})
        plan, sites = plan_of(config, tmp_path), joined_sites(config, tmp_path, attack)
        if plan.attackers:
            known = {"honest_sites": [1, 2, 3, 4], "attackers": 1, "f": 1}
            known |= {
                "defects": [s.photo for s in plan.sites[0].defects],
                "kinds": [s.folder for s in plan.sites[0].defects],
            }
            attacker.AttackPlan(attack=config.attack, **known).give_to(sites[0])
        assert all(site.config.attack.type == "none" for site in sites)
        return [attacker.answer(site, Request("rows", 1, max_rows=800)).values for site in sites[:2]]

    honest = sent("none")
    for name, attack in ((name, attack) for name, attack in ATTACKS.items() if not attack.only):
        forged, other = sent(name)
        assert np.array_equal(other, honest[1]) and np.array_equal(forged, honest[0]) == attack.on_scores, name
        assert forged.shape[1] == 384 and 0 < len(forged) <= 800


@pytest.mark.parametrize("strategy", ["federated_coreset", "coordinate_median", "robust"])
@pytest.mark.slow
def test_excluding_a_site_gives_the_run_in_which_it_never_answered(run, tmp_path, monkeypatch, strategy):
    run(aggregation__strategy=strategy, attack__type="non_finite", output__dir=tmp_path / "without")
    run(aggregation__strategy=strategy, attack__type="plant_defects")
    monkeypatch.setattr("fedrobust.features.embedder.Embedder.embed", None)
    main(["exclude", "--model", str(tmp_path / "out/plate"), "--sites", "0", "--output_dir", str(tmp_path / "new")])
    for inner in (".", "sites/1")[: 1 + (strategy == "robust")]:
        ours, expected = load_stored(tmp_path / "new" / inner), load_stored(tmp_path / "without/plate" / inner)
        assert np.array_equal(ours.shared.rows, expected.shared.rows)
        assert ours.threshold == pytest.approx(expected.threshold, rel=1e-3 if inner == "." else 0.05)  # only scaled
    with pytest.raises(SystemExit, match="0 is not in this model"):
        main(["exclude", "--model", str(tmp_path / "new"), "--sites", "0", "--output_dir", str(tmp_path / "again")])


def test_unlike_sites_get_their_own_figures_and_models(run, make_config, tmp_path):
    found = run(federated__partitioning="appearance", federated__num_clients=4, aggregation__strategy="robust")
    fairness = read(tmp_path / "out/summary.json")["fairness"]["client"]["plate"]
    assert fairness["n_groups"] == 4 and fairness["performance_gap"] > 0 and not found["sites_are_alike"]
    site = plan_of(make_config(federated__partitioning="appearance", federated__num_clients=4), tmp_path).sites[2]
    recorded = [
        r for r in csv.DictReader((tmp_path / "out/plate/test_scores.csv").read_text().splitlines()) if r["site"] == "2"
    ]
    model = load_model(tmp_path / "out/plate/sites/2")
    assert model.predict(site.test[0].photo.read()).score == pytest.approx(float(recorded[0]["score"]), rel=1e-5)
    assert model.threshold == found["clients"]["2"]["federated"]["threshold"]


@pytest.mark.slow
def test_sites_that_will_meet_others_variants_need_the_shared_threshold(run, tmp_path):
    data = {"synthetic": {"train_images": 100, "test_images": 16, "variants": 4, "sites_per_variant": 2}}
    own = run(data=data, aggregation__strategy="robust")["federated"]
    shared = run(data=data, aggregation__strategy="robust", inference__expect_other_sites_parts=True)["federated"]
    assert shared["threshold"] == load_model(tmp_path / "out/synthetic_plate").threshold > own["threshold"]
    assert shared["false_alarm_rate"] < own["false_alarm_rate"] - 0.2 and shared["image_auroc"] == own["image_auroc"]


def test_site_folders_with_and_without_their_own_tests(run, tmp_path):
    for seed, (site, tests) in enumerate((("=1+1", 3), ("b", 5), ("c", 0))):
        write_parts(tmp_path / "sites" / site / "plate", seed, [0] * (5 + seed), [0] * tests)
    clients = run(data__root=tmp_path / "sites", federated__partitioning="folders")["clients"].values()
    assert [(c["name"], c["images"], sum(c["test_images"].values())) for c in clients] == [
        ("=1+1", 4, 6),
        ("b", 5, 10),
        ("c", 6, 16),
    ]
    assert (tmp_path / "out/plate/test_scores.csv").read_text().splitlines()[1].startswith("'=1+1,")


def test_partitions_give_each_image_to_one_site():
    rng = np.random.default_rng(0)
    assignments = {0: ["a"], 1: ["b"], 2: ["a"], 4: ["all"]}
    splits = [
        partition.iid(53, 5, rng),
        partition.by_quantity(53, 5, 0.1, rng),
        partition.by_category(53, "a", assignments, 0.1, rng),
        partition.by_variant([i % 4 for i in range(53)], 5, 2, rng),
    ]
    for split in splits:
        assert sorted(i for indices in split.values() for i in indices) == list(range(53)) and all(split.values())
    sizes = [{site: len(indices) for site, indices in split.items()} for split in splits]
    assert set(sizes[0].values()) == {10, 11} and max(sizes[1].values()) > 25 and sizes[2] == {0: 24, 2: 24, 4: 5}
    assert [sum(any(i % 4 == v for i in indices) for indices in splits[3].values()) for v in range(4)] == [2] * 4


def test_train_federated_writes_the_documented_files(parts, in_process, tmp_path):
    flags = ["--config", "configs/federated/fedavg_iid_config.yaml", "--data_root", str(parts), "--categories", "plate"]
    flags += [
        "--output_dir",
        str(tmp_path),
        "--seed",
        "3",
        "--num_rounds",
        "2",
        "--checkpoint_every",
        "2",
        "--device",
        "cpu",
    ]
    flags += ["--robust_aggregation", "krum", "--simulate_attack", "noise", "--malicious_fraction", "0.2"]
    run_command("train_federated", flags + SMALL_FLAGS)
    with np.load(tmp_path / "global_memory_bank.npz") as bank:
        assert bank["features"].shape == (400, bank["feature_dim"]) and np.abs(bank["features"]).max() < 20
    names = "config.yaml federated_config.json partition.json server_stats.json client_stats.json training_log.json"
    assert all((tmp_path / name).exists() for name in names.split())
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["round_002"]
    assert {"partition", "num_clients", "total_samples", "stats"} <= read(tmp_path / "partition.json").keys()
    assert read(tmp_path / "federated_config.json")["seed"] == 3


@pytest.mark.slow
def test_autovi_layout_through_the_category_config_the_evaluator_and_the_tables(in_process, weights, tmp_path, capsys):
    data, out = tmp_path / "autovi", tmp_path / "out"
    write_autovi(data)
    settings = ["model.backbone=resnet18", "aggregation.global_bank_size=200", "output.save_maps=true"]
    main(
        [
            "simulate",
            "--config",
            "fedavg_category_config",
            "--data_root",
            str(data),
            "--output_dir",
            str(out),
            "--set",
            *settings,
        ]
    )
    summary = read(out / "summary.json")
    assert summary["fairness"]["category"]["n_groups"] == 6
    assert (list(summary["categories"]["pipe_clip"]["clients"]), summary["categories"]["pipe_clip"]["input_size"]) == (
        ["3", "4"],
        [400, 400],
    )
    assert summary["categories"]["tank_screw"]["input_size"] == [1000, 750]

    (tmp_path / "list.json").write_text(
        json.dumps({"exp_base_dir": str(out), "anomaly_maps_dirs": {"ours": "anomaly_maps"}})
    )
    flags = ["--dataset_base_dir", data, "--experiment_configs", tmp_path / "list.json", "--output_dir", tmp_path / "m"]
    run_command("evaluate_multiple", list(map(str, flags)))
    capsys.readouterr()
    run_command("print_metrics", ["--metrics_folder", str(tmp_path / "m")])
    expected = [
        f"{category['federated']['auc_spro']['0.05']:.4f}" for _, category in sorted(summary["categories"].items())
    ]
    assert capsys.readouterr().out.splitlines()[-1].split()[1:7] == expected


def test_a_dry_run_needs_no_weights_and_writes_nothing(parts, tmp_path, capsys):
    main(
        [
            "simulate",
            "--config",
            "fedavg_iid_config",
            "--data_root",
            str(parts),
            "--output_dir",
            str(tmp_path / "o"),
            "--dry_run",
        ]
    )
    printed = capsys.readouterr().out
    assert "1,024 patches of 1536 features" in printed and "expected memory" in printed and "expected disk" in printed
    assert ["4", "8", "2", "24", "0", "820"] in [line.split() for line in printed.splitlines()] and not (
        tmp_path / "o"
    ).exists()


@pytest.mark.parametrize(
    ("removed", "missing", "said"),
    [
        (["ground_truth"], {"pixel_auroc"}, "no masks"),
        (["ground_truth", "test"], {"image_auroc", "pixel_auroc", "false_alarm_rate", "escape_rate"}, "no test images"),
        (["test/scratch", "test/stain"], {"image_auroc", "pixel_auroc", "escape_rate"}, "only false alarms"),
        (["test/good"], {"image_auroc", "false_alarm_rate"}, "no good test images"),
    ],
)
def test_partial_data_trains_and_says_what_it_cannot_measure(run, own_parts, tmp_path, capsys, removed, missing, said):
    from fedrobust.results.terminal import print_result

    for name in removed:
        shutil.rmtree(own_parts / "plate" / name)
    found = run(data__root=own_parts / "plate", federated__num_clients=2)
    by_rank = {"escapes_at_false_alarm_rate", "f1_max", "average_precision"}
    missing = missing | {"aupimo"} | (by_rank if "image_auroc" in missing else set())
    assert {key for key, value in found["federated"].items() if value is None} == missing
    assert any(said in note for note in found["notes"]) and load_model(tmp_path / "out/plate").threshold
    print_result(read(tmp_path / "out/summary.json"), tmp_path)
    assert said in capsys.readouterr().out


@pytest.mark.slow
def test_bottle_reaches_its_target(run, shared):
    found = run(
        data__root=shared / "data/inspection/bottle", preprocessing__size=None, aggregation__global_bank_size=1000
    )
    assert found["federated"]["image_auroc"] >= 0.99 and found["federated"]["auc_spro"]["0.3"] >= 0.89
