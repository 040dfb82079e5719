"""An attacking site. It alone may open other sites' files, since colluders are allowed to know their banks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fedrobust import plugins
from fedrobust.clients.site import Plot, Site
from fedrobust.data.images import Photo
from fedrobust.robustness.attacks import Forgery, Knowledge, find_attack, least_normal

# What a site would honestly send, had it these further images as well.
Upload = Callable[[Site, Sequence[Photo]], np.ndarray]
_DEFECT_PATCH_SHARE = 0.03


class _SimulatedKnowledge(Knowledge):
    def __init__(self, site: Site, plot: Plot, folder: Path, upload: Upload, max_rows: int, server_round: int) -> None:
        self._site, self._plot, self._folder, self._upload = site, plot, folder, upload
        config = site.config
        self.rng = np.random.default_rng([config.seed, site.number, server_round])
        self.seed, self.search, self.strategy = config.seed, site.store.search, config.aggregation.strategy
        self.f, self.attackers, self.images = plot.f, plot.attackers, len(site.photos)
        self.bank_size, self.max_rows = config.bank_size, max_rows
        self.with_defects = lambda count: upload(site, self._defects(count))

    def _defects(self, count: int | None) -> list[Photo]:
        """All attackers plant the same parts; a sloppy site mislabels a sample of its own."""
        defects = self._plot.defects
        return defects if count is None else [defects[i] for i in self.rng.permutation(len(defects))[:count]]

    @cached_property
    def honest(self) -> Sequence[np.ndarray]:  # type: ignore[override]
        return [self._upload(Site.load(self._folder, self._site.job, n), ()) for n in self._plot.honest_sites]

    @cached_property
    def defect_patches(self) -> np.ndarray:  # type: ignore[override]
        good = np.concatenate([bank[: 1 + self.bank_size // len(self.honest)] for bank in self.honest])
        images = self._site.store.patches(self._plot.defects)
        return np.concatenate(
            [least_normal(rows, good, 1 + int(_DEFECT_PATCH_SHARE * len(rows)), self.search) for rows in images]
        )


def falsify(
    values: np.ndarray, site: Site, folder: Path, upload: Upload, max_rows: int, server_round: int, scores: bool = False
) -> Forgery:
    """What the site sends in place of its honest rows, or with `scores` its honest calibration scores."""
    attack = site.config.attack
    if site.plot is None or not len(values) or find_attack(attack.type).on_scores != scores:
        return Forgery(values, len(site.photos))
    knowledge = _SimulatedKnowledge(site, site.plot, folder, upload, max_rows, server_round)
    forged = plugins.call(find_attack(attack.type).function, np.array(values), knowledge, attack.params)
    if isinstance(forged, Forgery):
        return forged
    # An attacker that sends fewer rows claims fewer images, or the server's check would do the defence's work.
    rows = np.asarray(forged)
    return Forgery(rows, max(1, len(site.photos) * min(len(rows), len(values)) // len(values)))
