"""Where the time of a run goes, from its profile."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from onnxloop.analysis.machine import ANY_CPU
from onnxloop.record import Breakdown
from onnxloop.runtime.profile import Calls, Trace

KERNEL = re.compile(r"kernel_[0-9a-f]{16}")  # in the name of a kernel, and of each node of its inlined function
CALL_MS = 0.0002  # the least that ONNX Runtime spends on a node
_USUAL_OVERHEAD_MS, _MOST_OVERHEAD_MS = 0.001, 0.01  # that the profiler adds to the time of a node
_MOST_FIRST_TOUCH = 5  # times as long as on memory that is mapped already
_PRODUCT = re.compile("MatMul|Gemm|Conv|Einsum|Attention")  # with ONNX Runtime's fused and quantized forms
_GATES = {"LSTM": 4, "DynamicQuantizeLSTM": 4, "GRU": 3, "RNN": 1}
_MOST_OPERATORS = 8


class Product(NamedTuple):
    multiplications: int
    weights: int  # elements of the operand that each row reads
    channels: int = 0  # of a convolution or a cell
    steps: int = 0  # of a cell, each of which waits for the one before


class Spent(NamedTuple):
    calls: Calls
    ms: float  # of all of them, in a run without the profiler


def product_of(calls: Calls) -> Product | None:
    """One call's, if it is a product, a convolution or a recurrent cell."""
    operator = calls.site.operator
    if not (calls.inputs and calls.outputs and calls.inputs[0] and calls.outputs[0]):
        return None
    (x, *others), y = calls.inputs, calls.outputs[0]
    if operator in _GATES and len(y) > 2:
        weights = y[-3] * _GATES[operator] * y[-1] * (x[-1] + y[-1])
        return Product(math.prod(x[:-1]) * weights, weights, y[-1], x[0] * y[-3])
    if not _PRODUCT.search(operator):
        return None
    if "Conv" in operator:
        filters = next((shape for shape in others if len(shape) == len(x)), (y[1 % len(y)], x[1 % len(x)]))
        multiplications = math.prod(x if "Transpose" in operator else y) * math.prod(filters[1:])
        return Product(multiplications, math.prod(filters), max(filters[:2]))
    return Product(math.prod(y) * x[-1], x[-1] * y[-1])


def is_large_product(calls: Calls) -> bool:
    """Whether its arithmetic outweighs the cost of calling it."""
    if not (product := product_of(calls)):
        return False
    if calls.site.operator in _GATES:  # each of its steps is a call
        return 4 * product.weights > ANY_CPU.l2_bytes
    return product.multiplications >= 2 * ANY_CPU.l1_bytes


def loops_around(calls: Calls) -> list[str]:
    return [site.name for site in calls.within if site.operator != "If"]


def discounted(trace: Trace, ms: float) -> list[Spent]:
    """The nodes' shares of `ms`. The profiler adds about the same to each call: as much as makes the sum come out."""

    def times(overhead: float) -> list[float]:
        return [calls.number * max(calls.microseconds / 1e3 - overhead, CALL_MS) for calls in trace.calls]

    low, high = (-_USUAL_OVERHEAD_MS, _MOST_OVERHEAD_MS) if trace.whole else (_USUAL_OVERHEAD_MS,) * 2
    while high - low > CALL_MS / 50:
        middle = (low + high) / 2
        low, high = (middle, high) if sum(times(middle)) > ms else (low, middle)
    total = sum(found := _without_first_touch(trace, times(low), ms) if trace.whole else times(low))
    return [Spent(calls, time * ms / total) for calls, time in zip(trace.calls, found, strict=True)]


def _without_first_touch(trace: Trace, times: list[float], ms: float) -> list[float]:
    """A long run is profiled once, on new memory. That slows all but the products, which wait for arithmetic."""
    products = [is_large_product(calls) for calls in trace.calls]
    others = sum(time for time, product in zip(times, products, strict=True) if not product)
    kept = min(max(1 - (sum(times) - ms) / others, 1 / _MOST_FIRST_TOUCH), 1) if others else 1
    return [time if product else time * kept for time, product in zip(times, products, strict=True)]


def split_kernels(spent: list[Spent]) -> tuple[list[Spent], float]:
    """Of a run with the library: what ONNX Runtime's own operators take, and the time in kernels."""
    outside = [each for each in spent if not KERNEL.fullmatch(each.calls.site.operator)]
    return outside, sum(each.ms for each in spent if KERNEL.fullmatch(each.calls.site.operator))


def breakdown(outside: list[Spent], kernels_ms: float, whole: bool) -> Breakdown:
    parts, operators = dict.fromkeys(["loops", "products", "others"], 0.0), defaultdict[str, float](float)
    for calls, ms in outside:
        recurrent = loops_around(calls) or calls.site.operator in _GATES
        parts["products" if is_large_product(calls) else "loops" if recurrent else "others"] += ms
        operators[calls.site.operator] += ms
    costliest = dict(sorted(operators.items(), key=lambda pair: -pair[1])[:_MOST_OPERATORS])
    loops, products, others = parts.values()
    return Breakdown(loops + products + others + kernels_ms, loops, products, others, kernels_ms, costliest, whole)
