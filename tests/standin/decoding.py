"""Turns a statement of PTX into an instruction of executor/program.h.

An opcode or a modifier that the executor does not know raises, so none is silently ignored.
"""

import re
from dataclasses import dataclass, field

# Sets of `Ordering`: less 1, equal 2, greater 4, unordered 8.
_COMPARISONS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_COMPARISONS |= {f"{name}u": orderings | 8 for name, orderings in _COMPARISONS.items()}
_COMPARISONS |= {"lo": 1, "ls": 3, "hi": 4, "hs": 6, "num": 7, "nan": 8}

# For each opcode, the modifiers that the executor obeys, and after the bar those that it needs not.
_ROUNDED = "ftz rm rp rz | rn approx full"
_MODIFIERS = {
    **dict.fromkeys(["add", "sub", "fma", "div", "rcp", "sqrt"], _ROUNDED),
    **dict.fromkeys(["mul", "mad"], f"hi wide {_ROUNDED} lo"),
    **dict.fromkeys(["neg", "abs", "ex2", "lg2", "rsqrt", "sin", "cos"], "ftz | approx"),
    **dict.fromkeys(["min", "max"], "NaN ftz |"),
    **dict.fromkeys(["mov", "selp", "rem", "and", "or", "xor", "not", "shl", "shr"], "|"),
    **dict.fromkeys(["bfe", "bfi", "prmt", "clz", "popc", "copysign", "ret"], "|"),
    **dict.fromkeys(["ldmatrix", "stmatrix"], "trans | sync aligned m8n8 x1 x2 x4 shared"),
    **dict.fromkeys(["bar", "barrier"], "| cta sync aligned warp"),
    **dict.fromkeys(["atom", "red"], "acquire release acq_rel | global gpu sys relaxed add"),
    "setp": "| ftz " + " ".join(_COMPARISONS),
    "cvt": "rmi rpi rzi rni sat | rn rna ftz",
    "shf": "l clamp | r wrap",
    "ld": "shared acquire relaxed volatile | param global gpu sys ca cg cs nc v2 v4",
    "st": "shared | global wb cg cs v2 v4",
    "cp": "| async ca cg shared global commit_group wait_group",
    "fence": "| proxy async shared",
    "bra": "| uni",
    "mma": "| sync aligned row col",
    "wgmma": "| mma_async fence commit_group wait_group sync aligned",
    "shfl": "bfly idx up down | sync",
    "redux": "min max add and or xor | sync",
}
_MODIFIERS = {
    op: [set(part.split()) for part in text.split("|")] for op, text in _MODIFIERS.items()
}
_TYPE = re.compile(r"pred|[busf]\d+|bf16|tf32|b?f16x2")
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
_ALWAYS_KNOWN = re.compile(rf"{_TYPE.pattern}|{_SHAPE.pattern}|L[12]::(evict_\w+|\d+B)")


@dataclass
class Instruction:
    op: str
    types: list[str]
    modifiers: set[str]
    operands: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    results: int = 0  # how many of the first operands it writes
    immediate: int = 0
    depth: int = 0


def decode(statement, labels):
    opcode, *words = statement.name
    obeyed, ignored = _MODIFIERS.get(opcode, (None, None))
    types = [re.sub(r"b(?=\d)", "u", word) for word in words if _TYPE.fullmatch(word)]
    if obeyed is None or not all(
        word in obeyed or word in ignored or _ALWAYS_KNOWN.fullmatch(word) for word in words
    ):
        raise _unknown(statement)
    instruction = Instruction({"fma": "mad"}.get(opcode, opcode), types, obeyed & set(words))
    for position, operand in enumerate(statement.operands):
        if operand[0] == "[":
            base, _, offset = operand[1:-1].replace(" ", "").partition("+")
            instruction.operands.append(base)
            instruction.offsets.append(int(offset or "0", 0))
        else:
            instruction.operands += re.findall(r"[^\s,{}|]+", operand)
            instruction.results = instruction.results if position else len(instruction.operands)
    _specialise(instruction, statement, labels)
    return instruction


def _unknown(statement):
    text = f"{'.'.join(statement.name)} {', '.join(statement.operands)}"
    return NotImplementedError(f"the stand-in lacks `{text}`, at PTX line {statement.line}")


def _specialise(instruction, statement, labels):
    """For the opcodes that stand for several of the executor's, or that have an immediate."""
    words, operands = statement.name, statement.operands

    def becomes(op, immediate=0):
        instruction.op, instruction.immediate = op, immediate
        instruction.operands, instruction.results = [], 0

    match words:
        case ["mov", *_] if len(instruction.operands) > 2:
            instruction.op = "unpack" if instruction.results > 1 else "pack"
        case ["setp", comparison, *_] if instruction.results == 1 + words[-1].endswith("x2"):
            instruction.immediate = _COMPARISONS[comparison]
        case ["ld", "param", *_] if instruction.results == 1:
            instruction.op = "ld_param"
        case ["ld" | "st", *_] if "shared" in words or "global" in words:
            pass
        case ["atom" | "red", *_] if instruction.types[0][0] in "us":
            instruction.op = "atom"
            instruction.operands[:0] = ["_"] * (words[0] == "red")
        case ["cp", "async", "commit_group"]:
            becomes("cp_commit")
        case ["cp", "async", "wait_group"]:
            becomes("cp_wait", int(operands[0], 0))
        case ["cp", "async", "ca" | "cg", *_]:
            instruction.op = "cp_async"
        case ["fence", "proxy", "async", *_]:
            becomes("proxy_fence")
        case ["bra", *_]:
            becomes("bra", labels[operands[0]])
        case ["bar", "warp", "sync"] | ["wgmma", "fence" | "commit_group" | "wait_group", *_]:
            becomes("warp_sync")
        case ["bar" | "barrier", *_] if operands == ["0"]:
            becomes("bar")
        case ["mma" | "wgmma", *_] if instruction.types[0] in ("f32", "f64"):
            rows, columns, instruction.depth = map(int, _SHAPE.search(".".join(words)).groups())
            instruction.immediate = rows if words[0] == "mma" else columns
            if words[0] == "wgmma":
                instruction.results = 0  # it also reads them
                instruction.modifiers |= {"a_in_registers"} if operands[1][0] == "{" else set()
        case ["shfl", *_] if instruction.results == 1:
            pass
        case ["redux", *_] if instruction.types != ["f32"]:
            pass
        case ["setp" | "ld" | "st" | "atom" | "red" | "cp" | "fence" | "bar" | "barrier", *_]:
            raise _unknown(statement)
        case ["mma" | "wgmma" | "shfl" | "redux", *_]:
            raise _unknown(statement)
