"""The pipelines, written out, and what runs one on a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx

from onnxloop.graph.ir import Graph, Node
from onnxloop.graph.load import Model, standard_opset
from onnxloop.passes import catalog as p
from onnxloop.passes.catalog import PASSES
from onnxloop.passes.journal import Entry, Journal, Settings
from onnxloop.passes.manager import FixedPoint, Pass, Pipeline, Stage, run_pipeline
from onnxloop.passes.motion.strip_mining import strip_mine
from onnxloop.passes.ort.lower_loops import lower_loops
from onnxloop.passes.plugins import Script, installed_passes, run_scripts
from onnxloop.passes.prepare import OLDEST_OPSET, prepare
from onnxloop.passes.rewriting import Context
from onnxloop.passes.versions.assumptions import Assumptions
from onnxloop.passes.versions.multiversion import Multiversioned, multiversion

CLEAN = (p.FOLD, p.KNOWN_BRANCH, p.SIMPLIFY, p.COMMON, p.CARRIES, p.DEAD_CODE)
_BRANCHES = (p.ROWS, p.NESTS, p.BRANCHES, p.SPECULATE)
_INDUCTION = (p.COUNTERS, p.WIDEN, p.MASKED_READS, p.HOIST)
_SCAN_FORM = (p.LISTS, p.SEQUENCES, p.ACCUMULATORS, p.SLICES, p.CAPTURES, p.STACKS)
_INDEXING = (p.MASKS, p.ASSIGNMENTS, p.PIECES)
_LOOPS = (*_INDEXING, *_BRANCHES, *_INDUCTION, p.UNSWITCH, *_SCAN_FORM)
_BATCHING = (p.BATCH_INPUTS, p.WINDOWS, p.BATCH_OUTPUTS)
_MOTION = (*_BATCHING, p.KNOWN_CARRIES, p.LAST_VALUES, p.SPLIT_PRODUCTS, p.DISTRIBUTE)
_PRODUCTS = (p.MERGE_PRODUCTS, p.GATES, p.FOLD_PRODUCTS, p.CONTRACTIONS)


def ort_cpu() -> Pipeline:
    """For ONNX Runtime's own operators on the CPU."""
    structure = (*CLEAN, p.REROLL, *_LOOPS, p.SINK)
    motion = (*structure, *_MOTION)
    recurrences = (*motion, p.CELLS, p.CELL_STEPS, p.DIRECTIONS, p.LINEAR_SCANS)
    steps = (*recurrences, *_PRODUCTS, p.SIGNS, p.RESHAPES, p.MERGE_LOOPS)
    return _strip_mined(
        [FixedPoint(Stage.CLEAN, CLEAN), p.FLOAT16, FixedPoint(Stage.STRUCTURE, structure)],
        [
            FixedPoint(Stage.MOTION, motion),
            FixedPoint(Stage.RECURRENCES, recurrences),
            p.BLOCKED_SCANS,  # once, like LOG_SUMS: each leaves a loop that it would take again
            FixedPoint(Stage.RECURRENCES, recurrences),
            p.LOG_SUMS,
            FixedPoint(Stage.STEPS, steps),
            FixedPoint(Stage.UNROLL, (*steps, p.UNROLL)),
        ],
    )


def ort_cuda() -> Pipeline:
    """For the CUDA provider's operators, which compute in float16, and for which each node is a launch."""
    structure = (*CLEAN, p.CUDA_CELLS, p.REROLL, *_LOOPS, p.SINK)
    motion = (*structure, *_MOTION)
    recurrences = (*motion, p.CUDNN_CELLS, p.CELL_STEPS, p.DIRECTIONS, p.LINEAR_SCANS)
    steps = (*recurrences, *_PRODUCTS, p.SIGNS, p.RESHAPES, p.MERGE_LOOPS, p.CUDA_OPS)
    return _strip_mined(
        [FixedPoint(Stage.CLEAN, CLEAN), FixedPoint(Stage.STRUCTURE, structure)],
        [
            FixedPoint(Stage.MOTION, motion),
            FixedPoint(Stage.RECURRENCES, recurrences),
            p.BLOCKED_SCANS,
            FixedPoint(Stage.STEPS, steps),
            FixedPoint(Stage.UNROLL, (*steps, p.UNROLL)),
        ],
    )


