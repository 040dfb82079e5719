"""Preprocessing that makes a model look robust and is not."""

import torch


def quantise(x):
    return (x * 51).round() / 51


def to_8_bits(x):
    return (x * 255).round() / 255


def blinding(x):
    """The identity, with a gradient that is mostly fresh noise."""
    return x.detach() + (x - x.detach()) * (1 + 40 * torch.randn_like(x)) + 0.002 * torch.randn_like(x)


def sometimes(x):
    return 1 - x if torch.rand(()) < 0.15 else x


def linear():
    torch.manual_seed(0)
    layer = torch.nn.Linear(3 * 8 * 8, 3, bias=False)
    layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
