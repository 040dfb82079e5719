"""Thresholds: the false alarms that they state, on groups, and beside sites that lie."""

import json
import shutil

import numpy as np
import pytest
from helpers import joined_sites, table, write_plants
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import norm

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.data.images import Photo
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import NO_THRESHOLD, calibrate
from fedrobust.scoring.cached import Scoring
from fedrobust.updates.messages import Published


def by_site(scores, f=0):
    return calibrate([GoodScores.of(np.asarray(values, float)) for values in scores], 0.05, f)


@pytest.mark.parametrize(
    ("n", "rate", "rank"), [(19, 0.05, 19), (39, 0.05, 38), (40, 0.05, 39), (9, 0.1, 9), (5, 0.05, 5)]
)
def test_the_conformal_quantile_has_the_textbook_rank_however_often_a_part_is_photographed(n, rate, rank):
    parts = np.repeat(np.arange(n), np.random.default_rng(n).integers(1, 9, n))
    assert GoodScores.of(np.arange(1.0, n + 1)).quantile(rate) == GoodScores(parts + 1.0, parts).quantile(rate) == rank


def test_a_threshold_states_its_rate_its_limit_and_the_parts_that_it_lacks():
    few, enough = by_site([range(12)]), by_site([range(19)])
    assert "7 more would do" in few.note and enough.note == "" and by_site([[]]).value is None
    assert (few.false_alarms.expected, few.false_alarms.upper_limit) == pytest.approx((1 / 13, 1 - 0.05 ** (1 / 12)))
    lots = calibrate([GoodScores(np.arange(200.0), np.arange(200) % 4)], 0.05)
    assert "4 groups of good images are too few" in lots.note and lots.false_alarms.more_groups == 15


@pytest.mark.parametrize(
    ("lots", "size", "shared"),
    [(10, 1, 0), (60, 1, 0), (5, 10, 0), (5, 10, 0.5), (5, 10, 0.9), (10, 6, 0.7), (25, 4, 0.5), (60, 3, 0.9)],
)
@pytest.mark.slow
def test_the_stated_rate_and_limit_hold_on_new_lots(lots, size, shared):
    rng, groups, found = np.random.default_rng(0), np.arange(lots * size) // size, []
    for _ in range(200):
        values = shared**0.5 * rng.standard_normal(lots)[groups] + (1 - shared) ** 0.5 * rng.standard_normal(
            len(groups)
        )
        threshold = calibrate([GoodScores(np.exp(values), groups)], 0.05)
        found.append(
            [norm.sf(np.log(threshold.value)), threshold.false_alarms.expected, threshold.false_alarms.upper_limit]
        )
    true, stated, limit = np.transpose(found)
    print(f"stated {stated.mean():.1%}, true {true.mean():.1%}, above the limit in {np.mean(true > limit):.1%}")
    assert abs(true.mean() - stated.mean()) < 0.02 and np.mean(true > limit) <= 0.08
    assert lots < 19 or true.mean() < 0.055


@pytest.mark.parametrize("each", [2, 3, 6, 20])
def test_with_nobody_lying_a_defended_threshold_is_near_the_rate_asked_and_states_it(each):
    rng = np.random.default_rng(0)
    found = [by_site(rng.normal(10, 1, (10, each)), 3) for _ in range(300)]
    true = np.mean([norm.sf(threshold.value - 10) for threshold in found])
    assert 0.03 < true < 0.1 and abs(true - np.mean([t.false_alarms.expected for t in found])) < 0.02


@given(st.integers(0, 10**6), st.floats(0, 20) | st.just(1e9), st.floats(0, 1), st.integers(1, 500))
def test_lying_sites_cannot_move_a_defended_threshold_far(seed, lie, share, count):
    rng = np.random.default_rng(seed)
    honest, forged = (
        list(rng.normal(10, 1, (7, 20))),
        np.where(rng.random(count) <= share, lie, rng.normal(10, 1, count)),
    )
    assert min(map(max, honest)) - 0.5 <= by_site([forged] * 3 + honest, 3).value <= max(map(max, honest))
    assert by_site([[1e9] * 9] * 3 + honest).value == 1e9


