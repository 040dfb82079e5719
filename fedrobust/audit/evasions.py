"""The table of evasion attacks. Each proposes images; the cascade alone decides whether they worked."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedrobust.audit import searches
from fedrobust.audit.ball import Ball
from fedrobust.audit.settings import AuditConfig
from fedrobust.audit.subject import Subject, straight_through
from fedrobust.core.hashing import digest

_FEW_CLASSES = 4


@dataclass(frozen=True)
class Target:
    """A batch of images that `subject` still decides rightly."""

    subject: Subject
    clean: Tensor
    labels: Tensor
    start: Tensor  # the best that a smaller ball gave
    ball: Ball
    warn: Callable[[str], None]
    surrogate: "Surrogate | None" = None
    stop_early: bool = True

    def objective(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.subject.outputs(straight_through(x, self.subject.feasible(self.clean, x.detach(), self.ball)))
        return self.subject.loss(outputs, self.labels), self.subject.wrong(outputs, self.labels) & self.stop_early


@dataclass(frozen=True)
class Surrogate:
    """Another model, attacked in the subject's place. What it gives serves every model of the audit."""

    subject: Subject
    found: dict[str, Tensor] = field(default_factory=dict)


def apgd(target: Target) -> Tensor:
    """From the clean image, then from random starts. The runs share the steps."""
    settings = target.subject.config.adversarial
    draws = target.subject.draws
    steps = max(1, settings.steps // (1 + settings.restarts))
    best = target.clean.clone()
    left = torch.arange(len(target.clean), device=target.clean.device)
    for restart in range(1 + settings.restarts):
        rest = replace(target, clean=target.clean[left], labels=target.labels[left])
        start = rest.clean.lerp(rest.ball.random(rest.clean), 0.5) if restart else rest.clean
        best[left] = x = searches.apgd(rest.objective, rest.clean, start, rest.ball, steps, draws)
        with torch.no_grad():
            left = left[~torch.stack([replace(rest, stop_early=True).objective(x)[1] for _ in range(draws)]).all(0)]
        if not len(left):
            break
    return best


def momentum(target: Target) -> Tensor:
    steps = target.subject.config.adversarial.steps
    draws = target.subject.draws
    return searches.momentum(target.objective, target.clean, target.start, target.ball, steps, draws)


def bpda(target: Target) -> Tensor:
    with target.subject.passing_through():
        return momentum(target)


def square(target: Target) -> Tensor:
    return searches.square_search(
        target.objective, target.clean, target.ball, target.subject.config.adversarial.queries
    )


def transfer(target: Target) -> Tensor:
    assert target.surrogate is not None
    found = target.surrogate.found
    key = digest(target.clean.cpu().numpy(), target.labels.tolist(), target.ball)
    if key not in found:
        found[key] = momentum(replace(target, subject=target.surrogate.subject, start=target.clean, stop_early=False))
    return found[key]


def rays(target: Target) -> Tensor:
    subject = target.subject

    def is_wrong(x: Tensor, index: Tensor) -> Tensor:
        return subject.wrong(subject.outputs(x), target.labels[index])

    return searches.rays(is_wrong, target.clean, target.ball.epsilon, subject.config.adversarial.queries)


class _Logits(nn.Module):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.forward = subject.outputs
        self.eval()


class _Warnings(logging.Handler):
    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._warn = warn

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().split(" See flags_doc.md")[0]
        if "DLR loss" not in text:  # replaced below
            self._warn(f"AutoAttack says: {text}")


def autoattack(target: Target) -> Tensor:
    """The original (Croce and Hein, 2020). Its DLR loss divides by a gap among the top four logits, so with fewer
    classes the plain margin takes its place."""
    from pyautoattack import AutoAttack

    subject = target.subject
    settings = target.subject.config.adversarial
    options = {"eps": target.ball.epsilon, "norm": target.ball.norm.capitalize(), "seed": subject.config.seed}
    suite = AutoAttack(
        _Logits(subject), attacks=settings.custom or None, version=settings.version, device=subject.device, **options
    )
    classes = subject.outputs(target.clean[:1]).shape[1]
    targeted = suite.apgd_targeted
    targeted.n_target_classes = suite.fab.n_target_classes = min(9, classes - 1)
    if classes < _FEW_CLASSES:
        suite.apgd.dlr_loss = subject.loss
        targeted.dlr_loss_targeted = lambda z, y: (z.gather(1, targeted.y_target[:, None]) - z.gather(1, y[:, None]))[
            :, 0
        ]
    suite.logger.handlers = [_Warnings(target.warn)]
    suite.logger.propagate = False
    return suite.run_standard_evaluation(target.clean, target.labels, batch_size=len(target.clean))[0]


def _foolbox(names: dict[str, str], options: dict[str, Any], target: Target) -> Tensor:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # Foolbox imports GitPython, which raises where git is absent
    import foolbox

    model = foolbox.PyTorchModel(_Logits(target.subject), (0, 1), target.subject.device)
    attack = getattr(foolbox.attacks, names[target.ball.norm])(**options)
    return attack(model, target.clean, target.labels, epsilons=target.ball.epsilon)[1]


@dataclass(frozen=True)
class Evasion:
    function: Callable[[Target], Tensor]
    white_box: bool = True
    norms: tuple[str, ...] = ("linf", "l2")
    needs_logits: bool = False


def _quick(options: dict[str, Any], **names: str) -> Evasion:
    return Evasion(partial(_foolbox, names, options), norms=tuple(names), needs_logits=True)


EVASIONS = {
    "momentum": Evasion(momentum),
    "apgd": Evasion(apgd),
    "bpda": Evasion(bpda),
    "square": Evasion(square, white_box=False),
    "transfer": Evasion(transfer, white_box=False),
    "rays": Evasion(rays, white_box=False, norms=("linf",), needs_logits=True),
    "autoattack": Evasion(autoattack, needs_logits=True),
    "fgsm": _quick({}, linf="LinfFastGradientAttack", l2="L2FastGradientAttack"),
    "bim": _quick({}, linf="LinfBasicIterativeAttack", l2="L2BasicIterativeAttack"),
    "pgd": _quick({"rel_stepsize": 0.0625, "steps": 40}, linf="LinfPGD", l2="L2PGD"),
    "carlini_wagner": _quick(
        {"steps": 100, "binary_search_steps": 5, "initial_const": 0.1}, l2="L2CarliniWagnerAttack"
    ),
    "deepfool": _quick({}, linf="LinfDeepFoolAttack", l2="L2DeepFoolAttack"),
}


def applicable(config: AuditConfig, norm: str, surrogate: bool) -> list[str]:
    """The config's attacks that can run, white-box first: what a black-box attack then adds is a warning sign."""
    idle = {"bpda": not (config.defence.preprocess or config.defence.modules), "transfer": not surrogate}
    names = [name for name in config.adversarial.attacks if norm in EVASIONS[name].norms and not idle.get(name)]
    return sorted(dict.fromkeys(names), key=lambda name: not EVASIONS[name].white_box)
