"""A step that drops an axis of size 1 and adds it again does neither, even across the end of the step.

Unsqueeze((Squeeze(s) - row) * gain)     ->   (s - Unsqueeze(row)) * Unsqueeze(gain)   and those two leave the loop
Unsqueeze(-ReduceMax(x, keepdims 0))     ->   -ReduceMax(x, keepdims 1)
loop { h = Squeeze(f(Unsqueeze(h))) }    ->   Squeeze(loop { h = f(h) })
"""

from onnxloop.analysis.steps import is_free, only_reader, reduced_axes
from onnxloop.analysis.views import changes_ones
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.symbolic import Shape
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.passes.rewriting import Context, after

Chain = list[tuple[Node, Value]]  # nodes in order, each with the input through which the chain passes


def cancel_reshapes(loop: Loop, build: Builder, context: Context) -> None:
    for node in loop.body.live_nodes():
        chain = _chain(loop, node.inputs[0], node.output.shape) if _can_go(loop, node) else []
        if len(chain) > 1 or (chain and not changes_ones(chain[0][0])):
            _cancel(node, chain, Builder(loop.body))
            context.done(loop, "cancelled reshapes within a step")
    for carry in loop.carries:
        if loop.keeps_shape(carry) and (shape := _better_shape(loop, carry)) not in (None, carry.current.shape):
            _reshape_carry(loop, carry, shape, build)
            context.done(loop, "carried a state in the shape in which it is used")
            return


def _can_go(loop: Loop, node: Node) -> bool:
    """Its input may also be a result of the step, if the step itself reads its output."""
    readers = (node, loop.body) if node.output.outputs else (node,)
    return changes_ones(node) and all(user in readers for user in node.inputs[0].users)


def _chain(loop: Loop, value: Value, shape: Shape) -> Chain:
    """The elementwise nodes that make `value`, after a first node that could as well give `shape`; or nothing."""
    chain: Chain = []
    while (node := value.producer) and node.graph is loop.body and (not chain or only_reader(value)):
        if changes_ones(node) or _kept_shape(node) == shape:
            return [(node, node.inputs[0]), *chain]
        busy = [x for x in dict.fromkeys(node.inputs) if not is_free(loop, x)]
        if not is_elementwise(node) or node.op == "PRelu" or len(busy) != 1 or busy[0].shape != value.shape:
            break
        value = busy[0]
        chain.insert(0, (node, value))
    return []


def _kept_shape(node: Node) -> Shape | None:
    """What a reduction that drops its axes would give if it kept them."""
    if (
        node.domain
        or not node.op.startswith("Reduce")
        or node.attrs.get("keepdims", 1)
        or not (axes := reduced_axes(node))
    ):
        return None
    return tuple(1 if axis in axes else size for axis, size in enumerate(node.inputs[0].shape))


def _cancel(node: Node, chain: Chain, build: Builder) -> None:
    (first, source), *rest = chain
    old, new = node.inputs[0], node.output.shape
    result = build.reshape(source, new) if changes_ones(first) else build.like(first, first.inputs, keepdims=1)[0]
    for step, through in rest:
        (result,) = build.like(
            step, [result if x is through else _aligned(x, old.shape, new, build) for x in step.inputs]
        )
    node.replace_with(result)
    if old.users:  # as a result of the step, where it costs nothing once the loop has been rewritten around it
        old.replace_with(build.reshape(result, old.shape))


def _aligned(x: Value, old: Shape, new: Shape, build: Builder) -> Value:
    """`x`, which broadcasts to `old`, so that it broadcasts to `new` in the same way."""
    if not x.shape:
        return x
    sizes = iter(size for size, full in zip((1,) * (len(old) - x.rank) + x.shape, old, strict=True) if full != 1)
    return build.reshape(x, tuple(1 if full == 1 else next(sizes) for full in new))


def _better_shape(loop: Loop, carry: Carry) -> Shape | None:
    last = carry.next.producer
    if not last or last.graph is not loop.body or list(carry.next.users) != [loop.body]:
        return None
    if not carry.current.users:
        return last.inputs[0].shape if changes_ones(last) else None
    first = only_reader(carry.current)
    if first and first is not last and changes_ones(first) and _chain(loop, carry.next, first.output.shape):
        return first.output.shape
    return None


def _reshape_carry(loop: Loop, carry: Carry, shape: Shape, build: Builder) -> None:
    inside, last = Builder(loop.body), carry.next.producer
    direct = last.inputs[0] if last and changes_ones(last) else carry.next
    shaped = loop.add_carry(build.reshape(carry.initial, shape), carry.current.name)
    loop.set_next(shaped.current, inside.reshape(direct, shape))
    loop.remove_carry(carry.current)
    for reader in carry.current.outputs:
        reader.replace_with(shaped.current)
    after(loop, build)
    carry.final.replace_with(build.reshape(shaped.final, carry.initial.shape))
