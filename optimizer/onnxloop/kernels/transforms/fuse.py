"""Fewer nests and fewer buffers: compute values where they are used, and store them where they end up."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from onnxloop.analysis.machine import ANY_CPU
from onnxloop.graph import scalar
from onnxloop.graph.scalar import TRUE, Expr, cast
from onnxloop.graph.symbolic import Dim, Shape, Symbol, estimate, product, stride_of, substitute, symbols
from onnxloop.kernels.cost import ROUND_TRIP, TRANSCENDENTAL, arithmetic, cost_of, counters_of, repeats, weights_in
from onnxloop.kernels.ir import (
    Block,
    Buffer,
    Check,
    Nest,
    Program,
    Role,
    Statement,
    While,
    buffer_of,
    depends,
    extent,
    is_affine,
    position_of,
    redirect,
    walk,
)
from onnxloop.kernels.trace import UNTRACED, Trace

_DEEPEST = 48  # of an expression; keeps recursion and register pressure bounded
_MOST_REDUCTIONS = 6  # in one nest, each with its own accumulators
_LOOKBACK = 40  # statements among which a partner is sought


def fuse(program: Program, trace: Trace = UNTRACED) -> Program:
    program = trace.run(
        program,
        merge_siblings=lambda body: _merge(_live(body), _are_siblings),
        inline=lambda body: _inline(body, _writers(body)),
        hoist_checks=_checks_first,
        join_halves=_join_halves,
    )
    for _ in range(2):  # each step makes room for the other
        program = trace.run(
            program,
            forward_copies=lambda body: _live(_forward(body, _writers(body), _rewritten(body))),
            merge_nests=lambda body: _live(_merge(body, _share_a_buffer)),
        )
    return program


def _writers(body: Block) -> Counter[Buffer]:
    return Counter(buffer_of(target) for statement in walk(body) for target in statement.stores)


def _rewritten(body: Block) -> set[Buffer]:
    return {b for s in walk(body) if isinstance(s, Nest) and s.serial is not None for b in s.writes}


def _live(body: Block) -> Block:
    """Without what no output and no check depends on, and without stores that change nothing."""
    sources: dict[Buffer, list[Buffer]] = {}
    pending: list[Buffer] = []
    for statement in walk(body):
        if not isinstance(statement, Nest):
            pending += map(buffer_of, statement.loads)
            continue
        for target, value in zip(statement.targets, statement.values, strict=True):
            read = [buffer_of(expr) for expr in scalar.walk(target, value) if expr.op == "load"]
            sources.setdefault(buffer_of(target), []).extend(read)
    pending += [buffer for buffer in sources if buffer.role is Role.OUTPUT]
    needed = set()
    while pending:
        if (buffer := pending.pop()) not in needed:
            needed.add(buffer)
            pending += sources.get(buffer, ())

    def prune(block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Nest):
                pairs = zip(statement.targets, statement.values, strict=True)
                if kept := [(t, v) for t, v in pairs if buffer_of(t) in needed and t is not v]:
                    whole = len(kept) == len(statement.targets)
                    yield statement if whole else _storing(statement, kept)
            elif not (isinstance(statement, Check) and statement.holds is TRUE):
                yield statement.with_bodies(prune)

    return tuple(prune(body))


def _storing(nest: Nest, pairs: list[tuple[Expr, Expr]]) -> Nest:
    return replace(nest, targets=tuple(target for target, _ in pairs), values=tuple(value for _, value in pairs))


def _checks_first(block: Block) -> Block:
    """Checks of sizes guard everything, so they lead their block, each once."""
    counts = {statement.count for statement in block if isinstance(statement, While)}
    early = [s for s in block if isinstance(s, Check) and not s.loads and counts.isdisjoint(s.symbols)]
    rest = (statement.with_bodies(_checks_first) for statement in block if statement not in early)
    return (*{(check.axes, check.holds): check for check in early}.values(), *rest)


def _solve(access: Expr, axes: tuple[Symbol, ...], at: Shape) -> dict[Symbol, Dim] | None:
    """The values of `axes` at which `access` is at `at`, if it covers its whole buffer exactly once."""
    solution: dict[Symbol, Dim] = {}
    for i, size, wanted in zip(position_of(access), buffer_of(access).shape, at, strict=True):
        if i == 0 and size == 1:
            continue
        axis = next((axis for axis in axes if i in (axis.dim, size - 1 - axis.dim) and extent(axis) == size), None)
        if axis is None or axis in solution:
            return None
        solution[axis] = wanted if i == axis.dim else size - 1 - wanted
    return solution if len(solution) == len(axes) else None


def _covers(access: Expr, axes: tuple[Symbol, ...]) -> bool:
    return _solve(access, axes, position_of(access)) is not None


class _Use(NamedTuple):
    load: Expr
    statement: Statement
    around: tuple[Statement, ...]  # between the producer's block and the statement


def _uses(buffer: Buffer, block: Block, around: tuple[Statement, ...] = ()) -> Iterator[_Use]:
    for statement in block:
        if buffer in statement.reads:
            yield from (_Use(load, statement, around) for load in statement.loads if buffer_of(load) is buffer)
            for inner in statement.bodies:
                yield from _uses(buffer, inner, (*around, statement))


def _inline(block: Block, writers: Counter[Buffer]) -> Block:
    """Last nest first, so that each producer sees its consumers in their final form."""
    rest: Block = ()
    for statement in reversed(block):
        statement = statement.with_bodies(lambda inner: _inline(inner, writers))
        if isinstance(statement, Nest) and _may_inline(statement, rest, writers) and _pays(statement, rest):
            rest = _inlined(statement, rest)
        else:
            rest = (statement, *rest)
    return rest


def _inlined(producer: Nest, rest: Block) -> Block:
    (target,), (value,) = producer.targets, producer.values
    value = cast(value, buffer_of(target).dtype)
    return redirect(
        rest, {buffer_of(target): lambda at: scalar.substitute(value, _solve(target, producer.axes, at) or {})}
    )


def _may_inline(producer: Nest, rest: Block, writers: Counter[Buffer]) -> bool:
    buffer = buffer_of(producer.targets[0])
    if len(producer.targets) > 1 or buffer.role is not Role.TEMPORARY or writers[buffer] > 1:
        return False
    if not _covers(producer.targets[0], producer.axes):
        return False
    last = max((position for position, statement in enumerate(rest) if buffer in statement.reads), default=-1)
    return last >= 0 and all(producer.reads.keys().isdisjoint(statement.writes) for statement in rest[: last + 1])


def _pays(producer: Nest, rest: Block) -> bool:
    buffer, (value,) = buffer_of(producer.targets[0]), producer.values
    uses, cost = list(_uses(buffer, rest)), arithmetic(value)
    regular = all(is_affine(position_of(load), producer.axes) for load in producer.loads)
    if not cost and regular:
        return True
    evaluations, cost = 0, cost + max(len(producer.loads) - 1, 0)
    for load, consumer, around in uses:
        if not isinstance(consumer, Nest) or value.depth + max(v.depth for v in consumer.values) > _DEEPEST:
            return False
        if consumer.serial is not None or any(written.role is Role.STATE for written in consumer.writes):
            return False  # an update must come last; `_merge` and `_forward` do it in place where they can
        counters = counters_of(consumer)
        loops = [counter for statement in (*around, consumer) for counter in statement.counters]
        in_position = any(
            load in scalar.walk(x.expr) for e in (*consumer.loads, *consumer.targets) for x in scalar.lookups(e)
        )
        if in_position or not is_affine(position_of(load), [*loops, *counters]):
            return False
        if (cost > ROUND_TRIP or not regular) and (not load.symbols.issuperset(loops) or scalar.lookups(load)):
            return False
        each = consumer.trips * estimate(repeats(load, counters))
        if around and arithmetic(value) >= TRANSCENDENTAL and not _fills_vectors(load, consumer):
            return False  # along time it has full vectors, and is off the chain from step to step
        if producer.reductions and (around or not counters.isdisjoint(load.symbols) or not _suits(producer, consumer)):
            return False
        evaluations += each * estimate(product(statement.trips for statement in around))
    if producer.reductions and any(count > 1 for count in Counter(use.load for use in uses).values()):
        return False
    extra = evaluations / max(producer.trips, 1) - 1
    return extra <= 0.1 or (regular and not producer.reductions and extra * cost <= ROUND_TRIP)


def _fills_vectors(load: Expr, consumer: Nest) -> bool:
    sizes = [extent(symbol) for symbol in load.symbols & {*consumer.axes, *counters_of(consumer)}]
    return estimate(product(size for size in sizes if isinstance(size, int))) >= ANY_CPU.lanes


def _by_rows(nest: Nest) -> bool:
    """Whether vectors may have to run along its reductions, which leaves everything else in the nest scalar."""
    return any(all(set(nest.axes).isdisjoint(load.symbols) for load in weights_in(r)) for r in nest.reductions)


def _wants_vectors(nest: Nest) -> bool:
    counters = counters_of(nest)
    costly = any(cost_of(e) >= TRANSCENDENTAL and counters.isdisjoint(e.symbols) for e in scalar.walk(*nest.values))
    return bool(nest.axes) and (costly or (bool(nest.reductions) and not _by_rows(nest)))


def _suits(a: Nest, b: Nest) -> bool:
    clash = (_by_rows(a) and _wants_vectors(b)) or (_by_rows(b) and _wants_vectors(a))
    return not clash and a.serial is b.serial is None and len({*a.reductions, *b.reductions}) <= _MOST_REDUCTIONS


def _share_a_buffer(a: Nest, b: Nest) -> bool:
    return not a.buffers.keys().isdisjoint(b.buffers)


def _are_siblings(a: Nest, b: Nest) -> bool:
    """Reductions of the same tensor, such as its largest element and that element's position."""
    return _by_rows(a) and _by_rows(b) and a.reads.keys() == b.reads.keys()


