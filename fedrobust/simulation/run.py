"""A whole run: every category over one start of Ray."""

import shutil
from functools import partial

from fedrobust.config.keys import Config
from fedrobust.core.files import write_json
from fedrobust.core.folder import claim, publish, refuse_finished
from fedrobust.core.progress import log
from fedrobust.detector.scoring import Scoring
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plans
from fedrobust.results import outputs
from fedrobust.results.assess import Assessment
from fedrobust.results.per_image import write_maps
from fedrobust.results.summary import Summary, summarise_category, summarise_run
from fedrobust.simulation.federate import federate
from fedrobust.simulation.launch import run_federation
from fedrobust.transport.grid import WatchedGrid


def simulate(config: Config, *, overwrite: bool = False, verbose: bool = False, flat: bool = False) -> Summary:
    """Run the config and write its output folder. With `flat`, a single category goes into that folder itself."""
    out = config.output.dir
    overviews = [out / outputs.SUMMARY_FILE, out / outputs.REPORT_FILE]
    refuse_finished(overviews, overwrite)
    with claim(out) as scratch:
        plans = make_plans(config, scratch)
        targets = [out if flat and len(plans) == 1 else out / plan.category.name for plan in plans]
        for target in targets:
            outputs.refuse_to_replace(target, overwrite)
        maps = {plan.category.name: out / "anomaly_maps" / plan.category.name for plan in plans}
        refuse_finished(maps.values(), overwrite)
        cache = ArrayCache(scratch / "cache")
        stores = [plan.open_store(cache) for plan in plans]
        for note in (note for plan in plans if plan.real for note in plan.notes):
            log.warning("%s", note)  # they come again at the end, but may be worth stopping for
        categories: dict[str, Summary] = {}

        def work(grid: WatchedGrid) -> None:
            for plan, store in zip(plans, stores, strict=True):  # the backbones load while Ray's workers start
                log.info(
                    "%s: %d sites, %s gives %d x %d patches of %d features, search on %s",
                    *(plan.category.name, len(plan.sites), store.spec.backbone, *store.shape, store.search.backend),
                )
            for plan, store, target in zip(plans, stores, targets, strict=True):
                name, staged = plan.category.name, scratch / "staged" / str(len(categories))
                checkpoint = partial(outputs.write_checkpoint, staged, plan, store)
                outcome = federate(plan, store, grid, scratch, plan.measured, checkpoint)
                assessment = Assessment.of(plan, outcome, Scoring(store))
                categories[name] = summarise_category(assessment, outcome)
                outputs.write_category(staged, target, assessment, outcome, categories[name])
                for path in overviews:
                    path.unlink(missing_ok=True)
                publish(staged, target, outputs.OWNED)
                if overwrite:  # the old model's maps must not pass for the new one's
                    shutil.rmtree(maps[name], ignore_errors=True)
                if config.output.save_maps:
                    write_maps(maps[name], assessment)
                cache.trim(0)

        nodes = 1 + max(site.number for plan in plans for site in plan.sites)
        run_federation(nodes, config.training, scratch, work, verbose, preload=stores[0].embedder.in_torch)
        summary = summarise_run(categories, config.fairness)
        write_json(out / outputs.SUMMARY_FILE, summary)
    return summary
