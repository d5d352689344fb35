"""A flag or a number whose rank changes from step to step, or from branch to branch, becomes a scalar.

done = false;  loop { done = done | [stop] }   ->   loop { done = Reshape(done | [stop], []) }

Its rank can only add leading axes of size 1 to what is computed from it, so this is safe where nothing sees those.
"""

from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.ir import TENSOR, Constant, Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.passes.rewriting import Context


def scalar_carries(loop: Loop, build: Builder, context: Context) -> None:
    for position, carry in enumerate(loop.carries):
        if _may_be_scalar(carry.current, carry.final):
            carries = loop.carries
            carries[position] = carry._replace(
                initial=build.scalar(carry.initial), next=Builder(loop.body).scalar(carry.next)
            )
            loop.update(carries=carries)
            context.done(loop, "made flags scalars")


def scalar_results(node: Node, build: Builder, context: Context) -> None:
    for position, result in enumerate(node.outputs):
        if result.users and _may_be_scalar(result):
            for branch in branches_of(node):
                outputs = list(branch.outputs)
                outputs[position] = Builder(branch).scalar(outputs[position])
                branch.set_outputs(outputs)
            context.done(node, "made flags scalars")


def _may_be_scalar(value: Value, *aliases: Value) -> bool:
    """If so, the constants that it meets become scalars too, since they would bring the rank back."""
    if value.shape is not None or value.type != TENSOR or not _has_one_element(value):
        return False
    if (reached := _reached_unseen([value, *aliases])) is None:
        return False
    for node in [value.producer for value in reached if value.producer and is_elementwise(value.producer)]:
        node.set_inputs(
            Constant(x.array.reshape(()), x.name) if isinstance(x, Constant) and x.size == 1 else x for x in node.inputs
        )
    return True


def _has_one_element(start: Value) -> bool:
    seen, pending = {start}, [start]
    while pending:
        value = pending.pop()
        if value.shape is not None and all(size == 1 for size in value.shape):
            continue
        if not (sources := _sources(value)):
            return False
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return True


def _sources(value: Value) -> list[Value]:
    """The values that the shape of `value` is chosen or broadcast from; none if it comes about otherwise."""
    node = value.producer or (value.owner and value.owner.parent)
    if isinstance(node, Loop):
        return [source for c in node.carries if value in (c.current, c.final) for source in (c.initial, c.next)]
    if node and is_if(node):
        return [branch.outputs[node.outputs.index(value)] for branch in branches_of(node)]
    return node.inputs if node and _broadcasts(node) else []


def _broadcasts(node: Node) -> bool:
    return is_elementwise(node) and node.op not in ("Clip", "PRelu")


def _reached_unseen(starts: list[Value]) -> list[Value] | None:
    """All whose rank follows that of `starts`, or None if some reader could tell."""
    reached = dict.fromkeys(starts)
    pending = list(starts)
    while pending:
        value = pending.pop()
        for user in value.users:
            if (following := _followers(value, user)) is None:
                return None
            pending += [follower for follower in following if follower not in reached]
            reached |= dict.fromkeys(following)
    return list(reached)


def _followers(value: Value, user: Node | Graph) -> list[Value] | None:
    node = user.parent if isinstance(user, Graph) else user
    if node is None:
        return None
    if isinstance(node, Loop):
        if any(value in part for part in (*node.slices, *node.stacks)):
            return None
        return [follower for c in node.carries if value in (c.initial, c.next) for follower in (c.current, c.final)]
    if is_if(node):
        returned = zip(node.outputs, user.outputs, strict=True) if isinstance(user, Graph) else ()
        return [result for result, inside in returned if inside is value]
    if node.op == "Reshape" and not node.domain:
        request = node.inputs[1]
        return [] if request is not value and request.ints is not None and 0 not in request.ints else None
    return node.outputs if _broadcasts(node) else None
