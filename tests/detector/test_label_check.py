"""Misfiled photos are found, named and left out, by every way in which a model or a threshold is made."""

import json
import shutil

import numpy as np
import pytest
from helpers import browser_page, joined_sites, table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.core.hashing import file_digest
from fedrobust.data.synthetic import draw_part
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.opening import site_of
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.suspects import far_below_defects, find_foreign, find_suspects
from fedrobust.planning.assignment import make_plans
from fedrobust.planning.labels import with_labels_checked
from fedrobust.updates.messages import Request

STRAYS = ("black.png", "stain0.png", "stain1.png")
SIDE = 192
SHARP = {"preprocessing__size": [192, 192]}  # at the other tests' size, a stain is smaller than a patch


def write(folder, prefix, count, defect=None, seed=0):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        draw_part(rng, 0, defect)[0].save(folder / f"{prefix}{number}.png")
    return folder


def write_spoiled(root):
    """North has two stains and a black frame among its 30 good parts. South's folder is clean."""
    write(root / "south/OK", "good", 30, seed=1)
    write(root / "north/OK", "good", 30, seed=2)
    write(root / "north/OK", "stain", 2, "stain", seed=3)
    Image.new("RGB", (SIDE, SIDE)).save(root / "north/OK/black.png")
    return root


@pytest.fixture
def plants(tmp_path):
    return write_spoiled(tmp_path / "plants")


@pytest.fixture(scope="module")
def stains(tmp_path_factory):
    return sorted(write(tmp_path_factory.mktemp("stains"), "new", 10, "stain", seed=4).iterdir())


@pytest.fixture
def make_config(make_config):
    return lambda **changes: make_config(**SHARP | changes)


def caught(folder, images):
    return sum(found.is_defective for found in load_model(folder).predict_batch(images))


def left_out(tmp_path):
    rows = table(tmp_path / "out/default/doubtful_labels.csv")
    return sorted(row["path"].rpartition("/")[2] for row in rows if "left out" in row["finding"])


