"""The blocks of a group pass each other the results of a distributed nest through epoch-tagged slots.

distributed i: y[i] = f(i)      ->      next_epoch slots
                                        distributed i: slots[0, i] = f(i)
                                        on each block, for i: y[i] = slots[0, i]
"""

from collections.abc import Iterator
from dataclasses import replace

from onnxloop.graph.scalar import FLOAT32
from onnxloop.kernels.cuda.ir import Barrier, Level, NextEpoch, ThreadMapping, expand
from onnxloop.kernels.cuda.launches import Launch
from onnxloop.kernels.ir import Buffer, Nest, Statement, extent


def lower_all_gathers(launch: Launch) -> Launch:
    return replace(launch, body=expand(launch.body, _lowered))


def _lowered(nest: Statement, level: Level) -> Iterator[Statement]:
    if not isinstance(nest, Nest) or not isinstance(plan := nest.plan, ThreadMapping) or not plan.all_gather:
        yield nest
        return
    values = tuple(dict.fromkeys(nest.values))
    slots = Buffer("slots", FLOAT32, (len(values), *map(extent, nest.axes)))
    slot_of = {value: slots((number, *(axis.dim for axis in nest.axes))) for number, value in enumerate(values)}
    yield NextEpoch(slots, plan.all_gather.heartbeat)
    yield Nest(nest.axes, tuple(slot_of.values()), values, plan=replace(plan, all_gather=None))
    if nest.reads.keys() & nest.writes.keys():  # one thread reads a state, and another stores its new value
        yield Barrier(level)
    yield replace(nest, values=tuple(slot_of[value] for value in nest.values), plan=plan.all_gather)
