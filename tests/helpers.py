import copy
import csv
import io
import json
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from PIL import Image, ImageDraw

from fedrobust import load_model
from fedrobust.config.files import overridden
from fedrobust.config.keys import Config
from fedrobust.core.schema import validate
from fedrobust.data.images import CameraProfile
from fedrobust.data.layout import AUTOVI_LARGE, AUTOVI_SMALL
from fedrobust.data.synthetic import draw_part, write_parts
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.opening import site_of
from fedrobust.line.inspector import Inspector
from fedrobust.line.live_model import LiveModel
from fedrobust.line.record import Record
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories
from fedrobust.transport import protocol

REPOSITORY = Path(__file__).resolve().parents[1]
SCRIPTS = REPOSITORY / "experiments" / "scripts"
FIXTURES = REPOSITORY / "tests" / "fixtures"
SMALL = {
    "model.backbone": "resnet18",
    "preprocessing.size": [96, 96],
    "aggregation.global_bank_size": 400,
    "training.device": "cpu",
    "output.measure_sight": False,
}
HEAD = {"model.detector": "head", "aggregation.strategy": "robust"}
SMALL_FLAGS = ["--set", *(f"{key}={value}" for key, value in SMALL.items())]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def doc_commands(page):
    """The shell blocks of a page of the docs."""
    return re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL)


class LocalGrid:
    """Delivers messages to a ClientApp, or to a function like one, in a shuffled order and with random node ids."""

    def __init__(self, app, sites, replies=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.rng = np.random.default_rng()
        self.nodes = {int(self.rng.integers(2, 2**62)): site for site in range(sites)}
        self.contexts = {n: Context(1, n, {"partition-id": s}, RecordDict(), {}) for n, s in self.nodes.items()}
        self.app, self.ready, self.run = app, [], SimpleNamespace(run_id=1)
        self.replies = [] if replies is None else replies

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            try:
                reply = self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])
            except Exception as error:
                reply = Message(Error(2, f"Message: {error}"), reply_to=message)
            self.ready += [reply] if reply else []
        self.replies += copy.deepcopy(self.ready)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, _ids):
        ready, self.ready = self.ready, []
        return [ready[i] for i in self.rng.permutation(len(ready))]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))


def grid_of(contents):
    """A site sends its content, raises it if it is an exception, and stays silent if it is None."""

    def app(message, context):
        content = contents[context.node_config["partition-id"]]
        if isinstance(content, Exception):
            raise content
        if message.metadata.message_type == "evaluate":
            content = RecordDict({"arrays": protocol.pack(scores=np.arange(4.0))})
        return None if content is None else Message(content, reply_to=message)

    return LocalGrid(app, len(contents))


def local_federation(sites, _training, scratch, work, _verbose=False, preload=False, replies=None):
    from fedrobust.simulation.launch import simulated_sites
    from fedrobust.transport.grid import convene

    work(convene(LocalGrid(simulated_sites(scratch), sites, replies), sites))


def joined_sites(config, folder, job="job"):
    """The config's sites, each with a folder in `folder / job`."""
    plan = make_plan(config, load_categories(config, folder)[0])
    store = plan.open_store(ArrayCache(folder / "cache"))
    return [site_of(plan, planned, store).join(folder / job) for planned in plan.sites]


def upload(rows, count=10):
    return RecordDict({"arrays": protocol.pack(bank=rows), "metrics": MetricRecord({"num-examples": count})})


def clustered_banks(sites, seed=0, rows=60, dim=16, spread=0.05):
    """Every site has seen the same `rows` kinds of patch, in its own order. Returns (kinds, banks)."""
    rng = np.random.default_rng(seed)
    kinds = (3 + rng.standard_normal((rows, dim))).astype(np.float32)
    return kinds, [rng.permutation(kinds + rng.normal(0, spread, kinds.shape)).astype(np.float32) for _ in range(sites)]


def distances(a, b):
    return np.linalg.norm(np.asarray(a, float)[:, None] - np.asarray(b, float)[None], axis=2)


