"""Linear layers on whole numbers, which give the same products on every processor."""

import torch
from torch import Tensor, nn

from fedrobust.core.errors import require

# Stored models are scored with these, so changing one takes a new format version.
_MOST_INPUT = 127
_ZERO = 128
_MOST_WEIGHT = 63  # without VNNI, x86 adds pairs of products in 16 bits, which larger weights would overflow


def _steps(values: Tensor, most: int) -> Tensor:
    return values.detach().abs().amax(-1, keepdim=True).clamp(min=1e-12) / most


class Int8Linear(nn.Module):
    """Each token and each output has a scale of its own, so no frame of a batch affects another.

    ONNX Runtime multiplies the integers. torch multiplies them as floats, with a straight-through gradient, and
    leaves its input as it is if `rounding` is switched off.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # An older torch would export the float branch of `forward`, and say nothing.
        require(torch.__version__ >= "2.8", f"model.precision: int8 needs torch 2.8, and this is {torch.__version__}")
        steps = _steps(linear.weight, _MOST_WEIGHT)
        self.weight = nn.Buffer((linear.weight.detach() / steps).round().T.contiguous().to(torch.int8))
        self.steps = nn.Buffer(steps[:, 0])
        self.bias = linear.bias
        self.rounding = True

    def _in_onnx(self, levels: Tensor) -> Tensor:
        zero = torch.tensor(_ZERO, dtype=torch.uint8)
        shape = (*levels.shape[:-1], len(self.steps))
        inputs = levels, torch.tensor(1.0), zero
        whole = torch.onnx.ops.symbolic("QuantizeLinear", inputs, dtype=torch.uint8, shape=levels.shape)
        return torch.onnx.ops.symbolic("MatMulInteger", (whole, self.weight, zero), dtype=torch.int32, shape=shape)

    def forward(self, tokens: Tensor) -> Tensor:
        steps = _steps(tokens, _MOST_INPUT)
        levels = tokens / steps
        if torch.onnx.is_in_onnx_export():
            products = self._in_onnx(levels).float()
        else:
            products = (levels + (levels.round() - levels).detach() * self.rounding) @ self.weight.float()
        return products * self.steps * steps + self.bias


def quantise(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child))
        else:
            quantise(child)
