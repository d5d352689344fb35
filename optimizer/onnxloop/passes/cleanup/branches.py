"""Fewer and smaller Ifs, and none in a loop that could be decided before it.

If(c) { a } else { b };  If(c) { d } else { e }   ->   If(c) { a; d } else { b; e }
If(c) { g(f(x) + 1) } else { g(f(x) * 2) }        ->   y = f(x);  g(If(c) { y + 1 } else { y * 2 })
loop { If(c) { a } else { b } }                   ->   If(c) { loop { a } } else { loop { b } }
"""

from collections.abc import Hashable

from onnxloop.analysis.equality import signature
from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import product
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer
from onnxloop.ops.table import is_pure
from onnxloop.passes.cleanup.dead_code import trim_branches
from onnxloop.passes.cleanup.known_branch import inline
from onnxloop.passes.cleanup.scalars import scalar_results
from onnxloop.passes.rewriting import Context, Versions, sweep

_MOST_NODES = 4000  # in all copies of a loop together: each condition doubles their number


def simplify_branches(node: Node, build: Builder, context: Context) -> None:
    if not is_if(node) or isinstance(node, Versions):
        return
    if negation := node.inputs[0].made_by("Not"):
        node.set_inputs(negation.inputs)
        node.attrs["else_branch"], node.attrs["then_branch"] = branches_of(node)
        context.done(node, "swapped the branches of a negated If")
    for rule in (_decide_by_enclosing, scalar_results, _lift_first_nodes, _merge_with_earlier, _lift_results):
        if not node.removed:
            rule(node, build, context)


def _decide_by_enclosing(node: Node, build: Builder, context: Context) -> None:
    for scope in node.graph.scopes() if is_if(node) else ():
        if (outer := scope.parent) and is_if(outer) and outer.inputs[0] is node.inputs[0]:
            node.replace_with(*inline(branches_of(node)[branches_of(outer).index(scope)], build))
            context.done(node, "decided an If inside another on the same condition")
            return


def _lift_first_nodes(node: Node, build: Builder, context: Context) -> None:
    """One of the two runs whatever the condition is, so it may even be a node that can fail."""
    first, second = branches_of(node)
    for inner in first.live_nodes():
        if inner.bodies or not is_pure(inner) or any(value.graph is first for value in inner.inputs):
            continue
        readers = min((value.outputs for value in inner.inputs if value), key=len, default=[])
        if twin := next((other for other in readers if other.graph is second and _key(other) == _key(inner)), None):
            twin.replace_with(*build.add(inner).outputs)
            context.done(node, "lifted what both branches share")


def _key(node: Node) -> Hashable:
    return None if node.bodies else (signature(node), tuple(node.inputs))


def _lift_results(node: Node, build: Builder, context: Context) -> None:
    """A result that both branches agree on, or finish in the same way, leaves the If."""
    first, second = branches_of(node)
    chosen: dict[tuple[Value, Value], Value] = {}
    for result, a, b in zip(node.outputs, first.outputs, second.outputs, strict=True):
        if result.users and (same := chosen.setdefault((a, b), result)) is not result:
            result.replace_with(same)  # or each copy would be lifted in rounds of its own
            context.done(node, "merged two equal results")
    for position, result in enumerate(node.outputs):
        a, b = first.outputs[position], second.outputs[position]
        if a is b and result.users:
            result.replace_with(a)
            context.done(node, "lifted what both branches share")
        elif result.users and (operand := _differing_operand(first, a, second, b)) is not None:
            assert a.producer and b.producer
            for branch, last in ((first, a.producer), (second, b.producer)):
                branch.set_outputs([*branch.outputs, last.inputs[operand]])
            node.set_outputs([*node.outputs, Value(result.name)])
            build.add(node)
            inputs = [*a.producer.inputs[:operand], node.outputs[-1], *a.producer.inputs[operand + 1 :]]
            result.replace_with(build.like(a.producer, inputs)[0])
            context.done(node, "lifted what both branches share")
            return


