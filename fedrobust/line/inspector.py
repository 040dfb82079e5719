"""From a frame's bytes to a recorded decision. Whatever goes wrong on the way is an error, and never a pass."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto

import numpy as np
from PIL import Image

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.data import picture
from fedrobust.data.decoding import decode
from fedrobust.data.images import picture_of, pixel_digest
from fedrobust.detector.detector import Detector, View
from fedrobust.line.drift import Drift, DriftMonitor
from fedrobust.line.frozen import REMEMBERED, FrozenCamera
from fedrobust.line.history import BORDERLINE
from fedrobust.line.live_model import NO_THRESHOLD, LiveModel, Loaded
from fedrobust.line.record import (
    DEFECTIVE,
    ERROR,
    GOOD,
    MODELS,
    PLACES,
    Decision,
    KeptImage,
    Record,
    RecordError,
    Stamp,
    storable,
    timestamp,
)
from fedrobust.scoring.prediction import Prediction

_MOST_BOXES = 20  # of one frame, in the record
_BLANK = 2.0  # grey levels of structure
_ERRORS_IN_A_ROW = 20  # after which the line is no longer called healthy
_SEARCHED = 200  # decisions, for this product's last frames before a restart
_FROZEN = "is the very picture of an earlier frame, so the camera is frozen"
_HUNG_UP = "its caller hung up before it was answered"


class Fault(Enum):
    FRAME = auto()
    PRODUCT = auto()
    MODEL = auto()
    RECORD = auto()


@dataclass(frozen=True)
class Frame:
    """A file's bytes with their picture, or with the reason that there is none."""

    source: str
    content: bytes | None
    picture: Image.Image | None = None
    suffix: str = ".bin"
    error: str = ""
    serial: str = ""  # where the source names one part
    part: str = ""  # the name that all views of that part have in common

    @classmethod
    def decoded(cls, source: str, content: bytes, model: Detector | None = None) -> "Frame":
        try:
            found = decode(source, content)
            image = picture_of(source, found, model.features.bit_depth if model else None)
            return cls(source, content, model.checked(image) if model else image, found.suffix)
        except FedRobustError as error:
            return cls(source, content, error=str(error))


@dataclass(frozen=True)
class Inspection:
    decision: Decision
    number: int | None = None  # in the record
    fault: Fault | None = None
    prediction: Prediction | None = None


def _least_structure(model: Detector) -> float:
    """Less than this is a blank frame. A plain product has little structure when all is well."""
    if not model.reference or not len(model.reference.pictures):
        return _BLANK
    structures = np.exp(model.reference.pictures[:, picture.STRUCTURE])
    of_parts = structures[structures > np.median(structures) / 10]  # blank frames may have been filed as good
    return min(_BLANK, float(of_parts.min()) / 2)


def fit_view(frame: Frame, model: Detector) -> tuple[View, np.ndarray]:
    """What the model sees of a frame, and its measures. A frame that is not fit to be scored is refused."""
    require(frame.picture, frame.error)
    assert frame.picture
    view = model.view(frame.picture)
    require(not view.error, f"{frame.source}: {view.error}")
    measures = picture.measure(view.picture, model.ignore)
    require(math.exp(measures[picture.STRUCTURE]) >= _least_structure(model), f"{frame.source}: is blank")
    return view, measures


def _with_findings(decision: Decision, prediction: Prediction) -> Decision:
    """The decision with the model's score, and where and why it rejects."""
    height, width = prediction.anomaly_map.shape
    decision = replace(decision, decision=GOOD, score=prediction.score, width=width, height=height)
    if not prediction.is_defective:
        return decision
    boxes = prediction.boxes[:_MOST_BOXES]
    row = PLACES * (boxes[0].top + boxes[0].bottom) // (2 * height)
    column = PLACES * (boxes[0].left + boxes[0].right) // (2 * width)
    return replace(
        decision,
        decision=DEFECTIVE,
        boxes=json.dumps([box._asdict() for box in boxes]),
        place=row * PLACES + column,
        rejected_by=prediction.rejected_by,
        kind=prediction.kind,
    )


