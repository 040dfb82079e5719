"""One photo, added to a real private site, cannot stop it, move its sums by more than 1, or be spent on twice."""

import itertools
import json
import shutil

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from helpers import SMALL, LocalGrid, write_plants
from PIL import Image

from fedrobust.config.files import overridden
from fedrobust.data.synthetic import draw_part, write_parts
from fedrobust.deployment import node, terms
from fedrobust.features.cache import ArrayCache
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.transport import protocol
from fedrobust.updates.messages import Request

PRIVATE = {
    "model.detector": "lessons",
    "model.lessons_only": True,
    "differential_privacy.epsilon": 1,
    "differential_privacy.reply_seconds": 0,
}
BY_GROUP = {"differential_privacy.unit": "group", "data.group_pattern": r"/([a-z]*\d+)[_.]"}
MATRIX = np.random.default_rng(0).normal(size=(384, 32)).astype(np.float32)
RUNS = itertools.count(1)


class Node:
    """A real site's ClientApp, in a run of its own."""

    def __init__(self, root, settings=(), **source):
        self.run = next(RUNS)
        config = root.parent / f"config{self.run}.yaml"
        config.write_text(json.dumps(overridden({}, SMALL | PRIVATE | dict(settings))))
        self.grid = LocalGrid(node.app, 1)
        ((self.address, self.context),) = self.grid.contexts.items()
        paths = (source or {"data_root": root}) | {"output_dir": root.parent / f"out{self.run}", "config": config}
        self.context.node_config |= {key: str(path) for key, path in paths.items()}
        self.context.run_id = self.run
        self.cache = ArrayCache(root.parent / "cache")

    def succeeds(self, kind, arrays=None, **config):
        content = RecordDict({"arrays": arrays or ArrayRecord(), "config": ConfigRecord(config)})
        (reply,) = self.grid.send_and_receive([Message(content, self.address, kind)])
        return not reply.has_error()

    def prepares(self):
        config = node._config(self.context)
        spec = open_store(config, feature_spec(config, "default", []), self.cache).spec
        return self.succeeds("query.prepare", terms=terms.terms(config, spec))

    def releases(self, statistic="count", matrix=None):
        arrays = None if matrix is None else protocol.pack(**SharedLessons(Whitening(matrix)).dump())
        asked = {"job": f"run_{self.run}", "statistic": statistic, "share": 0.1, "max-rows": 1, "server-round": 1}
        return self.succeeds("train", arrays, **asked)

    @property
    def site(self):
        return node._site(self.context, f"run_{self.run}")

    def sums(self):
        """Before their noise, and scaled so that one protected unit may move them by 1."""
        assert self.prepares()
        model = SharedLessons(Whitening(MATRIX))
        return np.concatenate([self.site.exact(Request(name, 2, model)) for name in ("moments", "lessons")])


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "account"))
    return write_plants(tmp_path, "a") / "a"


def part(seed, defect=None):
    return draw_part(np.random.default_rng(seed), 0, defect)[0].resize((96, 96))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def mask():
    return Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), 43))


def add_bad_files(root):
    (root / "OK/97.png").write_text("no image")
    save(Image.fromarray(np.asarray(part(1).convert("L")).astype(np.uint16) * 16), root / "OK/98.png")
    save(part(2), root / "OK/bad/99.png")
    shutil.copy(root / "OK/00.png", root / "OK/00_again.png")
    (root / "NG/n0.json").write_text('{"shapes": [')
    for name in ("n1_mask.png", "n1_gt.png"):
        save(mask(), root / "NG" / name)


@pytest.mark.parametrize("settings", [{}, BY_GROUP], ids=["image", "group"])
def test_bad_files_in_camera_folders_change_nothing(root, settings):
    before = Node(root, settings).sums()
    add_bad_files(root)
    if settings:
        save(part(3, "stain"), root / "NG/no_group.png")
    np.testing.assert_allclose(Node(root, settings).sums(), before, atol=1e-6)


def test_bad_rows_of_a_manifest_change_nothing(root):
    rows = ["path,label", *(f"OK/{number:02}.png,OK" for number in range(20))]
    (root / "clean.csv").write_text("\n".join(rows))
    (root / "bad.csv").write_text("\n".join([*rows, "OK/gone.png,OK", "OK/00.png,OK", "NG/n0.png,maybe"]))
    clean, bad = (Node(root, manifest=root / name).sums() for name in ("clean.csv", "bad.csv"))
    np.testing.assert_allclose(bad, clean, atol=1e-6)


