"""The station's page, and what it asks of the line."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from datetime import datetime, time
from http import HTTPStatus
from importlib.resources import files
from itertools import chain, islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, StringConstraints
from starlette.exceptions import HTTPException

from fedrobust.core.errors import require
from fedrobust.core.files import csv_line
from fedrobust.line.history import History, Queue, Search
from fedrobust.line.http_guards import STATION
from fedrobust.line.inspector import Frame
from fedrobust.line.line import Line
from fedrobust.line.marks import frame_of, mark_part
from fedrobust.line.record import COLUMNS, PLACES, Marking, Verdict
from fedrobust.station.jobs import Jobs
from fedrobust.station.live import PREVIEW_SIDE, LiveView, as_jpeg
from fedrobust.station.sessions import LIFETIME_SECONDS, Session, Sessions, are_equal

_ROWS_ON_A_PAGE = 50
_LINES_AT_ONCE = 1000
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SAFE_PAGE = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
Json = dict[str, Any]
Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=60)]
Number = Annotated[int, Field(ge=0, lt=2**63)]
Time = Annotated[datetime | None, Query(gt=datetime(1971, 1, 1), lt=datetime(3000, 1, 1))]


class SignIn(BaseModel):
    name: Annotated[Name, StringConstraints(min_length=1)]
    token: str = ""


class Change(BaseModel):
    """`last_seen` is the number of the latest mark that the screen showed, or 0 for none."""

    last_seen: Number


class NewMark(Change):
    label: Literal["good", "defective"]
    kind: Name = ""


class ModelChange(BaseModel):
    """`version` is that of the model which the screen showed."""

    product: str
    version: str


def _search(
    source: Annotated[str, Query(max_length=500)] = "",
    since: Time = None,
    until: Time = None,
    decision: Verdict | None = None,
    model: str = "",
    product: str | None = None,
) -> Search:
    return Search(source, since, until, decision, model, product)


class _Door:
    """Lets people in. Without a token, anybody on this machine may look, and a name is needed only to change things."""

    def __init__(self, sessions: Sessions, token: str | None) -> None:
        self._sessions = sessions
        self._token = token

    @staticmethod
    def _cookie_name(request: Request) -> str:
        """A browser sends one host's cookies to all of its ports."""
        return f"fedrobust_{request.url.port or 0}"

    def _session(self, request: Request) -> Session | None:
        return self._sessions.read(request.cookies.get(self._cookie_name(request), ""))

    async def viewer(self, request: Request, response: Response) -> None:
        response.headers["Cache-Control"] = "no-store"
        if self._token and not self._session(request):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "sign in first")

    async def operator(self, request: Request) -> str:
        """The name of whoever has sent this change from the station's own page."""
        session = self._session(request)
        if not session:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "sign in first")
        if not are_equal(request.headers.get("x-csrf-token", ""), session.csrf):
            raise HTTPException(HTTPStatus.FORBIDDEN, "this page is of another session; load it again")
        return session.name

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/session")
        def session(request: Request) -> Json:
            found = self._session(request)
            return {"needs_token": bool(self._token)} | (found._asdict() if found else {})

        @router.post("/session")
        def sign_in(request: Request, response: Response, given: SignIn) -> None:
            if self._token and not are_equal(given.token.strip(), self._token):
                raise HTTPException(HTTPStatus.UNAUTHORIZED, "that is not this line's token")
            response.set_cookie(
                self._cookie_name(request),
                self._sessions.cookie_for(given.name),
                max_age=LIFETIME_SECONDS,
                path=STATION,
                secure=request.url.scheme == "https",
                httponly=True,
                samesite="strict",
            )

        @router.delete("/session", dependencies=[Depends(self.operator)])
        def sign_out(request: Request, response: Response) -> None:
            response.delete_cookie(self._cookie_name(request), path=STATION)

        return router


