"""The replies of a private site. It chooses its own noise and keeps its own ledger, whatever it is asked."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from flwr.app import ConfigRecord

from fedrobust import protocol
from fedrobust.bank.memory import MemoryBank
from fedrobust.clients.attacker import falsify
from fedrobust.clients.site import Site
from fedrobust.config import Config
from fedrobust.data.images import Photo
from fedrobust.features.cache import ArrayCache
from fedrobust.hashing import digest
from fedrobust.privacy import DPConfig, EmbeddingSanitizer, statistics
from fedrobust.privacy.ledger import Page, Refusal, Release
from fedrobust.privacy.statistics import COUNT, MOMENTS, ROWS, SCORES

_LEAST_SHARE = 0.009  # less would need more noise than a secure sum has room for


def exact_sum(site: Site, statistic: str, bank: MemoryBank | None, extra: Sequence[Photo] = ()) -> np.ndarray:
    """A release before its noise. Adding or removing one image moves it by at most 1."""
    photos = [*site.photos, *extra]
    if statistic == COUNT:
        return np.array([float(len(photos))])
    assert bank is not None
    if statistic == SCORES:
        shares = map(statistics.score_share, site.image_scores(site.held_out_grids(bank)))
    else:
        assert bank.matrix is not None
        matrix = bank.matrix
        shares = map(lambda rows: statistics.moment_share(rows, matrix), site.store.watched(photos))
    return statistics.total(shares, statistics.release_length(statistic, bank.rows.shape[1]))


def noisy_sum(site: Site, exact: np.ndarray, share: float) -> np.ndarray:
    privacy = site.config.differential_privacy
    # Under `unit: patch` an image is changed, not added, and two bumps can be sqrt(2) apart.
    sensitivity = math.sqrt(2) if privacy.unit == "patch" else 1
    return statistics.with_noise(exact, sensitivity * privacy.promise(site.enrolled).site_std(share, len(exact)))


def rows_per_image(config: Config, patches: int, images: int) -> int:
    """How many of an image's patches go out in each round under `unit: patch`."""
    room = config.max_rows // images
    return max(1, min(math.ceil(config.model.coreset_ratio * patches), room))


def _noisy_rows(site: Site, server_round: int, extra: Sequence[Photo] = ()) -> np.ndarray:
    """Patches chosen without looking at them, and others in each round, so that rounds share one budget."""
    config, privacy, (height, width, _) = site.config, site.config.differential_privacy, site.store.shape
    photos = [*extra, *site.photos][: config.max_rows]
    count = rows_per_image(config, height * width, len(photos))
    rng = np.random.default_rng([config.seed, site.number])
    rows = [
        patches[rng.permutation(len(patches))[(server_round - 1) * count : server_round * count]]
        for patches in site.store.watched(photos)
    ]
    sanitizer = EmbeddingSanitizer(DPConfig(True, privacy.epsilon, privacy.delta, privacy.clipping_norm))
    return sanitizer.sanitize(np.concatenate(rows))


def is_ordinary(bank: MemoryBank) -> bool:
    """A complex or wider type would carry the sum where the noise does not reach; huge values fail on some images."""
    arrays = [array for array in (bank.rows, bank.matrix) if array is not None]
    return (
        all(array.dtype == np.float32 and array.size and np.abs(array).max() <= 1e6 for array in arrays)
        and all(rank is None or (type(rank) is int and rank >= 0) for rank in (bank.quorum, bank.consensus))
        and (type(bank.neighbors) is int and bank.neighbors >= 1)
        and (bank.clip is None or (type(bank.clip) is float and 0 < bank.clip < math.inf))
    )


def _checked(site: Site, request: ConfigRecord, bank: MemoryBank | None) -> Release:
    statistic, share = request.get(protocol.STATISTIC), request.get(protocol.SHARE)
    allowed = (ROWS, SCORES) if site.config.differential_privacy.unit == "patch" else (COUNT, MOMENTS, SCORES)
    if statistic not in allowed:
        raise Refusal(f"is private, and releases only {', '.join(allowed)}")
    if statistic == ROWS:
        server_round = request.get(protocol.ROUND)
        if not isinstance(server_round, int) or not 1 <= server_round <= site.config.federated.num_rounds:
            raise Refusal("refuses a round that its config does not have")
        return Release(statistic=ROWS, group=f"rows of round {server_round:d}", share=1)
    if not isinstance(share, float) or not _LEAST_SHARE <= share <= 1:
        raise Refusal(f"refuses a share of the budget outside {_LEAST_SHARE} to 1")
    if statistic != COUNT and not (bank and is_ordinary(bank) and bank.input_dim == site.store.shape[2]):
        raise Refusal("refuses a model that is not of moderate float32 values, or does not fit its features")
    if statistic == MOMENTS and bank and bank.matrix is None:
        raise Refusal("needs a linear map to take moments under")
    return Release(statistic=str(statistic), group="held out" if statistic == SCORES else "bank", share=share)


def page_of(site: Site) -> Page:
    privacy, images = site.config.differential_privacy, [photo.sha256 for photo in (*site.photos, *site.held_out)]
    return Page(run=site.job, site=site.number, epsilon=privacy.epsilon, delta=privacy.delta, images=images)


def release(site: Site, request: ConfigRecord, bank: MemoryBank | None, folder: Path) -> np.ndarray:
    entry, server_round = _checked(site, request, bank), int(str(request.get(protocol.ROUND, 0)))
    sent = ArrayCache(folder / site.job / "sent")

    def draw(sender: Site, extra: Sequence[Photo]) -> np.ndarray:
        if entry.statistic == ROWS:
            return _noisy_rows(sender, server_round, extra)
        return noisy_sum(sender, exact_sum(sender, entry.statistic, bank, extra), entry.share)[None]

    def paid_for(sender: Site) -> np.ndarray:
        sender.config.differential_privacy.ledger(folder / site.job / "ledger").enter(page_of(sender), entry)
        return draw(sender, ())

    def upload(sender: Site, extra: Sequence[Photo]) -> np.ndarray:
        """One request has one answer: attackers who know an honest site's must not get it with fresh noise."""
        if extra:  # an attacker's own images with its defects, sent in place of the answer that it has paid for
            return draw(sender, extra)
        key = digest(sender.number, entry, server_round, bank and bank.key)
        with FileLock(folder / site.job / f"{sender.number}.lock"):
            return sent.fetch(key, lambda: paid_for(sender))

    values = upload(site, ())
    if entry.statistic in (ROWS, MOMENTS):
        values = falsify(values, site, folder, upload, site.config.max_rows, server_round).rows
    return values if entry.statistic == ROWS else values.ravel()
