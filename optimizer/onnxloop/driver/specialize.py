"""`--outputs`, `--shape` and `--set`: narrow a model's interface before the passes see it."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from onnxloop.errors import OnnxloopError
from onnxloop.graph.load import load
from onnxloop.graph.protos import copy_of, dims_of, fits_one_file, names_defined, names_of
from onnxloop.graph.save import save
from onnxloop.ops.infer import named_axes
from onnxloop.passes.versions.assumptions import promise, promised

Pins = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int | str]]

MOST_FILLED_BYTES, LONGEST_AXIS = 1 << 30, 1 << 48


def specialize(
    model: ModelProto, outputs: Sequence[str] = (), pins: Pins | None = None, shapes: Shapes | None = None
) -> ModelProto:
    if not (outputs or pins or shapes):
        return model
    model = copy_of(model)
    _narrow_shapes(model.graph, shapes or {})
    for name, value in (pins or {}).items():
        _pin(model, name, value)
    if outputs:
        _select_outputs(model, list(dict.fromkeys(outputs)))
    given = named_axes(value for value in model.graph.input if value.name in (shapes or {}))
    twice = [axes for axes in given.values() if len(axes) > 1]
    if twice or (outputs and promised(model)):  # no output needs the test of a promise, so it has been dropped
        promise(loaded := load(model), [*promised(model), *twice])
        return save(loaded)
    return model


def tensor_input(graph: GraphProto, name: str, option: str) -> ValueInfoProto:
    value = find_value(graph.input, name, option, "input")
    if not value.type.HasField("tensor_type"):
        raise OnnxloopError(f"{option}: input {name!r} is not a tensor")
    return value


def find_value(values: Sequence[ValueInfoProto], name: str, option: str, role: str) -> ValueInfoProto:
    for value in values:
        if value.name == name:
            return value
    raise OnnxloopError(f"{option}: the model has no {role} {name!r}; it has {', '.join(names_of(values)) or 'none'}")


def _narrow_shapes(graph: GraphProto, shapes: Shapes) -> None:
    for name, dims in shapes.items():
        value = tensor_input(graph, name, "--shape")
        if any(dim == "" or (not isinstance(dim, str) and not 0 <= dim <= LONGEST_AXIS) for dim in dims):
            raise OnnxloopError(f"--shape: each dimension of {name!r} must be a name, or at least 0 and at most 2^48")
        declared = dims_of(value.type)
        if not _compatible(declared, dims):
            raise OnnxloopError(f"--shape: input {name!r} is declared {declared}, which {list(dims)} contradicts")
        declared = [None] * len(dims) if declared is None else declared
        _set_dims(value, [old if isinstance(old, int) else new for old, new in zip(declared, dims, strict=True)])


def _compatible(declared: Sequence[int | str | None] | None, dims: Sequence[int | str]) -> bool:
    if declared is None:
        return True
    return len(declared) == len(dims) and all(
        old == new for old, new in zip(declared, dims, strict=True) if isinstance(old, int) and isinstance(new, int)
    )


def _set_dims(value: ValueInfoProto, dims: Sequence[int | str | None]) -> None:
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    for axis, size in enumerate(dims):
        dim = shape.dim[axis] if axis < len(shape.dim) else shape.dim.add()
        if isinstance(size, str):
            dim.dim_param = size
        elif size is not None:
            dim.dim_value = size


def _pin(model: ModelProto, name: str, given: Any) -> None:
    graph = model.graph
    value = tensor_input(graph, name, "--set")
    array = pinned_array(given, value)
    graph.input.remove(value)
    _keep(graph.initializer, set(names_of(graph.initializer)) - {name})
    graph.initializer.append(numpy_helper.from_array(array, name))
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input


def pinned_array(given: Any, value: ValueInfoProto) -> np.ndarray:
    """`given` (an array, a number or its text) with the input's type; one number fills a static shape."""
    dtype, dims = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), dims_of(value.type)
    try:
        parsed = np.asarray(_parse(given) if isinstance(given, str) and dtype.kind != "O" else given)
        with np.errstate(invalid="ignore"):
            array = parsed.astype(dtype)
        if dtype.kind in "iub" and not np.array_equal(array, parsed):
            raise ValueError
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise OnnxloopError(f"--set: {given!r} is not a value of type {dtype} for input {value.name!r}") from None
    sizes = [dim for dim in dims or () if isinstance(dim, int)]
    if array.ndim == 0 and dims and len(sizes) == len(dims):
        if math.prod(sizes) * dtype.itemsize > MOST_FILLED_BYTES:
            raise OnnxloopError(f"--set: input {value.name!r} has shape {dims}, which is too large to fill")
        return np.full(sizes, array, dtype)
    if not _compatible(dims, array.shape):
        raise OnnxloopError(f"--set: input {value.name!r} has shape {dims}, but the value has {list(array.shape)}")
    return array


def _parse(text: str) -> Any:
    try:
        return json.loads((f"[{text}]" if "," in text and not text.startswith("[") else text).lower())
    except ValueError:
        return float(text)  # inf, nan and .5 are not JSON


def _select_outputs(model: ModelProto, names: list[str]) -> None:
    graph = model.graph
    known = {value.name: value for value in graph.output}
    if inner := [name for name in names if name not in known]:
        if missing := set(inner) - names_defined(graph):
            raise OnnxloopError(f"--outputs: the model has no value {min(missing)!r}; it returns {', '.join(known)}")
        typed = (onnx.shape_inference.infer_shapes(model) if fits_one_file(model) else model).graph
        known = {value.name: value for value in (*typed.value_info, *typed.input)} | known
        if untyped := set(inner) - set(known):
            raise OnnxloopError(f"--outputs: the type of {min(untyped)!r} cannot be inferred")
    loaded = load(model)
    main = loaded.graph
    defined = [*main.captures(), *main.spare, *main.inputs, *(value for node in main.nodes for value in node.outputs)]
    values = {value.name: value for value in defined}
    main.outputs, loaded.outputs = [values[name] for name in names], [known[name] for name in names]
    main.spare = [value for value in main.cleanup(recurse_subgraphs=False).spare if value.array is None]
    model.CopyFrom(save(loaded))


def _keep(field: Any, names: set[str]) -> None:
    for index in reversed(range(len(field))):
        if field[index].name not in names:
            del field[index]
