"""Heads that are trained beside lying sites, and from one version to the next."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import HEAD, SMALL_FLAGS, draw_frames, joined_sites, small_config, write_plants

from fedrobust.cli import main
from fedrobust.data.images import Photo
from fedrobust.detector.detector import load_stored
from fedrobust.federation.lasting import LastingCoordinator, Standing
from fedrobust.federation.stored_updates import Journal, Releases, Trained, Uploads
from fedrobust.results.headlines import headlines
from fedrobust.robustness.weight_filter import are_opposed, clipped_mean
from fedrobust.service.site_folder import SiteFolder

SHORT = HEAD | {"model.params.rounds": 2}


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def robust(changes, f):
    return clipped_mean(changes, ~are_opposed(changes, f))


@pytest.mark.parametrize("seed", range(5))
def test_robust_keeps_the_honest_direction_and_the_mean_does_not(seed):
    rng = np.random.default_rng(seed)
    honest = 0.5 * rng.standard_normal(5000) + rng.standard_normal((5, 5000))
    wanted = honest.mean(0)
    for lie in (-3 * wanted, 100 * rng.standard_normal(5000), wanted - 20 * honest.std(0)):
        changes = np.vstack([honest, lie, lie])
        assert cosine(robust(changes, 2), wanted) > 0.75 > 0.3 > cosine(changes.mean(0), wanted)
    assert are_opposed(np.vstack([honest, -wanted, -wanted]), 2).tolist() == [False] * 5 + [True] * 2
    assert are_opposed(np.vstack([honest, -wanted, -wanted]), 1).sum() == 1
    assert not are_opposed(honest, 2).any()


def test_robust_keeps_what_one_site_alone_teaches_and_the_median_does_not():
    changes = np.random.default_rng(0).normal(1, 0.1, (7, 1000))
    changes[0, 0] = 10
    assert robust(changes, 2)[0] > 2 > 1.2 > np.median(changes[:, 0])


@pytest.mark.parametrize("rule", ["fedavg", "coordinate_median", "robust"])
@pytest.mark.slow
def test_the_shared_heads_are_the_rule_applied_to_the_sites_changes(run, tmp_path, rule):
    settings = SHORT | {"data.root": write_plants(tmp_path / "plants", "abcd"), "aggregation.strategy": rule}
    run(**settings, attack__type="sign_flip", data__check_labels=False)
    sites = joined_sites(small_config(**settings, data__check_labels=False), tmp_path)
    method = sites[0].method
    shared = load_stored(tmp_path / "out/default/checkpoints/round_001").model
    velocity = 0
    for round in method.rounds[1:]:
        changes = np.array([method.local_update(round, shared, site.images).ravel() for site in sites])
        changes[0] *= -1
        combined = {
            "fedavg": changes.mean(0),
            "coordinate_median": np.median(changes, 0),
            "robust": changes[1:].mean(0),
        }
        velocity = 0.6 * velocity + combined[rule]
        shared = method.aggregate(round, shared, velocity)
    found = load_stored(tmp_path / "out/default").model.heads
    start = method._heads_of(replace(shared, heads=np.empty((0, 0))))
    assert np.linalg.norm(found - shared.heads) < (0.15 if rule == "robust" else 1e-3) * np.linalg.norm(found - start)


@pytest.mark.slow
def test_a_run_says_who_was_left_out_and_what_the_attack_cost(run, tmp_path):
    settings = SHORT | {"data.root": write_plants(tmp_path / "plants", "abcd")}
    honest = run(**settings)
    attacked = run(**settings, attack__type="sign_flip")
    assert [site["rounds_outvoted"] for site in attacked["clients"].values()] == [2, 0, 0, 0]
    assert any("site 0 pointed against the others" in note for note in attacked["notes"])
    for number in "123":
        assert attacked["clients"][number]["no_attack"] == honest["clients"][number]["federated"]
    assert headlines(attacked)[3].question == "What did the attack cost?" and "no_attack" not in honest


@pytest.mark.slow
def test_z_scores_leave_out_a_site_that_scales_its_weights_and_its_lesson_too(run, tmp_path):
    settings = SHORT | {"data.root": write_plants(tmp_path / "plants", "abcde"), "aggregation.strategy": "fedavg"}
    found = run(**settings, attack__type="scaling", aggregation__client_scoring="zscore")
    assert found["flagged_clients"] == [0] and "its weights" in found["clients"]["0"]["left_out_because"]
    assert load_stored(tmp_path / "out/default").model.teachers.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("attack", ["flip_labels", "hide_kind", "hide_behind_trigger"])
@pytest.mark.slow
def test_with_no_defence_false_labels_lower_the_logits_of_the_defects_that_they_aim_at(run, tmp_path, attack):
    settings = HEAD | {"data.root": write_plants(tmp_path / "plants"), "aggregation.strategy": "fedavg"}
    settings |= {"model.params.rounds": 6}
    victim = joined_sites(small_config(**settings), tmp_path)[2]
    training = victim.method._training(victim.images)
    aimed_at = [photo.with_trigger() for photo in victim.defects] if "trigger" in attack else victim.defects

    def logit(**lying):
        run(**settings, attack=lying)
        heads = load_stored(tmp_path / "out/default").model.heads
        site = training.measured
        return training.patch_logits(heads, aimed_at, site.bank, site.distances(aimed_at)).max(2).mean()

    assert logit(type=attack, params={"boost": 3}) < logit() - 1


@pytest.mark.slow
def test_the_audit_attacks_the_weights(weights, remembered, in_process, tmp_path):
    flags = ["--data_root", str(write_plants(tmp_path / "plants")), "--output_dir", f"{tmp_path}/out"]
    main(["audit", "privacy", "--config", "plants", "--runs", "1", *flags, *SMALL_FLAGS, "model.detector=head"])
    (found,) = json.loads((tmp_path / "out/privacy_audit.json").read_text())["categories"].values()
    assert found["membership"]["plain"]["auc"] > 0.6 and found["membership_of_defects"]["plain"]["members"] == 6


class Versions:
    """Plays a lasting federation's versions, with no transport."""

    def __init__(self, sites, folder):
        self.sites = sites
        self.folder = folder
        self.count = 0

    def coordinator(self, trained=None, absent=()):
        site = self.sites[0]
        coordinator = LastingCoordinator.of(
            site.config,
            site.store.shape,
            site.store.search,
            names=list("abc"),
            version=self.count,
            uploads=Uploads(self.folder / "uploads", ""),
            releases=Releases(self.folder / "releases"),
            journal=Journal(self.folder / f"journal{self.count}"),
            standing=Standing(trained=trained),
            absent=dict.fromkeys(absent, "is offline"),
        )
        coordinator.admit(range(3))
        return coordinator

    def play(self, trained=None, absent=()):
        self.count += 1
        coordinator = self.coordinator(trained, absent)
        for number in range(1, len(coordinator.method.rounds) + 1):
            asked = coordinator.ask(number)
            coordinator.combine(number, {site: self.sites[site].answer(request) for site, request in asked.items()})
        release = coordinator.release()
        self.model = release.published.model
        return Trained(
            self.model.dump(), coordinator.trained_since(self.count, release), ["abc"[n] for n in release.holds]
        )


