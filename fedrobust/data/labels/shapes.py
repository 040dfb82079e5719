"""The shapes that every label format is read into, and how they are drawn.

Coordinates are pixels from the top left corner of the image, so the first pixel spans 0 to 1.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from pydantic import Field

from fedrobust.core.errors import require
from fedrobust.data.decoding import check_size

Coordinate = Annotated[float, Field(ge=-1e5, le=1e6)]
Size = tuple[int, int]  # width and height

BACKGROUND = ("_background_", "__ignore__", "background")  # classes that erase what lies under them

# Lines and points have no area of their own, so they get the one that LabelMe gives them.
POINT_RADIUS = 5
_LINE_WIDTH = 10
_ELLIPSE_CORNERS = 64

# What the labels of one image may cost to draw.
MOST_SHAPES = 10_000
MOST_POINTS = 200_000
_MOST_OUTLINE = 2_000_000  # pixels of length
_MOST_PAINTED = 5_000_000_000  # pixels of area


@dataclass(frozen=True, eq=False)
class Shape:
    """A marked area, with its class. `points` is `[n, 2]`, and its bounding box holds the shape."""

    class_name: str
    points: np.ndarray

    def draw(self, canvas: Image.Image, ink: int) -> None:
        raise NotImplementedError


class Polygon(Shape):
    """The pixels inside an outline, as COCO counts them. One that is thinner than a pixel is still marked."""

    def draw(self, canvas: Image.Image, ink: int) -> None:
        from pycocotools import mask as coco_masks

        start = np.floor(self.points.min(0)).clip(0, canvas.size).astype(int)
        end = np.ceil(self.points.max(0)).clip(0, canvas.size).astype(int)
        width, height = (end - start).tolist()
        if is_flat(self.points) or not width or not height:
            return
        outline = (self.points - start).ravel().tolist()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy
            inside = coco_masks.decode(coco_masks.frPyObjects([outline], height, width))[..., 0] > 0
        if inside.any():
            canvas.paste(ink, tuple(start.tolist()), Image.fromarray(inside))
        else:
            ImageDraw.Draw(canvas).polygon(self.points.ravel().tolist(), ink, ink)


class PixelPolygon(Shape):
    """A polygon whose points name pixels, and which includes its edge, as LabelMe draws it."""

    def draw(self, canvas: Image.Image, ink: int) -> None:
        ImageDraw.Draw(canvas).polygon(self.points.ravel().tolist(), ink, ink)


class Disc(Shape):
    """A filled circle, between two opposite corners of its box."""

    def draw(self, canvas: Image.Image, ink: int) -> None:
        ImageDraw.Draw(canvas).ellipse(self.points.ravel().tolist(), ink)


class Line(Shape):
    """An open line through the points."""

    def draw(self, canvas: Image.Image, ink: int) -> None:
        ImageDraw.Draw(canvas).line(self.points.ravel().tolist(), ink, _LINE_WIDTH)


class Dots(Shape):
    """A small disc on each point."""

    def draw(self, canvas: Image.Image, ink: int) -> None:
        pen = ImageDraw.Draw(canvas)
        for point in self.points.tolist():
            pen.circle(point, POINT_RADIUS, ink)


@dataclass(frozen=True, eq=False)
class Bitmap(Shape):
    """A painted mask, between two opposite corners. `unpack` gives its `[height, width]` booleans when it is drawn."""

    unpack: Callable[[], np.ndarray]

    def draw(self, canvas: Image.Image, ink: int) -> None:
        left, top = self.points.min(0)
        canvas.paste(ink, (int(left), int(top)), Image.fromarray(self.unpack()))


def is_flat(points: np.ndarray) -> bool:
    """Whether the points lie on one line, and so enclose nothing."""
    if len(points) < 3:
        return True
    offsets = points - points[0]
    x, y = offsets[np.abs(offsets).sum(1).argmax()]
    return bool(np.abs(offsets @ (y, -x)).max() < 1e-9)


def box_corners(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """`[4, 2]`: the corners of an upright box."""
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def turned(points: np.ndarray, degrees: float, pivot: ArrayLike | None = None) -> np.ndarray:
    """The points turned clockwise on the screen, about the pivot or else about their mean."""
    if not degrees:
        return points
    centre = points.mean(0) if pivot is None else np.asarray(pivot)
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    return (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre


def ellipse_outline(centre: tuple[float, float], radii: tuple[float, float], degrees: float) -> np.ndarray:
    """`[n, 2]`: points round an ellipse that is turned clockwise about its centre."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return turned(circle * radii + centre, degrees, centre)


def _check_drawable(shapes: Sequence[Shape], width: int, height: int) -> None:
    """Refuse labels that would take long to draw."""
    check_size(width, height)
    require(len(shapes) <= MOST_SHAPES, f"an image is over the limit of {MOST_SHAPES:,} shapes")
    point_count = sum(len(shape.points) for shape in shapes)
    require(point_count <= MOST_POINTS, f"an image is over the limit of {MOST_POINTS:,} points")
    reach = max(width, height)
    length = 0.0
    painted = 0.0
    for shape in shapes:
        points = shape.points
        require(
            points.min() >= -reach and (points <= (width + reach, height + reach)).all(),
            f"a shape has a point far outside its image of {width} x {height}",
        )
        painted += np.ptp(points, axis=0).prod()
        if not isinstance(shape, Bitmap):
            length += np.abs(points - np.roll(points, 1, 0)).max(1).sum()
    require(length <= _MOST_OUTLINE, f"an image's outlines are over the limit of {_MOST_OUTLINE:,} pixels in length")
    require(painted <= _MOST_PAINTED, f"an image's shapes are over the limit of {_MOST_PAINTED:,} pixels in area")


def draw_mask(shapes: Sequence[Shape], size: Size) -> np.ndarray:
    """`[height, width]` booleans: the shapes, drawn in their order."""
    _check_drawable(shapes, *size)
    canvas = Image.new("1", size)
    for shape in shapes:
        shape.draw(canvas, int(shape.class_name not in BACKGROUND))
    return np.asarray(canvas)
