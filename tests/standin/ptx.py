"""Reads the text of a kernel's PTX into parameters and statements."""

import re
from typing import NamedTuple

_ENTRY = re.compile(r"\.entry\s+\w+\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param\s+\.[a-z](\d+)\s+(\.ptr)?")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_LABEL = re.compile(r"[\s{}]*([$\w]+):(?!:)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^\s,]+")


class Parameter(NamedTuple):
    size: int
    is_pointer: bool


class Statement(NamedTuple):
    line: int
    guard: str | None
    negated: bool
    name: list[str]  # the opcode, and its modifiers and types
    operands: list[str]  # a vector in braces is one, as is an address in brackets


def parameters(text):
    declared = _PARAMETER.findall(_ENTRY.search(text)[1])
    return [Parameter(int(bits) // 8, bool(pointer)) for bits, pointer in declared]


def _jumps(line, index, targets):
    """A jump through the table just before it, as a comparison and a branch for each target."""
    for place, target in enumerate(targets):
        yield Statement(line, None, False, ["setp", "eq", "u32"], ["%p_table", index, str(place)])
        yield Statement(line, "%p_table", False, ["bra"], [target])


def statements(text):
    """Those of the kernel's body, and the position of each label among them."""
    body = text.index("\n{\n", _ENTRY.search(text).end())
    found, labels, unfinished = [], {}, ""
    for number, line in enumerate(text[body:].split("\n"), text.count("\n", 0, body) + 1):
        line = line.partition("//")[0].strip()
        if line.startswith((".file", ".section")):
            break
        if line.startswith((".loc", ".pragma")):
            continue
        if label := _LABEL.match(line):
            if label[1] in labels:
                raise NotImplementedError(f"the label {label[1]} in two scopes")
            labels[label[1]], line = len(found), line[label.end() :]
        *finished, unfinished = f"{unfinished} {line}".split(";")
        for statement in finished:
            statement = statement.lstrip("{} \t")  # inline assembly opens scopes
            if statement.startswith(".branchtargets"):
                targets = _OPERAND.findall(statement)[1:]
            elif statement.startswith("brx.idx"):
                found += _jumps(number, _OPERAND.findall(statement)[1], targets)
            elif statement and not statement.startswith(".reg"):
                negated, guard, name, operands = _STATEMENT.match(statement).groups()
                words = name.replace("::cta", "").split(".")
                found.append(
                    Statement(number, guard, bool(negated), words, _OPERAND.findall(operands))
                )
    return found, labels