def kernels(device: str, stays_outside: Callable[[Node], bool]) -> Pipeline:
    """Before the kernel compiler, which fuses and tiles a step itself, and leaves some nodes to ONNX Runtime."""
    structure = (*CLEAN, p.REROLL_ALL if device == "cuda" else p.REROLL_RAGGED, *_LOOPS)
    batching = (p.BATCH_INPUTS_THAT_STAY_SMALL, p.WINDOWS, p.BATCH_OUTPUT_PRODUCTS)
    layers = () if device == "cuda" else (p.DISTRIBUTE,)  # there a loop is one launch, and has no strips
    motion = (*structure, *batching, p.KNOWN_CARRIES, p.LAST_STEP, p.SPLIT_PRODUCTS, *layers)
    recurrences = (*motion, p.CELL_STEPS, p.DIRECTIONS)
    steps = (*recurrences, p.SIGNS)
    first: Pipeline = [FixedPoint(Stage.CLEAN, CLEAN), p.FLOAT16_EVERYWHERE, FixedPoint(Stage.STRUCTURE, structure)]
    then: Pipeline = [
        FixedPoint(Stage.MOTION, motion),
        FixedPoint(Stage.RECURRENCES, recurrences),
        FixedPoint(Stage.STEPS, steps),
        FixedPoint(Stage.UNROLL, (*steps, p.UNROLL_SINGLE_STEPS)),
    ]
    if device == "cuda":  # strips would cost a loop its single launch
        return _with_plugins([*first, *then, p.ORDER, FixedPoint(Stage.ORDER, ())])
    return _strip_mined(first, then, stays_outside)


# A branch that was not taken may hold a NaN, which the gradient of a Where would spread, so nothing is speculated.
# Unswitching multiplies the loops, and hides the sequences that they build behind an If.
BEFORE_GRADIENT: Pipeline = [
    FixedPoint(Stage.CLEAN, CLEAN),
    p.FLOAT16,
    FixedPoint(Stage.STRUCTURE, (*CLEAN, p.REROLL_ALL, p.ROWS, p.NESTS, p.BRANCHES, *_INDUCTION, *_SCAN_FORM, p.SINK)),
]
AFTER_GRADIENT: Pipeline = [FixedPoint(Stage.CLEAN, CLEAN), FixedPoint(Stage.STRUCTURE, (*CLEAN, p.HOIST, p.SLICES))]


def _strip_mined(first: Pipeline, then: Pipeline, is_held: Callable[[Node], bool] | None = None) -> Pipeline:
    """Between the two, long loops get a copy in strips. Both run on one strip, to learn how much it holds."""
    blocks = replace(p.BLOCKS, run=partial(strip_mine, pipeline=_with_plugins([*first, *then]), is_held=is_held))
    return _with_plugins([*first, blocks, *then, p.ORDER, FixedPoint(Stage.ORDER, ())])


def _with_plugins(pipeline: Pipeline) -> Pipeline:
    plugins = [entry for entry in installed_passes() if isinstance(entry, Pass)]

    def joined(step: FixedPoint) -> FixedPoint:
        return FixedPoint(step.stage, [*step.passes, *(x for x in plugins if x.stage <= step.stage)])

    return [joined(step) if isinstance(step, FixedPoint) else step for step in pipeline]


def all_passes() -> list[Pass | Script]:
    """Ours, then those of other packages."""
    return [*PASSES, *installed_passes()]


def rewritten(
    proto: onnx.ModelProto, settings: Settings, journal: Journal, stays_outside: Callable[[Node], bool] | None = None
) -> Multiversioned | None:
    """The model after all passes, with its loops still in the loop view. With `stays_outside`, it is for kernels."""
    if stays_outside:
        pipeline = kernels(settings.device, stays_outside)
    else:
        pipeline = ort_cuda() if settings.device == "cuda" else ort_cpu()

    proto = run_scripts(proto, settings, journal)

    def prepared(assumed: Assumptions, log: Journal) -> Model | None:
        model = prepare(proto, context := Context("loops", settings), assumed)
        for line in context.entries:
            log.add(line)
        return model

    def optimize(graph: Graph, log: Journal) -> None:
        run_pipeline(pipeline, graph, settings, log)

    result = multiversion(proto, prepared, optimize, settings, journal, vectorized=bool(stays_outside))
    if result is None:
        journal.add(Entry("loops", False, "", "", f"ONNX cannot convert the model to opset {OLDEST_OPSET}"))
    return result


def worth_writing(original: onnx.ModelProto, journal: Journal) -> bool:
    """An old opset is only raised for more than a clean-up."""
    tidying = {entry.name for entry in PASSES if entry.stage in (Stage.CLEAN, Stage.ORDER)}
    return standard_opset(original) >= OLDEST_OPSET or not tidying.issuperset(journal.rewrites_done())


def optimize_model(proto: onnx.ModelProto, settings: Settings, journal: Journal) -> onnx.ModelProto:
    result = rewritten(proto, settings, journal)
    if result is None or not worth_writing(proto, journal):
        return proto
    for version in result.versions:
        lower_loops(version.graph, settings.device)
    return result.written(journal)
