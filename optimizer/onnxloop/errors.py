"""The error that users see."""


class OnnxloopError(Exception):
    """Something that the user can fix; the message is one line that names the cause."""