def _differing_operand(first: Graph, a: Value, second: Graph, b: Value) -> int | None:
    """The one input in which the nodes that make `a` and `b` differ, if nothing known of it would be lost."""
    x, y = a.producer, b.producer
    if not x or not y or (x.graph, y.graph) != (first, second) or len(a.users) > 1 or len(b.users) > 1:
        return None
    if x.bodies or y.bodies or len(x.outputs) > 1 or not is_pure(x) or signature(x) != signature(y):
        return None
    differing = [position for position in range(len(x.inputs)) if x.inputs[position] is not y.input(position)]
    if len(differing) != 1 or len(x.inputs) != len(y.inputs):
        return None
    p, q = x.inputs[differing[0]], y.inputs[differing[0]]
    if any(isinstance(value, Constant) or value.dims is not None or value.shape is None for value in (p, q)):
        return None
    return differing[0] if p.dtype is not None and (p.dtype, p.shape) == (q.dtype, q.shape) else None


def _merge_with_earlier(node: Node, build: Builder, context: Context) -> None:
    condition, placed = node.inputs[0], build.graph.nodes
    others = (user for user in condition.users if isinstance(user, Node) and user is not node)
    if not any(is_if(other) and other.graph is node.graph for other in others):
        return
    latest_first = reversed(range(len(placed)))
    start = next((at for at in latest_first if is_if(placed[at]) and placed[at].input(0) is condition), None)
    if start is None:
        return
    earlier = placed[start]
    following = set(filter(None, earlier.outputs))
    late: dict[Node, None] = {}
    for between in placed[start + 1 :]:
        if not following.isdisjoint(between.reads()):
            following.update(filter(None, between.outputs))
            late[between] = None
    if any(value.producer in late for value in node.reads()):
        context.declined(node, "it needs work that follows the earlier If on the same condition")
        return
    for target, source in zip(branches_of(earlier), branches_of(node), strict=True):
        for result, inside in zip(earlier.outputs, target.outputs, strict=True):
            _replace_within(source, result, inside)
        target.set_outputs([*target.outputs, *inline(source, Builder(target))])
    earlier.set_outputs(earlier.outputs + node.outputs)
    node.remove()
    trim_branches(earlier, context)
    placed[start:] = [*(between for between in placed[start + 1 :] if between not in late), earlier, *late]
    infer(earlier)
    context.done(earlier, "merged Ifs on one condition")


def _replace_within(branch: Graph, old: Value, new: Value) -> None:
    outside = [user for user in old.users if branch not in (user if isinstance(user, Graph) else user.graph).scopes()]
    old.replace_with(new, keep=outside)


def unswitch(loop: Loop, build: Builder, context: Context) -> None:
    inner = list(loop.body.walk())
    # An If refuses any other condition, and must not get to do so where the loop runs zero times.
    tests = [
        node
        for node in inner
        if is_if(node)
        and not loop.body.defines(condition := node.inputs[0])
        and condition.shape is not None
        and product(condition.shape) == 1
    ]
    if not tests:
        return
    if len(inner) * 2 ** len({node.inputs[0] for node in tests}) > _MOST_NODES:
        context.declined(tests[0], "a copy of the loop for each case would be too large")
        return
    copies = [Graph(build.opset, name=name) for name in ("if_true", "if_false")]
    used = [value for value in loop.outputs if value.users] or loop.outputs
    for branch in copies:
        twins: dict[Value, Value] = {}
        branch.append(clone(loop, twins))
        branch.set_outputs(twins[value] for value in used)
    for old, new in zip(used, build.branch(tests[0].inputs[0], *copies), strict=True):
        old.replace_with(new)
    for branch in copies:
        sweep(branch, _decide_by_enclosing, context)
    context.done(loop, "moved an invariant If out of the loop")
    loop.remove()
