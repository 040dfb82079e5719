"""Small architectures. Each takes RGB `[n, 3, height, width]` in [0, 1] and gives logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    def __init__(self, mean: Sequence[float] = _MEAN, std: Sequence[float] = _STD) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(v).view(3, 1, 1), persistent=False) for v in (mean, std))

    def forward(self, x: Tensor) -> Tensor:
        # Not channels-last: with it, torch 2.14 crashed on the CPU in the backward pass of very narrow ResNets.
        return ((x - self.mean) / self.std).contiguous()


def _convolution(inputs: int, outputs: int, stride: int = 1, side: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)


class _Block(nn.Module):
    """He et al. (2016). Where shapes change, the shortcut is projected, or else thinned and padded with zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.stride = stride
        self.padding = (outputs - inputs) // 2
        self.projection = None
        if project and (stride > 1 or inputs != outputs):
            self.projection = nn.Sequential(_convolution(inputs, outputs, stride, 1), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.projection:
            x = self.projection(x)
        elif self.stride > 1:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return (x + change).relu()


class ResNet(nn.Module):
    def __init__(self, classes: int, stem: int, widths: Sequence[int], blocks: int, project: bool) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.conv1 = _convolution(3, stem)
        self.bn1 = nn.BatchNorm2d(stem)
        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        for name, inputs, width in zip(self.stages, [stem, *widths], widths, strict=False):
            first = _Block(inputs, width, 1 if name == "layer1" else 2, project)
            self.add_module(name, nn.Sequential(first, *(_Block(width, width, 1, project) for _ in range(blocks - 1))))
        self.linear = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(self.normalise(x))).relu()
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.linear(x.mean((2, 3)))


def _cifar_resnet(depth: int) -> Callable[[], nn.Module]:
    return lambda: ResNet(10, 16, (16, 32, 64), (depth - 2) // 6, project=False)


resnet20, resnet32, resnet44, resnet56 = map(_cifar_resnet, (20, 32, 44, 56))


def _mlp(classes: int, width: int, pixels: int) -> nn.Module:
    shapes = ((3 * pixels, 8 * width), (8 * width, 8 * width))
    hidden = [part for n, m in shapes for part in (nn.Linear(n, m, bias=False), nn.BatchNorm1d(m), nn.ReLU())]
    return nn.Sequential(Normalise(), nn.Flatten(), *hidden, nn.Linear(8 * width, classes))


def _convnet(classes: int, width: int, _pixels: int) -> nn.Module:
    shapes = ((3, width), (width, 2 * width), (2 * width, 4 * width))
    hidden = [part for n, m in shapes for part in (_convolution(n, m, 2), nn.BatchNorm2d(m), nn.ReLU())]
    return nn.Sequential(Normalise(), *hidden, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * width, classes))


# From the number of classes, the width and an image's pixels. At width 64 the last two are ResNet-18 and WRN-16-4.
ARCHITECTURES: dict[str, Callable[[int, int, int], nn.Module]] = {
    "mlp": _mlp,
    "convnet": _convnet,
    "resnet18": lambda classes, width, _: ResNet(classes, width, [width * 2**n for n in range(4)], 2, True),
    "wide_resnet": lambda classes, width, _: ResNet(
        classes, max(4, width // 4), [width * 2**n for n in range(3)], 2, True
    ),
}
