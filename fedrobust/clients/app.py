"""The ClientApp."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedrobust.compat import secagg
from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.federation.site import Site
from fedrobust.privacy.ledger import Refusal
from fedrobust.transport import protocol
from fedrobust.updates.messages import Request, Update

Answer = Callable[[Site, Request], Update]


def site_number(context: Context) -> int:
    number = context.node_config.get(protocol.SITE)
    require(
        str(number).isdecimal(),
        f"--node-config: needs {protocol.SITE}, a whole number from 0 up that no other node has",
    )
    return int(str(number))


def _reply(site: Site, answer: Answer, arrays: ArrayRecord, config: ConfigRecord, secure: Context | None) -> RecordDict:
    """The site's reply to a request. `secure` is the context of the secure sum that the request came in, if it did."""
    guarantee = site.guarantee
    shares_noise = bool(guarantee and guarantee.shared)
    if shares_noise != bool(secure):
        raise Refusal(f"answers {'only' if shares_noise else 'not'} under a secure sum")
    broken_term = secagg.broken_term(secure, guarantee.secure_sum) if guarantee and secure else None
    if broken_term:
        raise Refusal(f"refuses a secure sum whose {broken_term}")
    request = protocol.read_request(arrays, config, site.method)
    update = answer(site, request)
    if secure:
        return secagg.write_reply(update.values)
    return protocol.write_update(update, request.statistic, bool(guarantee))


def client_app(
    open_site: Callable[[Context, str], Site],
    answer: Answer = lambda site, request: site.answer(request),
    timing: Callable[[Context], AbstractContextManager[object]] = nullcontext,
) -> ClientApp:
    """The app of a site's node.

    Args:
        open_site: Finds the node's site in a job, which a message names in place of a file.
        timing: Spans each reply.
    """
    app = ClientApp(mods=[secagg.secure_sum_mod])

    @app.query()
    def roll_call(message: Message, context: Context) -> Message:
        number = MetricRecord({protocol.SITE: site_number(context)})
        return Message(RecordDict({protocol.METRICS: number}), reply_to=message)

    @app.train()
    @app.evaluate()
    def respond_in_time(message: Message, context: Context) -> Message:
        with timing(context):
            reply = respond(message, context)
        gc.collect(1)  # a site and what it has measured refer to each other, and hold many megabytes
        return reply

    def respond(message: Message, context: Context) -> Message:
        secure = secagg.is_secure(message)
        content = message.content
        if secure:
            arrays, config = secagg.read_request(message)
        else:
            arrays = content.array_records[protocol.ARRAYS]
            config = content.config_records[protocol.CONFIG]
        site = open_site(context, str(config[protocol.JOB]))
        try:
            return Message(_reply(site, answer, arrays, config, context if secure else None), reply_to=message)
        except Refusal as refusal:
            reason = str(refusal)
        except Exception:
            if not site.config.privacy:
                raise
            log.exception("site %d failed", site.number)
            reason = "the cause stays at the site, as it could name an image (--verbose shows it)"
        raise Refusal(reason)  # outside the handlers, so that no traceback of the cause travels with it

    return app
