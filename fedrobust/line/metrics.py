"""A served line's figures for Prometheus."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from fedrobust.line.drift import CAUSES
from fedrobust.line.inspector import Frame, Inspection
from fedrobust.line.line import Alarm, Line
from fedrobust.line.record import Verdict

_SCORE_BUCKETS = (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)


class Metrics:
    """A line's listener. With several products, a drift or a run of any of them counts."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict = {"namespace": "fedrobust", "registry": self._registry}
        self.refused = Counter("refused", "Requests that got no decision", ["status"], **ours)
        self._decisions = Counter("decisions", "Decisions on parts", ["decision"], **ours)
        self.seconds = Histogram("decision_seconds", "From a frame's bytes to its recorded decision", **ours)
        self._scores = Histogram("score_over_threshold", "Over 1 is rejected", buckets=_SCORE_BUCKETS, **ours)
        self._drift = Gauge("drift", "1 while this has changed", ["cause"], **ours)
        self._change = Gauge("drift_ratio", "Its value over the usual one, while it has changed", ["cause"], **ours)
        self._defect_run = Gauge("defect_run", "1 while far more parts are rejected than usual", **ours)
        self._model = Info("model", "The model in use", **ours)
        for verdict in get_args(Verdict):
            self._decisions.labels(verdict)

    def alarm_changed(self, alarm: Alarm, standing: list[Alarm]) -> None:
        """The gauges are set when they are asked for."""

    def decided(self, inspection: Inspection, frame: Frame | None) -> None:
        decision = inspection.decision
        if not decision.view_of:
            self._decisions.labels(decision.decision).inc()
        if decision.score is not None and decision.threshold:
            self._scores.observe(decision.score / decision.threshold)

    def text(self) -> bytes:
        inspectors = self._line.inspectors.values()
        ratios = {drift.cause: drift.ratio for inspector in inspectors for drift in inspector.monitor.drift}
        for cause in CAUSES:
            self._drift.labels(cause).set(cause in ratios)
            self._change.labels(cause).set(ratios.get(cause, 1))
        self._defect_run.set(any(inspector.monitor.defect_run for inspector in inspectors))
        self._model.info({"version": " ".join(inspector.model.current.version for inspector in inspectors)})
        return generate_latest(self._registry)
