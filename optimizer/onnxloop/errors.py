"""The error that users see."""


class OnnxloopError(Exception):
    """Something that the user can fix; the message is one line that names the cause."""


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """Another library's message, cut to fit into one of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"
