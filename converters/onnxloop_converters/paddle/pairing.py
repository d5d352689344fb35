"""Finds the forward op of each gradient op, in whichever block it is."""

from collections import defaultdict

from onnxloop.errors import OnnxloopError
from onnxloop_converters.paddle.program import EMPTY, GRAD, Block, Op


def forward_type(op: Op) -> str | None:
    """None unless `op` is a gradient op of the old format."""
    if op.type == "cross_entropy_grad2":
        return "cross_entropy2"
    return op.type.removesuffix("_grad") if op.type.endswith("_grad") and "." not in op.type else None


def pair_gradients(block: Block) -> None:
    ops = list(block.walk())
    writers: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in ops:
        for name in op.writes:
            writers[op.type, name].append(op)
    taken: set[Op] = set()
    for op in ops:
        if (kind := forward_type(op)) is None:
            continue
        found = dict.fromkeys(forward for name in _results(op) for forward in writers[kind, name])
        matches = [forward for forward in found if _agree(op, forward)]
        if op.type == "recurrent_grad":
            if len(matches) != 1 or matches[0] in taken:
                raise OnnxloopError(_mismatch(op, len(matches)))
            taken.add(matches[0])
        op.forward = matches[0] if len(matches) == 1 else None


def _results(gradient: Op) -> list[str]:
    """The forward results whose gradients it reads."""
    seeds = (name for slot, names in gradient.inputs.items() if str(slot).endswith(GRAD) for name in names)
    return [name.partition(GRAD)[0] for name in seeds if name != EMPTY] + gradient.inputs.get("outputs", [])


def _agree(gradient: Op, forward: Op) -> bool:
    slots = forward.inputs | forward.outputs
    if gradient.type == "recurrent_grad":
        return all(gradient.inputs.get(slot) == slots.get(slot) for slot in ("inputs", "outputs"))
    return all(names == forward.inputs[slot] for slot, names in gradient.inputs.items() if slot in forward.inputs)


def _mismatch(gradient: Op, count: int) -> str:
    ends = f"inputs {gradient.inputs.get('inputs', [])} and outputs {gradient.inputs.get('outputs', [])}"
    if count == 1:
        return f"several recurrent_grad ops belong to the one recurrent op with {ends}"
    return f"recurrent_grad {gradient.name!r} needs one recurrent op with {ends}, and there are {count or 'none'}"
