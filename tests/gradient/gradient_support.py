"""Gradients against central differences."""

import numpy as np
import onnx

from onnxloop.gradient import differentiate
from onnxloop.kernels.compiler import compile_model
from onnxloop.passes.journal import Journal, Settings
from support import assert_close, session


def is_real(array):
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def compiled_session(model, folder):
    compiled = compile_model(model, Settings(), Journal())
    library = folder / f"kernels{compiled.suffix}"
    library.write_bytes(compiled.library or b"")
    return session(compiled.model, compiled.library and library)


def with_weights_as_inputs(model, names):
    """The model with those of `names` that are initializers as inputs, and their values."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in names}
    del copy.graph.initializer[:]
    copy.graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name not in weights)
    copy.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights.values())
    return copy, {name: onnx.numpy_helper.to_array(tensor) for name, tensor in weights.items()}


def seeds_for(model, outputs):
    random = np.random.default_rng(1)
    return {
        f"{info.name}.grad": random.standard_normal(output.shape).astype(output.dtype)
        for info, output in zip(model.graph.output, outputs, strict=False)
        if is_real(output)
    }


def as_declared(seeds, model, feed):
    """After zero steps, ONNX Runtime gives every symbolic axis of a stacked output the size 0."""
    dims = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    named = {dim.dim_param: size for name, x in feed.items() for dim, size in zip(dims[name], x.shape, strict=True)}

    def exact(name, seed):
        pairs = zip(dims[name], seed.shape, strict=True)
        return np.zeros([named[dim.dim_param] if dim.dim_param else dim.dim_value or size for dim, size in pairs])

    return {name: seed if seed.size else exact(name, seed) for name, seed in seeds.items()}


def assert_derivatives(forward, point, seeds, gradients, tolerance=1e-6):
    """Along a random direction in each variable. `forward` takes float64 and returns the float outputs."""
    random, step = np.random.default_rng(2), 1e-6
    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (point[name].shape, point[name].dtype), name
        direction = random.standard_normal(gradient.shape)
        above, below = (forward(point | {name: np.asarray(point[name] + side * direction)}) for side in (step, -step))
        rows = zip(above, below, seeds.values(), strict=True)
        expected = sum(((a - b) * seed).sum() for a, b, seed in rows if seed.size) / (2 * step)
        terms = gradient * direction
        assert abs(terms.sum() - expected) <= tolerance * (1 + np.abs(terms).sum()), name


def checked(model, feeds, wrt, **options):
    """The gradient model of a float64 model, once its results are those of the model and of central differences."""
    result = differentiate(model, wrt, **options)
    onnx.checker.check_model(result)
    opened, weights = with_weights_as_inputs(model, wrt)
    original, both = session(opened), session(result)
    for feed in feeds:
        expected = original.run(None, feed | weights)
        seeds = as_declared(seeds_for(model, expected), result, feed)
        outputs = both.run(None, feed | seeds)
        assert_close(outputs[: len(expected)], expected)
        gradients = dict(zip(wrt, outputs[len(expected) :], strict=True))
        assert_derivatives(lambda point: filter(is_real, original.run(None, point)), feed | weights, seeds, gradients)
    return result
