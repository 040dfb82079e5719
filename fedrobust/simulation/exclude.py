"""Takes sites out of a finished run, from its saved uploads. No image is read and no backbone is loaded."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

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
from fedrobust.detector.storage import MODEL_FILE, SITES
from fedrobust.federation.coordinator import Coordinator
from fedrobust.models.base import Model
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import Threshold, at_site
from fedrobust.results import outputs
from fedrobust.results.summary import FORMAT_VERSION
from fedrobust.updates.messages import Update

_SETTINGS_FILE = "federated_config.json"
_OWN_BANK_ONLY = "its threshold does not allow for other sites' rows, so it may be high; run 'fedrobust calibrate'"
_CARRIED_OVER = (
    "its threshold was only scaled to the new model, so its false alarms are not known; run 'fedrobust calibrate'"
)


@dataclass(frozen=True)
class _FinishedRun:
    """One category of a run. `in_effect` is what the run recorded beside its config."""

    folder: Path
    record: dict[str, Any]
    config: Config
    names: dict[int, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_versioned(folder / _SETTINGS_FILE, FORMAT_VERSION)
        settings = {key: value for key, value in record.items() if key in Config.model_fields and key != "attack"}
        names = {int(number): name for number, name in record["in_effect"]["site_names"].items()}
        require(all(Path(name).name == name != ".." for name in names.values()), f"{folder}: a site's name is a path")
        return cls(folder, record, validate(Config, settings, folder / _SETTINGS_FILE, AGREED), names)

    @property
    def in_effect(self) -> dict[str, Any]:
        return self.record["in_effect"]

    def uploads_of(self, site: int) -> Path:
        return self.folder / outputs.UPLOADS / str(site)

    def site_models(self, sites: Sequence[int]) -> dict[int, Detector]:
        """The stored models of those of these sites that have one."""
        folders = {site: self.folder / SITES / self.names[site] for site in sites}
        stored = {
            site: load_stored(path, device="cpu") for site, path in folders.items() if (path / MODEL_FILE).exists()
        }
        return {site: replace(model, probe_scores=[]) for site, model in stored.items()}

    def held_out_scores(self, site: int, detector: Detector) -> GoodScores:
        scores = []
        groups = []
        for position, path in enumerate(sorted(self.uploads_of(site).glob("held_out_*.npz"))):
            saved = read_arrays(path)
            scores.append(detector.from_patches(saved["patches"].astype(np.float32), saved["size"].tolist()).score)
            groups.append(int(saved.get("group", position)))
        return GoodScores.of(np.array(scores), np.array(groups, np.int64))

    def merged(self, kept: Sequence[int]) -> Coordinator:
        """A coordinator that has merged the uploads of these sites. However few they are, they make a model."""
        coordinator = Coordinator.of(self.config, (0, 0, 0), Search.best("cpu", self.config.model.use_faiss))
        coordinator.roster.min_sites = 1
        coordinator.admit(self.in_effect["heard"] or self.in_effect["sites"])
        for site in coordinator.roster.turn():
            if site not in kept:
                coordinator.remove(site, "was excluded")
                continue
            upload = read_arrays(self.uploads_of(site) / outputs.UPLOAD_FILE)
            coordinator.roster.counts[site] = int(upload["images"])
            for name, collector in coordinator.collectors.items():
                if coordinator.rounds_by_name[name].stands_alone:
                    collector.uploads[site] = upload[outputs.stored_name(name)]
        coordinator.aggregator.active_sites()
        coordinator.merge()
        return coordinator


def _with_shared(detector: Detector, shared: Model, keep_own_bank: bool = True) -> Detector:
    own = detector.own if keep_own_bank else None
    return replace(detector, model=WithOwnBank(shared, own) if own else shared, probe_scores=[])


def _pooled_threshold(run: _FinishedRun, coordinator: Coordinator, detectors: Mapping[int, Detector]) -> Threshold:
    """The shared threshold, from each site's held-out scores under its detector."""
    updates = {}
    for site, detector in detectors.items() if coordinator.method.shares_scores else ():
        scores = run.held_out_scores(site, detector)
        most = coordinator.roster.counts[site]
        updates[site] = Update(scores.values[:most], groups=scores.groups[:most])
    coordinator.calibrate(updates)
    return coordinator.threshold


