"""Loops and branches from callbacks that build their bodies. They carry tensors and tensor arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.graph.symbolic import Dim, Shape, symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, record
from onnxloop.ops.table import PartialShape, UnknownError
from onnxloop_converters.blocks.arrays import TensorArray, differing_axes

State = Value | TensorArray
Branch = Callable[[Builder], Sequence[State]]
Step = Callable[[Builder, list[State]], tuple[Value, Sequence[State]]]  # gives "go on" and the next states
ScanStep = Callable[[Builder, list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]

_MOST_DRAFTS = 32


def branch(build: Builder, condition: Value, if_true: Branch, if_false: Branch, name: str = "") -> list[State]:
    """An If. Both callbacks give equally many states."""
    graphs = {side: Graph(build.opset, name=side) for side in ("then_branch", "else_branch")}
    node = Node("If", [condition], attrs=dict(graphs), name=name)
    node.graph = build.graph
    builders = [Builder(graph) for graph in node.bodies]
    pairs = [_alike(builders, pair) for pair in zip(if_true(builders[0]), if_false(builders[1]), strict=True)]
    for side, graph in enumerate(node.bodies):
        graph.set_outputs(_parts([pair[side] for pair in pairs]))
    node.set_outputs(Value(value.name) for value in node.bodies[0].outputs)
    if not node.outputs:
        node.remove()
        return []
    return _states([first for first, _ in pairs], build.add(node).outputs)


def _alike(builders: list[Builder], pair: tuple[State, State]) -> Sequence[State]:
    """What two branches give for one result, in the same form."""
    a, b = pair
    if not isinstance(a, TensorArray) or not isinstance(b, TensorArray):
        _require_same_kind(a, b)
        return pair
    if a.blank and b.blank:
        return a, b if a.element == b.element else replace(
            b.shaped(builders[1], _seen(builders[1], a.element)), blank=True
        )
    if a.blank:
        a = a.shaped(builders[0], _seen(builders[0], b.element))
    if b.blank:
        b = b.shaped(builders[1], _seen(builders[1], a.element))
    ragged = (*a.ragged, *b.ragged, *differing_axes(a.element, b.element))
    return a.padded(builders[0], ragged), b.padded(builders[1], ragged)


def _require_same_kind(a: State, b: State) -> None:
    if not (isinstance(a, Value) and isinstance(b, Value) and (a.dtype == b.dtype or None in (a.dtype, b.dtype))):
        raise UnknownError("a result has different types on different paths")


def _seen(build: Builder, shape: Shape) -> Shape:
    """`shape`, with 0 for the sizes that are not known here."""
    return tuple(size if build.sees(size) else 0 for size in shape)


def _parts(states: Sequence[State]) -> list[Value]:
    return [part for state in states for part in (state.parts if isinstance(state, TensorArray) else [state])]


def _states(forms: Sequence[State], parts: Sequence[Value]) -> list[State]:
    rest = iter(parts)
    return [
        form.on([next(rest) for _ in form.parts]) if isinstance(form, TensorArray) else next(rest) for form in forms
    ]


def while_loop(build: Builder, condition: Value, initials: Sequence[State], step: Step, name: str = "") -> list[State]:
    """The final states. `step` runs while the condition holds: first `condition`, then the one that it gives.

    A body is built on shapes that hold at every step, so `step` is called again whenever a draft of it shows that they
    do not. Each call must start afresh. Let what the loop never changes be captured, not carried: it stays known.
    """
    return _LoopDrafts(build, build.scalar(condition), list(initials), step, name).finals()


@dataclass
class _Draft:
    loop: Loop
    currents: list[State]
    nexts: list[State]
    proceed: Value


class _LoopDrafts:
    def __init__(self, build: Builder, condition: Value, initials: list[State], step: Step, name: str):
        self.build, self.condition, self.initials, self.step, self.name = build, condition, initials, step, name
        self.counters: dict[int, int] = {}  # from a growing array to the state that counts its elements
        self.guessed: set[int] = set()

    def finals(self) -> list[State]:
        shapes: list[PartialShape | None] = []
        for _ in range(_MOST_DRAFTS):
            first = not shapes
            shapes = shapes or [part.shape for part in _parts(self.initials)]
            draft = self._draft(shapes)
            if self._prepare_arrays(draft, first):
                shapes = []
            elif (kept := self._kept(shapes, draft)) != shapes:
                shapes = kept
            elif not self._drop_false_counters(draft):
                return self._place(draft)
            draft.loop.remove()
        raise UnknownError("the shapes of the loop's states do not settle")

    def _draft(self, shapes: Sequence[PartialShape | None]) -> _Draft:
        loop = Loop(constant(UNLIMITED), Graph(self.build.opset), self.name)
        loop.graph = self.build.graph
        infer(loop)
        parts = [Value(part.name) for part in _parts(self.initials)]
        loop.body.set_inputs([loop.index, *parts])
        for part, initial, shape in zip(parts, _parts(self.initials), shapes, strict=True):
            record(part, initial.dtype, shape, kind=initial.type)
        currents = _states(self.initials, parts)
        for position, counter in self.counters.items():
            lead = _count(self.initials[position]) - _count(self.initials[counter])
            currents[position] = replace(currents[position], length=_count(currents[counter]) + lead)  # type: ignore
        proceed, nexts = self.step(Builder(loop.body), list(currents))
        return _Draft(loop, currents, list(nexts), proceed)

    def _kept(self, shapes: list[PartialShape | None], draft: _Draft) -> list[PartialShape | None]:
        return [
            None
            if shape is None or part.shape is None or len(shape) != part.rank
            else tuple(size if size == new else None for size, new in zip(shape, part.shape, strict=True))
            for shape, part in zip(shapes, _parts(draft.nexts), strict=True)
        ]

    def _prepare_arrays(self, draft: _Draft, first: bool) -> bool:
        """Give the initial arrays the form that a step leaves them in. Says whether any changed."""
        before = list(self.initials)
        for position, (initial, following) in enumerate(zip(before, draft.nexts, strict=True)):
            if not isinstance(initial, TensorArray) or not isinstance(following, TensorArray):
                _require_same_kind(initial, following)
            elif initial.blank and not following.blank:
                self.initials[position] = initial.shaped(self.build, _seen(self.build, following.element))
            elif following.blank and not initial.blank:
                draft.nexts[position] = following.shaped(Builder(draft.loop.body), initial.element).padded(
                    Builder(draft.loop.body), initial.ragged
                )
            elif not initial.blank:
                current = draft.currents[position]
                assert isinstance(current, TensorArray)
                ragged = {*following.ragged, *differing_axes(current.element, following.element)}
                if ragged - set(initial.ragged):
                    self.initials[position] = initial.padded(self.build, tuple(ragged))
                else:
                    draft.nexts[position] = following.padded(Builder(draft.loop.body), initial.ragged)
        changed = self.initials != before
        if first and not changed:
            return self._settle_arrays(draft) or self._guess_counters(draft)
        return changed

    def _settle_arrays(self, draft: _Draft) -> bool:
        """Where the first step broadcasts states and the second keeps their shapes, arrays may still be uniform."""
        pairs = list(zip(self.initials, draft.nexts, strict=True))
        open_arrays = [k for k, (a, _) in enumerate(pairs) if isinstance(a, TensorArray) and not (a.settled or a.blank)]
        widened = any(isinstance(a, Value) and isinstance(b, Value) and a.shape != b.shape for a, b in pairs)
        if not open_arrays or not widened:
            return False
        later = [part.shape for a, b in pairs for part in _parts([b if isinstance(a, Value) else a])]
        if any(shape is None or not self.build.sees(*shape) for shape in later):
            return False
        second = self._draft(later)
        stable = all(
            a.shape == b.shape for a, b in zip(second.currents, second.nexts, strict=True) if isinstance(a, Value)
        )  # type: ignore
        uniform = [k for k in open_arrays if stable and not _is_ragged(second.nexts[k])]
        second.loop.remove()
        for position in uniform:
            self.initials[position] = replace(self.initials[position], settled=True)  # type: ignore[type-var]
        return bool(uniform)

    def _guess_counters(self, draft: _Draft) -> bool:
        """Suppose that an array which grows to hold a counter's position keeps pace with it: writes then append."""
        counters = [
            k
            for k, values in enumerate(zip(self.initials, draft.currents, draft.nexts, strict=True))
            if _counts(*values)
        ]
        guesses = {
            position: counter
            for position, following in enumerate(draft.nexts)
            for counter in counters
            if isinstance(following, TensorArray)
            and position not in self.guessed
            and symbols(_count(draft.currents[counter])) <= symbols(following.length)
        }
        self.counters |= guesses
        self.guessed |= set(guesses)
        return bool(guesses)

    def _drop_false_counters(self, draft: _Draft) -> bool:
        def lead(states: Sequence[State], position: int, counter: int) -> Dim:
            return _count(states[position]) - _count(states[counter])

        false = [k for k, c in self.counters.items() if lead(draft.nexts, k, c) != lead(self.initials, k, c)]
        for position in false:
            del self.counters[position]
        return bool(false)

    def _place(self, draft: _Draft) -> list[State]:
        loop, currents = draft.loop, draft.loop.body.inputs[1:]
        finals = [Value(f"{current.name}_final") for current in currents]
        carries = list(map(Carry, _parts(self.initials), currents, _parts(draft.nexts), finals))
        loop.update(condition=self.condition, proceed=Builder(loop.body).scalar(draft.proceed), carries=carries)
        self.build.add(loop)
        results = _states(self.initials, finals)
        return [replace(state, settled=False) if isinstance(state, TensorArray) else state for state in results]


