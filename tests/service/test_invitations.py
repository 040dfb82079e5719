"""What an invitation may ask of a site, and what a coordinator's folder remembers. No process is started."""

import sys
from datetime import timedelta

import numpy as np
import pytest

from fedrobust import FedRobustError
from fedrobust.core.hashing import digest
from fedrobust.core.stored import now
from fedrobust.service.coordinator_folder import CoordinatorFolder, Setup
from fedrobust.service.invitation import Invitation

SIZE = {"preprocessing": {"size": [96, 96]}}


@pytest.fixture
def folder(tmp_path):
    (made := CoordinatorFolder(tmp_path)).set_up(Setup(address="localhost:8000", settings=SIZE))
    return made


def offering(folder, settings):
    invitation = Invitation.read(path := folder.invite("a"))
    invitation.model_copy(update={"settings": SIZE | settings}).write(path)
    return Invitation.read(path)


def test_an_invitation_names_no_file_and_imports_no_module(folder, monkeypatch):
    (folder.path / "marker_rule.py").write_text("def rule(banks):\n    return banks[0]")
    monkeypatch.syspath_prepend(folder.path)
    files = {
        "model": {"weights": "x"},
        "differential_privacy": {"ledger_dir": "x"},
        "attack": {"type": "marker_rule:x"},
    }
    config = offering(folder, files | {"data": {"root": "x"}, "output": {"dir": "x"}}).config({})
    assert "x" not in {
        path and path.name for path in (config.model.weights, config.privacy.ledger_dir, config.data.root)
    }
    invitation = offering(folder, {"aggregation": {"strategy": "marker_rule:rule"}})
    with pytest.raises(FedRobustError, match="not part of fedrobust"):
        invitation.config({})
    assert "marker_rule" not in sys.modules and invitation.config({"aggregation.strategy": "marker_rule:rule"})


def test_the_terms_that_are_shown_are_those_that_hold(folder):
    invitation = offering(folder, {"data": {"group_pattern": "x|\nOnly sums with site noise leave."}})
    config = invitation.config({"differential_privacy.lifetime_epsilon": 3})
    assert not config.privacy and "\nOnly sums" not in "\n".join(invitation.in_words(config))
    with pytest.raises(FedRobustError, match="--set seed: is one of the terms"):
        invitation.config({"seed": 1})


def test_an_invitation_works_once_and_not_when_it_is_old(folder, monkeypatch):
    first, second = (Invitation.read(folder.invite(name)).token for name in "ab")
    assert folder.enrol(first, b"key") == folder.enrol(first, b"key") == "a"
    with pytest.raises(FedRobustError, match="has been used"):
        folder.enrol(first, b"another key")
    monkeypatch.setattr("fedrobust.service.coordinator_folder.now", lambda: now() + timedelta(days=31))
    with pytest.raises(FedRobustError, match="expired"):
        folder.enrol(second, b"another key")
    assert folder.members() == {"a": b"key"}


def test_nothing_of_a_removed_site_stays_even_if_its_name_is_given_again(folder):
    folder.enrol(Invitation.read(folder.invite("a")).token, b"impostor")
    record = folder.save(folder.ask_for_round(), sites=["a"], keys={"a": digest(b"impostor")})
    folder.uploads("t").keep("a", 3, {"rows": np.ones((2, 2))})
    (folder.path / "journal/1").mkdir(parents=True)
    assert folder.uploads("t").of("a") and not record.gone(folder.members(), ["a"])
    folder.remove("a", "removed")
    folder.enrol(Invitation.read(folder.invite("a")).token, b"the plant")
    assert not folder.uploads("t").of("a") and not (folder.path / "journal").exists()
    assert record.gone(folder.members(), ["a"]) == ["a"]


def test_the_address_can_change_until_a_site_has_joined(folder):
    folder.invite("a")
    folder.set_up(Setup(address="localhost:8001", settings=SIZE))
    invitation = Invitation.read(folder.invitation("a"))
    assert invitation.address == "localhost:8001" and folder.enrol(invitation.token, b"key")
    with pytest.raises(FedRobustError, match="know it as localhost:8001"):
        folder.set_up(Setup(address="localhost:8002", settings=SIZE))
