"""Adds up the parts of a gradient."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from onnxloop.graph.ir import Value, constant
from onnxloop.graph.symbolic import Dim, Shape, at_most, estimate
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import replaced
from onnxloop.ops.terms import Part, SliceGradient, Term

Parts = defaultdict[Value, list[Part]]  # of the gradient of each value; none means zeros


def total(parts: Sequence[Part], like: Value, build: Builder) -> Term:
    """The gradient of `like`, with its dtype and its symbolic shape."""
    terms = [part for part in parts if isinstance(part, Term)]
    runs: list[list[SliceGradient]] = []
    for part in sorted(
        (part for part in parts if isinstance(part, SliceGradient)), key=lambda part: estimate(part.start)
    ):
        fitting = (run for run in runs if run[-1].axis == part.axis and at_most(run[-1].end, part.start))
        if run := next(fitting, None):
            run.append(part)
        else:
            runs.append([part])
    terms += [_joined(run, like.shape) for run in runs]
    if not terms:
        zero = Term(constant(0, like.dtype), build)
        return zero.expand(like.shape) if like.shape is not None else zero.op("Expand", build.op("Shape", like))
    return functools.reduce(Term.__add__, [term.cast(like.dtype).reshape(like.shape) for term in terms])


def _joined(run: list[SliceGradient], shape: Shape) -> Term:
    """Windows that follow each other, with zeros between them."""
    first, axis = run[0].window, run[0].axis
    pieces: list[Value] = []

    def leave(gap: Dim) -> None:
        if gap != 0:
            pieces.append(first.zeros(replaced(shape, axis, gap)).value)

    reached: Dim = 0
    for part in run:
        leave(part.start - reached)
        pieces.append(part.window.value)
        reached = part.end
    leave(shape[axis] - reached)
    return first.of(first.build.concat(pieces, axis))
