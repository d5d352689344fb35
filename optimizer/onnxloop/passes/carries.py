"""A carry that never changes becomes a capture, and carries that always agree become one.

loop(w) { ...; next w = w }   ->   loop { ... reads the outer w }
"""

from onnxloop.graph.loop import Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def simplify_carries(loop: Loop, build: Builder, context: Context) -> None:
    position = 0
    while position < len(loop.carries):
        carry = loop.carries[position]
        twin = next((c for c in loop.carries[:position] if (c.initial, c.next) == (carry.initial, carry.next)), None)
        if carry.next in (carry.current, carry.initial):
            _replace(loop, carry, carry._replace(current=carry.initial, final=carry.initial))
            context.done(loop, "captured carries that never change")
        elif twin:
            _replace(loop, carry, twin)
            context.done(loop, "merged carries that always agree")
        else:
            position += 1


def _replace(loop: Loop, carry: Carry, other: Carry) -> None:
    loop.remove_carry(carry.current)
    carry.current.replace_with(other.current)
    carry.final.replace_with(other.final)
