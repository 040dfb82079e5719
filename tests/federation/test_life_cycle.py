"""Sites and their coordinator, called directly."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import joined_sites

from fedrobust import FedRobustError, load_model
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.opening import open_site
from fedrobust.methods.gaussian.model import Whitening


def federate(sites, config):
    coordinator = Coordinator.of(config, sites[0].store.shape, sites[0].store.search)
    coordinator.admit(site.number for site in sites)
    for n in range(1, len(coordinator.method.rounds) + 1):
        coordinator.combine(n, {number: sites[number].answer(asked) for number, asked in coordinator.ask(n).items()})
    coordinator.calibrate({number: sites[number].answer(asked) for number, asked in coordinator.ask_scores().items()})
    return coordinator


@pytest.mark.parametrize("changes", [{"aggregation__strategy": "robust"}, {"model__detector": "gaussian"}])
def test_with_no_flower_it_gives_what_a_simulation_measures_and_saves(run, make_config, tmp_path, changes):
    changes = changes | {"aggregation__keep_own_bank": True}
    measured, sites = run(**changes)["clients"]["3"]["federated"], joined_sites(make_config(**changes), tmp_path)
    installed = sites[3].install(federate(sites, make_config(**changes)).publish())
    saved = load_model(tmp_path / "out/plate/sites/3")
    assert installed.model.key == saved.model.key and installed.threshold == saved.threshold == measured["threshold"]


def test_a_removed_site_is_not_asked_and_the_next_model_holds_nothing_of_it(make_config, remembered, tmp_path):
    coordinator = federate(joined_sites(make_config(), tmp_path), make_config())
    assert 2 in coordinator.publish().model.sites
    coordinator.remove(2, "left")
    coordinator.merge()
    assert set(coordinator.publish().model.sites) == set(coordinator.ask(2)) == set(coordinator.ask_scores())
    assert set(coordinator.ask(2)) == {0, 1, 3, 4}


def test_a_site_lasts_in_its_folder_until_it_leaves(make_config, tmp_path):
    site, other, *_ = joined_sites(make_config(differential_privacy={"epsilon": 5}), tmp_path)
    assert open_site(tmp_path, "job", 0) == site
    site.leave()
    assert not site.folder.exists() and open_site(tmp_path, "job", 1) == other
    with pytest.raises(FedRobustError, match="is not there"):
        open_site(tmp_path, "job", 0)


def test_a_site_is_tested_on_the_model_that_it_installed(run, monkeypatch):
    from fedrobust.federation.site import Site

    install, blind = Site.install, Whitening(np.zeros((384, 2), np.float32))
    monkeypatch.setattr(Site, "install", lambda s, p: install(s, replace(p, model=blind) if s.number == 1 else p))
    first, second, *_ = (site["federated"] for site in run()["clients"].values())
    assert first["image_auroc"] > 0.9 and (second["image_auroc"], second["escape_rate"]) == (0.5, 1)


def test_a_false_count_behind_a_sum_changes_nothing(make_config, remembered, tmp_path):
    sites = joined_sites(config := make_config(model__detector="gaussian"), tmp_path)
    coordinator = Coordinator.of(config, sites[0].store.shape, sites[0].store.search)
    coordinator.admit(range(5))
    replies = {number: sites[number].answer(asked) for number, asked in coordinator.ask(1).items()}
    coordinator.combine(1, replies | {0: replace(replies[0], images=10**6)})
    assert not coordinator.roster.dropped and coordinator.aggregator.transcript[0].total == 40
