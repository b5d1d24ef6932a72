"""The Python side of executor/: assembles PTX for it, and runs a launch."""

import ctypes
import functools
import struct
from collections import Counter
from ctypes import c_char_p, c_int, c_long, c_uint32, c_void_p
from typing import NamedTuple

import numpy as np

from . import build, decoding, ptx, registers

_LANES = 32
_INSTRUCTION = struct.Struct("10iQ2q")
_Report = ctypes.CFUNCTYPE(None, c_char_p, c_int, c_int, c_long)


class Counters(NamedTuple):
    """Of a whole launch. The executor counts passes, sectors and lines only if it is asked to."""

    instructions: int  # each for one warp
    barriers: int  # each for one block
    shared_passes: int  # each serves one word from each bank
    conflicts: int  # the passes that other addresses would have saved
    mma: int  # a warp's products of 16 by 8 results
    sectors: int  # of 32 bytes of global memory, for each instruction
    lines: int  # of 128


class Outcome(NamedTuple):
    finished: bool
    findings: list[str]
    counters: Counters
    passes_by_line: Counter  # through shared memory, for each line of the PTX


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("instructions", "operands", "constants")),
        *((name, c_int) for name in ("instruction_count", "register_count")),
        ("grid", c_uint32 * 3),
        *((name, c_uint32) for name in ("warps", "shared_bytes", "cooperative", "seed")),
        ("span_count", c_uint32),
        *((name, c_void_p) for name in ("spans", "parameters", "counters", "passes")),
    )


@functools.cache
def _library():
    library = ctypes.CDLL(str(build.executor()))
    library.standin_execute.restype = ctypes.c_bool
    return library


@functools.cache
def _numbering(kind):
    names = ctypes.CFUNCTYPE(c_char_p)((f"standin_{kind}", _library()))().decode().split()
    return {name: number for number, name in enumerate(names)}


class Program:
    def __init__(self, text):
        statements, labels = ptx.statements(text)
        instructions = [decoding.decode(statement, labels) for statement in statements]
        guards = [statement.guard for statement in statements]
        numbers, self.register_count, constants = registers.allocate(instructions, guards, labels)
        ops, types, modifiers = map(_numbering, ("ops", "types", "modifiers"))
        code, operands = [], []
        for statement, each in zip(statements, instructions, strict=True):
            fields = (
                ops[each.op],
                *(types[name] for name in [*each.types, "u32", "u32"][:2]),
                statement.line,
                numbers[statement.guard],
                statement.negated,
                len(operands),
                len(each.operands),
                each.immediate,
                each.depth,
                sum(1 << modifiers[name] for name in each.modifiers),
                *[*each.offsets, 0, 0][:2],
            )
            code.append(_INSTRUCTION.pack(*fields))
            operands += (numbers[name] for name in each.operands)
        self.lines = [statement.line for statement in statements]
        self.code = np.frombuffer(b"".join(code), np.uint64)
        self.operands = np.array(operands, np.int32)
        self.constants = np.array(constants, np.uint64).repeat(_LANES)

    def run(self, launch, spans, seed, counts_traffic):
        """`spans` are the (begin, end) of all the global memory that it may touch."""
        findings = []

        def report(what, line, other_line, count):
            where = f" at line {line}" * (line > 0) + f" with line {other_line}" * (other_line > 0)
            findings.append(what.decode() + where + f" ({count} times)" * (count > 1))

        spans, parameters = np.array(spans, np.uint64), np.array(launch.arguments, np.uint64)
        counters = np.zeros(len(Counters._fields), np.uint64)
        passes = np.zeros(len(self.lines) * counts_traffic, np.uint64)
        request = _Request(
            *(array.ctypes.data for array in (self.code, self.operands, self.constants)),
            len(self.lines),
            self.register_count,
            launch.grid,
            launch.threads // _LANES,
            launch.shared_bytes,
            launch.cooperative,
            seed,
            len(spans),
            *(array.ctypes.data for array in (spans, parameters, counters)),
            passes.ctypes.data if counts_traffic else None,
        )
        finished = _library().standin_execute(ctypes.byref(request), _Report(report))
        by_line = Counter()
        for position in passes.nonzero()[0]:
            by_line[self.lines[position]] += int(passes[position])
        return Outcome(finished, findings, Counters(*counters.tolist()), by_line)
