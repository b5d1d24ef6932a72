"""A small model around each of recurra's modules. All take (x, lengths), with x (B, T, 6)."""

import pytest
import torch
from torch import nn

import recurra
from recurra import functional
from recurra._tools.oracle.results import leaves
from recurra.nn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell


def padding(x, lengths):
    return torch.arange(x.shape[1], device=x.device) >= lengths[:, None]


def state(x):
    return torch.stack([x[:, 0, :4], x[:, 1, 2:]])


def plain(layer, x, lengths):
    return layer(x)


def over_itself(attention, x, lengths):
    return attention(x[:, 1:].sin(), x, lengths)


def flex(linear, x, lengths):
    def score_mod(score, b, h, i, j):
        bias = linear.bias[(i - j).clamp(-2, 2)] * linear.weight[h, (i + j) % 6]
        return torch.where(j < lengths[b], score.tanh() + bias, -torch.inf)

    heads = [own.reshape(*x.shape[:2], 2, 3).transpose(1, 2) for own in (linear(x), x)]
    return functional.flex_attention(*heads, heads[1], score_mod)


def layers(x):
    return [x, x.sin(), x * x]


class NormedCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm, self.mix = nn.Linear(10, 8), nn.LayerNorm(8), nn.Linear(4, 4)

    def forward(self, x, state, scale):
        gate, new = self.norm(self.gates(torch.cat([x, state[0]], 1))).chunk(2, 1)
        c = state[1] * gate.sigmoid() + new * scale
        h = self.mix(c).tanh()
        return h, (h, c)


EVERY_OPTION = {"proj_size": 3, "cell_clip": 0.5, "proj_clip": 0.2, "layer_norm": "joint"}
BOTH_WAYS = {"bidirectional": True, "batch_first": True}
# How to make the module, and how to call it.
DROP_INS = {
    "LSTM": (lambda: LSTM(6, 4, 2, **BOTH_WAYS), plain),
    "GRU": (lambda: GRU(6, 4, 2), lambda m, x, _: m(x.transpose(0, 1), state(x))),
    "RNN": (lambda: RNN(6, 4, nonlinearity="relu", bias=False, **BOTH_WAYS), plain),
    "LSTMCell": (lambda: LSTMCell(6, 4), lambda m, x, _: m(x[:, -1], m(x[:, 0]))),
    "GRUCell": (lambda: GRUCell(6, 4), lambda m, x, _: m(x[:, -1], state(x)[0])),
    "RNNCell": (lambda: RNNCell(6, 4), lambda m, x, _: m(x[:, -1])),
    "MultiheadAttention": (
        lambda: recurra.nn.MultiheadAttention(6, 2, batch_first=True),
        lambda m, x, n: m(x, x, x, padding(x, n + 1)),
    ),
}
OTHERS = {
    "lengths": (
        lambda: LSTM(6, 4, output_tanh=False, **BOTH_WAYS),
        lambda m, x, n: m(x, (state(x), state(x).cos()), lengths=n),
    ),
    "gru-lengths": (lambda: GRU(6, 4, 2, **BOTH_WAYS), lambda m, x, n: m(x, lengths=n)),
    "options": (
        lambda: LSTM(6, 4, 2, zoneout=0.2, **EVERY_OPTION, **BOTH_WAYS),
        lambda m, x, n: m(x, lengths=n, reset=x[..., 0] > 1),
    ),
    "gru-norm": (
        lambda: GRU(6, 4, 2, layer_norm="per_gate", zoneout=0.2, **BOTH_WAYS),
        lambda m, x, n: m(x, lengths=n, reset=x[..., 0] > 1),
    ),
    "cell-options": (
        lambda: LSTMCell(6, 4, layer_norm="per_gate", cell_clip=0.5, zoneout=0.2),
        lambda m, x, n: m(x[:, -1], m(x[:, 0]), reset=n > 2),
    ),
    "functional": (
        lambda: nn.RNN(6, 4),
        lambda m, x, _: functional.rnn(x, None, m.parameters(), batch_first=True),
    ),
    "additive": (lambda: recurra.nn.AdditiveAttention(6, 6, 8, 2), over_itself),
    "luong": (lambda: recurra.nn.LuongAttention(6, 6, "general", "predictive", 2), over_itself),
    "location": (
        lambda: recurra.nn.LocationSensitiveAttention(6, 6, 4, 2, 3),
        lambda m, x, n: m(x[:, 1], x, n, history=m(x[:, 0], x, n)[2]),
    ),
    "window": (
        lambda: nn.Linear(6, 6),
        lambda m, x, n: functional.dot_attention(m(x), x, x, key_lengths=n, window=2, causal=True),
    ),
    "flex": (lambda: nn.Linear(6, 6), flex),
    "decoder": (
        lambda: recurra.nn.AttentionDecoder(
            6, 4, recurra.nn.AdditiveAttention(4, 6, 8, 2), style="luong", num_layers=2
        ),
        lambda m, x, n: m(x[:, 1:].sin(), x, n, state(x)),
    ),
    "decoder-step": (
        lambda: recurra.nn.AttentionDecoder(
            6, 4, recurra.nn.LuongAttention(4, 6, "general"), "gru"
        ),
        lambda m, x, n: m.step(x[:, 1], x, n, m.step(x[:, 0], x, n)[1]),
    ),
    "recurrent": (
        lambda: recurra.nn.Recurrent(NormedCell(), batch_first=True, reverse=True),
        lambda m, x, n: m(x, state(x).unbind(), x[:, 0, :1], lengths=n, reset=x[..., 0] > 1),
    ),
    "recurrent-gru": (lambda: recurra.nn.Recurrent(nn.GRUCell(6, 4), batch_first=True), plain),
    "transparent": (
        lambda: recurra.nn.TransparentAttention(3, 2, do_layer_norm="token"),
        lambda m, x, _: m(layers(x)),
    ),
    "scalar-mix": (
        lambda: recurra.nn.ScalarMix(3, True, [0.1, 0.5, -1]),
        lambda m, x, n: m(layers(x), ~padding(x, n)),
    ),
}
MODELS = DROP_INS | OTHERS


def each_model(names=MODELS):
    return pytest.mark.parametrize("name", list(names))


class Model(nn.Module):
    """The named ones side by side, in evaluation mode."""

    def __init__(self, *names, dtype=torch.float64):
        super().__init__()
        self.calls = [MODELS[name][1] for name in names]
        self.parts = nn.ModuleList(MODELS[name][0]() for name in names)
        self.to(dtype).eval()

    def forward(self, x, lengths):
        pairs = zip(self.calls, self.parts, strict=True)
        return tuple(leaves([call(part, x, lengths) for call, part in pairs]))


def inputs(batch=3, steps=5, dtype=torch.float64, device="cpu"):
    """One sequence is empty and one is whole."""
    lengths = torch.linspace(0, steps, batch).long().roll(1)
    return torch.randn(batch, steps, 6, dtype=dtype).to(device), lengths.to(device)


def total(results):
    return sum(part.sin().sum() for part in results)


def trained(model, x, lengths, parameters=None):
    """The results, and the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    results = model(x, lengths)
    return *results, *torch.autograd.grad(total(results), [x, *(parameters or model.parameters())])
