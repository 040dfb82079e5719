"""The server of a deployment. It reads no image."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedrobust import protocol
from fedrobust.config import Config
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment import terms
from fedrobust.detector import BANK_FILE, MODEL_FILE, Detector
from fedrobust.errors import require
from fedrobust.features.cache import ArrayCache
from fedrobust.folder import claim, publish
from fedrobust.progress import log, show_progress
from fedrobust.run.backbone import feature_spec, open_store
from fedrobust.run.cautions import majority_notes
from fedrobust.run.federate import run_rounds
from fedrobust.run.outputs import write_record
from fedrobust.strategies.app import Federation, convene
from fedrobust.strategies.replies import error_text

app = ServerApp()


def _tell_all(federation: Federation, config: Config, action: str, arrays: ArrayRecord, values: ConfigRecord) -> str:
    """Returns what went wrong at which sites."""
    content = {protocol.ARRAYS: arrays, protocol.CONFIG: values}
    messages = [Message(RecordDict(dict(content)), node, f"query.{action}") for node in federation.nodes.values()]  # type: ignore[arg-type]
    replies = federation.grid.send_and_receive(messages, timeout=config.federated.round_timeout)
    errors = {reply.metadata.src_node_id: error_text(reply) if reply.has_error() else "" for reply in replies}
    found = {site: errors.get(node, "did not answer in time") for site, node in sorted(federation.nodes.items())}
    return "; ".join(f"site {site}: {error}" for site, error in found.items() if error)


@app.main()
def main(grid: Grid, context: Context) -> None:
    show_progress()
    config = terms.read_config(context.run_config[terms.CONFIG])
    schedule, out = terms.schedule_of(config), config.output.dir
    require(not (out / MODEL_FILE).exists(), f"{out}: already holds a model; deploy with another output.dir")
    with claim(out) as scratch:
        (name,) = config.data.categories or [DEFAULT_CATEGORY]
        store = open_store(config, feature_spec(config, name, []), ArrayCache(scratch / "cache"))
        federation = convene(grid, schedule.enrolled)
        agreed = ConfigRecord({terms.TERMS: terms.terms(config, store.spec)})
        failed = _tell_all(federation, config, terms.PREPARE, ArrayRecord(), agreed)
        require(not failed, f"not every site is ready: {failed}")
        nodes = {node: site for site, node in federation.nodes.items()}
        outcome = run_rounds(config, schedule, store, federation.grid, nodes, terms.job_name(context.run_id), False)

        notes, pooled = majority_notes(config, schedule), outcome.threshold
        Detector(name, store.spec, outcome.bank, pooled.value, notes=notes, threshold_note=pooled.note).save(
            scratch / "staged"
        )
        left_out = {str(site): reason for site, reason in (outcome.dropped | outcome.flagged).items()}
        write_record(scratch / "staged" / "server_stats.json", {"left_out": left_out, "rounds": outcome.rounds})
        publish(scratch / "staged", out, (MODEL_FILE, BANK_FILE))
        thresholds = {terms.THRESHOLD: pooled, terms.OWN_THRESHOLD: outcome.own_threshold}
        values = ConfigRecord(
            {key: found.value for key, found in thresholds.items() if found and found.value is not None}
        )
        failed = _tell_all(federation, config, terms.FINISH, protocol.pack_bank(outcome.bank), values)
    log.info("The shared model is in %s; each site has its own model and verdict", out)
    require(not failed, f"not every site could make its model: {failed}")
