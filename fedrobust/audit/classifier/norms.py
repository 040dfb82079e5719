"""Measures of a network's weights, with batch norm folded in.

W is a layer as `[outputs, inputs]`, W0 its start or else 0, d the number of layers, shortcuts included, and m that of
the training images. The margin g is the 10th percentile of the true logit less the best other. The bounds were derived
for plain chains of layers, and drop constants and logarithms:

* l1_inf, frobenius: 2^d prod |W| / (g sqrt(m)), where l1_inf is the largest absolute row sum.
* spectral_l21: prod |W|_2 (sum (|W - W0|_21 / |W|_2)^(2/3))^(3/2) / (g sqrt(m)), where |.|_21 sums the rows' lengths.
* spectral_frobenius: prod |W|_2 sqrt(sum (|W - W0|_F / |W|_2)^2) / (g sqrt(m)).
"""

import copy
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from fedrobust.classifiers.tracing import calls

_WEIGHTED = (nn.Conv2d, nn.Linear)
_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d)
_ORDERS = {"frobenius": "fro", "spectral": 2, "trace": "nuc", "l1_inf": math.inf}


def _has_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BATCH_NORM) and module.track_running_stats


def foreign_layers(network: nn.Module) -> list[str]:
    """Kinds of module with weights that the definitions do not cover, such as attention and layer norm."""
    weighted = (module for module in network.modules() if list(module.parameters(recurse=False)))
    return sorted({type(m).__name__ for m in weighted if not (isinstance(m, _WEIGHTED) or _has_statistics(m))})


def folded(network: nn.Module, x: Tensor) -> nn.Module:
    """A copy in which each batch norm that directly follows a layer is part of that layer, if the output stays."""
    network = copy.deepcopy(network).eval()
    names = {module: name for name, module in network.named_modules()}
    trace = calls(network, x)
    uses = Counter(call.module for call in trace)
    for norm in (
        call
        for call in trace
        if type(call.module) in _BATCH_NORM and _has_statistics(call.module) and uses[call.module] == 1
    ):
        for layer in (c.module for c in trace if c.output is norm.input and isinstance(c.module, _WEIGHTED)):
            fuse: Any = fuse_conv_bn_eval if isinstance(layer, nn.Conv2d) else fuse_linear_bn_eval
            _swap(network, x, {names[layer]: fuse(layer, norm.module), names[norm.module]: nn.Identity()})
    return network.requires_grad_(False)


@torch.no_grad()
def _swap(network: nn.Module, x: Tensor, new: dict[str, nn.Module]) -> None:
    def logits() -> Tensor:
        torch.manual_seed(0)
        return network(x)

    old = {name: network.get_submodule(name) for name in new}
    before = logits()
    for modules in (new, old):
        for name, module in modules.items():
            network.set_submodule(name, module)
        if torch.allclose(logits(), before, atol=1e-3 * float(before.abs().max())):
            return


def _scale(norm: Any) -> Tensor:
    return (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()


def matrices(network: nn.Module) -> list[Tensor]:
    """Each layer as `[outputs, inputs]`, a kernel flattened. A batch norm that could not be folded is a
    diagonal layer."""
    return [
        (module.weight.flatten(1) if isinstance(module, _WEIGHTED) else _scale(module).diag()).detach().double()
        for module in network.modules()
        if isinstance(module, _WEIGHTED + _BATCH_NORM)
    ]


@torch.no_grad()
def path_norm(network: nn.Module, x: Tensor) -> float:
    """The root of the summed outputs, with every weight squared and ones fed to the first layer."""
    network = copy.deepcopy(network).double()
    for module in network.modules():
        if isinstance(module, _BATCH_NORM):
            scale = _scale(module)
            shift = (0 if module.bias is None else module.bias) - scale * module.running_mean  # type: ignore[operator]
            module.weight = nn.Parameter(scale)
            module.bias = nn.Parameter(shift)
            module.eps = 1e-30
            module.reset_running_stats()
    first = next(call.module for call in calls(network, x[:1].double()) if isinstance(call.module, _WEIGHTED))
    first.register_forward_pre_hook(lambda _, inputs: torch.ones_like(inputs[0]))
    for parameter in network.parameters():
        parameter.square_()
    return float(network(x[:1].double()).sum().sqrt())


def _log(value: Any) -> float:
    return math.log10(value) if value > 0 else math.nan


def norm_measures(
    network: nn.Module, initial: nn.Module | None, x: Tensor, margin: float, images: int
) -> dict[str, float]:
    """Of folded networks. Products are given as base-10 logarithms; what is undefined is NaN."""
    layers = matrices(network)
    positive = margin if margin > 0 else math.nan
    norms = {
        name: np.array([float(torch.linalg.matrix_norm(w, order)) for w in layers]) for name, order in _ORDERS.items()
    }
    found = {"margin": margin, "parameters": float(sum(p.numel() for p in network.parameters()))}
    logs = {name: sum(map(_log, values)) for name, values in norms.items()}
    for name, values in norms.items():
        found[f"log_product_{name}"] = logs[name]
        found[f"log_product_{name}_over_margin"] = logs[name] - _log(margin)
        found[f"sum_{name}"] = values.sum()
        found[f"sum_{name}_over_margin"] = values.sum() / positive
    found["log_path_norm"] = _log(path_norm(network, x))
    found["log_path_norm_over_margin"] = found["log_path_norm"] - _log(margin)
    moved = [w - w0 for w, w0 in zip(layers, matrices(initial), strict=True)] if initial else layers
    frobenius, spectral = (np.array([float(torch.linalg.matrix_norm(w, order)) for w in moved]) for order in ("fro", 2))
    found["distance_from_initialisation"] = float(np.linalg.norm(frobenius)) if initial else math.nan
    found["spectral_distance_from_initialisation"] = float(np.linalg.norm(spectral)) if initial else math.nan
    rows = np.array([float(w.norm(dim=1).sum()) for w in moved])
    scale = _log(margin) + _log(images) / 2
    with np.errstate(all="ignore"):
        return found | {
            "log_bound_l1_inf": logs["l1_inf"] + len(layers) * _log(2) - scale,
            "log_bound_frobenius": logs["frobenius"] + len(layers) * _log(2) - scale,
            "log_bound_spectral_l21": logs["spectral"]
            + 1.5 * _log(((rows / norms["spectral"]) ** (2 / 3)).sum())
            - scale,
            "log_bound_spectral_frobenius": logs["spectral"]
            + _log(np.linalg.norm(frobenius / norms["spectral"]))
            - scale,
        }
