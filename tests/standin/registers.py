"""Numbers a kernel's registers and constants for the executor.

PTX has a register for every value, often tens of thousands, and each takes 256 bytes a warp. So
those that live within one basic block share slots.
"""

import re

# In the order of `SpecialRegister` in executor/program.h.
_SPECIAL = ["%tid.x", "%laneid", *(f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz")]
_OTHER_SPECIAL = re.compile(r"%(n?tid|n?warpid|n?smid|clock|globaltimer|lanemask|n?cluster)")
_PARAMETER = re.compile(r"\w+_param_(\d+)")
_NAME = re.compile(r"%?[A-Za-z_][\w.]*")


def _constant(text):
    """Its bits; None for a register."""
    if text == "global_smem":
        return 0
    if parameter := _PARAMETER.fullmatch(text):
        return 8 * int(parameter[1])  # its address: the executor gives each eight bytes
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    if text[0] in "-0123456789":
        return int(text.rstrip("U"), 0) % 2**64
    if _OTHER_SPECIAL.match(text) or not _NAME.fullmatch(text):
        raise NotImplementedError(f"the stand-in lacks the operand {text}")
    return None


def _last_uses(instructions, guards, block_starts):
    """Of the registers that one basic block writes before it reads them, and no other names."""
    block, home, last = 0, {}, {}
    for position, (instruction, guard) in enumerate(zip(instructions, guards, strict=True)):
        block = position if position in block_starts else block
        operands, results = instruction.operands, instruction.results
        for name in (guard, *operands[results:]):
            home.setdefault(name, None)
        for name in operands[:results]:
            home.setdefault(name, None if guard else block)
        for name in (guard, *operands):
            home[name] = block if home[name] == block else None
            last[name] = position
    return {name: position for name, position in last.items() if home[name] is not None}


def allocate(instructions, guards, labels):
    """Gives the number of each name, the count of registers, and the constants.

    A constant's number is the complement of its index.
    """
    after_branches = (i + 1 for i, each in enumerate(instructions) if each.op == "bra")
    last_uses = _last_uses(instructions, guards, {*labels.values(), *after_branches})
    numbers = {None: -1} | {name: number for number, name in enumerate(_SPECIAL)}
    count, free, constants = len(_SPECIAL), [], []
    for position, (instruction, guard) in enumerate(zip(instructions, guards, strict=True)):
        names = dict.fromkeys((guard, *instruction.operands))
        for name in names:
            if name in numbers:
                continue
            if name in last_uses and free:
                numbers[name] = free.pop()
            elif (bits := _constant(name)) is None:
                numbers[name], count = count, count + 1
            else:
                numbers[name] = ~len(constants)
                constants.append(bits)
        free += (numbers[name] for name in names if last_uses.get(name) == position)
    return numbers, count, constants
