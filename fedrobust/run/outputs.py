"""The files of one category's folder. docs/run-folder.md describes them."""

import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from fedrobust.bank.memory import MemoryBank
from fedrobust.detector import BANK_FILE, MODEL_FILE, SITE_DATA, Detector
from fedrobust.errors import FedRobustError
from fedrobust.features.store import FeatureStore
from fedrobust.files import atomic, write_arrays, write_csv, write_json, write_text
from fedrobust.folder import refuse_finished
from fedrobust.run.assess import Assessment
from fedrobust.run.cautions import own_threshold_note
from fedrobust.run.gallery import draw_samples
from fedrobust.run.plan import Plan, SitePlan
from fedrobust.run.privacy import accountant_report
from fedrobust.run.summary import FORMAT_VERSION, SHARED_PART_ONLY, Summary

UPLOADS = "uploads"
OWNED = (
    *(MODEL_FILE, BANK_FILE, "config.yaml", "federated_config.json", "partition.json", "server_stats.json"),
    *("client_stats.json", "training_log.json", "privacy_report.json", "samples.png", "test_scores.csv"),
    *("figures.json", "checkpoints", "sites", "share", UPLOADS),
)


def refuse_to_replace(folder: Path, overwrite: bool) -> None:
    """Only an earlier run's files are ever replaced, and only when that is asked for."""
    present = [folder / name for name in OWNED if (folder / name).exists()]
    if present and not (folder / "federated_config.json").exists():
        raise FedRobustError(f"{present[0]}: would be replaced, and is not from a run; choose another --output_dir")
    refuse_finished(present, overwrite)


def write_record(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION} | content)


def _detector(plan: Plan, store: FeatureStore, bank: MemoryBank, threshold: float | None) -> Detector:
    notes = ["trained on synthetic parts"] if plan.category.synthetic else []
    return Detector(plan.category.name, store.spec, bank, threshold, None, plan.config.model.weights, notes)


