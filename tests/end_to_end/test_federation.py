"""A federation that keeps running, as real processes on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from federations import JOIN, QUICK, ROUND, THREE
from flwr.app import Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import generate_key_pairs, private_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from helpers import wait_for, write_plants

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.compat.supernode import Refused, SuperNode, node_id
from fedrobust.core.hashing import file_digest
from fedrobust.data.images import Photo
from fedrobust.data.synthetic import draw_part
from fedrobust.detector.storage import model_version
from fedrobust.privacy.ledger import Ledger, booked

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _plants(tmp_path):
    write_plants(tmp_path / "plants", THREE)


def add_good_parts(folder, count, seed):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        draw_part(rng, 0, None)[0].resize((96, 96)).save(folder / f"new{seed}_{number}.png")


def assert_records_match(federation, names, lost=0):
    """Field by field and hash by hash. A kill can lose a message that a site had written down."""
    for name in names:
        sent, received = (
            Counter((entry.reply_to, tuple(entry.fields)) for entry in side)
            for side in (federation.sent(name), federation.received(name))
        )
        assert len(received) > 4 and not received - sent and (sent - received).total() <= lost, name


def test_plants_join_serve_and_leave_as_the_timeline_has_it(federation, tmp_path, remembered):
    federation.start_coordinator(QUICK)
    shutil.copy(tmp_path / "coordinator/invitations/north.json", tmp_path / "copy.json")
    shown = federation.run(JOIN[0].removesuffix(" --accept"), 1)
    assert "no privacy guarantee" in shown and "--accept" in shown and not federation.sent("north")
    federation.join(*THREE)
    assert "version 1 holds north, south, west" in federation.run(ROUND[0])
    assert federation.run(ROUND[1]).count(" connected ") == 3
    previewed = [line for line in shown.splitlines() if "SHA-256" in line]
    assert len(previewed) == 1 and set(previewed) <= set(federation.run("fedrobust site sent north").splitlines())

    addresses, image = {name: federation.serve(name) for name in THREE}, tmp_path / "plants/north/NG/n0.png"
    for name, address in addresses.items():
        answer = federation.ask(address, "/predict", image.read_bytes())
        assert answer["score"] == pytest.approx(load_model(tmp_path / name / "model").predict(image).score)
    for name in THREE[1:]:
        federation.stop(f"{name}_line")

    used = "fedrobust site start thief --invitation copy.json --data_root plants/north --accept"
    assert "invitation has been used" in federation.run(used, 1)
    assert_only_members_are_answered(federation, tmp_path)

    add_good_parts(tmp_path / "plants/east/OK", 20, 9)
    federation.run("fedrobust coordinator invite coordinator east")
    federation.join("east")
    federation.stop("west")
    federation.run("fedrobust coordinator invite coordinator other")
    assert "is not for west" in federation.run(
        "fedrobust site start west --invitation coordinator/invitations/other.json", 1
    )
    federation.freeze("south", signal.SIGSTOP)  # so that the round is sure to be open when both are killed
    asking = subprocess.Popen([sys.executable, "-m", *ROUND[0].split()], cwd=tmp_path, stderr=subprocess.PIPE)
    federation.wait(lambda: any("round 2" in entry.kind for entry in federation.received("north")))
    federation.stop("coordinator", kill=True)
    federation.stop("south", kill=True)
    assert b"goes on at its next start" in asking.communicate(timeout=60)[1] and asking.returncode == 1
    federation.start_coordinator(QUICK)
    federation.start("south", "fedrobust site start south")
    said = federation.run(ROUND[0])
    assert "version 2 holds east, north, south, west" in said and "west: is offline, and its last upload" in said

    federation.run("fedrobust site leave west")
    assert "still holds west" in federation.run(ROUND[1]) and not (tmp_path / "coordinator/model").exists()
    assert "version 3 holds east, north, south\n" in federation.run(ROUND[0])
    assert "needs a new invitation" in federation.run("fedrobust site start west", 1)
    assert_records_match(federation, ["east", "north", "south", "west"], lost=1)
    version = model_version(tmp_path / "north/model")
    federation.wait(lambda: version in str(federation.ask(addresses["north"], "/predict", image.read_bytes())))

    steps = "timeline=[{}, {join: east, offline: west}, {leave: west}]"
    settings = [steps, "training.ray_workers=0", *(f"{key}={value}" for key, value in QUICK.items())]
    places = ["--data_root", f"{tmp_path}/plants", "--output_dir", f"{tmp_path}/simulated"]
    main(["timeline", "--config", "recommended", *places, "--set", *settings])
    simulated = federation.read("simulated/timeline.json")["steps"]
    for name in ("east", *THREE):
        ours, expected = (load_model(tmp_path / folder) for folder in (f"{name}/model", f"simulated/sites/{name}"))
        assert ours.threshold == pytest.approx(expected.threshold, rel=1e-4)
        for key, array in expected.model.dump().items():
            np.testing.assert_allclose(ours.model.dump()[key], array, atol=1e-4)
        gates = {v["number"]: v["gate"] for v in federation.read(f"{name}/versions.json")["sent"] if v["gate"]}
        assert gates == {s["step"]: gate for s in simulated if (gate := s["sites"].get(name, {}).get("gate"))}

    assert "on the line is version 2" in federation.run("fedrobust site rollback north")
    federation.run("fedrobust coordinator remove coordinator east")
    assert federation.processes.pop("east").wait(60) == 1 and "was removed" in (tmp_path / "east.log").read_text()
    federation.stop("coordinator")
    federation.start_coordinator(QUICK | {"aggregation.global_bank_size": 399})
    before = len(federation.sent("north"))
    assert "north failed: refuses this run" in federation.run(ROUND[0], 1)
    assert [field.name for entry in federation.sent("north")[before:] for field in entry.fields] == ["error"]


def assert_only_members_are_answered(federation, folder):
    invitation = federation.read("copy.json")
    address, certificate = invitation["address"], invitation["certificate"]
    with pytest.raises(Refused, match="key is not a member's"):
        SuperNode(address, certificate, private_key_to_bytes(generate_key_pairs()[0])).serve(None)
    with httpx.Client(verify=ssl.create_default_context(cadata=certificate), trust_env=False) as client:
        for path in ("control/start-run", "runtime/push-messages"):
            headers = {"content-type": "application/protobuf"}
            assert client.post(f"https://{address}/v1/{path}", content=b"", headers=headers).status_code == 404
    north = SuperNode(address, certificate, (folder / "north/key.pem").read_bytes())
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    order = message_to_proto(Message(RecordDict(), 5, "query.prepare"))
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        north._client.PushMessages(
            PushMessagesRequest(node=Node(node_id=node_id(north.public_key)), messages_list=[order])
        )


@pytest.mark.parametrize("noise", ["site", "shared"])
def test_kills_in_a_private_round_spend_nothing_twice_and_an_update_spends_on_new_images(federation, tmp_path, noise):
    """With lessons, whose many private rounds leave time for a kill between two of them."""
    shared = {"model.detector": "lessons", "differential_privacy.noise": noise, "federated.num_clients": 3}
    shared |= {"aggregation.strategy": "robust" if noise == "site" else "federated_coreset"}
    federation.start_coordinator(QUICK | {"differential_privacy.epsilon": 50} | shared)
    federation.join(*THREE, flags=" --set differential_privacy.reply_seconds=0.5")
    asking = subprocess.Popen([sys.executable, "-m", *ROUND[0].split()], cwd=tmp_path)
    federation.wait(lambda: len(federation.sent("south")) >= 4)
    federation.stop("south", kill=True)
    federation.start("south", "fedrobust site start south")
    federation.wait((tmp_path / "coordinator/journal/1/4.npz").exists)
    federation.stop("coordinator", kill=True)
    assert asking.wait(60) == 1
    federation.start_coordinator(QUICK | {"differential_privacy.epsilon": 50} | shared)
    said = federation.run(ROUND[0])
    assert "version 1 holds north, south, west" in said and said.count("stays at the site") == 3
    assert_records_match(federation, THREE, lost=2)

    ledger = Ledger(Path(os.environ["XDG_STATE_HOME"]) / "fedrobust/ledger")
    entries = ledger.entries()
    assert len(entries) == 3
    for entry in entries:
        for group in ("bank", "defective"):
            assert sum(release.share for release in entry.releases if release.group == group) == pytest.approx(1)
    for name in THREE:
        sent = federation.sent(name)
        assert not sent[-1].fields and "receipt" in sent[-1].kind
        if noise == "site":  # whatever was asked again got the same noise
            assert len({field.sha256 for entry in sent[1:] for field in entry.fields}) == len(entries[0].releases)

    if noise == "site":
        add_good_parts(tmp_path / "plants/north/OK", 6, 5)
        assert "goes only to sites that have none" in federation.run(ROUND[0])
        later = {image for entry in ledger.entries() if entry.run.endswith("_2") for image in entry.images}
        new = [Photo.checked(path) for path in tmp_path.glob("plants/north/OK/new*")]
        assert later and later <= set(booked(new, by_group=False))
        assert ledger.spent(list(map(file_digest, tmp_path.glob("plants/*/*/*.png")))) == (50, 1e-5)


def test_the_private_lesson_is_summed_securely_while_a_site_is_away(federation, tmp_path):
    privacy = {"epsilon": 50, "noise": "shared", "dropouts": 1}
    terms = {f"differential_privacy.{key}": value for key, value in privacy.items()}
    federation.start_coordinator(QUICK | terms | {"federated.num_clients": 3, "federated.round_timeout": 30})
    federation.join(*THREE, flags=" --set differential_privacy.reply_seconds=0.5")
    federation.stop("west", kill=True)
    assert "version 1 was made, but west failed" in federation.run(ROUND[0], code=1)
    held = re.search(r"now holds about (\d+)", (tmp_path / "coordinator.log").read_text())
    defects = [path for name in ("north", "south") for path in tmp_path.glob(f"plants/{name}/NG/*")]
    assert abs(int(held[1]) - len(defects)) <= 4
    ledger = Ledger(Path(os.environ["XDG_STATE_HOME"]) / "fedrobust/ledger")
    assert ledger.spent(list(map(file_digest, defects))) == (50, 1e-5)
    assert ledger.spent(list(map(file_digest, tmp_path.glob("plants/*/OK/*"))))[0] == 0


MARKER_APP = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
import time
app = ServerApp()

@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.2)
    (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[0], "query")])
    Path({answer!r}).write_text(reply.error.reason if reply.has_error() else "ran")
"""
MARKER_PROJECT = """
[project]
name = "marker"
version = "1.0.0"
description = ""
license = "Apache-2.0"
dependencies = []
[tool.flwr.app]
publisher = "test"
[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"
"""


