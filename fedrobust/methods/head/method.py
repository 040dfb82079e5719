"""The sites train a small head on the frozen backbone's patches together, beside their banks and lessons."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field

from fedrobust.bank.search import clip_rows
from fedrobust.core.errors import require
from fedrobust.data.images import Photo
from fedrobust.data.truth import kind_name
from fedrobust.methods.evidence import Variant
from fedrobust.methods.head import attacks
from fedrobust.methods.head.kinds import KINDS
from fedrobust.methods.head.model import VOTES, BankWithHead
from fedrobust.methods.head.network import FOLDS, layout, untrained
from fedrobust.methods.head.shared import HEADS, SharedHead
from fedrobust.methods.head.site import MOMENTUM, TrainingSite
from fedrobust.methods.images import SiteImages
from fedrobust.methods.lessons import Lessons
from fedrobust.methods.lessons.cross_validation import Learns
from fedrobust.methods.lessons.method import THROUGH_THE_BANK
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Model, Shape
from fedrobust.robustness.defences import weights_rule
from fedrobust.updates import PerImageVectors, Round, Weights
from fedrobust.updates.base import UpdateShape
from fedrobust.updates.messages import RoundTranscript
from fedrobust.updates.weights import WEIGHTS

_MOST_KINDS = 64
_MOST_OF_A_KIND = 20.0  # about as many defects as one site counts for, in what a kind looks like
_TRAINING = Weights(momentum=MOMENTUM)
_NAMING = PerImageVectors(KINDS, of_defects=True, kept_apart=True, is_screened=False)

KindNames = Annotated[
    Sequence[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]],
    Field(max_length=_MOST_KINDS),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]


class Head(Lessons):
    """A round of lessons, then rounds of training, and last one that tells the kinds of defect apart.

    Args:
        rounds: The rounds of training. A federation that goes on from standing heads takes half as many.
        kinds: The kinds of defect that the sites teach each other to name. No name leaves a site.
    """

    trains_on_held_out = True
    when_private: ClassVar[str | None] = "private_lesson"
    own_attacks = attacks.ATTACKS
    lost_when_merged_again = "the trained head, which held what they sent; run again without them to have it back"

    def __init__(
        self,
        settings: Settings,
        rounds: Annotated[int, Field(ge=1, le=200)] = 12,
        kinds: KindNames = (),
    ) -> None:
        super().__init__(settings)
        self._training_rounds = rounds
        self._kinds = list(dict.fromkeys(map(kind_name, kinds)))
        self.rounds = self._with_training(rounds)

    def _with_training(self, count: int) -> list[Round]:
        return [self._lesson_round, *[_TRAINING] * count, *([_NAMING] if self._kinds else [])]

    @staticmethod
    def params_for_kinds(kinds: Sequence[str]) -> dict[str, Any]:
        return {"kinds": sorted(kinds[:_MOST_KINDS])} if kinds else {}

    def for_patches(self, shape: Shape) -> Self:
        method = super().for_patches(shape)
        method.num_weights = FOLDS * sum(layout(shape[2]))
        return method

    def _training(self, images: SiteImages) -> TrainingSite:
        return TrainingSite(self._measured(images), self._training_rounds, self._kinds)

    def _heads_of(self, shared: SharedHead) -> np.ndarray:
        return shared.heads if shared.heads.size else untrained(self.shape[2], self.settings.seed)

    @property
    def _shape_of_kinds(self) -> UpdateShape:
        return len(self._kinds), self.shape[2] + 1

    # The rounds

    def update_shape(self, round: Round, shared: Model | None) -> UpdateShape:
        return self._shape_of_kinds if round.name == KINDS else super().update_shape(round, shared)

    def local_update(self, round: Round, shared: Any, images: SiteImages) -> np.ndarray:
        """The site's lesson, its change to the heads, or what each kind of its defects looks like."""
        if round.name not in (WEIGHTS, KINDS):
            return super().local_update(round, shared, images)
        require(shared and self.could_publish(shared), "was sent a model that does not fit the method of its config")
        if not self._measured(images).can_learn:
            return np.zeros(self.update_shape(round, shared), np.float32)
        if round.name == KINDS:
            return self._training(images).sums_by_kind(self._heads_of(shared), self._kinds)
        return self._training(images).change(shared, self._heads_of(shared))

    def aggregate(self, round: Any, shared: Any, combined: Any) -> SharedLessons:
        shared = shared or SharedHead()
        if round.name == WEIGHTS:
            heads = self._heads_of(shared) + combined.reshape(FOLDS, -1)
            return replace(shared, heads=heads, trained_rounds=shared.trained_rounds + 1)
        if round.name == KINDS:
            by_site = combined.rows
            teachers, kinds = np.nonzero(by_site.any(2))
            sums = clip_rows(by_site, _MOST_OF_A_KIND).sum(0)
            pairs = np.column_stack([np.array(combined.sites)[teachers], kinds])
            return replace(shared, kinds=sums, kind_teachers=pairs)
        return super().aggregate(round, shared, combined)

    def resumed(self, standing: Model, has_news: bool) -> tuple[Self, Model] | None:
        assert isinstance(standing, SharedHead)
        method = copy.copy(self)
        method.rounds = self._with_training((self._training_rounds + 1) // 2 if has_news else 0)
        return method, SharedHead(heads=standing.heads, trained_rounds=standing.trained_rounds)

    @staticmethod
    def load(arrays: Arrays) -> Any:
        if VOTES in arrays:
            return BankWithHead.load(arrays)
        return SharedHead.load(arrays) if HEADS in arrays else Lessons.load(arrays)

    def could_publish(self, model: Model) -> bool:
        return (
            isinstance(model, SharedHead)
            and model.normal is None
            and model.heads.shape in ((0, 0), (FOLDS, self.num_weights // FOLDS))
            and model.kinds.shape in ((0, 0), self._shape_of_kinds)
        )

    # A site's own model

    def _learner(self, shared: SharedLessons, images: SiteImages) -> Learns:
        return self._training(images).learner(shared)

    # What a run reports of it

    def refusals(self) -> Iterator[str]:
        if self.settings.rounds > 1:
            yield "federated.num_rounds: model.params.rounds sets the rounds of training"
        yield from super().refusals()

    def substitutions(self, attack: str) -> Iterator[str]:
        strategy = self.settings.rule.strategy
        if strategy != self.rule_in_effect:
            yield f"{strategy} works on banks, so the weights are combined by {self.rule_in_effect}"
        if attack in THROUGH_THE_BANK:
            yield (
                f"the attack {attack} spoils the attackers' own banks, and reaches other sites only through their "
                "lessons and their training; model.lessons_only: false measures it where rows are shared"
            )

    @property
    def rule_in_effect(self) -> str:
        return weights_rule(self.settings.rule.strategy)

    @property
    def what_leaves(self) -> list[str]:
        words = ["one lesson from its defective images", "changes to the weights of a head that its images train"]
        return [*words, "a direction and a count for each agreed kind of defect"] if self._kinds else words

    def _trained_on(self, teachers: Sequence[SiteImages]) -> list[Photo]:
        return [photo for site in teachers for photo in (*site.good, *site.held_out, *site.accepted)]

    def ablations(
        self, shared: SharedLessons, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> dict[str, Variant]:
        """The arms of `lessons`, none of which has a head, and what that method would have installed."""
        found = super().ablations(shared, images, teachers, test)
        site = self._measured(images)
        if not site.can_learn:
            return found | {"no_head": found["no_lessons"]}
        validation = self._cross_validation(shared, images, teachers, test)
        return found | {"no_head": validation.variant(site.learner(shared), shared)}

    def kinds_from_others(self, shared: Any, images: SiteImages) -> list[str]:
        if not self._measured(images).can_learn:
            return []
        taught = {kind for site, kind in shared.kind_teachers.tolist() if site != images.site}
        return sorted({self._kinds[kind] for kind in taught} - {photo.kind for photo in images.defective})

    def membership_scores(
        self, transcript: Sequence[RoundTranscript], sites: Sequence[SiteImages], defective: bool
    ) -> np.ndarray | None:
        """The attack on the lesson, joined with one on the heads as each site's own changes have moved them."""
        by_lesson = super().membership_scores(transcript, sites, defective)
        (seen,) = [each for each in transcript if each.request.statistic == WEIGHTS]
        shared: Any = seen.request.model
        by_heads = []
        for site, peer in zip(sites, [*sites[1:], sites[0]], strict=True):
            candidates = site.defective if defective else [*site.good, *site.held_out]
            if not candidates:
                continue
            if not self._measured(peer).can_learn:
                by_heads.append(np.zeros(len(candidates)))
                continue
            departure = seen.by_site[site.site] - seen.total / len(seen.by_site)
            moved = self._heads_of(shared) + departure.reshape(FOLDS, -1).astype(np.float32)
            by_heads.append(attacks.memorised(self._training(peer), moved, candidates, defective))
        assert by_lesson is not None
        return np.sum([scores / max(scores.std(), 1e-12) for scores in (by_lesson, np.concatenate(by_heads))], 0)
