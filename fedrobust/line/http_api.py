"""The HTTP interface of `fedrobust serve`."""

import asyncio
import base64
import io
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fedrobust.core import __version__
from fedrobust.core.errors import FedRobustError
from fedrobust.line.http_guards import Guards, Limits
from fedrobust.line.inspector import Fault, Frame
from fedrobust.line.line import Line
from fedrobust.line.marks import mark
from fedrobust.line.metrics import Metrics
from fedrobust.line.record import ERROR, MarkConflict, RecordError, Verdict

_STATUS = {
    None: HTTPStatus.OK,
    Fault.FRAME: HTTPStatus.UNPROCESSABLE_ENTITY,
    Fault.PRODUCT: HTTPStatus.NOT_FOUND,
    Fault.MODEL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Fault.RECORD: HTTPStatus.INSUFFICIENT_STORAGE,
}
_STATUS_OF_ERRORS: dict[type, HTTPStatus] = {RecordError: _STATUS[Fault.RECORD], MarkConflict: HTTPStatus.CONFLICT}
_LONGEST_SOURCE = 500
_STUCK_SECONDS = 60
Name = Annotated[str, Query(max_length=60)]
_BINARY = {"type": "string", "format": "binary"}
_IMAGE_BODY = {
    "application/octet-stream": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
}


class Box(BaseModel):
    left: int
    top: int
    right: int
    bottom: int
    score: float


class BoxInMillimetres(BaseModel):
    left_mm: float
    top_mm: float
    right_mm: float
    bottom_mm: float


class Reply(BaseModel):
    decision: Verdict | Literal["waiting"] = Field(
        description="Let a part through only if this is 'good'. It is 'waiting' until all views of a part have come"
    )
    view_decision: Verdict | None = Field(default=None, description="Of this frame, if it is one view of a part")
    error: str | None = None
    id: int | None = Field(default=None, description="The decision's number in the record")
    score: float | None = None
    threshold: float | None = None
    boxes: list[Box] = Field(default=[], description="In the image's pixels, the worst first")
    boxes_mm: list[BoxInMillimetres] = Field(default=[], description="The same boxes, if the model has a scale")
    rejected_by: str | None = Field(default=None, description="Which of the model's scores rejected the part")
    kind: str | None = Field(default=None, description="The likely kind of defect, or 'a new kind'")
    model_version: str | None = None
    drift: list[str] = Field(default=[], description="What has changed since the model was made")
    defect_run: str | None = Field(default=None, description="Set while far more parts are rejected than usual")
    overlay: str | None = Field(default=None, description="A PNG in base64, if it was asked for")


class Health(BaseModel):
    status: Literal["ok", "error"]
    error: str | None
    model_version: str
    model_refused: str | None = Field(description="Why the newer model in the folder is not in use")
    drift: list[str]


class Marked(BaseModel):
    id: int
    label: Verdict


def _json(content: BaseModel, status: int, headers: Any = None) -> Response:
    return JSONResponse(content.model_dump(), status, headers)


async def _image(request: Request) -> tuple[str, bytes]:
    """The body, or a form's one file with its name."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return "", await request.body()
    async with request.form(max_files=1) as form:
        for _, file in form.multi_items():
            if isinstance(file, UploadFile):
                return file.filename or "", await file.read()
    raise HTTPException(HTTPStatus.BAD_REQUEST, "the form holds no file")


async def _hang_up(request: Request, gone: threading.Event) -> None:
    """Sets the event once the caller of a request whose body has been read has closed its connection."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    gone.set()


def _decide(
    line: Line, metrics: Metrics, product: str, frame: Frame, overlay: bool, caller_has_gone: Callable[[], bool]
) -> Response:
    started = time.perf_counter()
    drawn = io.BytesIO()
    inspector = line.inspectors.get(product)
    if inspector and frame.content is not None and not caller_has_gone():
        decoded = Frame.decoded(frame.source, frame.content, inspector.model.current.detector)
        frame = replace(decoded, serial=frame.serial, part=frame.part)
    outcome = line.inspect(product, frame, caller_has_gone=caller_has_gone)
    found = outcome.inspection
    decision = found.decision
    prediction = found.prediction
    if overlay and prediction and frame.picture:
        prediction.overlay(frame.picture).save(drawn, "PNG", compress_level=1)
    boxes = prediction.boxes if prediction else []
    in_millimetres = map(prediction.in_millimetres, boxes) if prediction else ()
    reply = Reply(
        decision=outcome.verdict,
        view_decision=decision.decision if decision.view_of else None,
        error=decision.error or outcome.error,
        id=found.number,
        score=decision.score,
        threshold=decision.threshold,
        boxes=[Box(**box._asdict()) for box in boxes],
        boxes_mm=[BoxInMillimetres(**box._asdict()) for box in in_millimetres if box],
        rejected_by=prediction.rejected_by if prediction else None,
        kind=prediction.kind if prediction else None,
        model_version=decision.model or None,
        drift=[drift.text for drift in inspector.monitor.drift] if inspector else [],
        defect_run=(inspector and inspector.monitor.defect_run) or None,
        overlay=base64.b64encode(drawn.getvalue()).decode() or None,
    )
    metrics.seconds.observe(time.perf_counter() - started)
    return _json(reply, _STATUS[found.fault])


