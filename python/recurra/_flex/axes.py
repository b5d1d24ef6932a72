"""What each call varies with, within one head.

One that varies only with the query, the key or their distance has as many values as the sequence
has tokens. torch computes it beforehand, exactly as the user's function would. The kernel computes
the rest, for each pair.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from recurra._flex.calls import Call, Node
from recurra._flex.program import DISTANCE, KEY, NONE, QUERY

PAIR = -1
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

Slopes = tuple[int, int]  # of an int64 that is a i + b j + something fixed


def _slopes(call: Call, known: Sequence[Slopes | None]) -> Slopes | None:
    """For a comparison, those of the difference of its sides."""
    if call.op in ("i", "j"):
        return int(call.op == "i"), int(call.op == "j")
    signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}
    signs |= dict.fromkeys(COMPARISONS, (1, -1))
    if call.name not in signs or call.keywords or len(call.args) != len(signs[call.name]):
        return None
    total = (0, 0)
    for sign, arg in zip(signs[call.name], call.args, strict=True):
        own = known[arg.index] if isinstance(arg, Node) else None if type(arg) is float else (0, 0)
        if own is None:
            return None
        total = total[0] + sign * own[0], total[1] + sign * own[1]
    return total


def find_axes(calls: Sequence[Call]) -> tuple[list[int], list[bool]]:
    """Each call's axis or PAIR, and whether it has a gradient.

    What is computed from a gradient's source counts as PAIR. Where the mask excludes a pair, its
    slope may be infinite, and only the kernel knows to leave that out.
    """
    axes: list[int] = []
    slopes: list[Slopes | None] = []
    active: list[bool] = []
    for call in calls:
        found = {axes[index] for index in call.operands} - {NONE}
        found |= {"i": {QUERY}, "j": {KEY}, "score": {PAIR}}.get(call.op, set())
        axis, own = (
            PAIR if len(found) > 1 else found.pop() if found else NONE,
            _slopes(call, slopes),
        )
        if own and own[0] == -own[1] != 0:
            axis = DISTANCE
        fed = any(active[index] for index in call.operands)
        has_gradient = call.dtype.is_floating_point and call.name != "detach"
        captured = call.op in ("tensor", "gather") and call.args[0][2]
        active.append(has_gradient and (fed or captured or call.op == "score"))
        axes.append(PAIR if fed and has_gradient else axis)
        is_whole = call.dtype == torch.int64 or (
            axes[-1] == NONE and not call.dtype.is_floating_point
        )
        slopes.append(None if not is_whole else (0, 0) if axes[-1] == NONE else own)
    return axes, active
