"""A served line's figures for Prometheus."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from fedrobust.line.drift import CAUSES
from fedrobust.line.inspector import Inspector
from fedrobust.line.record import Decision, Verdict

_SCORE_BUCKETS = (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)


class Metrics:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict = {"namespace": "fedrobust", "registry": self._registry}
        self.refused = Counter("refused", "Requests that got no decision", ["status"], **ours)
        self._decisions = Counter("decisions", "Decisions on frames", ["decision"], **ours)
        self._seconds = Histogram("decision_seconds", "From a frame's bytes to its recorded decision", **ours)
        self._scores = Histogram("score_over_threshold", "Over 1 is rejected", buckets=_SCORE_BUCKETS, **ours)
        self._drift = Gauge("drift", "1 while this has changed", ["cause"], **ours)
        self._change = Gauge("drift_ratio", "Its value over the usual one, while it has changed", ["cause"], **ours)
        self._defect_run = Gauge("defect_run", "1 while far more parts are rejected than usual", **ours)
        self._model = Info("model", "The model in use", **ours)
        for verdict in get_args(Verdict):
            self._decisions.labels(verdict)

    def count(self, decision: Decision, seconds: float) -> None:
        self._decisions.labels(decision.decision).inc()
        self._seconds.observe(seconds)
        if decision.score is not None and decision.threshold:
            self._scores.observe(decision.score / decision.threshold)

    def text(self) -> bytes:
        monitor = self._inspector.monitor
        ratios = {drift.cause: drift.ratio for drift in monitor.drift}
        for cause in CAUSES:
            self._drift.labels(cause).set(cause in ratios)
            self._change.labels(cause).set(ratios.get(cause, 1))
        self._defect_run.set(bool(monitor.defect_run))
        self._model.info({"version": self._inspector.model.current.version})
        return generate_latest(self._registry)
