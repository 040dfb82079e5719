"""What a real private site does beyond adding noise: it keeps its ledger, and answers at times that say nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError
from fedrobust.core.progress import log
from fedrobust.federation.messages import Request, Update
from fedrobust.federation.site import Site
from fedrobust.privacy.accountant import noise_multiplier
from fedrobust.privacy.ledger import Ledger

_LEDGER = ".fedrobust-ledger"
_PIXELS_IN_A_SECOND = 400  # of the network's input: enough time for about a thousand images on one core
_RELEASE_SHARE = 1 / 40  # of that time, as a release reads no file and runs no backbone
_LEAST_RELEASE_SECONDS = 1.0


def _accounts_ledger() -> Path:
    return platformdirs.user_state_path("fedrobust") / "ledger"


def default_ledger(config: Config) -> Path:
    """Beside the site's images, where every account that can use them finds it."""
    data = config.data
    folder = data.manifest.parent if data.manifest else data.root
    return folder.absolute() / _LEDGER if folder else _accounts_ledger()


def gather_ledgers(config: Config, *others: Path) -> None:
    """Bring into the site's ledger what its images have spent from any other folder or under any other setting."""
    if (privacy := config.privacy) and (folder := privacy.ledger_dir):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FedRobustError(
                f"{folder}: cannot hold the site's ledger: {error.strerror}; set differential_privacy.ledger_dir"
            ) from error
        for other in (*others, _accounts_ledger(), default_ledger(config)):
            Ledger(folder).take_over(other)


def _copy_ledger(config: Config) -> None:
    """The account keeps a copy of a ledger that lies beside the images, since those may be copied without it."""
    if (privacy := config.privacy) and privacy.ledger_dir == default_ledger(config):
        try:
            Ledger(_accounts_ledger()).take_over(default_ledger(config))
        except OSError as error:  # a service may have no home to write in
            log.warning("%s: keeps no copy of the ledger: %s", _accounts_ledger(), error.strerror)


def reply_seconds(config: Config, is_release: bool) -> float:
    """When a private site replies. It follows from settings alone, and from nothing about the images."""
    seconds, options = config.differential_privacy.reply_seconds, config.preprocessing
    if seconds is None:
        width, height = options.size or (0, 0)
        seconds = width * height * options.tiles[0] * options.tiles[1] / _PIXELS_IN_A_SECOND
    return min(seconds, max(_LEAST_RELEASE_SECONDS, _RELEASE_SHARE * seconds)) if is_release else seconds


@contextmanager
def at_a_fixed_time(config: Config, is_release: bool = False) -> Iterator[None]:
    """Hold a private site's reply, or its refusal, until its time. For work that overruns, the time is doubled."""
    if not (privacy := config.privacy) or not (allowed := reply_seconds(config, is_release)):
        yield
        return
    noise_multiplier(privacy.epsilon, privacy.delta)  # this takes seconds in a new process, whatever its images
    started, seconds = time.monotonic(), allowed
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
    update = site.answer(request)
    _copy_ledger(site.config)
    return update
