"""The command line: parses options, calls the API and shows its results."""

import atexit
import gc
import io
import os
import signal
import sys

from onnxloop.errors import OnnxloopError, printable

_STOPS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}


def complain(message: object) -> None:
    print(f"onnxloop: {printable(str(message))}", file=sys.stderr)


def main() -> None:
    received: list[signal.Signals] = []

    def stop(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that its encoding lacks is spelled out, as on stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin as NumPy loads
    gc.set_threshold(50_000)  # graphs are many small objects that stay alive
    atexit.register(gc.freeze)  # a last collection would only delay the exit
    earlier = {number: signal.signal(number, stop) for number in _STOPS}
    try:
        from onnxloop.cli.commands import app

        app(prog_name="onnxloop")
    except OnnxloopError as error:
        complain(error)
        sys.exit(1)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received:  # whatever typer or a half-imported library has made of the interrupt
            complain(_STOPS[received[0]])
            sys.exit(128 + received[0])
