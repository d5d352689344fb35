"""`recurrent` becomes Scan. In its block, the name of an input or an output stands for one step's row."""

from onnxloop.graph.ir import Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import record
from onnxloop.ops.table import PartialShape, UnknownError
from onnxloop_converters.paddle.program import Op
from onnxloop_converters.paddle.scope import TABLE, Scope, Trace
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.tensors import shape_of


def state_names(op: Op) -> tuple[list[str], list[str]]:
    """What the block calls each state before a step, and after it."""
    linked = op.attrs.get("has_states", bool(op.attrs.get("states")))
    return (op.attrs["ex_states"], op.attrs["states"]) if linked else ([], [])


def loop_of(build: Builder) -> Loop:
    assert isinstance(build.graph.parent, Loop)
    return build.graph.parent


@TABLE.register("recurrent")
def _recurrent(scope: Scope, op: Op) -> None:
    if changed := op.wanted.intersection(op.outputs["overwritten"]):
        raise UnknownError(f"its steps overwrite {min(changed)!r}, which is not one of its states")
    previous, following = state_names(op)
    sequences = [scope.tensor(name) for name in op.inputs["inputs"]]
    initials = [scope.tensor(name) for name in op.inputs.get("initial_states", [])[: len(previous)]]
    outputs = [name for name in op.outputs["outputs"] if name in op.wanted]
    for x in sequences:
        scope.expect_equal(shape_of(sequences[0])[:1], shape_of(x)[:1])
    shapes: list[PartialShape] = [shape_of(initial) for initial in initials]  # as they are at every step
    drafts: list[Scope] = []

    def step(build: Builder, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        bound = dict(zip([*op.inputs["inputs"], *previous], [*rows, *states], strict=True))
        for name, value in bound.items():
            value.name = name
        for state, shape in zip(states, shapes, strict=True):
            record(state, state.dtype, shape)
        drafts.append(inside := scope.inner(build))
        inside.values.update(bound)
        inside.run(op.blocks[0])
        return list(map(inside.tensor, following)), list(map(inside.tensor, outputs))

    while True:
        _, stacks = scan(scope.build, initials, sequences, step, op.attrs.get("reverse", False), f"recurrent:{op.name}")
        loop = loop_of(drafts[-1].build)
        kept = [_kept(scope, shape, carry.next) for shape, carry in zip(shapes, loop.carries, strict=True)]
        if kept == shapes:
            break
        shapes = kept
        loop.remove()
    scope.assign(outputs, stacks)
    scope.shared.traces[op] = Trace(
        [loop], {"inputs": sequences, "initial_states": initials}, drafts[-1].values.maps[0]
    )


def _kept(scope: Scope, shape: PartialShape, following: Value) -> PartialShape:
    if len(shape) != len(shape_of(following)):
        raise UnknownError(f"the state {following.name!r} changes its rank")
    scope.expect_equal(shape, following.shape)
    return tuple(before if before == after else None for before, after in zip(shape, following.shape, strict=True))
