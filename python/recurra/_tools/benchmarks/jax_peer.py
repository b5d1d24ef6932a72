"""The published cells under `jax.lax.scan` and `jit`. Each step takes its module's parameters."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from jax.nn import log_sigmoid, relu, sigmoid

from recurra._tools.benchmarks.contenders import Contender
from recurra._tools.oracle.results import map_tensors


def _linear(weight: Any, bias: Any, *parts: Any) -> Any:
    return jnp.concatenate(parts, 1) @ weight.T + bias


def _normalised(x: Any, eps: float) -> Any:
    return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + eps)


def _plain_lstm(p: Any, state: Any, x: Any) -> Any:
    write, keep, new, show = jnp.split(_linear(*p, x, state[0]), 4, 1)
    c = sigmoid(keep) * state[1] + sigmoid(write) * jnp.tanh(new)
    h = sigmoid(show) * jnp.tanh(c)
    return (h, c), h


def _mgu(p: Any, h: Any, x: Any) -> Any:
    gate = sigmoid(_linear(p[0], p[1], x, h))
    h += gate * (jnp.tanh(_linear(p[2], p[3], x, gate * h)) - h)
    return h, h


def _dreamer(p: Any, h: Any, x: Any) -> Any:
    reset, new, update = jnp.split(_normalised(_linear(p[0], 0, x, h), 1e-3) * p[1] + p[2], 3, 1)
    update = sigmoid(update - 1)
    h = update * jnp.tanh(sigmoid(reset) * new) + (1 - update) * h
    return h, h


def _sligru(p: Any, h: Any, x: Any, mask: Any) -> Any:
    new, keep = jnp.split(_linear(p[0], p[1], x) + _normalised(h @ p[2].T, 1e-5), 2, 1)
    h = sigmoid(keep) * h + (1 - sigmoid(keep)) * relu(new) * mask
    return h, h


def _slstm(p: Any, state: Any, x: Any) -> Any:
    h, c, normaliser, peak = state
    recurrent = jnp.einsum("bhi,higo->bgho", h.reshape(len(h), 4, -1), p[0]).reshape(len(h), -1)
    write, keep, new, show = jnp.split(_linear(p[1], p[2], x) + recurrent, 4, 1)
    keep = log_sigmoid(keep) + peak
    peak = jnp.maximum(write, keep)
    write, keep = jnp.exp(write - peak), jnp.exp(keep - peak)
    c, normaliser = keep * c + write * jnp.tanh(new), keep * normaliser + write
    h = sigmoid(show) * c / jnp.maximum(normaliser, 1e-6)
    return (h, c, normaliser, peak), h


def _cfc(p: Any, h: Any, timed: Any) -> Any:
    trunk = jnp.tanh(_linear(p[0], p[1], timed[0], h) * (2 / 3)) * 1.7159
    early, late, rate, shift = (_linear(p[i], p[i + 1], trunk) for i in (2, 4, 6, 8))
    gate = sigmoid(rate * timed[1] + shift)
    h = jnp.tanh(early) * (1 - gate) + jnp.tanh(late) * gate
    return h, h


def _lif(p: Any, voltage: Any, current: Any) -> Any:
    voltage = jnp.clip(p[0], 0, 1) * voltage + current
    hard, soft = (voltage > 1).astype(voltage.dtype), (voltage - 1) / (10 * abs(voltage - 1) + 1)
    return voltage - hard, hard + (soft - jax.lax.stop_gradient(soft))


_STEPS: dict[str, Any] = {"PlainLSTM": _plain_lstm, "MGU": _mgu, "DreamerGRU": _dreamer}
_STEPS |= {"SLiGRU": _sligru, "SLSTM": _slstm, "CfC": _cfc, "LIF": _lif}


def scan_contender(cell: torch.nn.Module, arguments: Any, incoming: Any, train: bool) -> Contender:
    step, cpu = _STEPS[type(cell).__name__], jax.devices("cpu")[0]

    def forward(x: Any, parameters: Any, more: Any, state: Any, context: Any) -> Any:
        inputs = (x, *more) if more else x
        return jax.lax.scan(lambda s, own: step(parameters, s, own, *context), state, inputs)[1]

    def passes(grad: Any, x: Any, parameters: Any, *rest: Any) -> Any:
        output, backward = jax.vjp(lambda *wanted: forward(*wanted, *rest), x, parameters)
        return jax.tree.leaves((output, backward(grad) if train else ()))

    jitted = jax.jit(passes)
    inputs, state, *context = arguments
    x, *more = inputs if isinstance(inputs, tuple) else [inputs]
    tensors = incoming, x, cell.parameters(), more, state, context
    given = map_tensors(lambda t: jax.device_put(t.detach().numpy(), cpu), tensors)
    return Contender(
        lambda: jax.block_until_ready(jitted(*given)),
        lambda found: [torch.from_numpy(np.array(part)) for part in found],
    )
