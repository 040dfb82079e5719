"""Who may see and change what at the station."""

from datetime import datetime, time

import pytest
from fastapi.testclient import TestClient
from helpers import inspector, recorded

from fedrobust.line.http_api import make_app
from fedrobust.line.http_guards import Limits
from fedrobust.line.inspector import Frame
from fedrobust.line.line import Line
from fedrobust.station import sessions
from fedrobust.station.jobs import Jobs
from fedrobust.station.live import shift_start
from fedrobust.station.routes import add_station

TOKEN = "correct-horse-battery"
READS = ("live", "decisions", "decisions.csv", "decisions/1", "decisions/1/image", "charts", "models", "queue/passed")
MARK = {"label": "good", "last_seen": 0}


@pytest.fixture
def station(line_model, lesson_run, tmp_path):
    line = Line({"": inspector(line_model, tmp_path / "line")})
    line.inspect("", Frame.decoded("part", (lesson_run / "plants/a/NG/n0.png").read_bytes()))

    def station(token=None):
        app = make_app(line, Limits(token, 10**6, 4))
        add_station(app, line, Jobs({"": line_model}, tmp_path / "line", None), token, [time(6)])
        return TestClient(app, "http://127.0.0.1:8000")

    return station


def sign_in(client, token=""):
    assert client.post("/station/session", json={"name": "first shift", "token": token}).is_success
    return {"X-CSRF-Token": client.get("/station/session").json()["csrf"]}


def test_with_a_token_nothing_of_the_line_shows_before_signing_in_and_a_session_is_no_token(station):
    client = station(TOKEN)
    assert client.get("/").is_success and {client.get(f"/station/{path}").status_code for path in READS} == {401}
    assert client.post("/station/session", json={"name": "x", "token": "wrong"}).status_code == 401
    sign_in(client, TOKEN)
    assert {client.get(f"/station/{path}").status_code for path in READS} == {200}
    cookie = {"Cookie": "; ".join(f"{name}={value}" for name, value in client.cookies.items())}
    assert client.post("/feedback/1?verdict=wrong", headers=cookie).status_code == 401
    assert station(TOKEN).get("/station/live", headers=cookie).is_success  # after a restart
    assert station(TOKEN + "2").get("/station/live", headers=cookie).status_code == 401


def test_a_change_needs_a_session_its_csrf_token_and_the_stations_own_origin(station, tmp_path):
    client = station()
    assert client.get("/station/live").is_success
    assert client.post("/station/decisions/1/mark", json=MARK).status_code == 401
    own = sign_in(client)
    others = ({"Origin": "http://page.invalid"}, {"Origin": "http://127.0.0.1:9"}, {"Origin": "null"})
    others += ({"Sec-Fetch-Site": "same-site"}, {"Host": "rebound.invalid"})
    for headers in ({}, {"X-CSRF-Token": "guess"}, *(own | other for other in others)):
        assert client.post("/station/decisions/1/mark", json=MARK, headers=headers).status_code == 403
    assert {client.get("/station/decisions/1/image", headers=other).status_code for other in others} == {403}
    assert not recorded(tmp_path / "line")[0]["label"]
    marked = client.post("/station/decisions/1/mark", json=MARK, headers=own | {"Origin": "http://127.0.0.1:8000"})
    assert marked.json()["marked_by"] == "first shift"
    assert client.post("/station/decisions/1/mark", json=MARK, headers=own).status_code == 409
    stale = client.post("/station/models/rollback", json={"product": "", "version": "0"}, headers=own)
    assert "changed meanwhile" in stale.json()["error"]


@pytest.mark.parametrize(
    "path",
    ["decisions?since=0001-01-01T00:00", "decisions?before=-1", f"decisions/{2**70}", "queue/x", "static/..%2Fjobs.py"],
)
def test_a_bad_request_is_refused_with_its_cause(station, path):
    reply = station().get(f"/station/{path}")
    assert reply.is_client_error and reply.json()["error"]


def test_a_cookie_that_is_changed_or_too_old_is_no_session(tmp_path, monkeypatch):
    known = sessions.Sessions(tmp_path, None)
    cookie = known.cookie_for("früh.")
    assert known.read(cookie).name == "früh." and known.read(cookie).csrf not in cookie
    assert not any(known.read(text) for text in ("", "..", "ü", "41" + cookie, cookie[:-1]))
    monkeypatch.setattr(sessions, "LIFETIME_SECONDS", -1)
    assert not known.read(known.cookie_for("late"))


def test_the_night_shift_began_the_day_before():
    starts = [time(22), time(6), time(14)]
    assert shift_start(datetime(2027, 1, 5, 3), starts) == datetime(2027, 1, 4, 22)
    assert shift_start(datetime(2027, 1, 5, 14), starts) == datetime(2027, 1, 5, 14)
