"""A framework's operator translations by name, and the errors that name the node at fault."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.ops.table import UnknownError

Translation = TypeVar("Translation", bound=Callable[..., Any])

# What Python raises when a file's node lacks an operand or an attribute, or has one of the wrong kind or size.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Table(dict[str, Callable[..., Any]]):
    def __init__(self, framework: str):
        super().__init__()
        self.framework = framework

    def register(self, *ops: str) -> Callable[[Translation], Translation]:
        def add(translation: Translation) -> Translation:
            self.update(dict.fromkeys(ops, translation))
            return translation

        return add

    def require(self, nodes: Iterable[tuple[str, str]]) -> None:
        """Refuse all the unsupported ones among (op, node name) at once."""
        missing: dict[str, str] = {}
        for op, name in nodes:
            if op not in self:
                missing.setdefault(op, name)
        if missing:
            listed = ", ".join(f"{op} (node {name!r})" for op, name in sorted(missing.items()))
            raise OnnxloopError(f"unsupported {self.framework} operators: {' '.join(listed.split())}")


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn a refusal (UnknownError) or a malformed input into one line about `subject`, such as "Conv2D 'conv1'"."""
    try:
        yield
    except UnknownError as error:
        raise OnnxloopError(one_line(f"cannot convert {subject}: {error}")) from error
    except _MALFORMED as error:
        raise OnnxloopError(one_line(f"{subject} is malformed ({type(error).__name__}: {error})")) from error
