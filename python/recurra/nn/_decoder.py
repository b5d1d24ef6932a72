"""A recurrent decoder that attends to a memory at each step."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra import _compat
from recurra._core import checks, dispatch, modes
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.dtypes import compute_dtype
from recurra._decoder.config import Inputs
from recurra._decoder.op import DecoderOp
from recurra._recurrence.config import GRU, LSTM
from recurra._recurrence.options import CellKeywords, as_options
from recurra.nn._attention import (
    AdditiveAttention,
    LocationSensitiveAttention,
    LuongAttention,
    Memory,
)
from recurra.nn._cells import GRUCell, LSTMCell
from recurra.nn._memory import Lengths, PreparedMemory, check_rows
from recurra.nn._tracing import FusedModule

Attention = AdditiveAttention | LuongAttention | LocationSensitiveAttention


class DecoderState(NamedTuple):
    """What an `AttentionDecoder` carries from step to step. What it has no use for is None."""

    h: Tensor  # (num_layers, B, hidden_size)
    c: Tensor | None = None
    feed: Tensor | None = None  # (B, hidden_size): the last output, in Luong's style
    history: Tensor | None = None  # of location-sensitive attention
    position: int | None = None  # of the next step, for monotonic attention

    def select(self, indices: Tensor) -> DecoderState:
        """These sequences of the batch, as beam search needs when it repeats or drops some."""
        h, c, feed, history, position = self
        return DecoderState(
            h.index_select(1, indices),
            None if c is None else c.index_select(1, indices),
            None if feed is None else feed.index_select(0, indices),
            None if history is None else history.index_select(0, indices),
            position,
        )


State = DecoderState | tuple[Tensor, Tensor] | Tensor | None


def _is_plain(module: nn.Module, *kinds: type) -> bool:
    """Whether to read its weights is the same as to call it."""
    return type(module) in kinds and not (_compat.has_hooks(module) or "forward" in module.__dict__)


class AttentionDecoder(FusedModule):
    """A stack of cells that attends to a memory at each step. All tensors are batch-first.

    Args:
        attention: one of recurra's three attention modules, with query_dim = hidden_size.
        cell: "lstm" or "gru".
        style: "bahdanau" attends from the previous state, feeds the context to the cell, and gives
            h. "luong" attends from the new state, and gives tanh(output_proj([context; h])), which
            it also feeds to the next step.
        dropout: acts between layers.

    The other keywords are those of `LSTMCell`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        attention: Attention,
        cell: str = "lstm",
        style: str = "bahdanau",
        num_layers: int = 1,
        *,
        dropout: float = 0.0,
        cell_clip: float | None = None,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        output_tanh: bool = True,
        zoneout: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            checks.check_integer(name, size, 1)
        checks.check_probability("dropout", dropout)
        if not isinstance(attention, Attention):
            raise TypeError(
                "attention must be an AdditiveAttention, LuongAttention or "
                f"LocationSensitiveAttention, got {type(attention).__name__}"
            )
        if attention.query_dim != hidden_size:
            raise ValueError(
                f"attention must have query_dim = hidden_size = {hidden_size}, "
                f"got {attention.query_dim}"
            )
        if cell not in ("lstm", "gru"):
            raise ValueError(f"cell must be 'lstm' or 'gru', got {cell!r}")
        if style not in ("bahdanau", "luong"):
            raise ValueError(f"style must be 'bahdanau' or 'luong', got {style!r}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.cell, self.style, self.dropout = cell, style, float(dropout)
        self.attention = attention

        settings = CellKeywords(cell_clip, None, layer_norm, layer_norm_eps, output_tanh, zoneout)
        as_options(LSTM if cell == "lstm" else GRU, 0, settings)
        if layer_norm and cell != "lstm":
            raise ValueError("layer_norm is an option of a decoder's LSTM alone")
        own: dict[str, Any] = {"device": device, "dtype": dtype, "zoneout": zoneout}
        if cell == "lstm":
            own |= {"cell_clip": cell_clip, "layer_norm": layer_norm}
            own |= {"layer_norm_eps": layer_norm_eps, "output_tanh": output_tanh}
        fed = attention.key_dim if style == "bahdanau" else hidden_size
        widths = [input_size + fed, *[hidden_size] * (num_layers - 1)]
        kind = LSTMCell if cell == "lstm" else GRUCell
        self.cells = nn.ModuleList(kind(width, hidden_size, **own) for width in widths)
        if style == "luong":
            joined = attention.key_dim + hidden_size
            self.output_proj = nn.Linear(joined, hidden_size, False, device, dtype)

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, style={self.style!r}, dropout={self.dropout}"
        )

    def prepare(
        self, memory: Tensor, lengths: Lengths = None, *, mask: Tensor | None = None
    ) -> PreparedMemory:
        """The attention's own `prepare`."""
        return self.attention.prepare(memory, lengths, mask=mask)

    def forward(
        self, inputs: Tensor, memory: Memory, memory_lengths: Lengths = None, state: State = None
    ) -> tuple[Tensor, DecoderState, Tensor]:
        """Gives the outputs, (B, T, hidden_size), the state, and the weights, (B, [heads,] T, K).

        Args:
            inputs: (B, T, input_size), for teacher forcing.
            memory: (B, K, key_dim), or what `prepare` made of it.
            state: that of an earlier call; or h or (h, c), as torch's layers take it; or None for
                zeros.
        """
        check_rows("inputs", inputs, "input_size", self.input_size, 3)
        if inputs.shape[1] == 0:
            raise RuntimeError(f"inputs must have at least one step, got {list(inputs.shape)}")
        prepared = self._prepared(memory, memory_lengths, "inputs", inputs)
        if inputs.shape[0] != prepared.keys.shape[0]:
            raise RuntimeError(
                f"inputs {list(inputs.shape)} and memory {list(prepared.values.shape)} "
                "differ in batch"
            )
        state = self._start(state, inputs)
        if self._is_fused():
            return self._fused(inputs, prepared, state)
        if modes.is_tracing() or modes.is_onnx_export():
            raise RuntimeError(
                "this AttentionDecoder loops in Python, so record its `step` instead"
            )
        outputs, weights = [], []
        for x in inputs.unbind(1):
            output, state, own = self._advance(x, prepared, state)
            outputs.append(output)
            weights.append(own)
        return torch.stack(outputs, 1), state, torch.stack(weights, -2)

    def step(
        self, input: Tensor, memory: Memory, memory_lengths: Lengths = None, state: State = None
    ) -> tuple[Tensor, DecoderState, Tensor]:
        """`forward` for one token, (N, input_size), without the axis of time.

        N may be a multiple of the memory's batch. Each run of N / B rows then shares one sequence's
        memory, as its beams do.
        """
        check_rows("input", input, "input_size", self.input_size, 2)
        prepared = self._prepared(memory, memory_lengths, "input", input)
        rows, batch = input.shape[0], prepared.keys.shape[0]
        if rows != batch and (batch == 0 or rows % batch):
            raise RuntimeError(f"input has {rows} rows, which is no multiple of memory's {batch}")
        return self._advance(input, prepared, self._start(state, input))

    def _prepared(self, memory: Memory, lengths: Lengths, name: str, x: Tensor) -> PreparedMemory:
        attention, weight = self.attention, _compat.registered_parameter(self.cells[0], "weight_ih")
        values = memory.values if isinstance(memory, PreparedMemory) else memory
        checks.check_tensor("memory", values)
        if not _compat.is_any_autocast_enabled():
            checks.check_like(name, x, x if weight is None else weight, "the decoder")
            checks.check_like("memory", values, x, name)
        if not isinstance(memory, PreparedMemory):
            check_rows("memory", memory, "key_dim", attention.key_dim, 3)
            batch, keys, _ = memory.shape
            if lengths is not None:
                lengths = checks.as_lengths("memory_lengths", lengths, batch, keys, memory.device)
            return self.prepare(memory, lengths)
        heads, shape = attention.num_heads, memory.values.shape
        if len(shape) != 3 + (heads > 1) or shape[-1] * heads != attention.key_dim:
            raise RuntimeError(f"memory was prepared by another attention: it is {list(shape)}")
        if isinstance(lengths, DecoderState):
            raise TypeError("memory_lengths is a DecoderState; pass that as state=")
        if lengths is not None:
            raise ValueError(
                "memory_lengths must be None with a prepared memory, which has its own"
            )
        return memory

    def _start(self, state: Any, like: Tensor) -> DecoderState:
        """Checked, and with zeros for what is missing."""
        shape = (self.num_layers, like.shape[0], self.hidden_size)
        if state is None:
            state = cast(like.new_zeros(shape), autocast_dtype(like))
        if isinstance(state, Tensor):
            state = DecoderState(state)
        elif not isinstance(state, DecoderState):
            if not isinstance(state, (tuple, list)) or len(state) != 2:
                raise TypeError(
                    f"state must be a DecoderState, h or (h, c), got {type(state).__name__}"
                )
            state = DecoderState(*state)
        parts: list[Any] = []
        wanted = (shape, self.cell == "lstm" and shape, self.style == "luong" and shape[1:])
        for name, part, own in zip(
            ("state.h", "state.c", "state.feed"), state[:3], wanted, strict=True
        ):
            if part is not None and not own:
                raise ValueError(f"{name} must be None for a {self.style} {self.cell} decoder")
            if own and part is None and parts:
                part = parts[0].new_zeros(own)
            if own:
                checks.check_tensor(name, part)
                dtype = part.dtype if _compat.is_any_autocast_enabled() else like.dtype
                checks.check_exactly(name, part, own, dtype, like)
            parts.append(part)
        monotonic = getattr(self.attention, "local", None) == "monotonic"
        position = (state.position or 0) if monotonic else None
        return DecoderState(parts[0], parts[1], parts[2], state.history, position)

    def _is_fused(self) -> bool:
        attention, cells = self.attention, list(self.cells)
        if not _is_plain(attention, AdditiveAttention, LuongAttention):
            return False
        if getattr(attention, "local", None) or (attention.training and attention.dropout):
            return False
        for linear in (getattr(attention, "query_proj", None), getattr(self, "output_proj", None)):
            if linear is not None and not (_is_plain(linear, nn.Linear) and linear.bias is None):
                return False
        return all(
            _is_plain(cell, LSTMCell if self.cell == "lstm" else GRUCell)
            and cell.bias
            and not cell.zoneout
            and (self.cell == "lstm" or not cell.layer_norm)
            and cell._settings() == cells[0]._settings()  # type: ignore[operator]
            for cell in cells
        )

    def _fused(
        self, inputs: Tensor, memory: PreparedMemory, state: DecoderState
    ) -> tuple[Tensor, DecoderState, Tensor]:
        attention, kind = self.attention, LSTM if self.cell == "lstm" else GRU
        cells: list[Any] = list(self.cells)
        weights: list[Any] = []
        for cell in cells:
            options, norms, _ = cell._asked(kind, None, None)
            weights += [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh, *norms]
        tokens, weights[0] = weights[0].tensor_split([self.input_size], 1)
        gates, mask = nn.functional.linear(inputs.transpose(0, 1), tokens), None
        if self.training and self.dropout and self.num_layers > 1:
            shape = (self.num_layers - 1, *gates.shape[:2], self.hidden_size)
            mask = torch.dropout(
                gates.new_ones(shape, dtype=compute_dtype(gates.dtype)), self.dropout, True
            )
        heads, feeds = attention.num_heads, self.style == "luong"
        given = Inputs(
            gates,
            memory.keys if heads > 1 else memory.keys[:, None],
            memory.values if heads > 1 else memory.values[:, None],
            None if attention.weight is None else attention.weight.view(heads, -1),
            attention.query_proj.weight if hasattr(attention, "query_proj") else None,
            self.output_proj.weight if feeds else None,
            *(state.h, state.c, state.feed, memory.lengths, memory.mask, mask),
        )
        op = DecoderOp(kind, options, len(weights))
        outputs, alignments, h, c = dispatch.run(op, (*given, *weights), self)
        alignments = (
            alignments.permute(1, 2, 0, 3) if heads > 1 else alignments[:, :, 0].transpose(0, 1)
        )
        state = DecoderState(h, c, outputs[-1].clone() if feeds else None)
        return outputs.transpose(0, 1), state, alignments

    def _advance(
        self, x: Tensor, memory: PreparedMemory, state: DecoderState
    ) -> tuple[Tensor, DecoderState, Tensor]:
        """One step, by calls of the modules."""
        fed: Any = state.feed
        if self.style == "bahdanau":
            fed, weights, history = self._attend(state.h[-1], memory, state)
        x, hs, cs = torch.cat([x, fed], -1), [], []
        for i, cell in enumerate(self.cells):
            x = nn.functional.dropout(x, self.dropout, self.training) if i else x
            x, c = (
                (cell(x, state.h[i]), None)
                if state.c is None
                else cell(x, (state.h[i], state.c[i]))
            )
            hs.append(x)
            cs.append(c)
        feed = None
        if self.style == "luong":
            context, weights, history = self._attend(x, memory, state)
            x = self.output_proj(torch.cat([context, x], -1)).tanh()
            feed = x.clone()
        c = None if state.c is None else torch.stack(cs)  # type: ignore[arg-type]
        position = None if state.position is None else state.position + 1
        return x, DecoderState(torch.stack(hs), c, feed, history, position), weights

    def _attend(self, h: Tensor, memory: PreparedMemory, state: DecoderState) -> Any:
        """Gives the context, the weights and the history."""
        attention, rows, batch = self.attention, h.shape[0], memory.keys.shape[0]
        located = isinstance(attention, LocationSensitiveAttention)
        own = {} if state.position is None else {"position": state.position}
        if not (located or own):  # a sequence's beams are its queries
            beams = 1 if modes.is_known(batch == 0) else rows // batch
            context, weights = attention(h.reshape(batch, beams, self.hidden_size), memory)
            return context.flatten(0, 1), weights.transpose(1, -2).flatten(0, 1), None
        if rows != batch:
            memory = memory.select(torch.arange(rows, device=h.device) * batch // rows)
        if located:
            return attention(h, memory, history=state.history)
        return *attention(h, memory, **own), None
