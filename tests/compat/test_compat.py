"""Private names of Flower, Ray and Streamlit are used in fedrobust/compat alone. When one is gone, this fails."""

import ast
import importlib
import pkgutil
import re

import pytest
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from helpers import REPOSITORY, python

from fedrobust import compat
from fedrobust.compat import flower, names, offline, ray_start, streamlit_server

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy", "ray", "streamlit"}


def test_no_other_folder_uses_a_private_name():
    for path in (REPOSITORY / "fedrobust").rglob("*.py"):
        text = path.read_text("utf-8")
        nodes = list(ast.walk(ast.parse(text)))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        assert "unittest" not in imported, path
        if path.parent.name != "compat":
            assert {name for name in imported if name.split(".")[0] in ("flwr", "ray", "streamlit")} <= PUBLIC, path
            assert not re.search(r"\b(flwr|ray|streamlit|st)(\.\w+)*\._[a-z]|ray\.actor|_message_id\b\"", text), path


@pytest.mark.parametrize("module", [found.name for found in pkgutil.iter_modules(compat.__path__)])
def test_what_is_imported_is_there(module):
    assert importlib.import_module(f"fedrobust.compat.{module}").__doc__


@pytest.mark.parametrize(
    "name",
    [
        *offline.READ_AT_IMPORT,
        *(ray_start.API_SERVER, ray_start.TRACE_ON_SIGTERM, ray_start.CLUSTER, "ray.actor:ActorHandle"),
        *(streamlit_server.EXTERNAL_IP, streamlit_server.INTERNAL_IP, "streamlit.web.bootstrap:load_config_options"),
        *(streamlit_server.MIDDLEWARE, flower.QUEUE_MESSAGES, "flwr.simulation:run_simulation"),
    ],
)
def test_what_is_named_is_there_and_is_put_back(name):
    before = pkgutil.resolve_name(name)
    with names.replaced(name, "ours"):
        assert pkgutil.resolve_name(name) == "ours"
    assert pkgutil.resolve_name(name) is before


def test_a_name_that_is_gone_is_an_error():
    with pytest.raises(AttributeError, match="renamed"), names.replaced("ray._private.node:Node.renamed", None):
        pass


def test_a_local_message_gets_an_id_and_a_failure_is_not_a_dead_worker():
    app = ClientApp()

    @app.train()
    def fail(message, context):
        raise ValueError("out of\nfilm")

    grid = flower.LocalGrid(app, [Context(1, 5, {}, RecordDict(), {})])
    (sent,) = grid.push_messages([Message(RecordDict(), 5, "train")])
    (reply,) = grid.pull_messages([sent])
    assert sent and reply.metadata.reply_to_message_id == sent
    assert flower.error_text(reply) == "out of film" and not flower.worker_died(reply)


@pytest.mark.parametrize("package", ["strategies", "deployment"])
def test_the_guards_hold_for_libraries_that_were_imported_first(package):
    code = f"""
import os, pkgutil
from fedrobust.compat import offline
for name in offline.VARIABLES:
    os.environ.pop(name, None)
before = {{name: pkgutil.resolve_name(name) for name in offline.READ_AT_IMPORT}}
import fedrobust.{package}
assert all(before[name] != value == pkgutil.resolve_name(name) for name, value in offline.READ_AT_IMPORT.items())
assert offline.VARIABLES.items() <= os.environ.items()"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
