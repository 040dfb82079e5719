"""What a run would do and need, without weights, Ray or a file written."""

import math
import tempfile
from pathlib import Path

from fedrobust.bank.coreset import PROJECTION_DIM
from fedrobust.config.keys import Config
from fedrobust.core.text import print_table, say, site_label
from fedrobust.evaluation.sorting import BYTES_IN_MEMORY
from fedrobust.features.network import patch_shape
from fedrobust.methods import Rows
from fedrobust.planning.assignment import make_plans
from fedrobust.planning.outlook import privacy_outlook
from fedrobust.planning.plan import Plan
from fedrobust.simulation.launch import worker_count

_PROCESS_BYTES = 0.6e9  # Python with torch and a small backbone
_RAY_BYTES = 0.4e9


def describe_run(config: Config) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        plans = make_plans(config, Path(scratch))
        inventory = plans[0].category.inventory
        if inventory:
            rows = [
                [row.folder, f"{row.count_of_files:,}", ("" if row.used else "not used: ") + row.use]
                for row in inventory
            ]
            print_table("The files of the data", ["folder", "files", "used as"], rows)
        for plan in plans:
            _describe(plan)


def _describe(plan: Plan) -> None:
    config = plan.config
    spec = plan.features()
    height, width, dim = patch_shape(spec)
    patches = height * width
    method = config.method_for((height, width, dim))  # which also checks its rounds
    row = 4 * (method.update_shape(Rows(), None)[0] if method.sends_rows else dim)
    uploads = [method.settings.upload_rows(len(site.photos) * patches) for site in plan.sites]
    bank = min(config.bank_size, sum(uploads))
    sites = len(plan.sites)
    print_table(
        f"{plan.category.name}: {spec.backbone} at {spec.size[0]} x {spec.size[1]}, {patches:,} patches of {dim} "
        f"features an image, {config.detector} by {method.rule_in_effect}"
        + (f" to {bank:,} rows" if method.sends_rows else ""),
        ["site", "bank images", "held out", "test images", "defects that teach", "rows sent", ""],
        [
            [
                site_label(str(s.number), s.name),
                *(
                    f"{n:,}"
                    for n in (len(s.photos), len(s.held_out), len(s.test), len(s.teaching), rows * method.sends_rows)
                ),
                "attacker" if s.number in plan.attackers else "",
            ]
            for s, rows in zip(plan.sites, uploads, strict=True)
        ],
    )
    trained, held = (sum(len(getattr(site, part)) for site in plan.sites) for part in ("photos", "held_out"))
    pixels = sum(math.prod(sample.photo.size) for sample in plan.category.test)
    projected = 4 * PROJECTION_DIM * trained * patches
    workers = worker_count(config.training, sites)
    memory = (
        _RAY_BYTES
        + (workers + 1) * (_PROCESS_BYTES + 6 * patches * row + 2 * bank * row)
        + row * (3 * sum(uploads) + 2 * (len(plan.measured) + 1) * bank)
        + min(projected, BYTES_IN_MEMORY)
        + min(8 * pixels, 2 * BYTES_IN_MEMORY)
    )
    cached = trained + held + method.is_personal * len(plan.category.test)
    scratch = cached * patches * row + projected + row * (sum(uploads) + (len(plan.measured) + 1) * bank)
    output = config.output
    models = 1 + config.federated.num_rounds // (output.checkpoint_every or math.inf)
    kept = output.save_maps * 4 * pixels + output.save_memory_bank * row * (
        bank * models
        + (bank + config.bank_size) * len(plan.measured) * plan.site_models
        + output.save_uploads * (sum(uploads) + held * patches / 2)
    )
    say(f"expected memory: about {memory / 1e9:.1f} GB, with {workers} workers")
    say(f"expected disk: about {(scratch + kept) / 1e9:.2f} GB while it runs, {kept / 1e9:.2f} GB afterwards")
    outlook = privacy_outlook(plan, method)
    if outlook:
        say(outlook)
    for note in plan.notes:
        say(f"note: {note}")
