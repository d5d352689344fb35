"""How a recorded program declares its inputs. A size given as a letter is unknown in the saved program."""

import inspect
from typing import NamedTuple

import numpy as np

SIZES = ({"B": 2, "T": 5}, {"B": 3, "T": 8})
CASES = []


class Spec(NamedTuple):
    shape: tuple
    dtype: str
    low: float
    high: float

    @property
    def declared(self):
        return [-1 if isinstance(size, str) else size for size in self.shape]

    def sample(self, sizes, generator):
        shape = [sizes.get(size, size) for size in self.shape]
        low, high = (sizes.get(bound, bound) for bound in (self.low, self.high))
        values = generator.uniform(low, high, shape)
        # Few digits compress well.
        return np.asarray(
            np.round(values * 64) / 64 + 1 / 128 if "float" in self.dtype else np.floor(values), self.dtype
        )


def floats(*shape, low=-2, high=2, dtype="float32"):
    return Spec(shape, dtype, low, high)


def ints(*shape, low=0, high=3, dtype="int64"):
    return Spec(shape, dtype, low, high)


def bools(*shape):
    return Spec(shape, "bool", 0, 2)


class Case(NamedTuple):
    name: str
    build: object
    inputs: dict
    versions: tuple
    sizes: tuple
    training: bool


def case(*specs, versions=(1, 2, 3), sizes=SIZES, training=False):
    def add(build):
        inputs = dict(zip(inspect.signature(build).parameters, specs))  # noqa: B905
        CASES.append(Case(build.__name__, build, inputs, versions, sizes, training))
        return build

    return add


def raw(op, inputs, outputs=("Out",), dtype="float32", **attrs):
    """The first output of an op of the old format that the API of the running version does not emit."""
    import paddle

    helper = (paddle.fluid if paddle.__version__ < "2" else paddle.base).layer_helper.LayerHelper(op)
    results = {slot: helper.create_variable_for_type_inference(dtype) for slot in outputs}
    helper.append_op(type=op, inputs=inputs, outputs=results, attrs=attrs)
    return results[outputs[0]]
