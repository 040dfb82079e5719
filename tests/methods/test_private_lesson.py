"""The head under privacy: what a release holds, how releases are pooled and kept, and what a site makes of one."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import HEAD, SMALL_FLAGS, draw_frames, joined_sites, small_config, write_plants
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from fedrobust import FedRobustError, load_model
from fedrobust.bank.search import Search, unit_rows
from fedrobust.cli import main
from fedrobust.federation.lasting import LastingCoordinator
from fedrobust.federation.stored_updates import Journal, KeptRelease, Releases, Uploads
from fedrobust.methods import Sums
from fedrobust.methods.head.network import Heads
from fedrobust.methods.private_lesson.reading import Moments, Reader
from fedrobust.methods.private_lesson.shared import SharedRelease
from fedrobust.methods.private_lesson.term import count_in, odd_direction, term
from fedrobust.planning.assignment import make_plans
from fedrobust.planning.privacy import spent_photos
from fedrobust.privacy.gaussian import exact_multiplier
from fedrobust.privacy.ledger import Ledger
from fedrobust.results.headlines import headlines
from fedrobust.robustness.defences import Rule
from fedrobust.updates.messages import Request

DIM = 384
DEFECT = np.eye(DIM)[0]
REQUEST = Request("lessons", 1, None, 1.0)


def private(**privacy):
    return HEAD | {"differential_privacy": {"epsilon": 5} | privacy}


@pytest.fixture(scope="module")
def plants(tmp_path_factory):
    """Plants a and b have seen blots, and plant c no defect."""
    root = write_plants(tmp_path_factory.mktemp("private_plants"))
    for seed, name in enumerate("abc"):
        shutil.rmtree(root / name / "NG")
        if name != "c":
            for number, path in enumerate(draw_frames(root / name / "NG", 20 + seed, 4)):
                with Image.open(path) as picture:
                    corner = 25 + 7 * number
                    ImageDraw.Draw(picture).ellipse((corner, 35, corner + 18, 53), (230, 30, 200))
                    picture.save(path)
    return root


@pytest.fixture
def sites(plants, weights, remembered, tmp_path):
    return lambda **privacy: joined_sites(small_config(data__root=plants, **private(**privacy)), tmp_path)


# One photo's term


def test_a_photos_direction_is_that_of_its_odd_patches_that_are_watched():
    patches = np.random.default_rng(0).normal(0, 0.1, (14, 14, 8))
    patches[1:3, 1:4, 0] += 9  # a blob, whose patches are like each other
    patches[10:12, 9:12, 1] += 3
    patches[:, 6, 2] += 20  # a seam, which is more striking but has its like elsewhere
    watched = np.ones((14, 14), bool)
    assert odd_direction(patches, watched).argmax() == 0
    watched[:4] = False
    assert odd_direction(patches, watched).argmax() == 1


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 1e-6, 1, 1e6]))
def test_a_term_is_never_longer_than_one_and_counts_one_photo(seed, height, width, scale):
    rng = np.random.default_rng(seed)
    watched = rng.random((height, width)) < 0.7
    watched[0, 0] = True
    found = term(odd_direction(scale * rng.standard_normal((height, width, 5), np.float32), watched))
    assert np.linalg.norm(found) <= 1 + 1e-6 and count_in(found) == pytest.approx(1)


def test_a_release_depends_on_no_good_photo_and_one_defect_moves_it_by_its_own_term(sites):
    site, other, without_defects = sites()
    whole = site.exact(REQUEST)
    assert np.array_equal(replace(site, photos=other.photos, held_out=[]).exact(REQUEST), whole)
    for photo in site.defects:
        moved = whole - replace(site, defects=[each for each in site.defects if each != photo]).exact(REQUEST)
        np.testing.assert_allclose(moved, replace(other, defects=[photo]).exact(REQUEST), atol=1e-9)
        assert np.linalg.norm(moved) == pytest.approx(1, abs=1e-6)
    assert not without_defects.exact(REQUEST).any()
    assert without_defects.answer(REQUEST).values.std() == pytest.approx(0.9, rel=0.2)


def test_only_defective_photos_spend_and_a_group_needs_no_more_noise(sites, tmp_path):
    site = sites(ledger_dir=tmp_path / "ledger")[0]
    site.answer(REQUEST)
    (entry,) = Ledger(tmp_path / "ledger").entries()
    assert {photo.sha256 for photo in site.all_photos} & set(entry.images) == {photo.sha256 for photo in site.defects}
    assert small_config(**private(unit="group")).guarantee(3).sensitivity == 1


def test_a_site_whose_defects_another_run_has_just_spent_answers_as_if_it_had_none(sites, tmp_path):
    first = sites(epsilon=100, ledger_dir=tmp_path / "ledger", lifetime_epsilon=100)[0]
    second = first.join(tmp_path / "second")
    under_another_number = replace(first, number=1).join(tmp_path / "job")
    counts = [count_in(site.answer(REQUEST).values) for site in (first, second, under_another_number)]
    assert counts == pytest.approx([4, 0, 0], abs=1.5)


# Pooling


def release_of(counts, noise_std, rng):
    terms = [term(unit_rows(DEFECT + rng.normal(0, 0.05, (count, DIM))).mean(0)) * count for count in counts if count]
    exact = np.zeros((len(counts), DIM + 1))
    exact[np.flatnonzero(counts)] = np.reshape(terms, (-1, DIM + 1))
    return exact + rng.normal(0, noise_std, exact.shape)


def published(rows, noise_std, strategy="fedavg", liars=0):
    return SharedRelease.of(Sums(rows, list(range(len(rows))), noise_std), Rule(strategy, num_byzantine=liars))


def cosine(shared):
    return unit_rows(shared.total[:-1]) @ DEFECT


def test_sites_with_no_defect_add_little_noise():
    rows = release_of([60, 0, 0, 0, 0, 0, 0], 1, np.random.default_rng(0))
    assert cosine(published(rows, 1)) > 0.85 > 0.7 > unit_rows(rows.sum(0)[:-1]) @ DEFECT


@pytest.mark.parametrize("factor", [1, 100])
def test_robust_outvotes_two_reversed_releases_that_would_turn_fedavg_round(factor):
    rows = release_of([40] * 7, 1, np.random.default_rng(0))
    rows[:2, :-1] *= -3 * factor
    assert cosine(published(rows, 1, "robust", liars=2)) > 0.9 and cosine(published(rows, 1)) < 0


@pytest.mark.parametrize("strategy", ["fedavg", "robust", "krum", "multi_krum"])
def test_without_a_photo_the_sum_is_what_the_rule_would_have_made(strategy):
    rows = release_of([20, 25, 30, 35, 40, 45, 50], 1, np.random.default_rng(0))
    part = term(np.eye(DIM)[1])
    for site in range(7):
        with_it = rows + np.outer(np.arange(7) == site, part)
        left = published(with_it, 1, strategy, liars=2).without(site, part).total
        assert left[1] == pytest.approx(published(rows, 1, strategy, liars=2).total[1], abs=0.1)


def test_rounds_with_new_defects_add_up_and_empty_ones_do_little_harm():
    rng = np.random.default_rng(0)
    first, *more = (published(release_of([25], 1, rng), 1) for _ in range(4))
    empty = [published(release_of([0], 1, rng), 1) for _ in range(30)]
    assert cosine(SharedRelease.added_up([first, *more])) > cosine(first) + 0.15
    assert cosine(SharedRelease.added_up([first, *empty])) > cosine(first) - 0.1
    assert np.array_equal(SharedRelease.added_up([first]).total, first.total)


def test_a_leavers_releases_go_and_so_does_a_secure_sum_that_holds_one(tmp_path):
    releases = Releases(tmp_path, "features")
    releases.keep(1, KeptRelease(["a", "b", "c"], np.eye(3), 1.0))
    releases.keep(2, KeptRelease(["a", "b", "c"], np.ones((1, 3)), 1.0))
    releases.keep(3, KeptRelease(["a", "c"], np.ones((1, 3)), 1.0))
    releases.forget("b")
    apart, summed = releases.all()
    assert (apart.names, apart.rows.tolist(), summed.names) == (["a", "c"], [[1, 0, 0], [0, 0, 1]], ["a", "c"])
    assert not Releases(tmp_path, "another backbone's").all()


def test_a_lasting_federation_releases_each_defect_once_and_keeps_those_of_a_site_that_is_away(sites, tmp_path):
    everyone = dict(zip("abc", sites(epsilon=100, ledger_dir=tmp_path / "ledger", lifetime_epsilon=100), strict=True))

    def play(version, defects_found):
        names = list(defects_found)
        first = everyone["a"]
        coordinator = LastingCoordinator.of(
            first.config,
            first.store.shape,
            first.store.search,
            names=names,
            version=version,
            uploads=Uploads(tmp_path / "uploads", ""),
            releases=Releases(tmp_path / "releases"),
            journal=Journal(tmp_path / f"journal{version}"),
        )
        coordinator.admit(range(len(names)))
        replies = {}
        for number, request in coordinator.ask(1).items():
            site = everyone[names[number]]
            site = replace(site, number=number, defects=site.defects[: defects_found[names[number]]])
            site = replace(site, spent=spent_photos(site.config, site.defects)).join(tmp_path / f"version{version}")
            replies[number] = site.answer(request)
        coordinator.combine(1, replies)
        release = coordinator.release()
        return release.published.model, coordinator.names_held(release)

    assert play(1, {"a": 0, "b": 4, "c": 0})[0].defects == pytest.approx(4, abs=1.5)
    shared, held = play(2, {"a": 4, "c": 0})
    assert held == ["a", "c", "b"] and shared.defects > 5.5
    shared = play(3, {"a": 4, "b": 4, "c": 0})[0]
    assert 5.5 < shared.defects < 10
    assert [round(count_in(each.rows.sum(0)) / 4) for each in Releases(tmp_path / "releases").all()] == [1, 1, 0]


# A site's own model


def test_linear_heads_are_linear():
    rng = np.random.default_rng(0)
    directions, patches = (rng.standard_normal(shape, np.float32) for shape in ((5, 7), (2, 3, 7)))
    heads = Heads.linear(directions, patches[0, 0])
    expected = directions @ (patches.reshape(6, 7) - patches[0, 0]).T
    np.testing.assert_allclose(heads.scorer(Search.best())(patches), expected, atol=1e-5)
    np.testing.assert_allclose(heads.module()(torch.tensor(patches[None]))[0], expected, atol=1e-5)


def test_a_release_weighs_more_as_its_noise_falls_and_noise_alone_weighs_next_to_nothing():
    rng = np.random.default_rng(0)
    spreads = np.linspace(2, 0.1, DIM)
    grids = [(spreads * rng.standard_normal((8, 8, DIM)), np.ones((8, 8), bool)) for _ in range(20)]
    reader = Reader(Moments.of(grids, DIM))

    def weight(defects, noise_std, own=0):
        return np.mean([reader.weight(release_of([defects], noise_std, rng)[0], own) for _ in range(40)])

    assert weight(35, 0) > weight(35, 1) > 1.5 * weight(35, 3) > weight(0, 1) and weight(0, 1) < 0.12
    as_good_photos = 35 * term(unit_rows(reader.moments.directions))
    assert reader.weight(as_good_photos + release_of([5], 0, rng)[0], 0) < 0.2 * weight(35, 0)
    assert weight(35, 1) > 2 * weight(35, 1, own=15) and weight(35, 0, own=35) < 0.01


def test_a_site_without_a_clear_release_has_its_model_alone_and_a_clear_one_only_adds_a_team(sites):
    *teachers, site = sites()
    method = site.method
    alone = method.personalize(None, site.images)
    nothing = method.personalize(published(np.zeros((3, method.shape[2] + 1)), 1), site.images)
    assert nothing.heads.key == alone.heads.key and np.array_equal(nothing.cut, alone.cut)
    assert nothing.declined.tolist() == [0, 1]

    taught = method.personalize(published(np.array([each.exact(REQUEST) for each in teachers]), 0), site.images)
    assert taught.bank.key == alone.bank.key and len(taught.votes) == 2 and taught.adopted.tolist() == [0, 1]
    blots = [photo for each in teachers for photo in each.defects]
    levels = [
        model.levels([site.images.scoring.grids(part, blots) for part in model.parts]).further["head"].mean()
        for model in (alone, taught)
    ]
    assert levels[1] > levels[0]


def test_a_tested_defect_is_scored_without_its_term_even_once_it_is_spent(sites):
    everyone = sites()
    site = replace(everyone[0], spent=frozenset(photo.sha256 for photo in everyone[0].defects))
    shared = published(np.array([each.exact(REQUEST) for each in everyone]), 0)
    photo, *rest = site.defects
    (left_out,) = site.method.cross_validate(shared, site.images, [site.images], [photo]).left_out
    rows = np.array([each.exact(REQUEST) for each in (replace(everyone[0], defects=rest), *everyone[1:])])
    never_released = site.method.personalize(published(rows, 0), site.images)
    team = slice(never_released.heads.first.shape[1] // 2, None)
    np.testing.assert_allclose(left_out.model.heads.first[:, team], never_released.heads.first[:, team], atol=1e-4)


def test_a_protected_group_is_left_out_as_the_one_term_that_it_was(sites):
    site = sites()[0]
    grouped = small_config(**private(unit="group"))
    site = replace(site, config=grouped, defects=[replace(photo, group="lot") for photo in site.defects])
    shared = published(site.exact(REQUEST)[None] + release_of([30], 0, np.random.default_rng(0)), 0)
    (left_out,) = site.method.cross_validate(shared, site.images, [site.images], site.defects[:1]).left_out
    others = published(release_of([30], 0, np.random.default_rng(0)), 0)
    expected = site.method._learner(others, site.images).learn(others, np.zeros(4, bool)).model
    np.testing.assert_allclose(left_out.model.heads.first, expected.heads.first, atol=1e-4)
    assert len(expected.votes) == 2


# Whole runs


@pytest.mark.slow
def test_a_run_with_noise_once_sends_one_sum_and_says_what_privacy_cost(run, plants, in_process, tmp_path):
    found = run(data__root=plants, **private(noise="shared", dropouts=1))
    assert (found["detector"], found["privacy"]["releases"]) == (
        "private_lesson",
        [{"statistic": "lessons", "share": 1}],
    )
    assert any("one liar can undo" in note for note in found["notes"])
    assert any("is unlikely to pay" in note for note in found["notes"])
    cost = headlines(found)[3]
    escapes = [found[arm]["escapes_at_false_alarm_rate"] for arm in ("federated", "no_privacy")]
    assert (
        cost.answer == f"{100 * (escapes[0] - escapes[1]):+.1f} points of escapes" and "false alarms" in cost.evidence
    )
    assert set(load_model(tmp_path / "out/default/sites/c").model.dump()) > {"head_first", "bank"}
    shared = np.load(tmp_path / "out/default/share/global_memory_bank.npz")
    assert set(shared) == {f"model_{name}" for name in ("lessons", "teachers", "noise_std", "influences")}
    assert (
        load_model(tmp_path / "out/default/sites/a")
        .predict(draw_frames(tmp_path / "new", 9, 1, dot=True)[0])
        .is_defective
    )


@pytest.mark.parametrize("key", ["aggregation.strategy=coordinate_median", "aggregation.client_scoring=zscore"])
def test_a_defence_that_a_secure_sum_would_blind_is_refused(plants, tmp_path, key):
    name, value = key.split("=")
    with pytest.raises(FedRobustError, match=f"{name}: {value} must see each site's release"):
        make_plans(small_config(data__root=plants, **private(noise="shared") | {name: value}), tmp_path)


@pytest.mark.parametrize(
    ("epsilon", "noise", "verdict"), [(1, "site", "is unlikely to pay"), (100, "shared", "can pay")]
)
def test_a_dry_run_says_whether_epsilon_can_pay(plants, capsys, epsilon, noise, verdict):
    privacy = [f"differential_privacy.epsilon={epsilon}", f"differential_privacy.noise={noise}"]
    main(["simulate", "--data_root", str(plants), "--dry_run", "--set", *privacy])
    said = " ".join(capsys.readouterr().out.split())
    assert f"epsilon {epsilon} {verdict}" in said and "and there are 8." in said
    needed = int(said.split("takes about ")[1].split()[0])
    noise_length = exact_multiplier(epsilon, 1e-5) * math.sqrt(DIM * (3 if noise == "site" else 1))
    assert noise_length < needed < 2 * noise_length + 1


@pytest.mark.slow
def test_the_canary_stays_under_the_claim_and_refutes_a_tenth_of_the_noise(plants, in_process, remembered, tmp_path):
    flags = ["--data_root", str(plants), "--output_dir", str(tmp_path), "--runs", "1", *SMALL_FLAGS]
    main(
        [
            "audit",
            "privacy",
            "--config",
            "recommended",
            *flags,
            "model.blocks=[]",
            "model.precision=float32",
            "differential_privacy.epsilon=5",
        ]
    )
    found = json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["default"]
    canary = found["defective_canary"]
    assert 2 < canary["as_run"]["epsilon_if_gaussian"] <= 5 < canary["tenth_of_the_noise"]["epsilon"]
    assert found["canary"]["tenth_of_the_noise"]["epsilon"] == 0  # no good photo is in a release