def _own_threshold(run: _FinishedRun, site: int, before: Detector, after: Detector, others: Threshold) -> Threshold:
    """A site's new threshold. The images of its folds were not saved, so one that used them is only scaled."""
    rate = run.config.inference.false_alarm_rate
    scores = run.held_out_scores(site, after)
    stated = before.false_alarms
    if not stated or before.threshold is None or stated.groups <= len(scores.sizes):
        return at_site(scores, rate, others, len(before.trained_on) + len(scores.values))
    moved = scores.quantile(rate) / run.held_out_scores(site, before).quantile(rate) if len(scores.values) else 1
    return Threshold(before.threshold * moved, _CARRIED_OVER)


def _site_model(
    run: _FinishedRun, coordinator: Coordinator, site: int, before: Detector, shared_threshold: Threshold, note: str
) -> Detector:
    """The model that a site would have installed."""
    method = coordinator.method
    shared = coordinator.publish().model
    before = replace(before, reference=before.reference and before.reference.unscored())
    measurements = run.uploads_of(site) / outputs.MEASUREMENTS_FILE
    if before.model.is_scaled_at_site:
        model = method.personalize_again(
            before.model, read_arrays(measurements), shared, site, coordinator.aggregator.f
        )
        has_other_rows = method.sends_rows and len(coordinator.roster.active) > 1
        return replace(before, model=model, notes=[*before.notes, note, *([_OWN_BANK_ONLY] if has_other_rows else [])])
    if not method.shares_scores:  # it had too few images to use anything of the others
        return before
    after = replace(_with_shared(before, shared), notes=[*before.notes, note])
    if run.in_effect["own_thresholds"]:
        return after.with_threshold(_own_threshold(run, site, before, after, shared_threshold))
    return after.with_threshold(shared_threshold)


def exclude_sites(source: Path, sites: Sequence[int], target: Path, overwrite: bool = False) -> Detector:
    """Write to `target` the model that the run would have given had these sites not answered."""
    stored = load_stored(source, device="cpu")
    saved = sorted(int(path.parent.name) for path in (source / outputs.UPLOADS).glob(f"*/{outputs.UPLOAD_FILE}"))
    require(saved, f"{source}: has no saved uploads; it is private or made from sums, or output.save_uploads was off")
    for site in sites:
        require(site in saved, f"--sites: {site} is not in this model; its sites are {', '.join(map(str, saved))}")
    require(source.resolve() != target.resolve(), "--output_dir: must differ from --model, which is left as it is")
    outputs.refuse_to_replace(target, overwrite)

    run = _FinishedRun.read(source)
    method = run.config.method
    require(
        method.lost_when_merged_again or all(round.stands_alone for round in method.rounds),
        f"{source}: its later rounds depend on what those sites sent, so it must be run again without them",
    )
    kept = [site for site in saved if site not in sites]
    coordinator = run.merged(kept)
    shared = coordinator.publish().model
    site_models = run.site_models(kept)

    def pooled_threshold(with_own_banks: bool) -> Threshold:
        detectors = {site: _with_shared(site_models.get(site, stored), shared, with_own_banks) for site in kept}
        return _pooled_threshold(run, coordinator, detectors)

    for_all = pooled_threshold(with_own_banks=False)
    sites_share_one = not (run.in_effect["own_thresholds"] or run.config.inference.expect_other_sites_parts)
    if coordinator.method.keeps_own_bank and sites_share_one:  # as in a run that the first release stored
        for_sites = pooled_threshold(with_own_banks=True)
    else:
        for_sites = for_all

    note = "made again without sites " + ", ".join(site_label(str(site), run.names[site]) for site in sites)
    if method.lost_when_merged_again:
        note += f", and without {method.lost_when_merged_again}"
    by_name = {run.names[site]: model for site, model in site_models.items()}
    category = replace(
        _with_shared(stored, shared).with_threshold(for_all),
        reference=None,
        notes=[*stored.notes, note],
        site_models=representatives(by_name) if stored.site_models else [],
    )
    with claim(target) as scratch:
        staged = scratch / "staged"
        category.save(staged)
        outputs.write_record(staged / _SETTINGS_FILE, run.record)
        for site, before in site_models.items():
            _site_model(run, coordinator, site, before, for_sites, note).save(staged / SITES / run.names[site])
        for site in kept:
            shutil.copytree(run.uploads_of(site), staged / outputs.UPLOADS / str(site))
        publish(staged, target, outputs.OWNED)
    return category
