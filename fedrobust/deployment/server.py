"""The server of a deployment. It reads no image."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from flwr.app import ConfigRecord, Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedrobust.core.errors import require
from fedrobust.core.folder import claim, publish
from fedrobust.core.progress import log, show_progress
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment import terms
from fedrobust.detector.probes import with_probes
from fedrobust.detector.storage import BANK_FILE, MODEL_FILE
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.coordinator import Coordinator
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.cautions import majority_notes
from fedrobust.results.outputs import write_record
from fedrobust.results.table import verdict_lines
from fedrobust.results.verdict import Evidence
from fedrobust.strategies.rounds import run_rounds
from fedrobust.transport import protocol
from fedrobust.transport.grid import WatchedGrid, convene

app = ServerApp()


def _tell(
    grid: WatchedGrid, sites: Iterable[int], action: str, content: RecordDict, timeout: float
) -> tuple[dict[int, RecordDict], str]:
    """Returns the sites' replies, and what went wrong at which of the others."""
    answered, failed = grid.tell(action, dict.fromkeys(sorted(sites), content), timeout)
    return answered, "; ".join(f"site {site}: {why}" for site, why in failed.items())


def _write_verdict(out: Path, replies: Mapping[int, RecordDict]) -> None:
    """Of the sites that chose to send their counts. Nothing can check that those are true."""
    shared = {}
    for site, reply in replies.items():
        if sent := reply.config_records.get(protocol.CONFIG, ConfigRecord()).get(terms.EVIDENCE):
            try:
                shared[site] = Evidence.model_validate_json(str(sent))
            except ValueError:
                log.warning("site %d sent counts that cannot be read, and is not in the verdict", site)
    if shared:
        verdict = Evidence.joined(list(shared.values())).verdict()
        write_record(out / "verdict.json", {"sites": list(shared), "verdict": verdict})
        log.info("%s", "\n".join(verdict_lines(f"sites {', '.join(map(str, shared))} together", verdict)))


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
        grid = convene(flowers, schedule.enrolled, on_ray=False)
        agreed = RecordDict({protocol.CONFIG: ConfigRecord({terms.TERMS: terms.terms(config, store.spec)})})
        _, failed = _tell(grid, grid.nodes, protocol.PREPARE, agreed, timeout)
        require(not failed, f"not every site is ready: {failed}")
        rounds = run_rounds(coordinator, grid, list(grid.nodes), terms.job_name(context.run_id))

        published, roster = coordinator.publish(), coordinator.roster
        shared = published.detector(name, store.spec, config, majority_notes(config, schedule))
        with_probes(shared, store).save(scratch / "staged")
        left_out = {str(site): reason for site, reason in roster.left_out.items()}
        write_record(
            scratch / "staged" / "server_stats.json",
            {"left_out": left_out, "rounds": rounds, "notes": coordinator.notes},
        )
        publish(scratch / "staged", out, (MODEL_FILE, BANK_FILE))
        still_in = roster.admitted - roster.dropped.keys()
        replies, failed = _tell(grid, still_in, protocol.FINISH, protocol.write_published(published), timeout)
        _write_verdict(out, replies)
    log.info("The shared model is in %s; each site that was not dropped has its own model and verdict", out)
    require(not failed, f"not every site could make its model: {failed}")
