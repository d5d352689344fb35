"""The old format spreads one if/else over several ops. They become one `if`.

conditional_block(c) { a = .. };  conditional_block(not c) { b = .. };  y = select_input([b, a], cast(c))
    ->   if c { a = ..; y = a } else { b = ..; y = b }
"""

from onnxloop_converters.paddle.program import Block, Op, control, copy

_BOOL = 0
Test = tuple[str, bool]  # a variable, and whether it is negated


def join_branches(ops: list[Op]) -> list[Op]:
    joined: list[Op] = []
    tests: dict[str, Test] = {}  # variables that only restate a condition
    latest = 0  # the position of the last `if`
    for given in ops:
        op = _as_if(given, tests) or given
        if op.type == "if" and joined and _can_join(joined[latest], joined[latest + 1 :], op):
            first = joined.pop(latest)
            blocks = [Block(a.ops + b.ops, a.private | b.private) for a, b in zip(first.blocks, op.blocks, strict=True)]
            op = control("if", "Cond", op.inputs["Cond"][0], blocks)
        latest = len(joined) if op.type == "if" else latest
        joined.append(op)
        written = op.writes
        tests = {name: test for name, test in tests.items() if name not in written and test[0] not in written}
        if op.type == "logical_not" or (op.type == "cast" and op.attrs.get("in_dtype") == _BOOL):
            (source,), (result,) = op.inputs["X"], op.outputs["Out"]
            name, negated = tests.get(source, (source, False))
            if name != result:
                tests[result] = name, negated != (op.type == "logical_not")
    return joined


def _as_if(op: Op, tests: dict[str, Test]) -> Op | None:
    if op.type == "conditional_block" and op.attrs.get("is_scalar_condition"):
        (flag,), (taken,) = op.inputs["Cond"], op.blocks
        blocks = [taken, Block([])]
    elif op.type == "select_input" and len(op.inputs["X"]) == 2:
        (flag,) = op.inputs["Mask"]
        blocks = [Block([copy(op.outputs["Out"], [name])]) for name in reversed(op.inputs["X"])]
    else:
        return None
    name, negated = tests.get(flag, (flag, False))
    return control("if", "Cond", name, blocks[::-1] if negated else blocks)


def _can_join(first: Op, between: list[Op], second: Op) -> bool:
    """Whether `first` may move down to `second`, and has the same condition there."""
    if first.type != "if" or first.inputs["Cond"] != second.inputs["Cond"] or first.inputs["Cond"][0] in first.writes:
        return False
    hidden = any(
        a.private & (b.reads | b.writes) or b.private & (a.reads | a.writes)
        for a, b in zip(first.blocks, second.blocks, strict=True)
    )
    writes, touched = first.writes, first.reads | first.writes
    return not hidden and all(writes.isdisjoint(op.reads) and touched.isdisjoint(op.writes) for op in between)
