"""Each site trains its own head, and the federation shares one noisy sum of what its defects look like."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedrobust.data.images import Photo
from fedrobust.methods.evidence import Variant
from fedrobust.methods.head.method import Head, KindNames
from fedrobust.methods.images import SiteImages
from fedrobust.methods.lessons import Lessons, attacks
from fedrobust.methods.lessons.cross_validation import Learns
from fedrobust.methods.lessons.method import THROUGH_THE_BANK
from fedrobust.methods.lessons.pooling import lesson_rule, too_few_teachers
from fedrobust.methods.lessons.shared import LESSONS, NO_LESSONS, SharedLessons
from fedrobust.methods.private_lesson.shared import INFLUENCES, SharedRelease
from fedrobust.methods.private_lesson.site import ReadingSite
from fedrobust.methods.private_lesson.term import odd_direction, term
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Model
from fedrobust.robustness.defences import ROBUST
from fedrobust.updates import PerImageVectors, Round
from fedrobust.updates.messages import RoundTranscript

_RELEASE = PerImageVectors(LESSONS, of_defects=True, kept_apart=True, uses_shared=False)
_DEFECTS_THAT_PAY = 1.25  # for each unit of the noise's length; docs/results.md has the measurement


class PrivateLesson(Head):
    """One round, to which each defective photo adds a term that depends on no other photo. Good ones add nothing.

    Args:
        rounds: The rounds for which a site trains its own heads.
        kinds: Names that a site's own kinds of defect may have. Nothing of them is shared.
    """

    when_private = None
    adds_up_releases = True
    lost_when_merged_again = "the site's heads; run again without them to have those back"

    def __init__(
        self, settings: Settings, rounds: Annotated[int, Field(ge=1, le=200)] = 12, kinds: KindNames = ()
    ) -> None:
        super().__init__(settings, rounds, kinds)
        self.shares_scores = False
        self.rounds = [_RELEASE]

    # The round

    def contribute(self, round: Any, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        return term(odd_direction(patches, watched))

    def local_update(self, round: Round, shared: Any, images: SiteImages) -> np.ndarray:
        return self.private_sum(round, shared, images, images.defective)

    def aggregate(self, round: Any, shared: Any, combined: Any) -> SharedRelease:
        return SharedRelease.of(combined, self.settings.rule)

    def added_up(self, releases: Sequence[Any]) -> Model:
        return SharedRelease.added_up(releases)

    @staticmethod
    def load(arrays: Arrays) -> Any:
        return SharedRelease.load(arrays) if INFLUENCES in arrays else Head.load(arrays)

    def could_publish(self, model: Model) -> bool:
        return isinstance(model, SharedRelease) and model.normal is None and len(model.total) == self.shape[2] + 1

    def _part_of_lesson(self, shared: SharedLessons, images: SiteImages, defects: Sequence[Photo]) -> np.ndarray:
        """A photo whose budget is spent is in an earlier release, so it counts too."""
        return self.private_sum(_RELEASE, None, replace(images, spent=frozenset()), defects)

    def planted_sum(self, round: Round, shared: Any, images: SiteImages, defects: Sequence[Photo]) -> np.ndarray:
        """The count stays positive, or the coordinator would give the lie no weight."""
        reversed_sum = super().planted_sum(round, shared, images, defects)
        return np.append(reversed_sum[:-1], -reversed_sum[-1])

    # A site's own model

    def received(self, shared: Any, images: SiteImages) -> SharedLessons:
        assert isinstance(shared, SharedRelease)
        return shared

    def _learner(self, shared: SharedLessons, images: SiteImages) -> Learns:
        return ReadingSite.of(self._training(images))

    # What a run reports of it

    def substitutions(self, attack: str) -> Iterator[str]:
        strategy = self.settings.rule.strategy
        if self.rule_in_effect == ROBUST != strategy:
            yield f"{strategy} works on banks, so the releases are pooled by {ROBUST}"
        if attack in THROUGH_THE_BANK:
            yield f"the attack {attack} spoils only the attackers' own banks, as no good photo enters a release"

    def news(self, latest: Any, added_up: Any) -> str:
        return (
            f"as far as the noise shows, this round released about {latest.defects:.0f} defects, and the private "
            f"lesson now holds about {added_up.defects:.0f}"
        )

    def cautions(self, shared: SharedLessons, f: int) -> Iterator[str]:
        yield too_few_teachers(self.settings.rule.strategy, len(shared.teachers), f)

    @property
    def rule_in_effect(self) -> str:
        return lesson_rule(self.settings.rule.strategy)

    @property
    def what_leaves(self) -> list[str]:
        return ["one sum over its defective images"]

    def ablations(
        self, shared: SharedLessons, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> dict[str, Variant]:
        return {"local_no_lessons": Lessons.ablations(self, NO_LESSONS, images, [images], test)["local_no_lessons"]}

    def kinds_from_others(self, shared: Any, images: SiteImages) -> list[str]:
        return []

    def photos_that_pay(self, noise_std: float) -> int:
        return math.ceil(_DEFECTS_THAT_PAY * noise_std * math.sqrt(self.shape[2]))

    def privacy_facts(self, shared: Any, transcript: Sequence[RoundTranscript]) -> dict[str, Any]:
        return {"noisy_defects": shared.defects}

    def membership_scores(
        self, transcript: Sequence[RoundTranscript], sites: Sequence[SiteImages], defective: bool
    ) -> np.ndarray | None:
        """A photo that is in a release draws it towards its own term. A good one is tried in the same way."""
        (seen,) = transcript
        scores = []
        for site in sites:
            candidates = site.defective if defective else [*site.good, *site.held_out]
            if candidates:
                terms = np.array(list(self.contributions(_RELEASE, None, site, candidates)))
                scores.append(terms @ attacks.departure(seen, site.site, terms))
        return np.concatenate(scores)
