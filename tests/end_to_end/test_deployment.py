"""A real SuperLink and SuperNodes on loopback, with TLS and node authentication, as in docs/deployment.md."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from helpers import SMALL, SMALL_FLAGS, LocalGrid, doc_commands, free_port, survivors, wait_for, write_plants

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.compat import offline
from fedrobust.config.files import overridden
from fedrobust.data.synthetic import write_parts
from fedrobust.deployment import node, server, terms
from fedrobust.features.cache import ArrayCache
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.models.threshold import NO_THRESHOLD
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.transport import protocol
from fedrobust.updates.messages import Published

ROUND = {"max-rows": 50, "server-round": 1}


@pytest.fixture
def shell(tmp_path, weights):
    """Starts a shell command in `tmp_path`. Afterwards every process that came of one is asked to stop, and must."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home/ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | offline.VARIABLES | {"TEST_MARK": str(tmp_path), "HOME": str(tmp_path / "home")}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "HF_HUB_CACHE": str(weights.parents[3])}
    env.pop("FLWR_HOME", None)

    def start(command, log="log"):
        with (tmp_path / log).open("a") as file:
            return subprocess.Popen(["bash", "-ec", command], cwd=tmp_path, env=env, stdout=file, stderr=file)

    yield start
    assert not survivors(str(tmp_path), 30, ask=True)


def write_sites(root, layout, names):
    """Returns the settings that a simulation of them needs."""
    if layout == "plants":
        write_plants(root, names)
        return {}
    for seed, name in enumerate(names):
        write_parts(root / name / "plate", seed, [0] * (15 + seed), [0] * 6)
    return {"federated.partitioning": "folders"}


def assert_as_simulated(simulated, out, deployed, images):
    """Each site has the simulation's model, threshold and verdict."""
    for site in simulated["clients"].values():
        (folder,), home = out.glob(f"*/sites/{site['name']}"), deployed / site["name"]
        ours, expected = load_model(home), load_model(folder)
        for name, array in expected.model.dump().items():
            np.testing.assert_allclose(np.abs(ours.model.dump()[name]), np.abs(array), atol=1e-4)
        for field in ("category", "kind", "trained_on", "threshold_note", "frame_size", "private"):
            assert getattr(ours, field) == getattr(expected, field)
        assert ours.threshold == pytest.approx(expected.threshold, rel=1e-4)
        assert ours.threshold == pytest.approx(site["federated"]["threshold"], rel=1e-4)
        image = next(images.rglob("*.png"))
        assert ours.predict(image).score == pytest.approx(expected.predict(image).score, rel=1e-4)
        found = json.loads((home / "verdict.json").read_text())
        assert site["verdict"] and (found["site"], found["verdict"]) == (site["name"], site["verdict"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plants", "mvtec"])
def test_the_guide_gives_the_simulations_models_and_refuses_an_unknown_node(shell, run, tmp_path, layout):
    if not all(map(shutil.which, ("openssl", "ssh-keygen"))):
        pytest.skip("needs openssl and ssh-keygen")
    settings = write_sites(tmp_path / "plants", layout, ["north", "south"])
    ports = {port: str(free_port()) for port in ("8000", "9094", "9095")}
    steps = doc_commands("deployment")
    for old, new in ports.items():
        steps = [step.replace(old, new) for step in steps]
    app, keys, link, register, nodes, start = steps[:6]
    main([*shlex.split(app)[1:], *SMALL_FLAGS, *map("=".join, settings.items()), "--output_dir", str(tmp_path / "app")])

    def logs():
        return "\n".join(path.read_text()[-3000:] for path in tmp_path.glob("*log"))

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(ports["8000"])))

    assert shell(keys).wait(60) == 0, logs()
    shell(link, "link.log")
    wait_for(listening, logs)
    assert shell(register).wait(120) == 0, logs()
    north, south = (command for command in nodes.replace("\\\n", "").splitlines() if command.startswith("flower-"))
    stranger = south.replace("keys/south", "keys/stranger").replace(ports["9095"], str(free_port()))
    refused = shell(f"ssh-keygen -q -t ecdsa -b 384 -N '' -f keys/stranger; {stranger}", "stranger.log")
    shell(north, "north.log"), shell(south, "south.log")
    assert shell(start).wait(400) == 0 and (tmp_path / "models/south/verdict.txt").exists(), logs()
    assert refused.wait(60) != 0 and "Failed to activate SuperNode" in (tmp_path / "stranger.log").read_text(), logs()

    simulated = run(data__root=tmp_path / "plants", aggregation__strategy="robust", **settings)
    assert_as_simulated(simulated, tmp_path / "out", tmp_path / "models", tmp_path / "plants")


@pytest.mark.slow
def test_flwr_run_simulates_the_same_app(shell, run, parts, tmp_path):
    settings = ["federated.num_clients=2", f"data.root={parts}", "data.categories=plate", f"output.dir={tmp_path}/sim"]
    main(["deploy", "--config", "fedavg_iid_config", "--output_dir", str(tmp_path / "app"), *SMALL_FLAGS, *settings])
    assert shell(doc_commands("deployment")[-1].splitlines()[-1]).wait(400) == 0
    assert (tmp_path / "sim/sites/1/verdict.txt").exists(), (tmp_path / "log").read_text()
    run(federated__num_clients=2)
    ours, expected = (load_model(tmp_path / folder).shared.rows for folder in ("sim", "out/plate"))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.fixture
