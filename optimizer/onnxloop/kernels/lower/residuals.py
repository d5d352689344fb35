"""Gives the sizes of a deep model a new name at each residual connection, so that its layers look alike.

    h1: [broadcast(B, B1)]   h2: [broadcast(B, B1, B2)]   ...   ->   h1: [S1]   h2: [S2]   ...

Each layer's cache or Reshape may add a size to the broadcast. No two layers would then share a kernel, and each kernel
would keep a tensor of every earlier layer alive, only to read its size.
"""

from collections import Counter

from onnxloop.graph.branch import is_if
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.symbolic import Atom, Call, Dim, atoms_of, replace_atoms
from onnxloop.kernels.lower.groups import large_products
from onnxloop.ops.infer import infer, record

_FEW_BROADCASTS = 2  # different ones in a whole model; more are a sign that they grow with its depth


def rename_sizes(graph: Graph) -> None:
    products = set(large_products(graph))
    found = {atom for node in products for size in node.output.shape or () for atom in _broadcasts(size)}
    grows, names = len(found) > _FEW_BROADCASTS, dict[Atom, Dim]()
    depths = Counter[Value]()  # the most products on a path to it
    for node in graph.live_nodes():
        for branch in node.bodies if is_if(node) else ():
            rename_sizes(branch)
        infer(node)
        depth = max((depths[value] for value in node.reads()), default=0) + (node in products)
        depths.update(dict.fromkeys(filter(None, node.outputs), depth))
        if grows and _is_residual(node, depths):
            sizes = enumerate(node.output.shape)
            names |= {atom: node.output.symbol(at).dim for at, n in sizes for atom in _broadcasts(n) if atom.dim == n}
            _rename(node.output, names)
        elif names and node.op == "Reshape" and node.output.shape:  # it may take its sizes from an earlier layer
            _rename(node.output, names)


def _rename(value: Value, names: dict[Atom, Dim]) -> None:
    shape = [replace_atoms(size, lambda atom: names.get(atom, atom.dim)) for size in value.shape]
    record(value, value.dtype, shape, value.content)


def _broadcasts(size: Dim) -> list[Atom]:
    return [atom for atom in atoms_of(size) if isinstance(atom, Call) and atom.function == "broadcast"]


def _is_residual(node: Node, depths: Counter[Value]) -> bool:
    """An attention's mask also goes around products, but its last axis is not fixed."""
    if node.op != "Add" or node.domain or not node.output.shape or not isinstance(node.output.shape[-1], int):
        return False
    return all(value.producer for value in node.inputs) and len({depths[value] for value in node.inputs}) > 1
