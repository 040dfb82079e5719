"""Unpacks the run lengths in which Label Studio keeps a brush mask.

The stream of bits starts with the number of values, their width and four widths for the length of a run. Each run then
says whether it repeats one value, which of those widths its length has, its length, and its values. The values are the
mask's pixels in RGBA.
"""

import numpy as np

from fedrobust.core.errors import require
from fedrobust.data.labels.shapes import Size

_CHANNELS = 4
_VALUE_BITS = 8
_UNFILLED = "the run lengths of a brush mask do not fill its image"


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def take(self, count: int) -> int:
        """The next bits as a number, the highest first."""
        end = self._position + count
        require(end <= 8 * len(self._content), _UNFILLED)
        covering = int.from_bytes(self._content[self._position // 8 : (end + 7) // 8])
        self._position = end
        return (covering >> (-end % 8)) & ((1 << count) - 1)


def unpack_brush(content: bytes, size: Size) -> np.ndarray:
    """`[height, width]` booleans: where the brush is more than half as opaque as at its most."""
    width, height = size
    bits = _BitReader(content)
    total = bits.take(32)
    require(total == _CHANNELS * width * height, "a brush mask has another size than its image")
    require(bits.take(5) + 1 == _VALUE_BITS, "a brush mask does not hold bytes")
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < total:
        is_repeated = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        if is_repeated:
            values += bits.take(_VALUE_BITS).to_bytes() * length
        else:
            values += bits.take(_VALUE_BITS * length).to_bytes(length)
    require(len(values) == total, _UNFILLED)
    alpha = np.frombuffer(values, np.uint8).reshape(height, width, _CHANNELS)[..., -1]
    return alpha > alpha.max() // 2
