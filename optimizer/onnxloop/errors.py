"""The errors that users see."""

from typing import Any


class OnnxloopError(Exception):
    """Something that the user can fix; the message is one line that names the cause."""


class RejectedError(OnnxloopError):
    """The check failed or a gate was missed, so no model was written. `result` is the `Result` that says why."""

    result: Any


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """Another library's message, cut to fit into one of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"


def printable(text: str) -> str:
    """Control characters in a name are spelled out, so that they cannot act on a terminal or break a page."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
