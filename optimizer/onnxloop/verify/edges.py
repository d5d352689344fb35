"""Unusual inputs, made from valid ones: axes of one name at different sizes, and integers that wrap around."""

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

import numpy as np
from onnx import GraphProto

from onnxloop.graph.protos import dims_of
from onnxloop.runtime.session import Feed

Axis = tuple[str, int]  # an input, and one of its axes


def with_names_broken(graph: GraphProto, feed: Feed) -> Iterator[Feed]:
    """The names take turns, since a budget may end the search early."""
    axes: dict[str, list[Axis]] = {}
    for value in graph.input:
        if isinstance(array := feed.get(value.name), np.ndarray):
            for axis, (dim, size) in enumerate(zip(dims_of(value.type) or (), array.shape, strict=False)):
                if isinstance(dim, str) and size:
                    axes.setdefault(dim, []).append((value.name, axis))
    return _in_turns(_apart(feed, shared) for shared in axes.values() if len(shared) > 1)


def with_extreme_integers(feed: Feed, lone: bool) -> Iterator[Feed]:
    """Each integer input alone, then all at once. `lone` includes those of one element, which may be sizes."""
    integers = {
        name: value
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size > (0 if lone else 1)
    }
    yield from _in_turns([feed | {name: value} for value in _extremes(usual)] for name, usual in integers.items())
    if len(integers) > 1:  # a start and a limit, say, that are a few steps apart
        yield feed | {name: _below_largest(usual) for name, usual in integers.items()}


def _apart(feed: Feed, axes: list[Axis]) -> Iterator[Feed]:
    for name, axis in axes:
        yield _resized(feed, [(name, axis)], 1)  # it may broadcast
        yield _resized(feed, [(name, axis)], feed[name].shape[axis] + 2)
        yield _resized(feed, [other for other in axes if other != (name, axis)], 1)


def _resized(feed: Feed, axes: list[Axis], size: int) -> Feed:
    feed = dict(feed)
    for name, axis in axes:
        feed[name] = np.take(feed[name], np.arange(size), axis, mode="wrap")
    return feed


def _extremes(usual: np.ndarray) -> list[np.ndarray]:
    limits = np.iinfo(usual.dtype)
    ends = [np.full_like(usual, limits.max), np.full_like(usual, limits.min)]
    if usual.size == 1:
        return ends
    choices = np.array([limits.max, limits.min, limits.max - 1, limits.min + 1, limits.max // 2 + 1, 1], usual.dtype)
    return [np.resize(choices, usual.shape), *ends]


def _below_largest(usual: np.ndarray) -> np.ndarray:
    return np.asarray(np.iinfo(usual.dtype).max - usual.clip(0), usual.dtype)


def _in_turns(groups: Iterable[Iterable[Feed]]) -> Iterator[Feed]:
    return filter(None, chain.from_iterable(zip_longest(*groups)))
