"""The ClientApp."""

from pathlib import Path

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedrobust import protocol
from fedrobust.clients import plain
from fedrobust.clients.site import Site


def client_app(folder: Path) -> ClientApp:
    """Sites whose images and settings are described in `folder`. A message names the job, never a file."""
    app = ClientApp()

    def site_of(message: Message, context: Context) -> Site:
        job = str(message.content.config_records[protocol.CONFIG][protocol.JOB])
        return Site.load(folder, job, int(context.node_config[protocol.SITE]))

    @app.query()
    def roll_call(message: Message, context: Context) -> Message:
        number = MetricRecord({protocol.SITE: int(context.node_config[protocol.SITE])})
        return Message(RecordDict({protocol.METRICS: number}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return Message(plain.send_bank(site_of(message, context), message.content, folder), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return Message(plain.send_scores(site_of(message, context), message.content, folder), reply_to=message)

    return app
