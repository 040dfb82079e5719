"""A running line: a model for each product, one record, and the alarms that stand."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, Protocol

from fedrobust.core.errors import unknown
from fedrobust.core.parallel import repeating
from fedrobust.core.progress import log
from fedrobust.line.inspector import Fault, Frame, Inspection, Inspector
from fedrobust.line.record import DEFECTIVE, ERROR, Decision, Record, RecordError, Stamp, Verdict, storable, timestamp
from fedrobust.line.views import OpenParts, Part

ONLY_PRODUCT = ""  # the name of a model that is served by itself
_SECONDS_BETWEEN_CHECKS = 0.25


@dataclass(frozen=True)
class Alarm:
    """Something that an operator should look at. One of the whole line has no `product`."""

    product: str
    cause: str
    text: str
    started: str = ""
    ended: str | None = None
    number: int | None = None  # in the record


@dataclass(frozen=True)
class Outcome:
    """A frame's inspection, and what may be done with its part, which differs where the frame is one view of it."""

    inspection: Inspection
    verdict: Verdict | Literal["waiting"]
    error: str | None


class Listener(Protocol):
    """Is told what happens on a line. It must return at once."""

    def decided(self, inspection: Inspection, frame: Frame | None) -> None: ...

    def alarm_changed(self, alarm: Alarm, standing: list[Alarm]) -> None: ...


class Line:
    """One thread at a time may call `inspect`.

    Args:
        idle_seconds: How long there may be no frame before that is an alarm.
    """

    def __init__(
        self, inspectors: Mapping[str, Inspector], parts: OpenParts | None = None, idle_seconds: float = 60
    ) -> None:
        self.inspectors = inspectors
        self.record: Record = next(iter(inspectors.values())).record
        self.listeners = list[Listener]()
        self.alarms = list[Alarm]()
        self._parts = parts or OpenParts({}, 0)
        self._idle_seconds = idle_seconds
        self._last_frame = time.monotonic()
        self._last_frame_time = datetime.now().astimezone()
        self.record.end_alarms()

    @property
    def trouble(self) -> str:
        """Why no part of some product can pass now, if that is so."""
        troubles = {product: inspector.trouble for product, inspector in self.inspectors.items()}
        return "; ".join(f"{product}: {text}" if product else text for product, text in troubles.items() if text)

    # Deciding

    def inspect(
        self,
        product: str,
        frame: Frame,
        stamp: Stamp | None = None,
        caller_has_gone: Callable[[], bool] = lambda: False,
    ) -> Outcome:
        self._last_frame = time.monotonic()
        self._last_frame_time = datetime.now().astimezone()
        self._close_late_parts()
        view_of = self._parts.product_of(product)
        refusal = self._refusal(product, view_of, frame)
        if refusal:
            found = self._recorded(product, frame.source, ERROR, refusal, stamp)
            return Outcome(replace(found, fault=found.fault or Fault.PRODUCT), ERROR, found.decision.error)
        found = self.inspectors[product].inspect(frame, stamp, caller_has_gone, view_of)
        self._tell(lambda listener: listener.decided(found, frame))
        if view_of is None or found.fault is Fault.RECORD:
            return Outcome(found, found.decision.decision, found.decision.error)
        part = self._parts.add(view_of, frame.part, product, found.decision.decision)
        if part.missing:
            return Outcome(found, part.verdict_so_far, part.error if part.verdict_so_far == ERROR else None)
        whole = self._close(part)
        return Outcome(replace(found, fault=whole.fault or found.fault), whole.decision.decision, whole.decision.error)

    def _refusal(self, product: str, view_of: str | None, frame: Frame) -> str:
        if product in self.inspectors:
            needs_serial = view_of is not None and not frame.part
            return f"{product} is a view of {view_of}, so source must be the part's serial number" * needs_serial
        if ONLY_PRODUCT in self.inspectors:
            return f"{frame.source}: is of the product {product!r}, and this line's one model has no product's name"
        return f"{frame.source}: {unknown('product', product, self.inspectors)}"

    def _close(self, part: Part) -> Inspection:
        rejected_by = ", ".join(part.views_with(DEFECTIVE)) or None
        return self._recorded(part.product, part.serial, part.verdict, part.error, rejected_by=rejected_by)

    def _close_late_parts(self, all_of_them: bool = False) -> None:
        for part in self._parts.give_up(all_of_them):
            self._close(part)

    def _recorded(
        self,
        product: str,
        source: str,
        verdict: Verdict,
        error: str | None,
        stamp: Stamp | None = None,
        rejected_by: str | None = None,
    ) -> Inspection:
        """Record a decision that no model has made."""
        decision = Decision(
            time=timestamp(datetime.now(UTC)),
            source=storable(source),
            decision=verdict,
            error=error and storable(error),
            product=storable(product),
            rejected_by=rejected_by,
        )
        try:
            found = Inspection(decision, self.record.add(decision, None, 0, stamp))
        except RecordError as failure:
            unrecorded = replace(decision, decision=ERROR, error=f"the decision could not be recorded: {failure}")
            found = Inspection(unrecorded, fault=Fault.RECORD)
        self._tell(lambda listener: listener.decided(found, None))
        return found

    def _tell(self, news: Callable[[Listener], None]) -> None:
        """No listener can change a decision, or keep the others from hearing of it."""
        for listener in self.listeners:
            try:
                news(listener)
            except Exception:
                log.exception("%s failed", type(listener).__name__)

    # Alarms

    def _causes_for_alarm(self) -> Iterator[Alarm]:
        if time.monotonic() - self._last_frame > self._idle_seconds:
            yield Alarm("", "stopped", f"no frame has come since {self._last_frame_time:%Y-%m-%d %H:%M:%S}")
        for product, inspector in self.inspectors.items():
            monitor = inspector.monitor
            texts = {
                "frozen" if inspector.is_frozen else "trouble": inspector.trouble,
                "defect run": monitor.defect_run,
                "model refused": inspector.model.refused,
            }
            yield from (Alarm(product, cause, text) for cause, text in texts.items() if text)
            yield from (Alarm(product, f"drift in {drift.cause}", drift.text) for drift in monitor.drift)

    def check(self) -> None:
        """Close the parts whose views are late, and raise and end alarms."""
        self._close_late_parts()
        before = {(alarm.product, alarm.cause): alarm for alarm in self.alarms}
        now = timestamp(datetime.now(UTC))
        standing = []
        changed = []
        for alarm in self._causes_for_alarm():
            known = before.pop((alarm.product, alarm.cause), None)
            standing.append(replace(known, text=alarm.text) if known else self._noted(replace(alarm, started=now)))
            changed += [] if known else standing[-1:]
        changed += [self._noted(replace(alarm, ended=now)) for alarm in before.values()]
        self.alarms = standing
        for alarm in changed:
            self._tell(lambda listener: listener.alarm_changed(alarm, standing))  # noqa: B023 (it is called at once)

    def _noted(self, alarm: Alarm) -> Alarm:
        """The alarm as the record now has it. It stands even if the record cannot be written."""
        with suppress(RecordError):
            values = alarm.product, alarm.cause, storable(alarm.text), alarm.started, alarm.ended
            return replace(alarm, number=self.record.note_alarm(alarm.number, *values))
        return alarm

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Another thread calls `check` meanwhile. At the end no part is left waiting."""
        try:
            with repeating(self.check, _SECONDS_BETWEEN_CHECKS, "alarms"):
                yield
        finally:
            self._close_late_parts(all_of_them=True)
            self.check()
            with suppress(RecordError):
                self.record.end_alarms()
