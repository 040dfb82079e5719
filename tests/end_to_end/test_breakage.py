"""Disks that fill, processes that die, and files and replies that are anything at all."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from helpers import FIXTURES, SMALL_FLAGS, LocalGrid, clustered_banks, upload
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedrobust import FedRobustError, load_model
from fedrobust.bank.search import Search
from fedrobust.config.files import load_config
from fedrobust.config.keys import Config
from fedrobust.core.folder import claim, publish
from fedrobust.core.hashing import file_digest
from fedrobust.data.listing import Labels
from fedrobust.data.manifest import read_manifest
from fedrobust.strategies import BankStrategy

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["~nobody", "a\0", "(", "1e999", "x:y"])
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
)
ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
KEYS = [f"{section}.{key}" for section, keys in Config().model_dump().items() if section != "seed" for key in keys]


@pytest.mark.slow
def test_a_full_disk_and_a_read_only_folder_are_named_and_cost_nothing_finished(parts, weights, tmp_path):
    isolate = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*isolate, f"mount -t tmpfs none {tmp_path}"]).returncode:
        pytest.skip("needs unshare, and the right to mount a small disk")
    script = f"""
    mkdir disk; mount -t tmpfs -o size=3m none disk; cp -r {FIXTURES}/run disk/out
    "$@" 2>full || true; mount -o remount,ro disk; "$@" 2>locked || true
    diff -r -x .fedrobust-lock {FIXTURES}/run disk/out"""
    flags = ["--config", "demo", "--data_root", parts, "--output_dir", "disk/out", "--overwrite", *SMALL_FLAGS]
    command = [sys.executable, "-m", "fedrobust.simulate", *flags, "training.ray_workers=0"]
    assert subprocess.run([*isolate, script, "sh", *command], cwd=tmp_path).returncode == 0
    for name, cause in (("full", "No space left on device"), ("locked", "Read-only file system")):
        said = (tmp_path / name).read_text()
        assert said.endswith(f": {cause}\n") and "disk/out" in said.splitlines()[-1] and "Traceback" not in said


def test_a_kill_at_any_moment_of_publishing_leaves_the_old_files_or_the_new(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def write(folder, text, *more):
        for name in ("model.json", "sites/a/bank", *more):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    outcomes = set()
    for moment in count():
        out, steps = tmp_path / str(moment), count()
        write(out / "plate", "old", "stale", "mine")
        write(out / ".fedrobust-partial/staged", "new")
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("rename", "unlink", "rmdir"):

                def step(*arguments, real=getattr(os, name), left=steps, at=moment, **options):  # noqa: B008
                    if next(left) >= at:
                        raise Killed
                    return real(*arguments, **options)

                patch.setattr(os, name, step)
            publish(out / ".fedrobust-partial/staged", out / "plate", ["stale", "sites"])
            break
        with claim(out):
            visible = filter(Path.is_file, (out / "plate").rglob("[!.]*"))
            outcomes.add(tuple(sorted((path.name, path.read_text()) for path in visible)))
    assert moment > 8 and outcomes == {
        (("bank", "old"), ("mine", "old"), ("model.json", "old"), ("stale", "old")),
        (("bank", "new"), ("mine", "old"), ("model.json", "new")),
    }


@pytest.fixture(scope="module")
def spoil(tmp_path_factory):
    """Loads a stored model with other settings, or with another bank file and a hash to match."""
    folder, source = tmp_path_factory.mktemp("spoilt"), FIXTURES / "run/synthetic_plate/sites/1"

    def load(changes=(), content=None):
        (bank := folder / "global_memory_bank.npz").write_bytes(load.bank if content is None else content)
        stored = json.loads((source / "model.json").read_text()) | {"bank_sha256": file_digest(bank)}
        for key, value in dict(changes).items():
            (stored["features"] if key in stored["features"] else stored)[key] = value
        (folder / "model.json").write_text(json.dumps(stored))
        return load_model(folder)

    load.bank = (source / "global_memory_bank.npz").read_bytes()
    return load


@pytest.mark.parametrize("packed", [False, True])
def test_an_enormous_array_is_refused_at_once(spoil, packed):
    with (
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("features.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 384)})
        member.write(bytes(10**8 * packed))
    with pytest.raises(FedRobustError, match=r"npz: cannot be loaded" + ": it would unpack to" * packed):
        spoil(content=file.getvalue())


MODEL_KEYS = "format_version features weights threshold quorum consensus neighbors clip notes frame_size trained_on"


@settings(max_examples=250)
@given(st.sampled_from([*MODEL_KEYS.split(), "size", "tiles", "std", "layers", "neighborhood_size"]), VALUES)
def test_any_value_in_a_model_file_loads_or_is_named(spoil, key, value):
    with suppress(FedRobustError):
        model = spoil({key: value})
        assert not np.isnan(model.model.scorer(Search.best())(np.ones((2, 2, 384), np.float32))).any()


@settings(max_examples=200)
@given(
    st.sampled_from(["features", "sites", "own_features", "own_sites", "matrix", "ignore"]),
    ARRAYS,
    st.integers(0, 10**6),
)
def test_any_bank_file_loads_or_is_named(spoil, name, array, cut):
    np.savez(file := io.BytesIO(), **dict(np.load(io.BytesIO(spoil.bank))) | {name: array})
    with suppress(FedRobustError):
        model = spoil(content=file.getvalue())
        assert not np.isnan(model.model.scorer(Search.best())(np.ones((2, 2, 384), np.float32))).any()
    with pytest.raises(FedRobustError, match="npz: "):
        spoil(content=spoil.bank[: cut % len(spoil.bank)])


@settings(max_examples=600)
@given(st.sampled_from([*KEYS, *Config.model_fields]), VALUES)
def test_any_config_value_loads_or_is_named(tmp_path, key, value):
    section, _, name = key.partition(".")
    (tmp_path / "c.yaml").write_text(json.dumps({section: {name: value} if name else value}))
    try:
        load_config(tmp_path / "c.yaml")
    except FedRobustError as error:
        assert str(error).startswith(str(tmp_path / "c.yaml"))


@settings(max_examples=200)
@given(st.binary(max_size=40) | st.text('ab,;"\n\r\t /.~\0', max_size=30).map(str.encode))
def test_any_text_as_a_config_or_a_manifest_loads_or_is_named(tmp_path, text):
    (tmp_path / "a").write_bytes(text)
    with suppress(FedRobustError):
        load_config(tmp_path / "a")
    (tmp_path / "b").write_bytes(b"label,site,path\nOK," + text)
    with suppress(FedRobustError):
        assert all(
            Path(entry.site).name == entry.site for entry in read_manifest(tmp_path / "b", Labels(["OK"], [])).entries
        )


@settings(max_examples=200)
@given(
    ARRAYS.map(Array) | st.binary(max_size=150).map(lambda data: Array("float32", (2, 16), "numpy.ndarray", data)),
    st.integers() | st.floats() | st.lists(st.integers(), max_size=2),
    st.booleans(),
)
def test_no_reply_of_one_site_breaks_a_round(array, claimed, as_scores):
    _, banks = clustered_banks(4, rows=8)

    def site(message, context):
        number, training = context.node_config["partition-id"], message.metadata.message_type == "train"
        content = (
            upload(banks[number]) if training else RecordDict({"arrays": ArrayRecord({"scores": Array(np.ones(3))})})
        )
        if number == 0 and training != as_scores:
            metrics = MetricRecord({"num-examples": claimed})
            content = RecordDict({"arrays": ArrayRecord({"bank": array, "scores": array}), "metrics": metrics})
        return Message(content, reply_to=message)

    strategy = BankStrategy("robust", sites=(grid := LocalGrid(site, 4)).nodes, bank_size=40)
    strategy.start(grid, ArrayRecord())
    assert (
        set(strategy.roster.dropped) <= {0} and {1, 2, 3} <= set(strategy.bank.sites) and strategy.threshold.value == 1
    )
