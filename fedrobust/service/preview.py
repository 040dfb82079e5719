"""What a site would send in the next round, worked out with no connection and at no cost to its budget."""

import math
from collections.abc import Iterator

import numpy as np

from fedrobust.federation.site import Site
from fedrobust.methods import PerImageVectors, Rows, Sums, Weights
from fedrobust.models.base import Model
from fedrobust.models.threshold import LOG_SCORES
from fedrobust.service.message_record import fields_of
from fedrobust.service.site_rounds import SiteRounds, images_used
from fedrobust.transport import protocol
from fedrobust.updates.messages import SCORES, Request, Update


def _described(site: Site, title: str, statistic: str, update: Update, is_exact: bool) -> Iterator[str]:
    guarantee = site.guarantee
    if guarantee:
        title += ", masked in a secure sum" if guarantee.shared else ", with noise"
    yield title
    for field in fields_of(protocol.write_update(update, statistic, bool(guarantee))):
        yield field.in_words(is_exact)


def _updates(site: Site) -> Iterator[str]:
    method = site.method
    is_private = bool(site.config.privacy)
    shared: Model | None = None
    first_of_its_name: dict[str, Update] = {}
    for number, round in enumerate(method.rounds, 1):
        is_exact = not is_private and round.name not in first_of_its_name and (number == 1 or round.stands_alone)
        title = "an update"
        if is_exact:
            update = site.answer(Request(round.name, number, None, round.share, method.settings.rule.max_rows))
        elif isinstance(round, Rows):
            update = first_of_its_name[round.name]
            title += ", at most this large"
        else:
            images = len(site.photos) if method.shares_scores and not is_private else None
            precision = np.float32 if isinstance(round, Weights) and not is_private else np.float64
            update = Update(np.zeros(math.prod(method.update_shape(round, shared)), precision), images)
        first_of_its_name.setdefault(round.name, update)
        yield from _described(site, title, round.name, update, is_exact)
        if isinstance(round, PerImageVectors) and not round.kept_apart:  # the next sum's shape can depend on this one
            total = round.bound * method.local_update(round, shared, site.images)
            shared = method.next_model(round, shared, Sums(total[None], [site.number]))


def _scores(site: Site) -> Update:
    """An update of the shape that the site's held-out scores will have."""
    if site.config.privacy:
        return Update(np.zeros(len(LOG_SCORES)))
    count = min(len(site.held_out), len(site.photos))
    is_grouped = len({photo.cluster for photo in site.held_out}) < len(site.held_out)
    groups = np.zeros(count, np.int64) if is_grouped else None
    return Update(np.zeros(count), groups=groups, suspect_share=site.images.suspect_share)


def next_round(rounds: SiteRounds) -> Iterator[str]:
    """The next round's messages, in words. A hash is given where the bytes depend on neither noise nor other sites."""
    site = rounds.marked_site(rounds.plan(0, rounds.config.federated.num_clients))
    yield f"With its marks so far, {images_used(site)}. The next round would send these messages."
    content = (
        "the last rounds in which its labels changed, and were corrected"
        if site.method.reports_changes
        else "no content"
    )
    yield f"the answer to a call to get ready, with {content}"
    yield from _updates(site)
    if site.method.shares_scores:
        yield from _described(site, "an update for the threshold", SCORES, _scores(site), False)
    receipt = "no content" if site.config.privacy else "what the gate decided and its counts"
    yield f"the receipt for a model, with {receipt}"
