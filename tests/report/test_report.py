import json
import os
import re
import shutil

import numpy as np
import pytest
import yaml
from helpers import FIXTURES, SCRIPTS, SMALL, browser_page, local_federation, python, table
from scipy import stats

from fedrobust.cli import main, run_command
from fedrobust.config.files import overridden
from fedrobust.data.synthetic import write_parts
from fedrobust.data.truth import GroundTruth
from fedrobust.evaluation import evaluate_maps
from fedrobust.evaluation.influence import Influence
from fedrobust.evaluation.metrics import auroc
from fedrobust.report import charts
from fedrobust.report.caveats import caveats, notes_table
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import arrange
from fedrobust.report.metrics import AUROC, ESCAPES, FALSE_ALARMS, MISTAKES, Metric
from fedrobust.report.overview import Overview
from fedrobust.report.pareto import trade_offs
from fedrobust.report.sections import sharing
from fedrobust.report.statistics import Difference, compare, half_width, pareto_front, weighted_auroc, weighted_rate
from fedrobust.study.results import read_results

NAME, SPRO = "=<b>x", Metric("auc_spro")


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("study")
    write_parts(folder / "data" / NAME, 0, [0] * 40, [0] * 12)
    defences = {
        "union": {},
        "z": {"aggregation.client_scoring": "zscore"},
        "robust": {"aggregation.strategy": "robust"},
    }
    grids = [
        {"defence": defences, "attack": ["none", "flood"]},
        {"epsilon": [5, 50]},
        {"detector": ["gaussian"]},
        {"strategy": ["bulyan"], "attack": ["flood"]},
    ]
    settings = {"study": {"title": "<script>alert(1)</script>", "seeds": [0, 1], "grids": grids}}
    (folder / "s.yaml").write_text(yaml.safe_dump(overridden(settings, SMALL)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedrobust.study.runner.run_federation", local_federation)
        main(
            ["study", "--config", f"{folder}/s.yaml", "--data_root", f"{folder}/data", "--output_dir", f"{folder}/out"]
        )
    shutil.rmtree(folder / "data")
    return folder / "out"


def test_the_page_in_a_browser(study):
    problems, requests = [], []
    with browser_page() as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((study / "report.html").as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(os.listdir(study / "figures")) >= 7 and min(widths) > 500  # noqa: PTH208
        assert page.inner_text("h1") == "<script>alert(1)</script>" and NAME in page.inner_text(".card h3")
        assert page.locator("b, script").count() == 0 and page.locator("h2").count() == 16
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.wait_for_function("document.images[0].naturalWidth < 500")  # the chart that is laid out for a phone
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= 380)")
        explained, text = page.locator("dfn").all_inner_texts(), page.text_content("body").split("The config")[0]
        assert len(set(explained)) == len(explained) and {"AUC-sPRO", "escapes", "F1-max", "AUPIMO"} <= set(explained)
        assert not re.search(r"\b(arms?|cells?|auc_spro|image_auroc)\b", text)
    assert not problems and [url for url in requests if not url.startswith("data:")] == [
        (study / "report.html").as_uri()
    ]


def with_rates(study, rates, seeds=(0, 1)):
    """The study's data set, in which each named setting has those escapes and false alarms, and all else 50% each."""
    results = read_results(study)
    results.cells[:] = [cell for cell in results.cells if cell.config.seed in seeds]
    (dataset,) = arrange(results)
    for group in dataset.groups:
        for site in (site for cell in group.cells for site in cell.summary["clients"].values()):
            for arm, name in (("federated", f"{group.method}, {group.threat}"), ("local", "alone")):
                escapes, alarms = rates.get(name, (0.5, 0.4))
                site[arm] |= {"escape_rate": escapes, "false_alarm_rate": alarms, "threshold": None}
    return dataset


def test_the_findings_are_the_results(study):
    (dataset,) = arrange(read_results(study))
    flooded = [r for r in table(study / "results.csv") if r["attack"] == "flood" and r["labels"].endswith("union")]
    escapes, alarms, score = (
        np.mean([float(row[name]) for row in flooded]) for name in ("escape_rate", "false_alarm_rate", "auc_spro_0.3")
    )
    said = f"federated_coreset has {escapes:.0%} escapes and {alarms:.0%} false alarms, at a score of {score:.3f}"
    assert said in findings(dataset, SPRO, Limits())["What if sites lie?"]
    for limits in (Limits(1), Limits(6, 1), Limits(attackers=2)):
        assert "no setting in this study" in findings(dataset, SPRO, limits)["Best setting"]
    plain, attacked = dataset.reference, dataset.find("federated_coreset", "flood")
    assert plain.sites == ["1", "2", "3", "4"] and compare(attacked, plain, SPRO).over_images[1] < 0
    for metric in (AUROC, MISTAKES):
        assert compare(plain, plain, metric) == Difference(0, (0, 0), (0, 0))


def test_settings_are_judged_by_their_mistakes_and_must_beat_going_alone(study):
    rates = {"robust, no attack": (0.1, 0.1), "robust, flood": (0.2, 0.1), "ε=5 site noise, no attack": (0.62, 0)}
    rates |= {"gaussian, no attack": (0, 0), "alone": (0.3, 0.1)}
    dataset = with_rates(study, rates)
    answers = findings(dataset, SPRO, Limits())
    assert answers["Should we federate?"].startswith("Yes: gaussian, the best of 4 settings, has 0% escapes")
    assert "ε=5 site noise has 62% escapes" in answers["What does privacy cost?"]
    assert "that is +62 points." in answers["What does privacy cost?"]
    assert "withstand: gaussian, which" in answers["Best setting"]
    assert "withstand: robust, which at worst has 20%" in findings(dataset, SPRO, Limits(attackers=1))["Best setting"]
    assert "withstand: going alone" in findings(dataset, SPRO, Limits(max_epsilon=6))["Best setting"]


def test_the_front_has_going_alone_and_no_setting_that_passes_every_defect(study):
    def front(rates):
        with charts.styled():
            _, found = trade_offs(with_rates(study, rates), SPRO)
        return {row[0] for row in found.rows if row[-1]}

    alone = "going alone with patchcore"
    assert {alone, "robust"} <= front({"robust, no attack": (0, 0)})
    assert "ε=5 site noise" in front({"ε=5 site noise, no attack": (0.1, 0)})
    assert not {alone, "ε=5 site noise"} & front({"ε=5 site noise, no attack": (1, 0), "alone": (1, 0)})


def test_every_row_is_compared_with_the_same_going_alone(study):
    (dataset,) = arrange(read_results(study))
    with charts.styled():
        _, found = sharing(dataset, SPRO)
    alone = [float(row[2].split()[0]) - float(row[3]) for row in found.rows if row[1] == SPRO.name]
    assert len(alone) == 6 and alone == pytest.approx([dataset.alone(SPRO).mean(SPRO)] * 6, abs=0.0011)


def test_one_seed_is_called_one_seed_and_no_doubt_is_made_up(study):
    dataset = with_rates(study, {"robust, no attack": (0, 0)}, seeds=[0])
    for cell in dataset.find("ε=5 site noise").cells + dataset.find("ε=50 site noise").cells:
        for site in cell.summary["clients"].values():
            site["floor"]["auc_spro"]["0.3"] = -1
    answers = findings(dataset, SPRO, Limits())
    assert answers["Should we federate?"].startswith("On this one seed, yes")
    assert "not clearly above" not in answers["What does privacy cost?"]


def test_privacy_is_compared_with_the_same_kind_of_model_or_not_at_all(study):
    results = read_results(study)
    answer = findings(arrange(results)[0], SPRO, Limits())["What does privacy cost?"]
    assert "The same model with no privacy, gaussian, has" in answer
    results.cells[:] = [cell for cell in results.cells if cell.config.model.detector != "gaussian"]
    assert "privacy itself was not measured" in findings(arrange(results)[0], SPRO, Limits())["What does privacy cost?"]


@pytest.mark.parametrize(
    ("escapes", "expected"),
    [
        ((0.5, 0.5), "in escapes. The most is +30 points, for site 1"),
        ((0.1, 0.9), "no site is clearly worse off than going alone in escapes."),
        ((0.0, 0.0), "no site is clearly worse off than going alone in escapes."),
    ],
)
def test_a_site_that_ranks_as_well_as_alone_but_passes_more_defects_loses(study, escapes, expected):
    results = read_results(study)
    results.cells[:] = arrange(results)[0].reference.cells
    for cell, rate in zip(results.cells, escapes, strict=True):
        for number, arms in cell.summary["clients"].items():
            arms["local"] = arms["federated"] | {"escape_rate": 0.2}
            arms["federated"]["escape_rate"] = rate if number == "1" else 0.2
    answer = findings(arrange(results)[0], SPRO, Limits())["Who loses?"]
    assert f"no site is clearly worse off than going alone in {SPRO.name}." in answer and expected in answer


def test_no_note_is_hidden_and_a_damaged_run_is_named_beside_the_rest(study, tmp_path):
    shutil.copytree(study, tmp_path, ignore=shutil.ignore_patterns("cache"), dirs_exist_ok=True)
    first, second, *_ = sorted(tmp_path.glob("cells/*"))
    record = json.loads(first.read_text())
    notes = {"the threshold is a guess": "threshold", "a secure sum hides them": "secure_sum"}
    record["summary"] |= {"notes": list(notes), "note_types": list(notes.values())}
    first.write_text(json.dumps(record))
    second.write_text("{")
    results = read_results(tmp_path)
    said = str(caveats(results, arrange(results)))
    assert "the threshold is a guess" in said and f"{second}: not valid JSON" in said
    assert set(notes) <= {row[0] for row in notes_table(arrange(results)).rows}


def test_the_table_of_methods_has_the_means_of_results_csv_with_students_interval(study):
    rows = [row for row in table(study / "results.csv") if row["site"] != "0" and row["attack"] == "none"]
    figures = {(row["method"], row["figure"]): row for row in table(study / "table.csv")}
    for method, label, column in (
        ("robust", "robust", "image_auroc"),
        ("patchcore, alone", "union", "local_image_auroc"),
    ):
        own = [row for row in rows if f"defence={label}" in row["labels"]]
        by_seed = [np.mean([float(row[column]) for row in own if row["seed"] == seed]) for seed in "01"]
        found = figures[method, "image AUROC"]
        assert float(found["mean"]) == pytest.approx(np.mean(by_seed))
        assert float(found["half_interval"]) == pytest.approx(12.706 * abs(np.diff(by_seed)[0]) / 2, abs=1e-4)
    costs = {row[0]: row for row in Overview(arrange(read_results(study))).costs().rows}
    assert float(costs["robust"][2]) > 1 and costs["patchcore, alone"][2] == "0"


def test_fairness_is_given_under_attack_and_privacy_and_for_alike_sites_by_their_own_parts(study):
    found = {(row["setting"], row["attack"], row["across"]) for row in table(study / "tables/fairness_1.csv")}
    assert ("robust", "flood", "sites (AUC-sPRO@0.3)") in found
    assert ("ε=5 site noise", "no attack", "sites (AUC-sPRO@0.3)") in found
    assert ("federated_coreset", "no attack", "sites, on their own parts (AUC-sPRO@0.3)") in found
    assert ("federated_coreset", "no attack", "defect types (AUC-sPRO@0.3)") in found


def test_a_study_of_the_first_release_still_gets_its_table(tmp_path):
    main(["report", str(FIXTURES / "study"), "--output_dir", str(tmp_path)])
    assert {"patchcore, alone", "patchcore, pooled"} < {row["method"] for row in table(tmp_path / "table.csv")}


def test_a_setting_with_fewer_seeds_is_marked_and_not_recommended(study):
    results = read_results(study)
    results.cells[:] = [c for c in results.cells if c.config.seed == 0 or c.config.privacy]
    (dataset,) = arrange(results)
    assert dataset.reference.method == "federated_coreset (1 of 2 seeds)"
    assert "1 of 2 seeds" not in findings(dataset, SPRO, Limits())["Best setting"]


def test_the_files_beside_the_page(study, tmp_path):
    shutil.copytree(study, tmp_path, ignore=shutil.ignore_patterns("cache", "cells"), dirs_exist_ok=True)
    (tmp_path / "figures/mine_1.png").touch()
    main(["report", str(study), "--output_dir", str(tmp_path), "--metric", "image_auroc", "--figure_format", "svg"])
    text, latex = (tmp_path / "report.md").read_text("utf-8"), (tmp_path / "table.tex").read_text("utf-8")
    for said in (
        "flatters",
        "spends its own budget: releasing all 4 would cost up to epsilon 110",
        "not applicable",
        r"=\<b\>x",
    ):
        assert said in text
    assert [path.name for path in tmp_path.glob("figures/*.png")] == ["mine_1.png"] and "too few" in text
    assert (tmp_path / "figures/attacks_1.svg").exists() and "<b>" not in text + latex
    assert table(tmp_path / "tables/sharing_1.csv")[0]["table"].startswith("'=<b>x")
    values = arrange(read_results(study))[0].reference.values(AUROC)
    assert rf"{values.mean():.3f} $\pm$ " in (tmp_path / "tables/metrics_1.tex").read_text("utf-8")
    assert float(table(study / "results.csv")[0]["local_f1_max"]) > 0.5
    assert rf"federated\_coreset & {values.mean():.3f} $\pm$ {half_width(values):.3f} \\" in latex


def test_intervals_and_the_front_against_oracles():
    rng = np.random.default_rng(0)
    scores, defective, weights = rng.integers(0, 5, 20), np.arange(20) < 8, rng.integers(1, 4, (3, 20))
    expected = [auroc(np.repeat(scores, w * ~defective), np.repeat(scores, w * defective)) for w in weights]
    np.testing.assert_allclose(weighted_auroc(scores, defective, weights), expected)
    rejected = scores > 2
    escapes, alarms = (
        np.array([np.repeat(rejected != defective, w * label).mean() for w in weights])
        for label in (defective, ~defective)
    )
    for metric, rates in ((ESCAPES, escapes), (FALSE_ALARMS, alarms), (MISTAKES, escapes + alarms)):
        np.testing.assert_allclose(weighted_rate(metric, rejected, defective, weights), rates)
    assert scores.mean() + half_width(scores) == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval().high)
    assert pareto_front(np.array([[1, 1], [2, 0], [1, 0], [1, 1]])).tolist() == [True, True, False, True]
    assert [Difference(1, s, i).clear for s, i in (((0.5, 2), (0.1, 3)), ((0.5, 2), (-1, 3)), (None, None))] == [
        True,
        False,
        False,
    ]


def test_the_linearised_bootstrap_follows_the_real_one():
    rng = np.random.default_rng(0)
    masks = np.zeros((40, 24, 24), bool)
    masks[:20, 4:10, 4:12] = True
    maps = rng.standard_normal(masks.shape) + rng.normal(0, 0.5, (40, 1, 1)) + masks * rng.uniform(0, 3, (40, 1, 1))
    influence = Influence()
    for i in range(40):
        influence.add(i, maps[i], GroundTruth.of_regions(masks[i]) if i < 20 else None)
    weights = rng.poisson(1, (60, 40))
    real = [evaluate_maps(maps.repeat(w, 0), masks.repeat(w, 0))["localization"]["auc_spro"]["0.3"] for w in weights]
    linear = (weights - 1) @ influence.finish(40, [0.3])["0.3"]
    assert np.corrcoef(real, linear)[0, 1] > 0.97 and linear.std() == pytest.approx(np.std(real), rel=0.15)


def test_robustness_evaluation_at_its_defaults(tmp_path):
    run_command("robustness_evaluation", ["--output_dir", str(tmp_path), "--num_runs", "2"])
    rows = table(tmp_path / "robustness_results.csv")
    columns = (
        "experiment_id,malicious_fraction,attack_type,use_robust,use_client_scoring,num_clients,feature_dim,num_runs"
    )
    assert ",".join(rows[0]) == columns + ",mean_deviation,std_deviation,max_deviation,tpr,fpr,precision,f1"
    assert len(rows) == json.loads((tmp_path / "robustness_results.json").read_text())["num_experiments"] == 39
    scored, robust, standard = (r for r in rows if (r["attack_type"], r["malicious_fraction"]) == ("scaling", "0.3"))
    assert (scored["tpr"], scored["fpr"], scored["f1"], robust["tpr"]) == ("1.0", "0.0", "1.0", "0.0")
    assert float(robust["max_deviation"]) < 6 and float(standard["max_deviation"]) > 200
    assert "sign flip" in (tmp_path / "robustness_summary.md").read_text()


def test_robustness_evaluation_on_images_sees_a_sign_flip(parts, weights, tmp_path):
    flags = [
        "--data_root",
        str(parts),
        "--num_runs",
        "1",
        "--attack_types",
        "sign_flip",
        "--malicious_fractions",
        "0.3",
    ]
    flags += ["--set", "model.backbone=resnet18", "preprocessing.size=[96, 96]"]
    run_command("robustness_evaluation", ["--output_dir", str(tmp_path), *flags])
    scored = table(tmp_path / "robustness_results.csv")[3]
    assert (scored["tpr"], scored["category"], scored["feature_dim"]) == ("1.0", "plate", "384")
    assert float(scored["auc_spro_0.3"]) > 0.7


SCORES = {"centralized": [0.8, 0.9, 0.5], "federated_iid": [0.6, 0.85, 0.4], "federated_dp_eps5": [None, 0.5, 0.3]}


@pytest.fixture
def metrics(tmp_path):
    """Files as the original evaluator writes them."""
    for method, values in SCORES.items():
        for item, value in zip(("a", "b", "c"), values, strict=True):
            if value:
                (tmp_path / "m" / method / item).mkdir(parents=True)
                areas = {"0.01": value / 2, "0.05": value, "0.1": 1, "0.3": 1, "1.0": 1}
                (tmp_path / "m" / method / item / "metrics.json").write_text(
                    json.dumps({"localization": {"auc_spro": areas}})
                )
    return tmp_path / "m"


def test_the_comparison_report(metrics, tmp_path):
    flags = ["--metrics_dir", metrics, "--output_dir", tmp_path, "--methods", *SCORES, "absent"]
    result = python(SCRIPTS / "generate_comparison_report.py", *flags)
    assert result.returncode == 0 and "absent" in result.stderr
    rows = table(tmp_path / "comparison_table.csv")
    assert [row["object"] for row in rows] == ["a", "b", "c", "Mean"] and rows[0]["federated_dp_eps5"] == ""
    assert (float(rows[0]["gap_federated_iid"]), float(rows[3]["gap_federated_dp_eps5"])) == pytest.approx(
        (-25, -300 / 7)
    )
    assert table(tmp_path / "comparison_table_fpr0.01.csv")[0]["centralized"] == "0.4"
    analysis = json.loads((tmp_path / "statistical_analysis.json").read_text())
    assert analysis["descriptive"]["centralized"]["std"] == pytest.approx(np.std(SCORES["centralized"]))
    pair, gaps = analysis["comparisons"]["centralized_vs_federated_iid"], np.array([0.2, 0.05, 0.1])
    assert pair["cohens_d"] == pytest.approx(gaps.mean() / gaps.std())
    assert pair["paired_t_test"]["p_value"] == pytest.approx(
        stats.ttest_rel(SCORES["centralized"], SCORES["federated_iid"]).pvalue
    )
    assert analysis["comparisons"]["centralized_vs_federated_dp_eps5"]["mean_diff"] == pytest.approx(0.3)
    names = "combined_results.json summary_report.md bar_comparison.png performance_heatmap.png box_comparison.png"
    assert all((tmp_path / name).exists() for name in [*names.split(), "fpr_spro_curves/b.png"])


def test_the_trade_off_analysis(metrics, tmp_path):
    flags = ["--metrics_dir", str(metrics), "--output_dir", str(tmp_path), "--robustness_dir", str(tmp_path)]
    run_command("trade_off_analysis", flags)
    rows = table(tmp_path / "trade_off_table.csv")
    assert (len(rows[0]), rows[2]["Method"], rows[2]["Privacy (epsilon)"]) == (8, "Federated + DP (ε=5.0)", "5.0")
    assert float(rows[2]["Jain's Index"]) == pytest.approx(0.8**2 / (2 * 0.34))
    assert (rows[0]["Privacy (epsilon)"], rows[0]["Under Attack"], rows[0]["Worst-Case AUC"]) == ("None", "No", "0.5")
    run_command(
        "robustness_evaluation", ["--output_dir", str(tmp_path), "--num_runs", "1", "--malicious_fractions", "0.1"]
    )
    run_command("trade_off_analysis", flags)
    rows = table(tmp_path / "trade_off_table.csv")
    assert (len(rows), rows[3]["Method"], rows[3]["Detection TPR"]) == (12, "Robust+Scoring (scaling, 10% mal.)", "1.0")
    analysis = json.loads((tmp_path / "comparison_analysis.json").read_text())
    assert {"timestamp", "experiments", "robustness_evaluation", "summary", "comparisons"} <= analysis.keys()
    summary = (tmp_path / "trade_off_summary.md").read_text("utf-8")
    assert "Best method: Centralized" in summary and all(row["Method"] in summary for row in rows)
    with pytest.raises(SystemExit, match="holds no metrics"):
        run_command("trade_off_analysis", ["--metrics_dir", str(tmp_path / "none")])


def test_the_trade_off_analysis_drops_no_method_for_its_name(metrics, tmp_path):
    for name in ("federated_dp_eps2.5", "my_method"):
        shutil.copytree(metrics / "centralized", tmp_path / "metrics" / name)
    run_command("trade_off_analysis", ["--metrics_dir", str(tmp_path / "metrics"), "--output_dir", str(tmp_path)])
    rows = [(row["Method"], row["Privacy (epsilon)"]) for row in table(tmp_path / "trade_off_table.csv")]
    assert rows == [("Federated + DP (ε=2.5)", "2.5"), ("my_method", "Unknown")]


def test_a_study_feeds_the_scripts(study, tmp_path):
    run_command(
        "trade_off_analysis", ["--metrics_dir", str(study), "--output_dir", str(tmp_path), "--fpr_limit", "0.3"]
    )
    found = {row["Method"]: float(row["AUC-sPRO (mean)"]) for row in table(tmp_path / "trade_off_table.csv")}
    assert len(found) == 11 and found["Federated (IID)"] == arrange(read_results(study))[0].reference.mean(SPRO)
    run_command("comparison_report", ["--metrics_dir", str(study), "--output_dir", str(tmp_path), "--format", "csv"])
    first = table(tmp_path / "comparison_table.csv")[0]
    assert first["object"] == f"'{NAME}" and sum(not name.startswith("gap_") for name in first) == 1 + len(found)
    facts = {row["Method"]: row["Under Attack"] for row in table(tmp_path / "trade_off_table.csv")}
    assert facts["federated_coreset + zscore, under flood"] == "Yes" and "Unknown" not in facts.values()
