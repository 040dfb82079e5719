"""A whole run: every category over one start of Ray."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedrobust.config.keys import Config
from fedrobust.core.files import write_json
from fedrobust.core.folder import claim, publish, refuse_finished
from fedrobust.core.progress import log
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plans
from fedrobust.results import outputs
from fedrobust.results.assess import Assessment
from fedrobust.results.per_image import write_maps
from fedrobust.results.summary import Summary, summarise_category, summarise_run
from fedrobust.scoring.cached import Scoring
from fedrobust.simulation.federate import federate
from fedrobust.simulation.launch import run_federation
from fedrobust.transport.grid import WatchedGrid


def simulate(
    config: Config,
    *,
    overwrite: bool = False,
    verbose: bool = False,
    flat: bool = False,
    write_page: Callable[[Path], object] = lambda _: None,
) -> Summary:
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
                name = plan.category.name
                staged = scratch / "staged" / str(len(categories))
                within = target.relative_to(out)
                checkpoint = partial(outputs.write_checkpoint, staged / within, plan, store)
                outcome = federate(plan, store, grid, scratch, plan.measured, checkpoint)
                # A personal method scores the test images again, so their features are kept.
                assessment = Assessment.of(outcome, Scoring(store, keep=plan.method.is_personal))
                assessment = replace(assessment, with_clean_twin=True)
                categories[name] = summarise_category(assessment, outcome)
                outputs.write_category(staged / within, target, assessment, outcome, categories[name])
                if config.output.save_maps:
                    write_maps(staged / maps[name].relative_to(out), assessment)
                if len(categories) == len(plans):
                    write_json(staged / outputs.SUMMARY_FILE, summarise_run(categories, config.fairness))
                stale = [*overviews, maps[name], *(target / owned for owned in outputs.OWNED)]
                publish(staged, out, [path.relative_to(out) for path in stale])
                cache.trim(0)

        nodes = 1 + max(site.number for plan in plans for site in plan.sites)
        run_federation(nodes, config.training, scratch, work, verbose, preload=stores[0].embedder.in_torch)
        write_page(out)
    return summarise_run(categories, config.fairness)
