"""The classifier as a torch module, for scoring, gradients and ONNX."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_LEAST_RANGE = 1e-12


class ActivationMap(nn.Module):
    """From patches `[n, h, w, d]` to each one's part in the logit `[n, h, w]`, scaled to peak at the image's score."""

    def __init__(self, weights: np.ndarray, bias: float) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.tensor(weights, dtype=torch.float32))
        self.bias = bias

    def forward(self, patches: Tensor) -> Tensor:
        rows = patches.flatten(1, 2)
        logits = torch.cat([rows.mean(1), rows.amax(1)], 1) @ self.weights + self.bias
        evidence = rows @ self.weights.view(2, -1).sum(0)
        above_least = evidence - evidence.amin(1, keepdim=True) + _LEAST_RANGE
        shares = above_least / above_least.amax(1, keepdim=True)
        return (functional.softplus(logits)[:, None] * shares).unflatten(1, patches.shape[1:3])
