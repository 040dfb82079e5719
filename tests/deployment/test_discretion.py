"""Beyond its noise, a private site gives nothing away: not by failing, by its timing, or by forgetting its ledger."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import joined_sites, small_config, write_plants
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.core.hashing import file_digest
from fedrobust.data.images import Photo
from fedrobust.deployment import discretion
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.planning.sources import load_site
from fedrobust.privacy.ledger import Ledger, LedgerEntry, Refusal, Release
from fedrobust.updates.messages import Request


@pytest.fixture
def clock(monkeypatch):
    """A time that moves only when a test or a sleep moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(discretion, "time", clock)
    return clock


@pytest.mark.parametrize(("work", "reply"), [(0, 10), (9.9, 10), (10.1, 20), (35, 40)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_reply_or_a_refusal_leaves_at_its_fixed_time(clock, caplog, work, reply, fails):
    config = small_config(differential_privacy={"epsilon": 5, "reply_seconds": 10})
    try:
        with discretion.at_a_fixed_time(config):
            clock.sleep(work)
            if fails:
                raise FedRobustError("no")
    except FedRobustError:
        assert fails
    assert clock.now == pytest.approx(reply) and ("raise differential_privacy" in caplog.text) == (work > 10)


def test_replies_are_held_by_default_and_only_under_privacy(clock):
    with discretion.at_a_fixed_time(small_config()):
        pass
    assert clock.now == 0
    for is_release in (True, False):
        before = clock.now
        with discretion.at_a_fixed_time(small_config(differential_privacy={"epsilon": 5}), is_release):
            pass
        assert clock.now - before >= 1


@pytest.mark.parametrize("statistic", ["moments", "scores"])
def test_an_image_on_which_the_model_fails_adds_nothing_and_stops_nothing(
    make_config, tmp_path, monkeypatch, statistic
):
    site = joined_sites(make_config(differential_privacy={"epsilon": 5}, federated__num_clients=1), tmp_path)[0]
    request = Request(statistic, 1, Whitening(np.eye(384, 16, dtype=np.float32)))
    target = site._good_photos(held_out=statistic == "scores")[0]
    without = replace(
        site, **{name: [p for p in getattr(site, name) if p != target] for name in ("photos", "held_out")}
    )
    expected, grids = without.exact(request), type(site.store).grids

    def failing(store, photos, *given, **options):
        if target in photos:
            raise FloatingPointError("overflow")
        return grids(store, photos, *given, **options)

    monkeypatch.setattr(type(site.store), "grids", failing)
    np.testing.assert_allclose(site.exact(request), expected)
    assert expected.any()


def test_a_real_private_site_leaves_out_a_broken_or_repeated_file_where_a_simulation_stops(run, tmp_path):
    root = write_plants(tmp_path / "plants", "a") / "a"
    (root / "OK/broken.png").write_text("no image")
    Image.open(root / "NG/n0.png").save(root / "OK/again.bmp")
    private = {"data__root": root, "differential_privacy": {"epsilon": 5}}
    (category,) = load_site(small_config(**private), tmp_path)
    assert all(any(name in note for note in category.notes) for name in ("broken.png", "again.bmp"))
    with pytest.raises(FedRobustError, match=r"broken\.png"):
        run(**private)


@pytest.mark.parametrize("entries", ["as written", "of files alone"])
def test_a_photo_that_is_saved_anew_has_still_spent_its_budget(run, tmp_path, entries):
    """An entry of version 0.2 lists files alone. It learns their pixels at the next run that has those files."""
    plants = write_plants(tmp_path / "plants", "a")
    privacy = {"epsilon": 4, "lifetime_epsilon": 5, "ledger_dir": tmp_path / "ledger"}
    private = {"data__root": plants, "differential_privacy": privacy}
    run(**private)
    if entries == "of files alone":
        (path,), files = tmp_path.glob("ledger/*.json"), set(map(file_digest, plants.rglob("*.png")))
        entry = json.loads(path.read_text())
        path.write_text(json.dumps(entry | {"images": sorted(files.intersection(entry["images"]))}))
        with pytest.raises(FedRobustError, match="have spent epsilon 4"):
            run(**private)
    for path in list(plants.rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    with pytest.raises(FedRobustError, match="have spent epsilon 4"):
        run(**private)


def test_a_private_sites_threshold_comes_from_its_own_good_images(run, tmp_path):
    plants = write_plants(tmp_path / "plants")
    run(data__root=plants, data__test_share=0, differential_privacy={"epsilon": 0.5})
    for site in "abc":
        model = load_model(tmp_path / "out/default/sites" / site)
        scores = [found.score for found in model.predict_batch(sorted(plants.glob(f"{site}/OK/*")))]
        assert (
            model.threshold == pytest.approx(max(scores), rel=0.2)
            and np.mean(scores > np.float32(model.threshold)) < 0.2
        )


def test_a_copy_of_a_ledger_has_every_release_so_that_it_can_stand_in_for_it(tmp_path):
    entry, half = (
        LedgerEntry(run="a", site=0, epsilon=1, delta=1e-5, images=["x"]),
        Release(statistic="s", group="g", share=0.5),
    )
    for _ in range(2):
        Ledger(tmp_path / "own").enter(entry, half)
        Ledger(tmp_path / "copy").take_over(tmp_path / "own", [Photo(tmp_path, "x", (1, 1))])
    with pytest.raises(Refusal, match="used up"):
        Ledger(tmp_path / "copy").enter(entry, half)