def test_bad_files_in_a_benchmarks_layout_change_nothing(root):
    root = root.with_name("benchmark")
    write_parts(root, 0, [0] * 12, [0] * 3)
    before = Node(root).sums()
    shutil.copy(next(root.glob("train/good/*")), root / "train/good/again.png")
    (root / "train/good/broken.png").write_text("no image")
    np.testing.assert_allclose(Node(root).sums(), before, atol=1e-6)


def test_a_file_that_changes_before_it_is_embedded_is_left_out(root, monkeypatch):
    plan = node._plan

    def plan_and_overwrite(context):
        planned = plan(context)
        part(4).save(root / "NG/n0.png")
        return planned

    monkeypatch.setattr(node, "_plan", plan_and_overwrite)
    site = Node(root)
    assert site.prepares()
    assert sorted(photo.path.name for photo in site.site.defects) == ["n1.png", "n2.png", "n3.png"]


@pytest.mark.parametrize(("settings", "copies"), [({}, 1), (BY_GROUP, 8)], ids=["image", "group"])
def test_copies_under_the_other_label_move_the_sums_as_one_unit_may(root, settings, copies):
    first = Node(root, settings)
    before = first.sums()
    for number, photo in enumerate(first.site._good_photos(held_out=False)[:copies]):
        shutil.copy(photo.path, root / f"NG/recall1_{number}.png")
    assert 0 < np.linalg.norm(Node(root, settings).sums() - before) <= 1 + 1e-6


def test_a_mask_whose_photo_is_gone_takes_no_other_photo_from_the_sums(root):
    for lot in range(6):
        save(part(10 + lot), root / f"OK/lot{lot}/0001.png")
    save(part(5, "stain"), root / "NG/0001.png")
    save(mask(), root / "masks/0001.png")
    before = Node(root).sums()
    (root / "NG/0001.png").unlink()
    assert np.linalg.norm(Node(root).sums() - before) == pytest.approx(1)


def test_a_contradicted_photo_stays_in_the_release_and_out_of_the_sites_model(root):
    first = Node(root, {"data.check_labels": False})
    before, photo = first.sums(), first.site._good_photos(held_out=False)[0]
    save(mask(), photo.path.with_stem(f"{photo.path.stem}_mask"))
    second = Node(root, {"data.check_labels": False})
    np.testing.assert_allclose(second.sums(), before, atol=1e-6)
    assert [suspect.path for suspect in second.site.suspects] == [photo.path]


@pytest.mark.parametrize("matrix", [np.tile(MATRIX, 5), MATRIX * np.float32(1e-30)], ids=["wide", "subnormal"])
def test_a_model_that_is_made_to_be_slow_is_refused(root, matrix):
    site = Node(root)
    assert site.prepares()
    assert not site.releases("lessons", matrix)
    assert site.releases("lessons", MATRIX)


def test_a_ledger_in_a_folder_of_ones_own_still_counts_without_that_setting(root, tmp_path):
    first = Node(root, {"differential_privacy.ledger_dir": str(tmp_path / "elsewhere")})
    assert first.prepares() and first.releases()
    shutil.rmtree(tmp_path / "account")
    assert not Node(root).prepares()


def test_a_manifest_in_another_folder_and_account_finds_the_ledger(root, tmp_path):
    first = Node(root)
    assert first.prepares() and first.releases()
    shutil.rmtree(tmp_path / "account")
    rows = ["path,label", *(f"a/OK/{number:02}.png,OK" for number in range(20))]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    assert not Node(root, manifest=tmp_path / "list.csv").prepares()


def test_of_two_runs_that_got_ready_on_copies_of_a_folder_only_one_spends(root):
    first, second = Node(root), Node(shutil.copytree(root, root.with_name("copy")))
    assert first.prepares() and second.prepares()
    assert first.releases()
    assert not second.releases()


def test_a_node_with_flowers_stock_keys_takes_no_terms_from_the_server(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = Node(root)
    site.context.node_config = {"partition-id": 0, "num-partitions": 2}
    site.context.run_config = {"config": json.dumps(overridden({}, SMALL | {"data.root": str(root)}))}
    with pytest.raises(Exception, match="the site's own copy"):
        node._config(site.context)
