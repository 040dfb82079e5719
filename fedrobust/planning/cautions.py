"""What is known to be doubtful about a plan before anything is computed."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.core.limits import MAX_INPUT_SIDE
from fedrobust.core.notes import Note, NoteType
from fedrobust.data.images import shallow_note
from fedrobust.data.inventory import left_out_notes
from fedrobust.data.repeats import near_duplicates
from fedrobust.planning.backbone import backbone_notes
from fedrobust.planning.combinations import substitutions
from fedrobust.planning.plan import Plan, Schedule
from fedrobust.planning.teaching import teaching_notes

_HEAVY_SHRINKING = 3


def _leaks(plan: Plan) -> Iterator[str]:
    category = plan.category
    trained_on = {photo.sha256 for photo in category.train}
    copies = [sample.photo.path.name for sample in category.test if sample.photo.sha256 in trained_on]
    if copies:
        yield f"{len(copies)} test images, such as {copies[0]}, are copies of training images: figures are off"
    for site, real in zip(plan.sites, [real for real in category.sites if real.train], strict=False):
        if not real.sketches:
            continue
        good = [sample.photo for sample in site.test if not sample.defective]
        pairs = near_duplicates(site.held_out, site.photos, real.train, real.sketches)
        pairs += near_duplicates(good, real.train, real.train, real.sketches)
        if pairs:
            yield (
                f"site {site.name}: {len(pairs)} held-out images are near-duplicates of training images, such as "
                f"{pairs[0][0].name} of {pairs[0][1].name}, so the line will see more false alarms than this run; "
                "keep each burst together with a group column or data.group_pattern"
            )


def _shrinking(plan: Plan) -> Iterator[str]:
    spec = plan.features()
    size = np.median([photo.view_size for photo in plan.category.train], 0)
    factors = size / spec.size
    if factors.max() > _HEAVY_SHRINKING:
        sides = zip(factors, spec.tiles, spec.size, strict=True)
        tiles = [max(1, min(math.ceil(n * factor / 2), MAX_INPUT_SIDE * n // side)) for factor, n, side in sides]
        lost = "a faint mark or a scratch" if plan.method.looks_for_specks else "a defect"
        yield (
            f"images of {size[0]:.0f} x {size[1]:.0f} are shrunk {factors.max():.1f} times, so {lost} under about "
            f'{2 * factors.max():.0f} pixels wide may vanish; --set "preprocessing.tiles={tiles}" keeps more'
        )


def majority_notes(config: Config, schedule: Schedule) -> list[str]:
    """What a defence cannot promise when the sites are too few to outvote one of them."""
    aggregation = config.aggregation
    notes = []
    if config.rule.is_defended and schedule.f == 0:
        harm = (
            "a defect that one site files as good can pass at all of them"
            if config.method.shares_scores
            else "a false lesson can undo what the others' lessons add"
        )
        notes.append(
            f"with {schedule.heard} site{'s' if schedule.heard > 1 else ''} and f = 0, {aggregation.strategy} "
            f"withstands no lying or careless site: {harm}"
            + (
                ". Three sites can outvote one, with aggregation.num_byzantine: 1, but only if their parts look alike"
                if schedule.heard == 3
                else ""
            )
        )
    if aggregation.client_scoring != "none" and schedule.heard <= 3:
        notes.append(f"among {schedule.heard} sites, z-scores cannot tell an attacker from an honest, unusual site")
    return notes


def _sampling(plan: Plan) -> Iterator[str]:
    schedule = plan.schedule
    if schedule.heard < schedule.enrolled:
        yield (
            f"{schedule.heard} of the {schedule.enrolled} sites are sampled; f = {schedule.f} counts liars among them; "
            "the pooled baseline has all sites' images"
        )
    if len(plan.measured) < len(plan.sites):
        counted = f"{len(plan.measured)} of {len(plan.sites)}"
        yield f"the figures are those of the last {counted} sites (output.max_measured_sites)"


def _data(plan: Plan) -> Iterator[str]:
    category = plan.category
    unused = len(category.train) - sum(len(site.indices) + len(site.accepted) for site in plan.sites)
    if unused:
        yield f"{unused} training images go unused, as federated.client_assignments gives them to no site"
    absent = [site.name for site in category.sites if not site.train]
    if absent:
        yield f"no image of {category.name} was found for the sites {', '.join(absent)}"
    yield from category.notes
    defective = [sample for sample in category.test if sample.defective]
    bare = [sample.photo.path for sample in defective if not sample.truth]
    if bare and len(bare) < len(defective):
        yield (
            f"figures of pixels rest on {len(defective) - len(bare)} of {len(defective)} defective images: the others, "
            f"such as {bare[0].name}, have no mask or an empty one"
        )
    for site in category.sites or [category]:
        peak = max((photo.peak for photo in site.train), default=0)
        note = shallow_note(peak, plan.config.preprocessing.bit_depth)
        if note:
            yield f"{site.name}: its training images' {note}"
    yield from left_out_notes(category.inventory)
    yield from backbone_notes(plan.config)


def _set_aside(plan: Plan) -> Iterator[str]:
    if plan.set_aside:
        yield f"{len(plan.set_aside)} defective images are set aside for planting, and not tested"
    if plan.attackers and plan.config.attack.plant_test_defects:
        yield "the attackers hold the very defects that are tested"


def data_notes(plan: Plan) -> list[Note]:
    by_type: dict[NoteType, Iterable[str]] = {
        NoteType.SYNTHETIC: ["these parts are synthetic: the figures say nothing about real ones"]
        if plan.category.synthetic
        else [],
        NoteType.SET_ASIDE: _set_aside(plan),
        NoteType.SAMPLING: _sampling(plan),
        NoteType.SUBSTITUTION: substitutions(plan.config),
        NoteType.DATA: _data(plan),
        NoteType.LEAK: _leaks(plan),
        NoteType.TEACHING: teaching_notes(plan),
        NoteType.SHRINKING: _shrinking(plan),
    }
    return [note for kind, texts in by_type.items() for note in Note.of(kind, texts)]
