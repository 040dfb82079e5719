"""Finds a part that shifts and turns within the frame, by its likeness to a template: a crop of one good photo.

A coarse search tries every place and turn by normalised cross-correlation. The best few are then refined by the
inverse compositional form of Lucas and Kanade's method (Baker and Matthews, 2004). Stored models rely on the views
that this gives, so a change takes a new format version.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # loads `ndimage` and `fft` at their first use, which only a model with a template makes
from PIL import Image

from fedrobust.core.errors import require
from fedrobust.data.ignore import BLANK, at_size

TURNS = np.linspace(-math.pi, math.pi, 36, endpoint=False)
TURN_PENALTY = 0.02 / math.pi  # of the likeness, so that a round part is taken as it lies
CANDIDATES = 6
ITERATIONS = 5
COARSER = 3  # times the step of the fine level
LEAST_LIKENESS = 0.6
MOST_OVERLAP = 0.25  # of a second part's watched pixels, with the first one's crop
MOST_OUTSIDE = 0.005  # of the watched pixels
_FINE_SIDE = 96
_LEAST_SIDE = 32  # pixels
_MOST_FRAMES = 200  # the frame's area, in templates
_LEAST_CONTRAST = 1 / 3  # of the template's
_LEAST_SPREAD = 3.0  # grey levels
_OUTLINE = 0.04  # of the template's side: how far into the ignored pixels it is matched
_DAMPING = 1e-3

Size = tuple[int, int]


class Pose(NamedTuple):
    """Where a template of that `size` lies in a frame: its centre in pixels, and its clockwise turn in radians.

    Attributes:
        error: Why the frame cannot be judged, if it cannot. The rest is then only the best guess.
    """

    x: float
    y: float
    turn: float
    size: Size
    error: str = ""

    @property
    def to_frame(self) -> np.ndarray:
        """`[3, 3]`: takes a point (x, y, 1) of the template to the frame."""
        cos = math.cos(self.turn)
        sin = math.sin(self.turn)
        placed = np.array([[cos, -sin, self.x], [sin, cos, self.y], [0, 0, 1]])
        return np.asarray(placed @ [[1, 0, -self.size[0] / 2], [0, 1, -self.size[1] / 2], [0, 0, 1]])

    def cut_out(self, frame: Image.Image) -> Image.Image:
        """The part, upright and at the camera's own resolution."""
        return _transformed(frame, self.size, self.to_frame, (BLANK,) * 3)

    def mask_on_part(self, mask: np.ndarray) -> np.ndarray:
        return np.asarray(_transformed(Image.fromarray(mask).convert("F"), self.size, self.to_frame, 0)) > 0

    def map_in_frame(self, heat: np.ndarray, frame_size: Size) -> np.ndarray:
        """A map of the cut-out part in the frame's own pixels. It is 0 around the part."""
        return np.array(_transformed(Image.fromarray(heat), frame_size, np.linalg.inv(self.to_frame), 0))


def _transformed(image: Image.Image, size: Size, to_source: np.ndarray, fill: tuple[int, ...] | int) -> Image.Image:
    coefficients = to_source[:2].ravel().tolist()
    return image.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor=fill)


