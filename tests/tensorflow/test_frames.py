"""Grouping of dataflow frames and conds: on graphs that TensorFlow would not write, and as a pass of its own."""

import numpy as np
import onnx
import pytest
from tensorflow_support import INTEGER, integer, refusal, run, saved

import onnxloop
from onnxloop.graph.load import load
from onnxloop.ops.infer import declare_inputs
from onnxloop.passes.frames import group_frames
from onnxloop.passes.prepare import finish
from support import operators, parse, session

IN_FRAME = '; frame_name: s: "f"'
CAPTURED = f"{IN_FRAME} ; is_constant: b: true"
# The first multiple of 3 that is not below n.
COUNTER = f"""
    n = Placeholder {INTEGER}
    zero = Const {integer(0)}
    enter = Enter zero {IN_FRAME}
    limit = Enter n {CAPTURED}
    merge = Merge enter next
    less = Less merge limit
    test = LoopCond less
    switch = Switch merge test
    body = Identity switch:1
    three = Const ^body {integer(3)}
    add = Add body three
    next = NextIteration add
    y = Exit switch
"""


def model_of(graph, folder, outputs="y"):
    return onnxloop.convert(saved(graph, folder), outputs=outputs).model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"Merge enter next": "Merge next enter"},
        {f"= {op} ": f"= Ref{op} " for op in ("Enter", "Merge", "Switch", "NextIteration", "Exit", "Identity")},
        {"y = Exit switch": "leave = Identity switch\ny = Exit leave"},
        {
            "= Placeholder": "= PlaceholderV2",
            "NextIteration add": "NextIteration add ^sync\nsync = ControlTrigger ^add",
        },
    ],
)
def test_a_frame_becomes_a_loop(changes, tmp_path):
    text = COUNTER
    for old, new in changes.items():
        text = text.replace(old, new)
    model = model_of(text, tmp_path)
    assert operators(model)["Loop"] == 1
    assert [run(model, n=n)[0] for n in (0, 1, 7)] == [0, 3, 9]


def test_the_order_of_nodes_does_not_matter(tmp_path):
    assert run(model_of("\n".join(reversed(COUNTER.splitlines())), tmp_path), n=7) == [9]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (f"zero {IN_FRAME}", "zero", "Enter 'enter' has no frame name"),
        ("test = LoopCond less", "test = Identity less", "'f' is malformed: Merge 'merge' leads to no LoopCond"),
        ("add = Add body three", "add = Add body three ^two\ntwo = LoopCond less", "is a second LoopCond"),
        ("Merge enter next", "Merge enter", "'f' is malformed: Merge 'merge' has no NextIteration"),
        ("Merge enter next", "Merge enter enter next", "Merge 'merge' must join one Enter and one NextIteration"),
        ("Less merge limit", "Less merge n", "'f' is malformed: Less 'less' has inputs from"),
        ("Less merge limit", "Less enter limit", "'f' is malformed: Less 'less' reads an Enter that is not constant"),
        ("Add body three", "Add twin:1 three\ntwin = Switch merge test", "Merge 'merge' has two Switches"),
        ("y = Exit switch", "a = Exit switch\nb = Exit switch\ny = Add a b", "is the second Exit"),
        ("y = Exit switch", "neg = Neg switch\ny = Exit neg", "Neg 'neg' stands between a Switch and its Exit"),
        ("y = Exit switch", "y = Exit add", "'f' is malformed: Exit 'y' belongs to no loop variable"),
        ("y = Exit switch", "y = Exit n", "Exit 'y' follows no Enter"),
        ("y = Exit switch", "y = Neg add", "at each step of frame 'f'"),
        ("y = Exit switch", "y = Exit next", "Exit 'y' reads a NextIteration"),
        ("Add body three", "Add body add", "a cycle through Add 'add'"),
        ("Add body three", f"Add body again\nagain = Enter three {CAPTURED}", "Enter 'again' enters it from another"),
    ],
)
def test_a_malformed_frame_is_refused(old, new, words, tmp_path):
    assert old in COUNTER
    assert words in refusal(saved(COUNTER.replace(old, new), tmp_path), outputs="y")


def labelled_copies(label_all):
    """Two loops of one frame name that share both Enters and a doubled limit, and count in steps of 3 and 5."""
    lines = [*COUNTER.splitlines()[:5], "double = Add limit limit"]
    for step in (3, 5):
        label = f' ; _batch_label: s: "Batch_{step}"'
        for line in COUNTER.splitlines()[5:]:
            words = line.replace("merge limit", "merge double").replace("int_val: 3", f"int_val: {step}").split(" ")
            own = ("merge", "next", "less", "test", "switch", "body", "three", "add", "y")
            named = [f"{w.partition(':')[0]}{step}{w[6:]}" if w == "switch:1" else w for w in words]
            named = [f"{word}{step}" if word.lstrip("^") in own else word for word in named]
            lines.append(" ".join(named) + (label if label_all or "Merge" in line else ""))
    return "\n".join(lines)


