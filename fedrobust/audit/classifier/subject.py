"""A classifier as the subject of an audit."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.special import log_softmax, logsumexp, softmax
from torch import Tensor, nn

from fedrobust.audit.settings import AuditConfig
from fedrobust.audit.subject import Decisions, Examples, Images, Rule, Subject, as_tensor, straight_through
from fedrobust.classifiers.tracing import calls
from fedrobust.core.errors import FedRobustError, require, unknown

_PIXELS_IN_A_BATCH = 2**17
_GAMMA = 0.1
_TOP_CLASSES = 100


def _generalised_entropy(logits: np.ndarray) -> np.ndarray:
    top = np.sort(softmax(logits, 1), 1)[:, -_TOP_CLASSES:]
    return -((top * (1 - top)) ** _GAMMA).sum(1)


# Higher is more confident.
CONFIDENCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": lambda logits: softmax(logits, 1).max(1),
    "logit": lambda logits: logits.max(1),
    "energy": lambda logits: logsumexp(logits, 1),
    "entropy": _generalised_entropy,
}


def acceptance_threshold(confidences: np.ndarray, accept: float) -> float:
    """The highest one that at least that share of these confidences reach."""
    return (
        float(np.sort(confidences)[-math.ceil(round(accept * len(confidences), 9))]) if len(confidences) else math.inf
    )


def _handled(confidence: str, threshold: float, decisions: Decisions, labels: np.ndarray | None) -> float:
    accepted = CONFIDENCES[confidence](decisions.values) >= threshold
    return float((~accepted if labels is None else accepted == (decisions.labels == labels)).mean())


def dar_rules(clean: Decisions, labels: np.ndarray, accept: float) -> dict[str, Rule]:
    """A known image counts when accepted and right, or rejected and wrong; an unknown one when rejected."""
    right = clean.values[clean.labels == labels]
    return {
        name: partial(_handled, name, acceptance_threshold(score(right), accept)) for name, score in CONFIDENCES.items()
    }


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's logit less the best other."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).amax(1)


class ClassifierSubject(Subject):
    def __init__(
        self, name: str, network: nn.Module, config: AuditConfig, device: str, size: tuple[int, int], classes: list[str]
    ) -> None:
        super().__init__(name, config, device)
        self.network = network.to(device).eval().requires_grad_(False)
        self.classes = classes
        self.size = size
        self.batch_size = max(1, _PIXELS_IN_A_BATCH // math.prod(size)) * (1 if device == "cpu" else 8)
        modules = dict(network.named_modules())
        for module in config.defence.modules:
            require(module in modules, f"defence.modules: in {name}, {unknown('module', module, list(modules)[1:30])}")
            modules[module].register_forward_hook(lambda _, x, y: straight_through(x[0], y) if self.through else y)
        try:
            logits = self.outputs(torch.full((2, 3, *size[::-1]), 0.5, device=device))
        except (RuntimeError, AssertionError, AttributeError, TypeError) as error:
            raise FedRobustError(
                f"{name}: gives no logits for RGB images of {size[0]} x {size[1]} (--size): {error}"
            ) from error
        require(
            logits.ndim == 2 and logits.shape[1] > 1,
            f"{name}: must give logits [images, classes], not {list(logits.shape)}",
        )
        self.class_count = logits.shape[1]

    def _forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -margins(outputs, labels)

    def wrong(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.argmax(1) != labels

    def explained(self, x: Tensor, label: int) -> Tensor:
        return self.outputs(x)[:, label]

    def layer(self, x: Tensor) -> nn.Module | None:
        """The last one that runs once and gives a feature map, after a convolution."""
        trace = calls(self.network, x)
        once = Counter(call.module for call in trace)
        maps = [
            call.module
            for call in trace
            if once[call.module] == 1 and call.output.ndim == 4 and min(call.output.shape[2:]) > 1
        ]
        return maps[-1] if maps and any(isinstance(module, nn.Conv2d) for module in once) else None

    @torch.no_grad()
    def decide(self, images: Images, vote: bool = False) -> Decisions:
        found = []
        for at in range(0, len(images), self.batch_size):
            x = as_tensor(images[at : at + self.batch_size], self.device)
            draws = torch.stack([self.outputs(x) for _ in range(self.draws if vote else 1)])
            votes = draws.argmax(2)
            typical = (votes == votes.mode(0).values).int().argmax(0)
            found.append(draws[typical, torch.arange(len(x))].double().cpu().numpy())
        logits = np.concatenate(found)
        return Decisions(logits.argmax(1), logits)

    def figures(self, decisions: Decisions, examples: Examples) -> dict[str, float | None]:
        said = decisions.labels
        true = examples.labels
        f1 = [
            2 * np.sum((said == c) & (true == c)) / (np.sum(said == c) + np.sum(true == c))
            for c in np.union1d(said, true)
        ]
        return {
            "accuracy": float((said == true).mean()),
            "f1": float(np.mean(f1)),
            "log_loss": float(-log_softmax(decisions.values, 1)[np.arange(len(true)), true].mean()),
        }

    def rules(self, clean: Decisions, labels: np.ndarray) -> dict[str, Rule]:
        return dar_rules(clean, labels, self.config.dar.accept)

    def describe(self, decisions: Decisions) -> tuple[str, str]:
        label = int(decisions.labels[0])
        name = self.classes[label] if len(self.classes) == self.class_count else f"class {label}"
        return name, f"softmax {CONFIDENCES['softmax'](decisions.values)[0]:.3f}"
