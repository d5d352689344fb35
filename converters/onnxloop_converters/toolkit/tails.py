"""A result near 0 gets a slower formula with a small relative error, where that error would show.

ONNX Runtime's Sigmoid(-20) is 0. That is as good as 2e-9 for a gate, and must stay a Sigmoid for a cell to be
recognized. It is not good for a logarithm, a divisor or an output.
"""

from collections.abc import Callable, Iterable, Mapping

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context, sweep
from onnxloop_converters.toolkit.formulas import Term, erfc, sigmoid

# From a node and whether its tail shows, what replaces it, if anything.
Refinement = Callable[[Builder, Node, bool], Term | None]
_COMPLEMENT = "erfc"  # an attribute that tells the Sub of `quick_erfc` from the model's own
_KEEP_TAILS = (
    "Abs Add Cast Clip Concat Div Expand Flatten Gather GatherElements GatherND Identity Max Min Neg Pow ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum Reshape ScatterND Slice Split Sqrt Squeeze Tile TopK Transpose "
    "Unsqueeze Where"
)


def quick_erfc(x: Term) -> Term:
    return Term(x.build, x.build.op("Sub", x.like(1).value, x("Erf").value, **{_COMPLEMENT: 1}))


def _erfc(build: Builder, node: Node, shows: bool) -> Term | None:
    if node.attrs.pop(_COMPLEMENT, False) and shows and node.output.dtype.itemsize < 8:
        erf = node.inputs[1].made_by("Erf")
        assert erf
        return erfc(Term(build, erf.inputs[0]))
    return None


def _sigmoid(build: Builder, node: Node, shows: bool) -> Term | None:
    return sigmoid(Term(build, node.inputs[0])) if shows else None


def refine_tails(graph: Graph, context: Context, others: Mapping[str, Refinement]) -> None:
    """`others` are one framework's own refinements, by operator."""
    nodes, refinements = list(graph.walk()), {"Sub": _erfc, "Sigmoid": _sigmoid, **others}
    divisors = [node.inputs[-1] for node in nodes if node.op in ("Div", "Reciprocal")]
    showing = _sources([*graph.outputs, *divisors], through_gates=False)
    showing |= _sources([node.inputs[0] for node in nodes if node.op == "Log"], through_gates=True)
    pending = {node for node in nodes if node.op in refinements}

    def refine(node: Node, build: Builder, _: Context) -> None:
        if node in pending and (result := refinements[node.op](build, node, node.output in showing)):
            node.replace_with(result.value)

    sweep(graph, refine, context)


def _sources(values: Iterable[Value], through_gates: bool) -> set[Value]:
    """The values whose relative error may become that of `values`. Loops count as gates."""
    found: set[Value] = set()
    pending, keeping = list(values), set(_KEEP_TAILS.split())
    while pending:
        value = pending.pop()
        if value in found or not (node := value.producer):
            continue
        found.add(value)
        if isinstance(node, Loop):
            ends = {carry.final: carry.next for carry in node.carries} | {y: x for x, y in node.stacks}
            pending += [ends[value]] if through_gates and value in ends else []
        elif node.op == "If":
            pending += [body.outputs[node.outputs.index(value)] for body in node.bodies]
        elif node.op in keeping or (node.op == "Mul" and (through_gates or not _is_gate(node))):
            pending += node.inputs
    return found


def _is_gate(product: Node) -> bool:
    """Neither a scaling nor x * sigmoid(x)."""
    a, b = product.inputs
    curve = b.made_by("Sigmoid")
    return a.array is None and b.array is None and not (curve and curve.inputs[0] is a)
