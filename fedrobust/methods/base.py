"""The interface of a method. docs/extending.md builds one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.images import Photo
from fedrobust.methods.evidence import Certified, GoodSamples, Taught, Variant
from fedrobust.methods.images import HeldOut, SiteImages, new_images
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Model, Shape
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.privacy.statistics import clipped
from fedrobust.robustness.attacks import Attack, defect_patch_count, least_normal
from fedrobust.robustness.defences import sum_rule, weights_rule
from fedrobust.scoring.cached import Scoring
from fedrobust.updates import PerImageVectors, Round, Rows, Sums, Weights
from fedrobust.updates.base import DEFECTIVE, GOOD, UpdateShape
from fedrobust.updates.messages import RoundTranscript
from fedrobust.updates.vectors import bounded_sum

_GOOD_TO_COMPARE = 8  # photos, by which an attacker finds the patches that show a defect


class Method(ABC):
    """A way to learn a detector together.

    A method names its `rounds`, says what a site sends in each (`local_update`) and what the coordinator makes of
    that (`aggregate`), and can `load` its models. Checks, defences, attacks, noise and transport follow from each
    round's shape. Everything else here has a default.

    The constructor takes the `Settings`. Any further parameter comes from `model.params`.

    Attributes:
        shape: `(h, w, d)` of an image's patches. It is set after the constructor, and before any work.
        num_weights: The length of an update, for a method with rounds of `Weights`.
        shares_scores: Sites send their number of images and their held-out scores, for a shared threshold.
        is_personal: Each site makes a model and a threshold of its own from what is shared. Such a method can
            `cross_validate`, so its defective photos are tested although they teach.
        has_own_bank: A site can keep a bank of its own beside the shared model.
        trains_on_held_out: Its models learn from held-out photos too, which only `Model.unaware_of` can then test.
        looks_for_specks: Its models also see each frame at the camera's own resolution.
        adds_up_releases: Its one round needs no shared model, so under privacy a lasting federation keeps each
            version's release and publishes them all `added_up`. A false release can do a site only bounded harm.
        when_private: The method that runs in its place where privacy protects whole images, if it cannot.
        lost_when_merged_again: What a model lacks once sites are taken out and the stand-alone rounds are merged
            again. With none, a method that has other rounds must be run again.
        own_attacks: The attacks that fit this method alone, by name.
    """

    rounds: Sequence[Round]
    shape: Shape
    num_weights: int
    shares_scores = True
    is_personal: ClassVar[bool] = False
    has_own_bank: ClassVar[bool] = False
    trains_on_held_out: ClassVar[bool] = False
    looks_for_specks: ClassVar[bool] = False
    adds_up_releases: ClassVar[bool] = False
    when_private: ClassVar[str | None] = None
    lost_when_merged_again: ClassVar[str] = ""
    own_attacks: ClassVar[Mapping[str, Attack]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @staticmethod
    def params_for_kinds(kinds: Sequence[str]) -> dict[str, Any]:
        """The `model.params` that a simulation is to add for these kinds of defect, of which the commonest is first."""
        return {}

    def for_patches(self, shape: Shape) -> Self:
        """The method with its `shape` set."""
        method = copy.copy(self)
        method.shape = shape
        return method

    # The rounds

    def local_update(self, round: Any, shared: Any, images: SiteImages) -> np.ndarray:
        """What a site sends in a round. `shared` is the model of the round before, or None in the first.

        By default it is the sum of what the photos `contribute`, in units of the round's bound.
        """
        photos = images.defective if round.of_defects else [*images.good, *images.accepted]
        return sum(self.contributions(round, shared, images, photos), np.zeros(self.update_shape(round, shared)))

    def contribute(self, round: Any, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """One photo's vector in a round of `PerImageVectors`, or its rows in a round of `Rows`.

        A private site sends these in place of `local_update`, so they may depend on nothing but the arguments.
        `patches` is `[h, w, d]`, and `watched` `[h, w]` is false where an ignore mask covers them.
        """
        raise FedRobustError(f"{type(self).__name__} lacks contribute, which its round {round.name!r} needs")

    @abstractmethod
    def aggregate(self, round: Any, shared: Any, combined: Any) -> Model:
        """The next shared model. The round's shape says what `combined` is."""

    def resumed(self, standing: Model, has_news: bool) -> tuple[Self, Model] | None:
        """The method that goes on from a federation's last model, and the model that it starts with, if it can.

        Without `has_news`, no site has anything to add. The model must then stay as it is, or a plant that has rolled
        it back would not know it again.
        """
        return None

    def added_up(self, releases: Sequence[Any]) -> Model:
        """One model from those that `aggregate` made of several versions' releases."""
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def load(arrays: Arrays) -> Model:
        """The model that dumped these arrays, whether it is a shared one or a site's."""

    def could_publish(self, model: Model) -> bool:
        """Whether `aggregate` can give such a model. A site refuses any other, which might be made to be slow."""
        return True

    # A site's own model

    def received(self, shared: Model, images: SiteImages) -> Model:
        """The shared model as this site is to use it, which may differ by what the site itself has sent."""
        return shared

    def personalize(self, shared: Any, images: SiteImages) -> Model:
        """The model that a site installs. With `shared` None, the site goes alone."""
        model = self.beside_own_bank(shared or self._going_alone(images), images)
        if images.accepted and self.has_own_bank:
            known = len(images.good) if self.keeps_own_bank else 0
            return model.with_good_images(new_images(images.store, images.accepted, known))
        return model

    def held_out_scores(self, shared: Any, images: SiteImages) -> HeldOut:
        """Scores of good photos under that model, each by a model that never saw the photo's group."""
        model = self.beside_own_bank(shared or self._going_alone(images), images)
        if shared and self.settings.check_labels and not self.sends_rows:  # it may see more than a bank does
            return images.checked_scores(model, judge=shared)
        return HeldOut(images.held_out_scores(model))

    def alone(self, images: SiteImages, bank_size: int, advance: Advance = check_cancelled) -> Model:
        """The shared model of a federation of this one site, with at most `bank_size` rows."""
        shared = None
        for round in self.rounds:
            combined: Any = self.local_update(round, shared, images)
            if isinstance(round, PerImageVectors):
                combined = Sums(round.bound * combined[None], [images.site])
            elif isinstance(round, Rows):
                combined = MemoryBank.of(combined[:bank_size])
            shared = self.next_model(round, shared, combined)
        assert shared
        return shared

    def uses_folds(self, shared: Model) -> bool:
        """Whether `held_out_scores` also scores the photos that it learns from, fold by fold."""
        return False

    @staticmethod
    def learn_defects(
        model: Model, threshold: float, defects: Sequence[Photo], good: GoodSamples, scoring: Scoring
    ) -> Taught | None:
        """A stored model that has learned these defects too, for a line without its photos. None if it cannot."""
        return None

    def measurements(self, images: SiteImages) -> Arrays | None:
        """What a run is to store of a site, for `personalize_again`."""
        return None

    def personalize_again(self, model: Model, measurements: Arrays, shared: Any, site: int, f: int) -> Model:
        """The site's model for another shared one, with no photo at hand."""
        raise NotImplementedError

    # What a run reports of it

    def refusals(self) -> Iterator[str]:
        """Each of the settings that it cannot work with, as a key and a cause."""
        return iter(())

    def substitutions(self, attack: str) -> Iterator[str]:
        """Where it does otherwise than the settings, or the attack's name, suggest."""
        strategy = self.settings.rule.strategy
        if strategy != self.rule_in_effect and self.trains_weights:
            yield f"{strategy} works on banks, so the weights are combined by {self.rule_in_effect}"
        elif strategy != self.rule_in_effect != "sum":
            yield (
                f"{strategy} works on banks, so these sums are combined by {self.rule_in_effect}, with "
                f"{'' if self.keeps_own_bank else 'no own bank and '}no certificate"
            )

    def news(self, latest: Any, added_up: Any) -> str:
        """What a lasting federation is to say of a version's release, and of all releases together."""
        return ""

    def cautions(self, shared: Any, f: int) -> Iterator[str]:
        """Where the shared model withstands fewer than f liars."""
        return iter(())

    def too_few_photos(self, good: Sequence[Photo], held_out: Sequence[Photo]) -> str:
        """Why a site with these good photos cannot use what the others' defects teach, if it cannot."""
        return ""

    @property
    def rule_in_effect(self) -> str:
        strategy = self.settings.rule.strategy
        if self.sends_rows:
            return strategy
        return weights_rule(strategy) if self.trains_weights else sum_rule(strategy) or "sum"

    @property
    def what_leaves(self) -> list[str]:
        """What a site without privacy sends in the rounds, in words."""
        words = {
            Rows: f"up to {self.settings.rule.max_rows:,} patches' features a message",
            PerImageVectors: "sums of features",
            Weights: "changes to the weights of a model that is trained on its images",
        }
        return list(dict.fromkeys(words[type(round)] for round in self.rounds))

    def cross_validate(
        self, shared: Any, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> Variant:
        """A personal method's model, and for each test photo that taught at one of the `teachers`, one without it."""
        raise NotImplementedError

    def ablations(
        self, shared: Any, images: SiteImages, teachers: Sequence[SiteImages], test: Sequence[Photo]
    ) -> dict[str, Variant]:
        """Further arms that show where a personal method's gain comes from, by their names in a summary."""
        return {}

    def site_facts(self, model: Model, images: SiteImages) -> dict[str, Any]:
        """Further entries for a site in a run's summary."""
        return {}

    def kinds_from_others(self, shared: Any, images: SiteImages) -> list[str]:
        """The kinds of defect that other sites have taught, and of which this one has no photo."""
        return []

    def privacy_facts(self, shared: Any, transcript: Sequence[RoundTranscript]) -> dict[str, Any]:
        """Further entries for the `privacy` of a run's summary."""
        return {}

    def photos_that_pay(self, noise_std: float) -> int | None:
        """About how many photos a release needs to be of use, if a sum that took the whole budget had that noise."""
        return None

    def privacy_is_too_strict(self, transcript: Sequence[RoundTranscript]) -> bool:
        """Whether the noise has probably drowned all that the sites sent."""
        return False

    def membership_scores(
        self, transcript: Sequence[RoundTranscript], sites: Sequence[SiteImages], defective: bool
    ) -> np.ndarray | None:
        """For each of the sites' photos, how likely it was used, where the attacks on rows and sums do not fit."""
        return None

    def planted_sum(self, round: Round, shared: Any, images: SiteImages, defects: Sequence[Photo]) -> np.ndarray:
        """The sum that would make these defects pass: as of good photos that show nothing else, or their opposite."""
        if DEFECTIVE in round.photo_sets:
            return -self.private_sum(round, shared, images, defects)
        good = np.concatenate(list(images.patches(images.good[:_GOOD_TO_COMPARE])))
        odd = [
            least_normal(rows, good, defect_patch_count(rows), images.store.search) for rows in images.patches(defects)
        ]
        filled = np.resize(np.concatenate(odd), self.shape)
        return len(images.good) * clipped(self.contribute(round, shared, filled, np.ones(self.shape[:2], bool)))

    def certified_liars(self, models: Sequence[Any], enrolled: int, threshold_is_fixed: bool) -> int | None:
        """The most liars for which `certify` can speak of these sites' models, or None for no certificate."""
        return None

    def certify(
        self,
        shared: Any,
        images: SiteImages,
        test: Sequence[Photo],
        liars: int,
        threshold_under: Callable[[Model | None], float],
    ) -> list[Certified]:
        """Each test photo's decision, whatever that many sites had sent.

        `threshold_under` gives the site's threshold under another shared model, or for None the most it could be.
        """
        raise NotImplementedError

    # What follows from the above

    @property
    def sends_rows(self) -> bool:
        return any(isinstance(round, Rows) for round in self.rounds)

    @property
    def trains_weights(self) -> bool:
        return any(isinstance(round, Weights) for round in self.rounds)

    @property
    def reports_changes(self) -> bool:
        """Whether a site says when its labels have changed, so that training can go on. Privacy allows no such word."""
        return self.trains_weights and not self.settings.private

    @property
    def learns_from_defects(self) -> bool:
        return any(DEFECTIVE in round.photo_sets for round in self.rounds)

    @property
    def sends_sums_of_terms(self) -> bool:
        """Whether all its updates are sums of what each photo gives to `contribute`."""
        are_sums = all(isinstance(round, PerImageVectors) for round in self.rounds)
        return are_sums and (self.settings.private or self.adds_up_releases or not self.is_personal)

    @property
    def sends_of_good_photos(self) -> bool:
        """Whether anything that a private site sends depends on its good photos."""
        return self.shares_scores or any(GOOD in round.photo_sets for round in self.rounds)

    @property
    def takes_stand_ins(self) -> bool:
        """Whether a site that is away can still take part: by its last updates, and with no change to any weights."""
        sent_once = [round for round in self.rounds if not isinstance(round, Weights)]
        are_distinct = len({round.name for round in sent_once}) == len(sent_once)
        are_kept = all(round.is_kept for round in sent_once)
        return bool(sent_once) and are_distinct and are_kept and not self.settings.private

    @property
    def keeps_own_bank(self) -> bool:
        return self.has_own_bank and self.settings.keep_own_bank

    def own_bank(self, shared: Model, images: SiteImages) -> Model:
        """The site's own bank. Its size follows from the settings alone, as the certificate needs."""
        rows = images.store.bank(images.good, self.settings.rule.bank_size, self.settings.seed)
        return shared.own_bank(shared.transform(rows), images.site)

    def beside_own_bank(self, shared: Model, images: SiteImages) -> Model:
        return WithOwnBank(shared, self.own_bank(shared, images)) if self.keeps_own_bank else shared

    def update_shape(self, round: Round, shared: Model | None) -> UpdateShape:
        """The shape of a round's update, or of one of its rows. It depends on no data."""
        if isinstance(round, Weights):
            return (self.num_weights,)
        blank = np.zeros(self.shape, np.float32)
        with np.errstate(all="ignore"):
            shape = np.shape(self.contribute(round, shared, blank, np.ones(self.shape[:2], bool)))
        return shape[1:] if isinstance(round, Rows) else shape

    def contributions(
        self, round: Round, shared: Model | None, images: SiteImages, photos: Sequence[Photo]
    ) -> Iterator[np.ndarray]:
        """What each of these photos adds, in units of the round's bound."""
        bound = round.bound if isinstance(round, PerImageVectors) else 1
        for patches, watched in images.store.grids(photos):
            yield np.asarray(self.contribute(round, shared, patches, watched)) / bound

    def private_sum(
        self, round: Round, shared: Model | None, images: SiteImages, photos: Sequence[Photo]
    ) -> np.ndarray:
        """What these photos add to a private site's release, before its noise."""

        def vector_of(photo: Photo) -> np.ndarray:
            return next(self.contributions(round, shared, images, [photo]))

        with_budget = [photo for photo in photos if photo.sha256 not in images.spent]
        return bounded_sum(vector_of, self.update_shape(round, shared), with_budget, self.settings.protects_groups)

    def next_model(self, round: Round, shared: Model | None, combined: Any) -> Model:
        """`aggregate`, as it comes back from being sent or saved. Only that is ever used, so it is what is measured."""
        model = self.aggregate(round, shared, combined)
        require(isinstance(model, Model), f"{type(self).__name__}.aggregate must return a fedrobust.models.Model")
        return self.load(model.dump())

    def _going_alone(self, images: SiteImages) -> Model:
        return images.remember("alone", lambda: self.alone(images, self.settings.rule.bank_size))
