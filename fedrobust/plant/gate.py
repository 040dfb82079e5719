"""A site's test of a new version against the model on its line, on its own defects and its held-out good images."""

from collections.abc import Sequence

from scipy.stats import binom

from fedrobust.core.schema import Record
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.federation.site import Site

# A few defects near the threshold fall either way with any new model, so only more than this share counts as a loss.
_MOST_LOST = 0.25
_CHANCE = 0.01


class GateResult(Record):
    """What the gate counted. Each pair is the line's model, and then the new one."""

    defects: int
    caught: tuple[int, int]
    good: int
    rejected: tuple[int, int]
    objection: str

    def __str__(self) -> str:
        outcome = f"refused, as {self.objection}" if self.objection else "taken"
        return (
            f"{outcome}: it catches {self.caught[1]} of {self.defects} defects (before: {self.caught[0]}) and rejects "
            f"{self.rejected[1]} of {self.good} good parts (before: {self.rejected[0]})"
        )


def try_at_gate(
    site: Site, line: Detector, new: Detector, defects: Sequence[Photo], false_alarm_rate: float | None = None
) -> GateResult:
    """Count both models' decisions. Each photo is judged by the heads that never saw it.

    A defect still counts in a lesson, so this is a check and not an estimate.
    `false_alarm_rate` is the one that the plant has chosen, if it is not the config's.
    """
    learned = {*line.trained_on, *new.trained_on, *line.suspects}
    good = [photo for photo in site.held_out if photo.sha256 not in learned]

    def count_rejected(model: Detector, photos: Sequence[Photo]) -> int:
        if model.threshold is None:
            return 0
        return int((site.images.scoring.unaware_scores(model.model, photos) > model.threshold).sum())

    caught_before = count_rejected(line, defects)
    caught = count_rejected(new, defects)
    rejected_before = count_rejected(line, good)
    rejected = count_rejected(new, good)
    rate = max(site.config.inference.false_alarm_rate, false_alarm_rate or 0)
    by_chance = binom.isf(_CHANCE, len(good), rate) if good else 0

    objection = ""
    if new.threshold is None and line.threshold is not None:
        objection = "it has no threshold"
    elif caught < (1 - _MOST_LOST) * caught_before:
        objection = "it passes defects that the line's model catches"
    elif rejected > max(rejected_before, by_chance):
        objection = "it rejects too many good parts"
    return GateResult(
        defects=len(defects),
        caught=(caught_before, caught),
        good=len(good),
        rejected=(rejected_before, rejected),
        objection=objection,
    )
