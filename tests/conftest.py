import gc
import logging
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from federations import Federation
from helpers import HEAD, REPOSITORY, local_federation, python, small_config, write_plants, write_plants_with_kinds
from hypothesis import HealthCheck, settings

from fedrobust.cli import main
from fedrobust.compat import offline
from fedrobust.data.synthetic import write_parts
from fedrobust.features.store import FeatureStore
from fedrobust.features.weights import find_weights
from fedrobust.methods.registry import find_method
from fedrobust.simulation.run import simulate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
offline.switch_off()
gc.set_threshold(200_000)  # as the commands do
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
    return lambda **changes: small_config(**{"data__root": parts, "output__dir": tmp_path / "out"} | changes)


@pytest.fixture(scope="session")
def plant_run(weights, tmp_path_factory):
    """Holds `plants` and their finished run, `out`. Do not change either."""
    root = tmp_path_factory.mktemp("plant_run")
    folders = {"data__root": write_plants(root / "plants"), "output__dir": root / "out"}
    simulate(small_config(**folders, aggregation__strategy="robust", training__ray_workers=0))
    return root


@pytest.fixture(scope="session")
def lesson_run(weights, tmp_path_factory):
    """The same, with lessons."""
    root = tmp_path_factory.mktemp("lesson_run")
    folders = {"data__root": write_plants(root / "plants"), "output__dir": root / "out"}
    simulate(
        small_config(**folders, model__detector="lessons", aggregation__strategy="robust", training__ray_workers=0)
    )
    return root


@pytest.fixture(scope="session")
def head_run(weights, tmp_path_factory):
    """The same, with the head. Plants a and b have seen stains, and plant c only dots."""
    root = tmp_path_factory.mktemp("head_run")
    folders = {"data__root": write_plants_with_kinds(root / "plants"), "output__dir": root / "out"}
    simulate(small_config(**folders, **HEAD, training__ray_workers=0))
    return root


@pytest.fixture
def line_model(lesson_run, tmp_path):
    """A copy of one plant's model with lessons, which may be changed."""
    return Path(shutil.copytree(lesson_run / "out/default/sites/a", tmp_path / "model"))


@pytest.fixture(scope="session")
def private_run(parts, weights, tmp_path_factory):
    out = tmp_path_factory.mktemp("private_run")
    privacy = {"epsilon": 100, "ledger_dir": out / "ledger"}
    simulate(small_config(data__root=parts, output__dir=out, differential_privacy=privacy, federated__num_clients=1))
    return out


@pytest.fixture(scope="session")
def detector_audit(plant_run, tmp_path_factory):
    out, models = tmp_path_factory.mktemp("audits") / "audit", plant_run / "out/default"
    flags = ["--names", "own", "<b>x", "--shift", "gaussian_blur", "--severity", "3", "--epsilons", "1/255", "--set"]
    flags += ["adversarial.images=2", "adversarial.steps=2", "adversarial.queries=3", "adversarial.restarts=0"]
    flags += ["explanations.images=2", "explanations.methods=[anomaly_map, grad_cam]"]
    main(["audit", "detector", "--model", f"{models}/sites/a", str(models), "--output_dir", str(out), *flags])
    return out


@pytest.fixture(scope="session")
def _docs_package(tmp_path_factory):
    source, page = tmp_path_factory.mktemp("package"), (REPOSITORY / "docs/extending.md").read_text("utf-8")
    for block, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (source / name).write_text(block)
    (source / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", source / "site"]
    assert python("-m", "pip", "install", *flags, source).returncode == 0
    return source / "site"


@pytest.fixture
def docs_package(_docs_package, monkeypatch):
    """The package of docs/extending.md, installed."""
    monkeypatch.syspath_prepend(_docs_package)
    yield _docs_package
    find_method.cache_clear()


@pytest.fixture
def federation(tmp_path, weights, monkeypatch):
    """Starts real coordinators and sites in `tmp_path`, and ends them."""
    for name, value in (offline.VARIABLES | {"FLWR_HOME": str(tmp_path / "flwr")}).items():
        monkeypatch.setenv(name, value)
    made = Federation(tmp_path)
    yield made
    made.close()


@pytest.fixture
def in_process(monkeypatch):
    """The real ServerApp and ClientApp, with a grid in this process in place of Ray. Yields all replies."""
    replies = []
    for module in ("simulation.run", "study.runner", "audit.privacy.run"):
        monkeypatch.setattr(f"fedrobust.{module}.run_federation", partial(local_federation, replies=replies))
    return replies


@pytest.fixture
def run(make_config, in_process, remembered, monkeypatch):
    """Simulate, without drawing samples.png, and return the summary of the one category."""
    monkeypatch.setattr("fedrobust.results.outputs.draw_samples", lambda *_: None)

    def run(**changes):
        (category,) = simulate(make_config(**changes), overwrite=True)["categories"].values()
        return category

    return run


_FEATURES = {}


@pytest.fixture
def remembered(monkeypatch):
    """Most runs here embed the same few small images. Their features are kept for the session, to save CI minutes."""
    embed = FeatureStore._embed

    def remembering(store, photos):
        for photo in photos:
            if (key := store.key(photo.key)) not in _FEATURES:
                (rows,) = embed(store, [photo])
                if rows.nbytes > 2**18:
                    yield rows
                    continue
                _FEATURES[key] = rows
            yield _FEATURES[key].copy()

    monkeypatch.setattr(FeatureStore, "_embed", remembering)


@pytest.fixture(autouse=True)
def _undo_what_a_command_sets():
    log, handler = logging.getLogger("fedrobust"), signal.getsignal(signal.SIGTERM)
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(autouse=True)
def _no_lasting_ledger(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
