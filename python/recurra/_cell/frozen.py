"""A cell's products on frozen matrices.

Only a trace shows what a cell multiplies, and a trace needs a call. So the cell keeps its float32
tensors, and each plan's matrices are packed from them when it first runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell import lower
from recurra._cell.outer import Slot, nested_leaves
from recurra._cell.plans import Plan
from recurra._compat import version_of
from recurra._core.packing import Matrix, check_finite


class Product(NamedTuple):
    """A weight of a plan's program that is the same on every call."""

    name: str
    takes_input: bool  # its operand does not depend on the state
    sources: frozenset[int]  # among the cell's tensors


def _sources(plan: Plan, count: int) -> dict[int, frozenset[int]]:
    """For each slot that depends on nothing but the first `count`, which of those it does."""
    found = {slot: frozenset([slot]) for slot in range(count)}
    for op in plan.trace.outer:
        if op.mutates:
            return {}
        used = [own.index for own in nested_leaves((op.args, op.keywords)) if type(own) is Slot]
        is_random = torch.Tag.nondeterministic_seeded in getattr(op.function, "tags", ())
        if not is_random and found.keys() >= set(used):
            sources = frozenset().union(*map(found.__getitem__, used))
            found |= {slot: sources for slot in op.results if slot is not None}
    return found


def _may_change_unseen(tensor: Tensor) -> bool:
    """An inference tensor has no version."""
    return tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)


def _products(plan: Plan, own: Sequence[Tensor], owner: Module) -> list[Product | None]:
    """Named after the tensors that they come from, so that every plan agrees."""
    names = {id(t): name for name, t in (*owner.named_buffers(), *owner.named_parameters())}
    program, sources = plan.analysis.program, _sources(plan, len(own))
    before_loop = {program.nodes[i].data for i in lower.forward(program, False).projections}
    found: list[Product | None] = []
    seen: Counter[str] = Counter()
    for index, (slot, depths, piece) in enumerate(plan.analysis.operands.weights):
        if slot not in sources or any(_may_change_unseen(own[i]) for i in sources[slot]):
            found.append(None)
            continue
        name = ", ".join(names.get(id(own[i]), "a tensor") for i in sorted(sources[slot]))
        name = name or "a constant"
        if len(depths) > 1:
            name += f"[:, {sum(depths[:piece])}:{sum(depths[: piece + 1])}]"
        seen[name] += 1
        name += f" ({seen[name]})" * (seen[name] > 1)
        found.append(Product(name, index in before_loop, sources[slot]))
    return found


class _Packed(NamedTuple):
    matrix: Matrix
    precision: str  # that was asked for
    stamp: list[Any]
    tensors: list[Tensor]  # held, so that their ids stay theirs


class FrozenProducts:
    def __init__(self, default: str, chosen: dict[str, str] | None = None) -> None:
        """A product that is not `chosen` has the `default` precision, unless it takes the input."""
        self.default, self.chosen = default, chosen or {}
        self.seen: dict[str, tuple[Product, Matrix]] = {}
        self._plans: WeakKeyDictionary[Plan, tuple[list[Product | None], dict[int, _Packed]]]
        self._plans = WeakKeyDictionary()

    def is_narrow(self) -> bool:
        return any(own != "float32" for own in (self.default, *self.chosen.values()))

    def replace(
        self, plan: Plan, own: Sequence[Tensor], weights: Sequence[Tensor], owner: Module
    ) -> list[Any]:
        """The program's weights, with the extension's matrices for those that cannot change."""
        if (known := self._plans.get(plan)) is None:
            known = self._plans[plan] = _products(plan, own, owner), {}
        (products, packed), found = known, list(weights)
        for index, product in enumerate(products):
            if product is None:
                continue
            usual = "float32" if product.takes_input else self.default
            precision = self.chosen.get(product.name, usual)
            tensors = [own[i] for i in product.sources]
            stamp = [(id(t), t.data_ptr(), t.is_inference() or version_of(t)) for t in tensors]
            if (kept := packed.get(index)) is None or kept[1:3] != (precision, stamp):
                if precision != "float32":
                    check_finite(product.name, weights[index])
                matrix = Matrix.of(weights[index], precision)
                kept = packed[index] = _Packed(matrix, precision, stamp, tensors)
                self.seen[product.name] = product, matrix
            found[index] = kept.matrix.packed
        return found
