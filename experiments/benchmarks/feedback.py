"""What ten missed defects and ten false alarms teach a model of ELPV, and what the gate makes of wrong marks.

A quarter of the modules makes the model. The other cells are dealt in three: the line's frames, from which the marks
come; the samples, which set the threshold and are the gate's; and the other images, on which the cost is measured.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
from line_site import Line, add_arguments, elpv_photos
from scipy import stats

from fedrobust.data.images import Photo
from fedrobust.line.operating_point import Aim, Costs, Scores
from fedrobust.line.samples import Labelled, scores_on
from fedrobust.plant.bench import Bench
from fedrobust.plant.inputs import Inputs, Label
from fedrobust.plant.learning import EQUAL_COSTS, candidate
from fedrobust.plant.model import FromStoredModel

MARKS, FALSE_ALARM_RATE = 10, 0.1
COSTS = Costs(escape=20, false_alarm=1, defect_rate=0.05)


def trial(line: Line, good: list[Photo], bad: list[Photo], seed: int) -> list[dict]:
    rng, rows = np.random.default_rng(seed), []
    good, bad = (list(rng.permutation(photos)) for photos in (good, bad))
    modules = list(rng.permutation(sorted({photo.group for photo in (*good, *bad)})))
    own, others = modules[::4], [module for module in modules if module not in modules[::4]]
    made = line.model([p for p in good if p.group in own][:100], [p for p in bad if p.group in own][:5])

    def scores(model, photos: Labelled) -> Scores:
        return scores_on(line.scoring, model, photos)

    for dealt in ("by cell", "by module"):

        def third(photos: list[Photo], number: int, by_module: bool = dealt == "by module") -> list[Photo]:
            rest = [photo for photo in photos if photo.group in others]
            chosen = [p for p in rest if p.group in others[number::3]] if by_module else rest[number::3]
            return [replace(photo, group="") for photo in chosen]

        frames, samples, tested = (Labelled(third(good, n), third(bad, n)) for n in range(3))
        model = made.with_threshold(Aim(FALSE_ALARM_RATE).choose(scores(made, samples)))
        seen, before = scores(model, frames), scores(model, tested).at(model.threshold)

        def first(photos: list[Photo], chosen: np.ndarray) -> list[Photo]:
            return [photos[at] for at in np.flatnonzero(chosen)[:MARKS]]

        alarms, caught = (each.values > model.threshold for each in (seen.good, seen.defective))
        marks = {
            "right": Labelled(first(frames.good, alarms), first(frames.defective, ~caught)),
            "all wrong": Labelled(first(frames.defective, caught), first(frames.good, ~alarms)),
            "defects marked good": Labelled(first(frames.defective, caught), []),
            "good parts marked defective": Labelled([], first(frames.good, ~alarms)),
        }
        for name, marked in marks.items():
            labels = [Label(sha256=photo.sha256, defective=False, photo=photo) for photo in marked.good]
            labels += [Label(sha256=photo.sha256, defective=True, photo=photo) for photo in marked.defective]
            found = candidate(
                model, Bench(Inputs(), FromStoredModel(model, line.scoring, line.framing)), labels, samples
            )
            after = scores(found.model, tested).at(model.threshold)
            row = {"dealt": dealt, "marks": name, "count": len(marked.good) + len(marked.defective)}
            row |= {"promoted": not found.trial.objection(EQUAL_COSTS), "cost before": before.cost(COSTS)}
            row |= {"cost after": after.cost(COSTS), "cost change": after.cost(COSTS) - before.cost(COSTS)}
            for when, outcome in (("before", before), ("after", after)):
                row |= {f"false alarms {when}": outcome.false_alarms.rate, f"escapes {when}": outcome.escapes.rate}
            rows.append(row | {"cheaper": row["cost change"] < 0})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    good, bad = elpv_photos(arguments.part)
    line = Line.of(good, arguments.output_dir)
    frame = pd.DataFrame([row for seed in range(arguments.seeds) for row in trial(line, good, bad, seed)])
    grouped = frame.groupby(["dealt", "marks"], sort=False)
    half_width = stats.t.ppf(0.975, arguments.seeds - 1) * grouped["cost change"].sem()
    print(grouped.mean().assign(**{"±": half_width}).round(3).to_string())
    print("\nwrong marks that were promoted:", frame[frame.promoted & (frame.marks != "right")].to_string())