def _merge(block: Block, related: Callable[[Nest, Nest], bool]) -> Block:
    done: list[Statement] = []
    for statement in block:
        done.append(statement := statement.with_bodies(lambda inner: _merge(inner, related)))
        for position in reversed(range(max(len(done) - _LOOKBACK, 0), len(done) - 1)):
            partner = done[position]
            if not (isinstance(statement, Nest) and isinstance(partner, Nest) and related(partner, statement)):
                continue
            if not (both := _joined(partner, statement)):
                continue
            before: list[Statement] = []
            after: list[Statement] = []
            for other in done[position + 1 : -1]:
                follows = any(depends(other, earlier) for earlier in (partner, *after))
                (after if follows else before).append(other)
            if not any(depends(statement, other) for other in after):
                done[position:] = [*before, both, *after]
                break
    return tuple(done)


def _joined(first: Nest, second: Nest) -> Nest | None:
    """One nest that does both, if each position of `second` depends on the same position of `first` alone."""
    if [*map(extent, first.axes)] != [*map(extent, second.axes)]:
        return None
    if not _suits(first, second) or max(v.depth for v in first.values) + max(v.depth for v in second.values) > _DEEPEST:
        return None
    second = replace(
        second.substituted({b: a.dim for a, b in zip(first.axes, second.axes, strict=True)}), axes=first.axes
    )
    if not first.writes.keys().isdisjoint(second.writes):
        return None
    for reader, writer in (first, second), (second, first):
        if any(buffer_of(load) in writer.writes and load not in writer.targets for load in reader.loads):
            return None
    stored = {t: cast(v, buffer_of(t).dtype) for t, v in zip(first.targets, first.values, strict=True)}
    counters = {extent(reduction.data[1]): reduction.data[1] for reduction in first.reductions}
    values = map(scalar.rewriter(lambda expr: stored.get(expr) or _recounted(expr, counters, second)), second.values)
    return replace(first, targets=first.targets + second.targets, values=(*first.values, *values))


