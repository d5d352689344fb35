"""Reads the JSON format of Paddle 3. Its values become variables, since ops may change them in place."""

import itertools
import json
import math
from typing import Any

from google.protobuf.message import DecodeError

from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.program import DEEPEST, DTYPES, PIR, Block, Op, Program, Slots, Variable, control, copy

_DIALECTS = {"0": "builtin.", "1": PIR, "2": "cf.", "3": "custom_op."}
_ELEMENTS = dict(
    zip(["bool", "i16", "i32", "i64", "f16", "f32", "f64", "ui8", "i8", "bf16"], DTYPES.values(), strict=True)
)
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
# The operand that an op changes and gives as its first result. For other ops whose name ends in "_", it is the first.
_CHANGED = {"assign_out_": 1, "array_pop": 0, "batch_norm_": None, "sync_batch_norm_": None, "rnn_": None}


def read_pir(content: bytes) -> Program:
    try:
        document = json.loads(content)
    except ValueError as error:
        raise DecodeError from error
    reader = _Reader()
    reader.program.block = reader.block(document["program"]["regions"][0], [], 0)
    reader.program.outputs = [name for _, name in sorted(reader.fetched)]
    return reader.program


class _Reader:
    def __init__(self) -> None:
        self.program = Program(Block([]), {}, [], [], [])
        self.names: dict[int, list[str]] = {0: []}  # of each value: a list of tensors has several, an omitted one none
        self.loops = itertools.count()
        self.fetched: list[tuple[int, str]] = []

    def block(self, region: Any, yielded: list[str], depth: int) -> Block:
        """What the region yields is assigned to the variables `yielded`."""
        if depth > DEEPEST:
            raise UnknownError(f"its blocks are nested over {DEEPEST} deep")
        ops = [op for block in region["blocks"] for entry in block["ops"] for op in self.ops(entry, yielded, depth)]
        return Block(ops)

    def ops(self, entry: Any, yielded: list[str], depth: int) -> list[Op]:
        if entry["#"] == "p":
            name = entry["A"][3]
            stored = entry["OA"][0] if "OA" in entry else not name.endswith("__non_persistable")
            self.declare(entry["O"], name, self.program.parameters if stored else [])
            return []
        dialect, _, short = entry["#"].partition(".")
        operands = [self.names[operand["%"]] for operand in entry.get("I", ())]
        flat = [name for names in operands for name in names]
        results = entry.get("O", [])
        attrs = {attribute["N"]: _attribute(attribute["AT"]) for attribute in entry.get("A", ())}
        match entry["#"]:
            case "1.data" | "1.feed":
                self.declare(results[0], attrs["name"], self.program.inputs)
            case "0.combine":
                self.names[results[0]["%"]] = flat
            case "0.split":
                self.names |= {result["%"]: [name] for result, name in zip(results, flat, strict=True)}
            case "0.slice":
                self.names[results[0]["%"]] = [flat[attrs["index"]]]
            case "1.fetch":
                self.fetched.append((attrs["col"], attrs["name"]))
                return [copy([attrs["name"]], flat)]
            case "2.yield":
                return [copy(yielded, flat)]
            case "1.if":
                chosen = [name for result in results for name in self.define(result, short)]
                if_true, if_false = (self.block(region, chosen, depth + 1) for region in entry["regions"])
                return [control("if", "Cond", flat[0], [if_true, if_false])]
            case "1.while":
                (region,) = entry["regions"]
                states = [f"while.going{next(self.loops)}", *(self.define(result, short)[0] for result in results)]
                arguments = region["blocks"][0]["args"]
                self.names |= {argument["#"]: [name] for argument, name in zip(arguments, states[1:], strict=True)}
                body = self.block(region, states, depth + 1)
                return [copy(states, flat), control("while", "Condition", states[0], [body])]
            case _:
                outputs: Slots = {position: self.define(result, short) for position, result in enumerate(results)}
                if (changed := _CHANGED.get(short, 0 if short.endswith("_") else None)) is not None and results:
                    outputs[0] = self.names[results[0]["%"]] = operands[changed]
                kind = _DIALECTS.get(dialect, f"{dialect}.") + short.removesuffix("_")
                return [Op(kind, dict(enumerate(operands)), outputs, attrs)]
        return []

    def define(self, result: Any, hint: str) -> list[str]:
        number, kind = result["%"], result["TT"]
        name = f"{hint.removesuffix('_')}.{number}"
        self.names[number] = [f"{name}.{k}" for k in range(len(kind["D"]))] if kind["#"] == "0.t_vec" else [name]
        return self.names[number]

    def declare(self, result: Any, name: str, listing: list[str]) -> None:
        if not isinstance(name, str) or result["TT"]["#"] != "0.t_dtensor":
            raise UnknownError(f"{name!r} is not a dense tensor")
        element, dims, _, lod, *_ = result["TT"]["D"]
        dtype = _ELEMENTS.get(element["#"].removeprefix("0.t_"))
        self.program.variables[name] = Variable(dtype, tuple(map(int, dims)), bool(lod))
        self.names[result["%"]] = [name]
        if name not in listing:
            listing.append(name)


def _attribute(attribute: Any) -> Any:
    if "VD" in attribute:
        return _NOT_FINITE[attribute["VD"]]
    value = attribute.get("D")
    if attribute["#"] == "1.a_scalar":  # its type, then its value
        return value[-1]
    return list(map(_attribute, value)) if attribute["#"] == "0.a_array" else value
