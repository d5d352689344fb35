"""Whether a result depends on the sign of a zero."""

from onnxloop.graph.ir import Graph, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.table import OPERATORS

_SEARCH_LIMIT = 2000


def sign_of_zero_matters(start: Value) -> bool:
    """Whether a later division could tell -0 from 0. `x + 0` turns one into the other."""
    seen, pending = {start}, [start]
    while pending and len(seen) < _SEARCH_LIMIT:
        value = pending.pop()
        for user in value.users:
            holder = user.parent if isinstance(user, Graph) else user
            if holder is None:
                continue
            divides = holder.op in ("Reciprocal", "Pow") or (holder.op == "Div" and holder.inputs[1] is value)
            if divides or not (holder.bodies or (holder.op in OPERATORS and not holder.domain)):
                return True
            reached = holder.outputs + (holder.body.inputs if isinstance(holder, Loop) else [])
            pending += [value for value in reached if value not in seen]
            seen.update(reached)
    return bool(pending)
