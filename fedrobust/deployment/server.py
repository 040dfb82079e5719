"""The server of a deployment. It reads no image."""

from collections.abc import Mapping
from pathlib import Path

from flwr.app import ConfigRecord, Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.folder import claim, publish
from fedrobust.core.progress import log, show_progress
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment import terms
from fedrobust.detector.probes import with_probes
from fedrobust.detector.storage import BANK_FILE, MODEL_FILE
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.publishing import as_detector
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.cautions import majority_notes
from fedrobust.results.outputs import write_record
from fedrobust.results.terminal import verdict_lines
from fedrobust.results.verdict import Evidence
from fedrobust.round import Host, RoundLog, run_round
from fedrobust.transport import protocol
from fedrobust.transport.grid import Answers, convene

app = ServerApp()


def _in_words(failures: Mapping[int, str]) -> str:
    return "; ".join(f"site {site}: {why}" for site, why in failures.items())


class _AppHost(Host):
    """One round among Flower's nodes. Every site must take part, and the shared model goes to the output folder."""

    def __init__(self, config: Config, flowers: Grid, run_id: int, scratch: Path) -> None:
        self._config = config
        self._scratch = scratch
        self._schedule = terms.schedule_of(config)
        (self._category,) = config.data.categories or [DEFAULT_CATEGORY]
        self._store = open_store(config, feature_spec(config, self._category, []), ArrayCache(scratch / "cache"))
        self.grid = convene(flowers, self._schedule.enrolled, on_ray=False)
        self.job = terms.job_name(run_id)
        self.sites = sorted(self.grid.nodes)
        self.timeout = config.federated.round_timeout

    def calls_to_get_ready(self) -> Mapping[int, RecordDict]:
        agreed = ConfigRecord({terms.TERMS: terms.terms(self._config, self._store.spec)})
        return dict.fromkeys(self.sites, RecordDict({protocol.CONFIG: agreed}))

    def coordinator(self, ready: Answers) -> Coordinator:
        require(not ready.failures, f"not every site is ready: {_in_words(ready.failures)}")
        return Coordinator.of(self._config, self._store.shape, self._store.search, samples=self._schedule.rounds)

    def publish(self, coordinator: Coordinator, release: Release, log: RoundLog) -> None:
        staged = self._scratch / "staged"
        notes = majority_notes(self._config, self._schedule)
        shared = as_detector(release.published, self._category, self._store.spec, self._config, notes)
        with_probes(shared, self._store).save(staged)
        left_out = {str(site): reason for site, reason in coordinator.roster.left_out.items()}
        stats = {"left_out": left_out, "rounds": log, "notes": coordinator.notes}
        write_record(staged / "server_stats.json", stats)
        publish(staged, self._config.output.dir, (MODEL_FILE, BANK_FILE))


def _write_verdict(out: Path, replies: Mapping[int, RecordDict]) -> None:
    """Write the verdict of the sites that chose to send their counts. Nothing can check that those are true."""
    shared = {}
    for site, reply in replies.items():
        sent = reply.config_records.get(protocol.CONFIG, ConfigRecord()).get(terms.EVIDENCE)
        if not sent:
            continue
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
    out = config.output.dir
    terms.schedule_of(config)  # refuses what cannot be deployed, before a folder is made
    require(not (out / MODEL_FILE).exists(), f"{out}: already holds a model; deploy with another output.dir")
    with claim(out) as scratch:
        receipts = run_round(_AppHost(config, flowers, context.run_id, scratch)).receipts
        _write_verdict(out, receipts.replies)
    log.info("The shared model is in %s; each site that was not dropped has its own model and verdict", out)
    require(not receipts.failures, f"not every site could make its model: {_in_words(receipts.failures)}")
