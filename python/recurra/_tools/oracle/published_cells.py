"""Cells from the literature, in plain torch. Between them they use each kind of stage."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class PlainLSTM(nn.Module):
    """The equations of `nn.LSTM`."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs + width, 4 * width)

    def forward(self, x: Tensor, state: Any) -> Any:
        write, keep, new, show = self.linear(torch.cat((x, state[0]), 1)).chunk(4, 1)
        c = torch.sigmoid(keep) * state[1] + torch.sigmoid(write) * torch.tanh(new)
        h = torch.sigmoid(show) * torch.tanh(c)
        return h, (h, c)


class MGU(nn.Module):
    """The minimal gated unit (Zhou et al., 2016): two products, one after the other."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(inputs + width, width)
        self.proposal = nn.Linear(inputs + width, width)

    def forward(self, x: Tensor, h: Tensor) -> Any:
        gate = self.gate(torch.cat((x, h), 1)).sigmoid()
        h = h.lerp(self.proposal(torch.cat((x, gate * h), 1)).tanh(), gate)
        return h, h


class DreamerGRU(nn.Module):
    """DreamerV2's GRU (Hafner et al., 2021): one layer norm across its gates."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs + width, 3 * width, bias=False)
        self.norm = nn.LayerNorm(3 * width, eps=1e-3)

    def forward(self, x: Tensor, h: Tensor) -> Any:
        reset, new, update = self.norm(self.linear(torch.cat((x, h), 1))).chunk(3, 1)
        update = (update - 1).sigmoid()
        h = update * (reset.sigmoid() * new).tanh() + (1 - update) * h
        return h, h


class SLiGRU(nn.Module):
    """The stabilised light GRU (Moumen and Parcollet, 2023). Its context is a dropout mask."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.of_input = nn.Linear(inputs, 2 * width)
        self.of_state = nn.Linear(width, 2 * width, bias=False)

    def forward(self, x: Tensor, h: Tensor, mask: Tensor) -> Any:
        recurrent = self.of_state(h)
        gates = self.of_input(x) + functional.layer_norm(recurrent, recurrent.shape[1:])
        new, keep = gates.chunk(2, 1)
        keep = torch.sigmoid(keep)
        h = keep * h + (1 - keep) * new.relu() * mask
        return h, h


class SLSTM(nn.Module):
    """xLSTM's scalar cell (Beck et al., 2024): exponential gates, and four recurrent blocks."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        head = width // 4
        self.of_input = nn.Linear(inputs, 4 * width)
        self.blocks = nn.Parameter(torch.randn(4, head, 4, head) * head**-0.5)

    def forward(self, x: Tensor, state: Any) -> Any:
        h, c, normaliser, peak = state
        recurrent = torch.einsum("bhi,higo->bgho", h.unflatten(1, (4, -1)), self.blocks)
        write, keep, new, show = (self.of_input(x) + recurrent.flatten(1)).chunk(4, 1)
        keep = functional.logsigmoid(keep) + peak
        peak = write.maximum(keep)
        write, keep = (write - peak).exp(), (keep - peak).exp()
        c, normaliser = keep * c + write * torch.tanh(new), keep * normaliser + write
        h = torch.sigmoid(show) * c / normaliser.clamp(min=1e-6)
        return h, (h, c, normaliser, peak)


class CfC(nn.Module):
    """The closed-form continuous-time cell (Hasani et al., 2022). Each input comes with the time
    since the last."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.trunk = nn.Linear(inputs + width, 2 * width)
        self.heads = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(4))

    def forward(self, timed: Any, h: Tensor) -> Any:
        trunk = (self.trunk(torch.cat((timed[0], h), 1)) * (2 / 3)).tanh() * 1.7159
        early, late, rate, shift = (head(trunk) for head in self.heads)
        gate = (rate * timed[1] + shift).sigmoid()
        h = torch.tanh(early) * (1 - gate) + torch.tanh(late) * gate
        return h, h


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return excess.gt(0).type_as(excess)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (excess,) = ctx.saved_tensors
        return grad / (10 * excess.abs() + 1).square()


class LIF(nn.Module):
    """Leaky integrate-and-fire neurons, with SuperSpike's gradient (Zenke and Ganguli, 2018)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.leak = nn.Parameter(torch.full((width,), 0.9))

    def forward(self, current: Tensor, voltage: Tensor) -> Any:
        voltage = self.leak.clamp(0, 1) * voltage + current
        fired = _Fire.apply(voltage - 1)
        return fired, voltage - fired.detach()


CELLS = {kind.__name__: kind for kind in (PlainLSTM, MGU, DreamerGRU, SLiGRU, SLSTM, CfC, LIF)}
