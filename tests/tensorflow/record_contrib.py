"""Records programs that only TensorFlow 1 can build. Run it on Python 3.7, with tensorflow 1.15:

python tests/tensorflow/record_contrib.py
"""

from tensorflow.contrib import crf, rnn, seq2seq
from tensorflow_archives import data_files, f32, i32, write_archive

import tensorflow as tf


def stacked_cells(x, lengths):
    cells = rnn.MultiRNNCell([rnn.LSTMCell(3, use_peepholes=True), rnn.ResidualWrapper(rnn.GRUCell(3))])
    return tf.nn.dynamic_rnn(cells, x, lengths, dtype=tf.float32)


def bidirectional(x, lengths):
    return tf.nn.bidirectional_dynamic_rnn(rnn.GRUCell(3), rnn.LSTMBlockCell(3), x, lengths, dtype=tf.float32)


def rnn_gradient(x, lengths):
    y, _ = tf.nn.dynamic_rnn(rnn.GRUCell(2), x, lengths, dtype=tf.float32)
    return tf.gradients(y * y, [x, *tf.trainable_variables()])


def tagger(x, lengths):
    likelihood, transitions = crf.crf_log_likelihood(x, tf.argmax(x, 2, output_type=tf.int32), lengths)
    return tf.reshape(likelihood, [-1]), crf.crf_decode(x, transitions, lengths)


def beam_search(x, lengths):
    memory, lengths = seq2seq.tile_batch((x, lengths), 3)
    cell = seq2seq.AttentionWrapper(rnn.GRUCell(4), seq2seq.LuongAttention(4, memory, lengths))
    start, words = cell.zero_state(tf.shape(memory)[0], tf.float32), tf.layers.Dense(5, use_bias=False)
    decoder = seq2seq.BeamSearchDecoder(cell, tf.constant(f32(5, 2)), tf.fill(tf.shape(x)[:1], 0), 2, start, 3, words)
    result, _, counts = seq2seq.dynamic_decode(decoder, maximum_iterations=6)
    return result.predicted_ids, result.beam_search_decoder_output.scores, counts


def record(program, feeds):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.set_random_seed(0)
        inputs = [tf.placeholder(tf.float32, [None, None, 4], "x"), tf.placeholder(tf.int32, [None], "lengths")]
        outputs = {f"y{k}:0": tf.identity(y, f"y{k}") for k, y in enumerate(tf.nest.flatten(program(*inputs)))}
        session.run(tf.global_variables_initializer())
        runs = [(feed, session.run(outputs, feed)) for feed in feeds]
        names = [y.op.name for y in outputs.values()]
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), names)
    return {"model.pb": frozen.SerializeToString(deterministic=True), **data_files(runs)}


def main():
    feeds = [{"x:0": f32(len(n), max(n) + extra, 4), "lengths:0": i32(n)} for n, extra in (([4, 1, 2], 1), ([1], 0))]
    programs = (stacked_cells, bidirectional, rnn_gradient, tagger, beam_search)
    write_archive("tensorflow-1.15", {program.__name__: record(program, feeds) for program in programs})


if __name__ == "__main__":
    main()
