"""Runs torch in full precision, without touching the settings of the program that it runs in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    options = {"benchmark": False, "deterministic": False, "cudnn_enabled": True, "allow_tf32": False}
    return torch._convolution(images, weight, bias, stride, padding, dilation, False, (0, 0), groups, **options)


class _WithoutTF32(TorchFunctionMode):
    """TF32 convolutions would make a GPU's scores differ from the CPU's in the third digit.

    torch's own switch for them holds for all threads, and a mode only for this one.
    """

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and all(isinstance(pair, tuple) for pair in args[3:6]):
            return _convolve(*args)
        return func(*args, **(kwargs or {}))


@contextmanager
def exact_inference() -> Iterator[None]:
    with torch.no_grad(), _WithoutTF32():
        yield