def _is_ragged(state: State) -> bool:
    return not isinstance(state, TensorArray) or bool(state.ragged)


def _count(state: State) -> Dim:
    """An array's length, or a counter's value."""
    count = state.length if isinstance(state, TensorArray) else state.item
    assert count is not None
    return count


def _counts(*values: State) -> bool:
    """Whether the initial, current and next value are those of a counter that goes up by one."""
    if not all(isinstance(value, Value) and value.item is not None for value in values):
        return False
    return _count(values[2]) - _count(values[1]) == 1


def scan(
    build: Builder,
    initials: Sequence[Value],
    sequences: Sequence[Value],
    step: ScanStep,
    reverse: bool = False,
    name: str = "",
) -> tuple[list[Value], list[Value]]:
    """The final states and the stacked outputs of a loop over axis 0 of `sequences`.

    `step(build, states, rows)` gives the next states and this step's outputs. In reverse, outputs stay aligned with
    their rows. The states must keep their shapes.
    """
    steps = sequences[0].shape[0]
    loop = Loop(build.size(steps), Graph(build.opset), name)
    loop.graph = build.graph
    states = [loop.add_carry(initial, initial.name).current for initial in initials]
    order = (steps - 1, -1) if reverse else (0, 1)
    rows = [loop.add_slice(build.rows(x, 0, *order, steps)) for x in sequences]
    infer(loop)
    nexts, outputs = step(Builder(loop.body), states, rows)
    loop.update(carries=[carry._replace(next=new) for carry, new in zip(loop.carries, nexts, strict=True)])
    stacks = [loop.add_stack(output) for output in outputs]
    build.add(loop)
    return [carry.final for carry in loop.carries], [build.flip(x) if reverse else x for x in stacks]
