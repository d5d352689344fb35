"""Converters from other frameworks, found through the entry-point group `onnxloop.converters`."""