def _write_settings(folder: Path, plan: Plan, store: FeatureStore) -> None:
    config = plan.config.model_dump(mode="json")
    write_text(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    in_effect = {
        "category": plan.category.name,
        "sites": [site.number for site in plan.sites],
        "site_names": {str(site.number): site.name for site in plan.sites},
        "num_byzantine": plan.f,
        "heard": sorted({site for sample in plan.schedule.rounds for site in sample}) if plan.schedule.rounds else None,
        "own_thresholds": plan.own_thresholds,
        "features": asdict(store.spec),
        "device": store.device,
        "search": store.search.backend,
    }
    write_record(folder / "federated_config.json", config | {"in_effect": in_effect})


def write_checkpoint(folder: Path, plan: Plan, store: FeatureStore, server_round: int, bank: MemoryBank) -> None:
    output = plan.config.output
    if output.save_memory_bank and output.checkpoint_every and server_round % output.checkpoint_every == 0:
        folder = folder / "checkpoints" / f"round_{server_round:03}"
        _detector(plan, store, bank, None).save(folder)
        _write_settings(folder, plan, store)
        write_record(folder / "server_stats.json", {"round": server_round, "bank_rows": len(bank.rows)})


def site_model(assessment: Assessment, site: SitePlan) -> Detector:
    """What the site's figures describe. It stays at the site, so it may know the site's images."""
    plan, model = assessment.plan, assessment.models[site.number]["federated"]
    rate = plan.config.inference.false_alarm_rate
    detector = _detector(plan, assessment.scoring.store, assessment.outcome.bank, None)
    note = (assessment.outcome.own_threshold or assessment.outcome.threshold).note
    if model.calibrate_on or plan.own_thresholds:
        note = own_threshold_note(site, rate)
    return replace(
        detector,
        own=model.own,
        threshold=assessment.threshold(model),
        notes=[*detector.notes, *[SITE_DATA] * assessment.outcome.bank.private],
        threshold_note=note,
        ignore=site.photos[0].ignore,
        frame_size=statistics.mode(photo.size for photo in site.photos),
        trained_on=[photo.sha256 for photo in site.photos],
    )


def _write_models(folder: Path, assessment: Assessment) -> None:
    plan, outcome = assessment.plan, assessment.outcome
    by_site = plan.config.aggregation.own_bank or plan.real
    shared = _detector(plan, assessment.scoring.store, outcome.bank, outcome.threshold.value)
    if not plan.config.privacy:
        shared = replace(shared, frame_size=statistics.mode(photo.size for photo in plan.category.train))
    notes = [*shared.notes, SHARED_PART_ONLY] if by_site else shared.notes
    replace(shared, notes=notes, threshold_note=outcome.threshold.note).save(folder)
    for site in assessment.sites if by_site else ():
        site_model(assessment, site).save(folder / "sites" / site.name)


def _write_uploads(folder: Path, assessment: Assessment) -> None:
    """What `fedrobust exclude` needs to merge and calibrate again without a backbone."""
    outcome, store = assessment.outcome, assessment.scoring.store
    for site in assessment.plan.sites:
        if site.number not in outcome.uploads or site.number in outcome.dropped or site.number in outcome.flagged:
            continue
        target = folder / str(site.number)
        write_arrays(target / "bank.npz", {"rows": outcome.uploads[site.number], "images": outcome.counts[site.number]})
        for i, (photo, rows) in enumerate(zip(site.held_out, store.patches(site.held_out), strict=True)):
            patches = rows.reshape(store.shape).astype(np.float16)
            write_arrays(target / f"held_out_{i:05}.npz", {"patches": patches, "size": photo.size})


def _write_privacy(folder: Path, summary: Summary, plan: Plan) -> None:
    """`share` holds all that the guarantee covers, and nothing else."""
    write_record(folder / "privacy_report.json", accountant_report(plan) | summary["privacy"])
    for name in ("privacy_report.json", MODEL_FILE, BANK_FILE):
        if (folder / name).exists():
            with atomic(folder / "share" / name) as file:
                file.write((folder / name).read_bytes())


def _write_test_scores(path: Path, assessment: Assessment) -> None:
    rows: list[list[object]] = []
    for site in assessment.sites[: 1 if assessment.sites_are_alike else None]:
        figures = assessment.measured[site.number]["federated"]
        threshold, name = figures["threshold"], "all" if assessment.sites_are_alike else site.name
        verdicts = assessment.certify(site, assessment.plan.f) if assessment.certifiable else [""] * len(site.test)
        for sample, score, verdict in zip(site.test, figures["image_scores"], verdicts, strict=True):
            decision = None if threshold is None else score > threshold
            rows.append([name, str(sample.photo.path), sample.folder, score, decision, verdict])
    write_csv(path, ["site", "path", "folder", "score", "is_defective", "certified"], rows)


def write_maps(folder: Path, assessment: Assessment) -> None:
    """float32 maps in the evaluator's layout; a set for each site where sites differ."""
    for site in assessment.sites[: 1 if assessment.sites_are_alike else None]:
        base = folder if assessment.sites_are_alike else folder / f"site_{site.number}"
        grids = assessment.grids(assessment.models[site.number]["federated"], [s.photo for s in site.test])
        for sample, grid in zip(site.test, grids, strict=True):
            with atomic(base / "test" / sample.folder / f"{sample.photo.path.stem}.tiff") as file:
                Image.fromarray(assessment.scoring.heat_map(grid, sample.photo)).save(file, "TIFF")


def write_category(folder: Path, assessment: Assessment, summary: Summary) -> None:
    plan, outcome, output = assessment.plan, assessment.outcome, assessment.plan.config.output
    _write_settings(folder, plan, assessment.scoring.store)
    sizes = {str(site.number): len(site.indices) for site in plan.sites}
    partition = {
        "partition": {str(site.number): site.indices for site in plan.sites},
        "held_out": {str(site.number): site.indices[: len(site.held_out)] for site in plan.sites},
        "images": [str(photo.path.name if plan.category.synthetic else photo.path) for photo in plan.category.train],
        "set_aside": [f"{sample.folder}/{sample.photo.path.name}" for sample in plan.set_aside],
        "num_clients": len(sizes),
        "total_samples": sum(sizes.values()),
        "stats": {"sizes": sizes, "min": min(sizes.values()), "max": max(sizes.values())},
    }
    write_record(folder / "partition.json", partition)
    server = {key: summary[key] for key in ("strategy", "flagged_clients", "dropped_clients", "bytes_sent")}
    server |= {"bank_rows": len(outcome.bank.rows), "feature_dim": outcome.bank.rows.shape[1]}
    scores = {str(site): vars(score) for site, score in outcome.scores.items()}
    write_record(folder / "server_stats.json", server | {"threshold": outcome.threshold.value, "client_scores": scores})
    write_record(folder / "figures.json", summary)
    write_record(folder / "training_log.json", {"rounds": outcome.rounds})
    if output.save_client_stats:
        keys = ("name", "images", "held_out", "rows_sent", "rows_kept", "left_out_because")
        clients = {number: {key: site[key] for key in keys} for number, site in summary["clients"].items()}
        write_record(folder / "client_stats.json", {"clients": clients})
    if output.save_memory_bank:
        _write_models(folder, assessment)
        if output.save_uploads and not plan.config.privacy:
            _write_uploads(folder / UPLOADS, assessment)
    if plan.config.privacy:
        _write_privacy(folder, summary, plan)
    if tested := [site for site in assessment.honest if site.test]:
        _write_test_scores(folder / "test_scores.csv", assessment)
        draw_samples(folder / "samples.png", assessment, tested[0])
    for site in tested:
        if site.own_test:
            draw_samples(folder / "sites" / site.name / "samples.png", assessment, site)
