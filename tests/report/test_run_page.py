"""A run's report.html, in a real browser that can reach no network."""

import io
import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, SMALL, browser_page, draw_frames, table, write_plants, write_plants_with_kinds
from PIL import Image

from fedrobust import load_model, run_simulation
from fedrobust.cli import main
from fedrobust.core.files import write_csv
from fedrobust.line.operating_point import Costs, Scores
from fedrobust.models.false_alarms import GoodScores
from fedrobust.results.headlines import headlines
from fedrobust.results.wrong_images import Decided, picture, to_show
from fedrobust.scoring.prediction import Prediction


@contextmanager
def opened(path, width=1400):
    problems, requests = [], []
    with browser_page() as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(path.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not problems and [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


@pytest.fixture(scope="module")
def demo(weights, tmp_path_factory):
    """On images so small that it makes mistakes."""
    small = SMALL | {"preprocessing.size": [48, 48], "training.ray_workers": 0}
    return run_simulation("demo", output_dir=tmp_path_factory.mktemp("demo"), overrides=small)


def is_wrong(row):
    return (row["is_defective"] == "True") == (row["folder"] == "good")


@pytest.mark.parametrize("width", [1400, 380])
def test_the_demos_page_has_each_sites_gain_the_wrong_images_and_any_thresholds_counts(demo, width):
    category, rows = (
        demo.summary["categories"]["synthetic_plate"],
        table(demo.output_dir / "synthetic_plate/test_scores.csv"),
    )
    good, defective = (
        np.array([float(r["score"]) for r in rows if (r["folder"] == "good") == g]) for g in (True, False)
    )
    with opened(demo.output_dir / "report.html", width) as page:
        site, card = category["clients"]["2"], " ".join(page.locator(".site").nth(2).inner_text().split())
        assert f"({site['gain_over_local']['image_auroc']:+.3f})" in card
        assert f"alone {site['local']['escape_rate']:.0%} federated {site['federated']['escape_rate']:.0%}" in card
        assert page.locator(".answer").first.inner_text() == f"{category['federated']['escape_rate']:.1%}"
        wrong = sorted(row["path"] for row in rows if is_wrong(row))
        assert sorted(text.split(": ")[0] for text in page.locator(".names li").all_text_contents()) == wrong
        widths = page.evaluate("[...document.querySelectorAll('.wrong img')].map(image => image.naturalWidth)")
        assert len(widths) == len(wrong) > 0 and min(widths) > 300
        assert any(f"score {defective.min():.3g}" in text for text in page.locator(".wrong").all_inner_texts()[:2])

        def check():
            threshold = float(shlex.split(page.inner_text(".command"))[-1])
            assert page.inner_text("[name=escapes]").startswith(f"{(defective <= threshold).sum()} of 24")
            assert page.inner_text("[name=alarms]").startswith(f"{(good > threshold).sum()} of 24")
            return threshold

        assert check() == category["federated"]["threshold"]
        page.locator("[name=slider]").click(position={"x": 40, "y": 10})
        assert check() < np.median(defective)
        page.fill("[name=threshold]", repr(float(good[0])))
        assert check() == good[0]
        page.fill("[name=escape]", "300")
        page.fill("[name=alarm]", "2")
        assert check() == Scores(GoodScores.of(good), GoodScores.of(defective)).cheapest(Costs(300, 2, 0.01))
        threshold, command = check(), shlex.split(page.inner_text(".command"))
    main([*command[1:-1], repr(1.01 * threshold)])
    main(command[1:])
    assert load_model(command[command.index("--output_dir") + 1]).threshold == threshold


WIDTHS = pytest.mark.parametrize("width", [1400, 380])


@pytest.fixture(scope="module")
def attacked(weights, tmp_path_factory):
    """Plants with unequal numbers and kinds of defects, and a threshold at which many are wrong. Plant a lies."""
    root = tmp_path_factory.mktemp("attacked")
    plants = write_plants_with_kinds(root / "plants")
    draw_frames(plants / "b/NG/hidden", 8, 14)  # nothing shows, so some pass
    settings = SMALL | {"preprocessing.size": [48, 48], "training.ray_workers": 0, "data.check_labels": False}
    settings |= {"inference.false_alarm_rate": 0.4, "attack.type": "noise", "attack.malicious_fraction": 0.34}
    return run_simulation({}, output_dir=root / "out", data_root=plants, overrides=settings)


@WIDTHS
def test_the_answers_and_the_table_give_one_figure_for_one_thing_and_say_what_the_attack_cost(attacked, width):
    rows = [row for row in table(attacked.output_dir / "default/test_scores.csv") if row["site"] != "a"]
    passed = [is_wrong(row) for row in rows if row["folder"] != "good"]
    category = attacked.summary["categories"]["default"]
    assert abs(np.mean(passed) - category["federated"]["escape_rate"]) > 0.01  # the mean over sites is another figure
    with opened(attacked.output_dir / "report.html", width) as page:
        in_the_table = page.locator(".figures td[data-name=escapes]").first.inner_text()
        assert page.locator(".answer").first.inner_text() == in_the_table == f"{np.mean(passed):.1%}"
        assert page.inner_text("[name=escapes]").endswith(f"({in_the_table})")
        assert "points of escapes" in page.locator(".card", has_text="What did the attack cost?").inner_text()


@WIDTHS
def test_any_sites_wrong_images_of_any_kind_can_be_seen_and_open_large(attacked, width):
    wrong = [row for row in table(attacked.output_dir / "default/test_scores.csv") if is_wrong(row)]
    choices = {(row["site"], row["folder"]) for row in wrong if row["site"] != "a"}
    assert len(choices) > 1
    with opened(attacked.output_dir / "report.html", width) as page:
        for site, kind in sorted(choices):
            page.select_option(".gallery [name=site]", label=site)
            page.select_option(".gallery [name=kind]", label=kind)
            if page.is_visible("[name=more]"):
                page.click("[name=more]")
            expected = sorted(Path(row["path"]).name for row in wrong if (row["site"], row["folder"]) == (site, kind))
            pictures = page.locator(".gallery figure.wrong:visible img")
            assert sorted(each.get_attribute("alt").split()[0] for each in pictures.all()) == expected
        small = pictures.first.bounding_box()["width"]
        pictures.first.click()
        assert page.locator("dialog img").bounding_box()["width"] > 1.8 * small
        page.keyboard.press("Escape")
        assert not page.is_visible("dialog")


@WIDTHS
def test_the_counts_follow_the_box_after_back_and_bad_input_is_named(demo, width):
    path = demo.output_dir / "report.html"
    with browser_page() as page:
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(path.as_uri())
        page.fill("[name=threshold]", "1000")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_timeout(200)
        threshold = float(page.input_value("[name=threshold]"))
        assert float(shlex.split(page.inner_text(".command"))[-1]) == threshold
        assert page.inner_text("[name=escapes]").startswith("24 of 24") == (threshold == 1000)

        for name, typed, said in (
            ("threshold", "-1", "threshold"),
            ("escape", "0", "escape"),
            ("rate", "100", "share"),
        ):
            page.fill(f"[name={name}]", typed)
            assert (
                said in page.inner_text(".problem") and page.get_attribute(f"[name={name}]", "aria-invalid") == "true"
            )
        assert page.inner_text("[name=escapes]") == "-" and not page.inner_text(".command")


def test_a_heat_map_shows_a_defect_far_below_the_threshold_and_leaves_the_rest_of_the_photo_as_it_is():
    heat = np.ones((600, 600), np.float32)
    heat[100:200, 100:200] = 1.2
    jpeg = picture(Image.new("RGB", (600, 600), (120, 120, 120)), None, Prediction(heat, threshold=50))
    heat_map = np.asarray(Image.open(io.BytesIO(jpeg)), int)[:, -512:]
    red, green, _ = heat_map[128, 128]
    assert red > 200 and green < 60 and np.abs(heat_map[400, 400] - 120).max() < 4


def test_every_site_and_kind_gets_a_picture_however_bad_another_site_is():
    rows = [Decided("bad", f"{n}.png", "crack", 0.1, 1.0) for n in range(1000)]
    rows += [Decided("fair", "crack.png", "crack", 0.99, 1.0), Decided("fair", "good.png", "good", 1.01, 1.0)]
    assert {1000, 1001} < set(to_show(rows)[:3])


@pytest.mark.parametrize("privacy", [None, {"epsilon": 5}])
def test_the_clean_twin_is_the_run_with_nobody_lying_and_no_privacy(run, privacy):
    settings = {"federated.num_clients": 3, "data.check_labels": False}
    clean = run(**settings)
    found = run(**settings, attack__type="sign_flip", **({"differential_privacy": privacy} if privacy else {}))
    twin = found["clients"]["2"]["no_privacy" if privacy else "no_attack"]
    if privacy:  # it holds out other images
        assert twin["image_auroc"] == pytest.approx(clean["federated"]["image_auroc"], abs=0.05)
    else:
        assert twin == clean["clients"]["2"]["federated"]
    assert headlines(found)[3].question == f"What did the attack {'and privacy ' * bool(privacy)}cost?"


def test_every_path_that_the_demo_writes_opens(demo):
    folder = demo.output_dir / "synthetic_plate"
    row, *_ = rows = table(folder / "test_scores.csv")
    trained = json.loads((folder / "partition.json").read_text())["images"]
    assert all(Path(path).is_file() for path in (*trained, *(row["path"] for row in rows)))
    assert load_model(folder).predict(row["path"]).score == pytest.approx(float(row["score"]), rel=1e-5)


def test_names_stay_text_and_a_private_page_says_that_it_is_not_covered(run, tmp_path):
    plants = write_plants(tmp_path / "plants", "ab")
    (plants / "a").rename(plants / "=1+1")
    (plants / "b").rename(plants / "<b>x' y")
    run(data__root=plants, differential_privacy={"epsilon": 1})
    main(["report", str(tmp_path / "out")])
    with opened(tmp_path / "out/report.html", 380) as page:
        assert page.locator(".explorer option").all_inner_texts() == ["all together", "<b>x' y", "=1+1"]
        assert page.locator("b").count() == 0 and "does not cover this page" in page.inner_text(".caution")
        rows = table(tmp_path / "out/default/test_scores.csv")
        passed = sum(row["folder"] == "defective" and row["is_defective"] == "False" for row in rows)
        assert page.inner_text("[name=escapes]").startswith(f"{passed} of 8")
        assert page.locator(".answer").first.inner_text() == f"{passed / 8:.1%}"
        page.select_option("select", index=1)
        assert shlex.split(page.inner_text(".command"))[3] == str(tmp_path / "out/default/sites/<b>x' y")


def test_a_run_of_the_first_release_gets_its_page_as_far_as_its_files_allow(weights, tmp_path):
    folder = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    scores = folder / "synthetic_plate/test_scores.csv"
    rows = table(scores)

    def page():
        main(["report", str(folder)])
        return (folder / "report.html").read_text("utf-8")

    assert "None can be shown" in page() and all(row["path"] in page() for row in rows[:6] if is_wrong(row))
    write_csv(scores, list(rows[0]), [(row | {"path": str(FIXTURES / "part.png")}).values() for row in rows])
    assert "data:image/jpeg" in page()
    scores.write_text("site\n0\n")
    assert "test_scores.csv cannot be read" in page() and "Should we federate?" in page()


@pytest.mark.slow
def test_5000_test_images_at_each_of_50_sites_make_a_page_under_15_mb(demo, tmp_path):
    rng, summary = np.random.default_rng(0), json.loads(json.dumps(demo.summary))
    category, folder = summary["categories"]["synthetic_plate"], tmp_path / "synthetic_plate"
    category |= {
        "sites_are_alike": False,
        "clients": {str(n): category["clients"]["0"] | {"name": str(n)} for n in range(50)},
    }
    threshold, names = category["federated"]["threshold"], [f"/{'folder/' * 12}{n}.png" for n in range(5000)]
    rows = [
        [s, name, ("good", "stain")[n % 2], threshold * rng.uniform(0.5, 2)]
        for s in range(50)
        for n, name in enumerate(names)
    ]
    write_csv(folder / "test_scores.csv", ["site", "path", "folder", "score"], rows)
    (folder / "wrong_images").mkdir()
    shown = to_show([Decided(str(site), name, kind, score, threshold) for site, name, kind, score in rows])
    for at in shown:  # noise packs worst
        Image.fromarray(rng.integers(0, 256, (280, 566, 3), np.uint8)).save(
            folder / f"wrong_images/{at + 1}.jpg", quality=80
        )
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    main(["report", str(tmp_path)])
    page = (tmp_path / "report.html").read_text("utf-8")
    assert len(page.encode()) < 15e6 and page.count("data:image/jpeg") >= 50 and page.count("/folder/folder/") > 5000
