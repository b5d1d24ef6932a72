"""One step of a cell, traced into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count, islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell.arrays import MOST_BATCH
from recurra._cell.config import NeverFusable, Unfusable
from recurra._cell.effects import Effects
from recurra._cell.functions import any_numbers, new_probe
from recurra._cell.graph import Node, Ref
from recurra._cell.guards import Reach, Snapshot
from recurra._cell.interception import Watch
from recurra._cell.loop import call_cell, check_states
from recurra._cell.outer import OuterOp, nested_leaves, pruned
from recurra._cell.recorder import Recorder
from recurra._cell.structure import Form, flatten, unflatten
from recurra._core import routing

# A tensor's sizes after those of time and the batch, and its dtype.
Kind = tuple[tuple[int, ...], torch.dtype]
# Each context tensor whose first size is the batch's might have the batch, or not.
_MOST_GUESSES = 8


class Signature(NamedTuple):
    """All that a trace depends on, of a call. It has no length and no batch size."""

    forms: Form  # of (inputs, state, *context)
    inputs: tuple[Kind, ...]
    states: tuple[Kind, ...]
    context: tuple[tuple[Kind, bool], ...]  # and whether a first size like the batch's is left out
    autocast: torch.dtype | None


class Trace(NamedTuple):
    """Its inputs are named ("input", i), ("uniform", n), ("normal", n), ("context", i) and
    ("slot", i), and its states by their numbers. The first slots are the cell's tensors, and the
    next those of the context."""

    nodes: tuple[Node, ...]
    outer: tuple[OuterOp, ...]
    outputs: tuple[Ref, ...]
    updates: tuple[Ref, ...]
    forms: Form  # of (output, state)
    kinds: tuple[Kind, ...]  # of their tensors
    batched: tuple[bool, ...]  # for each context tensor
    dtype: torch.dtype  # to compute in


class Invalid(NeverFusable):
    """The cell breaks the rules of a loop, which the loop itself will say."""


class Tracer:
    """It must run in a thread without modes."""

    def __init__(self, cell: Module, reach: Reach, signature: Signature, batch: int | None) -> None:
        """The batch size is None where it is symbolic."""
        self.cell, self.reach, self.signature, self.batch = cell, reach, signature, batch
        self.ran = Reach()  # by this cell, where `reach` covers its whole class

    def trace(self) -> tuple[Trace, bool]:
        """Gives the trace, and whether it holds for this batch size alone."""
        either = (True,) if self.batch is None else (True, False)
        choices = [either if like else (False,) for _, like in self.signature.context]
        faults = []
        for batched in islice(product(*choices), _MOST_GUESSES):
            try:
                return self._for_any_batch(batched), self._has_batch_sized(batched)
            except Unfusable as fault:
                faults.append(fault)
        if self.batch is None or self.batch > MOST_BATCH or isinstance(faults[0], NeverFusable):
            raise faults[0]
        first, second = (self._once(self.batch, tuple(c[0] for c in choices))[0] for _ in range(2))
        if repr(first) != repr(second):
            raise NeverFusable("it does not compute the same at every step")
        return first, True

    def _has_batch_sized(self, batched: Sequence[bool]) -> bool:
        return any(
            like > own for (_, like), own in zip(self.signature.context, batched, strict=True)
        )

    def _for_any_batch(self, batched: tuple[bool, ...]) -> Trace:
        """At two sizes that no other size is a multiple of, so that they mark the batch's axis."""
        kinds = (*self.signature.inputs, *self.signature.states)
        sizes = {
            size for shape, _ in (*kinds, *(k for k, _ in self.signature.context)) for size in shape
        }
        sizes |= {n for t in Snapshot(self.cell, self.reach).tensors for n in t.shape if n}
        sizes |= {self.batch} if self._has_batch_sized(batched) and self.batch else set()
        primes = (n for n in count(11) if all(n % d for d in range(2, n)))
        probes = islice((n for n in primes if all(size % n or not size for size in sizes)), 2)
        (first, matters), (second, _) = (self._once(batch, batched) for batch in probes)
        if matters or repr(first) != repr(second):
            raise Unfusable("the step depends on the batch size")
        return first

    def _once(self, batch: int, batched: tuple[bool, ...]) -> tuple[Trace, bool]:
        """The cell may turn out to use tensors that only its code leads to."""
        while True:
            snapshot, names = Snapshot(self.cell, self.reach), self.reach.names
            try:
                found = self._step(snapshot, batch, batched)
            except Unfusable:
                if not self._has_more(snapshot, names):
                    raise
            else:
                if not self._has_more(snapshot, names):
                    return found

    def _has_more(self, snapshot: Snapshot, names: frozenset[str]) -> bool:
        if names == self.reach.names:
            return False
        return list(map(id, Snapshot(self.cell, self.reach).tensors)) != list(
            map(id, snapshot.tensors)
        )

    def _step(
        self, snapshot: Snapshot, batch: int, batched: tuple[bool, ...]
    ) -> tuple[Trace, bool]:
        signature, own = self.signature, snapshot.tensors
        dtypes = [d for _, d in (*signature.inputs, *signature.states)] + [t.dtype for t in own]
        dtypes += [signature.autocast or torch.float64, *(k[1] for k, _ in signature.context)]
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        recorder = Recorder(batch, len(own) + len(batched), coarsest)
        stand_ins = {}
        for slot, tensor in enumerate(own):
            if tensor.layout == torch.strided and not tensor.is_quantized:
                stand_in = any_numbers(tensor.shape, tensor.dtype).requires_grad_(
                    tensor.requires_grad
                )
                recorder.adopt(stand_in, slot)
                stand_ins[id(tensor)] = stand_in
        arguments = self._arguments(recorder, len(own), batched)
        states = arguments[len(signature.inputs) :][: len(signature.states)]
        watch, effects = Watch(recorder, stand_ins, self.ran), Effects(self.cell, self.reach)
        given = unflatten(signature.forms, arguments)
        context = nested_leaves(given[2:])
        cast = nullcontext()  # type: Any
        if signature.autocast:
            cast = torch.autocast("cpu", signature.autocast, cache_enabled=False)
        try:
            with routing.inlined(), cast, watch.watching():
                returned = call_cell(self.cell, *given)
        except Exception as error:
            raise watch.failure or Unfusable(
                f"tracing it raised {type(error).__name__}: {error}"
            ) from None
        finally:
            effect = effects.undo()
            for code in self.ran.codes:
                self.reach.add(code)
        if watch.failure:
            raise watch.failure
        if list(map(id, context)) != list(map(id, nested_leaves(given[2:]))):
            effect = "changes a list in its context"
        if any(map(recorder.is_batched, Snapshot(self.cell, self.reach).tensors)):
            effect = "keeps a tensor of each step"
        if effect:
            raise NeverFusable(f"it {effect}")
        recorder.batch_matters |= "numel" in self.ran.names  # that of a shape goes unseen
        return self._finished(
            recorder, watch.own(returned), states, batched
        ), recorder.batch_matters

    def _arguments(self, recorder: Recorder, slots: int, batched: Sequence[bool]) -> list[Tensor]:
        signature = self.signature
        described: list[Any] = [(k, "stream", ("input", i)) for i, k in enumerate(signature.inputs)]
        described += [(kind, "state", i) for i, kind in enumerate(signature.states)]
        for i, ((shape, dtype), like) in enumerate(signature.context):
            shape = (self.batch, *shape) if self.batch and like and not batched[i] else shape
            described.append(((shape, dtype), "fixed", ("context", i) if batched[i] else i))
        found = []
        for (shape, dtype), op, key in described:
            shared = op == "fixed" and isinstance(key, int)
            found.append(probe := new_probe(shape if shared else (recorder.batch, *shape), dtype))
            if shared:
                recorder.adopt(probe, slots + key)
                continue
            if not probe.numel():
                raise NeverFusable("an argument has no elements")
            value = recorder.graph.add(op, probe[0].numel(), (), key)
            recorder.bind(probe, recorder.arrays.spread(value, probe.shape))
            recorder.protect(probe)
        return found

    def _finished(
        self, recorder: Recorder, returned: Any, states: Sequence[Tensor], batched: tuple[bool, ...]
    ) -> Trace:
        outputs: dict[str, Tensor] = {}
        updates: dict[str, Tensor] = {}
        try:
            forms = (
                tuple,
                (flatten("output", returned[0], outputs), flatten("state", returned[1], updates)),
            )
            check_states(states, updates, self.signature.autocast is not None)
        except (TypeError, ValueError) as error:
            raise Invalid(str(error)) from None
        refs, results = [], outputs | updates
        if not (outputs and updates):
            raise NeverFusable(f"it has no {'state' if outputs else 'output'}")
        for name, tensor in results.items():
            if not (tensor.is_floating_point() or (tensor.dtype == torch.bool and name in outputs)):
                raise NeverFusable(f"its {name} is of {tensor.dtype}")
            try:
                if not recorder.is_batched(tensor):
                    raise Unfusable("does not have the batch")
                refs.append(recorder.arrays.in_order(recorder.read(tensor)).ref)
            except Unfusable as fault:
                raise Unfusable(f"its {name} {fault}") from None
        nodes = tuple(recorder.graph.nodes)
        slots = [n.data[0] for n in nodes if n.op in ("product", "embedding")]
        slots += [n.data[1] for n in nodes if n.op == "fixed" and n.data[0] == "slot"]
        kinds = tuple((tuple(t.shape[1:]), t.dtype) for t in results.values())
        parts = tuple(refs[: len(outputs)]), tuple(refs[len(outputs) :])
        return Trace(
            nodes, pruned(recorder.outer, slots), *parts, forms, kinds, batched, recorder.dtype
        )