def _recounted(expr: Expr, counters: dict[Dim, Symbol], nest: Nest) -> Expr:
    """A reduction over the counter that its neighbours of the same length use, so that they share their terms."""
    if expr.op != "reduce" or not (shared := counters.get(extent(expr.data[1]))):
        return expr
    if any(not counters_of(nest).isdisjoint(reduction.symbols) for reduction in nest.reductions):
        return expr
    return Expr(
        "reduce", expr.dtype, (scalar.substitute(expr.args[0], {expr.data[1]: shared.dim}),), (expr.data[0], shared)
    )


def _join_halves(block: Block) -> Block:
    """Two copies that each take one side of an axis of length 2, such as the directions, become one to forward."""
    done: list[Statement] = []
    for statement in block:
        both = _both_halves(done[-1], statement) if done else None
        done[len(done) - bool(both) :] = [both or statement]
    return tuple(done)


def _both_halves(a: Statement, b: Statement) -> Nest | None:
    if not (isinstance(a, Nest) and isinstance(b, Nest) and a.serial is b.serial is None):
        return None
    accesses = [*a.targets, *a.values, *b.targets, *b.values]
    if len(accesses) != 4 or any(access.op != "load" or scalar.lookups(access) for access in accesses):
        return None
    if (a.reads, a.writes, [*map(extent, a.axes)]) != (
        b.reads,
        b.writes,
        [*map(extent, b.axes)],
    ) or a.reads == a.writes:
        return None
    side, b = Symbol("i", limit=2), b.substituted({old: new.dim for old, new in zip(b.axes, a.axes, strict=True)})
    target, value = (
        buffer_of(x)(tuple(i + (j - i) * side.dim for i, j in zip(position_of(x), position_of(y), strict=True)))
        for x, y in zip((*a.targets, *a.values), (*b.targets, *b.values), strict=True)
    )
    both = Nest((side, *a.axes), (target,), (value,))
    return both if _covers(value, both.axes) and is_affine(position_of(target), both.axes) else None


