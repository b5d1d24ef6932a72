"""Turns the ATen ops of one step into a graph.

The step runs on the CPU, on made-up numbers. A tensor that has the batch is shadowed by one of
codes (see arrays.py) with the same strides and aliases, so that an op in place needs only to write
its codes there. Any other tensor has a slot (see outer.py).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor

from recurra._cell import formulas
from recurra._cell.arrays import (
    DETACHED,
    Arrays,
    Codes,
    Lines,
    Shared,
    codes_of,
    node_of,
    row_numbers,
)
from recurra._cell.config import NeverFusable, Unfusable
from recurra._cell.graph import Graph, Value
from recurra._cell.noise import record_draw
from recurra._cell.outer import Literal, OuterOp, Slot, map_nested, nested_leaves
from recurra._cell.rules import RULES
from recurra._compat import storage_identity, written_arguments

_ALIASES = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_COPIES = ("cat", "stack", "clone", "flip", "roll", "repeat")
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "full": None}
_WIDE_INTEGERS = (torch.int32, torch.int64)


class Recorder:
    def __init__(self, batch: int, given: int, coarsest: float) -> None:
        """`given` slots are the call's own. A cast may round as coarsely as `coarsest`, the epsilon
        of the call's own dtypes, and is then left out."""
        self.batch, self.slot_count, self.coarsest = batch, given, coarsest
        self.graph = Graph()
        self.arrays = Arrays(self.graph, batch)
        self.outer: list[OuterOp] = []
        self.noises, self.dtype = 0, torch.float32
        self.batch_matters = False  # whether another batch size might give another graph
        # By id. Each entry keeps its tensor alive.
        self.shadows: dict[int, tuple[Tensor, Tensor]] = {}
        self.slots: dict[int, tuple[Tensor, int]] = {}
        self.read_only: set[int] = set()  # storages

    # The tensors.

    def is_batched(self, tensor: Tensor) -> bool:
        return id(tensor) in self.shadows

    def bind(self, tensor: Tensor, codes: Codes) -> None:
        """Gives it a shadow that has no alias."""
        shadow = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.int64)
        self.shadows[id(tensor)] = tensor, shadow
        self.write(tensor, codes)

    def write(self, tensor: Tensor, codes: Codes) -> None:
        self.shadows[id(tensor)][1].numpy()[...] = codes.reshape(tensor.shape)

    def adopt(self, tensor: Tensor, slot: int) -> None:
        self.slots[id(tensor)] = tensor, slot
        self.protect(tensor)

    def protect(self, tensor: Tensor) -> None:
        self.read_only.add(storage_identity(tensor))

    def slot_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self.slots:
            raise Unfusable("uses a tensor that is neither an argument nor an attribute")
        return self.slots[id(tensor)][1]

    def read(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_complex():
            raise Unfusable("uses complex numbers")
        if value.dtype == torch.float64 and value.dim():
            self.dtype = value.dtype
        if self.is_batched(value):
            tracked = torch.is_grad_enabled() and value.grad_fn is not None
            return np.asarray(self.shadows[id(value)][1].numpy() | DETACHED * (not tracked))
        self.protect(value)
        own = self.graph.add("fixed", value.numel(), (), ("slot", self.slot_of(value)))
        return Shared(codes_of(own).reshape(value.shape) | DETACHED * (not torch.is_grad_enabled()))

    def unexpanded(self, tensor: Tensor) -> Tensor | None:
        """What it repeats for each sequence along its first axis, if that has no batch."""
        if tensor.shape[0] % self.batch:
            return None
        codes = self.shadows[id(tensor)][1].numpy().reshape(self.batch, -1)
        node = self.graph.nodes[node_of(codes[0, 0])]
        if node.op != "fixed" or node.data[0] != "slot" or node.width != codes.shape[1]:
            return None
        source = next(own for own, slot in self.slots.values() if slot == node.data[1])
        expected = self.arrays.spread(
            self.graph.add("fixed", node.width, (), node.data), codes.shape
        )
        tracked = torch.is_grad_enabled() and tensor.grad_fn is not None
        same = np.array_equal(codes & ~DETACHED, expected)
        right = not source.requires_grad or (tracked and not (codes & DETACHED).any())
        return source if same and right else None

    def weight(self, tensor: Tensor, arrange: Callable[..., Tensor], *args: Any) -> int:
        self.protect(tensor)
        self.record_outer(arrange, (tensor, *args), {}, torch.empty(0))
        return self.slot_count - 1

    def record_outer(
        self, function: Any, args: Any, keywords: Any, found: Any, mutates: bool = False
    ) -> None:
        def slotted(value: Any) -> Any:
            return Slot(self.slot_of(value)) if isinstance(value, Tensor) else value

        args, keywords = map_nested(slotted, args), map_nested(slotted, keywords)
        results = tuple(map(self._new_slot, nested_leaves(found)))
        self.outer.append(
            OuterOp(function, args, keywords, torch.is_grad_enabled(), results, mutates)
        )

    def _new_slot(self, result: Any) -> int | None:
        if not isinstance(result, Tensor):
            return None
        self.slots[id(result)] = result, self.slot_count
        self.slot_count += 1
        return self.slot_count - 1

    # The ops.

    def run(self, op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Runs the op and records it. NotImplementedError means that it has no rule."""
        name = op.overloadpacket.__name__
        tensors = [t for t in nested_leaves((args, keywords)) if isinstance(t, Tensor)]
        by_number = name == "index" and not any(
            t.dtype in (torch.bool, torch.uint8) for t in tensors[1:]
        )
        if {Tag.data_dependent_output, Tag.dynamic_output_shape} & set(op.tags) and not by_number:
            raise NeverFusable("makes Python depend on a tensor's values")
        if op.namespace != "aten":
            raise NotImplementedError
        if name == "lift_fresh":
            found = op(*args)
            self.record_outer(Tensor.clone, (Literal(found.tolist(), found.dtype),), {}, found)
            return found
        written = written_arguments(op, args, keywords) if Tag.inplace_view not in op.tags else []
        for tensor in written:
            self._check_write(tensor)
        if name == "native_batch_norm" and args[5]:  # its schema does not admit this
            raise NeverFusable("normalises over the batch")
        if Tag.nondeterministic_seeded in op.tags:
            return record_draw(self, op, name.removesuffix("_"), args, keywords)
        found = op(*args, **keywords)
        kind = name.removeprefix("new_").removesuffix("_like")
        if kind in _FILLS:
            self._fill(found, args[-1] if kind == "full" else _FILLS[kind], args[0])
        elif not any(map(self.is_batched, tensors)):
            self._unbatched(op, name, args, keywords, found, bool(written))
        elif any(tensor is not args[0] for tensor in written):
            raise NotImplementedError
        elif written and not self.is_batched(written[0]):
            raise Unfusable("writes the batch into a tensor that has none")
        elif op.is_view or name in _ALIASES or Tag.inplace_view in op.tags:
            self._view(op, name, args, keywords, found)
        else:
            name = name.removesuffix("_") if written else name
            results = nested_leaves(self._computed(op, name, args, keywords, found))
            for tensor, codes in zip(nested_leaves(found), results, strict=False):
                if codes is not None:
                    (self.write if written else self.bind)(tensor, codes)
        return found

    def _check_write(self, tensor: Tensor) -> None:
        storage = storage_identity(tensor)
        if storage in self.read_only:
            raise NeverFusable("changes an argument, a parameter or a buffer in place")
        if not (torch.is_grad_enabled() and tensor.grad_fn):
            aliases = (t for t, _ in self.shadows.values() if storage_identity(t) == storage)
            if any(alias.grad_fn for alias in aliases):
                raise Unfusable("changes a tensor in place, unseen by autograd")

    def _batch_axis(self, tensor: Tensor) -> int | None:
        return tensor.shape.index(self.batch) if self.batch in tensor.shape else None

    def like(self, found: Tensor, like: Any, make: Callable[[int], Value]) -> Codes | None:
        """Codes for a new tensor, from `make(its width)`; None if it has no batch."""
        if isinstance(like, Tensor) and self.is_batched(like) and like.shape == found.shape:
            lines = Lines(self.arrays, [self.read(like)])
            return lines.place(make(lines.count))[..., 0]
        if (axis := self._batch_axis(found)) is None:
            return None
        return self.arrays.spread(make(found.numel() // self.batch), found.shape, axis)

    def _fill(self, found: Tensor, number: Any, like: Any) -> None:
        number = torch.full((), number, dtype=found.dtype).item()
        if (codes := self.like(found, like, lambda _: self.graph.value(number))) is not None:
            return self.bind(found, codes)
        keywords = {"dtype": found.dtype, "device": found.device}
        self.record_outer(torch.full, (tuple(found.shape), number), keywords, found)

    def _unbatched(
        self, op: Any, name: str, args: Any, keywords: Any, found: Any, mutates: bool
    ) -> None:
        if name.startswith("as_strided") or (Tag.inplace_view in op.tags and args[0].is_leaf):
            raise NotImplementedError
        if name == "detach" and id(args[0]) not in self.slots:
            return  # autograd saves a result that the step itself may not use
        widened = name in ("expand", "repeat") and self.batch not in args[0].shape
        if widened and (axis := self._batch_axis(found)) is not None:
            codes = op(torch.from_numpy(np.asarray(self.read(args[0]).codes)), *args[1:]).numpy()
            self.shadows[id(found)] = (
                found,
                torch.from_numpy(codes | row_numbers(codes.shape, axis)),
            )
            return
        # The call's own tensors may be laid out otherwise than their stand-ins.
        function = (
            torch.reshape
            if op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
            else op
        )
        self.record_outer(function, args, keywords, found, mutates or Tag.inplace_view in op.tags)

    def _view(self, op: Any, name: str, args: Any, keywords: Any, found: Any) -> None:
        tensor, results = args[0], nested_leaves(found)
        if name.startswith(("as_strided", "set", "resize")) or results[0].dtype != tensor.dtype:
            raise NotImplementedError
        if name.startswith("squeeze"):  # which would take a batch of one, too
            axes = nested_leaves(args[1]) if len(args) > 1 else range(tensor.dim())
            shape = self.shadows[id(tensor)][1].shape
            self.batch_matters |= len(args) == 1 or any(shape[i] == self.batch for i in axes)
        if "split" in name or name in ("slice", "narrow", "unbind"):
            # A part of these sequences may be all or none of them, and yet not at another size.
            _, _, start, end = (*args, None, None, None)[:4]
            whole = name == "slice" and not start and (end is None or end > 1 << 62)
            axis = args[1 if name in ("slice", "narrow", "unbind") else 2 :][:1] or [0]
            self.batch_matters |= not whole and tensor.shape[axis[0]] % self.batch == 0
        shadow = self.shadows[id(tensor)][1]
        if not torch.is_grad_enabled() and tensor.grad_fn and name != "detach":
            shadow = torch.empty_strided(shadow.shape, shadow.stride(), dtype=shadow.dtype)
            shadow.numpy()[...] = self.read(tensor)
        for result, own in zip(
            results, nested_leaves(op(shadow, *args[1:], **keywords)), strict=True
        ):
            self.shadows[id(result)] = result, own

    def _computed(self, op: Any, name: str, args: Any, keywords: Any, found: Any) -> Any:
        if name in _COPIES:
            return op(*map_nested(self._as_codes, args), **keywords).numpy()
        if name in ("_to_copy", "zero"):
            return self._assigned(found, 0.0 if name == "zero" else args[0])
        if name in ("copy", "fill") and found is args[0]:
            return self._assigned(found, args[1])
        if name in RULES:
            return RULES[name](self, *args, **keywords)
        if name not in formulas.FORMULAS:
            raise NotImplementedError
        dtype = nested_leaves(found)[0].dtype
        operands = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        exact = dtype == torch.bool and not any(kind in _WIDE_INTEGERS for kind in operands)
        small = dtype == torch.bool and all(abs(a) < 1 << 24 for a in args[1:] if type(a) is int)
        if not (dtype.is_floating_point or exact or (small and len(operands) == 1)):
            raise Unfusable("computes with integers")
        formula = partial(formulas.evaluate, name)
        codes = self.arrays.pointwise(
            formula, *map(self.read, args), **map_nested(self.read, keywords)
        )
        return self.arrays.pointwise(formulas.truth, codes) if name == "add" and exact else codes

    def _as_codes(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not self.is_batched(value):
            raise Unfusable("joins the batch with a tensor that has none")
        return torch.from_numpy(self.read(value))

    def _assigned(self, target: Tensor, source: Any) -> Codes:
        """Its codes once it holds `source`, in its own dtype."""
        old, new = getattr(source, "dtype", None), target.dtype
        rounds = new.is_floating_point and old != torch.bool
        if old is None:
            source = torch.full((), source, dtype=new).item()
        elif new.is_complex or (rounds and torch.finfo(new).eps > self.coarsest):
            raise Unfusable(f"rounds to {new}")
        elif not (new.is_floating_point or new in (old, torch.bool) or old == torch.bool):
            raise Unfusable("computes with integers")
        rows = self.read(target if self.is_batched(target) else source)
        if old and self.is_batched(source) and source.shape == target.shape and new != torch.bool:
            Lines(self.arrays, [rows, codes := self.read(source)])
            return codes  # type: ignore[no-any-return]

        def formula(_: Value, value: Any) -> Value:
            value = self.graph.value(value)
            return formulas.truth(value) if new == torch.bool else value

        return self.arrays.pointwise(formula, rows, self.read(source))
