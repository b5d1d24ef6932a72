"""The rows of the recurrent options. Their peers are the loops that users write for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import group_norm, layer_norm, linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from recurra._recurrence.config import RNNConfig
from recurra._recurrence.options import CellKeywords, as_options
from recurra._tools.benchmarks import contenders
from recurra._tools.benchmarks.contenders import (
    COMPILED,
    PLAIN,
    RECURRA,
    TORCH,
    Contender,
    Workload,
)
from recurra._tools.benchmarks.recurrence import RecurrentRow, RecurrentWorkload


@dataclasses.dataclass(frozen=True)
class OptionRow(RecurrentRow):
    family = "options"

    resets: float = 0.0  # the share of tokens
    lengths: bool = False
    layer_norm: str | None = None
    clip: float | None = None  # of c and of the projection

    def describe(self) -> str:
        parts = [super().describe(), *[f"{self.resets:.0%} resets"] * bool(self.resets)]
        parts += ["lengths"] * self.lengths + ["clips"] * bool(self.clip)
        return ", ".join(parts + [f"{self.layer_norm} norm"] * bool(self.layer_norm))

    def settings(self) -> dict[str, Any]:
        given = {"cell_clip": self.clip, "proj_clip": self.clip, "layer_norm": self.layer_norm}
        return {name: value for name, value in given.items() if value}

    def config(self) -> RNNConfig:
        config = super().config()
        return config._replace(
            options=as_options(config.kind, config.proj_size, CellKeywords(**self.settings()))
        )

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Workload(self, device, dtype)


def _lstm_step(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: dict[str, Tensor],
    norm: str | None,
    clip: float | None,
) -> tuple[Tensor, Tensor]:
    gates = x + linear(h, weights["weight_hh"], weights["bias_hh"])
    if norm == "per_gate":
        gates = group_norm(gates, 4, weights["norm_weight"], weights["norm_bias"])
    elif norm:
        gates = layer_norm(gates, gates.shape[1:], weights["norm_weight"], weights["norm_bias"])
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    if norm == "joint":
        c = layer_norm(c, c.shape[1:], weights["cell_norm_weight"], weights["cell_norm_bias"])
    if not clip:
        return o.sigmoid() * c.tanh(), c
    c = c.clamp(-clip, clip)
    return linear(o.sigmoid() * c.tanh(), weights["weight_hr"]).clamp(-clip, clip), c


class _Workload(RecurrentWorkload):
    row: OptionRow

    def set_up(self) -> None:
        row = self.row
        self.module = row.build(recurra.nn, **row.settings()).to(self.device, self.dtype)
        self.x = self.random(row.steps, row.batch, row.input_size).requires_grad_(row.train)
        self.incoming = [
            self.random(row.steps, row.batch, row.config().state_size * (1 + row.bidirectional))
        ]
        self.reset = (torch.rand(row.steps, row.batch) < row.resets).to(self.device)
        lengths = torch.tensor(contenders.ragged_lengths(row.steps, row.batch))
        self.lengths = lengths[torch.randperm(row.batch)]

    def names(self) -> list[str]:
        loop = bool(self.row.settings())
        return [RECURRA, TORCH, COMPILED] if loop else [RECURRA, TORCH, PLAIN]

    def _stock(self) -> torch.nn.Module:
        stock = self.row.build().to(self.device, self.dtype)
        stock.load_state_dict(self.module.state_dict())
        return stock

    def _stepping(self, stock: torch.nn.Module) -> Tensor:
        """As RL libraries do it: a call of the stock layer for each step, on a masked state."""
        zeros = self.x.new_zeros(1, self.row.batch, self.row.hidden_size)
        state: Any = (zeros, zeros) if self.row.module == "LSTM" else zeros
        outputs = []
        for x, keep in zip(self.x, (~self.reset).to(self.dtype)[..., None], strict=True):
            state = tuple(keep * s for s in state) if isinstance(state, tuple) else keep * state
            output, state = stock(x[None], state)
            outputs.append(output)
        return torch.cat(outputs)

    def _looping(self, step: Callable[..., Any]) -> Tensor:
        """As a careful user writes it, with the input product outside the loop."""
        row, directions = self.row, []
        live = (torch.arange(row.steps)[:, None] < self.lengths).to(self.device)[..., None]
        for end in ("_l0", "_l0_reverse")[: 1 + row.bidirectional]:
            named = self.module.named_parameters()
            weights = {name.removesuffix(end): w for name, w in named if name.endswith(end)}
            xs = linear(self.x, weights["weight_ih"], weights["bias_ih"]).unbind()
            h, c = (
                self.x.new_zeros(row.batch, n) for n in (row.config().state_size, row.hidden_size)
            )
            outputs, order = [], 1 if end == "_l0" else -1
            for t in range(row.steps)[::order]:
                h, c = step(xs[t], h, c, weights, row.layer_norm, row.clip)
                if row.lengths:
                    h, c = h * live[t], c * live[t]
                outputs.append(h)
            directions.append(torch.stack(outputs[::order]))
        return torch.cat(directions, -1)

    def contender(self, name: str) -> Contender:
        row, module, x = self.row, self.module, self.x
        if name == TORCH and not row.settings():
            module = self._stock()
        given = {"reset": self.reset} if row.resets else {}
        given |= {"lengths": self.lengths.to(self.device)} if row.lengths else {}
        step = contenders.compiled(_lstm_step) if name == COMPILED else _lstm_step
        if name == PLAIN and row.lengths:  # packed beforehand, and never padded again
            packed, incoming = (
                pack_padded_sequence(t.detach(), self.lengths, enforce_sorted=False)
                for t in (x, *self.incoming)
            )
            wanted = [packed.data.requires_grad_(row.train), *module.parameters()]
            return self.passes(lambda: module(packed)[0], wanted, [incoming.data])

        def forward() -> Any:
            if name in (RECURRA, PLAIN):
                return module(x, **given if name == RECURRA else {})[0]
            if row.settings():
                return self._looping(step)
            if row.resets:
                return self._stepping(module)
            return pad_packed_sequence(
                module(pack_padded_sequence(x, self.lengths, enforce_sorted=False))[0]
            )[0]

        return self.passes(forward, [x, *module.parameters()], self.incoming)


_R = OptionRow
_LARGE: dict[str, Any] = {"train": True, "gpu_only": True}
ROWS = (
    _R("episodes", "sb3-contrib", "LSTM", 256, 256, 128, 8, True, resets=0.02),
    _R("lengths", "flair", "LSTM", 256, 256, 60, 32, True, bidirectional=True, lengths=True),
    _R("norm-per-gate", "RNMT+", "LSTM", 256, 256, 100, 16, True, layer_norm="per_gate"),
    _R("norm-joint", "torchaudio's RNN-T", "LSTM", 256, 256, 100, 16, True, layer_norm="joint"),
    _R(
        "rnmt",
        "RNMT+",
        "LSTM",
        1024,
        1024,
        50,
        128,
        bidirectional=True,
        lengths=True,
        layer_norm="per_gate",
        **_LARGE,
    ),
    _R("elmo", "ELMo", "LSTM", 512, 4096, 35, 64, proj_size=512, clip=3.0, **_LARGE),
    _R("resets", "recurrent PPO", "GRU", 256, 256, 128, 256, resets=0.02, **_LARGE),
    _R("resets", "recurrent PPO", "LSTM", 256, 256, 128, 256, resets=0.02, **_LARGE),
)
