"""From a model to the same model with kernels, and the library that holds them."""

from dataclasses import dataclass, field

import onnx

from onnxloop.errors import OnnxloopError
from onnxloop.graph.load import Model
from onnxloop.graph.loop import Loop
from onnxloop.graph.order import sort_nodes
from onnxloop.kernels.build.targets import CUDA, TARGETS, host_target
from onnxloop.kernels.build.toolchain import build_library, native_files
from onnxloop.kernels.cpu.source import CpuFile
from onnxloop.kernels.cuda.nvrtc import compile_images
from onnxloop.kernels.cuda.operands import host_inputs, name_residents
from onnxloop.kernels.cuda.source import CudaSource, cuda_source, embedded
from onnxloop.kernels.ir import Program
from onnxloop.kernels.lower.groups import find_groups, form_of, gives_only_sizes, stays_outside
from onnxloop.kernels.lower.obstacles import is_recurrent
from onnxloop.kernels.lower.operators import lower
from onnxloop.kernels.lower.outline import Region, mark, outline, results_of
from onnxloop.kernels.lower.residuals import rename_sizes
from onnxloop.kernels.procedures import inline_calls
from onnxloop.kernels.trace import UNTRACED, Trace
from onnxloop.kernels.transforms.fuse import fuse
from onnxloop.memory.scratch import write_size
from onnxloop.ops.infer import infer_graph
from onnxloop.ops.table import UnknownError
from onnxloop.passes.journal import KERNELS, Entry, Journal, Settings
from onnxloop.passes.ort.lower_loops import lower_loops
from onnxloop.passes.ort.workarounds import work_around_optimizer
from onnxloop.passes.pipeline import rewritten, worth_writing
from onnxloop.passes.prepare import KERNEL_DOMAIN
from onnxloop.passes.rewriting import Context

_FUNCTIONS_SINCE = 8  # IR version


@dataclass(frozen=True)
class Compiled:
    model: onnx.ModelProto
    library: bytes | None
    suffix: str
    sources: dict[str, str] = field(default_factory=dict)
    runs_here: bool = True
    capturable: bool = True  # no CUDA kernel waits for the device, so a run can be replayed as a CUDA graph


def compile_model(proto: onnx.ModelProto, settings: Settings, journal: Journal, target: str | None = None) -> Compiled:
    platform = TARGETS[target] if target else host_target()
    if platform is None:
        raise OnnxloopError(f"kernels cannot be built for this machine; name a --target: {', '.join(TARGETS)}")
    model, programs = extract_kernels(proto, settings, journal)
    if not programs:
        return Compiled(model, None, platform.suffix)
    trace = Trace(journal.dump)
    files = [CpuFile(programs, variant, trace) for variant in platform.variants]
    _note_memory(model, programs, files[0])
    sources = {file.variant: file.text for file in files}
    texts, capturable = {f"kernels_{variant.name}.c": text for variant, text in sources.items()}, True
    if settings.device == "cuda":
        device, host, capturable = for_cuda(model, programs, trace)
        texts |= {"kernels.cu": device, "kernels_cuda.c": host}
        sources[CUDA] = host + embedded(compile_images(device))
    for name, text in texts.items():
        trace.record_source(name, text)
    library = build_library(sources, platform)
    return Compiled(model, library, platform.suffix, texts | native_files(), platform == host_target(), capturable)


def plan_model(proto: onnx.ModelProto, settings: Settings, journal: Journal, scheduled: bool) -> onnx.ModelProto:
    """The model that `compile_model` would give, with no library. Only a `scheduled` one tells its kernels' memory."""
    model, programs = extract_kernels(proto, settings, journal, fused=scheduled)
    if programs and scheduled:
        trace, platform = Trace(journal.dump), host_target() or next(iter(TARGETS.values()))
        _note_memory(model, programs, CpuFile(programs, platform.variants[0], trace))
        if settings.device == "cuda":
            for_cuda(model, programs, trace)
    return model