def deployed(weights, remembered, tmp_path):
    """The deployment's apps over an in-process grid. Returns a function that runs them, and gives all replies."""

    def start(settings, second_node=(), layout="plants", app=node.app, out=tmp_path, run_id=1):
        if not (tmp_path / "plants").exists():
            settings = settings | write_sites(tmp_path / "plants", layout, "ab")
        keys = SMALL | {"federated.num_clients": 2, "output.dir": str(out / "server")} | settings
        keys |= {"differential_privacy.reply_seconds": 0} if "differential_privacy.epsilon" in keys else {}
        run_config, grid = {"config": json.dumps(overridden({}, keys))}, LocalGrid(app, 2)
        (tmp_path / "own.yaml").write_text(run_config["config"])
        for context, name in zip(grid.contexts.values(), "ab", strict=True):
            context.run_config, context.run_id = run_config, run_id
            context.node_config |= {"data_root": f"{tmp_path}/plants/{name}", "output_dir": f"{out}/{name}"}
            context.node_config["config"] = str(tmp_path / "own.yaml")
        context.node_config.update(second_node)
        server.app(grid, Context(run_id, 0, {}, RecordDict(), run_config))
        return grid.replies

    return start


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("plants", {"aggregation.strategy": "robust"}),
        ("mvtec", {"aggregation.strategy": "robust", "data.test_part": "final"}),
        ("mvtec", {"federated.num_rounds": 2, "inference.expect_other_sites_parts": True}),
        ("plants", {"model.detector": "gaussian", "aggregation.keep_own_bank": True}),
        ("plants", {"model.detector": "padim", "model.params.features": 4}),
        ("plants", {"model.detector": "lessons", "aggregation.strategy": "robust"}),
        ("mvtec", {"model.detector": "lessons", "model.lessons_only": True, "data.defects_per_site": 2}),
    ],
)
@pytest.mark.slow
def test_each_site_gets_what_the_simulation_measured(deployed, run, docs_package, tmp_path, layout, settings):
    deployed(settings, layout=layout)
    simulated = run(data__root=tmp_path / "plants", **settings | write_sites(tmp_path / "plants", layout, "ab"))
    assert_as_simulated(simulated, tmp_path / "out", tmp_path, tmp_path / "plants")


def test_images_that_arrive_during_a_run_change_neither_model_nor_threshold(deployed, run, tmp_path):
    write_plants(tmp_path / "plants", "ab")
    simulated = run(data__root=tmp_path / "plants")["clients"]["0"]

    def busy_camera(message, context):
        if message.metadata.message_type == "evaluate":
            write_parts(tmp_path / "new", 9, [0] * 30, [])
            shutil.copytree(tmp_path / "new/train/good", tmp_path / "plants/a/OK/new", dirs_exist_ok=True)
        return node.app(message, context)

    deployed({}, app=busy_camera)
    ours, expected = load_model(tmp_path / "a"), load_model(tmp_path / "out/default/sites/a")
    assert ours.trained_on == expected.trained_on and ours.threshold == simulated["federated"]["threshold"]


@pytest.mark.parametrize("code", [0, 2])
def test_a_dropped_site_is_sent_nothing_more_and_the_others_finish(deployed, tmp_path, code):
    sent = []

    def second_fails(message, context):
        if context.node_config["partition-id"] == 1:
            sent.append(message.metadata.message_type)
            if sent[-1] == "train":
                return Message(Error(code, "Unknown"), reply_to=message)
        return node.app(message, context)

    deployed({"federated.min_clients": 1}, app=second_fails)
    assert sent == ["query", "query.prepare", "train"] and load_model(tmp_path / "a").threshold


def test_private_sites_get_their_verdicts_and_send_nothing_of_them(deployed, tmp_path):
    replies = deployed({"differential_privacy.epsilon": 50, "aggregation.keep_own_bank": True})
    assert [len(reply.content) for reply in replies if "." in reply.metadata.message_type] == [0] * 4
    shared, own = load_model(tmp_path / "server"), load_model(tmp_path / "b")
    assert "keep it at the site" in str(own.notes)
    assert own.own and own.trained_on and not (shared.own or shared.trained_on or shared.frame_size)
    assert (tmp_path / "b/verdict.txt").read_text().startswith("b: cannot tell") and not (
        tmp_path / "b/.fedrobust-partial"
    ).exists()


