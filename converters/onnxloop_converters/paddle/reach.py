"""Cuts a program down to the ops and the loop variables that the outputs depend on.

Exporters carry every Python variable through a loop, with a dummy first value of any type. Those that are dead go here.
"""

from collections import defaultdict

from onnxloop_converters.paddle.program import GRAD, Block, Op

_STATE_SLOTS = ("inputs", "initial_states")


def cut(block: Block, outputs: list[str]) -> set[str]:
    """Edits the block. Gives the variables that it reads before it writes them."""
    reach = _Reach()
    needed = reach.block(block, set(outputs))
    reach.drop_unneeded(block)
    return needed


def seeds_of(gradient: Op) -> set[str]:
    """All else that a gradient op lists comes from its forward op."""
    return {name for slot, names in gradient.inputs.items() if str(slot).endswith(GRAD) for name in names}


class _Reach:
    def __init__(self) -> None:
        self.results: dict[Op, set[str]] = defaultdict(set)  # of each needed op, the variables that are live after it
        self.step_reads: dict[Op, set[str]] = defaultdict(set)  # what a gradient block reads of a recurrent op's steps
        self.loop_reads: dict[Op, set[str]] = defaultdict(set)

    def block(self, block: Block, after: set[str], private: frozenset[str] | None = None) -> set[str]:
        """The variables that are live before the block."""
        hidden = block.private if private is None else private
        live = after - hidden
        for op in reversed(block.ops):
            if op.differentiated or not live.isdisjoint(op.writes):
                self.op(op, live)
        return (live - hidden) | (after & hidden)

    def op(self, op: Op, live: set[str]) -> None:
        self.results[op] |= live & op.writes
        if op.type == "copy":
            read = {source for source, target in zip(op.inputs["X"], op.outputs["Out"], strict=True) if target in live}
        elif op.type == "if":
            read = set(op.inputs["Cond"]).union(*(self.block(block, live & op.writes) for block in op.blocks))
        elif op.type == "while":
            read = self.loop(op, live)
        elif op.type == "recurrent":
            read = self.recurrent(op)
        elif op.forward:
            op.forward.differentiated = True
            read = seeds_of(op) | (self.recurrent_grad(op, op.forward) if op.type == "recurrent_grad" else set())
        else:
            read = op.reads | op.writes if op.type == "write_to_array" else op.reads
        live -= op.writes
        live |= read

    def loop(self, op: Op, live: set[str]) -> set[str]:
        carried = self.loop_reads[op]  # kept between visits, so that nested loops take no exponential time
        carried |= {op.inputs["Condition"][0], *(live & op.writes)}
        while not (read := self.block(op.blocks[0], carried)) <= carried:
            carried |= read
        self.results[op] |= carried & op.writes
        return carried

    def recurrent(self, op: Op) -> set[str]:
        wanted = self.results[op] | set(op.attrs.get("states", ())) | self.step_reads[op]
        read = self.block(op.blocks[0], wanted, frozenset()) - set(op.attrs.get("ex_states", ()))
        self.results[op] |= read.intersection(op.outputs["overwritten"])  # the next step would see them
        return read.union(*(op.inputs.get(slot, ()) for slot in _STATE_SLOTS))

    def recurrent_grad(self, op: Op, forward: Op) -> set[str]:
        wanted = {name + GRAD for name in forward.attrs.get("ex_states", ())}
        for slot in ("inputs", "parameters"):
            pairs = zip(op.inputs.get(slot, ()), op.outputs.get(slot + GRAD, ()), strict=False)
            wanted |= {name + GRAD for name, outer in pairs if outer in self.results[op]}
        read = {name for name in self.block(op.blocks[0], wanted, frozenset()) if GRAD not in name}
        self.step_reads[forward] |= read
        return set(op.inputs.get("parameters", ()))

    def drop_unneeded(self, block: Block) -> None:
        block.ops = [op for op in block.ops if op in self.results]
        for op in block.ops:
            op.wanted = self.results[op]
            for inner in op.blocks:
                self.drop_unneeded(inner)
