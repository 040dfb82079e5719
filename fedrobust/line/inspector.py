"""From a frame's bytes to a recorded decision. Whatever goes wrong on the way is an error, and never a pass."""

import hashlib
import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto

import numpy as np
from PIL import Image

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.data import picture
from fedrobust.data.decoding import decode
from fedrobust.data.images import picture_of
from fedrobust.detector.detector import Detector
from fedrobust.detector.prediction import Prediction
from fedrobust.line.drift import Drift, DriftMonitor
from fedrobust.line.live_model import NO_THRESHOLD, LiveModel, Loaded
from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, Decision, KeptImage, Record, RecordError, Stamp, storable

BORDERLINE = 0.9  # of the threshold
_BLANK = 2.0  # grey levels of structure


class Fault(Enum):
    FRAME = auto()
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


def _measures(frame: Frame, model: Detector) -> np.ndarray:
    """Of a frame that is fit to be scored."""
    require(frame.picture, frame.error)
    assert frame.picture
    reference, size = model.reference, frame.picture.size
    if reference and (usual := reference.size):
        require(size == usual, "{}: is {} x {}, and the model's were all {} x {}".format(frame.source, *size, *usual))
    measures = picture.measure(frame.picture, model.ignore)
    # A plain product has little structure when all is well.
    least = np.min(np.exp(reference.pictures[:, picture.STRUCTURE]) / 2 if reference else [], initial=_BLANK)
    require(math.exp(measures[picture.STRUCTURE]) >= least, f"{frame.source}: is blank")
    return measures


class Inspector:
    """One thread at a time may call `inspect`."""

    def __init__(self, model: LiveModel, record: Record, kept_bytes: int) -> None:
        self.model, self.record, self._kept_bytes = model, record, kept_bytes
        self.monitor, self._monitored = DriftMonitor(None), ""
        self.unrecorded = ""  # why the last decision could not be recorded

    def inspect(self, frame: Frame, stamp: Stamp | None = None) -> Inspection:
        now, loaded = datetime.now(UTC), self.model.current
        fault, error, prediction = Fault.FRAME, None, None
        try:
            measures, fault = _measures(frame, loaded.detector), Fault.MODEL
            require(loaded.detector.threshold is not None, NO_THRESHOLD)
            assert frame.picture
            scored = loaded.detector.predict(frame.picture)
            require(math.isfinite(scored.score), f"{frame.source}: its score is not finite")
            self._watch(loaded, now, measures, scored)
            prediction = scored
        except Exception as failure:  # such as a lack of memory, or a kind of model from another package
            error = storable(str(failure) or type(failure).__name__)
        decision = Decision(
            now.isoformat(timespec="milliseconds"),
            storable(frame.source),
            None if frame.content is None else hashlib.sha256(frame.content).hexdigest(),
            ERROR if not prediction else DEFECTIVE if prediction.is_defective else GOOD,
            prediction.score if prediction else None,
            loaded.detector.threshold,
            loaded.version,
            error,
            "; ".join(drift.text for drift in self.monitor.drift),
        )
        clear_pass = prediction and prediction.score < BORDERLINE * (prediction.threshold or 0)
        image = KeptImage(frame.content, frame.suffix) if frame.content and not clear_pass else None
        try:
            number = self.record.add(decision, image, self._kept_bytes, stamp)
        except RecordError as failure:
            if not self.unrecorded:
                log.error("no decision can be recorded, so each is an error: %s", failure)
            self.unrecorded = f"the decision could not be recorded: {failure}"
            return Inspection(replace(decision, decision=ERROR, score=None, error=self.unrecorded), fault=Fault.RECORD)
        if self.unrecorded:
            log.info("decisions are being recorded again")
        self.unrecorded = ""
        return Inspection(decision, number, None if prediction else fault, prediction)

    def _watch(self, loaded: Loaded, now: datetime, measures: np.ndarray, prediction: Prediction) -> None:
        before: list[Drift] = self.monitor.drift
        was_running, model = self.monitor.defect_run, loaded.detector
        if self._monitored != loaded.version:
            limit = model.false_alarms.upper_limit if model.false_alarms else 0.0
            self.monitor, self._monitored, before = DriftMonitor(model.reference, limit), loaded.version, []
        self.monitor.see(now, measures, prediction.score, bool(prediction.is_defective))
        old, new = ({drift.cause: drift.text for drift in each} for each in (before, self.monitor.drift))
        for cause in new.keys() - old.keys():
            log.warning("drift: %s", new[cause])
        for cause in old.keys() - new.keys():
            log.info("the drift in %s has ended", cause)
        if self.monitor.defect_run and not was_running:
            log.warning("%s", self.monitor.defect_run)
