"""The child process: answers pickled requests on its standard input until that closes."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any, BinaryIO

from onnxloop.runtime.session import Feed, Program, open_session, race


class Sessions:
    def __init__(self) -> None:
        self._open: dict[Program, Callable[[Feed], list[Any]]] = {}
        self._most_reply_bytes = sys.maxsize

    def load(self, program: Program) -> None:
        if program.replay:
            from onnxloop.runtime.engine import Engine  # the parent imports this module, and has no use for it

            engine = Engine(lambda replay: open_session(replace(program, replay=replay)), program.device, replay=True)
            self._open[program] = partial(engine.run, resident={})
        else:
            self._open[program] = partial(open_session(program).run, None)

    def limit(self, memory: int, reply: int) -> None:
        """Bytes beyond which a request fails, so that a model that asks for a vast tensor takes nothing else down."""
        self._most_reply_bytes = reply
        if sys.platform == "linux":  # elsewhere this limit leaves out mapped memory
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (memory if soft < 0 else min(memory, soft), hard))

    def unload(self, program: Program) -> None:
        del self._open[program]

    def run(self, program: Program, feed: Feed) -> tuple[list[Any], float]:
        start = time.perf_counter()
        outputs, seconds = self._open[program](feed), time.perf_counter() - start
        if (size := size_of(outputs)) > self._most_reply_bytes:
            raise MemoryError(f"its outputs take {size >> 20} MiB, which is more than the check compares")
        return outputs, seconds

    def race(self, programs: list[Program], feed: Feed, seconds: float) -> list[float]:
        return race([partial(self._open[program], feed) for program in programs], seconds)


def size_of(value: Any) -> int:
    """The bytes of the arrays in a value or a list of values."""
    return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def forward_messages(stream: BinaryIO, messages: SimpleQueue[Any]) -> None:
    """Unpickle from `stream` until it ends."""
    try:
        while True:
            messages.put(pickle.load(stream))
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return


def _listen(requests: SimpleQueue[Any]) -> None:
    forward_messages(sys.stdin.buffer, requests)
    os._exit(0)  # the parent is gone, and the main thread may be in a loop that never ends


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not reach the replies
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some probes abort ONNX Runtime
    import_module("onnxruntime")  # now, while the parent is busy with other work
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    sessions = Sessions()
    while True:
        method, arguments = requests.get()
        try:
            reply = pickle.dumps((getattr(sessions, method)(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, str(error) or type(error).__name__))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
