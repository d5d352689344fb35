"""What a product's weights allow: a narrower copy that holds them exactly, or a coarse one that screens its results."""

from weakref import WeakKeyDictionary

import numpy as np

from onnxloop.analysis.machine import ANY_CPU
from onnxloop.graph.ir import Constant, Node, Value
from onnxloop.graph.scalar import BFLOAT16, FLOAT16, FLOAT32

_FEWEST_SCREENED = ANY_CPU.l2_bytes
_SCREENED_DEPTHS = range(64, 2**16)  # with fewer terms the scores cost as much as the product
_FEWEST_COLUMNS = 1024
_CHUNK = 2**16
_narrowest: WeakKeyDictionary[Value, np.dtype | None] = WeakKeyDictionary()


def is_large(weights: Constant) -> bool:
    """Whether a product of one row waits for them."""
    return weights.size >= ANY_CPU.l1_bytes


def narrow_type(value: Value) -> np.dtype | None:
    """A 16-bit type that holds every element of a large constant exactly. Many checkpoints were published in one."""
    if not isinstance(value, Constant) or not is_large(value) or value.dtype not in (FLOAT16, FLOAT32):
        return None
    if value not in _narrowest:
        _narrowest[value] = _narrow_type(value.array.reshape(-1))
    return _narrowest[value]


def _narrow_type(numbers: np.ndarray) -> np.dtype | None:
    chunks = [numbers[start : start + _CHUNK] for start in range(0, numbers.size, _CHUNK)]
    if any(np.isnan(chunk).any() for chunk in chunks):
        return None
    with np.errstate(over="ignore", under="ignore"):
        if all(np.array_equal(chunk.astype(FLOAT16), chunk) for chunk in chunks):
            return FLOAT16
    return None if any((chunk.view(np.uint32) & 0xFFFF).any() for chunk in chunks) else BFLOAT16


def matrix_of(node: Node) -> Constant | None:
    """The weights of a product of rows with one matrix."""
    weights = node.inputs[1] if node.op in ("Gemm", "MatMul") and not node.domain else None
    return weights if isinstance(weights, Constant) and weights.rank == 2 else None


def screened_nodes(choice: Node) -> list[Node]:
    """The nodes from a large product to the ArgMax that alone reads it, if they keep the order of each score."""
    if choice.op != "ArgMax" or choice.domain or (scores := choice.inputs[0]).dtype != FLOAT32 or not scores.shape:
        return []
    if choice.attrs.get("axis", 0) % scores.rank != scores.rank - 1:
        return []
    nodes = _path_to(scores, choice)
    return [*nodes, choice] if nodes else []


def _path_to(value: Value, reader: Node) -> list[Node]:
    node = value.producer
    if not node or node.graph is not reader.graph or len(value.users) != 1 or reader.inputs.count(value) != 1:
        return []
    if weights := matrix_of(node):
        columns = value.shape[-1]
        large = weights.size >= _FEWEST_SCREENED and isinstance(columns, int) and columns >= _FEWEST_COLUMNS
        return [node] if large and weights.size // columns in _SCREENED_DEPTHS and _rises(node) else []
    paths = (_path_to(source, node) for source in _rising_inputs(node) if source.shape == value.shape)
    return next(([*path, node] for path in paths if path), [])


def _rises(product: Node) -> bool:
    return 0 < product.attrs.get("alpha", 1) < np.inf


def _rising_inputs(node: Node) -> list[Value]:
    """Those with which the result never falls, after rounding too."""
    match "" if node.domain else node.op:
        case "Add":
            return list(node.inputs)
        case "Where":
            return list(node.inputs[1:])
        case "Mul" | "Div" if _is_positive(node.inputs[1]):
            return [node.inputs[0]]
    return []


def _is_positive(value: Value) -> bool:
    return isinstance(value, Constant) and bool(((value.array > 0) & np.isfinite(value.array)).all())
