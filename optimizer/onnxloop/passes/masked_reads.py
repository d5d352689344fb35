"""An output that takes a state's new value under the state's own mask reads the masked state instead.

loop { next h = Where(done, h, new); stack Where(done, 0, new) }   ->   ... stack Where(done, 0, next h)

The two agree wherever the output looks. Only the state is then needed at each step, which is what LSTM and GRU give.
"""

from onnxloop.graph.loop import Loop
from onnxloop.graph.order import ancestors
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def read_masked_states(loop: Loop, build: Builder, context: Context) -> None:
    if not any(carry.next.made_by("Where") for carry in loop.carries):
        return
    recurrent = ancestors(loop.body, [carry.next for carry in loop.carries])
    for carry in loop.carries:
        update = carry.next.made_by("Where")
        if not update or update.graph is not loop.body or carry.current not in update.inputs[1:]:
            continue
        side = 2 if update.inputs[1] is carry.current else 1
        mask, new = update.inputs[0], update.inputs[side]
        if new.shape is None or new.shape != carry.next.shape or new.graph is not loop.body:
            continue
        for node in new.outputs:
            same_mask = node.output.made_by("Where") and (node.inputs[0], node.inputs[side]) == (mask, new)
            if same_mask and node.graph is loop.body and node.output not in recurrent:
                node.set_input(side, carry.next)
                context.done(loop, "read a masked state for an output under the same mask")
