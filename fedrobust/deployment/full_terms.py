"""A federation's terms with every key given, so that no change of a default can change what a plant agreed to."""

from collections.abc import Mapping
from typing import Any

from fedrobust.config.files import Settings
from fedrobust.config.keys import Config, Privacy

PRIVACY = "differential_privacy"
EACH_SITES_OWN: dict[str, Any] = {
    **dict.fromkeys(("data", "training", "output", "fairness"), True),
    "model": {"weights", "use_faiss"},
    PRIVACY: {"ledger_dir", "lifetime_epsilon", "lifetime_delta", "reply_seconds"},
}

# What a stored file means by each key that it lacks. Never change a value here. A new term gets the value under which
# earlier releases worked.
STORED_DEFAULTS: Settings = {
    "seed": 42,
    "federated": {
        "num_clients": 5,
        "partitioning": "iid",
        "num_rounds": 1,
        "sample_share": 1.0,
        "client_assignments": {
            "0": ["engine_wiring"],
            "1": ["underbody_pipes", "underbody_screw"],
            "2": ["tank_screw", "pipe_staple"],
            "3": ["pipe_clip"],
            "4": ["all"],
        },
        "qc_sample_ratio": 0.1,
        "dirichlet_alpha": 1.0,
        "min_clients": None,
        "round_timeout": 7200.0,
    },
    "model": {
        "detector": "patchcore",
        "params": {},
        "lessons_only": False,
        "backbone": "dinov2_small",
        "layers": ["layer2", "layer3"],
        "blocks": [],
        "precision": "float32",
        "coreset_ratio": 0.1,
        "neighborhood_size": 3,
        "max_memory_samples": None,
    },
    "aggregation": {
        "strategy": "federated_coreset",
        "params": {},
        "global_bank_size": 10000,
        "weighted_by_samples": True,
        "oversample_factor": 2.0,
        "client_scoring": "none",
        "zscore_threshold": 2.5,
        "num_byzantine": None,
        "nearest_neighbor_mixing": False,
        "keep_own_bank": False,
    },
    PRIVACY: {
        "enabled": True,
        "epsilon": 1.0,
        "delta": 1e-5,
        "clipping_norm": 1.0,
        "unit": "image",
        "noise": "site",
        "dropouts": 0,
        "colluders": 0,
    },
    "preprocessing": {
        "size": None,
        "center_crop": None,
        "tiles": [1, 1],
        "resize_small": None,
        "resize_large": None,
        "normalize_mean": [0.485, 0.456, 0.406],
        "normalize_std": [0.229, 0.224, 0.225],
        "normalize_as_trained": False,
    },
    "inference": {
        "num_neighbors": 1,
        "anomaly_threshold": None,
        "false_alarm_rate": 0.05,
        "expect_other_sites_parts": False,
    },
}


def present_defaults() -> Settings:
    """This release's default for each term."""
    # A bit depth that is given switches off the check for shallow images, so leaving it out is a choice of its own.
    no_terms: dict[str, Any] = EACH_SITES_OWN | {"attack": True, "preprocessing": {"bit_depth"}}
    return Config(differential_privacy=Privacy()).model_dump(mode="json", exclude=no_terms)


def _filled(settings: Mapping[str, Any], defaults: Settings) -> Settings:
    """The settings with those defaults. Terms without privacy get no such section, since any would switch it on."""
    filled = dict(settings)
    for name, default in defaults.items():
        given = settings.get(name)
        if name == PRIVACY and name not in settings:
            continue
        if isinstance(default, dict) and isinstance(given, dict | None):
            filled[name] = default | (given or {})
        else:
            filled.setdefault(name, default)
    return filled


def in_full(settings: Mapping[str, Any]) -> Settings:
    """New settings, as they are to be stored."""
    return _filled(settings, present_defaults())


def as_stored(settings: Mapping[str, Any]) -> Settings:
    """Stored settings in full, as they were meant by the release that stored them."""
    return _filled(settings, STORED_DEFAULTS)
