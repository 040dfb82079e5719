"""What the first release wrote must open for ever. Never make tests/fixtures again: add a folder for a new format."""

import json
import pkgutil
import shutil
import tomllib

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from helpers import FIXTURES, LocalGrid, table, write_plants

from fedrobust import FedRobustError, load_model
from fedrobust.classifiers.loading import load_classifier
from fedrobust.cli import main
from fedrobust.config.files import load_config
from fedrobust.core.hashing import digest
from fedrobust.deployment.full_terms import STORED_DEFAULTS, present_defaults
from fedrobust.privacy.ledger import Ledger
from fedrobust.report.audit_record import read_audit
from fedrobust.report.timeline import write_timeline_page
from fedrobust.service.coordinator_folder import CoordinatorFolder
from fedrobust.service.invitation import Invitation
from fedrobust.study.results import read_results

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("folder", EXPECTED["scores"])
def test_a_stored_model_gives_the_score_that_it_gave(folder, weights):
    assert load_model(FIXTURES / folder).predict(FIXTURES / "part.png").score == pytest.approx(
        EXPECTED["scores"][folder], rel=1e-3
    )


@pytest.mark.parametrize(("folder", "expected"), json.loads((FIXTURES / "expected_sites.json").read_text()).items())
def test_a_stored_site_model_scores_as_it_did_and_again_once_saved_anew(folder, expected, tmp_path, monkeypatch):
    """Each has its own bank and an ignore mask. The backbone is ResNet-18's first layer, with random weights."""
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", None)
    weights = None if folder == "bundle" else FIXTURES / "bundle/backbone.safetensors"
    stored = load_model(FIXTURES / folder, weights=weights)
    stored.save(tmp_path, bundle=True)
    for model in (stored, load_model(tmp_path)):
        assert model.predict(FIXTURES / "part.png").score == pytest.approx(expected["score"], rel=1e-4)
        assert model.threshold == expected["threshold"] and model.notes == stored.notes


def test_a_stored_flower_app_runs(weights, remembered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = tomllib.loads((FIXTURES / "app/pyproject.toml").read_text())["tool"]["flwr"]["app"]
    server, client = (pkgutil.resolve_name(app["components"][name]) for name in ("serverapp", "clientapp"))
    write_plants(tmp_path / "plants", "ab")
    grid = LocalGrid(client, 2)
    for context, name in zip(grid.contexts.values(), "ab", strict=True):
        context.run_config = app["config"]
        context.node_config |= {
            "data_root": f"plants/{name}",
            "output_dir": name,
            "config": f"{FIXTURES}/app/config.yaml",
        }
    server(grid, Context(1, 0, {}, RecordDict(), app["config"]))
    assert load_model("outputs/plants").threshold and load_model("b").predict("plants/b/NG/n0.png").is_defective


def test_a_stored_run_can_be_repeated_and_made_again_without_a_site(tmp_path):
    run = FIXTURES / "run/synthetic_plate"
    assert load_config(run / "config.yaml").aggregation.strategy == "robust"
    main(["exclude", "--model", str(run), "--sites", "0", "--output_dir", str(tmp_path)])
    before, after = load_model(run).shared, load_model(tmp_path / "sites/1").shared
    assert np.array_equal(after.rows, before.rows[before.sites != 0])


def test_a_stored_study_and_audit_make_their_report(tmp_path):
    main(["report", str(FIXTURES / "study"), "--audits", str(FIXTURES / "audit"), "--output_dir", str(tmp_path)])
    page, rows = (tmp_path / "report.md").read_text(), table(FIXTURES / "study/results.csv")
    mean = np.mean([float(row["auc_spro_0.3"]) for row in rows if row["strategy"] == "robust"])
    assert f"{mean:.3f}" in page and "## Audit audit: Shifted images" in page and "upper bounds" in page


def test_a_stored_ledger_and_classifier():
    page = json.loads(next((FIXTURES / "ledger").glob("*.json")).read_text())
    assert Ledger(FIXTURES / "ledger").spent(page["images"]) == (50, 1e-5)
    logits = load_classifier(str(FIXTURES / "classifier")).network.eval()(torch.linspace(0, 1, 192).view(1, 3, 8, 8))
    assert logits[0].tolist() == pytest.approx(EXPECTED["logits"], abs=1e-4)


@pytest.mark.parametrize(
    ("folder", "pattern", "read"),
    [
        ("private", "model.json", load_model),
        ("study", "study.json", read_results),
        ("study", "cells/*.json", read_results),
        ("audit", "audit.json", read_audit),
        ("ledger", "*.json", lambda folder: Ledger(folder).spent([])),
        ("classifier", "classifier.json", lambda folder: load_classifier(str(folder))),
    ],
)
def test_a_newer_format_is_refused_by_name(tmp_path, folder, pattern, read):
    copy = shutil.copytree(FIXTURES / folder, tmp_path / folder)
    path = next(copy.glob(pattern))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99, "new": 1}))
    with pytest.raises(FedRobustError, match=f"{path.name}: has format version 99"):
        read(copy)


def test_a_stored_federation_its_invitation_and_its_timeline_open(tmp_path, capsys):
    """The folders lack their private keys. North's model is of format 2, with lessons."""
    shutil.copytree(FIXTURES / "federation", tmp_path, dirs_exist_ok=True)
    for words in (("coordinator", "status", "coordinator"), ("site", "status", "north"), ("site", "sent", "north")):
        main([*words[:2], str(tmp_path / words[2])])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(said in printed for said in ("south offline 1 taken", "on the line is version 1", "float32 [80, 128]"))
    coordinator, invitation = CoordinatorFolder(tmp_path / "coordinator"), Invitation.read(tmp_path / "invitation.json")
    assert coordinator.uploads(coordinator.latest_version().terms).of("north")["rows"].values.shape == (80, 128)
    assert invitation.config({}).detector == "lessons" and coordinator.sites()["west"].token == digest(invitation.token)
    model = load_model(tmp_path / "north/model", weights=FIXTURES / "bundle/backbone.safetensors")
    assert model.predict(FIXTURES / "part.png").score == pytest.approx(0.80671, rel=1e-3)
    write_timeline_page(json.loads((tmp_path / "timeline.json").read_text()), tmp_path)
    assert "Site south" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("folder", "score"),
    [
        ("three_sites/north/model", 0.684465),
        ("three_sites/north/model/previous/b78a06333709", 0.677679),
        ("three_sites/north/model/previous/602b9d86d471", 0.678585),
        ("lesson_run/sites/north", 0.684465),
    ],
)
def test_a_model_with_lessons_of_version_0_2_scores_as_it_did(folder, score):
    model = load_model(FIXTURES / folder, weights=FIXTURES / "bundle/backbone.safetensors")
    assert model.predict(FIXTURES / "part.png").score == pytest.approx(score, rel=1e-4)


def test_a_run_with_lessons_of_version_0_2_is_made_again_without_a_site_as_it_was_then(tmp_path):
    main(["exclude", "--model", str(FIXTURES / "lesson_run"), "--sites", "2", "--output_dir", str(tmp_path)])
    model = load_model(tmp_path / "sites/north", weights=FIXTURES / "bundle/backbone.safetensors")
    assert model.predict(FIXTURES / "part.png").score == pytest.approx(0.663407, rel=1e-4)


def test_every_term_has_a_meaning_in_files_that_lack_it():
    def dotted(settings):
        return {(name, key) for name, section in settings.items() for key in (section if name != "seed" else [""])}

    assert dotted(STORED_DEFAULTS) == dotted(present_defaults())