def normal_scores(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


@pytest.mark.parametrize("count", [8, 12, 20, 40, 400])
def test_few_good_photos_are_suspects_by_chance(count):
    folders = np.random.default_rng(0).standard_normal((500, count))
    assert np.mean([find_suspects(scores, np.arange(count)) for scores in folders]) < 0.02


@pytest.mark.parametrize("strays", range(2, 8))
def test_several_misfiled_photos_cannot_hide_behind_each_other(strays):
    scores, groups = np.concatenate([normal_scores(30), np.full(strays, 3.6)]), np.arange(30 + strays)
    assert np.flatnonzero(find_suspects(scores, groups)).tolist() == list(range(30, 30 + strays))
    assert not find_suspects(scores, groups.clip(max=30)).any()  # one lot may well lie that far out


def test_a_long_tail_a_second_variant_and_equal_photos_give_no_suspects():
    tail = np.concatenate([normal_scores(60), np.arange(2.6, 5, 0.4)])
    variants = np.concatenate([normal_scores(20), 30 + normal_scores(10)])
    alike = np.array([0.0] * 20 + [0.01])
    for scores in (tail, variants, alike, np.array([0.0] * 6 + [99])):
        assert not find_suspects(scores, np.arange(len(scores))).any()


@given(st.lists(st.floats(-50, 50), max_size=60), st.randoms())
def test_suspects_are_the_highest_scores_in_any_order(values, random):
    scores, order = np.array(values), random.sample(range(len(values)), len(values))
    groups = np.arange(len(scores))
    found = find_suspects(scores, groups)
    assert found[order].tolist() == find_suspects(scores[order], groups).tolist()
    assert scores[found].min(initial=np.inf) > scores[~found].max(initial=-np.inf)
    assert found.sum() <= round(len(scores) / 5)


def test_a_photo_far_below_every_known_defect_is_spared_unless_it_is_extreme():
    scores = np.concatenate([normal_scores(40), [4.5, 9]])
    for defects, spared in (
        ([], [False, False]),
        ([5, 30], [False, False]),
        ([12], [True, False]),
        ([99], [True, False]),
    ):
        assert far_below_defects(scores, np.array(defects))[-2:].tolist() == spared


def test_stated_false_alarms_count_suspects_as_rejected():
    kept = GoodScores.of(np.arange(39.0), suspect_share=1 / 40)
    stated = kept.false_alarms(37, 0.05)
    assert stated.expected == pytest.approx(1 / 40 + 39 / 40 * 2 / 40)
    assert stated.upper_limit > GoodScores.of(kept.values).false_alarms(37, 0.05).upper_limit


@pytest.mark.parametrize(
    "method",
    [
        {"model__detector": "lessons", "model__lessons_only": True},
        {"model__detector": "lessons", "aggregation__strategy": "robust"},
        {"model__detector": "patchcore"},
        {"model__detector": "gaussian"},
    ],
)
@pytest.mark.slow
def test_misfiled_photos_blind_no_site_under_any_method(run, plants, stains, tmp_path, method):
    found = run(data__root=plants, data__test_share=0, **method)
    named = left_out(tmp_path)
    assert set(named) >= set(STRAYS) and len(named) <= len(STRAYS) + 2
    assert sum(site["suspects"] for site in found["clients"].values()) == len(named)
    assert all(any(name in note for note in found["notes"]) for name in STRAYS)
    north = load_model(tmp_path / "out/default/sites/north")
    assert not {file_digest(plants / "north/OK" / name) for name in STRAYS} & set(north.trained_on)
    assert min(caught(tmp_path / "out/default/sites" / site, stains) for site in ("north", "south")) >= 9


@pytest.mark.slow
def test_a_study_can_switch_the_check_off_and_the_site_then_goes_blind(run, plants, stains, tmp_path):
    run(data__root=plants, data__test_share=0, data__check_labels=False)
    assert not (tmp_path / "out/default/doubtful_labels.csv").exists()
    assert caught(tmp_path / "out/default/sites/north", stains) <= 5


def write_dark(folder, count, seed=0):
    """Frames with the light off. Their noise keeps them from counting as repeats."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        noise = rng.normal(4, 2, (SIDE, SIDE, 3)).clip(0, 255)
        Image.fromarray(noise.astype(np.uint8)).save(folder / f"dark{number}.png")
    return folder


def test_dark_frames_do_not_vouch_for_each_other(run, tmp_path, stains):
    write_dark(write(tmp_path / "plants/north/OK", "good", 30, seed=2), 6)
    run(data__root=tmp_path / "plants", data__test_share=0)
    assert {f"dark{number}.png" for number in range(6)} <= set(left_out(tmp_path))
    assert caught(tmp_path / "out/default/sites/north", stains) >= 8


@pytest.mark.slow
def test_too_many_dark_frames_are_named_and_the_line_still_calls_one_blank(run, tmp_path, caplog, capsys):
    write_dark(write(tmp_path / "plants/north/OK", "good", 30, seed=2), 10)
    run(data__root=tmp_path / "plants", data__test_share=0)
    assert "took 10 photos as a second kind" in (tmp_path / "out/summary.json").read_text()
    model, frames = tmp_path / "out/default/sites/north", write_dark(tmp_path / "camera", 1, seed=1)
    with pytest.raises(SystemExit, match="gave an error"):
        main(["watch", "--model", str(model), "--output_dir", str(tmp_path / "line"), "--once", str(frames)])
    assert "is blank" in caplog.text + capsys.readouterr().err


@pytest.mark.slow
def test_calibrate_leaves_out_dark_frames_however_many(run, tmp_path, stains):
    write(tmp_path / "plants/north/OK", "good", 30, seed=2)
    run(data__root=tmp_path / "plants", data__test_share=0, model__detector="lessons")
    samples, model = write_dark(write(tmp_path / "samples", "new", 20, seed=5), 7), tmp_path / "out/default/sites/north"
    main(["calibrate", "--model", str(model), "--output_dir", str(tmp_path / "new"), str(samples)])
    assert caught(tmp_path / "new", stains) >= 8


def test_foreign_photos_are_found_unless_one_like_them_is_confirmed_or_the_rest_repeat_one_part():
    means = np.random.default_rng(0).normal(size=(40, 16))
    means[:6] += 10
    parts, confirmed = np.arange(40), np.zeros(40, bool)
    assert np.flatnonzero(find_foreign(means, parts, confirmed)).tolist() == list(range(6))
    assert not find_foreign(means, parts, parts == 0).any()
    burst = np.vstack([means[6:14], np.tile(means[14], (32, 1))])
    assert not find_foreign(burst, parts.clip(max=8), confirmed).any()


def test_a_confirmed_photo_stays(run, plants, tmp_path):
    (plants / "north/OK/confirmed").mkdir()
    shutil.move(plants / "north/OK/stain0.png", plants / "north/OK/confirmed")
    run(data__root=plants, data__test_share=0, data__confirmed_good=plants / "north/OK/stain1.png")
    assert left_out(tmp_path) == ["black.png"]


def test_photos_of_one_group_do_not_vouch_for_each_other(run, tmp_path):
    rng, folder = np.random.default_rng(0), write(tmp_path / "plants/north/OK", "part", 30)
    stain = np.array(draw_part(rng, 0, "stain")[0])
    for view in range(6):
        Image.fromarray(stain ^ (rng.random(stain.shape) < 0.1)).save(folder / f"part99_{view}.png")
    run(data__root=tmp_path / "plants", data__test_share=0, data__group_pattern=r"part\d+")
    views, named = {f"part99_{view}.png" for view in range(6)}, set(left_out(tmp_path))
    assert views <= named
    assert len(named - views) <= 1  # of 30 good photos; the check names a few in a hundred


def test_good_looking_defects_and_odd_test_photos_are_named_and_stay_in_the_test(run, tmp_path):
    root = tmp_path / "plants"
    rows = [f"{path},OK,train" for path in write(root / "a", "good", 30, seed=1).iterdir()]
    rows += [f"{path},OK,test" for path in write(root / "b", "stained", 1, "stain", seed=4).iterdir()]
    rows += [f"{path},NG," for path in write(root / "c", "sound", 3, seed=2).iterdir()]
    rows += [f"{path},NG," for path in write(root / "d", "stained", 3, "stain", seed=3).iterdir()]
    (root / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    found = run(data__root=None, data__manifest=root / "list.csv")
    named = {
        (row["path"].split("/")[-2], row["finding"]) for row in table(tmp_path / "out/default/doubtful_labels.csv")
    }
    assert named == {("b", "filed as good, and tested as good"), ("c", "filed as defective, and looks good")}
    assert found["federated"]["false_alarm_rate"] == 1


@pytest.mark.parametrize("label", ["mask", "labelme", "coco"])
def test_a_photo_that_a_label_contradicts_is_left_out_and_named(run, tmp_path, label):
    folder = write(tmp_path / "plants/north/OK", "good", 12)
    if label == "mask":
        Image.fromarray(np.pad(np.full((8, 8), 255, np.uint8), SIDE // 2 - 4)).save(folder / "good3_mask.png")
    elif label == "labelme":
        for name, kind in (("good3", "dent"), ("good4", "OK")):
            shape = {"label": kind, "shape_type": "rectangle", "points": [[5, 5], [20, 20]]}
            (folder / f"{name}.json").write_text(
                json.dumps({"imageWidth": SIDE, "imageHeight": SIDE, "shapes": [shape]})
            )
    else:
        images = [{"id": n, "file_name": f"good{n}.png", "width": SIDE, "height": SIDE} for n in range(12)]
        coco = {"images": images, "annotations": [{"image_id": 3, "bbox": [5, 5, 15, 15]}]}
        (folder / "labels.json").write_text(json.dumps(coco))
    found = run(data__root=tmp_path / "plants", data__test_share=0)
    (note,) = [note for note in found["notes"] if "marks a defect" in note]
    site = found["clients"]["0"]
    assert "good3.png" in note and site["images"] + site["held_out"] + site["suspects"] == 11


def test_calibrate_leaves_misfiled_samples_out_of_the_threshold_and_the_bank(run, plants, stains, tmp_path, capsys):
    run(data__root=plants, data__test_share=0)
    for name, seed in (("samples", 5), ("added", 6)):
        write(tmp_path / name, "good", 20, seed=seed)
        write(tmp_path / name, f"{name}_stain", 2, "stain", seed=10 + seed)
    model, new = tmp_path / "out/default/sites/south", tmp_path / "new"
    main(["calibrate", f"--model={model}", f"--output_dir={new}", str(tmp_path / "samples"), f"--add={tmp_path}/added"])
    said = capsys.readouterr().err
    assert all(f"{name}_stain{number}.png" in said for name in ("samples", "added") for number in (0, 1))
    assert caught(new, stains) >= 9 and caught(new, sorted(tmp_path.glob("added/*stain*"))) == 2


def test_a_private_release_is_the_same_with_the_check_and_without(plants, make_config, tmp_path):
    config = make_config(data__root=plants, data__test_share=0, differential_privacy={"epsilon": 5})
    (plan,) = make_plans(config, tmp_path)
    store = plan.open_store(ArrayCache(tmp_path / "cache"))
    checked = site_of(plan, with_labels_checked(plan, store).sites[0], store)
    unchecked = joined_sites(config, tmp_path)[0]
    assert sorted(photo.path.name for photo in checked.suspects) == list(STRAYS) and not unchecked.suspects
    model = Whitening(np.eye(384, 16, dtype=np.float32))
    for statistic in ("count", "moments", "scores"):
        request = Request(statistic, 1, model)
        np.testing.assert_array_equal(checked.exact(request), unchecked.exact(request))


@pytest.mark.slow
def test_the_runs_page_shows_the_suspects_and_keeps_their_names_as_text(plants, run, tmp_path):
    shutil.move(plants / "north/OK/black.png", plants / "north/OK/<b>black.png")
    run(data__root=plants, data__test_share=0)
    main(["report", str(tmp_path / "out")])
    with browser_page() as page:
        page.goto((tmp_path / "out/report.html").as_uri())
        assert page.get_by_text("The check of labels left out 3 photos").is_visible()
        pictures = page.locator("figure.doubtful")
        assert pictures.count() == 3 and pictures.filter(has_text="<b>black.png, site north").is_visible()
        assert pictures.locator("img").evaluate_all("images => images.every(image => image.naturalWidth > 0)")
