"""Seeded problems for the recurrent options, and the loops that users write without them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import layer_norm, linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import recurra
from recurra._recurrence.options import CellKeywords
from recurra._tools.oracle.problem import random_flags
from recurra._tools.oracle.recurrence_cases import Case


def _draw(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """The same masks on every device, and at every call."""
    return random_flags(math.prod(shape), shape, p).to(device)


@dataclass(frozen=True, repr=False)
class OptionCase(Case):
    padded_to: tuple[int, ...] | None = None  # the call's `lengths`; replaces `batch`
    resets: float = 0.0  # the share of tokens
    cell_clip: float | None = None
    proj_clip: float | None = None
    layer_norm: str | None = None
    output_tanh: bool = True
    zoneout: float = 0.0
    recurrent_dropout: float = 0.0
    training: bool = True

    def __post_init__(self) -> None:
        if self.padded_to is not None:
            object.__setattr__(self, "batch", len(self.padded_to))

    def layer(self) -> Any:
        given = {name: getattr(self, name) for name in CellKeywords._fields if hasattr(self, name)}
        changed = {k: v for k, v in given.items() if v != CellKeywords._field_defaults[k]}
        module = self.build(recurra.nn, **changed).train(self.training)
        for index, (name, parameter) in enumerate(module.named_parameters()):
            if "norm" in name:
                parameter.data += random_flags(index, parameter.shape, 0.5) * 0.5 - 0.25
        module._draw = _draw  # type: ignore[assignment]
        return module

    def reset(self) -> Tensor | None:
        """As the call takes it."""
        shape: Sequence[int] = () if self.batch is None else (self.batch,)
        if self.lengths is not None:
            shape = (max(self.lengths), len(self.lengths))
        elif not self.is_cell:
            shape = (self.steps, *shape)
        flags = random_flags(self.seed, shape, self.resets)
        return None if not self.resets else flags.t() if self.batch_first else flags

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        return _Loop(self).to(dtype)

    def fused_module(self, stock: Module) -> Module:
        return _Fused(self).to(next(stock.parameters()).dtype)


class _Fused(Module):
    def __init__(self, case: OptionCase) -> None:
        super().__init__()
        self.case, self.layer = case, case.layer()
        self.reset: Tensor | None
        self.register_buffer("reset", case.reset(), persistent=False)

    def forward(self, x: Any, hx: Any = None) -> Any:
        if self.case.padded_to is None:
            return self.layer(x, hx, reset=self.reset)
        return self.layer(x, hx, reset=self.reset, lengths=self.case.padded_to)


class _Loop(_Fused):
    """One sequence and one step at a time, in the tensors' dtype, with no code of recurra's."""

    def _step(self, end: str, x: Tensor, h: Tensor, c: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        case = self.case

        def own(name: str) -> Any:
            return getattr(self.layer, name + end, None)

        a = linear(x, own("weight_ih"), own("bias_ih"))
        b = linear(h * mask, own("weight_hh"), own("bias_hh"))

        def normed(sums: Tensor, first: int = 0) -> Tensor:
            if not case.layer_norm:
                return sums
            span = slice(first * len(c), first * len(c) + len(sums))
            groups = sums.view(-1, len(sums) if case.layer_norm == "joint" else len(c))
            gain: Tensor = own("norm_weight")[span]
            bias: Tensor = own("norm_bias")[span]
            return layer_norm(groups, groups.shape[1:]).flatten() * gain + bias

        if case.module.startswith("RNN"):
            return normed(a + b).relu() if case.relu else normed(a + b).tanh(), c
        if case.module.startswith("GRU"):
            r, z = normed((a + b)[: 2 * len(h)]).sigmoid().chunk(2)
            return (1 - z) * normed(a.chunk(3)[2] + r * b.chunk(3)[2], 2).tanh() + z * h, c
        i, f, g, o = normed(a + b).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        if case.layer_norm == "joint":
            c = layer_norm(c, c.shape, own("cell_norm_weight"), own("cell_norm_bias"))
        c = c if case.cell_clip is None else c.clamp(-case.cell_clip, case.cell_clip)
        h = o.sigmoid() * (c.tanh() if case.output_tanh else c)
        h = own("weight_hr") @ h if case.proj_size else h
        return h if case.proj_clip is None else h.clamp(-case.proj_clip, case.proj_clip), c

    def _padded(self, x: Any, state: list[Any], lengths: Any, reset: Any, kept: Any) -> Any:
        """Takes (T, B, ...) tensors; `kept` is (layers, T, B, D, P + H)."""
        case, (steps, batch), width = self.case, x.shape[:2], state[0].shape[-1]
        directions, p = 1 + case.bidirectional, case.recurrent_dropout * case.training
        masks = (~_draw(state[0].shape, p, x.device)).to(x.dtype) / (1 - p or 1)
        finals: list[Any] = []
        for layer in range(case.num_layers):
            outputs = [
                [[x.new_zeros(width)] * directions for _ in range(batch)] for _ in range(steps)
            ]
            for d, b in ((d, b) for d in range(directions) for b in range(batch)):
                index, end = (
                    layer * directions + d,
                    f"_l{layer}{'_reverse' * d}" * (not case.is_cell),
                )
                h, c = state[0][index, b], state[-1][index, b]
                for t in range(lengths[b])[:: 1 - 2 * d]:
                    if reset is not None and t + d < lengths[b] and reset[t + d, b]:
                        h, c = 0 * h, 0 * c
                    new_h, new_c = self._step(end, x[t, b], h, c, masks[index, b])
                    k = kept[layer, t, b, d]
                    h = k[:width] * h + (1 - k[:width]) * new_h
                    c = k[width:] * c + (1 - k[width:]) * new_c if len(state) == 2 else c
                    outputs[t][b][d] = h
                finals.append((h, c))
            x = torch.stack([torch.stack([torch.cat(own) for own in row]) for row in outputs])
        return x, [torch.stack([f[i] for f in finals]).view(s.shape) for i, s in enumerate(state)]

    def forward(self, x: Any, hx: Any = None) -> Any:
        case, given, reset = self.case, x, self.reset
        lengths: Any = case.padded_to
        packed, stack = isinstance(x, PackedSequence), case.num_layers * (1 + case.bidirectional)
        if packed:
            x, lengths = pad_packed_sequence(x, case.batch_first)
        if case.batch_first and x.dim() == 3:
            x, reset = x.transpose(0, 1), None if reset is None else reset.t()
        leading = x.shape[:-1]
        x = x.reshape(1 if case.is_cell else len(x), -1, case.input_size)
        steps, batch = x.shape[:2]
        widths = [case.proj_size or case.hidden_size, *[case.hidden_size] * ("LSTM" in case.module)]
        state = [x.new_zeros(stack, batch, width) for width in widths]
        if hx is not None:
            state = [s.reshape(stack, batch, -1) for s in (hx if len(widths) == 2 else [hx])]

        each = (1 + case.bidirectional, sum(widths))
        kept = x.new_full((case.num_layers, steps, batch, *each), case.zoneout)
        if case.training and packed:
            flags = _draw((case.num_layers, len(given.data), *each), case.zoneout, x.device)
            kept = torch.stack([pad_packed_sequence(given._replace(data=f))[0] for f in flags])
        elif case.training:
            kept = _draw(kept.shape, case.zoneout, x.device)
        reset = None if reset is None else reset.reshape(steps, batch)
        lengths = [steps] * batch if lengths is None else lengths
        # A sequence of no tokens would otherwise leave the weights out of the graph.
        nothing = 0 * sum(t.sum() for t in (x, *self.parameters())) if not any(lengths) else 0
        output, state = self._padded(x, state, lengths, reset, kept.to(x.dtype))

        outer = () if case.is_cell else (stack,)
        state = [s.view(*outer, *leading[len(outer) :], -1) for s in state]
        final = tuple(state) if len(state) == 2 else state[0]
        output = output.view(*leading, -1) + nothing
        if packed:
            order = given.sorted_indices
            order = torch.arange(batch) if order is None else order.cpu()
            data = pack_padded_sequence(output[:, order], lengths[order]).data
            return given._replace(data=data), final
        if case.is_cell:
            return final
        return output.transpose(0, 1) if case.batch_first and output.dim() == 3 else output, final


_C = OptionCase
_MASKS: dict[str, Any] = {"zoneout": 0.3, "recurrent_dropout": 0.25, "resets": 0.3}
CASES = (
    _C(
        "LSTM",
        3,
        9,
        padded_to=(2, 0, 3),
        bidirectional=True,
        cell_clip=0.4,
        output_tanh=False,
        **_MASKS,
    ),
    _C("LSTM", 3, 18, proj_size=5, proj_clip=0.1, layer_norm="joint", padded_to=(1, 3), **_MASKS),
    _C("LSTM", 4, 5, layer_norm="per_gate", bidirectional=True, lengths=(1, 3), resets=0.5),
    _C("GRU", 2, 17, 2, num_layers=2, batch_first=True, **_MASKS),
    _C("RNN", padded_to=(3, 1), zoneout=0.2, training=False),
    _C("LSTMCell", 3, 6, batch=3, layer_norm="joint", cell_clip=1.0, zoneout=0.4, resets=0.5),
    _C("GRU", 3, 9, layer_norm="joint", bidirectional=True, padded_to=(2, 0, 3), **_MASKS),
    _C("RNN", 3, 7, layer_norm="per_gate", lengths=(1, 3), zoneout=0.2, training=False),
)

# Divided among threads by sequences and by units, in several chunks.
LARGE_CASES = (
    _C("LSTM", 9, 400, 30, 2, layer_norm="per_gate", output_tanh=False, **_MASKS),
    _C("LSTM", 9, 530, 12, padded_to=(9, 12, 0), proj_size=200, layer_norm="joint", **_MASKS),
    _C("GRU", 5, 37, 20, padded_to=tuple(range(21)), bidirectional=True, **_MASKS),
)
