"""Takes sites out of a finished run, from its saved uploads. No image is read and no backbone is loaded."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.files import read_arrays, read_versioned
from fedrobust.core.folder import claim, publish
from fedrobust.core.schema import validate
from fedrobust.core.text import site_label
from fedrobust.detector.detector import Detector, load_model
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.learner import Learner
from fedrobust.federation.messages import Update
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.threshold import at_site
from fedrobust.results import outputs
from fedrobust.results.summary import FORMAT_VERSION, SHARED_PART_ONLY

_OWN_BANK_ONLY = "its threshold does not allow for other sites' rows, so it may be high; run 'fedrobust calibrate'"


def _held_out_scores(folder: Path, detector: Detector) -> np.ndarray:
    saved = map(read_arrays, sorted(folder.glob("held_out_*.npz")))
    return np.array([detector.from_patches(s["patches"].astype(np.float32), s["size"].tolist()).score for s in saved])


def exclude_sites(source: Path, sites: Sequence[int], target: Path, overwrite: bool = False) -> Detector:
    """Write to `target` the model that the run would have given had these sites not answered."""
    model, uploads = load_model(source, device="cpu"), source / outputs.UPLOADS
    saved = sorted(int(path.parent.name) for path in uploads.glob("*/bank.npz"))
    require(saved, f"{source}: has no saved uploads; it is private or made from sums, or output.save_uploads was off")
    for site in sites:
        require(site in saved, f"--sites: {site} is not in this model; its sites are {', '.join(map(str, saved))}")
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    outputs.refuse_to_replace(target, overwrite)
    record = read_versioned(source / "federated_config.json", FORMAT_VERSION)
    settings = {key: value for key, value in record.items() if key in Config.model_fields and key != "attack"}
    config, facts = validate(Config, settings, source / "federated_config.json"), record["in_effect"]
    names = {int(number): name for number, name in facts["site_names"].items()}
    require(all(Path(name).name == name != ".." for name in names.values()), f"{source}: a site's name is a path")

    # However many sites are taken out, those that are left make a model, as far as the rule can work with them.
    any_number = config.model_copy(update={"federated": config.federated.model_copy(update={"min_clients": 1})})
    coordinator, kept = Coordinator(any_number, (0, 0, 0), Search.best()), [s for s in saved if s not in sites]
    coordinator.admit(facts["heard"] or facts["sites"])
    for site in coordinator.roster.turn():
        if site in kept:
            upload = read_arrays(uploads / str(site) / "bank.npz")
            coordinator.counts[site] = int(upload["images"])
            for name, sent in (("rows", coordinator.uploads), ("lesson", coordinator.lessons)):
                sent.update({site: upload[name]} if name in upload else {})
        else:
            coordinator.remove(site, "was excluded")
    coordinator.merge()
    folders = {site: source / "sites" / names[site] for site in kept}
    own = {site: load_model(path, device="cpu") for site, path in folders.items() if (path / MODEL_FILE).exists()}
    require(
        len(own) == len(kept) or not config.own_bank,
        f"{source}: saved the own banks of only {len(own)} sites (output.max_measured_sites), too few to calibrate",
    )
    shared, updates, scores = coordinator.publish().model, {}, {}
    for site in () if config.model.lessons_only else kept:
        theirs, folder, most = (
            replace(own.get(site, model), shared=shared),
            uploads / str(site),
            coordinator.counts[site],
        )
        scores[site] = _held_out_scores(folder, theirs)
        without = _held_out_scores(folder, replace(theirs, own=None)) if theirs.own else scores[site]
        updates[site] = Update(without[:most], own_scores=scores[site][:most] if theirs.own else None)
    coordinator.calibrate(updates)

    published, removed = coordinator.publish(), ", ".join(site_label(str(site), names[site]) for site in sites)
    model = replace(model, shared=shared, notes=[*model.notes, f"made again without sites {removed}"])
    model, notes = model.with_threshold(published.threshold), [n for n in model.notes if n != SHARED_PART_ONLY]
    with claim(target) as scratch:
        staged = scratch / "staged"
        model.save(staged)
        outputs.write_record(staged / "federated_config.json", record)
        for site, theirs in own.items():
            threshold = published.site_threshold
            if isinstance(theirs.shared, BankWithLessons) and isinstance(shared, SharedLessons):
                bank = replace(theirs.shared.bank, others=None).beside(shared.normal, site)
                learner = Learner.load(
                    read_arrays(uploads / str(site) / outputs.LEARNER_FILE), site, config, coordinator.f, bank
                )
                again = replace(
                    theirs, shared=learner.model(shared), notes=[*notes, *[_OWN_BANK_ONLY] * bool(bank.others)]
                )
                again.save(staged / "sites" / names[site])
                continue
            if facts["own_thresholds"]:
                threshold = at_site(scores[site], config.inference.false_alarm_rate, threshold)
            replace(theirs, shared=shared, notes=notes).with_threshold(threshold).save(staged / "sites" / names[site])
        for site in kept:
            shutil.copytree(uploads / str(site), staged / outputs.UPLOADS / str(site))
        publish(staged, target, outputs.OWNED)
    return model
