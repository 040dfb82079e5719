"""Searches for the image in a ball with the highest loss. They know nothing of the model behind it."""

import math
from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from fedrobust.audit.ball import Ball

# For each image: its loss, and whether the search may stop at it.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]
_INERTIA = 0.25
_DECAY = 0.85
_LONGEST_STRIDE = 2.5 / 255  # of one pixel in one step: more would itself look like a defect
_RAY_TOLERANCE = 0.004  # of the distance


def _each(flags: Tensor) -> Tensor:
    return flags[:, None, None, None]


def with_gradient(objective: Objective, x: Tensor, draws: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Loss, stop flags and gradient. Over several `draws` of a random model: expectation over transformation."""
    x = x.detach().requires_grad_()
    found = []
    with torch.enable_grad():
        for _ in range(draws):
            loss, done = objective(x)
            found.append((loss.detach(), done, torch.autograd.grad(loss.sum(), x, materialize_grads=True)[0]))
    losses, flags, gradients = map(torch.stack, zip(*found, strict=True))
    return losses.mean(0), flags.all(0), gradients.mean(0).nan_to_num()


def apgd(objective: Objective, clean: Tensor, start: Tensor, ball: Ball, steps: int, draws: int = 1) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves from the best point when progress stalls."""
    x = before = best = start
    loss, done, gradient = with_gradient(objective, x, draws)
    best_loss = loss
    best_gradient = gradient
    loss_at_check = loss
    size = torch.full_like(loss, 2 * ball.epsilon)
    gains = torch.zeros_like(loss)
    halved = torch.ones_like(done)
    window = max(1, round(0.22 * steps))
    since = 0
    for step in range(steps):
        if done.all():
            break
        ahead = ball.project(clean, x + _each(size) * ball.steepest(gradient))
        inertia = _INERTIA if step else 0
        with_inertia = x + (1 - inertia) * (ahead - x) + inertia * (x - before)
        before = x
        x = ball.project(clean, with_inertia)
        new_loss, stop, gradient = with_gradient(objective, x, draws)
        better = ~done & (stop | (new_loss > best_loss))
        best = torch.where(_each(better), x, best)
        best_gradient = torch.where(_each(better), gradient, best_gradient)
        best_loss = torch.where(better, new_loss, best_loss)
        gains = gains + (new_loss > loss)
        loss = new_loss
        done = done | stop
        since = since + 1
        if since == window:
            halved = (gains < 0.75 * window) | (~halved & (best_loss <= loss_at_check))
            size = torch.where(halved, size / 2, size)
            loss = torch.where(halved, best_loss, loss)
            x = torch.where(_each(halved), best, x)
            gradient = torch.where(_each(halved), best_gradient, gradient)
            gains = torch.zeros_like(gains)
            loss_at_check = best_loss
            since = 0
            window = max(1, round(0.06 * steps), window - max(1, round(0.03 * steps)))
    return best.detach()


def momentum(objective: Objective, clean: Tensor, start: Tensor, ball: Ball, steps: int, draws: int = 1) -> Tensor:
    """PGD along a running sum of gradients (Dong et al., 2018), with a step that falls to zero.

    A map's peak jumps from spot to spot, which makes APGD zigzag. The sum lowers all the spots together.
    """
    x = start
    best = start
    heading = torch.zeros_like(start)
    best_loss = torch.full_like(x[:, 0, 0, 0], -math.inf)
    done = torch.zeros_like(x[:, 0, 0, 0], dtype=torch.bool)
    for step in range(steps + 1):
        loss, stop, gradient = with_gradient(objective, x, draws)
        better = ~done & (stop | (loss > best_loss))
        best = torch.where(_each(better), x, best)
        best_loss = torch.where(better, loss, best_loss)
        done = done | stop
        if done.all():
            break
        heading = _DECAY * heading + gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
        stride = (ball.epsilon * max(0.5, 2 / steps) * ball.steepest(heading)).clamp(-_LONGEST_STRIDE, _LONGEST_STRIDE)
        x = ball.project(clean, x + (1 - step / steps) * stride)
    return best


@torch.no_grad()
def square_search(objective: Objective, clean: Tensor, ball: Ball, queries: int) -> Tensor:
    """After Andriushchenko et al. (2020): paint ever smaller squares at the ball's edge, and keep those that help.

    It starts from the clean image, since the paper's stripes would themselves look like a defect.
    """
    best = clean
    (best_loss, done) = objective(clean)
    (height, width) = clean.shape[2:]
    for query in range(queries):
        if done.all():
            break
        side = max(1, round(min(height, width) * 0.5 * 0.1 ** (query / queries)))
        top, left = (int(torch.randint(length - side + 1, ())) for length in (height, width))
        strength = ball.epsilon / (1 if ball.norm == "linf" else side * math.sqrt(6))
        x = best.clone()
        square = (..., slice(top, top + side), slice(left, left + side))
        x[square] = clean[square] + strength * torch.randn_like(clean[:, :, :1, :1]).sign()
        x = ball.project(clean, x)
        loss, stop = objective(x)
        better = ~done & (stop | (loss > best_loss))
        best = torch.where(_each(better), x, best)
        best_loss = torch.where(better, loss, best_loss)
        done = done | stop
    return best


@torch.no_grad()
def rays(is_wrong: Callable[[Tensor, Tensor], Tensor], clean: Tensor, epsilon: float, queries: int) -> Tensor:
    """RayS (Chen and Gu, 2020), in L-infinity and from decisions alone. `is_wrong` takes images and their indices.

    Blocks of a sign pattern are flipped, from large to small, whenever that brings the decision's boundary nearer.
    """
    signs = torch.ones_like(clean).flatten(1)
    radius = torch.full((len(clean),), math.inf, device=clean.device)
    spent = torch.zeros_like(radius)

    def wrong_at(index: Tensor, pattern: Tensor, distance: Tensor) -> Tensor:
        spent[index] += 1
        return is_wrong((clean[index] + (distance[:, None] * pattern).view(-1, *clean.shape[1:])).clamp(0, 1), index)

    levels = int(math.log2(signs.shape[1])) + 1
    blocks = (block for level in count() for block in torch.arange(signs.shape[1]).tensor_split(2 ** (level % levels)))
    block = torch.arange(0)
    while len(index := ((radius > epsilon) & (spent < queries)).nonzero()[:, 0]):
        pattern = signs[index]
        high = radius[index].clamp(max=1)
        pattern[:, block] *= -1
        hit = wrong_at(index, pattern, high)
        block = next(blocks)
        index = index[hit]
        pattern = pattern[hit]
        high = high[hit]
        low = torch.zeros_like(high)
        while len(index) and (high - low > _RAY_TOLERANCE * high.clamp(min=epsilon)).any():
            middle = (low + high) / 2
            hit = wrong_at(index, pattern, middle)
            low = torch.where(hit, low, middle)
            high = torch.where(hit, middle, high)
        nearer = high < radius[index]
        signs[index[nearer]] = pattern[nearer]
        radius[index[nearer]] = high[nearer]
    return (clean + (radius.clamp(max=epsilon)[:, None] * signs).view_as(clean)).clamp(0, 1)
