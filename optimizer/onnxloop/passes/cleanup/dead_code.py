"""What no output depends on goes: nodes, results of an If, and a loop's carries, slices and stacks.

loop { h = f(h); stack g(h) }, of which only h is read   ->   loop { h = f(h) }
"""

from onnxloop.graph.branch import is_if
from onnxloop.graph.ir import Graph, Node
from onnxloop.graph.loop import Loop
from onnxloop.graph.order import ancestors
from onnxloop.ops.table import is_pure
from onnxloop.passes.rewriting import Context


def remove_dead(graph: Graph, context: Context) -> None:
    graph.spare = [value for value in graph.spare if value.array is None]
    for node in reversed(graph.live_nodes()):
        if not any(value.users for value in node.outputs) and is_pure(node):
            node.remove()
            context.done(node, "removed dead code")
        elif isinstance(node, Loop):
            _trim_loop(node, context)
        elif node.bodies:
            if is_if(node):
                trim_branches(node, context)
            for body in node.bodies:
                remove_dead(body, context)
    graph.nodes = graph.live_nodes()


def trim_branches(node: Node, context: Context) -> None:
    used = [position for position, value in enumerate(node.outputs) if value.users] or [0]
    if len(used) < len(node.outputs):
        node.set_outputs(node.outputs[position] for position in used)
        for body in node.bodies:
            body.set_outputs(body.outputs[position] for position in used)
        context.done(node, "removed dead code")


def _trim_loop(loop: Loop, context: Context) -> None:
    stacks = [stack for stack in loop.stacks if stack.stacked.users]
    effects = [value for node in loop.body.live_nodes() if not is_pure(node) for value in node.outputs + node.reads()]
    wanted = [loop.proceed, *effects, *(s.element for s in stacks), *(c.current for c in loop.carries if c.final.users)]
    following = {carry.current: [carry.next] for carry in loop.carries}
    needed = ancestors(loop.body, wanted, lambda value: following.get(value, ()))
    carries = [carry for carry in loop.carries if carry.current in needed]
    if not carries and not stacks and not loop.count.users:  # kept for its effects, and ONNX wants an output
        carries, stacks = loop.carries, loop.stacks
    elif len(carries) < len(loop.carries) or len(stacks) < len(loop.stacks):
        loop.update(carries=carries, stacks=stacks)
        context.done(loop, "removed carries and outputs that nothing reads")
    remove_dead(loop.body, context)
    loop.update(slices=[part for part in loop.slices if part.element.users])
