"""The files of one category's folder. docs/run-folder.md describes them."""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedrobust.core.errors import FedRobustError
from fedrobust.core.files import write_arrays, write_csv, write_json, write_text
from fedrobust.core.folder import PRIVACY_REPORT, SHARE, refuse_finished, settle
from fedrobust.data.holdout import cluster_numbers
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import for_any_site, representatives
from fedrobust.detector.probes import check_decides, with_probes
from fedrobust.detector.reference import Reference
from fedrobust.detector.storage import BANK_FILE, MODEL_FILE, SITES
from fedrobust.features.store import FeatureStore
from fedrobust.features.weights import repository
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.publishing import as_detector
from fedrobust.models.base import Model
from fedrobust.models.threshold import NO_THRESHOLD
from fedrobust.planning.plan import Plan
from fedrobust.results import doubtful_photos, wrong_images
from fedrobust.results.assess import Assessment, Outcome
from fedrobust.results.gallery import draw_samples
from fedrobust.results.notes import BY_THE_NEAREST_SITE
from fedrobust.results.per_image import SCORES_FILE, write_test_scores
from fedrobust.results.privacy import accountant_report
from fedrobust.results.summary import FORMAT_VERSION, Summary
from fedrobust.updates.messages import Published

UPLOADS = "uploads"
UPLOAD_FILE = "bank.npz"
MEASUREMENTS_FILE = "learner.npz"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
_GENERATED = "generated_parts"
OWNED = (
    *(MODEL_FILE, BANK_FILE, "config.yaml", "federated_config.json", "partition.json", "server_stats.json"),
    *("client_stats.json", "training_log.json", PRIVACY_REPORT, "samples.png", SCORES_FILE),
    *("figures.json", "files.csv", "checkpoints", "sites", SHARE, UPLOADS, _GENERATED, wrong_images.FOLDER),
    *(doubtful_photos.TABLE, doubtful_photos.FOLDER),
)


def refuse_to_replace(folder: Path, overwrite: bool) -> None:
    """Only an earlier run's files are ever replaced, and only when that is asked for."""
    settle(folder)
    present = [folder / name for name in OWNED if (folder / name).exists()]
    if present and not (folder / "federated_config.json").exists():
        raise FedRobustError(f"{present[0]}: would be replaced, and is not from a run; choose another --output_dir")
    refuse_finished(present, overwrite)


def write_record(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION} | content)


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
        "weights": str(plan.config.model.weights or repository(store.spec.backbone)),
        "device": store.device,
        "search": store.search.backend,
    }
    write_record(folder / "federated_config.json", config | {"in_effect": in_effect})


def write_checkpoint(folder: Path, plan: Plan, store: FeatureStore, server_round: int, model: Model) -> None:
    output = plan.config.output
    if output.save_memory_bank and output.checkpoint_every and server_round % output.checkpoint_every == 0:
        folder = folder / "checkpoints" / f"round_{server_round:03}"
        unfinished = Published(model, NO_THRESHOLD)
        as_detector(unfinished, plan.category.name, store.spec, plan.config, plan.model_notes).save(folder)
        _write_settings(folder, plan, store)
        write_record(folder / "server_stats.json", {"round": server_round, "bank_rows": model.bank_rows})


def _shared_part(assessment: Assessment, published: Published) -> Detector:
    """What the coordinator made. Without privacy, it also knows the images that it was made from."""
    plan = assessment.plan
    store = assessment.scoring.store
    shared = as_detector(published, plan.category.name, store.spec, plan.config, plan.model_notes)
    if plan.config.privacy:
        return shared
    reference = Reference.of([photo for site in plan.honest for photo in (*site.photos, *site.held_out)])
    unseen = [photo for site in plan.honest for photo in site.held_out if not plan.site_models]
    shared = replace(shared, frame_size=statistics.mode(photo.size for photo in plan.category.train))
    shared = replace(shared, reference=reference.scored(assessment.scoring, shared.model, unseen))
    left_out = {photo for site in plan.sites for photo in assessment.findings(site).suspects}
    good = [photo for site in plan.sites for photo in (*site.photos, *site.accepted) if photo not in left_out]
    return shared.having_learned(good, [photo for site in plan.sites for photo in site.teaching])


def _write_models(folder: Path, assessment: Assessment, published: Published) -> None:
    plan = assessment.plan
    store = assessment.scoring.store
    shared = _shared_part(assessment, published)
    if plan.config.privacy:
        with_probes(shared, store).save(folder / SHARE)
    if not plan.site_models:
        shared = with_probes(shared, store)
        if plan.config.inference.anomaly_threshold is not None:
            good = shared.reference.scores if shared.reference else np.empty(0)
            check_decides(shared, "inference.anomaly_threshold", good)
        shared.save(folder)
        return

    honest = {}
    for site in assessment.sites:
        installed = assessment.playing[site.number].for_the_line(assessment.installed[site.number])
        installed.save(folder / SITES / site.name)
        if site.number not in plan.attackers:
            honest[site.name] = installed
    names = representatives(honest)
    chosen = [honest[name] for name in names]
    probe_scores = with_probes(for_any_site(shared, chosen), store).probe_scores
    notes = [*shared.notes, BY_THE_NEAREST_SITE]
    replace(shared, notes=notes, site_models=names, probe_scores=probe_scores).save(folder)


