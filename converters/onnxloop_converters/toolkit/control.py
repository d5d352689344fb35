"""Loops and branches from callbacks that build their bodies. They carry tensors and tensor arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.graph.scalar import INT32_SIZE, ignoring_overflow, index
from onnxloop.graph.symbolic import Dim, Symbol, symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, joined_shape, record
from onnxloop.ops.table import PartialShape, UnknownError
from onnxloop_converters.toolkit.arrays import TensorArray, differing_axes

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
        return a, replace(_shaped_like(builders[1], b, a), blank=True)
    a = _shaped_like(builders[0], a, b) if a.blank else a
    b = _shaped_like(builders[1], b, a) if b.blank else b
    ragged = (*a.ragged, *b.ragged, *differing_axes(a.element, b.element))
    return a.padded(builders[0], ragged), b.padded(builders[1], ragged)


def _require_same_kind(a: State, b: State) -> None:
    if not (isinstance(a, Value) and isinstance(b, Value) and (a.dtype == b.dtype or None in (a.dtype, b.dtype))):
        raise UnknownError("a result has different types on different paths")


def _shaped_like(build: Builder, blank: TensorArray, other: TensorArray) -> TensorArray:
    """A size that is not known here starts at 0, and writing pads it."""
    return blank.shaped(build, tuple(size if build.sees(size) else 0 for size in other.element))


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


class _Draft(NamedTuple):
    loop: Loop
    currents: list[State]
    nexts: list[State]
    proceed: Value


class _LoopDrafts:
    """Starts from the facts of the first step, and weakens them until a step keeps them: a proof by induction."""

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
            if self._reform(draft) or (first and (self._settle_arrays(draft) or self._guess_counters(draft, shapes))):
                shapes = []
            elif (kept := list(map(joined_shape, shapes, (part.shape for part in _parts(draft.nexts))))) != shapes:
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
        for number in {currents[counter] for counter in self.counters.values()}:
            assert isinstance(number, Value)
            bounded = Symbol(origin=(number, None), span=(-INT32_SIZE, INT32_SIZE))  # as its array's length is
            record(number, number.dtype, number.shape, np.full(number.shape, index(bounded.dim, number.dtype), object))
        for position, counter in self.counters.items():
            length = _count(currents[counter]) + _lead(self.initials, position, counter)
            currents[position] = replace(_arrays(currents)[position], length=length)
        proceed, nexts = self.step(Builder(loop.body), list(currents))
        return _Draft(loop, currents, list(nexts), proceed)

    def _reform(self, draft: _Draft) -> bool:
        """Give each array one form before and after a step. Says whether an initial one had to change."""
        before, inside = list(self.initials), Builder(draft.loop.body)
        for position, (initial, following) in enumerate(zip(before, draft.nexts, strict=True)):
            if not isinstance(initial, TensorArray) or not isinstance(following, TensorArray):
                _require_same_kind(initial, following)
            elif following.blank:
                draft.nexts[position] = following.shaped(inside, initial.element).padded(inside, initial.ragged)
            elif initial.blank:
                self.initials[position] = _shaped_like(self.build, initial, following)
            else:
                element = _arrays(draft.currents)[position].element
                if ragged := {*following.ragged, *differing_axes(element, following.element)} - set(initial.ragged):
                    self.initials[position] = initial.padded(self.build, tuple(ragged))
                draft.nexts[position] = following.padded(inside, initial.ragged)
        return self.initials != before

    def _settle_arrays(self, draft: _Draft) -> bool:
        """A state that only the first step broadcasts has no one shape, but what is written from it may have one."""
        arrays = _arrays(self.initials)
        later = [arrays.get(position, state) for position, state in enumerate(draft.nexts)]
        shapes = [part.shape for part in _parts(later)]
        unsettled = [position for position, array in arrays.items() if not (array.settled or array.blank)]
        widened = shapes != [part.shape for part in _parts(self.initials)]
        if not (unsettled and widened) or any(shape is None or not self.build.sees(*shape) for shape in shapes):
            return False
        second = self._draft(shapes)
        second.loop.remove()
        written = _arrays(second.nexts)
        if shapes != [part.shape for part in _parts([arrays.get(k, state) for k, state in enumerate(second.nexts)])]:
            return False
        uniform = [k for k in unsettled if not written[k].ragged and written[k].element == arrays[k].element]
        for position in uniform:
            self.initials[position] = replace(arrays[position], settled=True)
        return bool(uniform)

    def _guess_counters(self, draft: _Draft, shapes: Sequence[PartialShape | None]) -> bool:
        """Suppose that an array which grows to hold a counter's position keeps pace with it: writes then append."""
        lengths = {position: array.length for position, array in _arrays(draft.currents).items()}
        if all(k in self.guessed or array.length == lengths[k] for k, array in _arrays(draft.nexts).items()):
            return False
        with ignoring_overflow():
            draft = self._draft(shapes)
        draft.loop.remove()
        courses = enumerate(zip(self.initials, draft.currents, draft.nexts, strict=True))
        counters = [position for position, course in courses if _counts(*course)]
        guesses = {
            position: counter
            for position, array in _arrays(draft.nexts).items()
            for counter in counters
            if position not in self.guessed and symbols(_count(draft.currents[counter])) <= symbols(array.length)
        }
        self.counters |= guesses
        self.guessed |= set(guesses)
        return bool(guesses)

    def _drop_false_counters(self, draft: _Draft) -> bool:
        guessed = self.counters
        self.counters = {k: c for k, c in guessed.items() if _lead(draft.nexts, k, c) == _lead(self.initials, k, c)}
        return self.counters != guessed

    def _place(self, draft: _Draft) -> list[State]:
        loop, currents = draft.loop, draft.loop.body.inputs[1:]
        finals = [Value(f"{current.name}_final") for current in currents]
        carries = list(map(Carry, _parts(self.initials), currents, _parts(draft.nexts), finals))
        loop.update(condition=self.condition, proceed=Builder(loop.body).scalar(draft.proceed), carries=carries)
        self.build.add(loop)
        results = _states(self.initials, finals)
        return [replace(state, settled=False) if isinstance(state, TensorArray) else state for state in results]


def _arrays(states: Sequence[State]) -> dict[int, TensorArray]:
    return {position: state for position, state in enumerate(states) if isinstance(state, TensorArray)}


def _count(state: State) -> Dim:
    """An array's length, or a counter's value."""
    count = state.length if isinstance(state, TensorArray) else state.item
    assert count is not None
    return count


def _lead(states: Sequence[State], array: int, counter: int) -> Dim:
    return _count(states[array]) - _count(states[counter])


def _counts(initial: State, current: State, following: State) -> bool:
    """Whether the state is a counter that goes up by one."""
    numbers = all(isinstance(state, Value) and state.item is not None for state in (initial, current, following))
    return numbers and _count(following) - _count(current) == 1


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
    first, direction = (steps - 1, -1) if reverse else (0, 1)
    rows = [loop.add_slice(build.rows(x, 0, first, direction, steps)) for x in sequences]
    infer(loop)
    nexts, outputs = step(Builder(loop.body), states, rows)
    loop.update(carries=[carry._replace(next=new) for carry, new in zip(loop.carries, nexts, strict=True)])
    stacks = [loop.add_stack(output) for output in outputs]
    build.add(loop)
    return [carry.final for carry in loop.carries], [build.flip(x) if reverse else x for x in stacks]