def test_an_app_sent_through_flowers_own_superlink_is_not_run(federation, tmp_path, monkeypatch):
    """The test's SuperLink stands for a coordinator that was taken over: it has the key, and runs any app."""
    federation.start_coordinator(QUICK)
    federation.join("north")
    federation.stop("north"), federation.stop("coordinator")
    (app := tmp_path / "app").mkdir()
    (app / "pyproject.toml").write_text(MARKER_PROJECT)
    (app / "server.py").write_text(MARKER_APP.format(answer=str(tmp_path / "answer")))
    (app / "client.py").write_text(f"app = open({str(tmp_path / 'marker')!r}, 'w').close()")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    port, pem = federation.ports["8000"], str(tmp_path / "coordinator/certificate.pem")
    (tmp_path / "flwr").mkdir(exist_ok=True)
    (tmp_path / "flwr/config.toml").write_text(
        f'[superlink.x]\naddress = "127.0.0.1:{port}"\nroot-certificates = "{pem}"'
    )
    tls = ["--ssl-ca-certfile", pem, "--ssl-certfile", pem, "--ssl-keyfile", str(tmp_path / "coordinator/key.pem")]

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(port)))

    key = serialization.load_pem_private_key((tmp_path / "north/key.pem").read_bytes(), None).public_key()
    (tmp_path / "north.pub").write_bytes(
        key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    )
    with subprocess.Popen(
        ["flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth", *tls]
    ) as link:
        try:
            wait_for(listening, federation.logs)
            subprocess.run(["flwr", "supernode", "register", tmp_path / "north.pub", "x"], check=True, timeout=120)
            federation.start("north", "fedrobust site start north")
            subprocess.run(["flwr", "run", app, "x", "--stream"], check=True, timeout=240)
        finally:
            link.terminate()
    assert "refuses this run" in (tmp_path / "answer").read_text() and not (tmp_path / "marker").exists()