def stored_name(round_name: str) -> str:
    """The name of a round's update in a run's uploads."""
    return {"lessons": "lesson"}.get(round_name, round_name)


def _write_uploads(folder: Path, assessment: Assessment, coordinator: Coordinator) -> None:
    """Save what `fedrobust exclude` needs to merge and calibrate again without a backbone."""
    store = assessment.scoring.store
    for site in assessment.plan.sites:
        uploads = {stored_name(name): array for name, array in coordinator.uploads_of(site.number).items()}
        if not uploads or site.number in coordinator.roster.left_out:
            continue
        target = folder / str(site.number)
        write_arrays(target / UPLOAD_FILE, uploads | {"images": coordinator.roster.counts[site.number]})
        playing = assessment.playing.get(site.number)
        measurements = playing.method.measurements(playing.images) if playing else None
        if measurements:
            write_arrays(target / MEASUREMENTS_FILE, measurements)
        images = zip(site.held_out, store.patches(site.held_out), cluster_numbers(site.held_out), strict=True)
        for i, (photo, rows, group) in enumerate(images):
            patches = rows.reshape(store.shape).astype(np.float16)
            write_arrays(target / f"held_out_{i:05}.npz", {"patches": patches, "size": photo.view_size, "group": group})


def _write_privacy(folder: Path, summary: Summary, plan: Plan) -> None:
    """`share` holds all that the guarantee covers, and nothing else."""
    write_record(folder / PRIVACY_REPORT, accountant_report(plan) | summary["privacy"])
    (folder / SHARE).mkdir(exist_ok=True)
    shutil.copyfile(folder / PRIVACY_REPORT, folder / SHARE / PRIVACY_REPORT)


def _keep_generated_parts(folder: Path, target: Path, plan: Plan) -> Callable[[Photo], str]:
    """They lie in the scratch folder. Returns where any photo will be once `folder` has moved to `target`."""
    if not plan.category.synthetic:
        return lambda photo: str(photo.path)
    root = plan.category.train[0].path.parents[2]
    shutil.copytree(root, folder / _GENERATED)
    return lambda photo: str(target.absolute() / _GENERATED / photo.path.relative_to(root))


def write_category(folder: Path, target: Path, assessment: Assessment, outcome: Outcome, summary: Summary) -> None:
    """Into `folder`, which is to move to `target`."""
    plan = assessment.plan
    coordinator = outcome.coordinator
    output = assessment.plan.config.output
    _write_settings(folder, plan, assessment.scoring.store)
    path_of = _keep_generated_parts(folder, target, plan)
    published = coordinator.publish()
    sizes = {str(site.number): len(site.indices) for site in plan.sites}
    partition = {
        "partition": {str(site.number): site.indices for site in plan.sites},
        "held_out": {str(site.number): site.indices[: len(site.held_out)] for site in plan.sites},
        "images": list(map(path_of, plan.category.train)),
        "set_aside": [f"{sample.folder}/{sample.photo.path.name}" for sample in plan.set_aside],
        "num_clients": len(sizes),
        "total_samples": sum(sizes.values()),
        "stats": {"sizes": sizes, "min": min(sizes.values()), "max": max(sizes.values())},
    }
    write_record(folder / "partition.json", partition)
    if plan.category.inventory:
        write_csv(folder / "files.csv", ["folder", "files", "used", "use", "example"], plan.category.inventory)
    server = {key: summary[key] for key in ("strategy", "flagged_clients", "dropped_clients", "bytes_sent")}
    server |= {"bank_rows": published.model.bank_rows, "threshold": published.threshold.value}
    server["feature_dim"] = published.model.dump().get("bank", np.empty(coordinator.method.shape[2])).shape[-1]
    scores = {str(site): vars(score) for site, score in coordinator.aggregator.client_scores.items()}
    write_record(folder / "server_stats.json", server | {"client_scores": scores})
    write_record(folder / "figures.json", summary)
    write_record(folder / "training_log.json", {"rounds": outcome.rounds})
    if output.save_client_stats:
        keys = ("name", "images", "held_out", "rows_sent", "rows_kept", "left_out_because")
        clients = {number: {key: site[key] for key in keys} for number, site in summary["clients"].items()}
        write_record(folder / "client_stats.json", {"clients": clients})
    if output.save_memory_bank:
        _write_models(folder, assessment, published)
        if output.save_uploads and not plan.config.privacy:
            _write_uploads(folder / UPLOADS, assessment, coordinator)
    if plan.config.privacy:
        _write_privacy(folder, summary, plan)
    doubtful_photos.write(folder, assessment, path_of)
    tested = [site for site in assessment.honest if site.test]
    if tested:
        write_test_scores(folder, assessment, path_of)
        draw_samples(folder / "samples.png", assessment, tested[0])
    for site in tested:
        if site.own_test:
            draw_samples(folder / "sites" / site.name / "samples.png", assessment, site)
