"""Takes sites out of a finished run, from its saved uploads. No image is read and no backbone is loaded."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrobust import protocol
from fedrobust.bank.memory import MemoryBank, with_own
from fedrobust.bank.search import Search
from fedrobust.config import Config
from fedrobust.detector import MODEL_FILE, Detector, load_model
from fedrobust.errors import require
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.files import read_arrays, read_versioned
from fedrobust.folder import claim, publish
from fedrobust.run import outputs
from fedrobust.run.federate import Outcome, bank_strategy
from fedrobust.run.summary import FORMAT_VERSION, SHARED_PART_ONLY
from fedrobust.schema import validate
from fedrobust.text import site_label
from fedrobust.threshold import calibrate


def _held_out_scores(folder: Path, model: Detector, bank: MemoryBank, search: Search) -> dict[str, np.ndarray]:
    shared, own = bank.scorer(search), model.own.scorer(search) if model.own else None
    scores: dict[str, list[float]] = {protocol.SCORES: []} | ({protocol.OWN_SCORES: []} if own else {})
    for path in sorted(folder.glob("held_out_*.npz")):
        saved = read_arrays(path)
        patches, (width, height) = saved["patches"].astype(np.float32), saved["size"].tolist()
        grid = shared(patches)
        for peaks, values in zip(
            scores.values(), [grid, *([with_own(grid, own(patches))] if own else [])], strict=True
        ):
            peaks.append(float(heat_map(values, model.features.size, (width, height), model.ignore).max()))
    return {name: np.array(peaks) for name, peaks in scores.items()}


def exclude_sites(source: Path, sites: Sequence[int], target: Path, overwrite: bool = False) -> Detector:
    """Write to `target` the model that the run would have given had these sites not answered."""
    model = load_model(source)
    saved = sorted(int(path.parent.name) for path in (source / outputs.UPLOADS).glob("*/bank.npz"))
    require(saved, f"{source}: has no saved uploads; it is a private run, or output.save_uploads was off")
    for site in sites:
        require(site in saved, f"--sites: {site} is not in this model; its sites are {', '.join(map(str, saved))}")
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    outputs.refuse_to_replace(target, overwrite)
    record = read_versioned(source / "federated_config.json", FORMAT_VERSION)
    settings = {key: value for key, value in record.items() if key in Config.model_fields and key != "attack"}
    config, search = validate(Config, settings, source / "federated_config.json"), Search.best()

    facts = record["in_effect"]
    names = {int(number): name for number, name in facts["site_names"].items()}
    require(all(Path(name).name == name != ".." for name in names.values()), f"{source}: a site's name is a path")
    removed = ", ".join(site_label(str(site), names[site]) for site in sites)
    strategy = bank_strategy(config, {site: site for site in facts["heard"] or facts["sites"]}, search)
    strategy.defended = config.aggregation.defended
    kept = [site for site in saved if site not in sites]
    strategy.roster.dropped = {site: "excluded" for site in strategy.roster.sites if site not in kept}
    for site in kept:
        upload = read_arrays(source / outputs.UPLOADS / str(site) / "bank.npz")
        strategy.uploads[site], strategy.counts[site] = upload["rows"], int(upload["images"])
    strategy.merge()
    assert strategy.bank is not None
    own = {site: load_model(path) for site in kept if ((path := source / "sites" / names[site]) / MODEL_FILE).exists()}
    require(
        len(own) == len(kept) or not config.aggregation.own_bank,
        f"{source}: saved the own banks of only {len(own)} sites (output.max_measured_sites), too few to calibrate",
    )
    scores = {
        site: _held_out_scores(source / outputs.UPLOADS / str(site), own.get(site, model), strategy.bank, search)
        for site in kept
    }
    strategy.calibrate(scores.values())
    outcome = Outcome.of(strategy, config)
    notes, pooled = [*model.notes, f"made again without sites {removed}"], outcome.threshold
    model = replace(model, bank=outcome.bank, threshold=pooled.value, threshold_note=pooled.note, notes=notes)
    with claim(target) as scratch:
        staged = scratch / "staged"
        model.save(staged)
        outputs.write_record(staged / "federated_config.json", record)
        notes = [note for note in model.notes if note != SHARED_PART_ONLY]
        for site, theirs in own.items():
            threshold = outcome.own_threshold or pooled
            if facts["own_thresholds"] and len(held_out := [*scores[site].values()][-1]):
                threshold = calibrate([held_out], config.inference.false_alarm_rate)
            replace(
                theirs, bank=model.bank, threshold=threshold.value, threshold_note=threshold.note, notes=notes
            ).save(staged / "sites" / names[site])
        for site in kept:
            shutil.copytree(source / outputs.UPLOADS / str(site), staged / outputs.UPLOADS / str(site))
        publish(staged, target, outputs.OWNED)
    return model
