"""Trains one of anomalib's models on some photos, and scores others with it. Needs the extra `anomalib`."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from torchvision.transforms.v2 import CenterCrop, Resize

from fedrobust.compat import offline
from fedrobust.core.errors import FedRobustError
from fedrobust.data.images import Photo
from fedrobust.evaluation.heatmap import lifted
from fedrobust.scoring.prediction import Prediction

Predictor = Callable[[Photo], Prediction]
_BATCH = 32


@contextmanager
def _quietly() -> Iterator[None]:
    """Lightning and anomalib report each step, and advise on data loaders that a study has no say in."""
    loggers = [logging.getLogger(name) for name in ("anomalib", "lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _untrained(name: str, params: Mapping[str, Any]) -> Any:
    """The model with its own preprocessing. Its scores stay as they are, since the study sets the threshold."""
    from anomalib.models import get_model

    try:
        return get_model(name, **params, post_processor=False, evaluator=False, visualizer=False)
    except (ImportError, TypeError) as error:
        raise FedRobustError(f"study.anomalib: {name}: {error}") from error


def _seen_shares(model: Any) -> np.ndarray:
    """The shares of an image's height and width that the model sees, as some crop it after resizing."""
    steps = getattr(getattr(model.pre_processor, "transform", None), "transforms", ())
    sizes = {type(step): step.size for step in steps if isinstance(step, Resize | CenterCrop)}
    return np.divide(sizes[CenterCrop], sizes[Resize]) if len(sizes) == 2 else np.ones(2)


def uncropped(heat: np.ndarray, seen_shares: np.ndarray) -> np.ndarray:
    """The map of an image's centre, with its edges drawn out to those of the whole image."""
    margins = np.round(np.array(heat.shape) * (1 / seen_shares - 1) / 2).astype(int)
    return np.pad(heat, [(margin, margin) for margin in margins], "edge")


def _predictor(model: Any) -> Predictor:
    seen_shares = _seen_shares(model)

    @torch.inference_mode()
    def predict(photo: Photo) -> Prediction:
        """The map at the photo's size, with its peak at the model's own score of the image."""
        found = model(to_tensor(photo.read())[None].to(model.device))
        score = np.float32(found.pred_score.item())
        if found.anomaly_map is None:
            return Prediction(np.full(photo.size[::-1], score), None)
        small = Image.fromarray(uncropped(found.anomaly_map.squeeze().float().numpy(force=True), seen_shares))
        heat = np.asarray(small.resize(photo.size, Image.Resampling.BILINEAR))
        return Prediction(lifted(heat, heat.max(), score).clip(max=score), None)

    return predict


def train(
    name: str, params: Mapping[str, Any], epochs: int, photos: Sequence[Photo], seed: int, device: str, scratch: Path
) -> Predictor:
    """`epochs` counts only for a model that does not fix its own. `scratch` is an empty folder."""
    offline.switch_off()
    (scratch / "good").mkdir()
    for number, photo in enumerate(photos):
        photo.read().save(scratch / "good" / f"{number:06}.png", compress_level=1)
    with _quietly(), torch.random.fork_rng(devices=[]):
        from anomalib.data import Folder
        from anomalib.engine import Engine

        torch.manual_seed(seed)
        model = _untrained(name, params)
        data = Folder(
            "site",
            "good",
            scratch,
            train_batch_size=_BATCH,
            num_workers=0,
            test_split_mode="none",
            val_split_mode="none",
        )
        engine = Engine(
            default_root_dir=scratch,
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            limit_val_batches=0,
            barebones=True,
        )
        engine.fit(model, datamodule=data)
    return _predictor(model.to(device).eval())
