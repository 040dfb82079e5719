"""Explanations of a decision, and how alike two of them are."""

from dataclasses import dataclass

import numpy as np
import torch
from captum.attr import IntegratedGradients, LayerAttribution, LayerGradCam
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.metrics import structural_similarity

from fedrobust.audit.subject import Subject, as_tensor

COMPLETENESS = 0.05
FIRST_STEPS = 32


@dataclass(frozen=True)
class Explanation:
    """`heat` is `[height, width]` and not negative. `error` is the share by which Integrated Gradients misses
    its sum."""

    heat: np.ndarray
    error: float | None = None


def baseline_for(subject: Subject, image: np.ndarray) -> np.ndarray:
    """What the image is explained against: the most similar reference, or else the image blurred."""
    size = image.shape[1], image.shape[0]
    references = [np.asarray(Image.fromarray(other).resize(size)) for other in subject.references]
    others = [other for other in references if not np.array_equal(other, image)]
    if not others:
        return gaussian_filter(image, max(size) / 8, axes=(0, 1))
    return min(others, key=lambda other: np.square(other - image.astype(np.float32)).sum())


def _integrated_gradients(subject: Subject, x: torch.Tensor, baseline: torch.Tensor, label: int) -> Explanation:
    """With twice the steps until the attributions add up to the change in score. New steps lie between the old."""
    method = IntegratedGradients(lambda z: subject.explained(z, label))
    most = subject.config.explanations.max_steps

    def summed(steps: int, rule: str) -> torch.Tensor:
        return method.attribute(
            x, baseline, n_steps=steps, method=rule, internal_batch_size=subject.batch_size
        ).detach()

    with torch.no_grad():
        change = float(subject.explained(x, label) - subject.explained(baseline, label))
    steps = min(FIRST_STEPS, most)
    parts = summed(steps, "riemann_right")
    while (error := abs(float(parts.sum()) - change) / max(abs(change), 1e-12)) > COMPLETENESS and 2 * steps <= most:
        parts = (parts + summed(steps, "riemann_middle")) / 2
        steps = 2 * steps
    return Explanation(parts[0].sum(0).abs().cpu().numpy(), error)


def explain(subject: Subject, image: np.ndarray, method: str, label: int, baseline: np.ndarray) -> Explanation | None:
    """None if the model has no such explanation."""
    torch.manual_seed(subject.config.seed)
    if method == "anomaly_map":
        maps = subject.decide([image]).maps
        return Explanation(maps[0]) if maps else None
    x = as_tensor([image], subject.device).requires_grad_()
    with subject.passing_through():
        if method == "integrated_gradients":
            return _integrated_gradients(subject, x, as_tensor([baseline], subject.device), label)
        layer = subject.layer(x)
        if layer is None:
            return None
        coarse = LayerGradCam(lambda z: subject.explained(z, label), layer).attribute(x, relu_attributions=True)
    return Explanation(LayerAttribution.interpolate(coarse, image.shape[:2], "bilinear")[0, 0].detach().cpu().numpy())


def similarity(a: np.ndarray, b: np.ndarray) -> dict[str, float | None]:
    """Of two heat maps, each scaled from 0 to 1. Two blank ones have none, and one that goes blank has 0.

    Distances never fall to zero, and the offset that two anomaly maps share would make them look alike.
    """
    a = a - a.min()
    b = b - b.min()
    if not a.any() or not b.any():
        return dict.fromkeys(("ssim", "cosine"), 0.0 if a.any() or b.any() else None)
    a = a.astype(float) / a.max()
    b = b.astype(float) / b.max()
    cosine = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
    return {"ssim": float(structural_similarity(a, b, data_range=1)), "cosine": float(cosine)}


def share_on(heat: np.ndarray, mask: np.ndarray | None) -> float | None:
    heat = heat - heat.min()
    return float(heat[mask].sum() / heat.sum()) if mask is not None and heat.any() else None
