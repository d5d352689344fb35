"""Random straight-line computations, for the bodies of random loop programs.

Every operation is continuous, or decides against a random threshold, so that rounding cannot change a result much.
"""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

FLOAT, DOUBLE, INT32, INT64, BOOL = (getattr(TensorProto, n) for n in ("FLOAT", "DOUBLE", "INT32", "INT64", "BOOL"))
WIDTHS = (3, 1, 2, 5, 8, 14, 17, 33)
WIDE = (70, 260, 530)  # past the widths at which rewrites and kernels change their plan
OPERATIONS = []


@dataclass(frozen=True)
class Value:
    name: str
    dtype: int
    shape: tuple  # sizes, and the symbols B (a batch), C (1 or B at run time), T (steps) and U (T + 2)

    def info(self):
        return helper.make_tensor_value_info(
            self.name, self.dtype, [d if isinstance(d, int) else None for d in self.shape]
        )


@dataclass
class Shared:
    """What all scopes of one program have in common."""

    draw: object
    dtype: int
    hard: bool  # whether to draw wide tensors, masks and extreme integers, which finite differences cannot take
    inputs: list = field(default_factory=list)
    initializers: list = field(default_factory=list)
    names: int = 0
    extreme: set = field(default_factory=set)  # the integer inputs that are fed numbers near the limits


class Scope:
    def __init__(self, shared, values=()):
        self.shared, self.values, self.nodes = shared, list(values), []
        self.conditions = []  # of the Ifs so far
        self.steps = []  # the step number, in a Loop's body
        self.masked = []  # scores that are only fit to be outputs

    def pick(self, options):
        return options[self.shared.draw(st.integers(0, len(options) - 1))]

    def coin(self):
        return self.shared.draw(st.booleans())

    def recent(self):
        """Later values are likelier, which makes chains and leaves less dead code."""
        return self.pick(self.values[-1:] * 3 + self.values[-3:] * 2 + self.values[::-1])

    def width(self):
        return self.pick(WIDTHS * 2 + WIDE if self.shared.hard else WIDTHS)

    def any_shape(self):
        return (*self.pick([("B",), (), (2,), ("B", 3), (1,)]), self.width())

    def fresh(self, dtype, shape, stem="v"):
        self.shared.names += 1
        return Value(f"{stem}{self.shared.names}", dtype, tuple(shape))

    def input(self, dtype, shape):
        self.shared.inputs.append(self.fresh(dtype, shape, "x"))
        return self.shared.inputs[-1]

    def extreme(self, dtype, shape):
        self.shared.extreme.add(value := self.input(dtype, shape))
        return value

    def constant(self, array, dtype=INT64):
        value = self.fresh(dtype, np.shape(array), "k")
        array = np.asarray(array, helper.tensor_dtype_to_np_dtype(dtype))
        self.shared.initializers.append(numpy_helper.from_array(array, value.name))
        return value

    def weights(self, dtype, shape, scale=0.7):
        return self.constant(scale * np.random.default_rng(self.shared.names).standard_normal(shape), dtype)

    def emit(self, operator, *inputs, dtype=None, shape=None, **attributes):
        """One node; its type is that of its first input unless given."""
        result = self.fresh(dtype or inputs[0].dtype, inputs[0].shape if shape is None else shape)
        self.nodes.append(helper.make_node(operator, [value.name for value in inputs], [result.name], **attributes))
        return result

    def cast(self, value, dtype):
        return value if value.dtype == dtype else self.emit("Cast", value, dtype=dtype, to=dtype)

    def unsqueeze(self, value, axis):
        shape = (*value.shape[:axis], 1, *value.shape[axis:])
        return self.emit("Unsqueeze", value, self.constant([axis]), shape=shape)

    def reduce(self, operator, value, axes, keep):
        shape = [1 if axis in axes else dim for axis, dim in enumerate(value.shape) if keep or axis not in axes]
        return self.emit(operator, value, self.constant(axes), shape=shape, keepdims=int(keep))

    def project(self, value, width):
        shape = (value.shape[-1], width)
        matrix = self.weights(value.dtype, shape, 0.9 / np.sqrt(shape[0]))
        return self.emit("MatMul", value, matrix, shape=(*value.shape[:-1], width))

    def fit(self, value, like):
        """`value`, made to broadcast into `like`."""
        value = self.cast(value, like.dtype)
        if extra := list(range(len(value.shape) - len(like.shape))):
            value = self.reduce("ReduceMean", value, extra, keep=False)
        if has_width(value) and has_width(like) and value.shape[-1] not in (1, like.shape[-1]):
            value = self.project(value, like.shape[-1])
        target = like.shape[len(like.shape) - len(value.shape) :]
        clashes = [axis for axis, dim in enumerate(value.shape) if dim not in (1, target[axis])]
        return self.reduce("ReduceMean", value, clashes, keep=True) if clashes else value

    def partner(self, like):
        kind = self.pick(["value", "value", "constant", "input"])
        if kind == "value":
            return self.fit(self.pick(self.values[::-1]), like)
        dims = like.shape[self.pick(range(len(like.shape) + 1)) :]
        if kind == "constant":
            return self.weights(like.dtype, [dim if isinstance(dim, int) else 1 for dim in dims])
        return self.input(like.dtype, [self.pick([dim, "C" if dim == "B" else 1]) for dim in dims])

    def exceeds(self, value):
        return self.emit("Greater", value, self.weights(value.dtype, (), 0.3), dtype=BOOL)

    def decide(self, value):
        """One boolean that depends on the data."""
        return self.exceeds(self.fit(value, Value("", value.dtype, ())))

    def compute(self, count):
        for _ in range(count):
            value = self.recent()
            self.values.append(
                self.pick(OPERATIONS + HARD_OPERATIONS * self.shared.hard)(self, value) or self.emit("Tanh", value)
            )


