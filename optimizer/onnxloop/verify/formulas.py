"""Dimensions whose name is arithmetic on other names, such as `past_sequence_length + sequence_length`."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

LONGEST_TEXT = 200
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Formula:
    """Only ever a guess at sizes that fit. The text is parsed, and never run."""

    tree: ast.expr

    @classmethod
    def parse(cls, text: str) -> "Formula | None":
        try:
            tree = ast.parse(text.strip(), mode="eval").body if len(text) <= LONGEST_TEXT else None
        except (SyntaxError, ValueError):
            return None
        return cls(tree) if isinstance(tree, ast.BinOp) and _is_arithmetic(tree) else None

    @property
    def names(self) -> list[str]:
        return [node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)]

    def size(self, sizes: Mapping[str, int]) -> int | None:
        """None if a name is missing or the result is no size."""

        def value(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return sizes[node.id] if isinstance(node, ast.Name) else node.value

        try:
            return size if (size := value(self.tree)) >= 0 else None
        except (KeyError, ZeroDivisionError):
            return None


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATORS and _is_arithmetic(node.left) and _is_arithmetic(node.right)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