def test_a_sites_ledger_outlasts_its_output_folder_and_takes_over_the_first_releases(deployed, tmp_path):
    private, lasting = {"differential_privacy.epsilon": 50}, Path(os.environ["XDG_STATE_HOME"]) / "fedrobust/ledger"
    deployed(private)
    with pytest.raises(FedRobustError, match="not every site is ready"):
        deployed(private, out=tmp_path / "second", run_id=2)
    shutil.move(lasting, tmp_path / "third/b/ledger")  # where the first release would have left it
    for beside_images in tmp_path.glob("plants/*/.fedrobust-ledger"):
        shutil.rmtree(beside_images)
    for out in ("third", "fourth"):
        with pytest.raises(FedRobustError, match=r"not every site is ready: .*site 1"):
            deployed(private, out=tmp_path / out, run_id=3)
    for beside_images in tmp_path.glob("plants/*/.fedrobust-ledger"):
        shutil.rmtree(beside_images)
    deployed(private, out=tmp_path / "fifth", run_id=4)


def test_a_sites_ledger_outlasts_its_home_folder(deployed, tmp_path, monkeypatch):
    private = {"differential_privacy.epsilon": 50}
    deployed(private)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    with pytest.raises(FedRobustError, match="not every site is ready"):
        deployed(private, out=tmp_path / "second", run_id=2)


def test_a_node_with_no_config_of_its_own_takes_none_from_the_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"partition-id": 0, "data_root": "plant", "output_dir": "out"}
    context = Context(1, 5, given, RecordDict(), {"config": "seed: 1"})
    with pytest.raises(FedRobustError, match="needs config"):
        node._config(context)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/config.yaml").write_text("seed: 2")
    assert node._config(context).seed == 2


def test_only_a_site_that_chose_to_sends_the_counts_of_its_verdict(deployed, tmp_path):
    deployed({}, {"share_verdict": True})
    together, own = (json.loads((tmp_path / name / "verdict.json").read_text()) for name in ("server", "b"))
    assert together["sites"] == [1] and together["verdict"] == own["verdict"]
    with pytest.raises(FedRobustError, match="ready: site 1"):
        deployed({"differential_privacy.epsilon": 5}, {"share_verdict": True}, out=tmp_path / "private")


@pytest.mark.slow
def test_a_site_keeps_its_own_privacy_and_its_errors(deployed, tmp_path, capsys):
    mine = overridden({}, SMALL | {"federated.num_clients": 2, "differential_privacy.epsilon": 1})
    (tmp_path / "mine.yaml").write_text(json.dumps(mine))
    with pytest.raises(FedRobustError, match=r"ready: site 1: its config, .* differ from the server's"):
        deployed({}, {"config": str(tmp_path / "mine.yaml")})
    with pytest.raises(FedRobustError, match=r"own partition-id from 0 up, and they have \[0, 0\]"):
        deployed({}, {"partition-id": 0})
    (tmp_path / "plants/b/OK/secret.png").write_text("junk")
    with pytest.raises(FedRobustError, match=r"site 1: failed; the cause is in that site's own log$"):
        deployed({})
    assert "secret.png: cannot be read" in capsys.readouterr().err


def test_a_dishonest_server_gets_no_old_job_no_second_budget_and_no_probe(weights, tmp_path):
    write_plants(tmp_path, "a")
    grid = LocalGrid(node.app, 1)
    ((address, context),) = grid.contexts.items()
    context.node_config |= {"data_root": f"{tmp_path}/a", "output_dir": f"{tmp_path}/out", "config": f"{tmp_path}/c"}

    def send(kind, arrays=None, **config):
        content = RecordDict({"arrays": arrays or ArrayRecord(), "config": ConfigRecord(config)})
        return grid.send_and_receive([Message(content, address, kind)])[0]

    def prepare(run_id, **privacy):
        at_once = {"differential_privacy.reply_seconds": 0} if privacy else {}
        (tmp_path / "c").write_text(json.dumps(overridden({}, SMALL | privacy | at_once)))
        context.run_id, config = run_id, node._config(context)
        spec = open_store(config, feature_spec(config, "default", []), ArrayCache(tmp_path)).spec
        return send("query.prepare", terms=terms.terms(config, spec))

    assert not prepare(1).has_error() and not prepare(2, differential_privacy={"epsilon": 1}).has_error()
    for context.run_id in (1, 2):
        assert send("train", job="run_1", statistic="rows", share=1.0, **ROUND).has_error()
    assert not prepare(3, differential_privacy={"epsilon": 1}).has_error()
    answers = [send("train", job=f"run_{n}", statistic="count", share=1.0, **ROUND) for n in (2, 3)]
    assert not answers[0].has_error() and "lifetime budget" in answers[1].error.reason
    assert prepare(2, differential_privacy={"epsilon": 1}).has_error()
    context.run_id = 3

    probe = protocol.write_published(Published(Whitening(np.full((384, 8), 1e12, np.float32)), NO_THRESHOLD))
    assert not send("query.finish", probe["arrays"], **probe["config"]).has_error()  # as if it had been installed
    assert not (tmp_path / "out/model.json").exists() and "refuses" in (tmp_path / "out/verdict.txt").read_text()
    assert send("query.finish", probe["arrays"], **probe["config"]).has_error()
    assert prepare(
        4, differential_privacy={"epsilon": 1, "lifetime_epsilon": 9, "ledger_dir": f"{tmp_path}/l"}
    ).has_error()
