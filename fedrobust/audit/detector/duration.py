"""How long a detector's audit will take, from the time of one gradient."""

import math
import time
from collections.abc import Collection

import torch

from fedrobust.audit import searches
from fedrobust.audit.evasions import applicable
from fedrobust.audit.explanations import FIRST_STEPS
from fedrobust.audit.parts import Audit
from fedrobust.audit.subject import Subject, as_tensor
from fedrobust.core.progress import log

_SCORE = 0.5  # what scoring an image costs, in gradients


def _gradient_seconds(subject: Subject, audit: Audit) -> float:
    x = as_tensor(audit.examples.images[:1], subject.device)
    labels = torch.zeros(1, device=subject.device)
    for _ in range(2):  # the first builds the graph
        start = time.perf_counter()
        searches.with_gradient(lambda z: (subject.loss(subject.outputs(z), labels), labels), x)[2].cpu()
    return time.perf_counter() - start


def gradients(audit: Audit, parts: Collection[str]) -> tuple[float, float, float]:
    """The least and the most for each model, and the most for the surrogate. An attack ends when it has worked."""
    config = audit.config
    count = len(audit.examples.images)
    asked = set(parts)
    shifts = config.shifts
    attacks = config.adversarial
    explained = config.explanations
    sets = (1 + len(shifts.conditions)) * bool(asked & {"shifts", "dar"}) + 5 * ("dar" in asked)
    least = _SCORE * (count + sets * min(count, shifts.images))
    spare = 0.0
    borrowed = 0.0
    for norm in attacks.norms if asked & {"adversarial", "dar"} else ():
        tries = min(count, attacks.images) * (len(attacks.epsilons(norm)) - 1 if "adversarial" in asked else 1)
        for name in applicable(config, norm, bool(audit.surrogate)):
            borrowed += tries * attacks.steps * (name == "transfer")
            spare += tries * {"transfer": _SCORE, "square": _SCORE * attacks.queries}.get(name, attacks.steps)
    if "explanations" in asked and "integrated_gradients" in explained.methods:
        maps = min(count, explained.images) * (1 + len(explained.conditions))
        first = min(FIRST_STEPS, explained.max_steps)
        least = least + maps * first
        spare = spare + maps * (explained.max_steps - first)
    return least, least + spare, borrowed


def announce(audit: Audit, parts: Collection[str]) -> None:
    least, most, borrowed = gradients(audit, parts)
    each = sum(_gradient_seconds(subject, audit) for subject in audit.subjects)
    longest = each * most + (borrowed * _gradient_seconds(audit.surrogate.subject, audit) if audit.surrogate else 0)
    low, high = (max(1, math.ceil(seconds / 60)) for seconds in (each * least, longest))
    log.info("This audit will take about %s", f"{low} to {high} minutes" if low < high else f"{high} min")
