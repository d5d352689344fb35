"""ONNX Runtime's arena. It never returns memory, so holes that a later tensor does not fit still count."""

from bisect import bisect_left, insort
from typing import NamedTuple

GRAIN = 256
_FIRST_REGION = 2**20
_MOST_UNUSED = 2**27


class Chunk(NamedTuple):
    size: int  # first, so that chunks sort by how well they fit
    region: int  # counted downwards, as addresses are: among equal chunks the newest region wins
    start: int


class Arena:
    """Best fit, in regions that double in size. Only what was ever handed out takes physical memory."""

    def __init__(self, first_region: int = _FIRST_REGION, most_unused: int = _MOST_UNUSED):
        self._most_unused = most_unused
        self.touched = 0
        self._reach: dict[int, int] = {}  # of each region
        self._free: list[Chunk] = []
        self._by_edge: dict[tuple[int, int], Chunk] = {}  # free chunks, by their start and by their end
        self._next_region = first_region

    def take(self, size: int) -> Chunk:
        size = max(-(-size // GRAIN), 1) * GRAIN
        if not self._free or self._free[-1].size < size:
            self._extend(size)
        room = self._free[bisect_left(self._free, (size,))]
        self._unlist(room)
        if room.size - size >= min(size, self._most_unused):  # otherwise the rest goes unused
            self._list(Chunk(room.size - size, room.region, room.start + size))
            room = room._replace(size=size)
        growth = max(room.start + size - self._reach[room.region], 0)
        self._reach[room.region] += growth
        self.touched += growth
        return room

    def give(self, chunk: Chunk) -> None:
        for edge in (chunk.start, chunk.start + chunk.size):
            if neighbour := self._by_edge.get((chunk.region, edge)):
                self._unlist(neighbour)
                chunk = Chunk(chunk.size + neighbour.size, chunk.region, min(chunk.start, neighbour.start))
        self._list(chunk)

    def _extend(self, size: int) -> None:
        region = max(self._next_region, 1 << (size - 1).bit_length())
        self._next_region = region if region > self._next_region else 2 * region
        self._list(Chunk(region, -len(self._reach), 0))
        self._reach[-len(self._reach)] = 0

    def _list(self, chunk: Chunk) -> None:
        insort(self._free, chunk)
        self._by_edge[chunk.region, chunk.start] = self._by_edge[chunk.region, chunk.start + chunk.size] = chunk

    def _unlist(self, chunk: Chunk) -> None:
        del self._free[bisect_left(self._free, chunk)]
        del self._by_edge[chunk.region, chunk.start], self._by_edge[chunk.region, chunk.start + chunk.size]