def _note_memory(model: onnx.ModelProto, programs: dict[str, Program], file: CpuFile) -> None:
    """For predictions, which have only the model."""
    for function in model.functions:
        if function.domain == KERNEL_DOMAIN:
            function.doc_string = write_size(file.memory[function.name], programs[function.name].sizes)


def for_cuda(model: onnx.ModelProto, programs: dict[str, Program], trace: Trace = UNTRACED) -> CudaSource:
    """Also marks the values in `model` that can stay on the device."""
    name_residents(model, on_host := host_inputs(model, programs))
    return cuda_source(programs, on_host, trace)


def extract_kernels(
    proto: onnx.ModelProto, settings: Settings, journal: Journal, fused: bool = True
) -> tuple[onnx.ModelProto, dict[str, Program]]:
    """The optimized model with a call in place of each group, and the program behind each name that it calls."""
    if (model := rewritten(proto, settings, journal, None if KERNELS in settings.skip else stays_outside)) is None:
        return proto, {}
    functions, programs = {}, {}
    for version in model.versions:
        log = journal if version is model.versions[-1] else Journal()
        for function, program in _outlined(version, settings, log, fused):
            functions[function.name], programs[function.name] = function, program
    if not worth_writing(proto, journal):
        return proto, {}
    result = model.written(journal)
    if programs:
        result.functions.extend(functions.values())
        if all(entry.domain != KERNEL_DOMAIN for entry in result.opset_import):
            result.opset_import.add(domain=KERNEL_DOMAIN, version=1)
        if result.ir_version >= 4:  # before that, a later version would make the weights overridable
            result.ir_version = max(result.ir_version, _FUNCTIONS_SINCE)
    return result, programs


def _outlined(
    model: Model, settings: Settings, journal: Journal, fused: bool
) -> list[tuple[onnx.FunctionProto, Program]]:
    """Lowers the model's loops, and puts a call in place of each group."""
    regions = [] if KERNELS in settings.skip else _regions(model, settings, journal, fused)
    foreign = {node for node in model.graph.walk() if not gives_only_sizes(node)}
    lower_loops(model.graph, settings.device)
    edited = {region.marker.graph for region in regions}
    kernels = [outline(region, foreign) for region in regions]
    for graph in edited:
        sort_nodes(graph)
    work_around_optimizer(model.graph)
    return kernels


def _regions(model: Model, settings: Settings, journal: Journal, fused: bool) -> list[Region]:
    context, regions, lowered = Context(KERNELS, settings), [], set[object]()
    journal.add(failure := Entry(KERNELS, True, "", "", "failed"))  # stays if this raises, for the check to find
    infer_graph(model.graph)
    if settings.device == "cpu":
        rename_sizes(model.graph)
    groups = {f"{KERNELS}:{number}": group for number, group in enumerate(find_groups(model.graph, context), 1)}
    for name, group in reversed(groups.items()):  # later groups may ask earlier ones for sizes
        if name in settings.skip:
            context.declined(group[0], f"{name} is skipped")
            continue
        results, is_known = results_of(group), not fused and form_of(group) in lowered
        try:  # a plan only asks whether it can be lowered
            program, inputs = (Program((), (), {}, ()), []) if is_known else lower(group, results, settings.device)
        except UnknownError as error:
            context.declined(group[0], str(error))
            continue
        lowered.add(form_of(group))
        trace = Trace(journal.dump).within(name.replace(":", "_"))
        regions.append(mark(group, _fused(program, trace, settings.device) if fused else program, inputs, results))
        journal.kernels.insert(0, name)
        journal.watch_kernel(group)
        loops = [part for node in group for part in node.walk() if is_recurrent(part)]
        for loop in loops:
            context.done(loop, f"compiled {'' if isinstance(loop, Loop) else f'{loop} '}into one kernel")
        if not loops:
            context.done(group[0], f"fused {len(group)} operators into one kernel")
    del journal.entries[failure]
    for entry in context.entries:
        journal.add(entry)
    return regions[::-1]


def _fused(program: Program, trace: Trace, device: str) -> Program:
    """A GPU's schedule plans its barriers over a whole step."""
    program = fuse(trace.record("lower", program), trace)
    return inline_calls(program) if device == "cuda" else program
