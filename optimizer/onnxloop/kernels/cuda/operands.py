"""Where the operands of a model's CUDA kernels lie: which arrive on the host, and which never leave the device."""

from collections import Counter
from collections.abc import Mapping
from itertools import count

from onnx import ModelProto

from onnxloop.graph.protos import names_defined, names_of, names_read, nested_graphs, nested_nodes
from onnxloop.kernels.ir import Program
from onnxloop.passes.prepare import KERNEL_DOMAIN
from onnxloop.provider.placement import host_made_inputs

RESIDENT = "onnxloop.resident."  # then the number of readers; see resident.c

HostInputs = Mapping[str, set[int]]  # positions, for each kernel


def host_inputs(model: ModelProto, programs: Mapping[str, Program]) -> HostInputs:
    """The sizes, which a kernel reads before it launches, and what ONNX Runtime has on the host anyway."""
    made = host_made_inputs(model, KERNEL_DOMAIN)
    return {
        name: {position for position, axis in program.sizes.values() if axis is None} | made.get(name, set())
        for name, program in programs.items()
    }


def name_residents(model: ModelProto, on_host: HostInputs) -> None:
    """Rename each value that only passes between kernels, so that the glue need not copy it to the host and back.

    The mark is in the model and not in the library, which may also serve a model that reads the value elsewhere.
    """
    graphs = nested_graphs(model.graph)
    taken, serials = set().union(*map(names_defined, graphs)), count()
    for graph in graphs:
        readers, returned = Counter[str](), set(names_of(graph.output))
        needed, made = set(returned), []
        for node in graph.node:
            if node.domain == KERNEL_DOMAIN and node.op_type in on_host:
                readers.update(node.input)
                needed.update(node.input[position] for position in on_host[node.op_type])
                made += node.output
            elif node.domain or node.op_type not in ("Shape", "Size"):
                needed |= names_read(node)
        names = {}
        for name in made:
            number = 0 if name in needed else readers[name]
            if number or (RESIDENT in name and name not in returned):  # the mark of an earlier compilation
                names[name] = next(new for n in serials if (new := f"{RESIDENT}{number}.{n}") not in taken)
        for node in nested_nodes(graph.node) if names else ():
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for info in graph.value_info:
            info.name = names.get(info.name, info.name)