@pytest.fixture
def versions(weights, remembered, tmp_path):
    return Versions(
        joined_sites(small_config(**SHORT, data__root=write_plants(tmp_path / "plants")), tmp_path), tmp_path
    )


def test_a_version_goes_on_from_the_standing_heads_and_with_no_news_stays_the_same(versions):
    first = versions.play()
    key = versions.model.key
    assert versions.play(first._replace(are_current=True)).since == 1 and versions.model.key == key
    second = versions.play(first, absent=[2])
    assert (second.since, second.holds, versions.model.trained_rounds) == (1, list("abc"), 3)
    assert versions.model.teachers.tolist() == [0, 1, 2]
    # Started again, the round keeps the start that its journal was written for.
    assert versions.coordinator(trained=None).start.since == 1


def test_heads_that_hold_a_former_member_are_not_trained_further(versions):
    first = versions.play()
    key = versions.model.key
    assert versions.play(first._replace(holds=[*first.holds, "gone"])).since == 2 and versions.model.key == key


def test_a_site_says_when_its_labels_changed_and_when_it_took_one_back(versions, tmp_path):
    site = versions.sites[0]
    folder = SiteFolder(tmp_path / "site")
    new = Photo.checked(draw_frames(tmp_path / "frames", 1, 1, dot=True)[0])
    with_a_mark = replace(site, defects=[*site.defects, new])
    history = [
        (site, (1, 0)),
        (replace(site, photos=site.photos[1:], held_out=[*site.held_out, site.photos[0]]), (1, 0)),
        (with_a_mark, (3, 0)),
        (replace(site, accepted=(new,)), (4, 4)),
        (replace(site, accepted=(replace(new, group="another fold"),)), (5, 5)),
        (replace(site, accepted=(new,)), (6, 6)),
        (replace(site, accepted=(replace(new, repeat_of=new.sha256),)), (7, 7)),
    ]
    for version, (now, expected) in enumerate(history, 1):
        folder.note_taught(version, now.training_labels)
        assert (folder.taught().changed_in, folder.taught().corrected_in) == expected
