"""Input past a limit is refused by name, before it can take much time or memory."""

import json
import os
import threading

import numpy as np
import pytest
from helpers import encoded, small_config
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedrobust import FedRobustError
from fedrobust.config.files import load_config
from fedrobust.core import limits
from fedrobust.core.files import parse_yaml, read_json, read_limited
from fedrobust.data.decoding import decode
from fedrobust.data.labels.reading import read_label_mask
from fedrobust.data.listing import Labels
from fedrobust.data.manifest import read_manifest
from fedrobust.data.repeats import _Neighbours
from fedrobust.data.truth import GroundTruth
from fedrobust.deployment.terms import read_config


@pytest.mark.parametrize(
    ("name", "limit", "read"),
    [
        ("config.yaml", limits.MAX_SETTINGS_BYTES, load_config),
        ("labels.json", limits.MAX_TABLE_BYTES, read_json),
        ("list.csv", limits.MAX_TABLE_BYTES, lambda path: read_manifest(path, Labels(["OK"], ["NG"]))),
        ("part.png", limits.MAX_IMAGE_BYTES, decode),
    ],
)
def test_a_file_over_its_size_is_refused(tmp_path, name, limit, read):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, limit + 1)
    with pytest.raises(FedRobustError, match=f"{name}.* over the limit of {limit:,} bytes"):
        read(tmp_path / name)


def test_a_pipe_is_read_only_up_to_the_limit(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[bytes(20)]).start()
    with pytest.raises(FedRobustError, match="over the limit of 10 bytes"):
        read_limited(tmp_path / "pipe", 10)


@pytest.mark.parametrize(
    "line", ["k{n}: &a{n} [*a{before}, *a{before}]", "k{n}: &a{n} {{<<: [*a{before}, *a{before}]}}"]
)
def test_a_few_lines_of_aliases_cannot_stand_for_billions_of_values(line):
    lines = ["k0: &a0 {x: 1}", *(line.format(n=n, before=n - 1) for n in range(1, 60))]
    assert len(parse_yaml("\n".join(lines[:5]), "config.yaml")) == 5
    with pytest.raises(FedRobustError, match=r"config\.yaml.* over the limit of 200,000 values"):
        parse_yaml("\n".join(lines), "config.yaml")


@pytest.mark.parametrize("text", ["a: &a [*a]", "[" * 100_000])
def test_a_config_without_end_is_refused(text):
    with pytest.raises(FedRobustError, match=r"config\.yaml"):
        parse_yaml(text, "config.yaml")


@pytest.mark.parametrize(
    ("outlines", "cause"),
    [
        ([[0, 0, 900_000, 0, 900_000, 900_000]], "far outside its image"),
        ([[0, 0, 1000, 1000, 0, 1000] * 2000], "outlines are over the limit"),
        ([[1, 1, 2, 2, 1, 2] * 66_667], "over the limit of 200,000 points"),
        ([[1, 1, 2, 2, 1, 2]] * 10_001, "over the limit of 10,000 shapes"),
    ],
)
@pytest.mark.parametrize("tool", ["coco", "labelme"])
def test_labels_that_would_take_long_to_draw_are_refused(tmp_path, tool, outlines, cause):
    if tool == "coco":
        image = {"id": 1, "file_name": "part.png", "width": 1000, "height": 1000}
        labels = {"images": [image], "annotations": [{"image_id": 1, "segmentation": outlines}]}
    else:
        shapes = [{"points": np.reshape(flat, (-1, 2)).tolist()} for flat in outlines]
        labels = {"imageWidth": 1000, "imageHeight": 1000, "shapes": shapes}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    with pytest.raises(FedRobustError, match=rf"labels\.json.*{cause}"):
        read_label_mask(tmp_path / "labels.json", tmp_path / "part.png")


def test_a_mask_of_countless_specks_and_a_jpeg_of_countless_scans_are_refused():
    specks = np.zeros((700, 700), bool)
    specks[::2, ::2] = True
    with pytest.raises(FedRobustError, match=r"mask\.png: its 122,500 separate regions"):
        GroundTruth.of_regions(specks, "mask.png")
    content = encoded(Image.new("L", (64, 64)), "JPEG", progressive=True)
    last_scan = content[content.rindex(b"\xff\xda") : -2]
    with pytest.raises(FedRobustError, match="1,000 scans"):
        decode("part.jpg", content[:-2] + last_scan * 1000 + content[-2:])


def test_a_round_cannot_outlast_flowers_messages_and_stored_terms_still_open():
    with pytest.raises(FedRobustError, match=r"round_timeout.* 12 hours"):
        small_config(federated__round_timeout=43_201)
    assert read_config("federated: {round_timeout: 99999}").federated.round_timeout == 43_200


@given(st.integers(1, 200), st.floats(0, 12), st.integers(0, 99))
def test_the_search_for_near_repeats_finds_what_brute_force_does(count, limit, seed):
    stack = np.random.default_rng(seed).standard_normal((count, 40))
    distances = np.linalg.norm(stack - stack[0], axis=1)
    assert _Neighbours(stack, limit).of(stack[0]).tolist() == [
        at for at in np.argsort(distances) if distances[at] <= limit
    ]
