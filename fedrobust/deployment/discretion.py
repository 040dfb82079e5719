"""What a real private site does beyond adding noise: it keeps its ledger, and answers at times that say nothing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import platformdirs

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError
from fedrobust.core.progress import log
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.federation.site import Site
from fedrobust.planning.plan import Plan
from fedrobust.planning.privacy import every_photo
from fedrobust.privacy.accountant import noise_multiplier
from fedrobust.privacy.ledger import Ledger
from fedrobust.updates.messages import Request, Update

_LEDGER = ".fedrobust-ledger"
_PIXELS_IN_A_SECOND = 400  # of the network's input: enough time for about a thousand images on one core
_RELEASE_SHARE = 1 / 40  # of that time, as a release reads no file and runs no backbone
_LEAST_RELEASE_SECONDS = 1.0


def _user_ledger() -> Path:
    return platformdirs.user_state_path("fedrobust") / "ledger"


def default_ledger(config: Config) -> Path:
    """Beside the site's images, where every account that can use them finds it."""
    data = config.data
    folder = data.manifest.parent if data.manifest else data.root
    return folder.absolute() / _LEDGER if folder else _user_ledger()


def gather_for(config: Config, photos: Sequence[Photo], *others: Path) -> None:
    """Bring into the site's ledger what these photos have spent from any other folder or under any other setting."""
    folder = config.privacy and config.privacy.ledger_dir
    if not folder:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FedRobustError(
            f"{folder}: cannot hold the site's ledger: {error.strerror}; set differential_privacy.ledger_dir"
        ) from error
    above = {each / _LEDGER for below in {photo.path.parent for photo in photos} for each in (below, *below.parents)}
    for other in dict.fromkeys([*others, _user_ledger(), default_ledger(config), *sorted(above)]):
        if other != folder:
            Ledger(folder).take_over(other, photos)


def gather_ledgers(plan: Plan, *others: Path) -> None:
    gather_for(plan.config, every_photo(plan), *others)


def _copy_ledger(config: Config, photos: Sequence[Photo]) -> None:
    """Keep copies with the account and beside the images, since either may be used again without the other."""
    folder = config.privacy and config.privacy.ledger_dir
    if not folder:
        return
    for copy in {_user_ledger(), default_ledger(config)} - {folder}:
        try:
            Ledger(copy).take_over(folder, photos)
        except (OSError, FedRobustError) as error:  # a service may have no home, and images may be read-only
            log.warning("%s: keeps no copy of the ledger: %s", copy, error)


def with_images_embedded(plan: Plan, store: FeatureStore) -> Plan:
    """A private site's plan, less the images that changed or vanished between being listed and being embedded."""
    if not plan.config.privacy:
        return plan
    (site,) = plan.sites
    good = [*site.held_out, *site.photos]
    lost = set[Photo]()
    for photo in (*good, *site.accepted, *site.teaching, *site.test_photos):
        try:
            next(store.patches([photo]))
        except (FedRobustError, OSError) as error:
            log.warning("%s; it is left out", error)
            lost.add(photo)
    site = replace(
        site,
        indices=[index for index, photo in zip(site.indices, good, strict=True) if photo not in lost],
        photos=[photo for photo in site.photos if photo not in lost],
        held_out=[photo for photo in site.held_out if photo not in lost],
        teaching=[photo for photo in site.teaching if photo not in lost],
        accepted=tuple(photo for photo in site.accepted if photo not in lost),
        test=[sample for sample in site.test if sample.photo not in lost],
    )
    return replace(plan, sites=[site])


def reply_seconds(config: Config, is_release: bool) -> float:
    """When a private site replies. It follows from settings alone, and from nothing about the images."""
    seconds = config.differential_privacy.reply_seconds
    options = config.preprocessing
    if seconds is None:
        width, height = options.size or (0, 0)
        seconds = width * height * options.tiles[0] * options.tiles[1] / _PIXELS_IN_A_SECOND
        seconds = min(seconds, config.federated.round_timeout / 2)
    return min(seconds, max(_LEAST_RELEASE_SECONDS, _RELEASE_SHARE * seconds)) if is_release else seconds


@contextmanager
def at_a_fixed_time(config: Config, is_release: bool = False) -> Iterator[None]:
    """Hold a private site's reply, or its refusal, until its time. For work that overruns, the time is doubled."""
    privacy = config.privacy
    allowed = reply_seconds(config, is_release)
    if not privacy or not allowed:
        yield
        return
    noise_multiplier(privacy.epsilon, privacy.delta)  # this takes seconds in a new process, whatever its images
    started = time.monotonic()
    seconds = allowed
    try:
        yield
    finally:
        while time.monotonic() - started > seconds:
            seconds *= 2
        if seconds > allowed:
            log.warning(
                "this reply took longer than its %g seconds, which tells roughly how many images the site has; "
                "raise differential_privacy.reply_seconds",
                allowed,
            )
        time.sleep(max(0, started + seconds - time.monotonic()))


def answer_on_the_record(site: Site, request: Request) -> Update:
    """The site's answer, once every copy of its ledger has it."""
    photos = site.all_photos
    gather_for(site.config, photos)  # another run may have spent on them since this one got ready
    update = site.answer(request)
    _copy_ledger(site.config, photos)
    return update
