"""The If that keeps a Scan from running zero steps is not needed in the loop view, where it would hide the shapes.

If(n > 0) { loop(limit n) } else { the first states, and no rows }   ->   loop(limit n)
"""

import numpy as np

from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import maximum
from onnxloop.ops.builder import Builder
from onnxloop.ops.failure import can_fail
from onnxloop.ops.table import is_pure
from onnxloop.passes.cleanup.known_branch import inline

NO_STEPS = "onnxloop.no_steps"  # the name of the other branch


def drop_guard(node: Node, build: Builder) -> None:
    """`node` is the last that `build` has placed."""
    test = node.inputs[0].made_by("Greater") if is_if(node) else None
    if not test or test.inputs[1].item != 0 or (steps := test.inputs[0].item) is None:
        return
    some, none = branches_of(node)
    loops = [inner for inner in some.live_nodes() if isinstance(inner, Loop)]
    if len(loops) != 1 or (loop := loops[0]).limit.item not in (steps, maximum(steps, 0)):
        return
    if not all(is_pure(inner) and not can_fail(inner) for inner in some.live_nodes() if inner is not loop):
        return
    if all(_after_no_steps(loop, _source(a), _source(b)) for a, b in zip(some.outputs, none.outputs, strict=True)):
        build.graph.nodes.pop()
        node.replace_with(*inline(some, build))


def _source(value: Value) -> Value:
    while copy := value.made_by("Identity"):
        value = copy.inputs[0]
    return value


def _after_no_steps(loop: Loop, result: Value, other: Value) -> bool:
    """Whether `other` is what the loop gives for `result` when it does not run."""
    if result.dtype is None or result.dtype != other.dtype or result.shape is None:
        return False
    if initial := next((_source(carry.initial) for carry in loop.carries if carry.final is result), None):
        constants = initial.array is not None and other.array is not None
        return initial is other or (constants and np.array_equal(initial.array, other.array))  # type: ignore[arg-type]
    if not any(stack.stacked is result for stack in loop.stacks):
        return False
    # Inference cannot follow all the sizes in the empty rows that `lower_loops` writes.
    return other.shape == (0, *result.shape[1:]) or (other.graph is not None and other.graph.name == NO_STEPS)
