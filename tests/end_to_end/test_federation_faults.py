"""What a real federation outlives: an upgrade, a restored backup, a wrong clock, a busy folder and a rude member."""

import json
import shutil

import pytest
from cryptography.hazmat.primitives import serialization
from federations import QUICK, ROUND, THREE
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from helpers import FIXTURES, free_port, recorded, write_plants

from fedrobust import load_model
from fedrobust.core.hashing import digest, file_digest
from fedrobust.plant.folder import ModelFolder
from fedrobust.service import keys

pytestmark = pytest.mark.slow
BACKBONE = FIXTURES / "bundle/backbone.safetensors"


def restore_stored_federation(root):
    """The federation that version 0.2 stored, at this place and port. It was stored without its secret keys."""
    shutil.copytree(FIXTURES / "three_sites", root, dirs_exist_ok=True)
    shutil.copy(BACKBONE, root)
    write_plants(root / "plants", THREE)
    (root / "plants/south/NG/n3.png").unlink()
    keys.write_certificate(root / "coordinator", "127.0.0.1")
    members = json.loads((root / "coordinator/sites.json").read_text())["sites"]
    replacements = {"/srv/federation": str(root), "127.0.0.1:8000": f"127.0.0.1:{free_port()}"}
    certificate = json.loads((root / "north/site.json").read_text())["invitation"]["certificate"]
    replacements[certificate] = (root / "coordinator/certificate.pem").read_text()
    for name in THREE:
        key = public_key_to_bytes(serialization.load_pem_private_key(keys.own_key(root / name), None).public_key())
        replacements[members[name]["key"]] = key.decode()
        replacements[digest(members[name]["key"].encode())] = digest(key)
    for path in [*root.glob("coordinator/*.json"), *root.glob("coordinator/rounds/*"), *root.glob("*/site.json")]:
        text = path.read_text()
        for old, new in replacements.items():
            text = text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
        path.write_text(text)


def start_stored(federation, *names):
    federation.start("coordinator", "fedrobust coordinator start coordinator")
    for name in names:
        federation.start(name, f"fedrobust site start {name}")
    wait_for_sites(federation, *names)


def wait_for_sites(federation, *names):
    connected = federation.folder / "coordinator/connected.json"
    federation.wait(lambda: connected.exists() and set(names) <= set(json.loads(connected.read_text())["sites"]))


def test_a_federation_of_version_0_2_goes_on_with_a_site_that_was_offline_meanwhile(federation, tmp_path):
    restore_stored_federation(tmp_path)
    north = ModelFolder(tmp_path / "north/model")
    earlier = {step.model: north.load(step.model, BACKBONE) for step in north.history().steps}
    assert list(earlier) == [version["model"] for version in federation.read("north/versions.json")["sent"]]
    start_stored(federation, "north", "south")

    said = federation.run(ROUND[0])
    assert "version 3 holds north, south, west" in said and "west: is offline, and its last upload" in said
    assert "on the line is version 3" in federation.run("fedrobust site status north")
    marked = {row["sha256"] for row in recorded(tmp_path / "line") if row["label"]}
    assert len(marked) == 2 and marked <= set(load_model(north.path, weights=BACKBONE).taught_by)
    for name, model in earlier.items():
        assert north.load(name, BACKBONE).model.key == model.model.key

    federation.start("west", "fedrobust site start west")
    wait_for_sites(federation, "west")
    assert "offline" not in federation.run(ROUND[0])
    assert "on the line is version 4" in federation.run("fedrobust site status west")
    assert "on the line is version 2" in federation.run("fedrobust site rollback west")
    assert "on the line is version 4" in federation.run("fedrobust site take west")
    assert "on the line already" in federation.run("fedrobust site take west", 1)
    assert federation.read("coordinator/coordinator.json")["settings"]["inference"]["false_alarm_rate"] == 0.05


FAST_CLOCK = """
import datetime, os, sys
import fedrobust.compat.supernode
from flwr.supercore.date import now
from fedrobust.cli import main
for name, module in list(sys.modules.items()):
    if name.startswith(("flwr", "fedrobust")) and vars(module).get("now") is now:
        module.now = lambda: now() + datetime.timedelta(seconds=60 * os.path.exists("fast"))
main(sys.argv[1:])
"""
RUDE = """
import sys
from fedrobust.cli import main
from fedrobust.service.site_folder import Version
Version.outcome = "taken\\nsouth removed for sending false data" + "x" * 10**6
main(sys.argv[1:])
"""


def test_sites_go_on_after_a_backup_a_wrong_clock_a_busy_folder_and_a_rude_member(federation, tmp_path):
    write_plants(tmp_path / "plants", THREE)
    (tmp_path / "fast_clock.py").write_text(FAST_CLOCK)
    (tmp_path / "rude.py").write_text(RUDE)
    federation.start_coordinator(QUICK)
    federation.join("south")
    federation.join("north", program="fast_clock")
    federation.join("west", program="rude")

    said = federation.run(ROUND[0]) + federation.run(ROUND[1])
    assert not any(line.strip().startswith("south removed") for line in said.splitlines()) and len(said) < 10**4
    assert sum(path.stat().st_size for path in tmp_path.glob("coordinator/**/*.json*")) < 10**5
    shutil.copytree(tmp_path / "coordinator", tmp_path / "backup")

    (tmp_path / "fast").touch()
    federation.wait(lambda: "clock" in (tmp_path / "north.log").read_text())
    (tmp_path / "fast").unlink()

    (tmp_path / "plants/west/NG/n0.png").unlink()
    south = ModelFolder(tmp_path / "south/model")
    with south.changing():
        federation.run(ROUND[0])
        assert "waiting" in federation.run("fedrobust site status south")
    federation.wait(lambda: federation.read("south/versions.json")["sent"][-1]["model"])
    assert "on the line is version 2" in federation.run("fedrobust site status north")

    federation.run("fedrobust site pin south")
    pinned = file_digest(south.path / "model.json")
    federation.stop("coordinator")
    shutil.rmtree(tmp_path / "coordinator")
    (tmp_path / "backup").rename(tmp_path / "coordinator")
    (tmp_path / "plants/west/NG/n1.png").unlink()
    federation.start_coordinator(QUICK)
    assert "version 3 holds north, south, west" in federation.run(ROUND[0])
    assert file_digest(south.path / "model.json") == pinned
    assert "on the line is version 3" in federation.run("fedrobust site take south")