def _looking(line: Line, live: LiveView) -> APIRouter:
    """The live view, and looking back."""
    router = APIRouter()
    folder = line.record.folder
    Wanted = Annotated[Search, Depends(_search)]

    @router.get("/live")
    def live_state() -> Json:
        return live.state() | {"alarms": list(map(asdict, line.alarms)), "products": list(line.inspectors)}

    @router.get("/decisions")
    def decisions(search: Wanted, before: Number | None = None) -> Json:
        with closing(History(folder)) as history:
            rows = history.newest(search, _ROWS_ON_A_PAGE + 1, before)
        return {"rows": rows[:_ROWS_ON_A_PAGE], "has_more": len(rows) > _ROWS_ON_A_PAGE}

    @router.get("/decisions.csv")
    def export(search: Wanted) -> Response:
        def pieces() -> Iterator[str]:
            with closing(History(folder)) as history:
                lines = map(csv_line, chain([COLUMNS], history.export(search)))
                yield from iter(lambda: "".join(islice(lines, _LINES_AT_ONCE)), "")

        headers = {"Content-Disposition": 'attachment; filename="decisions.csv"', "Cache-Control": "no-store"}
        return StreamingResponse(pieces(), media_type="text/csv", headers=headers)

    @router.get("/charts")
    def charts(search: Wanted) -> Json:
        with closing(History(folder)) as history:
            kinds, places = history.defects(search)
            found = {"rates": history.rates(search), "alarms": history.alarms(_ROWS_ON_A_PAGE)}
        return found | {"kinds": list(kinds.items()), "places": places, "side": PLACES}

    @router.get("/decisions/{number}/image")
    def image(number: int, whole: bool = False) -> Response:
        jpeg = None if whole else live.preview(number)
        if not jpeg:
            row = line.record.get(number)
            inspector = line.inspectors.get(row["product"])
            model = inspector.model.current.detector if inspector else None
            frame = live.frame(number) or Frame.decoded(row["source"], frame_of(line.record, row) or b"", model)
            if not frame.picture:
                raise HTTPException(HTTPStatus.NOT_FOUND, f"no picture of decision {number} was kept")
            jpeg = as_jpeg(frame.picture, None if whole else PREVIEW_SIDE)
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "no-store"})

    return router


def _reviewing(line: Line, live: LiveView, door: _Door) -> APIRouter:
    router = APIRouter()
    Who = Annotated[str, Depends(door.operator)]

    @router.get("/queue/{queue}")
    def next_in(queue: Queue, before: Number | None = None) -> Json:
        with closing(History(line.record.folder)) as history:
            return {"next": history.next_to_review(queue, before), "waiting": history.waiting()}

    @router.get("/decisions/{number}")
    def decision(number: int) -> Json:
        row = line.record.get(number)
        with closing(History(line.record.folder)) as history:
            return row | {"marks": history.marks_of(number), "kinds": history.marked_kinds(row["product"])}

    @router.post("/decisions/{number}/mark")
    def mark(number: int, given: NewMark, who: Who) -> Json:
        frame = live.frame(number)
        marking = Marking(given.label, given.kind, who)
        mark_part(line.record, number, marking, frame.content if frame else None, given.last_seen)
        return decision(number)

    @router.post("/decisions/{number}/undo")
    def undo(number: int, given: Change, who: Who) -> Json:
        line.record.undo_mark(number, given.last_seen, who)
        return decision(number)

    return router


def _changing_models(line: Line, jobs: Jobs, door: _Door) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    def models() -> Json:
        found = [
            {
                "product": product,
                "version": each.model.current.version,
                "note": each.model.current.detector.threshold_note,
            }
            for product, each in line.inspectors.items()
        ]
        return {"models": found, "can_learn": bool(jobs.samples), "job": jobs.last and asdict(jobs.last)}

    @router.post("/models/{action}")
    def change(
        action: Literal["learn", "rollback"], given: ModelChange, who: Annotated[str, Depends(door.operator)]
    ) -> Json:
        inspector = line.inspectors.get(given.product)
        require(inspector and inspector.model.version_in_folder() == given.version, "the model has changed meanwhile")
        start = jobs.learn if action == "learn" else jobs.roll_back
        start(given.product, who)
        return models()

    return router


def add_station(app: FastAPI, line: Line, jobs: Jobs, token: str | None, shifts: Sequence[time]) -> None:
    """Serve the screen at /. The app's guards keep other pages out."""
    door = _Door(Sessions(line.record.folder, token), token)
    live = LiveView(History(line.record.folder), shifts)
    line.listeners.append(live)
    static = {file.name: file.read_bytes() for file in files("fedrobust.station").joinpath("static").iterdir()}

    @app.get("/", include_in_schema=False)
    @app.get(f"{STATION}/static/{{name}}", include_in_schema=False)
    async def page(name: str = "station.html") -> Response:
        if name not in static:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        return Response(static[name], media_type=_MEDIA_TYPES[name[name.rindex(".") :]], headers=_SAFE_PAGE)

    app.include_router(door.routes(), prefix=STATION, include_in_schema=False)
    for router in (_looking(line, live), _reviewing(line, live, door), _changing_models(line, jobs, door)):
        app.include_router(router, prefix=STATION, include_in_schema=False, dependencies=[Depends(door.viewer)])
