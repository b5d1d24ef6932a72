"""How a persistent launch divides a layer among a card's multiprocessors.

Each function depends on its arguments and the defaults alone.
"""

from __future__ import annotations

from typing import NamedTuple

from recurra._core.caches import planned

from . import defaults
from .cards import Card, bucket

# Of a cooperative program. They divide the depth, and their sums are added in three halvings.
WARPS = 8
# A tensor core's product has 16 rows and 8 columns, and a depth of 16.
_ROWS, _UNITS, _DEPTH = 16, 8, 16
# What a program reads from the others passes through its registers, and may fill a quarter of them.
# With twice the rows its state takes more of them, and the bound is half.
_GATHERED_BYTES = 64 << 10
# Numbers in a tile of the state: 8 for each thread, which holds about twenty such tiles.
_RESIDENT_TILE = 2048
# The same for a cooperative program, in which each warp has a sum for each number and gate.
_COOPERATIVE_TILE = 512
# Without tensor cores a product is unrolled into registers, which bounds the weights of a program.
_UNROLLED_WEIGHTS = 8192
# Shared memory for what is too small to list: scalars and reductions.
_SPARE_BYTES = 1 << 10
# A cooperative program's sequences and units, in the order in which they follow the default's.
_TILES = ((16, 16), (16, 8), (32, 8), (32, 16), (16, 32))


class Work(NamedTuple):
    gates: int
    width: int
    batch: int
    directions: int
    itemsize: int
    tensor_cores: bool


class Plan(NamedTuple):
    """`weight_tiles.Shape` describes the first six fields."""

    rows: int
    units: int
    parts: int
    chunks: tuple[int, ...]
    gathered: int
    joined: bool
    groups: int  # the most that may be launched
    shared_bytes: int  # an upper bound
    warps: int = WARPS


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _defaults(kernel: str, work: Work, card: Card) -> defaults.Settings:
    traits = (f"width-{bucket(work.width)}", *defaults.precision(work.itemsize, work.tensor_cores))
    return defaults.of(card.architecture, kernel, *traits)


def resident(work: Work, card: Card) -> Plan | None:
    units = max(bucket(work.width), _DEPTH)
    weights = work.gates * units * units
    unrolled = 0 if work.tensor_cores else weights * (4 if work.itemsize == 8 else 1)
    if _ROWS * units > _RESIDENT_TILE or unrolled > _UNROLLED_WEIGHTS:
        return None
    # The backward pass has an operand for each gate. A tile changes layout in the compute dtype.
    tiles = _ROWS * units * (work.gates * work.itemsize + max(work.itemsize, 4))
    shared = weights * work.itemsize + tiles + _SPARE_BYTES
    if shared > card.shared_bytes:
        return None
    warps = _defaults("resident", work, card)["warps"]
    return Plan(_ROWS, units, 1, (units,), work.gates, False, 2**31 - 1, shared, warps)


def _chunks(width: int) -> tuple[int, ...]:
    """Powers of two that add up to a warp's share of the depth."""
    grains = _ceil_div(width, WARPS * _DEPTH)
    return tuple(_DEPTH << i for i in reversed(range(grains.bit_length())) if grains >> i & 1)


def _cooperative(work: Work, card: Card, rows: int, units: int) -> Plan | None:
    parts, chunks = _ceil_div(work.width, units), _chunks(work.width)
    groups, depth = card.processors // (parts * work.directions), WARPS * sum(chunks)
    weights, operand = work.gates * units * depth, rows * depth * work.itemsize
    tile = rows * units * max(work.itemsize, 4)
    if not card.concurrent or parts == 1 or groups == 0 or tile > 4 * _COOPERATIVE_TILE:
        return None
    if not work.tensor_cores and weights * rows > _UNROLLED_WEIGHTS * _ROWS:
        return None
    # The operands pass through this room, and after them the warps' sums.
    held, sums = weights * work.itemsize + _SPARE_BYTES, WARPS * tile
    room = card.shared_bytes - held
    most = min(room, _GATHERED_BYTES * _ROWS // rows)
    counts = [n for n in (work.gates, 2, 1) if n * operand <= most]
    if not counts or sums > room:
        return None
    gathered, joined = min(counts[0], work.gates), work.gates > 1 and 4 * sums <= room
    shared = held + max(gathered * operand, sums * (4 if joined else 1))
    return Plan(rows, units, parts, chunks, gathered, joined, groups, shared)


def turns(plan: Plan, batch: int) -> int:
    """How many tiles of sequences the busiest program takes through time, one after another."""
    return _ceil_div(batch, plan.rows * plan.groups)


def programs(plan: Plan, work: Work) -> int:
    """How many are launched. A cooperative program has a multiprocessor to itself."""
    return min(_ceil_div(work.batch, plan.rows), plan.groups) * plan.parts * work.directions


def _with_fewest_turns(work: Work, card: Card) -> list[Plan]:
    """Each step waits for a barrier, so a plan with more turns through the batch cannot win.

    The default tile comes first. At 16 by 16, a thread has one unit of one sequence: more would
    lengthen the step, and fewer would bring more programs to the barrier.
    """
    preferred = _defaults("cooperative", work, card)
    tiles = sorted(_TILES, key=lambda tile: tile != (preferred["rows"], preferred["units"]))
    found = list(filter(None, (_cooperative(work, card, *tile) for tile in tiles)))
    fewest = min((turns(plan, bucket(work.batch)) for plan in found), default=0)
    return [plan for plan in found if turns(plan, bucket(work.batch)) == fewest]


def cooperative(work: Work, card: Card) -> Plan | None:
    return next(iter(_with_fewest_turns(work, card)), None)


def cooperative_fine(work: Work, card: Card) -> Plan | None:
    """A second plan, where the first leaves most of the card idle and this one uses clearly more.

    Its programs read fewer weights in a step, but more of them meet at the barrier. It costs two
    compiles, so it must put `least_gain` more multiprocessors to work.
    """
    found = _with_fewest_turns(work, card)
    if not found:
        return None
    finest = max(found, key=lambda plan: programs(plan, work))
    used, most = programs(found[0], work), programs(finest, work)
    worth_it = most - used >= _defaults("cooperative", work, card)["least_gain"]
    return finest if 2 * used < card.processors and worth_it else None


@planned
def plans(work: Work, card: Card) -> dict[str, Plan]:
    """Those that fit, the likelier to be fastest first."""
    found = {
        "resident": resident(work, card),
        "cooperative": cooperative(work, card),
        "cooperative-fine": cooperative_fine(work, card),
    }
    return {name: plan for name, plan in found.items() if plan}
