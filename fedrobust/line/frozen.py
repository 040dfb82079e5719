"""Notices a camera that sends the same picture again, for parts that it has not seen."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

REMEMBERED = 4  # frames, so that a camera which cycles through its buffers is noticed too
_RETRIES = 2  # a controller may ask again about one part


class Sighting(NamedTuple):
    digests: frozenset[str]  # of the frame's bytes and of its pixels
    serial: str  # names the part, where the caller has
    repeats: int = 0


class FrozenCamera:
    """A sensor's noise makes any two exposures differ, so equal pixels are one exposure."""

    def __init__(self, earlier: Iterable[tuple[str, str]] = ()) -> None:
        """`earlier` has the hash and the source of each file that came before this process, the oldest first."""
        self._latest = deque[Sighting](maxlen=REMEMBERED)
        for sha256, source in earlier:
            self.is_stale(frozenset([sha256]), source)

    def is_stale(self, digests: frozenset[str], serial: str) -> bool:
        """Takes note of a frame. True if its picture was just sent for another part, or more often than a retry."""
        same = [seen for seen in self._latest if seen.digests & digests]
        repeats = same[-1].repeats + 1 if same else 0
        if serial and any(seen.serial not in ("", serial) for seen in same):
            repeats = max(repeats, _RETRIES + 1)
        self._latest.append(Sighting(digests, serial, repeats))
        return repeats > _RETRIES
