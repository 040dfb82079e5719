"""From a site's photos to its lesson, and to the measurements that its model is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedrobust.data.holdout import can_standardise, cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.methods.evidence import Variant
from fedrobust.methods.images import HeldOut, SiteImages, new_images
from fedrobust.methods.lessons.bank import Measurements, WhitenedBank
from fedrobust.methods.lessons.bank_builder import NOT_MEASURED, BankBuilder, distances, measure
from fedrobust.methods.lessons.discriminant import defect_directions
from fedrobust.methods.lessons.learner import Learned, Learner, Origins
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.settings import Settings
from fedrobust.models.memory_bank import MemoryBank


def _padded(positions: np.ndarray, length: int) -> np.ndarray:
    return np.pad(positions, (0, length - len(positions)), constant_values=NOT_MEASURED)


class MeasuredFold(NamedTuple):
    """Some good photos, the bank that was made without them, and their patches' distances to it."""

    photos: Sequence[Photo]
    bank: WhitenedBank
    distances: np.ndarray


@dataclass(frozen=True)
class MeasuredSite:
    """A site's bank, and what it measures of the site's photos. Each part is worked out once."""

    images: SiteImages
    settings: Settings
    _learners: dict[str, Learner] = field(default_factory=dict)

    @classmethod
    def of(cls, images: SiteImages, settings: Settings) -> Self:
        return images.remember(cls.__name__, lambda: cls(images, settings))

    @cached_property
    def can_learn(self) -> bool:
        """Whether it has enough good photos to standardise a lesson on."""
        return can_standardise(self.images.good, self.images.held_out)

    def rows(self, count: int) -> np.ndarray:
        """That many centred rows of all its good photos, to share or to use as a bare bank."""
        photos = [*self.images.good, *self.images.accepted]
        return replace(self._builder, photos=photos).rows(count)

    def directions(self, defects: Sequence[Photo]) -> np.ndarray:
        """What each would add to the site's lesson. It depends on no other site, and on no other defect."""
        if not defects or not self.can_learn:
            return np.zeros((len(defects), self.images.store.shape[2]))
        return defect_directions(self.measure(defects), self._good)

    @property
    def bank(self) -> WhitenedBank:
        """The bank of the good photos that it learns from."""
        return self._builder.bank

    @property
    def copies(self) -> list[Photo]:
        """Varied copies of some of the good photos that it learns from."""
        return self._builder.copies

    def measure(self, photos: Sequence[Photo]) -> Measurements:
        return measure(self.images.store, self.bank, photos)

    def distances(self, photos: Sequence[Photo]) -> np.ndarray:
        return distances(self.images.store, self.bank, photos)

    @cached_property
    def out_of_fold(self) -> list[MeasuredFold]:
        """The `measured_photos`, fold by fold."""
        banks = map(self._builder.without, self.images.folds)
        return [
            MeasuredFold(fold, bank, distances(self.images.store, bank, fold))
            for fold, bank in zip(self.images.folds, banks, strict=True)
        ]

    def learner(self, shared: SharedLessons) -> Learner:
        """The site's measurements. Of the shared model, they depend only on the other sites' rows."""
        rows = shared.normal if isinstance(shared.normal, MemoryBank) else None
        key = rows.key if rows else ""
        if key not in self._learners:
            self._learners[key] = self._learner(rows)
        return self._learners[key]

    def variant(self, learned: Learned) -> Variant:
        """What a learner gave, in terms of the site's photos."""
        suspects = [self.measured_photos[position] for position in learned.suspects]
        share_left = (1 - self.images.suspect_share) * (1 - len(suspects) / len(self.measured_photos))
        scores = replace(learned.good_scores, suspect_share=1 - share_left)
        return Variant(learned.model, HeldOut(scores, suspects))

    def _learner(self, shared_rows: MemoryBank | None) -> Learner:
        images = self.images
        bank = self._builder.bank.with_other_sites(shared_rows, images.site)
        good = self._builder.measure_out_of_fold(images.folds, shared_rows, images.site) if bank.others else self._good
        may_be_suspect = [self.settings.check_labels and not photo.confirmed for photo in self.measured_photos]
        larger = self._bank_with_accepted
        own = self._builder.origins(self.measured_photos)
        origins = Origins(
            rows=_padded(own.rows, len(larger.rows)),
            means=_padded(own.means, len(larger.means)),
            exemplars=_padded(own.exemplars, len(larger.layout.exemplars) if larger.layout else 0),
            may_be_suspect=np.array(may_be_suspect),
        )
        return Learner(
            site=images.site,
            settings=self.settings,
            f=self.settings.rule.f(images.enrolled),
            bank=replace(larger, others=bank.others),
            good=good,
            folds=np.repeat(np.arange(len(images.folds)), [len(fold) for fold in images.folds]),
            groups=cluster_numbers(self.measured_photos),
            own_scores=self._good.scores,
            defects=measure(images.store, bank, images.defective),
            directions=self.directions(images.defective),
            origins=origins,
        )

    @cached_property
    def _builder(self) -> BankBuilder:
        images = self.images
        size = self.settings.rule.bank_size
        return BankBuilder(images.store, images.good, size, self.settings.seed, images.smallest_defect)

    @cached_property
    def _bank_with_accepted(self) -> WhitenedBank:
        """The bank that scores new images. All is measured without the accepted false alarms, so they move nothing."""
        images = self.images
        if not images.accepted:
            return self._builder.bank
        return self._builder.bank.with_good_images(new_images(images.store, images.accepted, len(images.good)))

    @cached_property
    def measured_photos(self) -> list[Photo]:
        """The good photos that set the threshold."""
        return [photo for fold in self.images.folds for photo in fold]

    @cached_property
    def _good(self) -> Measurements:
        return self._builder.measure_out_of_fold(self.images.folds, None, self.images.site)