def has_width(value):
    return bool(value.shape) and isinstance(value.shape[-1], int)


def operation(function):
    """Registers a way to make a value from another; it returns None where it does not apply."""
    OPERATIONS.append(function)
    return function


@operation
def binary(scope, value):
    operands = [value, scope.partner(value)]
    operator = scope.pick(["Add", "Mul", "Sub", "Max", "Min"])
    return scope.emit(operator, *(operands[::-1] if scope.coin() else operands), shape=value.shape)


OPERATIONS += [binary, binary]


@operation
def unary(scope, value):
    single_only = ["Erf", "Softplus", "Cos", "LeakyRelu", "HardSigmoid", "Elu"] if value.dtype == FLOAT else []
    return scope.emit(scope.pick(["Tanh", "Sigmoid", "Neg", "Abs", "Relu", "Sin", "Identity", *single_only]), value)


@operation
def guarded(scope, value):
    positive = scope.emit("Add", scope.emit("Abs", value), scope.constant(0.5, value.dtype))
    operator = scope.pick(["Div", "Log", "Sqrt", "Reciprocal", "Pow", "Exp"])
    if operator == "Div":
        return scope.emit("Div", scope.partner(value), positive, shape=value.shape)
    if operator == "Pow":
        return scope.emit("Pow", positive, scope.constant(scope.pick([0.5, -2, 0.3]), value.dtype))
    return scope.emit(operator, scope.emit("Neg", positive) if operator == "Exp" else positive)


@operation
def select(scope, value):
    return scope.emit("Where", scope.exceeds(value), scope.partner(value), value, dtype=value.dtype)


@operation
def product(scope, value):
    if not has_width(value):
        return None
    width, depth = scope.width(), value.shape[-1]
    if len(value.shape) == 2 and scope.coin():
        matrix, bias = scope.weights(value.dtype, (width, depth), depth**-0.5), scope.weights(value.dtype, (width,))
        return scope.emit(
            "Gemm", value, matrix, bias, shape=(value.shape[0], width), transB=1, alpha=scope.pick([1.0, 0.5])
        )
    return scope.project(value, width)


@operation
def product_of_values(scope, value):
    if not has_width(value) or len(value.shape) > 3:
        return None
    other = scope.emit("Mul", scope.emit("Tanh", value), scope.constant(1 / value.shape[-1], value.dtype))
    other = scope.emit("Mul", other, scope.partner(value))
    if scope.coin():
        return scope.emit("Einsum", value, other, shape=value.shape[:-1], equation="...i,...i->...")
    rank = len(value.shape)
    row, column = scope.unsqueeze(value, rank - 1), scope.unsqueeze(other, rank)
    if scope.coin() and value.shape[-1] < 16:
        return scope.emit("MatMul", column, row, shape=(*value.shape, value.shape[-1]))
    return scope.emit("MatMul", row, column, shape=(*value.shape[:-1], 1, 1))


@operation
def along_axis(scope, value):
    if not value.shape:
        return None
    axis = scope.pick(range(len(value.shape))[::-1])
    operator = scope.pick(
        ["ReduceSum", "ReduceMax", "ReduceMean", "ReduceLogSumExp", "Softmax", "LogSoftmax", "CumSum"]
    )
    if operator == "CumSum":
        return scope.emit(operator, value, scope.constant(axis), reverse=int(scope.coin()))
    if operator.startswith("Reduce"):
        return scope.reduce(operator, value, [axis], scope.coin())
    return scope.emit(operator, value, axis=axis - len(value.shape) * scope.coin())


@operation
def normalize(scope, value):
    if not has_width(value) or value.dtype != FLOAT:
        return None
    scale, bias = (scope.weights(FLOAT, value.shape[-1:]) for _ in range(2))
    return scope.emit("LayerNormalization", value, scale, bias, epsilon=0.1)


