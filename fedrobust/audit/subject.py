"""The interface that every audit is built on: a differentiable score, a decision, and what to explain."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fedrobust.audit.ball import Ball
from fedrobust.audit.settings import AuditConfig
from fedrobust.core import plugins
from fedrobust.core.errors import require
from fedrobust.data.truth import GroundTruth

Images = Sequence[np.ndarray]  # each [height, width, 3]: uint8, or floats from 0 to 1
Row = dict[str, object]
_DRAWS_TO_NOTICE = 40


def as_tensor(images: Images, device: str = "cpu") -> Tensor:
    stack = torch.tensor(np.stack(images), device=device).permute(0, 3, 1, 2).contiguous()
    return stack / 255 if stack.dtype == torch.uint8 else stack.float()


def as_images(batch: Tensor) -> list[np.ndarray]:
    return list(batch.detach().permute(0, 2, 3, 1).cpu().numpy())


@dataclass(frozen=True)
class Examples:
    """Labelled images, in an order in which every head holds the labels about equally."""

    images: list[np.ndarray]
    labels: np.ndarray
    truths: list[GroundTruth | None]
    population: int | None = None  # of the set that they were drawn from

    def head(self, count: int) -> "Examples":
        return Examples(self.images[:count], self.labels[:count], self.truths[:count])


def balanced_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle in which the labels take turns."""
    order = np.random.default_rng(seed).permutation(len(labels))
    turn = np.zeros(len(labels))
    for label in np.unique(labels):
        turn[labels[order] == label] = np.arange((labels == label).sum())
    return order[np.argsort(turn, kind="stable")]


@dataclass(frozen=True)
class Decisions:
    """`values` are scores `[n]` or logits `[n, classes]`. A detector's labels are 0 for good and 1 for defective."""

    labels: np.ndarray
    values: np.ndarray
    maps: list[np.ndarray] = field(default_factory=list)

    def head(self, count: int) -> "Decisions":
        return Decisions(self.labels[:count], self.values[:count], self.maps[:count])


# The share of images handled rightly, given their labels, or None for images of no known kind.
Rule = Callable[[Decisions, np.ndarray | None], float]


class Subject(ABC):
    """A model under audit, behind the preprocessing that its owner puts in front of it."""

    batch_size: int  # images that are attacked together
    may_be_random = True
    references: Images = ()  # typical inputs, from which an explanation's baseline is chosen

    def __init__(self, name: str, config: AuditConfig, device: str) -> None:
        self.name = name
        self.config = config
        self.device = device
        self._preprocess = config.defence.preprocess and plugins.import_function(config.defence.preprocess)
        self.through = False
        self.draws = 1  # more than one once the model is found to be random

    @abstractmethod
    def _forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each image, what an attack raises to make the decision wrong."""

    @abstractmethod
    def wrong(self, outputs: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def explained(self, x: Tensor, label: int) -> Tensor:
        """For each image, the number that an explanation of that decision accounts for."""

    @abstractmethod
    def layer(self, x: Tensor) -> nn.Module | None:
        """Where Grad-CAM looks."""

    @abstractmethod
    def decide(self, images: Images, vote: bool = False) -> Decisions:
        """By the path that users call. With `vote`, a random model gives the majority of its draws."""

    @abstractmethod
    def figures(self, decisions: Decisions, examples: Examples) -> dict[str, float | None]: ...

    @abstractmethod
    def rules(self, clean: Decisions, labels: np.ndarray) -> dict[str, Rule]:
        """By confidence score: how the detection accuracy rate counts, at one threshold."""

    @abstractmethod
    def describe(self, decisions: Decisions) -> tuple[str, str]:
        """The first image's decision and score, in words."""

    def aims(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """The groups of images that get a curve each."""
        return {"misclassify": np.ones(len(labels), bool)}

    def close_calls(self, decisions: Decisions) -> int:
        """How many of these decisions lie within a tenth of the threshold, where there is one."""
        return 0

    def feasible(self, clean: Tensor, x: Tensor, ball: Ball) -> Tensor:
        """The input near `x` that an attacker could really supply."""
        return ball.project(clean, x)

    @property
    def defended(self) -> bool:
        return bool(self._preprocess or self.config.defence.modules)

    def preprocessed(self, x: Tensor) -> Tensor:
        if not self._preprocess:
            return x
        result = self._preprocess(x)
        require(
            isinstance(result, Tensor) and result.shape == x.shape,
            f"defence.preprocess: {self.config.defence.preprocess} must return a tensor shaped like its input",
        )
        return straight_through(x, result) if self.through else result

    def outputs(self, x: Tensor) -> Tensor:
        """Logits or anomaly maps of `[n, 3, height, width]` in [0, 1]. A gradient that is cut off counts as zero."""
        found = self._forward(self.preprocessed(x))
        return found if found.requires_grad else found + 0 * x.sum()

    @contextmanager
    def passing_through(self) -> Iterator[None]:
        """BPDA: within this, the backward pass takes the defence for the identity."""
        self.through = True
        try:
            yield
        finally:
            self.through = False

    @torch.no_grad()
    def notice_randomness(self, image: np.ndarray) -> bool:
        x = as_tensor([image], self.device)
        first = self.outputs(x)
        require(first.isfinite().all(), f"{self.name}: its outputs hold NaN or infinity")
        others = (self.outputs(x) for _ in range(_DRAWS_TO_NOTICE * self.may_be_random))
        random = any((other - first).abs().max() > 1e-4 * first.abs().max() for other in others)
        self.draws = self.config.adversarial.eot | 1 if random else 1
        return random


def straight_through(before: Tensor, after: Tensor) -> Tensor:
    return after.detach() + (before - before.detach())
