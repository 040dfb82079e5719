"""Rounds that follow each other: absence, a restart, the gate, budgets, and the simulated timeline."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL, joined_sites, small_config, write_plants

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.config.files import overridden
from fedrobust.federation.lasting import LastingCoordinator
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.stored_updates import Journal, Releases, Uploads
from fedrobust.plant.gate import try_at_gate
from fedrobust.privacy.ledger import Ledger
from fedrobust.scoring.cached import Scoring
from fedrobust.updates.messages import Request

LESSONS = {"model.detector": "lessons", "aggregation.strategy": "robust"}


@pytest.fixture
def timeline(remembered, weights, tmp_path):
    write_plants(tmp_path / "plants")

    def play(steps, settings=LESSONS, flags=()):
        keys = SMALL | {"data.root": str(tmp_path / "plants"), "training.ray_workers": 0, "timeline": steps} | settings
        (tmp_path / "c.yaml").write_text(json.dumps(overridden({}, keys)))
        main(["timeline", "--config", f"{tmp_path}/c.yaml", "--output_dir", f"{tmp_path}/t", "--overwrite", *flags])
        return flags or json.loads((tmp_path / "t/timeline.json").read_text())["steps"]

    return play


@pytest.mark.slow
def test_a_step_is_a_run_of_the_sites_that_are_in_and_holds_nothing_of_one_that_left(timeline, run, tmp_path):
    steps = timeline([{}, {"offline": "b"}, {"leave": "c"}])
    assert [step["holds"] for step in steps] == [list("abc"), list("abc"), list("ab")]
    assert steps[1]["sites"]["a"]["federated"] == steps[0]["sites"]["a"]["federated"]
    assert [steps[1]["sites"]["b"][key] for key in ("version", "gate")] == [1, None]
    (tmp_path / "plants/c").rename(tmp_path / "c")
    for site in run(data__root=tmp_path / "plants", **LESSONS)["clients"].values():
        name, last = site["name"], steps[2]["sites"][site["name"]]
        assert (
            load_model(tmp_path / "t/sites" / name).model.key
            == load_model(tmp_path / "out/default/sites" / name).model.key
        )
        for arm in ("federated", "local"):
            assert np.divide(*last[arm]["escapes"]) == site[arm]["escape_rate"]
            assert np.divide(*last[arm]["false_alarms"]) == site[arm]["false_alarm_rate"]
    assert "site c leaves" in (tmp_path / "t/report.html").read_text()


@pytest.mark.slow
def test_a_kind_of_defect_teaches_only_where_and_when_it_appears(timeline, tmp_path):
    steps = timeline([{}, {"defects": {"a": "defective"}}])
    assert [[site["gate"]["defects"] for site in step["sites"].values()] for step in steps] == [[0, 0, 0], [4, 0, 0]]
    assert [len(load_model(tmp_path / "t/sites" / name).taught_by) for name in "abc"] == [4, 0, 0]


def test_gates_keep_a_hostile_sites_model_off_the_lines(timeline):
    poison = {"attack.type": "flood"}
    steps = timeline([{}, {"hostile": "c"}], poison)
    assert list(steps[1]["sites"]) == ["a", "b"]
    for name, site in steps[1]["sites"].items():
        assert site["gate"]["objection"] and site["federated"] == steps[0]["sites"][name]["federated"]


@pytest.mark.parametrize(("lifetime", "rounds"), [(None, 1), (200, 2)])
@pytest.mark.slow
def test_private_rounds_stop_spending_on_an_image_at_its_lifetime_budget(timeline, tmp_path, lifetime, rounds):
    privacy = {"epsilon": 100, "ledger_dir": str(tmp_path / "ledger"), "lifetime_epsilon": lifetime}
    steps = timeline([{}, {}, {}], {"differential_privacy": privacy})
    assert [bool(step["sites"]["a"]["gate"]) for step in steps] == [True, rounds > 1, False]
    entries = Ledger(tmp_path / "ledger").entries()
    assert len(entries) == 9 and sum(bool(entry.images) for entry in entries) == 3 * rounds


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"join": "d"}], "step 1: .*site 'd'"),
        ([{"leave": "a"}, {"offline": "a"}], "step 2: a is not in"),
        ([{"defects": {"a": "crack"}}], "at site a, .*'crack'"),
        ([{"hostile": "a"}], "attack.type"),
        ([{"joins": "a"}], "'joins'"),
        ([], "timeline"),
    ],
)
def test_a_timeline_that_cannot_be_played_is_refused_by_its_step(timeline, steps, message):
    with pytest.raises(SystemExit, match=message):
        timeline(steps, flags=["--dry_run"])


@pytest.fixture
def sites(remembered, weights, tmp_path):
    return lambda **keys: joined_sites(small_config(data__root=write_plants(tmp_path / "plants"), **keys), tmp_path)


def play_round(sites, folder, journal, answer):
    first = sites[0]
    places = {"uploads": Uploads(folder, "terms"), "journal": Journal(folder / journal)}
    places |= {"version": 1, "releases": Releases(folder / "releases")}
    coordinator = LastingCoordinator.of(first.config, first.store.shape, first.store.search, names="abc", **places)
    coordinator.admit(range(3))
    for number in range(1, len(coordinator.method.rounds) + 1):
        coordinator.combine(number, {n: answer(sites[n], asked) for n, asked in coordinator.ask(number).items()})
    coordinator.calibrate({n: answer(sites[n], asked) for n, asked in coordinator.ask_scores().items()})
    return coordinator.release()


def test_a_round_that_is_started_again_asks_nobody_and_a_failed_site_is_stood_in_for(sites, tmp_path):
    sites = sites(**LESSONS)
    whole = play_round(sites, tmp_path, "1", lambda site, asked: site.answer(asked))
    again = play_round(sites, tmp_path, "1", None)
    assert again.published.model.key == whole.published.model.key
    assert again.published.threshold == whole.published.threshold

    def b_fails(site, asked):
        return "failed" if site.number == 1 else site.answer(asked)

    without_b = play_round(sites, tmp_path, "2", b_fails)
    assert without_b.published.model.key == whole.published.model.key and without_b.recipients == [0, 2]
    assert Uploads(tmp_path, "terms").of("b") and not Uploads(tmp_path, "other terms").of("b")
    Uploads(tmp_path, "terms").forget("b")
    assert play_round(sites, tmp_path, "3", b_fails).holds == [0, 2]


def test_a_private_site_that_dies_after_paying_does_not_pay_again(sites, monkeypatch):
    site, request = sites(differential_privacy={"epsilon": 5})[0], Request("count", 1, None, 1.0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PrivateSite, "compute", lambda *_: 1 / 0)
        site.answer(request)
    assert np.array_equal(site.answer(request).values, site.answer(request).values)
    assert len(Ledger(site.folder / "ledger").entries()[0].releases) == 1
    with pytest.raises(FedRobustError, match="used up"):
        site.answer(replace(request, round=2))


def test_a_spent_image_enters_no_release(sites):
    site, request = sites(differential_privacy={"epsilon": 5})[0], Request("count", 1, None, 1.0)
    spent = replace(site, spent=frozenset(photo.sha256 for photo in site.photos[:5]))
    assert spent.exact(request) == pytest.approx(replace(site, photos=site.photos[5:]).exact(request))
    assert spent.exact(request) != pytest.approx(site.exact(request))


def test_the_gate_refuses_what_passes_defects_or_rejects_good_parts(sites):
    site = sites(model__detector="lessons")[0]
    line = site.personalize(None)
    same, blind, strict = (
        try_at_gate(site, line, replace(line, threshold=value), site.defects) for value in (line.threshold, 1e9, 0)
    )
    assert not same.objection and same.caught == (4, 4) and same.good == len(site.held_out)
    assert "passes defects" in blind.objection and blind.caught == (4, 0)
    assert "good parts" in strict.objection and strict.rejected[1] == strict.good
    assert not try_at_gate(site, line, replace(line, threshold=1e9), []).objection


def test_the_gate_allows_the_lines_false_alarms_or_those_of_chance_and_not_their_sum(sites):
    site = sites(model__detector="lessons")[0]
    line, count = site.personalize(None), len(site.held_out)
    scores = np.sort(Scoring(site.store).image_scores(line.model, site.held_out))[::-1]
    rejecting = [replace(line, threshold=float(score)) for score in scores]  # none, one, two and so on
    tail = [sum(math.comb(count, k) * 0.05**k * 0.95 ** (count - k) for k in range(n + 1, count + 1)) for n in range(9)]
    by_chance = next(n for n, chance in enumerate(tail) if chance <= 0.01)
    assert 0 < by_chance < count - 1
    for before, after in itertools.product(range(count), repeat=2):
        found = try_at_gate(site, rejecting[before], rejecting[after], [])
        assert found.rejected == (before, after) and bool(found.objection) == (after > before and after > by_chance)


def test_a_site_with_no_threshold_is_not_shown_as_free_of_false_alarms(timeline, tmp_path):
    for path in sorted(tmp_path.glob("plants/c/OK/*"))[7:]:
        path.unlink()
    (step,) = timeline([{}], LESSONS | {"model.lessons_only": True})
    assert load_model(tmp_path / "t/sites/c").threshold is None
    assert step["sites"]["c"]["federated"]["false_alarms"] == [0, 0]
    assert step["sites"]["a"]["federated"]["false_alarms"][1] > 0
