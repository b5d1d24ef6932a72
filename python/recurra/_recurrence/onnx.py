"""A recurrent layer as ONNX's standard LSTM, GRU or RNN node, for either of torch's exporters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._compat import optional_tensor_type
from recurra._core import modes
from recurra._core.clean_thread import run_in_clean_thread
from recurra._recurrence import reference
from recurra._recurrence.config import GRU, LSTM, RNN_RELU, RNN_TANH, Masks, Result, RNNConfig

# The node, where each of its gates is among torch's, and its activations.
_NODES = {
    LSTM: ("LSTM", (0, 3, 1, 2), ["Sigmoid", "Tanh", "Tanh"]),
    GRU: ("GRU", (1, 0, 2), ["Sigmoid", "Tanh"]),
    RNN_TANH: ("RNN", (0,), ["Tanh"]),
    RNN_RELU: ("RNN", (0,), ["Relu"]),
}


def _check(config: RNNConfig, masks: Masks) -> None:
    """The nodes' own `clip` bounds the gates' sums, and so is not `cell_clip`."""
    options = config.options
    used = {
        "proj_size": config.proj_size,
        "cell_clip": options.cell_clip is not None,
        "layer_norm": options.norm,
        "zoneout": options.zoneout,
        "reset": masks.reset is not None,
        "recurrent_dropout in training": masks.dropout_mask is not None,
        "a PackedSequence (pass lengths instead)": masks.batch_sizes is not None,
    }
    if names := [name for name, flag in used.items() if flag]:
        raise RuntimeError(
            f"ONNX's {_NODES[config.kind][0]} node cannot express {', '.join(names)}. Export a "
            "single-step cell and loop over it, or use torch.export"
        )


def _attributes(config: RNNConfig) -> dict[str, Any]:
    found: dict[str, Any] = {
        "hidden_size": int(config.hidden_size),
        "direction": "bidirectional" if config.bidirectional else "forward",
    }
    activations = _NODES[config.kind][2]
    if config.kind == GRU:
        found["linear_before_reset"] = 1
    if not config.options.output_tanh:
        activations = [*activations[:2], "Affine"]
        found["activation_alpha"] = [1.0] * config.directions
        found["activation_beta"] = [0.0] * config.directions
    return found | {"activations": activations * config.directions}


class _TracedNode(torch.autograd.Function):
    """For the legacy exporter. `given` hides the config and the real results from its tracer."""

    @staticmethod
    def forward(ctx: Any, given: Callable[[], Any], *inputs: Any) -> Any:
        return tuple(result.clone() for result in given()[1])

    @staticmethod
    def symbolic(graph: Any, given: Callable[[], Any], *inputs: Any) -> Any:
        own, typed = given()[0], {}
        for name, value in _attributes(own).items():
            one = value[0] if isinstance(value, list) else value
            typed[f"{name}_{type(one).__name__[0]}"] = value
        absent = graph.op("prim::Constant")
        absent.setType(optional_tensor_type())
        values = [absent if value is None else value for value in inputs]
        return graph.op(_NODES[own.kind][0], *values, outputs=2 + own.cell.has_c, **typed)


def run(
    config: RNNConfig,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    masks: Masks,
) -> Result:
    _check(config, masks)
    name, order, _ = _NODES[config.kind]
    size, starts = int(config.hidden_size), [h0, c0][: 1 + config.cell.has_c]

    def joined(*fields: str) -> Tensor:
        rows = (
            torch.cat([getattr(w, f)[i * size : (i + 1) * size] for f in fields for i in order])
            for w in config.by_direction(weights)
        )
        return torch.stack(list(rows))

    def results() -> tuple[Tensor, ...]:
        """In another thread, where the tracer does not see it."""
        with torch.no_grad():
            found: Any = reference.forward(config, x, h0, c0, weights, masks)
        return torch.stack(found[0].chunk(config.directions, -1), 1), *found[1 : 1 + len(starts)]

    lengths = masks.lengths
    inputs = [x, joined("ih"), joined("hh"), joined("bias_ih", "bias_hh") if config.bias else None]
    inputs += [None if lengths is None else lengths.int(), *starts]
    if modes.is_tracing():
        found = run_in_clean_thread(results, x.device)
        output, *finals = _TracedNode.apply(lambda: (config, found), *inputs)
    else:
        state = (config.directions, x.shape[1], size)
        shapes = [(x.shape[0], *state), *[state] * len(starts)]
        output, *finals = torch.onnx.ops.symbolic_multi_out(
            name, inputs, _attributes(config), dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
    for i, start in enumerate(starts):
        if lengths is not None and start is not None:  # the node zeroes an empty sequence's state
            finals[i] = finals[i].where(lengths[:, None] > 0, start)
    return output.transpose(1, 2).flatten(2), finals[0], finals[1] if config.cell.has_c else None