def _forward(block: Block, writers: Counter[Buffer], rewritten: set[Buffer]) -> Block:
    """Remove copies by making their source a part of their target from the start."""
    position = len(block)
    while (position := position - 1) >= 0:
        copy = block[position]
        if not isinstance(copy, Nest) or copy.serial is not None:
            continue
        for target, value in zip(copy.targets, copy.values, strict=True):
            if value.op == "load" and (changed := _forwarding(block, position, target, value, writers, rewritten)):
                source, destination = buffer_of(value), buffer_of(target)
                writers[destination] += writers[source] - 1
                rewritten.update([destination] if source in rewritten else [])
                block, position = changed, position + 1
                break
    return tuple(statement.with_bodies(lambda inner: _forward(inner, writers, rewritten)) for statement in block)


def _innermost(access: Expr) -> frozenset[Symbol]:
    return next(filter(None, map(symbols, reversed(position_of(access)))), frozenset())


def _forwarding(
    block: Block, position: int, target: Expr, value: Expr, writers: Counter[Buffer], rewritten: set[Buffer]
) -> Block | None:
    copy, source, destination = block[position], buffer_of(value), buffer_of(target)
    assert isinstance(copy, Nest)
    if source.role is not Role.TEMPORARY or source is destination or source.dtype != destination.dtype:
        return None
    if destination.role is Role.STATE and writers[source] > 1 and source not in rewritten:
        return None  # filled in parts, the state could no longer be cut into tiles
    along = [stride_of(position_of(target)[-1], axis) for axis in _innermost(value) if target.dims]
    turned = _innermost(value) != _innermost(target) and along != [1]
    if turned and any(isinstance(statement, While) and source in statement.writes for statement in block):
        return None  # each step would touch a cache line for each element
    in_a_step = any(symbol.limit is not None for symbol in target.symbols.difference(copy.axes))
    if in_a_step or not _covers(value, copy.axes) or _writers(block[:position])[source] != writers[source]:
        return None
    if (
        any(stride_of(i, axis) is None for i in position_of(target) for axis in copy.axes)
        or not symbols(*destination.shape) <= copy.symbols
    ):
        return None

    def moved(at: Shape) -> Expr:
        solution = _solve(value, copy.axes, at) or {}
        return destination(tuple(substitute(i, solution) for i in position_of(target)))

    touching = [index for index, statement in enumerate(block) if source in statement.buffers]
    first, last = touching[0], touching[-1]
    changed = redirect(block, {source: moved})
    if destination.role is Role.STATE or destination in rewritten:  # both values must never be needed at once
        if any(destination in statement.buffers for statement in block[first + 1 : position]):
            return None
        if any(destination in statement.writes for statement in block[position + 1 : last + 1]):
            return None
        start, old = changed[first], [load for load in block[first].loads if buffer_of(load) is destination]
        in_place = (
            isinstance(start, Nest)
            and writers[source] == 1 + (source in rewritten)
            and all(load in start.targets for load in old)
        )
        if (
            destination in copy.reads
            or destination in block[first].writes
            or (destination in block[first].reads and not in_place)
        ):
            return None
    return changed