@operation
def rearrange(scope, value):
    shape = value.shape
    if len(shape) < 2:
        return scope.unsqueeze(value, scope.pick(range(len(shape) + 1)))
    if scope.coin() and all(isinstance(dim, int) for dim in shape[-2:]):
        target = scope.constant([0] * (len(shape) - 2) + [-1])
        return scope.emit("Reshape", value, target, shape=(*shape[:-2], shape[-2] * shape[-1]))
    order = scope.shared.draw(st.permutations(range(len(shape))))
    return scope.emit("Transpose", value, shape=[shape[axis] for axis in order], perm=order)


@operation
def cut_or_join(scope, value):
    if not has_width(value):
        return None
    *leading, width = value.shape
    kind = scope.pick(["Concat", "Slice", "Gather", "Split"])
    if kind == "Concat":
        other = scope.emit("Mul", value, scope.partner(value))
        return scope.emit("Concat", value, other, shape=(*leading, 2 * width), axis=-1)
    if kind == "Slice":
        start, step = scope.pick(range(width)), scope.pick([1, 2, -1])
        bounds = (scope.constant([number]) for number in (start, 9999 * step, -1, step))
        return scope.emit("Slice", value, *bounds, shape=(*leading, len(range(width)[start::step])))
    if kind == "Split" and width % 2 == 0:
        halves = [scope.fresh(value.dtype, (*leading, width // 2)) for _ in range(2)]
        scope.nodes.append(helper.make_node("Split", [value.name], [h.name for h in halves], axis=-1, num_outputs=2))
        return scope.emit("Mul", scope.emit("Sigmoid", halves[0]), halves[1])
    indices = scope.constant(scope.pick([-1, [0, -1, 0], [width // 2]]))
    return scope.emit("Gather", value, indices, shape=(*leading, *indices.shape), axis=-1)


@operation
def look_up(scope, value):
    if not has_width(value) or len(value.shape) > 3:
        return None
    *leading, width = value.shape
    untied = scope.emit("Add", value, scope.weights(value.dtype, (width,)))
    if scope.coin():
        best = scope.emit("ArgMax", untied, dtype=INT64, shape=(*leading, 1), axis=-1)
        return scope.emit("GatherElements", value, best, shape=best.shape, axis=-1)
    best = scope.emit("ArgMin", untied, dtype=INT64, shape=leading, axis=-1, keepdims=0)
    return scope.emit("Gather", scope.weights(value.dtype, (width, 5)), best, shape=(*leading, 5))


@operation
def through_integers(scope, value):
    dtype = scope.pick([INT64, INT32])
    numbers = scope.emit("Mul", scope.cast(scope.exceeds(value), dtype), scope.constant(-12, dtype))
    numbers = scope.emit("Add", numbers, scope.constant(5, dtype))
    numbers = scope.emit(scope.pick(["Div", "Mod", "Max"]), numbers, scope.constant(scope.pick([3, -4]), dtype))
    return scope.cast(numbers, value.dtype)


def low_bits(scope, numbers, dtype):
    """A small float that shows whether an integer is exactly right."""
    return scope.emit("Sin", scope.cast(scope.emit("Mod", numbers, scope.constant(1009, numbers.dtype)), dtype))


def wrap_around(scope, value):
    dtype = scope.pick([INT32, INT64])
    number = scope.pick([scope.extreme(dtype, ()), *(scope.cast(step, dtype) for step in scope.steps)])
    operand = scope.constant(scope.pick([1000, -3, 2**30 + 1 if dtype == INT32 else 2**62 + 1]), dtype)
    result = scope.emit(scope.pick(["Add", "Sub", "Mul"]), number, operand)
    kind = scope.pick(["Less", "Max", "Cast", "Div", "bits"])
    if kind == "Less":
        result = scope.cast(scope.emit(kind, result, number, dtype=BOOL), dtype)
    elif kind != "bits":
        other = INT32 + INT64 - dtype
        result = scope.cast(result, other) if kind == "Cast" else scope.emit(kind, result, scope.constant(3, dtype))
    return scope.emit("Add", value, low_bits(scope, result, value.dtype))


def sum_integers(scope, value):
    if not has_width(value):
        return None
    numbers = scope.emit("Mul", scope.cast(scope.exceeds(value), INT32), scope.extreme(INT32, value.shape[-1:]))
    operator = scope.pick(["ReduceSum", "ReduceMean", "ReduceL1", "ReduceMax"])
    return low_bits(scope, scope.reduce(operator, numbers, [len(value.shape) - 1], scope.coin()), value.dtype)


def mask(scope, value):
    if not has_width(value):
        return None
    hidden = np.arange(value.shape[-1]) % 3 == 1
    masked = scope.emit("Add", value, scope.constant(np.where(hidden, scope.pick([-1e9, -np.inf]), 0), value.dtype))
    scope.masked.append(masked)
    return scope.emit("Softmax", masked)


HARD_OPERATIONS = [wrap_around, sum_integers, mask]


@operation
def change_precision(scope, value):
    return scope.cast(value, DOUBLE if value.dtype == FLOAT else scope.shared.dtype)
