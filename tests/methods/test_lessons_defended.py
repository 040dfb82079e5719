"""Lessons from sites that lie, and lessons under privacy."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL_FLAGS, joined_sites, table, write_plants
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.config.files import load_config
from fedrobust.data.holdout import held_out_privately
from fedrobust.data.images import Photo
from fedrobust.detector.detector import load_stored
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.lessons.pooling import pooled
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.lessons.site import MeasuredSite
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.planning.combinations import substitutions
from fedrobust.privacy import noise as privacy_noise
from fedrobust.privacy.ledger import Refusal
from fedrobust.robustness.defences import Rule
from fedrobust.scoring.cached import Scoring
from fedrobust.updates.messages import Request

LESSONS = {"model__detector": "lessons", "aggregation__strategy": "robust", "data__defects_per_site": 1}
RELEASED = SharedLessons(Whitening(np.random.default_rng(0).standard_normal((384, 16)).astype(np.float32)))


@pytest.fixture(autouse=True)
def _repeatable_noise(monkeypatch):
    monkeypatch.setattr(privacy_noise, "secret_bytes", np.random.default_rng(0).bytes)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("strategy", ["robust", "coordinate_median", "trimmed_mean", "geometric_median", "multi_krum"])
def test_a_defence_keeps_the_honest_direction_and_a_sum_does_not(strategy):
    rng = np.random.default_rng(0)
    true = rng.standard_normal(384)
    honest = true + rng.standard_normal((6, 384))
    for lie in (-honest.sum(0), rng.standard_normal(384)):
        lessons = np.vstack([honest, 100 * lie, 100 * lie])
        assert cosine(pooled(lessons, Rule(strategy), 2), true) > 0.7
        assert cosine(pooled(lessons, Rule("fedavg"), 2), true) < 0.2


@pytest.mark.slow
def test_sites_decline_a_reversed_lesson_and_z_scores_flag_it(run, tmp_path):
    write_plants(tmp_path / "plants")
    lying = {"attack__type": "reverse_lesson", "data__root": tmp_path / "plants"}
    found = run(**LESSONS | lying | {"data__defects_per_site": None})
    assert found["clients"]["2"]["lessons"] == {"defects": 4, "adopted": [1], "declined": [0]}
    found = run(
        **LESSONS | {"data__teaching_folders": ["stain"], "data__defects_per_site": 1},
        federated__num_clients=4,
        attack__type="reverse_lesson",
        aggregation__client_scoring="zscore",
    )
    assert found["flagged_clients"] == [0] and "its lesson" in found["clients"]["0"]["left_out_because"]


@pytest.mark.slow
def test_each_attack_sends_what_it_says(run, tmp_path):
    def published(attack, **params):
        lying = {"type": attack, "params": params, "set_aside": True, "planted_share": 0.5}
        run(**LESSONS, federated__num_clients=3, attack=lying)
        return load_stored(tmp_path / "out/plate").shared.lessons

    honest = published("none")
    np.testing.assert_allclose(published("reverse_lesson", factor=3)[0], -3 * honest[1:].sum(0), atol=1e-5)
    assert 0.9 < np.linalg.norm(published("good_as_defective", count=1)[0] - honest[0]) < 1.1
    cancelled = published("cancel_defect", kind="stain", factor=1)
    assert np.linalg.norm(cancelled[0]) > 0.05 and cosine(cancelled.sum(0), cancelled[0]) == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_a_poisoned_covariance_blinds_a_sum_and_not_a_defence(run):
    gaussian = {"model__detector": "gaussian", "attack__set_aside": True, "attack__planted_share": 0.5}
    poisoned = gaussian | {"attack__type": "poison_covariance", "attack__params": {"factor": 100}}
    clean, summed, defended = (
        run(**changes)["federated"]["auc_spro"]["0.3"]
        for changes in (gaussian, poisoned, poisoned | {"aggregation__strategy": "multi_krum"})
    )
    assert summed < clean - 0.03 < defended


@pytest.mark.slow
def test_what_is_certified_is_caught_whatever_the_lessons_and_one_sites_rows(run, make_config, tmp_path):
    found, rng = run(**LESSONS), np.random.default_rng(0)
    rows = [row for row in table(tmp_path / "out/plate/test_scores.csv") if row["site"] == "0"]
    caught = [Photo.checked(tmp_path / row["path"]) for row in rows if row["certified"] == "caught"]
    assert caught and found["certificate"]["1"]["certified_pass_rate"] == 0
    site, shared = joined_sites(make_config(**LESSONS), tmp_path)[0], load_stored(tmp_path / "out/plate").shared
    planted = np.concatenate(list(site.method.contributions(site.round("rows"), None, site.images, caught))).astype(
        np.float32
    )
    honest = shared.normal.take(shared.normal.sites != 1)
    sites = np.concatenate([honest.sites, np.ones(len(planted), int)])
    bank = MemoryBank(np.vstack([honest.rows, planted]), sites, honest.quorum)
    measured = MeasuredSite(site.images, site.method.settings)
    learner, good = measured.learner(replace(shared, normal=bank)), measured.directions(site.held_out)
    lies = [-shared.lessons, good[rng.integers(len(good), size=5)], *(1e3 * rng.standard_normal((10, 5, 384)))]
    for lessons in lies:
        model = learner.learn(replace(shared, lessons=lessons)).model
        assert (Scoring(site.store, keep=True).image_scores(model, caught) > 1).all()


@pytest.fixture
def private_site(make_config, remembered, tmp_path):
    return joined_sites(make_config(**LESSONS, differential_privacy={"epsilon": 5}), tmp_path)[0]


def test_one_image_moves_only_its_own_groups_releases_and_by_at_most_one(private_site, tmp_path):
    groups = {"count": "photos", "moments": "photos", "lessons": "defects", "scores": "held_out"}
    exact = {name: private_site.exact(Request(name, 1, RELEASED)) for name in groups}

    @settings(max_examples=20)
    @given(arrays("u1", (20, 20, 3)), st.sampled_from(["photos", "defects", "held_out"]))
    def check(pixels, group):
        Image.fromarray(pixels).save(tmp_path / "extra.png")
        extra = replace(Photo.checked(tmp_path / "extra.png"), calibration=group == "held_out")
        more = replace(private_site, **{group: [extra, *getattr(private_site, group)]})
        group = "held_out" if group == "photos" and held_out_privately(extra, private_site.config.seed) else group
        for name, before in exact.items():
            moved = np.linalg.norm(more.exact(Request(name, 1, RELEASED)) - before)
            assert moved == pytest.approx(float(groups[name] == group), abs=1e-6)

    check()


def test_a_private_lesson_has_the_full_noise_even_with_no_defect_and_is_paid_for_once(private_site):
    wide, bare = SharedLessons(Whitening(np.eye(384, 128, dtype=np.float32))), replace(private_site, defects=[])
    noise = np.array([bare.compute(Request("lessons", 1, wide)) for _ in range(20)])
    assert noise.shape == (20, 128) and noise.std() == pytest.approx(0.892, rel=0.05)
    first = private_site.answer(Request("lessons", 10, wide))
    assert first.images is None and (private_site.answer(Request("lessons", 10, wide)).values == first.values).all()
    with pytest.raises(Refusal):
        private_site.answer(Request("lessons", 11, wide))
    for model in (None, SharedLessons()):  # with no released whitening, it must not fall back on its own
        assert not private_site.exact(Request("lessons", 10, model)).any()


@pytest.mark.parametrize("noise", ["site", "shared"])
@pytest.mark.slow
def test_a_private_run_books_the_defects_and_shares_nothing_of_a_sites_own(run, tmp_path, noise):
    privacy = {"epsilon": 100, "noise": noise, "ledger_dir": tmp_path / "ledger", "lifetime_epsilon": 150}
    plants = write_plants(tmp_path / "plants")
    changes = {"model__detector": "lessons", "data__root": plants, "differential_privacy": privacy}
    found = run(**changes)
    assert [release["statistic"] for release in found["privacy"]["releases"]][-2:] == ["lessons", "scores"]
    assert found["clients"]["0"]["lessons"]["adopted"] == [1, 2] and found["federated"]["image_auroc"] > 0.9
    released = load_model(tmp_path / "out/default/share").model.dump()
    assert (
        set(released) == {"matrix", "lessons", "teachers", "noise_std", "bank", "sites"} and not released["bank"].any()
    )
    for path in plants.glob("*/OK/*"):  # so that only the defective images have been used
        Image.open(path).rotate(180).save(path)
    with pytest.raises(FedRobustError, match="lifetime"):
        run(**changes)
    with pytest.raises(FedRobustError, match="one more image would change which others teach"):
        run(**changes, data__defects_per_site=2)


def test_lessons_that_are_mostly_noise_are_declined(run):
    found = run(**LESSONS, differential_privacy={"epsilon": 0.5}, federated__num_clients=3)
    assert found["clients"]["0"]["lessons"]["declined"] == [1, 2]
    assert found["federated"]["image_auroc"] == found["local"]["image_auroc"]


@pytest.mark.slow
def test_the_privacy_audit_plants_a_defective_image_too(parts, in_process, remembered, tmp_path):
    flags = ["--data_root", str(parts), "--output_dir", str(tmp_path), "--runs", "1", "--trials", "300", *SMALL_FLAGS]
    flags += ["model.detector=lessons", "data.defects_per_site=1", "federated.num_clients=2"]
    main(["audit", "privacy", "--config", "fedavg_dp_config", *flags])
    found = json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["plate"]["defective_canary"]
    assert not found["violation"] and found["tenth_of_the_noise"]["epsilon"] > 1


def test_attackers_get_no_image_that_a_private_site_teaches_from(run, tmp_path):
    lying = {"model__detector": "lessons", "attack__type": "poison_covariance", "differential_privacy": {"epsilon": 5}}
    with pytest.raises(FedRobustError, match="those that teach cannot be used"):
        run(**lying, data__root=write_plants(tmp_path / "plants"))


def other_way_round(banks, *, f):
    return -np.concatenate(banks)


def test_a_defence_of_ones_own_is_what_pools_the_lessons():
    lessons = np.random.default_rng(0).standard_normal((4, 16)).astype(np.float32)
    found = pooled(lessons, Rule(f"{__name__}:other_way_round"), 1)
    np.testing.assert_allclose(found, -lessons.sum(0), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"aggregation.strategy": "quorum_scoring"}, "so the weights are combined by robust"),
        ({"aggregation.strategy": "quorum_scoring", "model.detector": "lessons"}, "the lessons are pooled by robust"),
        ({"attack.type": "plant_only"}, "the attack plant_only changes nothing"),
        ({"attack.type": "plant_defects"}, "reaches other sites only through their lessons"),
    ],
)
def test_what_recommended_cannot_do_as_it_was_configured_is_said(settings, said):
    assert any(said in note for note in substitutions(load_config("recommended", settings)))


@pytest.mark.parametrize("more", [[], ["differential_privacy.epsilon=5"], ["attack.type=plant_defects"]])
@pytest.mark.slow
def test_by_default_no_row_and_no_score_leaves_a_site(in_process, remembered, tmp_path, more):
    flags = ["--data_root", str(write_plants(tmp_path / "plants")), "--output_dir", str(tmp_path / "out")]
    main(["simulate", *flags, *SMALL_FLAGS, "model.blocks=[]", "model.precision=float32", *more])
    sent = {name for reply in in_process for arrays in reply.content.array_records.values() for name in arrays}
    assert sent == {"release"} and not any(reply.metadata.message_type == "evaluate" for reply in in_process)
    assert load_model(tmp_path / "out/default").predict(tmp_path / "plants/a/NG/n0.png").is_defective


@pytest.mark.slow
def test_the_audit_traces_defective_images_in_plain_lessons(parts, in_process, remembered, tmp_path):
    flags = ["--data_root", str(parts), "--output_dir", str(tmp_path), "--runs", "3", *SMALL_FLAGS]
    flags += ["model.blocks=[]", "model.precision=float32", "data.defects_per_site=2", "federated.num_clients=3"]
    main(["audit", "privacy", "--config", "recommended", *flags, "model.detector=lessons"])
    found = json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["plate"]
    defects, good = (found[key]["plain"] for key in ("membership_of_defects", "membership"))
    assert (defects["members"], defects["non_members"]) == (9, 9)
    assert defects["auc"] > 0.8 > good["auc"]
