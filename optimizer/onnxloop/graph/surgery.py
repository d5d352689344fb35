"""graphsurgeon's editing interface for `graph.ir`, where names are mere hints and links are kept in dicts.

graphsurgeon's own algorithms do the work, once names are unique. Only its recursive sort is replaced.
"""

import heapq
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, Self, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnxloop.errors import OnnxloopError
from onnxloop.graph.names import Names
from onnxloop.graph.protos import RANDOM
from onnxloop.graph.symbolic import Shape

Item = TypeVar("Item")


class Links(list[Item]):
    """The `inputs` or `outputs` of a node, a graph or a tensor. Its owner hears of each edit."""

    __slots__ = ("owner",)
    owner: Any

    def __copy__(self) -> list[Item]:
        return list(self)


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def edit(self: Links[Any], *args: Any, **kwargs: Any) -> Any:
        before = list(self)
        result = method(self, *args, **kwargs)
        self.owner.edited(self, before)
        return result

    return edit


for _name in "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort".split():  # noqa: SIM905
    setattr(Links, _name, _reporting(getattr(list, _name)))


def links(owner: object, items: Iterable[Item] = ()) -> Links[Item]:
    made = Links(items)
    made.owner = owner
    return made


class ByIdentity:
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__


class SurgeonTensor(ByIdentity, gs.Tensor):
    """The lists of `gs.Tensor`, as views of the `producer` and `users` of an `ir.Value`."""

    _producers: Links[gs.Node] | None = None
    _readers: Links[gs.Node] | None = None

    @property
    def inputs(self) -> list[gs.Node]:
        self._producers = self._refreshed(self._producers, [self.producer] if self.producer and self.exists else [])
        return self._producers

    @inputs.setter
    def inputs(self, nodes: Iterable[gs.Node]) -> None:
        self.inputs[:] = nodes

    @property
    def outputs(self) -> list[gs.Node]:
        self._readers = self._refreshed(self._readers, [user for user in self.users if isinstance(user, gs.Node)])
        return self._readers

    @outputs.setter
    def outputs(self, nodes: Iterable[gs.Node]) -> None:
        self.outputs[:] = nodes

    def _refreshed(self, last: Links[gs.Node] | None, nodes: list[gs.Node]) -> Links[gs.Node]:
        """An ordinary gs.Node enters itself into the list that it is given, and is kept there until it is adopted."""
        last = links(self) if last is None else last
        list.__setitem__(last, slice(None), [*nodes, *(node for node in last if not isinstance(node, ByIdentity))])
        return last

    def edited(self, nodes: Links[gs.Node], before: list[gs.Node]) -> None:
        side = "outputs" if nodes is self._producers else "inputs"
        now, then = ({id(node): node for node in listed} for listed in (nodes, before))
        for key, node in (then | now).items():
            if (key in now) != (key in then):
                values = getattr(node, side)
                wanted = [*values, self] if key in now else [value for value in values if value is not self]
                (Links if isinstance(node, ByIdentity) else list).__setitem__(values, slice(None), wanted)


class ExportedValues(LazyValues):
    """What graphsurgeon's exporter gets: it renames the tensor in place, and cannot encode every type itself."""

    def __init__(self, source: onnx.TensorProto | np.ndarray, dtype: np.dtype, shape: Shape):
        self.source, self.dtype, self.shape = source, dtype, shape

    @property
    def tensor(self) -> onnx.TensorProto:
        return onnx.numpy_helper.from_array(self.source) if isinstance(self.source, np.ndarray) else copy(self.source)


