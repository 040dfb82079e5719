"""A threshold from a rate or from costs, and the counts that `calibrate` prints."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.line.operating_point import Aim, Costs, Scores
from fedrobust.models.false_alarms import GoodScores

SOME = st.lists(st.integers(1, 12).map(float), min_size=1, max_size=12)


def scores(good, defective):
    return Scores(GoodScores.of(np.array(good, float)), GoodScores.of(np.array(defective, float)))


@given(SOME, SOME, st.floats(0.1, 100), st.floats(0.001, 0.9))
def test_no_threshold_is_cheaper_than_the_one_chosen(good, defective, escape_cost, defect_rate):
    def cost(threshold):
        escapes, alarms = np.mean(np.array(defective) <= threshold), np.mean(np.array(good) > threshold)
        return 1000 * (escape_cost * defect_rate * escapes + 2 * (1 - defect_rate) * alarms)

    costs, samples = Costs(escape_cost, 2, defect_rate), scores(good, defective)
    chosen = Aim(0.05, costs=costs).choose(samples).value
    assert samples.at(chosen).cost(costs) == pytest.approx(min(map(cost, np.arange(0, 13, 0.5))))


def test_an_escape_rate_holds_on_new_defects_and_says_when_it_cannot():
    rng, aim = np.random.default_rng(0), Aim(0.05, escape_rate=0.1)
    true = [norm.cdf(aim.choose(scores([], rng.normal(10, 1, 29))).value - 10) for _ in range(500)]
    assert np.mean(true) == pytest.approx(0.1, abs=0.01)
    few = aim.choose(scores([1], [3, 2, 4]))
    assert 1.99 < few.value < 2 and "6 more would do; expect 25%" in few.note


def test_the_cross_validated_cost_does_not_flatter_as_the_samples_own_does():
    rng, costs, found = np.random.default_rng(0), Costs(1, 1, 0.5), []
    for _ in range(200):
        samples, aim = scores(rng.normal(10, 1, 15), rng.normal(11, 1, 15)), Aim(0.05, costs=costs)
        value = aim.choose(samples).value
        true = costs.of(norm.cdf(value - 11), norm.sf(value - 10))
        found.append([samples.at(value).cost(costs) - true, aim.left_out(samples).cost(costs) - true])
    own, validated = np.mean(found, 0)
    assert own < -50 and abs(validated) < 20


def test_photos_of_one_part_count_as_one():
    grouped = Scores(GoodScores(np.array([5.0, 5, 5, 1]), np.array([0, 0, 0, 1])), scores([], [9]).defective).at(2)
    assert grouped.false_alarms.rate == 0.5 and str(grouped.false_alarms) == "3 of 4 in 2 groups (1% to 99%)"


@pytest.fixture
def calibrate(plant_run, parts, tmp_path, capsys):
    def calibrate(*flags):
        images = [parts / "plate/test/good", "--defective", parts / "plate/test/stain"]
        folders = ["--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path / "new", "--overwrite"]
        main(["calibrate", *map(str, (*folders, *images, *flags))])
        return load_model(tmp_path / "new"), capsys.readouterr().out

    return calibrate


def test_calibrate_prints_the_counts_and_the_cost_that_predict_gives(calibrate, plant_run, parts):
    costs = ["--cost_of_escape", 50, "--cost_of_false_alarm", 2, "--defect_rate", 0.01]
    model, printed = calibrate("--false_alarm_rate", 0.3, *costs)
    good, defective = (
        np.array([found.score for found in model.predict_batch((parts / "plate/test" / kind).iterdir())])
        for kind in ("good", "stain")
    )
    alarms, escapes = good > model.threshold, defective <= model.threshold
    low, high = binomtest(int(alarms.sum()), len(good)).proportion_ci()
    (after,) = re.findall(r"after  .*", printed)
    assert alarms.sum() == 2 and f"2 of 12 ({low:.0%} to {high:.0%})" in after
    assert after.split()[-4] == f"{1000 * (0.5 * escapes.mean() + 1.98 * alarms.mean()):,.2f}"
    assert calibrate(*costs)[0].threshold == scores(good, defective).cheapest(Costs(50, 2, 0.01))
    assert calibrate("--escape_rate", 0.01)[0].threshold == pytest.approx(defective.min(), rel=1e-3)
    kept, old = calibrate("--keep_threshold")[0], load_model(plant_run / "out/default/sites/a").threshold
    assert kept.threshold == old and kept.false_alarms.expected == pytest.approx((sum(good > old) + 1) / 13)
    model, printed = calibrate("--threshold", high := float(1.01 * defective.max()))
    assert model.threshold == high and "passes every defective sample" in printed
    for threshold, outcome in ((999, "would pass anything"), (0.001, "would reject every good part")):
        with pytest.raises(SystemExit, match=outcome):
            calibrate("--threshold", threshold)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("PLANT/OK --cost_of_escape 5", "together"),
        ("PLANT/OK --cost_of_escape 5 --cost_of_false_alarm 1 --defect_rate 2", "for 2%, give 0.02"),
        ("PLANT/OK --escape_rate 0.1", "needs defective samples"),
        ("--threshold nan", "above 0"),
        ("--escape_rate 0.1 --defective PLANT/OK", "named as a folder of good parts"),
        ("--escape_rate 0.1 --defective PLANT/NG", "every one of these images has taught the model"),
    ],
)
def test_calibrate_refuses_what_it_cannot_use(line_model, lesson_run, tmp_path, flags, cause):
    flags = flags.replace("PLANT", str(lesson_run / "plants/a")).split()
    with pytest.raises(SystemExit, match=cause):
        main(["calibrate", "--model", str(line_model), "--output_dir", str(tmp_path / "new"), *flags])
