"""Record PyTorch's gradients of workloads: each model runs node by node on float64 tensors, under autograd.

pip install torch==2.13.0 onnx
python tests/gradient/record_autograd.py models [FOLDER_OF_WORKLOADS...]
"""

import sys
from collections import ChainMap
from pathlib import Path

import numpy as np
import onnx
import recordings
import torch
from torch.nn import functional


def tensor(array):
    array = np.asarray(array)
    return torch.tensor(array.astype(np.float64) if array.dtype.kind == "f" else array)


def cast(x, to):
    return x.to(tensor(np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(to))).dtype)


def sliced(x, starts, ends, axes=None, steps=None):
    for k in range(len(starts)):
        axis, step = k if axes is None else int(axes[k]), 1 if steps is None else int(steps[k])
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[int(starts[k]) : int(ends[k]) : step]).long())
    return x


def unsqueezed(x, axes):
    return x.reshape(np.expand_dims(np.empty(x.shape, bool), tuple(axes.tolist())).shape)


def gemm(a, b, c=0, alpha=1.0, beta=1.0, transA=0, transB=0):
    return alpha * (a.T if transA else a) @ (b.T if transB else b) + beta * c


def reduction(function):
    def reduce(x, given=None, axes=None, keepdims=1, noop_with_empty_axes=0):
        return function(x, axes or (list(range(x.ndim)) if given is None else given.tolist()), bool(keepdims))

    return reduce


def lstm(x, w, r, b, lengths=None, h0=None, c0=None, *, activations, activation_alpha=(0.2,), **attributes):
    """Both directions, with hard or smooth gates."""
    assert lengths is None and attributes["direction"] == b"bidirectional"
    hard = activations[0] == b"HardSigmoid"
    gate, sides = (lambda v: (activation_alpha[0] * v + 0.5).clamp(0, 1)) if hard else torch.sigmoid, []
    for side in (0, 1):
        h, c, rows = h0[side], c0[side], []
        for row in x.flip(0) if side else x:
            i, o, f, g = (row @ w[side].T + h @ r[side].T + b[side].reshape(2, -1).sum(0)).chunk(4, 1)
            c = gate(f) * c + gate(i) * g.tanh()
            rows.append(h := gate(o) * c.tanh())
        sides.append(torch.stack(rows[::-1] if side else rows))
    return torch.stack(sides, 1)


SAME_NAME = "Abs Add Ceil Cos Exp Greater Less Log MatMul Mul Neg Pow Reciprocal Sigmoid Sin Sqrt Sub Tanh Where"
OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in SAME_NAME.split()},
    "ArgMax": lambda x, axis, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "Cast": cast,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConcatFromSequence": lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis),
    "Constant": lambda value: value,
    "ConstantOfShape": lambda shape, value: value.reshape(()).expand(shape.tolist()),
    "Conv": lambda x, w, b, pads, group, **_: functional.conv1d(functional.pad(x, pads), w, b, groups=group),
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Gather": lambda x, at, axis=0: x[(slice(None),) * (axis % x.ndim) + (at.long(),)],
    "GatherElements": lambda x, at, axis: x.gather(axis, at),
    "Gemm": gemm,
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, w, b, axis, epsilon: functional.layer_norm(x, x.shape[axis:], w, b, epsilon),
    "LSTM": lstm,
    "Max": torch.maximum,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Range": lambda *bounds: torch.arange(*map(int, bounds)),
    "ReduceLogSumExp": reduction(torch.logsumexp),
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceSum": reduction(torch.sum),
    "Reshape": lambda x, shape, allowzero=0: x.reshape([n or x.shape[k] for k, n in enumerate(shape.tolist())]),
    "ScatterND": lambda x, at, updates: x.index_put(at.unbind(-1), updates),
    "SequenceConstruct": lambda *items: list(items),
    "SequenceEmpty": lambda dtype: [],
    "SequenceInsert": lambda items, item: [*items, item],
    "Shape": lambda x: torch.tensor(x.shape, dtype=torch.int64),
    "Slice": sliced,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, sizes, axis: x.split(sizes.tolist(), axis),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": unsqueezed,
}


def run(graph, arguments, outer, leaves):
    """`leaves` collects the initializers, so that every step of a loop sees the same tensors."""
    for weight in graph.initializer:
        value = tensor(onnx.numpy_helper.to_array(weight))
        leaves.setdefault(weight.name, value.requires_grad_(value.is_floating_point()))
    scope = outer.new_child({weight.name: leaves[weight.name] for weight in graph.initializer})
    scope |= zip((value.name for value in graph.input), arguments, strict=True)
    for node in graph.node:
        inputs = [scope[name] if name else None for name in node.input]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if "value" in attributes:
            attributes["value"] = tensor(onnx.numpy_helper.to_array(attributes["value"]))
        if node.op_type == "If":
            results = run(attributes["then_branch" if inputs[0] else "else_branch"], [], scope, leaves)
        elif node.op_type in ("Loop", "Scan"):
            results = run_loop(node, inputs, attributes, scope, leaves)
        elif node.op_type == "Split" and len(inputs) == 1:
            results = inputs[0].chunk(len(node.output), attributes["axis"])
        else:
            results = OPERATORS[node.op_type](*inputs, **attributes)
        scope |= zip(node.output, results if isinstance(results, tuple) else [results], strict=False)
    return tuple(scope[value.name] for value in graph.output)


def run_loop(node, inputs, attributes, scope, leaves):
    rows, body = [], attributes["body"]
    if node.op_type == "Scan":
        assert not any(any(value) for name, value in attributes.items() if name.startswith("scan_"))
        states = inputs[: -attributes["num_scan_inputs"]]
        for items in zip(*inputs[len(states) :], strict=True):
            results = run(body, [*states, *items], scope, leaves)
            states, rows = results[: len(states)], [*rows, results[len(states) :]]
    else:
        limit, going, *states = inputs
        while going and (limit is None or len(rows) < limit):
            going, *results = run(body, [torch.tensor(len(rows)), going, *states], scope, leaves)
            states, rows = results[: len(states)], [*rows, results[len(states) :]]
    return (*states, *map(torch.stack, zip(*rows, strict=True)))


def record(folder):
    graph = onnx.load(folder / "model.onnx").graph
    names = recordings.variables(graph)
    leaves = {name: tensor(array).requires_grad_() for name, array in recordings.inputs_of(folder).items()}
    outputs = run(graph, list(leaves.values()), ChainMap(), leaves)
    loss = sum((y * tensor(recordings.seed_for(y.shape))).sum() for y in outputs if y.is_floating_point())
    gradients = torch.autograd.grad(loss, [leaves[name] for name in names], materialize_grads=True)
    return np.concatenate([recordings.summary(gradient.numpy()) for gradient in gradients])


if __name__ == "__main__":
    folders = [path.parent for root in sys.argv[1:] for path in sorted(Path(root).glob("*/workload.json"))]
    np.savez_compressed(recordings.FILE, **{recordings.key_of(folder): record(folder) for folder in folders})
