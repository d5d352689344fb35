"""Time other people's models, whole and with each top-level loop cut out.

Each FOLDER holds model.onnx and data*.npz with its inputs, or is a folder of such folders. A loop that is cut out
gets what the rest of the model computed for it as inputs of fixed shapes; its constants stay constants.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import Outcome, contest, our_programs, our_table, runs_of, use_one_core
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from onnxloop.driver.specialize import specialize
from onnxloop.graph.protos import copy_of, names_of, names_read
from onnxloop.runtime.session import Feed, Program, open_session
from onnxloop.verify.inputs import read_sample


def values_of(model: ModelProto, names: list[str], feed: Feed, scratch: Path) -> Feed:
    tapped = copy_of(model)
    del tapped.graph.output[:]
    tapped.graph.output.extend(ValueInfoProto(name=name) for name in names)
    onnx.save(tapped, scratch / "tapped.onnx")
    outputs = open_session(Program(scratch / "tapped.onnx", optimized=False)).run(None, feed)
    return dict(zip(names, outputs, strict=True))


def cut_out(model: ModelProto, loop: NodeProto, feed: Feed, scratch: Path) -> tuple[ModelProto, Feed] | None:
    """The loop as a model of its own, with its inputs; None if it reads or returns a sequence."""
    varying, constant_nodes, used = set(feed), [], set(names_of(model.graph.output))
    for node in model.graph.node:
        used |= names_read(node)
        if node is loop or varying & names_read(node):
            varying.update(node.output)
        else:
            constant_nodes.append(node)
    inputs, outputs = sorted(varying & names_read(loop)), [name for name in loop.output if name in used]
    values = values_of(model, inputs + outputs, feed, scratch)
    if not all(isinstance(value, np.ndarray) for value in values.values()):
        return None

    def declare(name: str) -> ValueInfoProto:
        shape = values[name].shape if name in inputs else [None] * values[name].ndim
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[name].dtype), shape)

    signature = [declare(name) for name in inputs], [declare(name) for name in outputs]
    graph = helper.make_graph([*constant_nodes, loop], "loop", *signature, model.graph.initializer)
    alone = helper.make_model(
        graph, ir_version=max(model.ir_version, 4), opset_imports=model.opset_import, functions=model.functions
    )
    return specialize(alone, outputs), {name: values[name] for name in inputs}


def measure(model: ModelProto, feed: Feed, scratch: Path) -> dict[str, Outcome]:
    folder = Path(tempfile.mkdtemp(dir=scratch))  # a process loads a library's path only once
    onnx.save(model, folder / "model.onnx")
    return contest(runs_of(our_programs(folder / "model.onnx", folder, feed), feed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    paths = [path for root in parser.parse_args().folders for path in sorted(root.rglob("model.onnx"))]
    use_one_core()
    outcomes = {}
    with tempfile.TemporaryDirectory() as name:
        for path in paths:
            model, scratch = onnx.load(path), Path(name)
            feed = read_sample(min(path.parent.glob("data*.npz")), model.graph, {})
            outcomes[path.parent.name] = measure(model, feed, scratch)
            for loop in [node for node in model.graph.node if node.op_type in ("Loop", "Scan")]:
                if alone := cut_out(model, loop, feed, scratch):
                    outcomes[f"{path.parent.name}, {loop.name or loop.op_type} alone"] = measure(*alone, scratch)
    print(our_table(outcomes))


if __name__ == "__main__":
    main()
