"""Opens a model. A run's category scores with its sites' own models, which are the ones that the run measured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require
from fedrobust.detector.detector import Detector, load_stored
from fedrobust.detector.storage import MODEL_FILE, SITES
from fedrobust.models.merge import spread
from fedrobust.models.nearest_site import NearestSite

_MOST_SITES = 8


def representatives(sites: Mapping[str, Detector]) -> list[str]:
    """The sites whose models score for their category: those that can decide, and of many, the most unlike."""
    deciding = [name for name, model in sites.items() if model.threshold is not None]
    on_one_scale = [name for name in deciding if sites[name].model.is_scaled_at_site]
    names = on_one_scale or deciding or list(sites)[:1]
    if len(names) <= _MOST_SITES:
        return names
    centres = np.array([sites[name].mean_patch for name in names])
    return [names[at] for at in sorted(spread(centres, _MOST_SITES, 0))]


def _are_framed_alike(sites: Sequence[Detector]) -> bool:
    pairs = ((getattr(site, name), getattr(sites[0], name)) for site in sites for name in ("ignore", "template"))
    return all(np.array_equal(*pair) for pair in pairs)


def for_any_site(category: Detector, sites: Sequence[Detector]) -> Detector:
    """One model that scores each image as the most similar of the sites would."""
    if len(sites) == 1:
        return sites[0]
    thresholds = np.array([site.threshold for site in sites], float)
    common = float(np.median(thresholds))
    centres = np.array([site.mean_patch for site in sites])
    stated = [site.false_alarms for site in sites if site.false_alarms]
    return replace(
        category,
        model=NearestSite([site.model for site in sites], centres, common / thresholds),
        threshold=common,
        threshold_note="",
        false_alarms=max(stated, key=lambda each: each.upper_limit) if len(stated) == len(sites) else None,
        ignore=sites[0].ignore,
        template=sites[0].template,
        mm_per_pixel=sites[0].mm_per_pixel if len({site.mm_per_pixel for site in sites}) == 1 else None,
        frame_size=category.frame_size or sites[0].frame_size,
        reference=category.reference or sites[0].reference,
        notes=list(dict.fromkeys([*category.notes, *(note for site in sites for note in site.notes)])),
        trained_on=sorted({*category.trained_on, *(each for site in sites for each in site.trained_on)}),
        taught_by=sorted({*category.taught_by, *(each for site in sites for each in site.taught_by)}),
        seen_pixels=sorted({*category.seen_pixels, *(each for site in sites for each in site.seen_pixels)}),
        site_models=[],
    )


def load_model(
    folder: str | PathLike[str], *, weights: str | PathLike[str] | None = None, device: str = "auto"
) -> Detector:
    """Open the model in `RUN/CATEGORY`, or a site's in `RUN/CATEGORY/sites/NAME`.

    Where a run's sites have models of their own, its category scores each image with that of the most similar site.
    `weights` is the backbone's file, for a machine with no network and a model that is not bundled.
    """
    folder = Path(folder).expanduser()
    return load_with_sites(folder, folder / SITES, Path(weights).expanduser() if weights else None, device)


def load_with_sites(folder: Path, sites_folder: Path, weights: Path | None, device: str) -> Detector:
    """The model in `folder`. If it scores with its sites' own models, those are in `sites_folder`."""
    stored = load_stored(folder, weights, device)
    if not stored.site_models:
        return stored

    folders = [sites_folder / Path(name).name for name in stored.site_models]
    for each in folders:
        require((each / MODEL_FILE).is_file(), f"{folder}: scores with its sites' own models, and {each} is missing")
    sites = [load_stored(each, weights, device) for each in folders]
    advice = f"give one site's own model, such as {folders[0]}"
    require(_are_framed_alike(sites), f"{folder}: its sites have different ignore masks or templates; {advice}")
    can_be_joined = all(site.threshold and site.mean_patch is not None for site in sites)
    require(len(sites) == 1 or can_be_joined, f"{folder}: its sites' models were replaced; {advice}")
    return for_any_site(stored, sites)
