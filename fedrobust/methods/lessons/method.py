"""Each site learns what is normal from its own photos, and the federation shares what a defect looks like."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.holdout import LEAST_SCORES, can_standardise
from fedrobust.data.images import Photo
from fedrobust.methods.base import Method
from fedrobust.methods.evidence import Certified, GoodSamples, Taught, Variant
from fedrobust.methods.gaussian import Gaussian
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.images import HeldOut, SiteImages
from fedrobust.methods.lessons import attacks, stored
from fedrobust.methods.lessons.bank import centred_rows
from fedrobust.methods.lessons.cross_validation import CrossValidation, Learns
from fedrobust.methods.lessons.discriminant import TEACHING_PATCHES
from fedrobust.methods.lessons.learner import Learner
from fedrobust.methods.lessons.model import BankWithLessons
from fedrobust.methods.lessons.pooling import SUM, lesson_rule, too_few_teachers
from fedrobust.methods.lessons.shared import LESSONS, NO_LESSONS, SharedLessons
from fedrobust.methods.lessons.site import MeasuredSite
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Model, Shape
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.robustness.defences import ROBUST, traceable_rule
from fedrobust.scoring.cached import Scoring
from fedrobust.updates import PerImageVectors, Round, Rows
from fedrobust.updates.messages import RoundTranscript

THROUGH_THE_BANK = ("plant_defects", "mislabelled")  # attacks


class Lessons(Method):
    """Rounds that share what is normal, if any do, and then one in which each site sends its lesson.

    Under privacy the first are a Gaussian's, in whose space the lessons are then released.
    """

    is_personal = True
    looks_for_specks = True
    own_attacks = attacks.ATTACKS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.shares_scores = settings.shares_good_parts
        self._gaussian = Gaussian(settings)
        self._lesson_round = PerImageVectors(LESSONS, of_defects=True, kept_apart=True, uses_shared=settings.private)
        if settings.private:
            self.rounds = [*self._gaussian.rounds, self._lesson_round]
        elif settings.shares_good_parts:
            self.rounds = [Rows(traceable=True), self._lesson_round]
        else:
            self.rounds = [self._lesson_round]

    def for_patches(self, shape: Shape) -> Self:
        method = super().for_patches(shape)
        method._gaussian = self._gaussian.for_patches(shape)
        return method

    def _measured(self, images: SiteImages) -> MeasuredSite:
        return MeasuredSite.of(images, self.settings)

    # The rounds

    def local_update(self, round: Round, shared: SharedLessons | None, images: SiteImages) -> np.ndarray:
        """Rows of the site's bank, or its lesson: the sum of its defects' directions."""
        if isinstance(round, Rows):
            patches = len(images.good) * self.shape[0] * self.shape[1]
            return self._measured(images).rows(self.settings.upload_rows(patches))
        if round.name != LESSONS:
            return super().local_update(round, shared, images)
        return self._measured(images).directions(images.defective).sum(0, np.float64)

    def contribute(self, round: Any, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """What one photo adds. A private lesson takes only the defective photo, and the Gaussian that was released."""
        if isinstance(round, Rows):
            return centred_rows(patches, watched)
        normal = shared.normal if shared else None
        if round.name != LESSONS:
            return self._gaussian.contribute(round, normal, patches, watched)
        if not isinstance(normal, Whitening):
            return np.zeros(patches.shape[2])  # only the shape of an exact lesson, which takes the site's own bank
        whitened = normal.transform(patches[watched] - patches[watched].mean(0))
        longest = np.argsort(-np.linalg.norm(whitened, axis=1), kind="stable")[:TEACHING_PATCHES]
        return unit_rows(unit_rows(whitened[longest]).mean(0))

    def aggregate(self, round: Any, shared: SharedLessons | None, combined: Any) -> SharedLessons:
        """The lessons are published apart, so that each site can test them and pool those that it adopts."""
        shared = shared or NO_LESSONS
        if isinstance(round, Rows):
            return replace(shared, normal=combined)
        if round.name == LESSONS:
            teachers = np.array(combined.sites)
            return replace(shared, lessons=combined.rows, teachers=teachers, noise_std=combined.noise_std)
        return replace(shared, normal=self._gaussian.aggregate(round, shared.normal, combined))

    @staticmethod
    def load(arrays: Arrays) -> SharedLessons | BankWithLessons:
        return BankWithLessons.load(arrays) if "directions" in arrays else SharedLessons.load(arrays)

    def could_publish(self, model: Model) -> bool:
        if not isinstance(model, SharedLessons):
            return False
        if model.normal is None:
            return True
        if isinstance(model.normal, MemoryBank):
            return self.sends_rows
        return self.settings.private and self._gaussian.could_publish(model.normal)

    def _part_of_lesson(self, shared: SharedLessons, images: SiteImages, defects: Sequence[Photo]) -> np.ndarray:
        """What these of a site's defects added to the lesson that it sent."""
        if self.settings.private:
            return self.private_sum(self._lesson_round, shared, images, defects)
        return self._measured(images).directions(defects).sum(0, np.float64)

    # A site's own model

    def received(self, shared: Any, images: SiteImages) -> SharedLessons:
        """A secure sum holds the site's own noisy lesson too, which is worth nothing beside its exact one."""
        if not shared.is_summed:
            return shared
        return shared.without(images.site, self._part_of_lesson(shared, images, images.defective))

    def personalize(self, shared: SharedLessons | None, images: SiteImages) -> Model:
        return self._variant(shared or NO_LESSONS, images).model

    def held_out_scores(self, shared: SharedLessons | None, images: SiteImages) -> HeldOut:
        return self._variant(shared or NO_LESSONS, images).held_out

    def _learner(self, shared: SharedLessons, images: SiteImages) -> Learns:
        return self._measured(images).learner(shared)

    def _variant(self, shared: SharedLessons, images: SiteImages) -> Variant:
        """The site's model. With too few good photos to use lessons, it is the shared bank or a bare own one."""
        site = self._measured(images)

        def learn() -> Variant:
            if site.can_learn:
                return site.variant(self._learner(shared, images).learn(shared))
            model = shared if shared.normal else SharedLessons(MemoryBank.of(site.rows(self.settings.rule.bank_size)))
            return Variant(model, HeldOut(images.held_out_scores(model)))

        return images.remember(shared.key, learn)

    def alone(self, images: SiteImages, bank_size: int, advance: Advance = check_cancelled) -> Model:
        return self.personalize(None, images)

    @staticmethod
    def learn_defects(
        model: Model, threshold: float, defects: Sequence[Photo], good: GoodSamples, scoring: Scoring
    ) -> Taught | None:
        return stored.teach(model, threshold, defects, good, scoring) if isinstance(model, BankWithLessons) else None

    def measurements(self, images: SiteImages) -> Arrays | None:
        site = self._measured(images)
        return site.learner(NO_LESSONS).dump() if site.can_learn else None

    def personalize_again(self, model: Model, measurements: Arrays, shared: SharedLessons, site: int, f: int) -> Model:
        assert isinstance(model, BankWithLessons)
        bank = replace(model.bank, others=None).with_other_sites(shared.normal, site)
        return Learner.load(measurements, site, self.settings, f, bank).learn(shared).model

    # What a run reports of it

    def refusals(self) -> Iterator[str]:
        if self.settings.samples_sites:
            yield "federated.sample_share: every site must be asked for its lesson"
        if self.settings.rounds > 1 and not self.settings.private:
            yield "federated.num_rounds: a site sends its rows and its lesson once"
        if self.settings.num_neighbors != 1:
            yield "inference.num_neighbors: a site's bank scores the nearest row"

    def substitutions(self, attack: str) -> Iterator[str]:
        rule = self.settings.rule
        strategy = rule.strategy
        if self.rule_in_effect == ROBUST != strategy:
            yield f"{strategy} works on banks, so the lessons are pooled by {ROBUST}"
        if self.sends_rows and traceable_rule(strategy) != strategy:
            yield (
                f"{strategy} pools the lessons, but the rows must stay apart, so they are merged by "
                f"{traceable_rule(strategy)}"
            )
        if rule.nearest_neighbor_mixing and self.rule_in_effect == SUM:
            yield f"{strategy} adds the lessons up, so aggregation.nearest_neighbor_mixing does nothing"
        if self.rounds == [self._lesson_round] and attack in THROUGH_THE_BANK:
            yield (
                f"the attack {attack} spoils the attackers' own banks, and reaches other sites only through their "
                "lessons; model.lessons_only: false measures it where rows are shared"
            )
        if strategy == ROBUST and self.settings.private:
            yield "robust works on banks and lessons, so the private covariances are combined by trimmed_mean"

    def cautions(self, shared: SharedLessons, f: int) -> Iterator[str]:
        # A site pools no noisy lesson of its own, and a site with no defect sends an exact one of length zero.
        teachers = len(shared.lessons) - 1 if shared.noise_std else int(shared.lessons.any(1).sum())
        yield too_few_teachers(self.settings.rule.strategy, teachers, f)

    def too_few_photos(self, good: Sequence[Photo], held_out: Sequence[Photo]) -> str:
        if can_standardise(good, held_out):
            return ""
        return f"too few good images to use lessons ({LEAST_SCORES} must be scored without their group)"

    @property
    def rule_in_effect(self) -> str:
        return lesson_rule(self.settings.rule.strategy)

    @property
    def what_leaves(self) -> list[str]:
        return [*super().what_leaves[:-1], "one lesson from its defective images"]

    def _cross_validation(
        self, shared: SharedLessons, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> CrossValidation:
        def part_of_lesson(teacher: SiteImages, defects: Sequence[Photo]) -> np.ndarray:
            return self._part_of_lesson(shared, teacher, defects)

        return CrossValidation(self._measured(images), teachers, test, part_of_lesson)

    def _trained_on(self, teachers: Sequence[SiteImages]) -> list[Photo]:
        """The good photos that cannot test another site's model. A lesson holds next to nothing of them."""
        return []

    def cross_validate(
        self, shared: SharedLessons | None, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> Variant:
        shared = shared or NO_LESSONS
        if not self._measured(images).can_learn:
            return self._variant(shared, images)
        validation = replace(
            self._cross_validation(shared, images, teachers, test), trained_on=self._trained_on(teachers)
        )
        return validation.variant(self._learner(shared, images), shared)

    def ablations(
        self, shared: SharedLessons, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> dict[str, Variant]:
        """The site as if it had seen no defect: with the others' lessons, with none, and alone."""
        site = self._measured(images)
        if not site.can_learn:
            federated = self._variant(shared, images)
            alone = self._variant(NO_LESSONS, images)
            return {"others_lessons": federated, "no_lessons": federated, "local_no_lessons": alone}
        validation = self._cross_validation(shared, images, teachers, test)
        return {
            "others_lessons": validation.variant(site.learner(shared), shared, own_defects=False),
            "no_lessons": validation.variant(site.learner(shared), NO_LESSONS, own_defects=False),
            "local_no_lessons": validation.variant(site.learner(NO_LESSONS), NO_LESSONS, own_defects=False),
        }

    def site_facts(self, model: Model, images: SiteImages) -> dict[str, Any]:
        arrays = model.dump()
        teachers = {outcome: sorted(map(int, arrays.get(outcome, ()))) for outcome in ("adopted", "declined")}
        return {"lessons": {"defects": len(images.defective)} | teachers}

    def privacy_facts(self, shared: SharedLessons, transcript: Sequence[RoundTranscript]) -> dict[str, Any]:
        assert isinstance(shared.normal, Whitening)
        return self._gaussian.privacy_facts(shared.normal, transcript)

    def membership_scores(
        self, transcript: Sequence[RoundTranscript], sites: Sequence[SiteImages], defective: bool
    ) -> np.ndarray | None:
        """A defective photo draws its site's lesson towards itself, and a good one pushes it away.

        The attacker measures each site's candidates with the photos of the next site.
        """
        if not defective and (self.sends_rows or self.settings.private):
            return None  # rows and a Gaussian's sums tell more of good photos
        (seen,) = [each for each in transcript if each.request.statistic == LESSONS]
        scores = []
        for site, peer in zip(sites, [*sites[1:], sites[0]], strict=True):
            candidates = site.defective if defective else [*site.good, *site.held_out]
            if not candidates:
                continue
            if defective:
                shared: Any = seen.request.model
                shares = np.array([self._part_of_lesson(shared, peer, [photo]) for photo in candidates])
                scores.append(shares @ attacks.departure(seen, site.site, shares))
            else:
                shares = -self._measured(peer).measure(candidates).vectors.mean(1)
                scores.append((shares - shares.mean(0)) @ attacks.departure(seen, site.site, shares))
        return np.concatenate(scores)

    def certified_liars(self, models: Sequence[Model], enrolled: int, threshold_is_fixed: bool) -> int | None:
        """All other sites, as no lesson can hide what a bank clearly catches; where rows are shared, their quorum."""
        banks = [model.bank for model in models if isinstance(model, BankWithLessons)]
        if len(banks) < len(models) or threshold_is_fixed:
            return None
        if not self.sends_rows:
            return enrolled - 1
        if self.settings.rule.zscore_threshold is not None:
            return 0  # other sites then decide whose rows are in, which the proof rules out
        return min((bank.others and bank.others.quorum) or 0 for bank in banks)

    def certify(
        self,
        shared: SharedLessons,
        images: SiteImages,
        test: Sequence[Photo],
        liars: int,
        threshold_under: Callable[[Model | None], float],
    ) -> list[Certified]:
        """A lesson can reject any one image, so none is certified to pass."""
        model = self.personalize(shared, images)
        assert isinstance(model, BankWithLessons)
        with_suspects = self._measured(images).learner(shared).bank  # other lessons might have left those in
        lowest = images.scoring.image_scores(replace(model, bank=with_suspects).lower_bound(liars), test)
        return np.where(lowest > model.most_threshold, "caught", "open").tolist()
