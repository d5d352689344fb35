"""The translations of all ops without blocks. Importing this package puts them into the table."""

from onnxloop_converters.paddle.operators import (  # noqa: F401
    arrays,
    creation,
    elementwise,
    images,
    indexing,
    layers,
    layout,
    quantization,
    reductions,
    sequences,
)
