"""The one list of passes, and the rounds in which they run."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache, wraps
from importlib.metadata import entry_points

import onnx

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.graph.ir import Graph
from onnxloop.graph.load import Model, standard_opset
from onnxloop.passes.cleanup.branches import simplify_branches, unswitch
from onnxloop.passes.cleanup.common import share_common
from onnxloop.passes.cleanup.dead_code import remove_dead
from onnxloop.passes.cleanup.float16 import widen_float16
from onnxloop.passes.cleanup.fold import fold
from onnxloop.passes.cleanup.known_branch import take_known_branch
from onnxloop.passes.cleanup.simplify import simplify
from onnxloop.passes.cleanup.speculate import speculate
from onnxloop.passes.journal import Entry, Journal, Settings
from onnxloop.passes.loops.accumulators import stack_accumulators
from onnxloop.passes.loops.carries import simplify_carries
from onnxloop.passes.loops.counters import count_steps
from onnxloop.passes.loops.known_carries import slice_known_carries
from onnxloop.passes.loops.nests import flatten_nest
from onnxloop.passes.loops.reroll import reroll
from onnxloop.passes.loops.rows import join_rows
from onnxloop.passes.loops.sequences import flatten_sequences
from onnxloop.passes.loops.slices import slice_inputs
from onnxloop.passes.loops.unroll import unroll
from onnxloop.passes.loops.widen import widen_carries
from onnxloop.passes.motion.batch_inputs import batch_inputs
from onnxloop.passes.motion.batch_outputs import batch_outputs
from onnxloop.passes.motion.captures import release_captures
from onnxloop.passes.motion.hoist import hoist_invariants
from onnxloop.passes.motion.last_values import finish_last_values
from onnxloop.passes.motion.sink import sink_producers
from onnxloop.passes.motion.stacks import trim_stacks
from onnxloop.passes.motion.strip import OVER_BLOCKS
from onnxloop.passes.motion.strip_mining import BLOCKS, block_loops
from onnxloop.passes.ort.cell_gates import merge_gates
from onnxloop.passes.ort.contractions import contract
from onnxloop.passes.ort.cuda_cells import expand_cell
from onnxloop.passes.ort.cuda_operators import replace_missing_operator
from onnxloop.passes.ort.log_sums import expand_log_sums
from onnxloop.passes.ort.lower_loops import lower_loops
from onnxloop.passes.ort.merge_loops import merge_loops
from onnxloop.passes.ort.order import order_nodes
from onnxloop.passes.ort.products import fold_into_product, merge_products, split_product
from onnxloop.passes.ort.reshapes import cancel_reshapes
from onnxloop.passes.ort.signs import absorb_negation
from onnxloop.passes.prepare import OLDEST_OPSET, prepare
from onnxloop.passes.recurrences.cell_steps import lift_cell_steps
from onnxloop.passes.recurrences.cells import recognize_cells
from onnxloop.passes.recurrences.directions import join_directions
from onnxloop.passes.recurrences.linear_scans import scan_linear
from onnxloop.passes.recurrences.masked_reads import read_masked_states
from onnxloop.passes.rewriting import Context, GraphPass, each_loop, each_node
from onnxloop.passes.versions.assumptions import Assumptions
from onnxloop.passes.versions.multiversion import Multiversioned, multiversion

MOST_ROUNDS = 24  # per stage; real models settle in a handful
PASS_GROUP = "onnxloop.passes"


class Stage(IntEnum):
    """Each stage runs its passes and those of the earlier ones until nothing changes."""

    CLEAN = 0
    STRUCTURE = 1
    MOTION = 2
    RECURRENCES = 3
    STEPS = 4
    UNROLL = 5
    ORDER = 6


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    run: GraphPass
    summary: str
    once: bool = False  # it runs a single time, as its stage begins


@wraps(block_loops)
def _block_loops(graph: Graph, context: Context) -> None:
    block_loops(run_passes, graph, context)


PASSES = (
    Pass("fold", Stage.CLEAN, each_node(fold), "Fold constants and shape arithmetic."),
    Pass("known-branch", Stage.CLEAN, each_node(take_known_branch), "Replace an If by the branch that it takes."),
    Pass("simplify", Stage.CLEAN, each_node(simplify), "Remove operators that change nothing."),
    Pass("common", Stage.CLEAN, share_common, "Share common subexpressions and equal constants."),
    Pass("carries", Stage.CLEAN, each_loop(simplify_carries), "Remove constant and duplicate carries."),
    Pass("dead-code", Stage.CLEAN, remove_dead, "Remove nodes, carries and outputs that nothing reads."),
    Pass("float16", Stage.STRUCTURE, widen_float16, "Keep float16 work in float32 as it moves.", once=True),
    Pass("cuda-cells", Stage.STRUCTURE, each_node(expand_cell), "Make loops of cells that cuDNN lacks (CUDA only)."),
    Pass("reroll", Stage.STRUCTURE, reroll, "Turn unrolled steps into a loop."),
    Pass("rows", Stage.STRUCTURE, each_node(join_rows), "Take adjacent rows of a tensor at once."),
    Pass("nests", Stage.STRUCTURE, each_loop(flatten_nest), "Make one loop of a partly unrolled one."),
    Pass("branches", Stage.STRUCTURE, each_node(simplify_branches), "Merge Ifs and lift what their branches share."),
    Pass("speculate", Stage.STRUCTURE, each_node(speculate), "Replace a cheap, safe If by Where."),
    Pass("counters", Stage.STRUCTURE, each_loop(count_steps), "Turn counters and conditions into a trip count."),
    Pass("widen", Stage.STRUCTURE, each_loop(widen_carries), "Broadcast states before the first step."),
    Pass("masked-reads", Stage.STRUCTURE, each_loop(read_masked_states), "Stack a masked state, not its update."),
    Pass("hoist", Stage.STRUCTURE, each_loop(hoist_invariants), "Move invariant work before the loop."),
    Pass("unswitch", Stage.STRUCTURE, each_loop(unswitch), "Move an invariant If out of the loop."),
    Pass("sequences", Stage.STRUCTURE, each_node(flatten_sequences), "Stack what is appended to a sequence."),
    Pass("accumulators", Stage.STRUCTURE, each_loop(stack_accumulators), "Stack what is concatenated or scattered."),
    Pass("slices", Stage.STRUCTURE, each_loop(slice_inputs), "Slice inputs that are indexed by the step."),
    Pass("captures", Stage.STRUCTURE, each_node(release_captures), "Capture only the shape or part that is read."),
    Pass("stacks", Stage.STRUCTURE, each_loop(trim_stacks), "Stack only the row or part that is read."),
    Pass("sink", Stage.STRUCTURE, each_loop(sink_producers), "Compute a very large sliced input in the step."),
    Pass(BLOCKS, Stage.MOTION, _block_loops, "Past the memory budget, batch in blocks of steps.", once=True),
    Pass("batch-inputs", Stage.MOTION, each_loop(batch_inputs), "Do work on the inputs for all steps at once."),
    Pass("batch-outputs", Stage.MOTION, each_loop(batch_outputs), "Do work on the outputs for all steps at once."),
    Pass("known-carries", Stage.MOTION, each_loop(slice_known_carries), "Remove carries that only delay an input."),
    Pass("last-values", Stage.MOTION, each_loop(finish_last_values), "Compute once what each step overwrites."),
    Pass("split-products", Stage.MOTION, each_node(split_product), "Split a product over a concatenation."),
    Pass("cells", Stage.RECURRENCES, each_loop(recognize_cells), "Replace a cell by LSTM, GRU or RNN."),
    Pass("cell-steps", Stage.RECURRENCES, each_loop(lift_cell_steps), "Run a one-step LSTM, GRU or RNN on all steps."),
    Pass("directions", Stage.RECURRENCES, join_directions, "Join a forward and a reverse recurrent operator."),
    Pass("linear-scans", Stage.RECURRENCES, each_loop(scan_linear), "Use CumSum, or scan in blocks."),
    Pass("merge-products", Stage.STEPS, each_node(merge_products), "Merge products that share an operand."),
    Pass("gates", Stage.STEPS, each_node(merge_gates), "Apply one operator across adjacent gates."),
    Pass("fold-products", Stage.STEPS, each_node(fold_into_product), "Fold biases and scales into products."),
    Pass("contractions", Stage.STEPS, each_node(contract), "Turn multiply-and-sum and short Convs into MatMul."),
    Pass("log-sums", Stage.STEPS, each_loop(expand_log_sums), "Spell out ReduceLogSumExp in vectorized operators."),
    Pass("signs", Stage.STEPS, each_node(absorb_negation), "Subtract instead of negating and adding."),
    Pass("reshapes", Stage.STEPS, each_loop(cancel_reshapes), "Cancel reshapes around elementwise operators."),
    Pass("merge-loops", Stage.STEPS, merge_loops, "Merge independent loops with equal trip counts."),
    Pass("cuda-ops", Stage.STEPS, each_node(replace_missing_operator), "Keep each step off the CPU (CUDA only)."),
    Pass("unroll", Stage.UNROLL, each_loop(unroll), "Unroll loops of one step, or all on request."),
    Pass("order", Stage.ORDER, order_nodes, "Order nodes for the lowest peak of memory.", once=True),
)


def all_passes() -> list[Pass]:
    """Ours, then those of other packages."""
    return [*PASSES, *installed_passes()]


@cache
def installed_passes() -> tuple[Pass, ...]:
    found: dict[str, Pass] = {}
    for point in sorted(entry_points(group=PASS_GROUP), key=lambda point: point.name):
        try:
            entry = point.load()
        except Exception as error:
            raise OnnxloopError(f"cannot load the installed pass {point.value}: {one_line(error)}") from error
        if not isinstance(entry, Pass) or entry.name in {*found, *(ours.name for ours in PASSES)}:
            raise OnnxloopError(f"the installed pass {point.value} is not a Pass with a name of its own")
        found[entry.name] = entry
    return tuple(found.values())


def run_passes(graph: Graph, settings: Settings, journal: Journal) -> None:
    journal.watch("", graph)
    latest: dict[str, Context] = {}
    settled: set[str] = set()  # passes that have found nothing to do since the last change
    for stage in Stage:
        passes = [entry for entry in all_passes() if entry.stage <= stage and entry.name not in settings.skip]
        first = [entry for entry in passes if entry.once and entry.stage == stage]
        for entry in first + [entry for entry in passes if not entry.once] * MOST_ROUNDS:
            if entry.name not in settled:
                context = latest[entry.name] = Context(entry.name, settings)
                _run_pass(entry, graph, context, journal)
                settled = set() if context.changed else settled | {entry.name}
    for context in latest.values():  # only the last run's reasons still hold
        for line in context.entries:
            if not line.loop.endswith(OVER_BLOCKS):
                journal.add(line)


def _run_pass(entry: Pass, graph: Graph, context: Context, journal: Journal) -> None:
    try:
        entry.run(graph, context)
    except Exception:  # name the pass, so that the caller can go on without it
        journal.add(Entry(entry.name, True, "", "", "failed"))
        raise
    for line in context.entries:
        if line.done and not line.loop.endswith(OVER_BLOCKS):
            journal.add(line)
    if context.changed:
        journal.watch(entry.name, graph)


def rewritten(proto: onnx.ModelProto, settings: Settings, journal: Journal) -> Multiversioned | None:
    """The model after all passes, with its loops still in the loop view."""

    def prepared(assumed: Assumptions, journal: Journal) -> Model | None:
        model = prepare(proto, context := Context("loops", settings), assumed)
        for line in context.entries:
            journal.add(line)
        return model

    result = multiversion(proto, prepared, lambda graph, log: run_passes(graph, settings, log), settings, journal)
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
    return result.written()
