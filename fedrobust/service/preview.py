"""What a site would send in the next round, worked out with no connection and at no cost to its budget."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedrobust.federation.messages import Request, Update
from fedrobust.federation.opening import site_of
from fedrobust.models.base import LESSONS, ROWS, SCORES, Model, blank_contribution, fitted
from fedrobust.models.threshold import LOG_SCORES
from fedrobust.service.message_record import fields_of
from fedrobust.service.site_rounds import SiteRounds, images_used
from fedrobust.transport import protocol


def next_round(rounds: SiteRounds) -> Iterator[str]:
    """A hash is given where the bytes depend on neither noise nor the other sites."""
    config = rounds.config
    plan = rounds.plan(0, config.federated.num_clients)
    site, private = site_of(plan, plan.sites[0], rounds.store), bool(config.privacy)
    yield f"Before any new marks, {images_used(plan)}. The next round would send these messages."
    yield "the answer to a call to get ready, with no content"

    def described(title: str, statistic: str, update: Update, exact: bool) -> Iterator[str]:
        yield title + (
            ", masked in a secure sum" if site.guarantee and site.guarantee.shared else ", with noise" * private
        )
        yield from (field.in_words(exact) for field in fields_of(protocol.write_update(update, statistic, private)))

    model: Model | None = None
    for number, step in enumerate(site.kind.steps, 1):
        if exact := not private and (number == 1 or step.name == LESSONS):
            update = site.answer(Request(step.name, number, None, step.share, config.max_rows))
        elif step.name != ROWS:
            blank = blank_contribution(site.kind, step, model, site.store.shape)
            update = Update(np.zeros(blank.size), None if private else len(site.photos))
        yield from described(
            "an update" + ", at most this large" * (step.name == ROWS and not exact), step.name, update, exact
        )
        if step.name not in (ROWS, LESSONS):
            model = fitted(site.kind, step, model, step.bound * site.total(step, model, site.photos), 0.0)
    if not config.model.lessons_only:
        scores = Update(np.zeros(len(LOG_SCORES) if private else min(len(site.held_out), len(site.photos))))
        clusters = [photo.cluster for photo in site.held_out]
        if not private and len(set(clusters)) < len(clusters):
            scores = Update(scores.values, groups=np.zeros(len(scores.values), np.int64))
        scores = scores if private else replace(scores, suspect_share=site.suspect_share)
        yield from described("an update for the threshold", SCORES, scores, False)
    yield "the receipt for a model, with " + ("no content" if private else "what the gate decided and its counts")
