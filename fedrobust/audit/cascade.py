"""The worst case for each image over a cascade of attacks, and signs that it is not to be trusted."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fedrobust.audit import evasions, searches
from fedrobust.audit.ball import Ball
from fedrobust.audit.evasions import EVASIONS, Surrogate, Target
from fedrobust.audit.subject import Examples, Row, Subject, as_images, as_tensor
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.evaluation.intervals import interval

NOISE = "noise"
_UNBOUNDED = (16 / 255, 64 / 255, 1.0)
_CHECKED_IMAGES = 2
_BLACK_BOX_SHARE = 0.02


@dataclass(frozen=True)
class Step:
    """One epsilon. `by` names what broke each image: `clean`, an attack, or nothing yet."""

    ball: Ball
    images: list[np.ndarray]
    by: np.ndarray
    noise_broke: np.ndarray


@dataclass
class Cascade:
    subject: Subject
    examples: Examples
    surrogate: Surrogate | None = None
    warnings: dict[str, None] = field(default_factory=dict)
    stop_early: bool = True
    _closest: dict[int, np.ndarray] = field(default_factory=dict)  # where the momentum search last ended

    def warn(self, text: str) -> None:
        self.warnings[f"{self.subject.name}: {text}"] = None

    def attacks(self, norm: str) -> list[str]:
        return evasions.applicable(self.subject.config, norm, bool(self.surrogate))

    def _targets(self, indices: np.ndarray, ball: Ball) -> Iterator[tuple[np.ndarray, Target]]:
        subject = self.subject
        for at in range(0, len(indices), subject.batch_size):
            check_cancelled()
            batch = indices[at : at + subject.batch_size]
            clean = as_tensor([self.examples.images[i] for i in batch], subject.device)
            labels = torch.tensor(self.examples.labels[batch], device=subject.device)
            starts = [as_tensor([self._closest.get(i, self.examples.images[i])], subject.device) for i in batch]
            yield (
                batch,
                Target(
                    subject,
                    clean,
                    labels,
                    ball.project(clean, torch.cat(starts)),
                    ball,
                    self.warn,
                    self.surrogate,
                    self.stop_early,
                ),
            )

    def _broken(
        self, attack: Callable[[Target], torch.Tensor], indices: np.ndarray, ball: Ball
    ) -> dict[int, np.ndarray]:
        """Whatever an attack returns is forced into the ball, and counts only if the ordinary path is then wrong."""
        found: dict[int, np.ndarray] = {}
        for batch, target in self._targets(indices, ball):
            images = as_images(self.subject.feasible(target.clean, attack(target).detach().nan_to_num(), ball))
            if attack in (evasions.momentum, evasions.bpda):
                self._closest.update(zip(batch.tolist(), images, strict=True))
            wrong = self.subject.decide(images, vote=True).labels != self.examples.labels[batch]
            found |= {int(i): image for i, image, hit in zip(batch, images, wrong, strict=True) if hit}
        return found

    def run(self, norm: str, epsilons: Sequence[float], advance: Advance = check_cancelled) -> list[Step]:
        """Epsilons ascend. An image stays broken, since a smaller ball lies inside a larger one."""
        torch.manual_seed(self.subject.config.seed)
        self._closest.clear()
        images = list(self.examples.images)
        noise_broke = self.subject.decide(images, vote=True).labels != self.examples.labels
        by = np.where(noise_broke, "clean", "").astype(object)
        steps = []
        for ball in (Ball(norm, epsilon) for epsilon in epsilons):
            for name in [*self.attacks(norm), NOISE] if ball.epsilon else ():
                if name == NOISE:
                    found = self._broken(lambda t: t.ball.random(t.clean), np.flatnonzero(~noise_broke), ball)
                    noise_broke[list(found)] = True
                else:
                    found = self._broken(EVASIONS[name].function, np.flatnonzero(by == ""), ball)
                for i in (i for i in found if not by[i]):
                    images[i] = found[i]
                    by[i] = name
            steps.append(Step(ball, list(images), by.copy(), noise_broke.copy()))
            advance(1)
        return steps

    def rows(self, steps: Sequence[Step]) -> Iterator[Row]:
        for step in steps:
            for aim, group in self.subject.aims(self.examples.labels).items():
                total = int(group.sum())
                right = int((step.by[group] == "").sum())
                by = Counter(step.by[group])
                low, high = interval(right, total)
                yield {
                    "model": self.subject.name,
                    "norm": step.ball.norm,
                    "epsilon": step.ball.epsilon,
                    "accuracy": right / total,
                    "aim": aim,
                    "images": total,
                    "accuracy_low": low,
                    "accuracy_high": high,
                    "accuracy_under_noise": float(1 - step.noise_broke[group].mean()),
                    "broken_by": ", ".join(f"{name} {count}" for name, count in by.items() if name),
                }

    def check(self, last: Step) -> None:
        """Warn of what makes a model look more robust than it is (Athalye et al., 2018)."""
        attacks = self.attacks(last.ball.norm)
        subject = self.subject
        white = [name for name in attacks if EVASIONS[name].white_box]
        if subject.draws > 1:
            averaged = {"momentum", "apgd", "bpda"} & set(attacks) or (
                "autoattack" in attacks and subject.config.adversarial.version == "rand"
            )
            self.warn(
                f"its outputs are random, so attacks are judged by the majority of {subject.draws} draws, and "
                f"all else by one"
                + (
                    ""
                    if averaged
                    else "; only momentum, apgd, bpda and AutoAttack's version rand average over them, and none ran"
                )
            )
        sample = np.flatnonzero(last.by != "clean")[: max(_CHECKED_IMAGES, subject.batch_size)]
        gradients = [searches.with_gradient(t.objective, t.clean)[2] for _, t in self._targets(sample, last.ball)]
        flat = sum(int((gradient.flatten(1) == 0).all(1).sum()) for gradient in gradients)
        if flat:
            remedy = (
                "bpda ran as well"
                if "bpda" in attacks
                else "name the step in the config's defence section, and use bpda"
            )
            self.warn(f"the gradient is zero on {flat} of {len(sample)} images, so it is masked; {remedy}")
        black = Counter(name for name in last.by if name not in ("", "clean", *white))
        if white and black.total() > _BLACK_BOX_SHARE * len(last.by):
            self.warn(
                f"in {last.ball.norm}, black-box attacks ({', '.join(black)}) broke {black.total()} images that "
                f"white-box "
                "ones had not, so stronger attacks would break more"
            )
        tried = [self._closest[i] for i in np.flatnonzero(last.by == "").tolist() if i in self._closest]
        close = tried and subject.close_calls(subject.decide(tried))
        if close:
            self.warn(
                f"in {last.ball.norm}, {close} of the images that held came within 10% of the threshold, so more "
                "adversarial.steps would probably break them"
            )
        left = standing = np.flatnonzero(last.by == "")[:_CHECKED_IMAGES]
        if last.ball.epsilon and last.ball.norm == subject.config.adversarial.norms[0]:
            for epsilon in _UNBOUNDED:
                attack = evasions.bpda if "bpda" in attacks else evasions.momentum
                left = np.setdiff1d(left, list(self._broken(attack, left, Ball("linf", epsilon))))
            if len(left):
                self.warn(
                    f"an unbounded attack failed on {len(left)} of {len(standing)} images, so the attack is too weak"
                )
