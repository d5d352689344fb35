"""Predicts where the CUDA provider runs each node, and what a step of each loop costs there.

The prediction is for the model as written: ONNX Runtime's own optimizer may fold or fuse a few nodes first.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from onnxloop.graph.load import standard_opset
from onnxloop.graph.protos import dims_of, fits_one_file, names_defined, names_of, names_read, subgraphs
from onnxloop.ops.recurrent import GATES, PEEPHOLES
from onnxloop.provider import table

HOST, DEVICE = "cpu", "cuda"
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})  # they share their input's memory
# These read something back before they know their output's shape.
WAITING = frozenset({"Compress", "NonMaxSuppression", "NonZero"})
SHAPE_CHAIN = "it computes on values that are on the host"
# These only enqueue work that depends on nothing but shapes and what is on the device.
REPLAYABLE = VIEWS | frozenset(
    """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv
    ConvTranspose Cos CumSum Div Elu Equal Erf Exp Expand Floor Gather GatherElements Gelu Gemm GlobalAveragePool
    Greater GreaterOrEqual HardSigmoid HardSwish LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul
    Max MaxPool Min Mul Neg Not Or PRelu Pad Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round Selu Sigmoid Sign Sin Slice Softmax Softplus Softsign
    Split Sqrt Sub Sum Tanh Tile Transpose Where Xor""".split()  # noqa: SIM905
)
_MOST_SMALL = 100  # elements of a constant that does not keep a node on the device


@dataclass(frozen=True)
class NodePlace:
    operator: str
    name: str
    device: str
    reason: str = ""  # why it is on the CPU


@dataclass(frozen=True)
class Cost:
    launches: int = 0  # of kernels, and of copies within the device
    copies: int = 0  # between the host and the device
    synchronizations: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))


_LAUNCH, _UPLOAD, _DOWNLOAD, _WAIT = Cost(1, 0, 0), Cost(0, 1, 0), Cost(0, 1, 1), Cost(0, 0, 1)


@dataclass(frozen=True)
class Placement:
    """One step of a loop, or one run of the main graph. An If counts as its costlier branch, and a loop as nothing."""

    loop: str  # its name, or "" for the main graph
    operator: str  # Loop or Scan
    cost: Cost
    nodes: list[NodePlace]


def place(model: ModelProto, kernel_domain: str | None = None) -> list[Placement]:
    """The main graph, then each loop. Nodes of `kernel_domain` are taken to be one launch each."""
    return _Placer(standard_opset(model), kernel_domain).placements(_inferred(model, kernel_domain).graph)


def host_made_inputs(model: ModelProto, kernel_domain: str) -> dict[str, set[int]]:
    """For each kernel, the inputs that arrive from the host, such as a shape.

    The provider would give the kernel back to the CPU for their sake, unless it asks for them on the host.
    """
    placer = _Placer(standard_opset(model), kernel_domain)
    placer.placements(_inferred(model, kernel_domain).graph)
    return placer.host_made


def _inferred(model: ModelProto, kernel_domain: str | None) -> ModelProto:
    if fits_one_file(model):
        if others := [(f.domain, f.name) for f in model.functions if f.domain != kernel_domain]:
            model = onnx.inliner.inline_selected_functions(model, others)
        with suppress(onnx.shape_inference.InferenceError):  # types that stay unknown are taken to be supported
            model = onnx.shape_inference.infer_shapes(model)
    return model


def replayable(model: ModelProto, kernel_domain: str | None) -> bool:
    """Whether every run enqueues the same work, so that it can be captured as a CUDA graph.

    `kernel_domain` names the custom operators of which that is known.
    """
    shapes = [dims_of(value.type) for value in model.graph.input]
    return (
        all(dims is not None and all(isinstance(dim, int) and dim > 0 for dim in dims) for dims in shapes)
        and set(names_of(model.graph.input)).isdisjoint(names_of(model.graph.initializer))
        and all(
            node.domain == kernel_domain if node.domain else node.op_type in REPLAYABLE for node in model.graph.node
        )
    )


@dataclass
class _Fact:
    kind: str | None = None
    size: int | None = None  # of a constant, which is stored wherever it is needed
    device: str = DEVICE
    empty: bool = False


Facts = dict[str, _Fact]


class _Placer:
    def __init__(self, opset: int, kernel_domain: str | None) -> None:
        self._opset, self._kernel_domain = opset, kernel_domain
        self._loops: list[Placement] = []
        self._seen = 0
        self.host_made: dict[str, set[int]] = {}

    def placements(self, graph: GraphProto) -> list[Placement]:
        cost, nodes = self._graph(graph, {}, [DEVICE] * len(graph.input), [DEVICE] * len(graph.output))
        return [Placement("", "", cost, nodes), *self._loops]

    def _graph(
        self, graph: GraphProto, outer: Facts, inputs: list[str], outputs: list[str]
    ) -> tuple[Cost, list[NodePlace]]:
        """`inputs` and `outputs` say where the graph's operands arrive and where they have to go."""
        facts = outer | dict(_facts_of(graph))
        for value, device in zip(graph.input, inputs, strict=False):
            facts[value.name].device = device
        given, returned = set(names_of(graph.input)), set(names_of(graph.output))
        needs, made_on_host = set(zip(names_of(graph.output), outputs, strict=False)), set[str]()
        cost, places = Cost(), []
        for node in graph.node:
            if node.op_type == "Constant":
                continue
            if node.domain == self._kernel_domain:
                arriving = {at for at, name in enumerate(node.input) if name in made_on_host}
                self.host_made[node.op_type], reason = self.host_made.get(node.op_type, set()) | arriving, ""
            else:
                reason = self._refusal(node, facts) or _follows_host(node, facts, made_on_host, given)
            device = HOST if reason else DEVICE
            places.append(NodePlace(node.op_type, node.name or next(filter(None, node.output), ""), device, reason))
            on_host = table.HOST_INPUTS.get(node.op_type, ())
            needs |= {(name, HOST if at in on_host else device) for at, name in enumerate(node.input) if name}
            if reason or node.op_type in table.HOST_OUTPUTS:
                # A node without a kernel continues a chain of host values, but does not start one.
                if not reason or not made_on_host.isdisjoint(node.input):
                    made_on_host.update(filter(None, node.output))
                for name in filter(None, node.output):
                    facts[name].device = HOST
            elif not any(subgraphs(node)) and not _is_free(node, facts, given, returned):
                cost += _LAUNCH + (_DOWNLOAD if node.op_type in WAITING else Cost())
            inner_cost, inner_places = self._bodies(node, facts, device)
            cost += inner_cost
            places += inner_places
        # A body's input that nothing reads is still delivered, to the host.
        if outer:
            needs |= {(name, HOST) for name in given.difference(returned, *map(names_read, graph.node))}
        for name, device in needs:
            if name in facts and facts[name].size is None and facts[name].device != device:
                cost += _DOWNLOAD if device == HOST else _UPLOAD
        return cost, places

    def _bodies(self, node: NodeProto, facts: Facts, device: str) -> tuple[Cost, list[NodePlace]]:
        if node.op_type not in ("Loop", "Scan"):
            branches = [self._graph(body, facts, [], [device] * len(body.output)) for body in subgraphs(node)]
            cost = max((cost for cost, _ in branches), key=lambda cost: astuple(cost)[::-1], default=Cost())
            return cost, [place for _, places in branches for place in places]
        name, position = node.name or f"{node.op_type}_{self._seen}", len(self._loops)
        self._seen += 1
        for body in subgraphs(node):
            inputs, outputs = [device] * len(body.input), [device] * len(body.output)
            if node.op_type == "Loop":  # the step and the condition
                inputs[:2], outputs[:1] = [HOST, HOST], [HOST]
            cost, places = self._graph(body, facts, inputs, outputs)
            if node.op_type == "Loop" and device == DEVICE:  # it waits, and later copies each row into its stack
                cost += _WAIT + Cost(launches=len(body.output) - len(body.input) + 1)
            self._loops.insert(position, Placement(name, node.op_type, cost, places))
        return Cost(), []

    def _refusal(self, node: NodeProto, facts: Facts) -> str:
        if node.domain not in ("", "ai.onnx"):
            return f"operators of {node.domain} are not in the table"
        if node.op_type in GATES:
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            if refusal := table.cudnn_refusal(node.op_type, attributes, len(node.input) > PEEPHOLES):
                return refusal
        inputs, outputs = ([facts.get(name, _Fact()).kind for name in names] for names in (node.input, node.output))
        return table.missing_kernel(node.op_type, self._opset, inputs, outputs)


