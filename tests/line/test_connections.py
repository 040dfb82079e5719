"""What callers can do to a real server over a socket: be slow, say too much, stay idle, or hang up."""

import http.client
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
from helpers import exposures, inspector, recorded, wait_for

from fedrobust.compat import http_server
from fedrobust.line import http_guards
from fedrobust.line.http_api import make_app
from fedrobust.line.http_guards import Limits
from fedrobust.line.line import Line

START = b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\n"


@pytest.fixture
def line(line_model, tmp_path):
    return inspector(line_model, tmp_path / "line")


@pytest.fixture
def frames(lesson_run):
    return exposures((lesson_run / "plants/a/OK/00.png").read_bytes())


@pytest.fixture
def connect(line):
    """Opens a connection to a server whose queue has two places."""
    server = http_server.limited_server(make_app(Line({"": line}), Limits(None, 10**6, 2)), log_level="critical")
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as connections:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_for(lambda: server.started, lambda: "the server did not start")

        def connect():
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
            connection.connect()
            connection.auto_open = False
            return connections.enter_context(closing(connection))

        yield connect
        connections.close()
        server.should_exit = True
        thread.join()


def status(connection, frame=None):
    connection.request("POST" if frame else "GET", "/predict" if frame else "/health", frame)
    response = connection.getresponse()
    response.read()
    return response.status


def answer(connection):
    """All that the server says before it closes the connection."""
    with suppress(ConnectionError):
        return connection.sock.makefile("rb").read()
    return b""


def test_callers_that_never_finish_take_no_place_from_the_line(connect, frames):
    for _ in range(20):
        connect().send(START + b"Content-Length: 1000\r\n\r\nx")
        connect().send(START)
    assert status(connect(), next(frames)) == status(connect()) == 200


def test_slow_headers_and_bodies_are_cut_off_and_an_idle_controller_is_not(connect, frames, monkeypatch):
    monkeypatch.setattr(http_server, "SECONDS_FOR_HEADERS", 0.5)
    monkeypatch.setattr(http_guards, "_SECONDS_FOR_A_BODY", 0.5)
    idle, in_headers, in_body = connect(), connect(), connect()
    assert status(idle, next(frames)) == 200
    in_headers.send(START)
    in_body.send(START + b"Content-Length: 1000\r\n\r\nx")
    assert answer(in_headers) == b"" and answer(in_body).startswith(b"HTTP/1.1 408")
    time.sleep(5.5)  # after which uvicorn would by default have closed it
    assert status(idle, next(frames)) == 200


def test_headers_without_end_are_refused(connect):
    connection = connect()
    with suppress(ConnectionError):
        connection.send(START + b"X: " + b"x" * 8 * http_server.MOST_HEADER_BYTES)
    assert answer(connection)[:12] in (b"", b"HTTP/1.1 400") and status(connect()) == 200


def test_too_many_connections_push_out_the_silent_ones_and_not_the_controller(connect, frames, monkeypatch):
    monkeypatch.setattr(http_server, "MOST_CONNECTIONS", 5)
    controller = connect()
    assert status(controller, next(frames)) == 200
    silent = [connect() for _ in range(30)]
    assert [answer(connection) for connection in silent[:-4]] == [b""] * 26
    assert [status(connection) for connection in silent[-4:]] == [200] * 4
    assert status(controller, next(frames)) == 200


def test_a_frame_whose_caller_hangs_up_is_a_recorded_error(connect, line, frames, tmp_path, monkeypatch):
    inspect = line.inspect

    def once_it_has_gone(frame, stamp, caller_has_gone, view_of):
        wait_for(caller_has_gone, lambda: "the hang-up was not noticed", 30)
        return inspect(frame, stamp, caller_has_gone, view_of)

    monkeypatch.setattr(line, "inspect", once_it_has_gone)
    frame = next(frames)
    for sent in (frame, frame[:100]):
        with closing(connect()) as connection:
            connection.send(START + b"Content-Length: %d\r\n\r\n" % len(frame) + sent)
    wait_for(lambda: len(recorded(tmp_path / "line")) == 2, lambda: "not both were recorded", 30)
    assert all(row["decision"] == "error" and "hung up" in row["error"] for row in recorded(tmp_path / "line"))