@pytest.mark.parametrize("label_all", [False, True])
def test_batch_labels_tell_copies_of_a_frame_apart(label_all, tmp_path):
    model = model_of(labelled_copies(label_all), tmp_path, "y3,y5")
    assert [node.name for node in model.graph.node if node.op_type == "Loop"] in (
        ["f (Batch_3)", "f (Batch_5)"],
        ["f (Batch_5)", "f (Batch_3)"],
    )
    assert [run(model, n=n) for n in (0, 1, 7)] == [[0, 0], [3, 5], [15, 15]]


def test_copies_without_labels_are_refused(tmp_path):
    text = labelled_copies(False).replace("_batch_label", "_other")
    assert "is a second LoopCond" in refusal(saved(text, tmp_path), outputs="y3,y5")


def nest(depth):
    """Each level runs the next one until the total has grown by 1."""
    lines = [f"n = Placeholder {INTEGER}", "body0 = Identity n"]
    for k in range(1, depth + 1):
        frame = f'; frame_name: s: "f{k}"'
        lines += [
            f"enter{k} = Enter body{k - 1} {frame}",
            f"start{k} = Enter body{k - 1} {frame} ; is_constant: b: true",
            f"merge{k} = Merge enter{k} next{k}",
            f"same{k} = Equal merge{k} start{k}",
            f"test{k} = LoopCond same{k}",
            f"switch{k} = Switch merge{k} test{k}",
            f"body{k} = Identity switch{k}:1",
            f"next{k} = NextIteration exit{k + 1}",
            f"exit{k} = Exit switch{k}",
        ]
    return "\n".join([*lines, f"one = Const ^body{depth} {integer(1)}", f"exit{depth + 1} = Add body{depth} one"])


def test_frames_nest_deeply(tmp_path):
    model = model_of(nest(20), tmp_path, "exit1")
    assert operators(model)["Loop"] == 20
    assert run(model, n=4) == [5]


@pytest.mark.parametrize("depth", [30, 600])
def test_nesting_past_the_limit_is_refused(depth, tmp_path):
    assert "deep, which is the limit" in refusal(saved(nest(depth), tmp_path), outputs="exit1")


COND = f"""
    n = Placeholder {INTEGER}
    zero = Const {integer(0)}
    p = Greater n zero
    s = Switch n p
    square = Square s:1
    neg = Neg s
    y = Merge square neg
"""


def test_a_merge_tells_which_input_arrived(tmp_path):
    model = model_of(COND, tmp_path, "y,y:1")
    assert operators(model)["If"] == 1
    assert [run(model, n=n) for n in (-2, 3)] == [[2, 1], [9, 0]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("y = Merge square neg", "y = Add square neg", "Add 'y' has inputs from two sides"),
        ("y = Merge square neg", "y = Neg square", "Neg 'y' runs on one side only"),
        ("Neg s", "Neg s:1", "Merge 'y' does not join the sides of one cond"),
        ("Neg s", "Neg n", "Merge 'y' does not join the sides of one cond"),
    ],
)
def test_a_malformed_cond_is_refused(old, new, words, tmp_path):
    assert words in refusal(saved(COND.replace(old, new), tmp_path), outputs="y")


def test_the_pass_takes_a_graph_of_standard_operators():
    proto = parse("""g (float x, float most) => (float y) {
        entered = tensorflow.Enter <frame_name = "f"> (x)
        bound = tensorflow.Enter <frame_name = "f", is_constant = 1> (most)
        merged = tensorflow.Merge(entered)
        less = Less(merged, bound)
        test = tensorflow.LoopCond(less)
        done, going = tensorflow.Switch(merged, test)
        doubled = Add(going, going)
        next = tensorflow.NextIteration(doubled)
        y = tensorflow.Exit(done) }""")
    model = load(proto)
    nodes = {node.op: node for node in model.graph.nodes}
    nodes["Merge"].set_inputs([*nodes["Merge"].inputs, nodes["NextIteration"].output])
    group_frames(model.graph)
    declare_inputs(model.graph)
    result = finish(model)
    onnx.checker.check_model(result)
    feeds = [{"x": np.array(3, np.float32), "most": np.array(most, np.float32)} for most in (1, 4, 100)]
    assert [session(result).run(None, feed) for feed in feeds] == [[3], [6], [192]]
