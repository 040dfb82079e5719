"""A real SuperLink and SuperNodes on loopback, with TLS and node authentication, as in docs/deployment.md."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from helpers import SMALL, SMALL_FLAGS, LocalGrid, doc_commands, free_port, survivors, wait_for, write_plants

from fedrobust import FedRobustError, load_model, offline, protocol
from fedrobust.cli import main
from fedrobust.config_files import overridden
from fedrobust.deployment import node, server, terms
from fedrobust.features.cache import ArrayCache
from fedrobust.privacy.whitening import as_bank
from fedrobust.run.backbone import feature_spec, open_store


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


@pytest.mark.slow
def test_the_guide_gives_the_simulations_bank_and_refuses_an_unknown_node(shell, run, tmp_path):
    if not all(map(shutil.which, ("openssl", "ssh-keygen"))):
        pytest.skip("needs openssl and ssh-keygen")
    write_plants(tmp_path / "plants", ["north", "south"])
    ports = {port: str(free_port()) for port in ("8000", "9094", "9095")}
    steps = doc_commands("deployment")
    for old, new in ports.items():
        steps = [step.replace(old, new) for step in steps]
    app, keys, link, register, nodes, start = steps[:6]
    main([*shlex.split(app)[1:], *SMALL_FLAGS, "--output_dir", str(tmp_path / "app")])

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

    simulated = run(data__root=tmp_path / "plants", aggregation__strategy="robust")
    shared = load_model(tmp_path / "outputs/plants")
    np.testing.assert_allclose(shared.bank.rows, load_model(tmp_path / "out/default").bank.rows, atol=1e-4)
    for site in simulated["clients"].values():
        ours, expected = (load_model(tmp_path / folder / site["name"]) for folder in ("models", "out/default/sites"))
        assert ours.threshold == pytest.approx(expected.threshold, rel=1e-4) and ours.trained_on == expected.trained_on
        assert (
            json.loads((tmp_path / "models" / site["name"] / "verdict.json").read_text())["verdict"] == site["verdict"]
        )


@pytest.mark.slow
def test_flwr_run_simulates_the_same_app(shell, run, parts, tmp_path):
    settings = ["federated.num_clients=2", f"data.root={parts}", "data.categories=plate", f"output.dir={tmp_path}/sim"]
    main(["deploy", "--config", "fedavg_iid_config", "--output_dir", str(tmp_path / "app"), *SMALL_FLAGS, *settings])
    assert shell(doc_commands("deployment")[-1].splitlines()[-1]).wait(400) == 0
    assert (tmp_path / "sim/sites/1/verdict.txt").exists(), (tmp_path / "log").read_text()
    run(federated__num_clients=2)
    ours, expected = (load_model(tmp_path / folder).bank.rows for folder in ("sim", "out/plate"))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.fixture
def deployed(weights, tmp_path):
    """The deployment's apps over an in-process grid. Returns a function that runs them, and gives all replies."""
    write_plants(tmp_path / "plants", "ab")

    def start(settings, second_node=()):
        keys = SMALL | {"federated.num_clients": 2, "output.dir": str(tmp_path / "server")} | settings
        run_config, grid = {"config": json.dumps(overridden({}, keys))}, LocalGrid(node.app, 2)
        for context, name in zip(grid.contexts.values(), "ab", strict=True):
            context.run_config = run_config
            context.node_config |= {"data_root": f"{tmp_path}/plants/{name}", "output_dir": f"{tmp_path}/{name}"}
        context.node_config.update(second_node)
        server.app(grid, Context(1, 0, {}, RecordDict(), run_config))
        return grid.replies

    return start


def test_private_sites_get_their_verdicts_and_send_nothing_of_them(deployed, tmp_path):
    replies = deployed({"differential_privacy.epsilon": 50, "aggregation.keep_own_bank": True})
    assert [len(reply.content) for reply in replies if "." in reply.metadata.message_type] == [0] * 4
    shared, own = load_model(tmp_path / "server"), load_model(tmp_path / "b")
    assert "keep it at the site" in str(own.notes)
    assert own.own and own.trained_on and not (shared.own or shared.trained_on or shared.frame_size)
    assert (tmp_path / "b/verdict.txt").read_text().startswith("b: cannot tell") and not (
        tmp_path / "b/.partial"
    ).exists()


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
        (tmp_path / "c").write_text(json.dumps(overridden({}, SMALL | privacy)))
        context.run_id, config = run_id, node._config(context)
        spec = open_store(config, feature_spec(config, "default", []), ArrayCache(tmp_path)).spec
        return send("query.prepare", terms=terms.terms(config, spec))

    assert not prepare(1).has_error() and not prepare(2, differential_privacy={"epsilon": 1}).has_error()
    for context.run_id in (1, 2):
        assert send("train", **{"job": "run_1", "max-rows": 50, "server-round": 1}).has_error()
    probe = replace(as_bank(np.ones((384, 8), np.float32)), matrix=np.full((384, 8), 1e12, np.float32))
    assert send("query.finish", protocol.pack_bank(probe)).has_error() and not (tmp_path / "out/model.json").exists()
    assert not prepare(3, differential_privacy={"epsilon": 1}).has_error()
    answers = [send("train", job=f"run_{n}", statistic="count", share=1.0) for n in (2, 3)]
    assert not answers[0].has_error() and "lifetime budget" in answers[1].error.reason
