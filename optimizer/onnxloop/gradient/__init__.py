"""Reverse mode through loops, branches and recurrent operators."""

from onnxloop.gradient.model import differentiate
from onnxloop.gradient.reverse import backpropagate

__all__ = ["backpropagate", "differentiate"]
