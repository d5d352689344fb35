"""What reads a state's update, and only counts under the state's own mask, reads the masked state instead.

loop { next h = Where(done, h, new); stack Where(done, 0, new @ W) }   ->   ... stack Where(done, 0, next h @ W)

The two agree in every row that counts. Only the state is then needed at each step, which is what LSTM and GRU give.
"""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.failure import can_fail
from onnxloop.ops.table import is_pure, operator_of
from onnxloop.passes.rewriting import Context

# How outputs and later layers read a state. An LSTM's output gate, which reads the cell state, must stay as it is.
_READERS = ("Add", "Concat", "Gemm", "MatMul", "Where")


def read_masked_states(loop: Loop, build: Builder, context: Context) -> None:
    nexts = {carry.next for carry in loop.carries}
    for carry in loop.carries:
        update = carry.next.made_by("Where")
        if not update or update.graph is not loop.body or carry.current not in update.inputs[1:]:
            continue
        side = 2 if update.inputs[1] is carry.current else 1
        mask, new = update.inputs[0], update.inputs[side]
        readers = [node for node in new.outputs if node.op in _READERS and node.output not in nexts]
        if not readers or not new.shape or new.shape != carry.next.shape:
            continue
        if new.graph is loop.body and mask.shape == (new.shape[0], *[1] * (new.rank - 1)):
            masked = _MaskedRows(loop, mask, side)
            for node in [node for node in readers if masked.hides(node, new)]:
                node.set_inputs(carry.next if value is new else value for value in node.inputs)
                context.done(loop, "read a masked state where only its unmasked rows count")


class _MaskedRows:
    """Finds the values of a body whose masked rows have no effect."""

    def __init__(self, loop: Loop, mask: Value, side: int):
        self.body, self.mask, self.side = loop.body, mask, side
        self.unseen: set[Value] = set()
        for node in reversed(loop.body.live_nodes()):
            for value in node.outputs:
                if all(isinstance(user, Node) and self.hides(user, value) for user in value.users):
                    self.unseen.add(value)

    def hides(self, node: Node, value: Value) -> bool:
        """Whether the masked rows of `value` have no effect through `node`."""
        if node.graph is not self.body or node.bodies or node.domain or value is self.mask:
            return False
        if not all(
            x.shape and (x.rank, x.shape[0]) == (self.mask.rank, self.mask.shape[0]) for x in [value, *node.outputs]
        ):
            return False
        positions = [position for position, x in enumerate(node.inputs) if x is value]
        if node.op == "Where" and node.inputs[0] is self.mask and positions == [self.side]:
            return True
        if not self.unseen.issuperset(node.outputs) or any(x.shape is None for x in node.inputs if x):
            return False
        return is_pure(node) and not can_fail(node) and not any(operator_of(node).mixes(node, k, 0) for k in positions)
