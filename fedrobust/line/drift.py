"""Notices when a line's frames stop being like those that the model saw.

After each frame, the latest ones are ranked among the reference's images. A change is named if its rank sum is far out
and its size is worth a word, with the start that fits best. It ends when the latest frames rank as usual again.
"""

import math
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, ndtri

from fedrobust.data.picture import ACROSS, BRIGHTNESS, CONTRAST, DOWN, NOISE
from fedrobust.detector.reference import LEAST_IMAGES, Reference

CAUSES = ("brightness", "contrast", "sharpness", "noise", "scores")
_WINDOW = 50
_LEAST_FRAMES = 8
_RAISED_AT = 4.4  # standard deviations of the rank sum
_CLEARED_AT = 1.5
_CLEARED_OVER = 20  # frames
_LEAST_SPREADS = 0.6  # of the reference: a smaller change is no more than one lot's
_STRONG = 0.42  # a mean rank this far from the middle is more than defects alone do to a picture
_RUN_CHANCE = 1e-5
_LEAST_REJECT_RATE = 0.1
_LEAST_RUN = 12  # rejects, so that a changed picture is named first
_WATCHED = {  # the cause that each measure names, and the least change of its logarithm that is worth a word
    BRIGHTNESS: ("brightness", 0.08),
    CONTRAST: ("contrast", 0.22),
    ACROSS: ("sharpness", 0.08),
    DOWN: ("sharpness", 0.08),
    NOISE: ("noise", 0.25),
}
_LEAST_SCORE_CHANGE = 0.1
_WORDS = {
    "brightness": ("{} darker", "{} brighter"),
    "contrast": ("{} less contrast", "{} more contrast"),
    "sharpness": ("blurred, with edges {} less sharp", "edges {} sharper"),
    "scores": ("parts that pass score {} lower", "parts that pass score {} higher"),
}


class _Seen(NamedTuple):
    time: datetime
    value: float
    rank: float  # among the reference's values, from -0.5 to 0.5


class _Series:
    """Mann and Whitney's test of the latest frames against the reference, for each number of frames in the window."""

    def __init__(self, reference: np.ndarray, least_change: float, least_rank: float) -> None:
        self._reference = np.sort(reference)
        self._least_rank = least_rank
        self.usual = float(np.median(reference))
        self._seen = deque[_Seen](maxlen=_WINDOW)
        spread = float(np.median(np.abs(reference - self.usual))) / ndtri(0.75)
        self._least_change = max(least_change, _LEAST_SPREADS * spread)
        self.since: datetime | None = None
        self.change = 0.0
        self._frames = 0

    def change_over(self, frames: int) -> float:
        return float(np.median([seen.value for seen in self._seen][-frames:] or [self.usual])) - self.usual

    def see(self, time: datetime, value: float) -> None:
        known = len(self._reference)
        rank = np.searchsorted(self._reference, [value, np.nextafter(value, np.inf)]).mean() / known - 0.5
        self._seen.append(_Seen(time, value, rank))
        frames = np.arange(1, len(self._seen) + 1)
        ranks = np.cumsum([seen.rank for seen in reversed(self._seen)]) / frames
        deviations = ranks * np.sqrt(12 * frames * known / (frames + known + 1))
        if self.since:
            self._frames += 1
            latest = self.change_over(min(self._frames, _CLEARED_OVER))
            self.change = latest if latest * np.sign(self.change) >= self._least_change else self.change
            if np.sign(self.change) * deviations[:_CLEARED_OVER][-1] < _CLEARED_AT and self._frames >= _CLEARED_OVER:
                self.since = None
                self._seen.clear()
            return
        evidence = np.abs(deviations) * (frames >= _LEAST_FRAMES) * (np.abs(ranks) >= self._least_rank)
        for at in np.argsort(-evidence)[: np.sum(evidence > _RAISED_AT)]:
            # Frames come in lots that look alike, so fewer of them must show a larger change.
            change = self.change_over(at + 1)
            least = self._least_change * math.sqrt(_WINDOW / (at + 1))
            if change * np.sign(ranks[at]) >= least:
                self.since = self._seen[-at - 1].time
                self.change = change
                self._frames = at + 1
                return


