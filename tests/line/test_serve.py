"""`fedrobust serve`: its replies, its limits, its record and its taking up of new models."""

import base64
import hashlib
import io
import re
import shutil
import sqlite3
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import (
    FIXTURES,
    REPOSITORY,
    doc_commands,
    encoded,
    exposures,
    free_port,
    inspector,
    recorded,
    started,
    table,
    wait_for,
)
from PIL import Image, ImageEnhance
from prometheus_client.parser import text_string_to_metric_families

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.line.http_api import make_app
from fedrobust.line.http_guards import Limits
from fedrobust.line.line import Line
from fedrobust.line.record import Record
from fedrobust.models.base import Judgement

TOKEN = "correct-horse-battery"


@pytest.fixture
def line(line_model, tmp_path):
    return inspector(line_model, tmp_path / "line")


def client_of(line, token=None, most_bytes=10**6, most_waiting=4):
    return TestClient(make_app(Line({"": line}), Limits(token, most_bytes, most_waiting)), "http://127.0.0.1")


@pytest.fixture
def good(lesson_run):
    return (lesson_run / "plants/a/OK/00.png").read_bytes()


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_bytes_and_forms_get_predicts_answer_and_are_recorded(line, line_model, lesson_run, tmp_path):
    client, model = client_of(line), load_model(line_model)
    paths = [lesson_run / "plants/a/OK/00.png", lesson_run / "plants/a/NG/n0.png"]
    for path, decision in zip(paths, ("good", "defective"), strict=True):
        raw = client.post("/predict?overlay=true&source==1%2B1", content=path.read_bytes()).json()
        form, ours = client.post("/predict", files={"any": (path.name, path.read_bytes())}).json(), model.predict(path)
        assert raw["decision"] == form["decision"] == decision and raw["score"] == form["score"] == ours.score
        assert raw["boxes"] == [box._asdict() for box in ours.boxes] and raw["threshold"] == model.threshold
        assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(raw["overlay"]))), ours.overlay(path))
        assert form["overlay"] is None
    main(["decisions", "--output_dir", str(tmp_path / "line")])
    rows = table(tmp_path / "line/decisions.csv")
    assert [row["source"] for row in rows] == ["'=1+1", "00.png", "'=1+1", "n0.png"]
    assert rows[3]["sha256"] == hashlib.sha256(paths[1].read_bytes()).hexdigest() and not rows[0]["image"]
    assert (tmp_path / "line" / rows[3]["image"]).read_bytes() == paths[1].read_bytes()
    version = hashlib.sha256((line_model / "model.json").read_bytes()).hexdigest()[:12]
    assert (float(rows[3]["score"]), rows[3]["model"], form["model_version"]) == (ours.score, version, version)
    assert metrics(client)["fedrobust_decisions_total", "defective"] == 2 and client.get("/health").status_code == 200
    assert "://" not in client.get("/openapi.json").text and client.get("/docs").status_code == 404


