"""A site's test of a new model against the one on its line, on its own defects and its held-out good images."""

from collections.abc import Sequence
from dataclasses import replace

from scipy.stats import binom

from fedrobust.core.schema import Record
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.scoring import Scoring
from fedrobust.federation.opening import of_its_class
from fedrobust.federation.site import Site

# A few defects near the threshold fall either way with any new model, so only more than this share counts as a loss.
_MOST_LOST = 0.25
_CHANCE = 0.01


class GateResult(Record):
    """Each pair is the line's model, and then the new one."""

    defects: int
    caught: tuple[int, int]
    good: int
    rejected: tuple[int, int]
    objection: str

    def __str__(self) -> str:
        return (
            f"{f'refused, as {self.objection}' if self.objection else 'taken'}: it catches {self.caught[1]} of "
            f"{self.defects} defects (before: {self.caught[0]}) and rejects {self.rejected[1]} of {self.good} good "
            f"parts (before: {self.rejected[0]})"
        )


def going_alone(site: Site) -> Detector:
    """What a line starts with, and so what the first shared model is tested against."""
    return of_its_class(replace(site, config=site.config.without("differential_privacy"))).going_alone()


def try_at_gate(site: Site, line: Detector, new: Detector, defects: Sequence[Photo]) -> GateResult:
    """Defects that taught a model are scored by it all the same, so the counts are a check and not an estimate."""
    scoring, known = Scoring(site.store, keep=True), {*line.trained_on, *new.trained_on, *line.suspects}
    good = [photo for photo in site.held_out if photo.sha256 not in known]

    def over(model: Detector, photos: Sequence[Photo]) -> int:
        if model.threshold is None:
            return 0
        return int((scoring.image_scores(model.model, photos) > model.threshold).sum())

    caught, rejected = ((over(line, photos), over(new, photos)) for photos in (defects, good))
    by_chance = binom.isf(_CHANCE, len(good), site.config.inference.false_alarm_rate) if good else 0
    objections = {
        "it has no threshold": new.threshold is None and line.threshold is not None,
        "it passes defects that the line's model catches": caught[1] < (1 - _MOST_LOST) * caught[0],
        "it rejects too many good parts": rejected[1] > max(rejected[0], by_chance),
    }
    objection = next((text for text, holds in objections.items() if holds), "")
    return GateResult(defects=len(defects), caught=caught, good=len(good), rejected=rejected, objection=objection)
