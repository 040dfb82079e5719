"""Takes sites out of a finished run, from its saved uploads. No image is read and no backbone is loaded."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.config.keys import AGREED, Config
from fedrobust.core.errors import require
from fedrobust.core.files import read_arrays, read_versioned
from fedrobust.core.folder import claim, publish
from fedrobust.core.schema import validate
from fedrobust.core.text import site_label
from fedrobust.detector.detector import Detector, load_stored
from fedrobust.detector.loading import representatives
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.learner import Learner
from fedrobust.federation.messages import Update
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.threshold import Threshold, at_site
from fedrobust.results import outputs
from fedrobust.results.summary import FORMAT_VERSION

_OWN_BANK_ONLY = "its threshold does not allow for other sites' rows, so it may be high; run 'fedrobust calibrate'"
_CARRIED_OVER = (
    "its threshold was only scaled to the new model, so its false alarms are not known; run 'fedrobust calibrate'"
)


def _held_out_scores(folder: Path, detector: Detector) -> GoodScores:
    values, groups = [], []
    for at, saved in enumerate(map(read_arrays, sorted(folder.glob("held_out_*.npz")))):
        values.append(detector.from_patches(saved["patches"].astype(np.float32), saved["size"].tolist()).score)
        groups.append(int(saved.get("group", at)))
    return GoodScores.of(np.array(values), np.array(groups, np.int64))


def _own_threshold(folder: Path, before: Detector, after: Detector, rate: float, others: Threshold) -> Threshold:
    """The images of the folds were not saved, so a threshold that used them moves as the held-out scores do."""
    scores, stated = _held_out_scores(folder, after), before.false_alarms
    if not stated or before.threshold is None or stated.groups <= len(scores.sizes):
        return at_site(scores, rate, others, len(before.trained_on) + len(scores.values))
    moved = scores.quantile(rate) / _held_out_scores(folder, before).quantile(rate) if len(scores.values) else 1
    return Threshold(before.threshold * moved, _CARRIED_OVER)


def exclude_sites(source: Path, sites: Sequence[int], target: Path, overwrite: bool = False) -> Detector:
    """Write to `target` the model that the run would have given had these sites not answered."""
    model, uploads = load_stored(source, device="cpu"), source / outputs.UPLOADS
    saved = sorted(int(path.parent.name) for path in uploads.glob("*/bank.npz"))
    require(saved, f"{source}: has no saved uploads; it is private or made from sums, or output.save_uploads was off")
    for site in sites:
        require(site in saved, f"--sites: {site} is not in this model; its sites are {', '.join(map(str, saved))}")
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    outputs.refuse_to_replace(target, overwrite)
    record = read_versioned(source / "federated_config.json", FORMAT_VERSION)
    settings = {key: value for key, value in record.items() if key in Config.model_fields and key != "attack"}
    config, facts = validate(Config, settings, source / "federated_config.json", AGREED), record["in_effect"]
    names = {int(number): name for number, name in facts["site_names"].items()}
    require(all(Path(name).name == name != ".." for name in names.values()), f"{source}: a site's name is a path")

    # However many sites are taken out, those that are left make a model, as far as the rule can work with them.
    any_number = config.model_copy(update={"federated": config.federated.model_copy(update={"min_clients": 1})})
    coordinator, kept = (
        Coordinator(any_number, (0, 0, 0), Search.best("cpu", config.model.use_faiss)),
        [s for s in saved if s not in sites],
    )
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
    own = {
        site: replace(load_stored(path, device="cpu"), probe_scores=[])
        for site, path in folders.items()
        if (path / MODEL_FILE).exists()
    }
    shared = coordinator.publish().model

    def pooled_threshold(with_own_banks: bool) -> Threshold:
        updates = {}
        for site in () if config.model.lessons_only else kept:
            theirs = own.get(site, model)
            theirs = replace(theirs, shared=shared, own=theirs.own if with_own_banks else None, probe_scores=[])
            scores, most = _held_out_scores(uploads / str(site), theirs), coordinator.counts[site]
            updates[site] = Update(scores.values[:most], groups=scores.groups[:most])
        coordinator.calibrate(updates)
        return coordinator.threshold

    for_all = for_sites = pooled_threshold(False)
    if config.own_bank and not (facts["own_thresholds"] or config.inference.expect_other_sites_parts):
        for_sites = pooled_threshold(True)  # as the first release did
    removed = ", ".join(site_label(str(site), names[site]) for site in sites)
    made_again = f"made again without sites {removed}"
    model = replace(model, shared=shared, reference=None, notes=[*model.notes, made_again])
    site_models = representatives({names[site]: each for site, each in own.items()}) if model.site_models else []
    model = replace(model.with_threshold(for_all), probe_scores=[], site_models=site_models)
    with claim(target) as scratch:
        staged = scratch / "staged"
        model.save(staged)
        outputs.write_record(staged / "federated_config.json", record)
        for site, before in own.items():
            theirs = replace(before, reference=before.reference and before.reference.unscored())
            notes = [*before.notes, made_again]
            if isinstance(theirs.shared, BankWithLessons) and isinstance(shared, SharedLessons):
                bank = replace(theirs.shared.bank, others=None).beside(shared.normal, site)
                learner = Learner.load(
                    read_arrays(uploads / str(site) / outputs.LEARNER_FILE), site, config, coordinator.f, bank
                )
                again = replace(
                    theirs,
                    shared=learner.checked(shared).model(shared),
                    notes=[*notes, *[_OWN_BANK_ONLY] * bool(bank.others)],
                )
                again.save(staged / "sites" / names[site])
                continue
            if config.model.lessons_only:  # it had too few images to use any lesson
                theirs.save(staged / "sites" / names[site])
                continue
            after, threshold = replace(theirs, shared=shared, notes=notes), for_sites
            if facts["own_thresholds"]:
                threshold = _own_threshold(
                    uploads / str(site), theirs, after, config.inference.false_alarm_rate, threshold
                )
            after.with_threshold(threshold).save(staged / "sites" / names[site])
        for site in kept:
            shutil.copytree(uploads / str(site), staged / outputs.UPLOADS / str(site))
        publish(staged, target, outputs.OWNED)
    return model
