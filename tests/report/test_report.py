import json
import os
import re
import shutil

import numpy as np
import pytest
import yaml
from helpers import SCRIPTS, SMALL, browser_page, local_federation, python, table
from scipy import stats

from fedrobust.cli import main, run_command
from fedrobust.config.files import overridden
from fedrobust.data.synthetic import write_parts
from fedrobust.data.truth import GroundTruth
from fedrobust.evaluation import evaluate_maps
from fedrobust.evaluation.influence import Influence
from fedrobust.evaluation.metrics import auroc
from fedrobust.report.build import _caveats
from fedrobust.report.findings import Limits, findings
from fedrobust.report.groups import AUROC, Metric, arrange
from fedrobust.report.statistics import Difference, compare, half_width, pareto_front, weighted_auroc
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
        assert page.locator("b, script").count() == 0 and page.locator("h2").count() == 14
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


def test_the_findings_are_the_results(study):
    (dataset,) = arrange(read_results(study))
    flooded = [r for r in table(study / "results.csv") if r["attack"] == "flood" and r["labels"].endswith("union")]
    answers = findings(dataset, SPRO, Limits(attackers=1))
    assert (
        f"federated_coreset scores {np.mean([float(r['auc_spro_0.3']) for r in flooded]):.3f}"
        in answers["What if sites lie?"]
    )
    assert "to withstand: robust," in answers["Best setting"] or "+ zscore, which" in answers["Best setting"]
    assert "ε=5 site noise, which" in findings(dataset, SPRO, Limits(max_epsilon=6))["Best setting"]
    for limits in (Limits(1), Limits(6, 1), Limits(attackers=2)):
        assert "no setting in this study" in findings(dataset, SPRO, limits)["Best setting"]
    plain, attacked = dataset.reference, dataset.find("federated_coreset", "flood")
    assert plain.sites == ["1", "2", "3", "4"] and compare(attacked, plain, SPRO).over_images[1] < 0
    assert compare(plain, plain, AUROC) == Difference(0, (0, 0), (0, 0)) and not compare(plain, plain, AUROC).clear


def test_privacy_is_compared_with_the_same_kind_of_model_and_every_score_has_its_mistakes(study):
    results = read_results(study)
    (dataset,) = arrange(results)
    answers, private, plain = (
        findings(dataset, SPRO, Limits()),
        dataset.find("ε=5 site noise"),
        dataset.find("gaussian"),
    )
    cost = f"({private.mean(SPRO) - plain.mean(SPRO):+.3f} against the same model with no privacy"
    assert cost in answers["What does privacy cost?"]
    assert f"with {private.mean(Metric('escape_rate')):.0%} escapes" in answers["What does privacy cost?"]
    for answer in answers.values():
        assert len(re.findall(r"scores? \d", answer)) <= len(re.findall(r"% escapes and \d+% false alarms", answer))
    results.cells[:] = [cell for cell in results.cells if cell.config.model.detector != "gaussian"]
    assert "privacy itself was not measured" in findings(arrange(results)[0], SPRO, Limits())["What does privacy cost?"]


@pytest.mark.parametrize(
    ("escapes", "expected"),
    [
        ((0.5, 0.5), "in escapes. The most is 0.300, for site"),
        ((0.1, 0.9), "no site is clearly over 0.02 worse off than alone in escapes."),
        ((0.0, 0.0), "no site is clearly over 0.02 worse off than alone in escapes."),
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
    assert f"no site is clearly over 0.02 worse off than alone in {SPRO.name}." in answer and expected in answer


def test_notes_are_chosen_by_type_and_a_damaged_run_is_named_beside_the_rest(study, tmp_path):
    shutil.copytree(study, tmp_path, ignore=shutil.ignore_patterns("cache"), dirs_exist_ok=True)
    first, second, *_ = sorted(tmp_path.glob("cells/*"))
    record = json.loads(first.read_text())
    record["summary"] |= {"notes": ["site synthetic has a leak", "in other words"], "note_types": ["leak", "synthetic"]}
    first.write_text(json.dumps(record))
    second.write_text("{")
    results = read_results(tmp_path)
    said = str(_caveats(results, arrange(results)))
    assert "site synthetic has a leak" in said and "in other words" not in said and f"{second}: not valid JSON" in said


def test_a_setting_with_fewer_seeds_is_marked_and_not_recommended(study):
    results = read_results(study)
    results.cells[:] = [c for c in results.cells if c.config.seed == 0 or c.config.privacy]
    (dataset,) = arrange(results)
    assert dataset.reference.method == "federated_coreset (1 of 2 seeds)"
    assert "withstand: ε=50" in findings(dataset, SPRO, Limits())["Best setting"]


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
    assert rf"federated\_coreset & ${values.mean():.3f} \pm {values.std(ddof=1):.3f}$ \\" in latex


def test_intervals_and_the_front_against_oracles():
    rng = np.random.default_rng(0)
    scores, defective, weights = rng.integers(0, 5, 20), np.arange(20) < 8, rng.integers(1, 4, (3, 20))
    expected = [auroc(np.repeat(scores, w * ~defective), np.repeat(scores, w * defective)) for w in weights]
    np.testing.assert_allclose(weighted_auroc(scores, defective, weights), expected)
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
    assert "Best method: Centralized" in (tmp_path / "trade_off_summary.md").read_text("utf-8")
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
    assert len(found) == 10 and found["Federated (IID)"] == arrange(read_results(study))[0].reference.mean(SPRO)
    run_command("comparison_report", ["--metrics_dir", str(study), "--output_dir", str(tmp_path), "--format", "csv"])
    assert table(tmp_path / "comparison_table.csv")[0]["object"] == f"'{NAME}"
