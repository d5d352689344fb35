from onnxloop.graph.ir import Graph
from onnxloop.graph.loop import Loop
from onnxloop.memory.arena import Arena
from onnxloop.memory.liveness import Span, loop_liveness, saved_for, spans
from onnxloop.memory.scratch import share_slots
from onnxloop.ops.builder import Builder
from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import prepare
from onnxloop.passes.rewriting import Context
from support import parse

TWO_LOOPS = """g (float[T,4] x, float[4] h0, float[4] scale, float[9,9] table) => (float[T,4] ys, float[4] total) {
    last, ys, gates = Scan(h0, x) <num_scan_inputs = 1,
        body = b (float[4] h, float[4] row) => (float[4] next, float[4] y, float[4] gate) {
            sum = Add(h, row)
            gate = Sigmoid(sum)
            next = Mul(gate, scale)
            size = Size(table)
            y = Neg(next)
        }>
    total = Scan(h0, gates) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[4] g, float[4] saved) => (float[4] earlier) { earlier = Mul(g, saved) }>
}"""


def first_loop():
    graph = prepare(parse(TWO_LOOPS), Context("loops", Settings())).graph
    return next(node for node in graph.walk() if isinstance(node, Loop))


def names(values):
    return {value.name for value in values}


def test_what_outlives_a_step():
    found = loop_liveness(first_loop())
    assert names(found.transient) == {"sum", "size"}
    assert names(carry.current for carry in found.alternating) == {"h"}
    kept = {k.element.name: (k.returned, [str(reader) for reader in k.readers]) for k in found.kept}
    assert kept == {"y": (True, []), "gate": (False, ["Mul 'earlier'"])}
    reasons = {pinned.value.name: pinned.reason for pinned in found.pinned}
    assert reasons.keys() == {"x", "h0", "scale", "table"}
    assert "shape" in reasons["table"] and "shape" not in reasons["scale"]


def test_a_backward_body_saves_only_what_its_outputs_need():
    forward = first_loop().body
    values = {node.output.name: node.output for node in forward.live_nodes()}
    build = Builder(backward := Graph(forward.opset))
    build.op("Exp", values["sum"])
    backward.set_outputs([needed := build.op("Mul", values["gate"], values["gate"])])
    assert saved_for(forward, backward) == {values["gate"]: [needed.producer]}


def test_buffers_share_a_slot_only_if_their_lives_do_not_meet():
    lives = spans(["a", "ab", "bc", "cd"])
    assert lives["b"] == Span(1, 2)
    assert share_slots("abcd", lives, {"a": 4, "b": 3, "c": 2, "d": 1}.get) == [["a", "c"], ["b", "d"]]


def test_the_arena_joins_neighbouring_holes_and_no_others():
    def touched(*freed):
        arena = Arena()
        chunks = [arena.take(1024) for _ in range(4)]
        for position in freed:
            arena.give(chunks[position])
        arena.take(2048)
        return arena.touched

    assert (touched(0, 1), touched(0, 2)) == (4096, 6144)
