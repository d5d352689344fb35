"""Turn a one-step model into a whole-sequence model.

    y, h_next = step(x, h)      ->      h_next, y = Loop(len(x), h) { step(x[t], h) }

It is a Loop and not a Scan because ONNX Runtime's Scan raises at zero steps.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, count

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TensorShapeProto, ValueInfoProto, helper

from onnxloop.driver.specialize import find_value, tensor_input
from onnxloop.errors import OnnxloopError
from onnxloop.graph.protos import copy_of, dims_of, names_defined, names_of, nested_graphs


def wrap_model(step: ModelProto, states: Mapping[str, str], sliced: Sequence[str]) -> ModelProto:
    """`states` maps an input to the output that feeds it at the next step; `sliced` inputs gain a time axis."""
    sliced = list(dict.fromkeys(sliced))
    _validate(step.graph, states, sliced)
    model = copy_of(step)
    graph = model.graph
    taken = {name for inner in nested_graphs(graph) for name in names_defined(inner)}
    inner = {name: _fresh(f"{name}_step", taken) for name in (*states, *sliced, *names_of(graph.output))}
    index, going, zero, shape, length, always = (
        _fresh(name, taken) for name in ("step", "going", "zero", "sliced_shape", "steps", "always")
    )
    stacked = [name for name in names_of(graph.output) if name not in states.values()]
    declared = {value.name: value for value in (*graph.input, *graph.output)}

    body = GraphProto(name=f"{graph.name}_step", node=graph.node, value_info=graph.value_info)
    _rename(body, inner)
    for name in sliced:
        body.node.insert(0, helper.make_node("Gather", [name, index], [inner[name]], axis=0))
    condition = helper.make_tensor_value_info(going, TensorProto.BOOL, [])
    body.input.extend([helper.make_tensor_value_info(index, TensorProto.INT64, []), condition])
    body.input.extend(_without_shape(declared[name], inner[name]) for name in states)
    _yield(body, condition, taken)
    for name in states.values():
        _yield(body, _without_shape(declared[name], inner[name]), taken)
    for name in stacked:
        _yield(body, helper.make_value_info(inner[name], declared[name].type), taken)

    # One state may feed several inputs, and a Loop needs a name for each result.
    finals: list[str] = []
    for name in states.values():
        finals.append(_fresh(name, taken) if name in finals else name)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(
        [
            _constant(zero, TensorProto.INT64, 0),
            _constant(always, TensorProto.BOOL, True),
            helper.make_node("Shape", [sliced[0]], [shape]),
            helper.make_node("Gather", [shape, zero], [length], axis=0),
            helper.make_node("Loop", [length, always, *states], [*finals, *stacked], name="time", body=body),
        ]
    )
    for constant in graph.initializer:
        if constant.name in names_of(graph.output):
            constant.name = inner[constant.name]
    symbols = {dim for value in declared.values() for dim in dims_of(value.type) or () if isinstance(dim, str)}
    time = TensorShapeProto.Dimension(dim_param=_fresh("T", symbols))
    for name in (*sliced, *stacked):
        if dims_of(declared[name].type) is not None:
            declared[name].type.tensor_type.shape.dim.insert(0, time)
    return model


def _validate(graph: GraphProto, states: Mapping[str, str], sliced: Sequence[str]) -> None:
    if not sliced:
        raise OnnxloopError("--slice: name at least one input to slice; its length is the number of steps")
    for name in sliced:
        tensor_input(graph, name, "--slice")
        if name in states:
            raise OnnxloopError(f"--slice: input {name!r} is also a state")
        if name in names_of(graph.initializer):
            raise OnnxloopError(f"--slice: input {name!r} has a default value, which has no time axis")
    for before, after in states.items():
        first = _without_shape(find_value(graph.input, before, "--state", "input"), "")
        if first != _without_shape(find_value(graph.output, after, "--state", "output"), ""):
            raise OnnxloopError(f"--state: input {before!r} and output {after!r} have different types")
    for value in graph.output:
        if value.name in names_of(graph.input):
            raise OnnxloopError(f"output {value.name!r} is also an input: leave it out with --outputs")
        if value.name not in states.values() and not value.type.HasField("tensor_type"):
            raise OnnxloopError(f"output {value.name!r} is not a tensor and cannot be stacked")


def _fresh(wish: str, taken: set[str]) -> str:
    name = next(name for name in chain([wish], (f"{wish}_{number}" for number in count(2))) if name not in taken)
    taken.add(name)
    return name


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename in every scope, so that whatever shadowed a name still does."""
    for scope in nested_graphs(graph):
        for value in (*scope.input, *scope.output, *scope.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in scope.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _without_shape(value: ValueInfoProto, name: str) -> ValueInfoProto:
    """A state may grow, as a key-value cache does, so the body promises nothing about its shape."""
    result = helper.make_value_info(name, value.type)
    if result.type.HasField("tensor_type"):
        result.type.tensor_type.ClearField("shape")
    elif result.type.HasField("sequence_type"):
        result.type.sequence_type.elem_type.tensor_type.ClearField("shape")
    return result


def _yield(body: GraphProto, value: ValueInfoProto, taken: set[str]) -> None:
    """ONNX Runtime needs each body output to have a producing node of its own."""
    name = _fresh(f"{value.name}_out", taken)
    body.node.append(helper.make_node("Identity", [value.name], [name]))
    body.output.append(helper.make_value_info(name, value.type))


def _constant(name: str, dtype: int, value: int) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, dtype, [], [value]))
