"""The stages of a loop's step: products, which mix the columns of a row, and the work between."""

from __future__ import annotations

from functools import lru_cache

from recurra._cell.config import Program

LEAVES = ("stream", "fixed", "state", "const")


@lru_cache(maxsize=1024)
def stages_of(loop: Program) -> tuple[int, ...]:
    """The earliest for each node. Products have the odd ones."""
    found: list[int] = []
    for node in loop.nodes:
        ready = max((found[ref.node] for ref in node.args), default=0)
        found.append(ready + ready % 2 + (node.op == "product"))
    return tuple(found)


def last_stage(loop: Program) -> int:
    """It has no products, and ends with the update of the states."""
    latest = max(stages_of(loop))
    return latest + latest % 2


def describe(loop: Program) -> list[str]:
    found = []
    for stage in sorted(set(stages_of(loop))):
        own = [n for n, at in zip(loop.nodes, stages_of(loop), strict=True) if at == stage]
        if stage % 2:
            shapes = (loop.weights[node.data] for node in own)
            found.append(" + ".join(f"product {f'{g} x ' * (g > 1)}{k}>{n}" for g, n, k in shapes))
        elif computed := [node.op for node in own if node.op not in (*LEAVES, "cat")]:
            sums = computed.count("sum")
            found.append(
                f"pointwise x{len(computed) - sums}" + f" with row sums x{sums}" * (sums > 0)
            )
    return found
