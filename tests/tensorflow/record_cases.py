"""How `record.py`'s cases are declared. A case is a function of arrays, with one or more feeds."""

import inspect

import numpy as np

import tensorflow as tf

v1, raw = tf.compat.v1, tf.raw_ops
CASES = {}


def case(name, function, *feeds, form="dataflow", free=1):
    """Each feed is a list of arrays. `free` leading sizes of each are unknown to the graph."""
    CASES[name] = function, [list(map(np.asarray, feed)) for feed in feeds], form, free


def each(names, **attrs):
    """A function that applies each of the named operators to its arguments."""

    def apply(name, inputs):
        op = getattr(raw, name)
        return op(**dict(zip(inspect.signature(op).parameters, inputs, strict=False)), **attrs)

    return lambda *inputs: [apply(name, inputs) for name in names.split()]