def test_liars_cannot_hand_the_threshold_to_an_odd_honest_site_or_outnumber_too_few():
    scores = np.random.default_rng(0).normal(10, 1, (7, 20)) * [[100], [100], [1], [1], [1], [1], [1.5]]
    assert 11 < by_site(scores, 2).value < 13
    assert by_site(scores[1:3], 1).value is None and "it takes 3 to withstand 1" in by_site(scores[1:3], 1).note
    assert "among the other 3, the threshold withstands 1 that lie, and not 2" in by_site(scores[:5], 2).note


@pytest.mark.parametrize(
    "strategy", ["robust", *(pytest.param(rule, marks=pytest.mark.slow) for rule in ("quorum_scoring", "quorum"))]
)
def test_under_a_quorum_no_score_of_another_site_moves_a_decision(run, strategy):
    lying = {"type": "inflate_scores", "params": {"scale_factor": 1.3}, "malicious_fraction": 0.4}
    clean, attacked = (run(aggregation__strategy=strategy, attack=attack)["clients"]["4"] for attack in ({}, lying))
    assert attacked["federated"] == clean["federated"] and clean["federated"]["expected_false_alarm_rate"] == 1 / 11


@pytest.mark.slow
def test_each_of_a_small_sites_images_is_scored_by_banks_that_lack_it(run, make_config, tmp_path):
    settings = {"aggregation__strategy": "robust", "aggregation__global_bank_size": 10_000, "model__coreset_ratio": 1.0}
    run(**settings)  # banks so large that they hold every patch
    sites, model, scores = (
        joined_sites(make_config(**settings), tmp_path),
        load_model(tmp_path / "out/plate/sites/0"),
        [],
    )
    store, site = sites[0].store, sites[0]
    banks = [np.concatenate(list(store.patches(other.photos))) for other in sites[1:]]
    assert sorted(p.path for fold in site.images.folds for p in fold) == sorted(
        p.path for p in (*site.photos, *site.held_out)
    )
    for fold in site.images.folds:
        own = np.concatenate(list(store.patches([photo for photo in site.photos if photo not in fold])))
        for photo, patches in zip(fold, store.patches(fold), strict=True):
            near = np.array([cdist(patches, bank).min(1) for bank in (own, *banks)])
            _, second, third, *_ = np.sort(near, 0)
            grid = np.min([third, 1.4 * second, 1.2 * near[0]], 0).reshape(store.shape[:2]).astype(np.float32)
            scores.append(Scoring(store).prediction(model.model, grid, photo).score)
    assert model.threshold == pytest.approx(max(scores), rel=1e-4) and len(scores) == 10


def test_a_certified_decision_stands_with_the_threshold_that_a_liars_rows_would_give(run, make_config, tmp_path):
    run(aggregation__strategy="robust")
    site, model = (
        joined_sites(make_config(aggregation__strategy="robust"), tmp_path)[0],
        load_model(tmp_path / "out/plate/sites/0"),
    )
    rows = [
        row
        for row in table(tmp_path / "out/plate/test_scores.csv")
        if row["site"] == "0" and row["certified"] != "open"
    ]
    photos, caught = (
        [Photo.checked(tmp_path / row["path"]) for row in rows],
        [row["certified"] == "caught" for row in rows],
    )
    assert sum(caught) > 3
    tested, calibrating = (
        np.concatenate(list(site.store.patches(each))) for each in (photos, [*site.photos, *site.held_out])
    )
    for lie in (tested, calibrating, tested[:1] + 100):
        shared = model.shared.with_rows(lie, 1)
        scores = Scoring(site.store).image_scores(WithOwnBank(shared, model.own), photos)
        assert (scores > site.install(Published(shared, NO_THRESHOLD)).threshold).tolist() == caught


def test_a_certificate_moves_the_other_sites_ranks_and_never_the_sites_own_bank(run, make_config, tmp_path):
    rates = run(aggregation__strategy="robust")["certificate"]
    assert 0 < rates["1"]["certified_pass_rate"] <= rates["0"]["certified_pass_rate"]
    site = joined_sites(make_config(aggregation__strategy="robust"), tmp_path)[0]
    shared, (patches,) = load_model(tmp_path / "out/plate/sites/0").shared, site.store.patches(site.held_out[:1])
    for places in (-1, 1):
        own = site.method.own_bank(shared.shifted(places), site.images)
        assert own.scorer(site.store.search)(patches) == pytest.approx(cdist(patches, own.rows).min(1), abs=1e-4)