class _Queue:
    """Counts the whole requests that wait for their answer."""

    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._arrivals = list[float]()

    @property
    def trouble(self) -> str:
        """Why a new frame would get no decision."""
        if len(self._arrivals) >= self._most_waiting:
            return f"{len(self._arrivals)} requests are waiting, which is the limit"
        waited = time.monotonic() - min(self._arrivals, default=time.monotonic())
        return f"a frame has waited {waited:.0f} seconds for its decision" if waited > _STUCK_SECONDS else ""

    @contextmanager
    def place(self) -> Iterator[None]:
        if len(self._arrivals) >= self._most_waiting:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, self.trouble, {"Retry-After": "1"})
        arrival = time.monotonic()
        self._arrivals.append(arrival)
        try:
            yield
        finally:
            self._arrivals.remove(arrival)


def _health(line: Line, queue: _Queue) -> Health:
    def by_product(texts: Mapping[str, list[str]]) -> list[str]:
        return [f"{product}: {text}" if product else text for product, each in texts.items() for text in each if text]

    inspectors = line.inspectors.items()
    error = line.trouble or queue.trouble or None
    return Health(
        status="error" if error else "ok",
        error=error,
        model_version="; ".join(by_product({name: [each.model.current.version] for name, each in inspectors})),
        model_refused="; ".join(by_product({name: [each.model.refused] for name, each in inspectors})) or None,
        drift=by_product({name: [drift.text for drift in each.monitor.drift] for name, each in inspectors}),
    )


def make_app(line: Line, limits: Limits, decides: bool = True) -> FastAPI:
    """Without `decides` it takes no frames, as another thread gives them to the line."""
    # FastAPI's own pages for browsing the description load their scripts from outside hosts.
    app = FastAPI(title="fedrobust", version=__version__, docs_url=None, redoc_url=None)
    metrics = Metrics(line)
    line.listeners.append(metrics)
    scoring = ThreadPoolExecutor(1, "scoring")
    queue = _Queue(limits.most_waiting)

    def refusal(_: Request, error: Exception) -> Response:
        status = HTTPStatus.INTERNAL_SERVER_ERROR.value
        text = str(error)
        headers = None
        if isinstance(error, HTTPException):
            status = error.status_code
            text = error.detail
            headers = error.headers
        elif isinstance(error, RequestValidationError):
            status = HTTPStatus.UNPROCESSABLE_ENTITY
            text = f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}"
        elif isinstance(error, FedRobustError | ClientDisconnect):
            status = _STATUS_OF_ERRORS.get(type(error), HTTPStatus.BAD_REQUEST)
        metrics.refused.labels(int(status)).inc()
        return _json(Reply(decision=ERROR, error=text), status, headers)

    for kind in (HTTPException, RequestValidationError, FedRobustError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refusal)
    app.add_middleware(Guards, limits=limits, refusal=refusal)
    refused: dict[int | str, Any] = {"default": {"model": Reply, "description": "The decision is 'error'"}}
    takes_image = {"responses": refused, "openapi_extra": {"requestBody": {"content": _IMAGE_BODY}}}

    async def predict(request: Request, overlay: bool = False, source: str = "", product: str = "") -> Response:
        """Decide on one image. `source` names it in the record, as a serial number would. `product` picks the model."""
        gone = threading.Event()
        with queue.place():
            try:
                name, content = await _image(request)
            except ClientDisconnect:
                name = ""
                content = None
                gone.set()
            caller = request.client.host if request.client else ""
            frame = Frame(
                (source or name or caller)[:_LONGEST_SOURCE], content, serial=source, part=source[:_LONGEST_SOURCE]
            )
            listening = None if gone.is_set() else asyncio.create_task(_hang_up(request, gone))
            try:
                return await asyncio.wrap_future(
                    scoring.submit(_decide, line, metrics, product[:_LONGEST_SOURCE], frame, overlay, gone.is_set)
                )
            finally:
                if listening:
                    listening.cancel()

    if decides:
        app.post("/predict", response_model=Reply, **takes_image)(predict)  # type: ignore[arg-type]

    @app.post("/feedback/{id}", **takes_image)  # type: ignore[arg-type]
    async def feedback(
        request: Request, id: int, verdict: Literal["right", "wrong"], kind: Name = "", by: Name = ""
    ) -> Marked:
        """Mark a decision. Send the image again if the decision was a clear pass, and wrong."""
        with queue.place():
            _, content = await _image(request)
            label = await asyncio.to_thread(mark, line.record, id, verdict == "right", content or None, kind, by)
        return Marked(id=id, label=label)

    @app.get("/health", response_model=Health)
    async def health() -> Response:
        """503 while no part can pass."""
        found = _health(line, queue)
        return _json(found, HTTPStatus.SERVICE_UNAVAILABLE if found.error else HTTPStatus.OK)

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app
