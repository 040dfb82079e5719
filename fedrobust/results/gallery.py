"""samples.png: test images with the federated model's heat maps and the true masks."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedrobust.core.files import atomic
from fedrobust.planning.plan import SitePlan
from fedrobust.results.assess import Assessment

_LONGEST_SIDE = 1024  # of an image as it is drawn


def _chosen(scores: np.ndarray, defective: np.ndarray) -> list[int]:
    """By rank, so that none is hand-picked: the median and worst good image, and defects from worst to best."""
    order = np.argsort(scores, kind="stable")
    chosen = []
    for group, ranks in ((order[~defective[order]], (0.5, 1)), (order[defective[order]], (0, 1 / 3, 2 / 3, 1))):
        chosen += [int(group[round(rank * (len(group) - 1))]) for rank in ranks if len(group)]
    return list(dict.fromkeys(chosen))


def draw_samples(path: Path, assessment: Assessment, site: SitePlan) -> None:
    category = assessment.plan.category
    figures = assessment.measured[site.number]["federated"]
    scores = np.array(figures["image_scores"])
    threshold = figures["threshold"]
    grids = assessment.grids(site)
    chosen = _chosen(scores, np.array([sample.defective for sample in site.test]))
    width, height = site.test[chosen[0]].photo.size
    row_height = float(np.clip(1.7 * height / width, 0.8, 2.6))
    rows = ("image", "heat map", "true defect")[: 2 + any(sample.truth for sample in site.test)]
    figure = Figure(figsize=(max(7, 1.75 * len(chosen) + 1.2), len(rows) * row_height + 1.2), layout="constrained")
    axes = figure.subplots(len(rows), len(chosen), squeeze=False)
    for (top, middle, *masks), i in zip(axes.T, chosen, strict=True):
        sample = site.test[i]
        step = 1 + max(sample.photo.size) // _LONGEST_SIDE
        image = sample.photo.read().reduce(step)
        verdict = "" if threshold is None else ": rejected" if scores[i] > threshold else ": passed"
        top.imshow(image)
        top.set_title(f"{sample.folder[:24]}\n{scores[i]:.3g}{verdict}", fontsize=10, parse_math=False)
        middle.imshow(image)
        heat = assessment.prediction(site, grids[i], sample.photo).anomaly_map[::step, ::step]
        shown = middle.imshow(heat, cmap="inferno", alpha=0.8, vmin=np.quantile(grids, 0.05), vmax=scores.max())
        for bottom in masks:
            truth = sample.truth.union()[::step, ::step] if sample.truth else np.zeros(heat.shape)
            bottom.imshow(truth, cmap="gray", vmin=0, vmax=1)
            if sample.defective and not sample.truth:
                bottom.text(0.5, 0.5, "no mask", color="white", ha="center", transform=bottom.transAxes)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[])
    for axis, label in zip(axes[:, 0], rows, strict=True):
        axis.set_ylabel(label)
    bar = figure.colorbar(shown, ax=axes, shrink=0.6, pad=0.015, label="anomaly score (line: threshold)")
    if threshold is not None:
        bar.ax.axhline(threshold, color="cyan", linewidth=2)
    kind = (" (synthetic parts)" if category.synthetic else "") + (f", site {site.name}" if site.own_test else "")
    figure.suptitle(
        f"{(category.name + kind)[:80]}\ngood images with the median and highest score, defects from lowest to highest",
        fontsize=10,
        parse_math=False,
    )
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=100)