def _is_free(node: NodeProto, facts: Facts, given: set[str], returned: set[str]) -> bool:
    """A view that a graph returns is copied, unless it only passes an input on."""
    passes_on = node.op_type == "Identity" and node.input[0] in given
    shares = node.op_type in VIEWS and (passes_on or node.output[0] not in returned)
    return shares or all(facts[name].empty for name in node.output if name)


def _follows_host(node: NodeProto, facts: Facts, made_on_host: set[str], given: set[str]) -> str:
    """The provider gives back a node that would only fetch host values in order to compute on them."""
    on_host = table.HOST_INPUTS.get(node.op_type, ())

    def is_near(position: int, name: str) -> bool:
        size = facts[name].size if name in facts else None
        small = size is not None and size <= _MOST_SMALL
        return small or name in given or (name in made_on_host and position not in on_host)

    follows = not made_on_host.isdisjoint(node.input) and all(map(is_near, range(len(node.input)), node.input))
    return SHAPE_CHAIN if follows else ""


def _facts_of(graph: GraphProto) -> Iterator[tuple[str, _Fact]]:
    """A later entry for a name replaces an earlier one."""
    defined = names_defined(graph)
    yield from ((name, _Fact()) for name in defined)
    for value in (*graph.value_info, *graph.input, *graph.output):
        if value.name in defined and (kind := _kind(value.type)):
            yield value.name, _Fact(kind, empty=0 in (dims_of(value.type) or ()))
    for tensor in graph.initializer:
        yield tensor.name, _Fact(_element(tensor.data_type), math.prod(tensor.dims))
    for node in graph.node:
        if node.op_type == "Constant":
            tensor = node.attribute[0].t
            yield node.output[0], _Fact(_element(tensor.data_type), math.prod(tensor.dims))


def _kind(kind: TypeProto) -> str | None:
    return table.SEQUENCE if kind.HasField("sequence_type") else _element(kind.tensor_type.elem_type)


def _element(code: int) -> str | None:
    return table.type_name(helper.tensor_dtype_to_np_dtype(code)) if code else None
