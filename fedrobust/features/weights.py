"""Finding a backbone's pretrained weights. Their download is the product's only use of the network."""

import json
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from fedrobust.compat import offline
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log
from fedrobust.features.cache import ArrayCache
from fedrobust.features.spec import BACKBONES, DINO, ONLY_BUNDLES

# The commits of the weights that fedrobust's figures were measured with. A model records any weights' hash.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/wide_resnet50_2.racm_in1k": "30f73aceaaa1911830a9795b83ab1908dba18719",
    "timm/wide_resnet50_2.tv_in1k": "343c5fa59ca8a131e0cdf42144a641b36a0387c2",
}


@cache
def _recorded(backbone: str) -> dict[str, Any]:
    """What timm records of its weights. That is kept on disk, as importing timm takes seconds."""

    def asked() -> np.ndarray:
        import timm

        try:
            config = timm.models.get_pretrained_cfg(backbone)
        except RuntimeError:  # a known architecture with an unknown tag
            config = None
        facts = {name: getattr(config, name) for name in ("hf_hub_id", "mean", "std")} if config else {}
        return np.frombuffer(json.dumps(facts).encode(), np.uint8)

    try:
        found = ArrayCache(user_cache_path("fedrobust")).fetch(digest("timm", version("timm"), backbone), asked)
    except OSError:  # a service may have no home to write in
        found = asked()
    return dict(json.loads(found.tobytes()))


def repository(backbone: str) -> str:
    """Its name on Hugging Face, which for a timm model says exactly which weights a bare name gets."""
    name = "facebook/dinov2-small" if backbone == DINO else _recorded(backbone).get("hf_hub_id")
    require(
        name,
        f"model.backbone: no pretrained {backbone!r}; valid choices: {DINO}, "
        "or a timm CNN such as resnet18, resnet50 or wide_resnet50_2",
    )
    return str(name)


def trained_with(backbone: str) -> tuple[Any, Any] | None:
    """The mean and deviation that timm records for its weights. DINOv2's are ImageNet's, which are the defaults."""
    if backbone == DINO or backbone in entry_points(group=BACKBONES).names:
        return None
    facts = _recorded(backbone)
    if not facts:
        return None
    return tuple(map(float, facts["mean"])), tuple(map(float, facts["std"]))


def find_weights(backbone: str, local: Path | None) -> Path:
    """The user's file, else the cached download (with no network call), else a new download."""
    if local:
        require(local.is_file(), f"model.weights: {local} is not a file")
        return local.absolute()
    require(
        backbone not in entry_points(group=BACKBONES).names,
        f"model.weights: the backbone {backbone} comes from another package, so its weights must be given as a file",
    )
    require(find_spec("huggingface_hub") and find_spec("timm"), ONLY_BUNDLES)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    source = repository(backbone)
    revision = _REVISIONS.get(source, "main")
    cached = try_to_load_from_cache(source, "model.safetensors", revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    offline.switch_off()
    log.info("Downloading the weights of %s from huggingface.co/%s", backbone, source)
    try:
        return Path(hf_hub_download(source, "model.safetensors", revision=revision))
    except Exception as error:  # the hub client passes on several HTTP libraries' errors
        raise FedRobustError(
            f"the weights of {backbone} are not cached and could not be downloaded ({type(error).__name__}). "
            f"Fetch model.safetensors from https://huggingface.co/{source}/tree/{revision} and give its path as "
            "model.weights (for predict: --weights)"
        ) from error
