import logging
import shutil
import signal
from pathlib import Path

import pytest
from helpers import SMALL, local_federation
from hypothesis import HealthCheck, settings

import fedrobust.offline  # noqa: F401 (before anything imports Flower or Ray)
from fedrobust.config import Config
from fedrobust.config_files import overridden
from fedrobust.data.synthetic import write_parts
from fedrobust.features.weights import find_weights
from fedrobust.schema import validate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("flwr").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("the reference data (golden cases, MVTec AD bottle) is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def weights():
    return find_weights("resnet18", None)


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A data root with one small category, `plate`. Do not change it: take `own_parts`."""
    root = tmp_path_factory.mktemp("parts")
    write_parts(root / "plate", 0, [0] * 50, [0] * 12)
    return root


@pytest.fixture
def own_parts(parts, tmp_path):
    return Path(shutil.copytree(parts, tmp_path / "data"))


@pytest.fixture
def make_config(parts, weights, tmp_path):
    """Keys are dotted, with `__` for the dot."""

    def make(**changes):
        keys = SMALL | {"data.root": parts, "output.dir": tmp_path / "out"}
        keys |= {key.replace("__", "."): value for key, value in changes.items()}
        return validate(Config, overridden({}, keys), "test")

    return make


@pytest.fixture
def in_process(monkeypatch):
    """The real ServerApp and ClientApp, with a grid in this process in place of Ray. Yields all replies."""
    replies = []
    for module in ("run.simulation", "study.runner", "audit.privacy"):
        monkeypatch.setattr(f"fedrobust.{module}.run_federation", lambda *a: local_federation(*a, replies=replies))
    return replies


@pytest.fixture
def run(make_config, in_process):
    """Simulate, and return the summary of the one category."""
    from fedrobust.run.simulation import simulate

    def run(**changes):
        (category,) = simulate(make_config(**changes), overwrite=True)["categories"].values()
        return category

    return run


@pytest.fixture(autouse=True)
def _undo_what_a_command_sets():
    log, handler = logging.getLogger("fedrobust"), signal.getsignal(signal.SIGTERM)
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)