def test_a_frame_that_cannot_be_judged_is_a_recorded_error(line, good, tmp_path):
    noise = np.random.default_rng(0).normal(20, 3, (96, 96)).astype(np.uint8)
    frames = {
        "cannot be read": [b"", b"text", good[: len(good) // 2]],
        "is blank": [encoded(Image.new("RGB", (96, 96), colour)) for colour in ("black", "white", "red")]
        + [encoded(Image.fromarray(noise))],
        "is 96 x 48, and the model's were all 96 x 96": [encoded(Image.open(io.BytesIO(good)).crop((0, 0, 96, 48)))],
    }
    for cause, content in [(cause, content) for cause, each in frames.items() for content in each]:
        reply = client_of(line).post("/predict", content=content)
        assert (reply.status_code, reply.json()["decision"]) == (422, "error") and cause in reply.json()["error"]
    assert [row["decision"] for row in recorded(tmp_path / "line")] == ["error"] * 8
    for wrong in ({"files": {"a": ("a", good), "b": ("b", good)}}, {"content": good, "params": {"overlay": "maybe"}}):
        reply = client_of(line).post("/predict", **wrong)
        assert reply.is_client_error and reply.json()["decision"] == "error"


def test_no_threshold_and_no_finite_score_are_errors(line, line_model, good, tmp_path):
    vars(line.model.current.detector)["_judge"] = lambda patches: Judgement(np.full(patches.shape[:2], np.nan))
    reply = client_of(line).post("/predict", content=good)
    assert (reply.status_code, reply.json()["decision"]) == (500, "error") and "NaN" in reply.json()["error"]
    replace(load_model(line_model), threshold=None).save(line_model)
    client = client_of(inspector(line_model, tmp_path / "other"))
    assert "no threshold" in client.post("/predict", content=good).json()["error"]
    assert client.get("/health").status_code == 503


def test_a_full_record_gives_errors_until_there_is_room(line, good, tmp_path):
    client = client_of(line)
    line.record._db.execute("PRAGMA max_page_count = 1")  # no more pages than it has
    frames = exposures(good)
    replies = [client.post("/predict", content=next(frames), params={"source": "x" * 500}) for _ in range(10)]
    passed = [reply.json()["id"] for reply in replies if reply.json()["decision"] == "good"]
    assert passed == [row["id"] for row in recorded(tmp_path / "line")] and client.get("/health").status_code == 503
    assert (replies[-1].status_code, replies[-1].json()["decision"]) == (507, "error")
    line.record._db.execute("PRAGMA max_page_count = 1000")
    assert client.post("/predict", content=good).json()["id"] == len(passed) + 1 and client.get("/health").is_success


def test_kept_images_stay_within_their_limit_and_marked_ones_stay(line_model, lesson_run, tmp_path):
    defect = (lesson_run / "plants/a/NG/n0.png").read_bytes()
    client = client_of(inspector(line_model, tmp_path / "line", kept_bytes=int(2.5 * len(defect))))
    for number, frame in zip(range(1, 6), exposures(defect), strict=False):
        client.post("/predict", content=frame)
        if number == 2:
            assert client.post("/feedback/2?verdict=wrong").json() == {"id": 2, "label": "good"}
    assert sorted(int(path.stem) for path in (tmp_path / "line/kept").iterdir()) == [2, 4, 5]
    assert [row["id"] for row in recorded(tmp_path / "line") if row["image"]] == [2, 4, 5]


def test_a_pass_that_was_wrong_needs_its_own_image_again(line, good, lesson_run, tmp_path):
    client = client_of(line)
    client.post("/predict", content=good, params={"source": str(lesson_run / "plants/a/OK/00.png")})
    for number, content, cause in (
        (1, b"", "was not kept"),
        (1, good + b" ", "another image"),
        (7, good, "no decision"),
    ):
        assert cause in client.post(f"/feedback/{number}?verdict=wrong", content=content).json()["error"]
    assert client.post("/feedback/1?verdict=wrong", files={"file": good}).json()["label"] == "defective"
    assert (tmp_path / "line/kept/00000001.png").read_bytes() == good
    assert client.post("/feedback/1?verdict=right").json()["label"] == "good"


def test_requests_past_a_limit_or_without_the_token_are_refused(line, good, monkeypatch, tmp_path):
    guarded, open_client = client_of(line, TOKEN), client_of(line, most_bytes=len(good), most_waiting=1)
    for path in ("/health", "/metrics", "/openapi.json"):
        assert guarded.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert guarded.get(path, headers={"Authorization": f"Bearer {TOKEN}"}).is_success
    for headers in ({"Origin": "http://page.invalid"}, {"Host": "page.invalid"}):
        assert open_client.post("/predict", content=good, headers=headers).status_code == 403
    for body in (good + b" ", iter([good, b" "])):  # the second has no stated length
        assert open_client.post("/predict", content=body).status_code == 413
    busy, go_on, inspect = threading.Event(), threading.Event(), line.inspect
    monkeypatch.setattr(line, "inspect", lambda frame, *_: (busy.set(), go_on.wait(60), inspect(frame))[-1])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(open_client.post, "/predict", content=good)
        busy.wait(60)
        second, health = open_client.post("/predict", content=good), open_client.get("/health")
        go_on.set()
    assert (second.status_code, second.json()["decision"]) == (503, "error")
    assert health.status_code == 503 and "waiting" in health.json()["error"] and open_client.get("/health").is_success
    assert first.result().json()["id"] == len(recorded(tmp_path / "line")) == 1


def test_a_new_model_is_taken_up_and_a_broken_one_is_not(line, line_model, good):
    client, model = client_of(line), load_model(line_model)

    def threshold():
        line.model.refresh()
        return client.post("/predict", content=good).json()["threshold"]

    replace(model, threshold=None).save(line_model)
    assert threshold() == 1 and "no threshold" in client.get("/health").json()["model_refused"]
    replace(model, threshold=2.0).save(line_model)
    (line_model / "global_memory_bank.npz").write_bytes(b"half")
    assert threshold() == 1 and "damaged" in client.get("/health").json()["model_refused"]
    shutil.rmtree(line_model)
    assert threshold() == 1
    replace(model, threshold=2.0).save(line_model)
    assert threshold() == 2 and client.get("/health").json()["model_refused"] is None


def test_a_dimmer_lamp_is_named_in_the_reply_the_metrics_the_log_and_the_record(line, lesson_run, tmp_path, caplog):
    client = client_of(line)
    for path in sorted(lesson_run.glob("plants/a/OK/*")):
        reply = client.post("/predict", content=encoded(ImageEnhance.Brightness(Image.open(path)).enhance(0.8))).json()
    assert (
        re.fullmatch(r"(19|20|21)% darker since \d{4}-\d\d-\d\d \d\d:\d\d", reply["drift"][0])
        and not reply["defect_run"]
    )
    assert "darker" in recorded(tmp_path / "line")[-1]["drift"] and caplog.text.count("darker") == 1
    assert metrics(client)["fedrobust_drift_ratio", "brightness"] == pytest.approx(0.8, abs=0.02)
    assert metrics(client)["fedrobust_drift", "noise"] == 0


def test_records_of_this_format_open_and_later_or_foreign_ones_are_refused(tmp_path):
    shutil.copytree(FIXTURES / "line_record", tmp_path, dirs_exist_ok=True)
    main(["feedback", "mark", "--output_dir", str(tmp_path), "2", "wrong"])
    main(["decisions", "--output_dir", str(tmp_path)])
    rows = table(tmp_path / "decisions.csv")
    assert [(row["decision"], row["label"]) for row in rows] == [("good", "good"), ("defective", "good"), ("error", "")]
    for version, cause in ((3, "upgrade fedrobust"), (0, "did not write it")):
        sqlite3.connect(tmp_path / "decisions.sqlite").execute(f"PRAGMA user_version = {version}").connection.close()
        with pytest.raises(FedRobustError, match=cause):
            Record(tmp_path, create=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host 0.0.0.0", "needs --token_file"),
        ("--token_file short", "at least 16"),
        ("--tls short short", "no PEM certificate"),
        ("--max_megabytes 999", "from 1 to 256"),
        ("--port 0", "holds no model.json"),
    ],
)
def test_bad_settings_end_it_before_it_listens(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("secret")
    with pytest.raises(SystemExit, match=cause):
        main(["serve", "--model", "m", "--output_dir", "o", *flags.split()])


def answers(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_over_tls_eight_callers_lose_nothing_while_the_model_is_replaced(line_model, good, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    pem, port, stop = [tmp_path / "cert.pem", tmp_path / "key.pem"], free_port(), threading.Event()
    made = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=line -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*made.split(), "-out", pem[0], "-keyout", pem[1]], check=True, capture_output=True)
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", "utf-8")
    flags = ["--model", line_model, "--output_dir", tmp_path / "line", "--port", port, "--tls", *pem]
    trust = {"verify": ssl.create_default_context(cafile=pem[0]), "headers": {"Authorization": f"Bearer {TOKEN}"}}
    client, replies = httpx.Client(base_url=f"https://127.0.0.1:{port}", trust_env=False, timeout=60, **trust), []

    def call(number):
        frames = exposures(encoded(Image.open(io.BytesIO(good)).point(lambda level: level + number)))
        while not stop.is_set():
            replies.append(client.post("/predict", content=next(frames)).raise_for_status().json())

    with started("serve", *flags, "--token_file", tmp_path / "token"), ThreadPoolExecutor(8) as pool:
        wait_for(lambda: answers(client), lambda: "it never answered")
        callers = pool.map(call, range(8))
        try:
            wait_for(lambda: replies, lambda: "no reply")
            source = shutil.copytree(line_model, tmp_path / "source")
            main(["calibrate", f"--model={source}", f"--output_dir={line_model}", "--overwrite", "--threshold=2"])
            wait_for(lambda: replies[-1]["threshold"] == 2, lambda: "the new model was not taken up")
        finally:
            stop.set()
        list(callers)
    rows = recorded(tmp_path / "line")
    assert sorted((r["id"], r["model_version"]) for r in replies) == [(row["id"], row["model"]) for row in rows]
    assert len({row["model"] for row in rows}) == 2


@pytest.mark.slow
def test_the_guide_from_camera_to_plc(lesson_run, tmp_path):
    if not shutil.which("curl"):
        pytest.skip("curl is not on the PATH")
    port, page = str(free_port()), (REPOSITORY / "docs/serving.md").read_text("utf-8")
    (tmp_path / "run").symlink_to(lesson_run / "out")
    shutil.copy(lesson_run / "plants/a/NG/n0.png", tmp_path / "part.png")
    export, serve, *calls = doc_commands("serving")[0].replace("8000", port).replace("north", "a").splitlines()[1:]
    assert serve.split()[1:] == re.search(r"ExecStart=\S+ (.*)", page)[1].replace("8000", port).split()
    with started(*export.split()[1:], cwd=tmp_path) as process:
        assert process.wait() == 0
    with started(*serve.split()[1:], cwd=tmp_path):
        wait_for(
            lambda: answers(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)), lambda: "no answer"
        )
        for call in (line for line in calls if line.startswith("curl")):
            printed = subprocess.run(call, shell=True, cwd=tmp_path, capture_output=True, text=True).stdout
            assert '"decision":"defective"' in printed
        plc = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1].replace("8000", port)
        for image, passes in ((lesson_run / "plants/a/OK/00.png", True), ("part.png", False), ("missing.png", False)):
            assert (subprocess.run(["bash", "-c", plc, "plc", image], cwd=tmp_path).returncode == 0) == passes
    assert [row["decision"] for row in recorded(tmp_path / "line")[:4]] == ["defective"] * 2 + ["good", "defective"]