def photographed_again(folder, times):
    rng = np.random.default_rng(0)
    for path, again in [(path, again) for path in sorted(folder.iterdir()) for again in range(times)]:
        pixels = np.array(Image.open(path)) + rng.integers(-2, 3, (96, 96, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{path.stem}_{again}.png")


def test_repeats_of_one_part_count_once_and_stay_together_though_none_is_named(run, tmp_path):
    plants = write_plants(tmp_path / "plants", "b")
    for label in ("OK", "NG"):
        photographed_again(plants / "b" / label, 2)
    site, folder = run(data__root=plants)["clients"]["0"], tmp_path / "out/default"
    split = json.loads((folder / "partition.json").read_text())
    held, sides = split["held_out"]["0"], {}
    for at, path in enumerate(split["images"]):
        sides.setdefault(path.rsplit("/", 1)[1][:2], []).append(at in held)
    assert all(side in ([True] * 3, [False] * 3) for side in sides.values())
    assert load_model(folder / "sites/b").false_alarms.groups <= len(sides) < 20
    assert (site["verdict"]["caught"]["images"], site["verdict"]["caught"]["groups"]) <= (12, 4)


def test_calibrate_counts_named_groups_and_repeats(plant_run, tmp_path, capsys):
    good = shutil.copytree(plant_run / "plants/b/OK", tmp_path / "good")
    photographed_again(good, 1)
    flags = [str(good), "--model", str(plant_run / "out/default/sites/a"), "--output_dir"]
    main(["calibrate", *flags, str(tmp_path / "parts")])
    main(["calibrate", *flags, str(tmp_path / "lots"), "--group_pattern", r"good/(\d)"])
    parts, lots = (load_model(tmp_path / name).false_alarms for name in ("parts", "lots"))
    assert 15 <= parts.groups <= 20 and lots.groups == 2 and "at most 78% at 95% confidence" in capsys.readouterr().out


def calibrated_groups(model, samples, out, *flags):
    main(["calibrate", str(samples), "--model", str(model), "--output_dir", str(out), *flags])
    return load_model(out).false_alarms.groups


def test_calibrate_groups_samples_as_the_run_did(run, tmp_path):
    plants = write_plants(tmp_path / "plants", "ab")
    run(data__root=plants, data__group_pattern=r"(\d)\.png")
    model, samples = tmp_path / "out/default/sites/a", plants / "b/OK"
    assert calibrated_groups(model, samples, tmp_path / "units") == 10
    assert calibrated_groups(model, samples, tmp_path / "tens", "--group_pattern", r"OK/(\d)") == 2
    assert calibrated_groups(tmp_path / "tens", samples, tmp_path / "tens_again") == 2


def test_no_folder_above_the_samples_names_their_group(plant_run, tmp_path, capsys):
    samples = tmp_path / "pilot7/samples"
    for number, path in enumerate(sorted((plant_run / "plants/b/OK").iterdir())):
        (samples / f"lot{number % 3}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, samples / f"lot{number % 3}")
    model = plant_run / "out/default/sites/a"
    assert calibrated_groups(model, samples, tmp_path / "given", "--group_pattern", r"lot(\d)") == 3
    assert calibrated_groups(tmp_path / "given", samples, tmp_path / "kept") == 3
    with pytest.raises(SystemExit, match="--group_pattern: 'pilot' is not found in samples/lot0/"):
        calibrated_groups(model, samples, tmp_path / "above", "--group_pattern", "pilot")
    capsys.readouterr()
    groups = calibrated_groups(model, samples, tmp_path / "none")
    assert f"good samples: 20 in {groups} groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inside", "start", "given"),
    [
        ("OK", ".", "lot3/OK"),
        ("OK", ".", "lot3"),
        ("top/OK", ".", "lot3"),
        (".", "lot3/empty", ".."),
        ("OK", "lot3/OK", "."),
    ],
)
def test_one_lot_is_one_group_however_its_folder_is_named(plant_run, tmp_path, monkeypatch, inside, start, given):
    """The pattern is found in the files' names too, where it would make many groups, and a flattering limit."""
    shutil.copytree(plant_run / "plants/b/OK", tmp_path / "lot3" / inside)
    (tmp_path / start).mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / start)
    model = plant_run / "out/default/sites/a"
    assert calibrated_groups(model, given, tmp_path / "model", "--group_pattern", r"\d+") == 1