def sorted_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Producers before readers, with the present order changed as little as possible."""
    nodes = list(dict.fromkeys(graph.live_nodes()))
    place = {node: position for position, node in enumerate(nodes)}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for value in node.reads():
            if value.producer in place:
                readers[place[value.producer]].append(position)
                waiting[position] += 1
    ready = [position for position, count in enumerate(waiting) if not count]
    result = []
    while ready:
        position = heapq.heappop(ready)
        result.append(nodes[position])
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [node for node, count in zip(nodes, waiting, strict=True) if count]:
        raise OnnxloopError(f"the graph has a cycle that reaches {stuck[0]}")
    return result


class SurgeonGraph(ByIdentity, gs.Graph):
    """The methods of `gs.Graph`, for `ir.Graph`."""

    name_idx: int

    def normalize(self) -> None:
        """Adopt what was put in by hand, and give each value a name of its own, as graphsurgeon expects."""
        self.adopt_nodes()
        values = self.values()
        names = Names()
        # Other parts of a model refer to its inputs and stored weights by name, so those choose first.
        for value in sorted(values, key=lambda value: not value.is_named_outside):
            value.name = names.claim(value.name or "value")
        names = Names()
        for node in sorted(self.walk(), key=lambda node: (not node.bodies, not node.name)):
            name = names.claim(node.name or next((value.name for value in node.outputs if value), node.op))
            if not (node.bodies and node.name):  # reports know the copies of a loop by its name
                node.name = name

    def _bodies_first(self, recurse: bool) -> list[Self]:
        return [*(body for node in reversed(list(self.walk())) for body in node.bodies if recurse), self]

    def tensors(self, check_duplicates: bool = False) -> dict[str, gs.Tensor]:
        self.normalize()
        return super().tensors(check_duplicates)

    def node_ids(self) -> Any:
        self.normalize()
        return super().node_ids()

    def _foreign_tensors(self) -> dict[str, gs.Tensor]:
        """graphsurgeon's own misses an outer value that a body returns directly."""
        return {value.name: value for value in self.captures()}

    def layer(self, inputs: Any = None, outputs: Any = None, *args: Any, **kwargs: Any) -> list[gs.Tensor]:
        """Made in an empty graph, since graphsurgeon would walk this one and the users of each input."""
        given = list(inputs or ()), list(outputs or ())
        blanks = [[gs.Variable.empty() if isinstance(x, gs.Tensor) else x for x in side] for side in given]
        scratch = gs.Graph()
        scratch.name_idx = self.name_idx
        scratch.layer(*blanks, *args, **kwargs)
        self.name_idx = scratch.name_idx
        node = self.adopt(scratch.nodes[0])
        for made, side in zip((node.inputs, node.outputs), given, strict=True):
            made[:] = [x if isinstance(x, gs.Tensor) else new for x, new in zip(side, made, strict=True)]
        return self.append(node).outputs

    def cleanup(
        self,
        remove_unused_node_outputs: bool = False,
        recurse_subgraphs: bool = True,
        remove_unused_graph_inputs: bool = False,
        recurse_functions: bool = True,
    ) -> Self:
        """The inputs of a body stay, since they are known by their positions."""
        self.adopt_nodes()
        for scope in self._bodies_first(recurse_subgraphs):
            before = list(scope.nodes)
            drop_inputs = remove_unused_graph_inputs and not scope.parent
            gs.Graph.cleanup(scope, remove_unused_node_outputs, False, drop_inputs, recurse_functions and scope is self)
            for node in set(before).difference(scope.nodes):
                node.remove()
        return self

    def toposort(self, recurse_subgraphs: bool = True, recurse_functions: bool = True, mode: str = "full") -> Self:
        self.normalize()
        if mode != "functions":
            for scope in self._bodies_first(recurse_subgraphs):
                scope.nodes = sorted_nodes(scope)
        if mode != "nodes":
            super().toposort(mode="functions" if mode == "full" else mode)
        return self

    def copy(self, tensor_map: dict[str, gs.Tensor] | None = None) -> gs.Graph:
        """An ordinary `gs.Graph`, which shares only the data of weights with this one."""
        self.normalize()
        plain = super().copy(tensor_map)
        plain.ir_version = self.scopes()[-1].ir_version
        plain.import_domains = self.import_domains and list(self.import_domains)
        return plain

    def fold_constants(
        self,
        fold_shapes: bool = True,
        recurse_subgraphs: bool = True,
        partitioning: str | None = None,
        error_ok: bool = True,
        flatten_subgraphs: bool = True,
        size_threshold: int | None = None,
        should_exclude_node: Callable[[gs.Node], bool] | None = None,
        recurse_functions: bool = True,
    ) -> Self:
        """Shapes and Ifs are left to the passes `fold` and `known-branch`.

        graphsurgeon ignores the range of a Shape, and loses the result of a branch that returns an outer value.
        """

        def excluded(node: gs.Node) -> bool:
            return not _can_fold(node) or bool(should_exclude_node and should_exclude_node(node))

        self.adopt_nodes()
        for scope in reversed(self._bodies_first(recurse_subgraphs)):
            gs.Graph.fold_constants(scope, False, False, partitioning, error_ok, False, size_threshold, excluded, False)
        return self


def _can_fold(node: gs.Node) -> bool:
    standard = not node.domain and onnx.defs.has(node.op) and node.op not in RANDOM
    on_disk = any(isinstance(x, gs.Constant) and x.data_location == onnx.TensorProto.EXTERNAL for x in node.inputs)
    tensors = all(isinstance(y, gs.Constant) or y.type == "tensor_type" for y in node.outputs)
    return standard and tensors and not on_disk and not any(node.subgraphs())
