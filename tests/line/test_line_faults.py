"""No part passes that the line did not see and record: a frozen camera, a lost record, a caller that has gone."""

import csv
import shutil
import sqlite3
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from helpers import encoded, exposures, inspector, recorded
from PIL import Image

from fedrobust.cli import main
from fedrobust.line.frozen import FrozenCamera
from fedrobust.line.inspector import Frame
from fedrobust.line.line import Line
from fedrobust.line.marks import mark
from fedrobust.line.watching import Watcher


@pytest.fixture
def line(line_model, tmp_path):
    return inspector(line_model, tmp_path / "line")


@pytest.fixture
def good(lesson_run):
    return (lesson_run / "plants/a/OK/00.png").read_bytes()


@pytest.fixture
def stain(lesson_run):
    return (lesson_run / "plants/a/NG/n0.png").read_bytes()


def decide(line, content, source="camera"):
    return line.inspect(Frame.decoded(source, content)).decision.decision


@pytest.mark.parametrize(
    ("pictures", "serials", "stale"),
    [
        ("aaaaab", "      ", "...!!."),  # two retries are allowed
        ("aaab", "1234", ".!!."),  # but not for another part
        ("aaaa", "1111", "...!"),
        ("abababab", "        ", "......!!"),
        ("abcdeabcde", "0123456789", ".........."),
    ],
)
def test_which_repeats_mean_a_frozen_camera(pictures, serials, stale):
    camera = FrozenCamera()
    found = [camera.is_stale(frozenset(each), serial.strip()) for each, serial in zip(pictures, serials, strict=True)]
    assert "".join(".!"[each] for each in found) == stale


def test_a_frozen_picture_is_known_in_any_encoding_and_after_a_restart(line, line_model, lesson_run, good, tmp_path):
    picture = Image.open(lesson_run / "plants/a/OK/00.png")
    decisions = [decide(line, encoded(picture, compress_level=level)) for level in range(6)]
    assert decisions == ["good"] * 3 + ["error"] * 3 and "frozen" in line.trouble
    assert decide(line, next(exposures(good))) == "good" and not line.trouble

    for _ in range(5):
        decide(line, good)
    assert decide(inspector(line_model, tmp_path / "line"), good) == "error"


def test_a_watched_camera_that_saves_one_picture_under_new_names_passes_one_part(line, good, tmp_path):
    (tmp_path / "camera").mkdir()
    for number in range(5):
        (tmp_path / f"camera/{number}.png").write_bytes(good)
    found = Watcher(tmp_path / "camera", Line({"": line}), 0, 0).decisions(once=True)
    assert [each.decision.decision for each in found] == ["good"] + ["error"] * 4


def test_a_jpeg_that_is_damaged_in_its_middle_is_an_error(line, lesson_run):
    content = encoded(Image.open(lesson_run / "plants/a/NG/n0.png"), "JPEG", quality=95)
    middle = len(content) // 2
    assert decide(line, content) == "defective"
    assert decide(line, content[:middle] + content[middle + 400 :]) == "error"
    assert decide(line, content[:middle] + b"\xff\xd9") == "error"


def test_a_decision_that_its_caller_cannot_hear_is_recorded_as_an_error(line, good, tmp_path):
    gone_while_scoring = iter([False, True])
    line.inspect(Frame.decoded("camera", good), caller_has_gone=lambda: next(gone_while_scoring))
    (row,) = recorded(tmp_path / "line")
    assert row["decision"] == "error" and "hung up" in row["error"]


@pytest.mark.parametrize("lost", ["decisions.sqlite", "decisions.sqlite-wal", "."])
def test_nothing_passes_once_the_record_is_removed(line, good, tmp_path, lost):
    frames = exposures(good)
    assert decide(line, next(frames)) == "good"
    path = tmp_path / "line" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "was removed or replaced" in line.trouble
    assert decide(line, next(frames)) == "error"


def test_a_record_that_is_begun_afresh_overwrites_no_kept_image(line, line_model, stain, tmp_path):
    frames = exposures(stain)
    first, second = next(frames), next(frames)
    decide(line, first)
    line.record.close()
    for path in tmp_path.glob("line/decisions.sqlite*"):
        path.unlink()
    decide(inspector(line_model, tmp_path / "line"), second)
    (row,) = recorded(tmp_path / "line")
    assert row["id"] == 2 and [path.read_bytes() for path in sorted(tmp_path.glob("line/kept/*"))] == [first, second]


def test_error_frames_push_out_no_reject(line_model, stain, tmp_path):
    rng, rejects = np.random.default_rng(0), list(islice(exposures(stain), 3))
    line = inspector(line_model, tmp_path / "line", kept_bytes=sum(map(len, rejects)) + len(stain) // 3)
    for frame in rejects:
        decide(line, frame)
    for _ in range(30):
        assert decide(line, rng.bytes(len(stain) // 4)) == "error"
    rows = recorded(tmp_path / "line")
    assert all((tmp_path / "line" / row["image"]).is_file() for row in rows[:3])
    assert [row["id"] for row in rows[3:] if row["image"]] == [33]
    assert mark(line.record, 1, right=True) == "defective"
    assert "were all errors" in line.trouble


def test_every_source_is_one_cell_of_the_export(line, good, tmp_path):
    sources = ["a\rb", "c\nd", 'e","f', "g\r\n=1+1"]
    for source, frame in zip(sources, exposures(good), strict=False):
        decide(line, frame, source)
    main(["decisions", "--output_dir", str(tmp_path / "line")])
    with (tmp_path / "line/decisions.csv").open(newline="") as file:
        exported = [row["source"] for row in csv.DictReader(file)]
    with closing(sqlite3.connect(tmp_path / "line/decisions.sqlite")) as database:
        assert exported == [source for (source,) in database.execute("SELECT source FROM decisions")]
    assert len(exported) == len(sources)


def test_a_picture_from_before_a_restart_is_stale_under_another_name():
    assert FrozenCamera([("picture", "part1.jpg")]).is_stale(frozenset(["picture"]), "part2.jpg")
    assert not FrozenCamera([("picture", "part1.jpg")]).is_stale(frozenset(["picture"]), "part1.jpg")
