"""While one thread captures a CUDA graph, CUDA forbids every other to allocate or to wait for the device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A readers-writer lock. A capture that waits keeps new calls out, so it is not starved."""

    def __init__(self) -> None:
        self._entrance, self._left = threading.Lock(), threading.Condition()
        self._inside = 0

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield


TURNS = Turns()  # for the whole process, as the ban is