class Inspector:
    """Decides on the frames of one product. One thread at a time may call `inspect`.

    Args:
        kept_bytes: The room for images that nobody has marked.
        sampled_share: The share of clear passes whose image is kept, for review.
    """

    def __init__(
        self, model: LiveModel, record: Record, kept_bytes: int, product: str = "", sampled_share: float = 0.0
    ) -> None:
        self._product = product
        self._sampled_share = sampled_share
        self.model = model
        self.record = record
        self._kept_bytes = kept_bytes
        model.keep_copies_in(record.folder / MODELS)
        self.monitor = DriftMonitor(None)
        self._monitored = ""
        self._unrecorded = ""  # why the last decision could not be recorded
        self._errors = 0  # in a row
        self._last_error = ""
        self.is_frozen = False
        latest = [row for row in reversed(record.latest(_SEARCHED)) if row["sha256"] and row["product"] == product]
        earlier = [(row["sha256"], row["source"]) for row in latest[-REMEMBERED:]]
        self._camera = FrozenCamera(earlier)

    @property
    def trouble(self) -> str:
        """Why no part can pass now, if that is so."""
        if self.model.current.detector.threshold is None:
            return NO_THRESHOLD
        unrecorded = self._unrecorded or self.record.loss
        if unrecorded:
            return unrecorded
        if self.is_frozen:
            return "the camera is frozen: it sends the same picture again"
        if self._errors >= _ERRORS_IN_A_ROW:
            return f"the last {self._errors} frames were all errors, the latest as {self._last_error}"
        return ""

    def _check_fresh(self, frame: Frame, sha256: str | None) -> None:
        assert frame.picture and sha256
        was_frozen = self.is_frozen
        self.is_frozen = self._camera.is_stale(frozenset([sha256, pixel_digest(frame.picture)]), frame.serial)
        if self.is_frozen and not was_frozen:
            log.error("%s: %s", frame.source, _FROZEN)
        require(not self.is_frozen, f"{frame.source}: {_FROZEN}")

    def inspect(
        self,
        frame: Frame,
        stamp: Stamp | None = None,
        caller_has_gone: Callable[[], bool] = lambda: False,
        view_of: str | None = None,
    ) -> Inspection:
        """Decide on a frame, and record that. A decision that its caller can no longer hear is an error."""
        now = datetime.now(UTC)
        loaded = self.model.current
        fault = Fault.FRAME
        error = None
        prediction = None
        sha256 = None if frame.content is None else hashlib.sha256(frame.content).hexdigest()
        try:
            require(not caller_has_gone(), f"{frame.source}: {_HUNG_UP}")
            view, measures = fit_view(frame, loaded.detector)
            self._check_fresh(frame, sha256)
            fault = Fault.MODEL
            require(loaded.detector.threshold is not None, NO_THRESHOLD)
            (scored,) = loaded.detector.from_views([view])
            require(math.isfinite(scored.score), f"{frame.source}: its score is not finite")
            self._watch(loaded, now, measures, scored)
            require(not caller_has_gone(), f"{frame.source}: {_HUNG_UP}")
            prediction = scored
        except Exception as failure:  # such as a lack of memory, or a kind of model from another package
            error = storable(str(failure) or type(failure).__name__)
        self._errors, self._last_error = (self._errors + 1, error) if error else (0, "")
        decision = Decision(
            time=timestamp(now),
            source=storable(frame.source),
            sha256=sha256,
            decision=ERROR,
            threshold=loaded.detector.threshold,
            model=loaded.version,
            error=error,
            drift="; ".join(drift.text for drift in self.monitor.drift),
            product=self._product,
            view_of=view_of,
        )
        decision = _with_findings(decision, prediction) if prediction else decision
        image = KeptImage(frame.content, frame.suffix) if frame.content and self._is_worth_keeping(decision) else None
        try:
            number = self.record.add(decision, image, self._kept_bytes, stamp)
        except RecordError as failure:
            if not self._unrecorded:
                log.error("no decision can be recorded, so each is an error: %s", failure)
            self._unrecorded = f"the decision could not be recorded: {failure}"
            return Inspection(replace(decision, decision=ERROR, score=None, error=self._unrecorded), fault=Fault.RECORD)
        if self._unrecorded:
            log.info("decisions are being recorded again")
        self._unrecorded = ""
        return Inspection(decision, number, None if prediction else fault, prediction)

    def _is_worth_keeping(self, decision: Decision) -> bool:
        """Clear passes are sampled by their hash, which has nothing to do with what they show."""
        if decision.score is None or decision.score >= BORDERLINE * (decision.threshold or 0):
            return True
        return int((decision.sha256 or "")[:8], 16) < self._sampled_share * 16**8

    def _watch(self, loaded: Loaded, now: datetime, measures: np.ndarray, prediction: Prediction) -> None:
        before: list[Drift] = self.monitor.drift
        was_running = self.monitor.defect_run
        model = loaded.detector
        if self._monitored != loaded.version:
            limit = model.false_alarms.upper_limit if model.false_alarms else 0.0
            self.monitor = DriftMonitor(model.reference, limit)
            self._monitored = loaded.version
            before = []
        self.monitor.see(now, measures, prediction.score, bool(prediction.is_defective))
        old, new = ({drift.cause: drift.text for drift in each} for each in (before, self.monitor.drift))
        for cause in new.keys() - old.keys():
            log.warning("drift: %s", new[cause])
        for cause in old.keys() - new.keys():
            log.info("the drift in %s has ended", cause)
        if self.monitor.defect_run and not was_running:
            log.warning("%s", self.monitor.defect_run)