def test_cracks_marked_at_other_plants_are_caught_at_one_that_has_seen_none(federation, shared, tmp_path):
    """KolektorSDD, by physical item. No plant has a defective image, and the test's cracks are of other items."""
    shutil.rmtree(tmp_path / "plants")
    data, item = shared / "data/inspection/commutator", lambda path: int(path.name[3:5])
    items = sorted({item(path) for path in data.glob("train/good/*")})[:21]
    for path in (path for path in data.glob("train/good/*") if item(path) in items):
        (folder := tmp_path / "plants" / THREE[items.index(item(path)) % 3] / "OK").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    cracks, good = (sorted(data.glob(f"test/{kind}/*")) for kind in ("crack", "good"))
    federation.start_coordinator({"data.group_pattern": "kos[0-9]+"})
    federation.join(*THREE)
    federation.run(ROUND[0])
    north, south, west = map(federation.serve, THREE)

    def decide(line, path):
        return federation.ask(line, f"/predict?source={path.name}", path.read_bytes(), "image/jpeg")

    def mistakes():
        others = [path for path in cracks if item(path) not in items]
        return [
            [sum(decide(south, path)["decision"] == wrong for path in paths), len(paths)]
            for paths, wrong in ((others, "good"), (good, "defective"))
        ]

    before, old = mistakes(), model_version(tmp_path / "south/model")
    teachers = {"north": (north, items[::3]), "west": (west, items[2::3])}
    missed = [
        (name, path, decided["id"])
        for name, (line, own) in teachers.items()
        for path in cracks
        if item(path) in own and (decided := decide(line, path))["decision"] == "good"
    ]
    started = time.monotonic()
    for teacher, path, number in missed:
        federation.run(f"fedrobust feedback mark {number} wrong --output_dir lines/{teacher} --image {path}")
    federation.run(ROUND[0])
    federation.wait(lambda: old not in str(federation.ask(south, "/health")))
    seconds, after = time.monotonic() - started, mistakes()
    print(
        json.dumps(
            {
                "escapes and false alarms before": before,
                "after": after,
                "marked": len(missed),
                "seconds": round(seconds),
            }
        )
    )
    assert before[0][0] >= 2, "south must miss some cracks, or there is nothing to learn"
    assert after[0][0] <= before[0][0] / 3
    assert after[1][0] <= max(before[1][0], 0.1 * len(good))
