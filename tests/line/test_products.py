"""One line with several products, parts with several views, and alarms."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from helpers import exposures, recorded, table

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.line.history import History
from fedrobust.line.http_api import make_app
from fedrobust.line.http_guards import Limits
from fedrobust.line.inspector import Frame, Inspector
from fedrobust.line.line import Line
from fedrobust.line.live_model import LiveModel
from fedrobust.line.record import Record
from fedrobust.line.views import OpenParts


@pytest.fixture
def make_line(line_model, tmp_path):
    """`strict` rejects everything, and `top` and `a/b` are the views of a `plate`."""
    model = load_model(line_model)
    replace(model, threshold=model.threshold / 100).save(tmp_path / "strict")
    folders = {"strict": tmp_path / "strict", "top": line_model, "a/b": line_model}
    record = Record(tmp_path, create=True)

    def make_line(view_seconds=600, idle_seconds=600):
        models = {name: LiveModel(folder, lambda folder=folder: load_model(folder)) for name, folder in folders.items()}
        inspectors = {name: Inspector(model, record, 10**8, name) for name, model in models.items()}
        return Line(inspectors, OpenParts({"plate": ["top", "a/b"]}, view_seconds), idle_seconds)

    return make_line


@pytest.fixture
def frames(lesson_run):
    files = {"good": "OK/00.png", "defective": "NG/n0.png"}
    streams = {name: exposures((lesson_run / "plants/a" / file).read_bytes()) for name, file in files.items()}
    return lambda name: b"broken" if name == "error" else next(streams[name])


def caller(line, frames):
    client = TestClient(make_app(line, Limits(None, 10**6, 4)), "http://127.0.0.1")
    return lambda product, frame, source="": client.post(
        "/predict", content=frames(frame), params={"product": product, "source": source}
    )


def test_each_product_has_its_model_on_one_backbone_and_an_unknown_one_is_an_error(make_line, frames, tmp_path):
    line = make_line()
    send = caller(line, frames)
    assert len({id(inspector.model.current.detector.embedder) for inspector in line.inspectors.values()}) == 1
    assert send("strict", "good").json()["decision"] == "defective"
    for product in ("", "nut", "plate"):
        reply = send(product, "good")
        assert (reply.status_code, reply.json()["decision"]) == (404, "error") and "strict" in reply.json()["error"]
    assert "serial number" in send("top", "good").json()["error"]
    assert [row["decision"] for row in recorded(tmp_path)] == ["defective"] + ["error"] * 4
    alone = caller(Line({"": line.inspectors["top"]}), frames)
    assert alone("nut", "good").json()["decision"] == "error"


@pytest.mark.parametrize(
    ("views", "answers"),
    [
        ([("top", "good"), ("a/b", "good")], ["waiting", "good"]),
        ([("top", "good"), ("top", "good"), ("a/b", "defective")], ["waiting", "waiting", "defective"]),
        ([("top", "defective"), ("top", "good"), ("a/b", "good")], ["defective"] * 3),
        ([("a/b", "error"), ("top", "good")], ["error", "error"]),
    ],
)
def test_a_part_passes_only_if_all_its_views_do(make_line, frames, tmp_path, views, answers):
    send = caller(make_line(), frames)
    assert send("a/b", "good", "another part").json()["decision"] == "waiting"
    replies = [send(view, frame, "4711").json() for view, frame in views]
    assert [reply["decision"] for reply in replies] == answers
    assert [reply["view_decision"] for reply in replies] == [frame for _, frame in views]
    assert [(row["source"], row["decision"]) for row in recorded(tmp_path) if not row["view_of"]] == [
        ("4711", answers[-1])
    ]


def test_a_view_that_comes_too_late_or_never_makes_its_part_an_error(make_line, frames, tmp_path):
    line = make_line(view_seconds=1e-9)
    send = caller(line, frames)
    assert [send(view, "good", "4711").json()["decision"] for view in ("top", "a/b")] == ["waiting"] * 2
    line.check()
    errors = [row["error"] for row in recorded(tmp_path) if row["product"] == "plate"]
    assert errors == [f"4711: of its views, {view} did not arrive" for view in ("a/b", "top")]


def test_watch_takes_the_product_from_the_folder_and_the_part_from_the_name(line_model, frames, tmp_path):
    files = {
        "top/1": "good",
        "a/b/monday/1": "good",
        "top/2": "good",
        "a/b/2": "defective",
        "top/3": "good",
        "nut/4": "good",
    }
    for name, frame in files.items():
        (tmp_path / "camera" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "camera" / f"{name}.png").write_bytes(frames(frame))
    flags = ["--product", "top", line_model, "--product", "a/b", line_model, "--views", "plate", "top", "a/b"]
    flags += ["--output_dir", tmp_path / "line", "--settle=0", "--once", "--view_seconds=600"]
    with pytest.raises(SystemExit, match="gave an error"):
        main(["watch", str(tmp_path / "camera"), *map(str, flags)])
    main(["decisions", "--output_dir", str(tmp_path / "line")])
    whole = {
        row["source"][-5:]: row["decision"] for row in table(tmp_path / "line/decisions.csv") if not row["view_of"]
    }
    assert whole == {"1": "good", "2": "defective", "3": "error", "4.png": "error"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--product a m --product a n", "given twice"),
        ("--product a m --views p a", "two or more"),
        ("--product a m --product b m --views p a c", "unknown product 'c'"),
        ("--product a m --product b m --views a a b", "name of its own"),
        ("--model m --sample_passes 2", "give 0.02"),
    ],
)
def test_bad_products_end_it_before_any_model_is_read(flags, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        main(["watch", str(tmp_path), "--output_dir", str(tmp_path / "line"), *flags.split()])


def test_alarms_are_recorded_from_start_to_end_and_none_outlasts_a_restart(make_line, frames, tmp_path):
    def standing():
        with closing(History(tmp_path)) as history:
            return {(row["product"], row["cause"]): row["ended"] is None for row in history.alarms(10)}

    line, still = make_line(), frames("good")
    for serial in "12":
        line.inspect("strict", replace(Frame.decoded(serial, still), serial=serial))
    line.check()
    assert standing() == {("strict", "frozen"): True}
    line.inspect("strict", Frame.decoded("3", frames("good")))
    line.check()
    make_line(idle_seconds=1e-9).check()
    assert standing() == {("strict", "frozen"): False, ("", "stopped"): True}
    make_line()
    assert not any(standing().values())


def test_a_listener_that_fails_changes_no_decision_and_a_share_of_passes_is_kept(line_model, frames, tmp_path):
    class Broken:
        def decided(self, *_):
            raise RuntimeError("away")

    model = LiveModel(
        shutil.copytree(line_model, tmp_path / "lenient"), lambda: replace(load_model(line_model), threshold=1e6)
    )
    line = Line({"": Inspector(model, Record(tmp_path, create=True), 10**8, sampled_share=0.25)})
    line.listeners.append(Broken())
    assert {line.inspect("", Frame.decoded("", frames("good"))).verdict for _ in range(40)} == {"good"}
    assert 3 <= sum(bool(row["image"]) for row in recorded(tmp_path)) <= 18
