"""The ClientApp."""

from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedrobust import protocol
from fedrobust.clients import plain, private, secure_sum
from fedrobust.clients.site import Site
from fedrobust.privacy.ledger import Refusal
from fedrobust.privacy.statistics import ROWS
from fedrobust.progress import log


def _answer_privately(site: Site, request: RecordDict, context: Context, secure: bool, folder: Path) -> RecordDict:
    promise = site.config.differential_privacy.promise(site.enrolled)
    if promise.shared != secure:
        raise Refusal(f"answers {'only' if promise.shared else 'not'} under a secure sum")
    if secure:
        secure_sum.check_terms(context, promise)
    config, arrays = request.config_records[protocol.CONFIG], request.array_records[protocol.ARRAYS]
    values = private.release(site, config, protocol.unpack_bank(arrays) if arrays else None, folder)
    if secure:
        return secure_sum.write_reply(values)
    name = protocol.BANK if config[protocol.STATISTIC] == ROWS else protocol.RELEASE
    return RecordDict({protocol.ARRAYS: protocol.pack(**{name: values})})


def _answer(message: Message, context: Context, folder: Path) -> RecordDict:
    secure = secure_sum.is_secure(message)
    request = secure_sum.read_request(message) if secure else message.content
    job = str(request.config_records[protocol.CONFIG][protocol.JOB])
    site = Site.load(folder, job, int(context.node_config[protocol.SITE]))
    if not site.config.privacy:
        send = plain.send_bank if message.metadata.message_type == "train" else plain.send_scores
        return send(site, request, folder)
    try:
        return _answer_privately(site, request, context, secure, folder)
    except Refusal as refusal:
        reason = str(refusal)
    except Exception:
        log.exception("site %d failed", site.number)
        reason = "the cause stays at the site, as it could name an image (--verbose shows it)"
    raise Refusal(reason)  # outside the handlers, so that no traceback of the cause travels with it


def client_app(folder_of: Callable[[Context], Path]) -> ClientApp:
    """Sites whose images and settings are described in their node's folder. A message names the job, never a file."""
    app = ClientApp(mods=[secure_sum.secure_sum_mod])

    @app.query()
    def roll_call(message: Message, context: Context) -> Message:
        number = MetricRecord({protocol.SITE: int(context.node_config[protocol.SITE])})
        return Message(RecordDict({protocol.METRICS: number}), reply_to=message)

    @app.train()
    @app.evaluate()
    def answer(message: Message, context: Context) -> Message:
        return Message(_answer(message, context, folder_of(context)), reply_to=message)

    return app