def write_plants(root, names="abc"):
    """Plants with unlike cameras: 20 images in OK and 4 in NG each."""
    for seed, name in enumerate(names):
        rng = np.random.default_rng(seed)
        for file in [*(f"OK/{n:02}.png" for n in range(20)), *(f"NG/n{n}.png" for n in range(4))]:
            (root / name / file).parent.mkdir(parents=True, exist_ok=True)
            image = draw_part(rng, 0, "stain" if "NG" in file else None)[0].resize((96, 96))
            CameraProfile(gamma=(1, 0.7, 1.3)[seed % 3]).apply(image, 0).save(root / name / file)
    return root


def draw_frames(folder, seed, count, variant=0, dot=False):
    """Parts as plant `a` sees them. The dot is a defect that it has never seen."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        image = CameraProfile().apply(draw_part(rng, variant, None)[0].resize((96, 96)), 0)
        x, y = rng.integers(25, 65, 2)
        if dot:
            ImageDraw.Draw(image).ellipse((x, y, x + 6, y + 6), (60, 60, 200))
        image.save(folder / f"{seed}_{n}.png")
    return sorted(folder.glob(f"{seed}_*"))


def write_plants_with_kinds(root):
    write_plants(root)
    for name in "ab":
        (root / name / "NG").rename(root / name / "stains")
        (root / name / "NG").mkdir()
        (root / name / "stains").rename(root / name / "NG/Stain")
    shutil.rmtree(root / "c/NG")
    for path in draw_frames(root / "c/NG/dot", 7, 4, dot=True):
        CameraProfile(gamma=1.3).apply(Image.open(path), 0).save(path)
    return root


def write_autovi(data, train=5, test=2):
    """Generated parts in AutoVI's layout, at its sizes."""
    types = [{"defect_name": "d", "pixel_value": 254, "relative_saturation": True, "saturation_threshold": 0.6}]
    for seed, name in enumerate(AUTOVI_SMALL + AUTOVI_LARGE):
        write_parts(data / name, seed, [0] * train, [0] * test)
        for path in list((data / name).rglob("*.png")):
            image = Image.open(path).resize(
                (400, 400) if name in AUTOVI_SMALL else (1000, 750), Image.Resampling.NEAREST
            )
            if path.stem.endswith("_mask"):
                path.unlink()
                path = path.with_name(path.stem.removesuffix("_mask")) / "0000.png"
                image = image.point(lambda v: min(v, 254))
                path.parent.mkdir()
            image.save(path, compress_level=1)
        (data / name / "defects_config.json").write_text(json.dumps(types))


def small_config(**changes):
    """Keys are dotted, with `__` for the dot."""
    keys = SMALL | {key.replace("__", "."): value for key, value in changes.items()}
    return validate(Config, overridden({}, keys), "test")


def table(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def recorded(folder):
    with closing(sqlite3.connect(folder / "decisions.sqlite")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT * FROM decisions ORDER BY id").fetchall()


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exposures(content):
    """The same part again and again, as a camera that works would send it: never with the very same pixels."""
    pixels, rng = np.array(Image.open(io.BytesIO(content))), np.random.default_rng(0)
    while True:
        yield encoded(Image.fromarray(pixels ^ (rng.random(pixels.shape) < 0.01)))


def inspector(model, folder, kept_bytes=10**8):
    folder.mkdir(exist_ok=True)
    return Inspector(LiveModel(model, lambda: load_model(model)), Record(folder, create=True), kept_bytes)


@contextmanager
def started(*words, **options):
    """A command in a process of its own, which is ended afterwards."""
    with subprocess.Popen([sys.executable, "-m", "fedrobust", *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.2)


@contextmanager
def browser_page():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        nowhere = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with playwright.chromium.launch(executable_path=chromium, args=[nowhere]) as browser:
            yield browser.new_page(viewport={"width": 1400, "height": 900})


def survivors(mark, seconds, ask=False):
    """The commands of this test's processes, known by their TEST_MARK, that do not end in time. They are then
    killed."""
    ours = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == mark]
    for process in ours * ask:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    left = [p for p in psutil.wait_procs(ours, seconds)[1] if p.status() != psutil.STATUS_ZOMBIE]
    names = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    return names
