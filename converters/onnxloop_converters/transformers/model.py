"""The whole of generation as one model.

encoder; decoder(prompt); choose; Loop(max_new_tokens - 1) { decoder(one token, caches); choose }
"""

import gc
from typing import Any

import numpy as np

from onnxloop.driver.specialize import Pins, Shapes
from onnxloop.driver.stepping import States, Step, filled_like, iterate
from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Graph, Value, constant
from onnxloop.graph.load import Model
from onnxloop.graph.symbolic import temporary_graphs
from onnxloop.io.files import Source
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import declare_inputs, same_named_axes
from onnxloop.passes import prepare
from onnxloop.passes.cleanup.dead_code import remove_dead
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.manager import FixedPoint, Stage, run_pipeline
from onnxloop.passes.pipeline import CLEAN
from onnxloop.passes.rewriting import Context
from onnxloop.passes.versions.assumptions import promise
from onnxloop_converters.transformers.beams import BeamSearch
from onnxloop_converters.transformers.decoder import MASK, Decoder, encode
from onnxloop_converters.transformers.interface import LIMIT, Interface
from onnxloop_converters.transformers.locate import Export
from onnxloop_converters.transformers.parts import Part, joint_header, read_parts
from onnxloop_converters.transformers.rows import columns, length_of
from onnxloop_converters.transformers.scores import Rules
from onnxloop_converters.transformers.search import TOKEN, Sampling, Search
from onnxloop_converters.transformers.settings import Generation, read_settings
from onnxloop_converters.transformers.weights import share_weights


def convert_export(export: Export, pins: dict[str, Any], shapes: Shapes) -> Source:
    with temporary_graphs():
        source = _converted(export, read_settings(export.config, pins), pins, shapes)
    gc.collect()  # graphs are cyclic, and these hold all the weights of the export
    return source


def _converted(export: Export, settings: Generation, pins: Pins, shapes: Shapes) -> Source:
    parts, data_files = read_parts([path for path in (export.encoder, export.first, export.later) if path])
    decoder, encoder = Decoder(parts[export.first], parts[export.later]), None
    if "encoder_hidden_states" in decoder.first.inputs:
        if export.encoder is None:
            raise OnnxloopError(f"{export.first} reads an encoder's output, but encoder_model.onnx is missing")
        encoder = parts[export.encoder]
    interface = Interface(encoder, settings.do_sample, pins, shapes)
    graph = Graph(decoder.first.model.graph.opset, [Value(info.name, info) for info in interface.inputs], "generate")
    declare_inputs(graph, same_named_axes(graph))
    graph.set_outputs([_generate(Builder(graph), encoder, decoder, settings)])
    for part in parts.values():
        part.release()
    _clean(graph)
    model = Model(graph, joint_header(list(parts.values())), [interface.output])
    promise(model, same_named_axes(graph))
    interface.hints(decoder.vocabulary, export.config.with_name("preprocessor_config.json")).write(model.header)
    return Source(prepare.finish(model), data_files=data_files, files=export.files)


def _generate(build: Builder, encoder: Part | None, decoder: Decoder, settings: Generation) -> Value:
    given = {value.name: value for value in build.graph.inputs}
    prompt = given["decoder_input_ids" if encoder else "input_ids"]
    mask = filled_like(build, prompt, constant(1)) if encoder else given["attention_mask"]
    encoded = encode(build, encoder, given) if encoder else {}
    logits, memory = decoder.read_prompt(build, prompt, mask, encoded, settings.num_beams)
    rules = Rules(settings, decoder.vocabulary, length_of(build, prompt), given[LIMIT])
    search = Sampling(rules, given["uniform"]) if settings.do_sample else Search(rules)
    search = BeamSearch(rules) if settings.num_beams > 1 else search
    # The beams of a prompt are still alike, so their caches need no reordering.
    first, _ = search.advance(build, search.start(build, prompt), build.cast(logits, np.float32), constant(0))

    def step(inside: Builder, index: Value, states: States) -> Step:
        logits, kept = decoder.read_token(inside, index, states[TOKEN], {name: states[name] for name in memory})
        made = inside.op("Add", index, constant(1))
        taken, rows = search.advance(inside, states, inside.cast(logits, np.float32), made)
        if rows:
            kept |= {name: inside.op("Gather", cache, rows) for name, cache in kept.items() if name != MASK}
        return Step(taken.states | kept, taken.proceed)

    some = build.op("Greater", given[LIMIT], constant(0))
    limit = build.op("Sub", build.op("Where", some, given[LIMIT], constant(1)), constant(1))
    finals, _ = iterate(build, limit, Step(first.states | memory, first.proceed), step, "generation")
    # The first token is chosen before the loop, even where none is asked for.
    end = build.op("Where", some, constant(2**62), rules.prompt_length)
    return columns(build, search.result(build, finals), 0, end)


def _clean(graph: Graph) -> None:
    """Exports spend most of their nodes on shapes, which are now known: there is one batch size and one new token."""
    context = Context("convert", Settings())
    remove_dead(graph, context)
    share_weights(graph, context)
    run_pipeline([FixedPoint(Stage.CLEAN, CLEAN)], graph, Settings(), Journal())
