"""What a site trains on: its photos' patches, their distances to its bank, and where a defect can lie in each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageChops

from fedrobust.core.hashing import digest
from fedrobust.data.holdout import all_but
from fedrobust.data.images import Photo
from fedrobust.data.truth import marked_patches
from fedrobust.data.variation import NOISELESS_COPIES
from fedrobust.methods.head.drawing import with_defect
from fedrobust.methods.head.network import fold_of
from fedrobust.methods.head.scale import NEAREST, DistanceScale
from fedrobust.methods.lessons.bank_builder import distances as distances_to
from fedrobust.methods.lessons.discriminant import LEAST_SPREAD
from fedrobust.methods.lessons.site import MeasuredSite

_MOST_GOOD = 300  # photos; training looks at no more than a few times as many
_DRAWN = 24  # defects
_DRAWN_PATCHES = 3  # of each, which the drawing has changed most


class Example(NamedTuple):
    """One photo's patches, or a few of them.

    Attributes:
        patches: Loads them, as `[p, d]`.
        distances: `[p]`, standardised.
        counts: `[p]`, true for the patches that the photo's label can be about.
    """

    patches: Callable[[], np.ndarray]
    distances: np.ndarray
    counts: np.ndarray
    fold: int


class Examples(NamedTuple):
    """All that a site trains on. With `origin`, `axes` whitens its patches."""

    good: Sequence[Example]
    accepted: Sequence[Example]
    defective: Sequence[Example]
    drawn: Sequence[Example]
    origin: np.ndarray
    axes: np.ndarray


@dataclass(frozen=True)
class TrainingPhotos:
    """A site's photos as a head learns from them. The costly parts are kept in the cache, between rounds."""

    site: MeasuredSite

    @classmethod
    def of(cls, site: MeasuredSite) -> Self:
        return site.images.remember(cls.__name__, lambda: cls(site))

    @cached_property
    def key(self) -> str:
        """Equal for sites that train alike."""
        images = self.site.images
        settings = self.site.settings
        photos = [
            [(photo.key, photo.part, photo.confirmed, photo.marked) for photo in each]
            for each in (images.good, images.held_out, images.accepted, images.defective)
        ]
        return digest(photos, settings.rule.bank_size, settings.seed, images.seed)

    def _kept(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        store = self.site.images.store
        return store.cache.fetch(store.key(name, self.key), compute)

    @cached_property
    def scale(self) -> DistanceScale:
        def measure() -> np.ndarray:
            distances = np.concatenate([fold.distances for fold in self.site.out_of_fold])
            logarithms = np.log(distances[distances > 0])
            return np.array([logarithms.mean(), max(logarithms.std(), LEAST_SPREAD)], np.float32)

        return DistanceScale(*self._kept("scale of distances", measure).tolist())

    @cached_property
    def _good(self) -> list[Photo]:
        """The good photos that train, held-out ones too. Those that were measured without their fold come first."""
        measured = self.site.measured_photos
        return [*measured, *all_but(self.site.images.good, measured)][:_MOST_GOOD]

    def _good_distances(self) -> np.ndarray:
        """A site with hundreds of groups measures only some without their fold. Few patches of the rest are rows."""
        by_photo = {
            photo: distances
            for fold in self.site.out_of_fold
            for photo, distances in zip(fold.photos, fold.distances, strict=True)
        }
        others = [photo for photo in self._good if photo not in by_photo]
        by_photo |= dict(zip(others, self.site.distances(others), strict=True))
        return np.array([by_photo[photo] for photo in self._good])

    @property
    def _copies(self) -> list[Photo]:
        """Those without noise: a head that has learned to pass noise passes faint defects under it too."""
        return self.site.copies[:NOISELESS_COPIES]

    def _copies_distances(self) -> np.ndarray:
        """Each copy is measured by the bank that lacks its photo, where there is one."""
        bank_without = {photo.sha256: fold.bank for fold in self.site.out_of_fold for photo in fold.photos}
        store = self.site.images.store
        return np.vstack(
            [distances_to(store, bank_without.get(copy.sha256, self.site.bank), [copy]) for copy in self._copies]
        )

    def _patches(self, photo: Photo) -> np.ndarray:
        return next(self.site.images.store.patches([photo]))

    def _example(self, photo: Photo, distances: np.ndarray) -> Example:
        is_watched = distances > 0
        is_marked = is_watched & marked_patches(photo.marked, self.site.images.store.shape).ravel()
        counts = is_marked if is_marked.any() else is_watched
        standard = self.scale.standardised(distances).clip(NEAREST)
        return Example(partial(self._patches, photo), standard, counts, fold_of(photo))

    def _outside_the_bank(self, name: str, photos: Sequence[Photo]) -> list[Example]:
        distances = self._kept(f"distances of {name} photos", lambda: self.site.distances(photos))
        return list(map(self._example, photos, distances))

    @cached_property
    def _canvases(self) -> list[Photo]:
        good = self.site.images.good
        return [good[number % len(good)] for number in range(_DRAWN)]

    def _draw(self) -> np.ndarray:
        """`[defects, patches, d + 1]`: the patches that each drawn defect changes most, beside their distances."""
        store = self.site.images.store
        bank = replace(self.site.bank, layout=None, specks=None)
        measure = bank.scorer(store.search)
        height, width, dim = store.shape
        drawn = []
        for number, photo in enumerate(self._canvases):
            picture = photo.view().resize(store.spec.size, Image.Resampling.BILINEAR)
            spoiled = with_defect(picture, number, seed=int(digest(self.site.images.seed, photo.sha256)[:8], 16))
            difference = ImageChops.difference(picture, spoiled).convert("F")
            change = np.asarray(difference.resize((width, height), Image.Resampling.BOX)) * bank.watched
            chosen = np.argsort(-change.ravel(), kind="stable")[:_DRAWN_PATCHES]
            (patches,) = store.embedder.embed([store.embedder.prepare(spoiled)])
            (distances,) = bank.patch_distances(measure(patches)[None])
            drawn.append(np.column_stack([patches.reshape(-1, dim), distances * (change.ravel() > 0)])[chosen])
        return np.array(drawn, np.float32)

    def _drawn(self) -> list[Example]:
        """Drawn defects, if some head would otherwise see no defect here. Beside real ones they only do harm."""
        if len({fold_of(photo) for photo in self.site.images.defective}) > 1:
            return []
        examples = []
        for photo, rows in zip(self._canvases, self._kept("drawn defects", self._draw), strict=True):
            distances = rows[:, -1]
            if distances.any():
                standard = self.scale.standardised(distances).clip(NEAREST)
                examples.append(Example(rows[:, :-1].copy, standard, distances > 0, fold_of(photo)))
        return examples

    @cached_property
    def defective(self) -> list[Example]:
        return self._outside_the_bank("defective", self.site.images.defective)

    def examples(self, suspects: Collection[Photo]) -> Examples:
        """All examples but the `suspects`, as a head would learn to pass a misfiled defect and all that are like it."""
        left_out = {photo.sha256 for photo in suspects}
        good = [
            *zip(self._good, self._kept("distances of good photos", self._good_distances), strict=True),
            *zip(self._copies, self._kept("distances of copies", self._copies_distances), strict=True),
        ]
        # Defects are varied too, or a head would learn that a moved or blurred part is a good one.
        varied = [photo.varied(number) for number, photo in enumerate(self.site.images.defective[: len(self._copies)])]
        bank = self.site.bank
        return Examples(
            good=[self._example(photo, distances) for photo, distances in good if photo.sha256 not in left_out],
            accepted=self._outside_the_bank("accepted", self.site.images.accepted),
            defective=[*self.defective, *self._outside_the_bank("varied defective", varied)],
            drawn=self._drawn(),
            origin=bank.origin,
            axes=bank.axes,
        )
