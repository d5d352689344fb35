"""Layers that stand around the loops of real models. They have a derivative, and ONNX's own shape rule."""

import math

import numpy as np

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.symbolic import product
from onnxloop.ops.filters import Filters, geometry_of
from onnxloop.ops.infer import infer
from onnxloop.ops.reductions import extremum_vjp, normalization_vjp
from onnxloop.ops.table import Operator, UnknownError, is_pure, register
from onnxloop.ops.terms import Part, Term


def _spatial(node: Node) -> range:
    return range(2, node.inputs[0].rank)


def _by_channel(node: Node, position: int, g: Term) -> Term:
    return g.of(node.inputs[position]).unsqueeze(range(1, node.inputs[0].rank - 1)).cast(g.value.dtype)


def _channel_sums(node: Node, g: Term) -> Term:
    return g.sum([0, *_spatial(node)], keepdims=0)


@register("BatchNormalization")
class BatchNormalization(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if node.attrs.get("training_mode"):
            raise UnknownError("it is in training mode")
        if position == 2:
            return _channel_sums(node, g)
        scale, mean, variance = (_by_channel(node, at, g) for at in (1, 3, 4))
        variance = variance + node.attrs.get("epsilon", 1e-5)
        g = g / variance.op("Sqrt")
        if position in (0, 3):
            return -_channel_sums(node, g * scale) if position else g * scale
        g = g * (g.of(node.inputs[0]) - mean)
        return _channel_sums(node, g if position == 1 else g * (scale * -0.5 / variance))


@register("InstanceNormalization")
class InstanceNormalization(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if position == 2:
            return _channel_sums(node, g)
        return normalization_vjp(node, position, g, _spatial(node), _by_channel(node, 1, g).value)


@register("GlobalAveragePool", "GlobalMaxPool")
class GlobalPool(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        x = node.inputs[0]
        if node.op == "GlobalMaxPool":
            return extremum_vjp("Max", g, g.of(node.output), g.of(x), _spatial(node))
        return (g / g.count(product(x.shape[2:]))).expand(x.shape)


@register("MaxPool")
class MaxPool(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        (x,), count = node.inputs, product(node.output.shape)
        _, positions = g.build.node("MaxPool", [x], 2, **node.attrs | {"storage_order": 0})
        return g.reshape((count,)).scattered(g.of(positions).reshape((count,)).value, 0, (product(x.shape),))


@register("AveragePool")
class AveragePool(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        (x,), taps = node.inputs, node.attrs["kernel_shape"]
        if node.attrs.get("ceil_mode") or not isinstance(channels := x.shape[1], int):
            raise UnknownError("it rounds its size up, or its channels are unknown")
        if not node.attrs.get("count_include_pad"):
            g = g / g.of(1).expand((1, 1, *x.shape[2:])).op("AveragePool", **node.attrs | {"count_include_pad": 1})
        weights = constant(np.full((channels, 1, *taps), 1 / math.prod(taps)), x.dtype)
        return Filters(geometry_of(node, taps), channels).input_gradient(g, weights, x.shape)


@register("ConvTranspose")
class ConvTranspose(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if position == 2:
            return _channel_sums(node, g)
        if "output_shape" in node.attrs:
            raise UnknownError("the padding is automatic")
        x, weights = node.inputs[:2]
        filters = Filters(geometry_of(node, weights.shape[2:]), node.attrs.get("group", 1))
        if position:
            return filters.weight_gradient(g.of(x), g.value, weights.shape)
        return g.op("Conv", weights, **{name: value for name, value in node.attrs.items() if name != "output_padding"})


@register("Dropout")
class Dropout(Operator):
    def passes_gradient(self, node: Node, position: int) -> bool:
        return position == 0

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if is_pure(node):
            return g
        if not any(node.outputs[1:]):  # only the node itself knows what it dropped
            node.set_outputs([node.output, Value("kept")])
            node.stale = True
            infer(node)
        ratio = g.of(node.input(1) or 0.5).cast(g.value.dtype).where(g.of(node.inputs[2]))
        return (g / (1 - ratio)).where(g.of(node.outputs[1]))


@register("CastLike")
class CastLike(Operator):
    def passes_gradient(self, node: Node, position: int) -> bool:
        return position == 0

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        return g


@register("ReverseSequence")
class ReverseSequence(Operator):
    def derivative(self, node: Node, position: int, g: Term) -> Part:
        return g.op("ReverseSequence", node.inputs[1], **node.attrs)