@dataclass(frozen=True)
class Drift:
    cause: str
    ratio: float  # of its value to the usual one
    text: str


def _described(cause: str, series: _Series) -> Drift:
    assert series.since
    ratio = math.exp(series.change)
    since = series.since.astimezone()
    if cause == "noise":
        what = f"noisier by {math.exp(series.usual) * math.sqrt(max(0, ratio**2 - 1)):.1f} grey levels"
    else:
        what = _WORDS[cause][series.change > 0].format(f"{abs(ratio - 1):.0%}")
    return Drift(cause, ratio, f"{what} since {since:%Y-%m-%d %H:%M}")


class DriftMonitor:
    """Attributes:
    drift: What has changed, as of the last frame.
    defect_run: Says so if far more frames are rejected, or if scores are higher in a picture that has not changed.
    """

    def __init__(self, reference: Reference | None, false_alarm_limit: float = 0.0) -> None:
        self.drift = list[Drift]()
        self.defect_run = ""
        self._rejected = deque[bool](maxlen=_WINDOW)
        self._usual_rate = max(false_alarm_limit, _LEAST_REJECT_RATE)
        # Defects can be darker too. So rejected frames count only where the change is strong.
        self._passed = dict[int, _Series]()
        self._all = dict[int, _Series]()
        self._scores = list[_Series]()
        if reference and len(reference.pictures) >= LEAST_IMAGES:
            for at, (_, least) in _WATCHED.items():
                self._passed[at], self._all[at] = (_Series(reference.pictures[:, at], least, r) for r in (0, _STRONG))
        if reference and len(reference.scores):
            self._scores = [_Series(np.log(reference.scores.clip(1e-30)), _LEAST_SCORE_CHANGE, _STRONG)]

    def see(self, time: datetime, measures: np.ndarray, score: float, rejected: bool) -> None:
        for at, series in (*self._all.items(), *(() if rejected else self._passed.items())):
            series.see(time, measures[at])
        for series in () if rejected else self._scores:
            series.see(time, math.log(max(score, 1e-30)))
        self._rejected.append(rejected)
        changed = self._changed()
        self.drift = [_described(cause, series) for cause, series in changed.items()]
        found = self._run_of_rejects()
        if list(changed) == ["scores"] and changed["scores"].change > 0:  # as defects that pass do
            found = found or self.drift[0].text
            self.drift = []
        is_as_usual = self._all and not changed.keys() - {"scores"}
        advice = "the picture is as usual, so look at the parts" if is_as_usual else "look at the parts and the camera"
        self.defect_run = found and f"{found}; {advice}"

    def _changed(self) -> dict[str, _Series]:
        """Less noise is no fault, and comes with blur and darkness. More noise looks like sharper edges."""
        watched = [(_WATCHED[at][0], series) for at, series in (*self._all.items(), *self._passed.items())]
        found = dict[str, _Series]()
        for cause, series in (*watched, *(("scores", series) for series in self._scores)):
            if series.since and (cause != "noise" or series.change > 0):
                found.setdefault(cause, series)
        sharper = "sharpness" in found and found["sharpness"].change > 0
        if sharper and self._all[NOISE].change_over(_LEAST_FRAMES) >= _WATCHED[NOISE][1]:
            del found["sharpness"]
        return found

    def _run_of_rejects(self) -> str:
        counts = np.cumsum(list(self._rejected)[::-1])
        frames = np.arange(1, len(self._rejected) + 1)
        chances = np.where(counts < _LEAST_RUN, 1, bdtrc(counts - 1, frames, self._usual_rate))
        at = int(chances.argmin())
        if chances[at] > _RUN_CHANCE:
            return ""
        return f"{counts[at]} of the last {frames[at]} frames were rejected"
