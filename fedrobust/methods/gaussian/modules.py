"""The Gaussian as a torch module, for gradients and ONNX."""

import numpy as np
import torch
from torch import Tensor, nn


class Length(nn.Module):
    """From patches `[n, h, w, d]` to their lengths `[n, h, w]` under a linear map."""

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__()
        self.matrix = nn.Buffer(torch.tensor(matrix))

    def forward(self, patches: Tensor) -> Tensor:
        return (patches @ self.matrix).norm(dim=3)
