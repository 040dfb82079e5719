"""`Template.locate` and `Pose` in torch. A pose is (x, y, turn) on the last axis."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.core.errors import require
from fedrobust.data import part
from fedrobust.data.ignore import BLANK
from fedrobust.features.spec import Size

_LUMA = np.array([19595, 38470, 7471]) / 2**16  # Pillow's


def _buffer(values: object) -> Tensor:
    return nn.Buffer(torch.tensor(np.array(values, np.float32)))


def _turned(across: Tensor, down: Tensor, turn: Tensor) -> Tensor:
    return torch.stack([turn.cos() * across - turn.sin() * down, turn.sin() * across + turn.cos() * down], -1)


def _placed(offsets: Tensor, poses: Tensor) -> Tensor:
    """`[n, poses, points, 2]`, from `[2, points]` and `[n, poses, 3]`."""
    return poses[:, :, None, :2] + _turned(offsets[0], offsets[1], poses[:, :, 2:])


def _sampled(pictures: Tensor, points: Tensor, extent: Tensor) -> Tensor:
    """The values at those points of pictures that cover that width and height."""
    return functional.grid_sample(pictures, 2 * points / extent - 1, padding_mode="border", align_corners=False)


def _is_within(points: Tensor, extent: Tensor) -> Tensor:
    return ((points >= 0) & (points < extent)).all(-1)


class _Level(nn.Module):
    def __init__(self, level: part.Level, frame_size: Size) -> None:
        super().__init__()
        self.extent = _buffer(np.array(frame_size) // level.step * level.step)
        self.offsets = _buffer(level.offsets)
        self.centred = _buffer(level.values)
        self.update = _buffer(level.update)
        self.most_update = _buffer(level.most_update)
        self.least_length = level.least_length

    def seen(self, levels: Tensor, poses: Tensor) -> Tensor:
        found = _sampled(levels, _placed(self.offsets, poses), self.extent)[:, 0]
        centred = found - found.mean(2, keepdim=True)
        return centred / centred.square().sum(2, keepdim=True).sqrt().clamp(min=self.least_length)

    def refined(self, levels: Tensor, poses: Tensor) -> Tensor:
        for _ in range(part.ITERATIONS):
            errors = (self.seen(levels, poses) - self.centred) @ self.update
            errors = errors.minimum(self.most_update).maximum(-self.most_update)
            turns = poses[:, :, 2] - errors[:, :, 2]
            centres = poses[:, :, :2] - _turned(errors[:, :, 0], errors[:, :, 1], turns)
            poses = torch.cat([centres, turns[:, :, None]], 2)
        return poses


class PartFinder(nn.Module):
    """From grey levels `[n, 3, height, width]` to poses `[n, 3]`, and whether each frame shows one whole part."""

    def __init__(self, template: part.Template, frame_size: Size) -> None:
        super().__init__()
        misfit = template.misfit(frame_size)
        require(not misfit, f"the frame {misfit}")
        coarse, fine = template.levels
        self.step = fine.step
        self.coarse = _Level(coarse, frame_size)
        self.fine = _Level(fine, frame_size)
        self.luma = _buffer(_LUMA[:, None, None])
        self.kernels = _buffer(template.kernels.values[:, None])
        self.masks = _buffer(template.kernels.masks[:, None])
        self.turns = _buffer(part.TURNS)
        self.watched_offsets = _buffer(template.watched_offsets)
        rows, columns = np.indices((frame_size[1] // coarse.step, frame_size[0] // coarse.step)).reshape(2, -1)
        self.centres = _buffer((np.stack([columns, rows], 1) + 0.5) * coarse.step)
        self.frame_size = _buffer(frame_size)
        self.size = _buffer(template.size)
        self.frame_across, self.frame_down = (_buffer(np.arange(side) + 0.5) for side in frame_size)
        self.part_across, self.part_down = (_buffer(np.arange(side) + 0.5 - side / 2) for side in template.size)

    def _likeness(self, coarse: Tensor) -> Tensor:
        """`[n, turns, centres]`."""
        padded = functional.pad(coarse - BLANK, (self.masks.shape[2] // 2,) * 4, "replicate")
        counts = self.masks.sum((2, 3), keepdim=True)[:, 0]
        sums, squares = (functional.conv2d(levels, self.masks) for levels in (padded, padded.square()))
        squared_lengths = (squares - sums.square() / counts).clamp(min=self.coarse.least_length**2)
        return (functional.conv2d(padded, self.kernels) / squared_lengths.sqrt()).flatten(2)

    def _candidates(self, likeness: Tensor, coarse: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
        """The best few poses `[n, candidates, 3]`, and their correlations with the template."""
        by_turn = likeness.amax(2) - part.TURN_PENALTY * self.turns.abs()
        is_peak = (by_turn >= by_turn.roll(1, 1)) & (by_turn >= by_turn.roll(-1, 1))
        chosen = (by_turn + 2 * is_peak.float()).topk(part.CANDIDATES).indices
        poses = torch.cat([self.centres[likeness.argmax(2).gather(1, chosen)], self.turns[chosen][:, :, None]], 2)
        poses = self.fine.refined(fine, self.coarse.refined(coarse, poses))
        return poses, (self.fine.seen(fine, poses) * self.fine.centred).sum(2)

    def _are_whole(self, poses: Tensor) -> Tensor:
        inside = _is_within(_placed(self.watched_offsets, poses), self.frame_size).float().mean(2)
        return 1 - inside <= part.MOST_OUTSIDE

    def _covers(self, pose: Tensor, points: Tensor) -> Tensor:
        """Whether the points `[n, k, m, 2]` lie in the crops of the parts with the poses `[n, 1, 3]`."""
        away = points - pose[:, :, None, :2]
        return _is_within(_turned(away[..., 0], away[..., 1], -pose[:, :, 2:]) + self.size / 2, self.size)

    def forward(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        grey = ((levels * self.luma).sum(1, keepdim=True) + 0.5).floor()
        fine = (functional.avg_pool2d(grey, self.step) + 0.5).floor()
        coarse = functional.avg_pool2d(fine, part.COARSER)
        likeness = self._likeness(coarse)

        poses, fits = self._candidates(likeness, coarse, fine)
        best = (fits - part.TURN_PENALTY * poses[:, :, 2].abs()).argmax(1, keepdim=True)
        pose = poses.gather(1, best[:, :, None].expand(-1, 1, 3))
        is_found = (fits.gather(1, best) >= part.LEAST_LIKENESS) & self._are_whole(pose)

        elsewhere = torch.where(self._covers(pose, self.centres[None, None]), -1.0, likeness)
        others, other_fits = self._candidates(elsewhere, coarse, fine)
        overlap = self._covers(pose, _placed(self.watched_offsets, others)).float().mean(2)
        are_parts = (other_fits >= part.LEAST_LIKENESS) & self._are_whole(others) & (overlap <= part.MOST_OVERLAP)
        return pose[:, 0], is_found[:, 0] & (are_parts.float().amax(1) == 0)

    def cut_out(self, levels: Tensor, poses: Tensor) -> Tensor:
        poses = poses[:, None, None]
        points = poses[..., :2] + _turned(self.part_across, self.part_down[:, None], poses[..., 2])
        is_in_frame = _is_within(points, self.frame_size)[:, None]
        return torch.where(is_in_frame, _sampled(levels, points, self.frame_size), float(BLANK))

    def map_in_frame(self, heat: Tensor, poses: Tensor) -> Tensor:
        x, y, turn = poses[:, None, None].unbind(3)
        points = _turned(self.frame_across - x, self.frame_down[:, None] - y, -turn) + self.size / 2
        return _sampled(heat[:, None], points, self.size)[:, 0] * _is_within(points, self.size)
