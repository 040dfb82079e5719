"""The server of a deployment. It reads no image."""

from collections.abc import Iterable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedrobust.compat.flower import error_text
from fedrobust.core.errors import require
from fedrobust.core.folder import claim, publish
from fedrobust.core.progress import log, show_progress
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment import terms
from fedrobust.detector.storage import BANK_FILE, MODEL_FILE
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.coordinator import Coordinator
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.cautions import majority_notes
from fedrobust.results.outputs import write_record
from fedrobust.strategies.rounds import run_rounds
from fedrobust.transport import protocol
from fedrobust.transport.grid import WatchedGrid, convene

app = ServerApp()


def _tell(grid: WatchedGrid, sites: Iterable[int], action: str, content: RecordDict, timeout: float) -> str:
    """Returns what went wrong at which sites."""
    nodes = {site: grid.nodes[site] for site in sorted(sites)}
    messages = [Message(RecordDict(dict(content)), node, f"query.{action}") for node in nodes.values()]
    replies = grid.send_and_receive(messages, timeout=timeout)
    errors = {reply.metadata.src_node_id: error_text(reply) if reply.has_error() else "" for reply in replies}
    found = {site: errors.get(node, "did not answer in time") for site, node in nodes.items()}
    return "; ".join(f"site {site}: {error}" for site, error in found.items() if error)


@app.main()
def main(flowers: Grid, context: Context) -> None:
    show_progress()
    config = terms.read_config(context.run_config[terms.CONFIG])
    schedule, out = terms.schedule_of(config), config.output.dir
    require(not (out / MODEL_FILE).exists(), f"{out}: already holds a model; deploy with another output.dir")
    with claim(out) as scratch:
        (name,) = config.data.categories or [DEFAULT_CATEGORY]
        store = open_store(config, feature_spec(config, name, []), ArrayCache(scratch / "cache"))
        coordinator, timeout = (
            Coordinator(config, store.shape, store.search, schedule.rounds),
            config.federated.round_timeout,
        )
        grid = convene(flowers, schedule.enrolled)
        agreed = RecordDict({protocol.CONFIG: ConfigRecord({terms.TERMS: terms.terms(config, store.spec)})})
        failed = _tell(grid, grid.nodes, terms.PREPARE, agreed, timeout)
        require(not failed, f"not every site is ready: {failed}")
        rounds = run_rounds(coordinator, grid, list(grid.nodes), terms.job_name(context.run_id))

        published, roster = coordinator.publish(), coordinator.roster
        published.detector(name, store.spec, config, majority_notes(config, schedule)).save(scratch / "staged")
        left_out = {str(site): reason for site, reason in roster.left_out.items()}
        write_record(scratch / "staged" / "server_stats.json", {"left_out": left_out, "rounds": rounds})
        publish(scratch / "staged", out, (MODEL_FILE, BANK_FILE))
        still_in = roster.admitted - roster.dropped.keys()
        failed = _tell(grid, still_in, terms.FINISH, protocol.write_published(published), timeout)
    log.info("The shared model is in %s; each site that was not dropped has its own model and verdict", out)
    require(not failed, f"not every site could make its model: {failed}")
