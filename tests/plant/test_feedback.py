"""From operators' marks to the next model, through the gate, and back."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import draw_frames, recorded

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.line.operating_point import Costs, Scores
from fedrobust.line.samples import Labelled, Samples
from fedrobust.models.false_alarms import GoodScores
from fedrobust.plant.bench import as_it_stands
from fedrobust.plant.inputs import Inputs, Label
from fedrobust.plant.learning import EQUAL_COSTS, Judged, Trial, candidate

pytestmark = pytest.mark.usefixtures("remembered")


@pytest.fixture
def fedrobust(line_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_frames(tmp_path / "samples/OK", 10, 14)
    draw_frames(tmp_path / "samples/NG", 11, 6, dot=True)
    return lambda command: main(command.split())


def mark_wrong(fedrobust, tmp_path, decision):
    fedrobust("watch --model model --output_dir line --settle 0 --once camera")
    numbers = [row["id"] for row in recorded(tmp_path / "line") if row["decision"] == decision]
    for number in numbers:
        fedrobust(f"feedback mark --output_dir line {number} wrong")
    return len(numbers)


def rejected(folder, paths):
    return sum(found.is_defective for found in load_model(folder).predict_batch(paths))


LEARN = "feedback learn --model model --output_dir line --samples samples"


def test_missed_defects_become_a_lesson_that_can_be_shared_or_rolled_back(fedrobust, line_model, lesson_run, tmp_path):
    missed, unseen = (
        draw_frames(tmp_path / "camera", 20, 5, dot=True),
        draw_frames(tmp_path / "unseen", 21, 10, dot=True),
    )
    good, model = draw_frames(tmp_path / "unseen", 22, 10), load_model(line_model)
    highest = max(found.score for found in model.predict_batch([*missed, *unseen]))
    replace(model, threshold=1.2 * highest).save(line_model)
    before = {path.name: path.read_bytes() for path in line_model.glob("*.[jn]*")}
    assert mark_wrong(fedrobust, tmp_path, "good") == 5
    fedrobust(LEARN)
    assert rejected(line_model, unseen) >= 9 and rejected(line_model, good) <= 2
    with pytest.raises(SystemExit, match="no decision is marked wrong that this model has not learned from"):
        fedrobust(LEARN)
    site = shutil.copytree(lesson_run / "plants/a", tmp_path / "a")
    for _ in range(2):
        fedrobust("feedback contribute --model model --output_dir line a")
    assert [path.read_bytes() for path in sorted(site.glob("*/feedback/*"))] == [path.read_bytes() for path in missed]
    assert not (site / "OK/feedback").exists()
    fedrobust("feedback rollback --model model")
    assert before == {path.name: path.read_bytes() for path in line_model.glob("*.[jn]*")}
    fedrobust("feedback contribute --model model --output_dir line a")
    assert not list(site.glob("*/feedback/*")) and len(list(site.glob("NG/*.png"))) == 4
    with pytest.raises(SystemExit, match="none to go back to"):
        fedrobust("feedback rollback --model model")


def test_the_gate_scores_good_samples_by_a_lesson_that_was_not_fitted_to_them(line_model, tmp_path):
    model = load_model(line_model)
    samples = Samples(model, tmp_path, keep=True)
    missed, good, defective = (
        samples.photos(draw_frames(tmp_path / "images", seed, count, dot=seed != 10))
        for seed, count in ((20, 5), (10, 14), (11, 6))
    )
    labelled = samples.grouped(Labelled(good, defective), [tmp_path], [tmp_path])
    model = replace(model, threshold=1.2 * float(samples.scoring.image_scores(model.model, [*missed, *good]).max()))
    labels = [Label(sha256=photo.sha256, defective=True, photo=photo) for photo in missed]
    found = candidate(model, as_it_stands(model, Inputs(), samples), labels, labelled)
    # The lesson is placed just above the highest of the samples, so that one must exceed a lesson placed without it.
    fitted = samples.scoring.image_scores(found.model.model, labelled.good)
    assert fitted.max() <= model.threshold < found.trial.after.scores.good.values.max()


def test_false_alarms_join_a_private_models_good_parts_and_it_says_what_that_means(
    fedrobust, line_model, tmp_path, capsys
):
    replace(load_model(line_model), private=True).save(line_model)
    draw_frames(tmp_path / "camera", 30, 8, variant=2)
    draw_frames(tmp_path / "samples/OK", 31, 4, variant=2)
    unseen = draw_frames(tmp_path / "unseen", 32, 6, variant=2)
    assert mark_wrong(fedrobust, tmp_path, "defective") == 8 and rejected(line_model, unseen) == 6
    fedrobust(LEARN)
    assert rejected(line_model, unseen) <= 2 and "does not cover the new model" in capsys.readouterr().out
    assert "keep it at the site" in str(load_model(line_model).notes)


@pytest.mark.parametrize("count", [1, 10])
def test_defects_that_are_marked_as_good_are_stopped_at_the_gate(fedrobust, line_model, lesson_run, tmp_path, count):
    draw_frames(tmp_path / "camera", 20, count, dot=True)
    before = (line_model / "model.json").read_bytes()
    assert mark_wrong(fedrobust, tmp_path, "defective") == count
    with pytest.raises(SystemExit, match=r"stays, as the new one is worse.*Check the marks"):
        fedrobust(LEARN)
    assert (line_model / "model.json").read_bytes() == before and not (line_model / "versions").exists()
    with pytest.raises(SystemExit, match="NG: every one of these images has taught the model"):
        fedrobust(f"{LEARN} --samples {lesson_run}/plants/a")
    shutil.copy(next(tmp_path.glob("line/kept/*")), tmp_path / "samples/NG")
    with pytest.raises(SystemExit, match="an operator has given this image the other label"):
        fedrobust(LEARN)


def test_the_gate_counts_samples_in_the_models_groups_or_in_those_given(fedrobust, line_model, tmp_path, capsys):
    draw_frames(tmp_path / "camera", 20, 1, dot=True)
    mark_wrong(fedrobust, tmp_path, "defective")
    with pytest.raises(SystemExit, match=r"needs 10 good parts.*there are 2 and 6"):
        fedrobust(f"{LEARN} --group_pattern 10(_1?)[0-9].png")
    replace(load_model(line_model), group_pattern=re.compile(r"\d+")).save(line_model)
    with pytest.raises(SystemExit, match="there are 1 and 6"):
        fedrobust(LEARN)
    assert "good samples: 14 in 1 group" in capsys.readouterr().err
    replace(load_model(line_model), group_pattern=re.compile(re.escape(tmp_path.name))).save(line_model)
    with pytest.raises(SystemExit, match="the new one is worse"):
        fedrobust(LEARN)
    assert "each of 14 such images" in capsys.readouterr().err


def test_a_model_without_lessons_says_that_it_cannot_learn_a_defect(fedrobust, line_model, plant_run, tmp_path):
    load_model(plant_run / "out/default/sites/a").save(line_model)
    draw_frames(tmp_path / "camera", 20, 3)
    assert mark_wrong(fedrobust, tmp_path, "good")
    with pytest.raises(SystemExit, match="missed defects teach nothing"):
        fedrobust(LEARN)


def test_the_gate_weighs_both_mistakes_by_their_costs_and_tests_the_order():
    def objection(before, after, costs=EQUAL_COSTS):
        both = (Scores(*(GoodScores.of(np.array(values)) for values in each)) for each in (before, after))
        return Trial(*(Judged(scores, 1.0) for scores in both)).objection(costs)

    before, fewer_escapes = ([0.5, 0.6, 0.7], [0.8, 2]), ([0.5, 0.6, 1.1], [1.2, 2])
    assert not objection(before, before) and not objection(before, fewer_escapes)
    assert "cost more" in objection(before, fewer_escapes, Costs(1, 1, 0.01))
    assert "less well" in objection(before, ([0.5, 0.6, 0.9], [0.8, 2]))
