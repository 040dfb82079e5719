"""What a network's modules take and give in one forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    module: nn.Module
    input: Any
    output: Tensor


@torch.no_grad()
def calls(network: nn.Module, x: Tensor) -> list[Call]:
    """Those that give one tensor, in the order in which they end."""
    found = []

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            found.append(Call(module, next(iter(inputs), None), output))

    hooks = [module.register_forward_hook(note) for module in network.modules()]
    try:
        network(x)
    finally:
        for hook in hooks:
            hook.remove()
    return found
