"""What we know of each operator: its shapes, whether it can fail, how it batches, and what each element is."""

from onnxloop.ops import elementwise, indexing, layout, products, reductions, sequences, sources  # noqa: F401