def _shrunk(grey: Image.Image, step: int) -> Image.Image:
    return grey.reduce(step, (0, 0, grey.width // step * step, grey.height // step * step))


def _placed(offsets: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """`[2, poses, n]`: the x and y in the frame of the points that lie `[2, n]` from the template's centre."""
    x, y, turn = poses.T[:, :, None]
    across, down = offsets
    return np.stack([x + np.cos(turn) * across - np.sin(turn) * down, y + np.sin(turn) * across + np.cos(turn) * down])


def _sampled(levels: np.ndarray, points: np.ndarray, step: int) -> np.ndarray:
    """The values of a picture that was shrunk by `step`, at those points of the whole one."""
    return np.asarray(scipy.ndimage.map_coordinates(levels, points[::-1] / step - 0.5, order=1, mode="nearest"))


@dataclass(frozen=True, eq=False)
class Level:
    """The template, shrunk by `step`.

    Attributes:
        offsets: `[2, n]`, in the frame's pixels: where its matched points lie from its centre.
        values: `[n]`, their grey levels, less their mean and at length 1.
        least_length: That of the faintest centred values that can be a part.
        update: `[n, 3]`: takes a difference from the `values` to the error of a pose.
        most_update: `[3]`: how far one iteration may move and turn a pose.
    """

    step: int
    offsets: np.ndarray
    values: np.ndarray
    least_length: float
    update: np.ndarray
    most_update: np.ndarray

    @classmethod
    def of(cls, levels: np.ndarray, matched: np.ndarray, step: int, size: Size) -> "Level":
        rows, columns = np.nonzero(matched)
        across = (columns + 0.5) * step - size[0] / 2
        down = (rows + 0.5) * step - size[1] / 2
        centred = levels[matched] - levels[matched].mean()
        length = max(float(np.linalg.norm(centred)), _LEAST_SPREAD)
        slope_down, slope_across = (slope[matched] / length for slope in np.gradient(levels))
        radius = math.hypot(*size) / 2
        slopes = np.stack([slope_across, slope_down, (slope_down * across - slope_across * down) / radius], 1)
        curvature = slopes.T @ slopes
        units = np.array([step, step, step / radius])
        update = slopes @ np.linalg.pinv(curvature + _DAMPING * np.trace(curvature) * np.eye(3)) * units
        return cls(step, np.stack([across, down]), centred / length, _LEAST_CONTRAST * length, update, 2 * units)

    def seen(self, levels: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """`[poses, n]`: what the frame has in place of the `values`."""
        found = _sampled(levels, _placed(self.offsets, poses), self.step)
        centred = found - found.mean(1, keepdims=True)
        return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(self.least_length))

    def refined(self, levels: np.ndarray, poses: np.ndarray) -> np.ndarray:
        for _ in range(ITERATIONS):
            errors = ((self.seen(levels, poses) - self.values) @ self.update).clip(-self.most_update, self.most_update)
            turns = poses[:, 2] - errors[:, 2]
            across = np.cos(turns) * errors[:, 0] - np.sin(turns) * errors[:, 1]
            down = np.sin(turns) * errors[:, 0] + np.cos(turns) * errors[:, 1]
            poses = np.column_stack([poses[:, 0] - across, poses[:, 1] - down, turns])
        return poses


class Kernels(NamedTuple):
    """`[turns, side, side]`: the coarse template at each of the `TURNS`, centred and at length 1, and its mask."""

    values: np.ndarray
    masks: np.ndarray


class Candidates(NamedTuple):
    """Some `[n, 3]` poses, their correlations with the template, and where its watched points `[2, n, m]` then lie."""

    poses: np.ndarray
    fits: np.ndarray
    points: np.ndarray

    def are_whole(self, frame_size: Size) -> np.ndarray:
        is_outside = (self.points < 0) | (self.points > np.reshape(frame_size, (2, 1, 1)))
        return np.asarray(is_outside.any(0).mean(1) <= MOST_OUTSIDE)


@dataclass(frozen=True, eq=False)
class Template:
    """A crop `[height, width, 3]` of a good photo around its part, and the ignore mask that is drawn on that crop."""

    pixels: np.ndarray
    ignore: np.ndarray | None = None

    def __post_init__(self) -> None:
        require(self.pixels.dtype == np.uint8 and self.pixels.shape[2:] == (3,), "its template is no picture")
        require(min(self.size) >= _LEAST_SIDE, f"a template needs at least {_LEAST_SIDE} pixels each way")
        levels = self._shrunk_levels(Image.fromarray(self.pixels))[0]
        matched = self._matched(levels.shape)
        require(
            matched.any() and levels[matched].std() >= _LEAST_SPREAD,
            "a template must show the part's outline or pattern, and this one is plain",
        )

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def step(self) -> int:
        """That of the fine level. A long, thin part keeps some rows."""
        return max(1, round(min(max(self.size), 4 * min(self.size)) / _FINE_SIDE))

    def _shrunk_levels(self, picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """The picture's grey levels, coarse and fine."""
        fine = _shrunk(picture.convert("L"), self.step).convert("F")
        return np.asarray(_shrunk(fine, COARSER), float), np.asarray(fine, float)

    def _watched(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.ones(shape, bool) if self.ignore is None else ~at_size(self.ignore, (shape[1], shape[0]))

    def _matched(self, shape: tuple[int, ...]) -> np.ndarray:
        """The watched points and a rim of the ignored ones, as a plain part is known by its outline."""
        rim = math.ceil(_OUTLINE * max(shape))
        return np.asarray(scipy.ndimage.binary_dilation(self._watched(shape), iterations=rim))

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """The coarse one, and the fine one."""
        both = zip(self._shrunk_levels(Image.fromarray(self.pixels)), (COARSER * self.step, self.step), strict=True)
        return tuple(Level.of(levels, self._matched(levels.shape), step, self.size) for levels, step in both)

    @cached_property
    def watched_offsets(self) -> np.ndarray:
        """`[2, n]`: points all over what is not ignored, from the template's centre."""
        width, height = self.size
        rows, columns = np.nonzero(self._watched((height // self.step, width // self.step)))
        return np.stack([(columns + 0.5) * self.step - width / 2, (rows + 0.5) * self.step - height / 2])

    @cached_property
    def kernels(self) -> Kernels:
        levels = self._shrunk_levels(Image.fromarray(self.pixels))[0]
        step = COARSER * self.step
        reach = math.ceil(math.hypot(*self.size) / 2 / step)
        down, across = step * np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        turned_back = np.array([[self.size[0] / 2, self.size[1] / 2, -turn] for turn in TURNS])
        points = _placed(np.stack([across, down]), turned_back)
        masks = _sampled(np.pad(self._matched(levels.shape).astype(float), 1), points + step, step)
        values = _sampled(levels, points, step)
        centred = values - (values * masks).sum(1, keepdims=True) / masks.sum(1, keepdims=True)
        lengths = np.sqrt((masks * centred**2).sum(1, keepdims=True)).clip(_LEAST_SPREAD)
        shape = (len(TURNS), 2 * reach + 1, 2 * reach + 1)
        return Kernels(*(each.reshape(shape).astype(np.float32) for each in (masks * centred / lengths, masks)))

    def misfit(self, frame_size: Size) -> str:
        """Why the part cannot be sought in a frame of that size, if it cannot."""
        sizes = "is {} x {}, and the template is {} x {}".format(*frame_size, *self.size)
        if math.prod(frame_size) > _MOST_FRAMES * math.prod(self.size):
            return f"{sizes}, which is less than 1/{_MOST_FRAMES} of it"
        if any(frame < part / 2 for frame, part in zip(sorted(frame_size), sorted(self.size), strict=True)):
            return f"{sizes}, which is far larger; crop the template from a photo, and do not resize it"
        return ""

    def _likeness(self, coarse: np.ndarray) -> np.ndarray:
        """`[turns, h, w]`: the correlation with the template, were its centre at each point."""
        side = self.kernels.masks.shape[1]
        padded = np.pad(coarse - BLANK, side // 2, "edge").astype(np.float32)
        shape = [scipy.fft.next_fast_len(length, real=True) for length in padded.shape]
        values, masks = (scipy.fft.rfft2(kernel, shape).conj() for kernel in self.kernels)

        def correlated(levels: np.ndarray, spectra: np.ndarray) -> np.ndarray:
            whole = scipy.fft.irfft2(scipy.fft.rfft2(levels, shape) * spectra, shape)
            return np.asarray(whole[:, : coarse.shape[0], : coarse.shape[1]])

        counts = self.kernels.masks.sum((1, 2), keepdims=True)
        squared_lengths = correlated(padded**2, masks) - correlated(padded, masks) ** 2 / counts
        return np.asarray(correlated(padded, values) / np.sqrt(squared_lengths.clip(self.levels[0].least_length ** 2)))

    def _candidates(
        self, likeness: np.ndarray, centres: np.ndarray, coarse: np.ndarray, fine: np.ndarray
    ) -> Candidates:
        """The best few places of `likeness` `[turns, centres]`, each at another turn, and refined."""
        coarse_level, fine_level = self.levels
        by_turn = likeness.max(1) - TURN_PENALTY * np.abs(TURNS)
        is_peak = (by_turn >= np.roll(by_turn, 1)) & (by_turn >= np.roll(by_turn, -1))
        chosen = np.argsort(-(by_turn + 2 * is_peak), kind="stable")[:CANDIDATES]
        poses = np.column_stack([centres[:, likeness[chosen].argmax(1)].T, TURNS[chosen]])
        poses = fine_level.refined(fine, coarse_level.refined(coarse, poses))
        return Candidates(poses, fine_level.seen(fine, poses) @ fine_level.values, _placed(self.watched_offsets, poses))

    def _covers(self, pose: np.ndarray, points: np.ndarray) -> np.ndarray:
        """For each of the frame's points `[2, ...]`, whether it lies in the crop of a part with that pose."""
        x, y, turn = pose
        across, down = _placed(points.reshape(2, -1) - [[x], [y]], np.array([[0, 0, -turn]]))
        is_within = (2 * np.abs(across) <= self.size[0]) & (2 * np.abs(down) <= self.size[1])
        return np.asarray(is_within.reshape(points.shape[1:]))

    def locate(self, frame: Image.Image) -> Pose:
        misfit = self.misfit(frame.size)
        if misfit:
            return Pose(frame.width / 2, frame.height / 2, 0, self.size, misfit)
        coarse, fine = self._shrunk_levels(frame)
        likeness = self._likeness(coarse).reshape(len(TURNS), -1)
        centres = (np.indices(coarse.shape)[::-1].reshape(2, -1) + 0.5) * self.levels[0].step

        first = self._candidates(likeness, centres, coarse, fine)
        best = int((first.fits - TURN_PENALTY * np.abs(first.poses[:, 2])).argmax())
        pose = first.poses[best]
        second = self._candidates(np.where(self._covers(pose, centres), -1, likeness), centres, coarse, fine)
        are_apart = self._covers(pose, second.points).mean(1) <= MOST_OVERLAP

        error = ""
        if first.fits[best] < LEAST_LIKENESS:
            error = "shows no part that is like the template"
        elif not first.are_whole(frame.size)[best]:
            error = "does not show the whole part"
        elif ((second.fits >= LEAST_LIKENESS) & second.are_whole(frame.size) & are_apart).any():
            error = "shows more than one part"
        x, y, turn = pose.tolist()
        return Pose(x, y, turn, self.size, error)
