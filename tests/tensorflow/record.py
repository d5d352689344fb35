"""Records small graphs and what TensorFlow computes for them. Run it where tensorflow-cpu is installed:

python tests/tensorflow/record.py
"""

import tempfile
from pathlib import Path

import numpy as np
from record_cases import CASES, v1
from record_operators import arithmetic, cells, images, layout, reductions
from record_programs import control_flow, functions, recurrent
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow_archives import data_files, f32, i32, write_archive

import tensorflow as tf


def trace(function, specs, form):
    """The graph, with inputs x0, x1, ... and outputs y0, y1, ..."""

    def named(*inputs):
        results = tf.nest.flatten(function(*inputs))
        return [tf.identity(y, f"y{k}") for k, y in enumerate(results)]

    (v1.disable_control_flow_v2 if form == "dataflow" else v1.enable_control_flow_v2)()
    if form in ("lowered", "frozen"):
        traced = tf.function(named, autograph=False).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(traced, lower_control_flow=form == "lowered")
        return frozen.graph.as_graph_def(), [y.name for y in frozen.outputs]
    with tf.Graph().as_default() as graph:
        outputs = named(*(v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs))
    return graph.as_graph_def(), [y.name for y in outputs]


def record_graph(function, feeds, form, free):
    shapes = [[None if axis < free and x.ndim > 1 else n for axis, n in enumerate(x.shape)] for x in feeds[0]]
    shapes = [[None] if free and len(shape) == 1 else shape for shape in shapes]
    specs = [tf.TensorSpec(shape, x.dtype, f"x{k}") for k, (shape, x) in enumerate(zip(shapes, feeds[0], strict=True))]
    graph_def, outputs = trace(function, specs, form)
    graph_def.ClearField("debug_info")
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default() as graph, v1.Session(graph=graph, config=config) as session:
        tf.import_graph_def(graph_def, name="")
        fed = [{f"x{k}:0": x for k, x in enumerate(feed)} for feed in feeds]
        runs = [(feed, dict(zip(outputs, session.run(outputs, feed), strict=True))) for feed in fed]
    return {"model.pb": graph_def.SerializeToString(deterministic=True), **data_files(runs)}


class Tagger(tf.Module):
    def __init__(self):
        self.table, self.matrix = tf.Variable(f32(40, 3)), tf.Variable(f32(3, 3))
        self.scale = tf.Variable(np.float32(0.5))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "ids"), tf.TensorSpec([3], tf.float32, "start")])
    def tag(self, ids, start):
        rows = tf.scan(
            lambda h, row: tf.tanh(tf.linalg.matvec(self.matrix, h) + row), tf.gather(self.table, ids), start
        )
        return {"rows": rows * self.scale, "best": tf.argmax(rows, 1)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "ids")])
    def embed(self, ids):
        return {"vectors": tf.gather(self.table, ids)}


def save_module(folder, **options):
    v1.enable_control_flow_v2()
    module, feed = Tagger(), {"ids": i32([39, 0, 17]), "start": f32(3)}
    signatures = {"serving_default": module.tag, "embed": module.embed}
    tf.saved_model.save(module, folder, signatures, tf.saved_model.SaveOptions(**options))
    return feed, {name: y.numpy() for name, y in sorted(module.tag(**feed).items())}


def save_session(folder):
    """As TensorFlow 1 did, with reference variables, one of them partitioned."""
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.placeholder(tf.int32, [None])
        partitioner = v1.fixed_size_partitioner(2)
        table = v1.get_variable("table", [200, 2], partitioner=partitioner, use_resource=False)
        y = tf.gather(tf.convert_to_tensor(table), ids) + v1.Variable(f32(2), use_resource=False)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, folder, {"ids": ids}, {"y": y})
        feed = i32([199, 0, 100])
        return {"ids": feed}, {"y": session.run(y, {ids: feed})}


def record_saved(save):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "saved_model"
        run = save(str(folder))
        files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != "fingerprint.pb"]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files} | data_files([run])


def main():
    for group in (arithmetic, reductions, layout, images, cells, functions, recurrent):
        group()
    for form in ("dataflow", "functional", "lowered"):
        control_flow(form)
    small_shards = tf.train.experimental.MaxShardSizePolicy(max_shard_size=200)
    saves = {
        "saved_module": save_module,
        "saved_in_shards": lambda folder: save_module(folder, experimental_sharding_callback=small_shards),
        "saved_session": save_session,
    }
    recorded = {name: record_saved(save) for name, save in saves.items()}
    recorded |= {name: record_graph(*details) for name, details in CASES.items()}
    write_archive("tensorflow-2", recorded)


if __name__ == "__main__":
    main()
