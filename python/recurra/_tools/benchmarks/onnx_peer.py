"""A stock module as a graph of ONNX's own recurrent nodes, run by ONNX Runtime."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx import ModelProto, TensorProto, helper, load, numpy_helper
from torch import Tensor

# ONNX's gates, as indices of torch's.
_GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def onnx_call(
    row: Any, module: torch.nn.Module, arguments: list[Tensor], int8: bool = False
) -> Callable[[], Any]:
    """For a RecurrentRow, its input and any initial state. The call gives what the module would."""
    op, directions = row.module.removesuffix("Cell"), 1 + row.bidirectional
    states = ["h", "c"] if op == "LSTM" else ["h"]
    nodes, constants = [], []

    def constant(name: str, value: Tensor) -> str:
        constants.append(numpy_helper.from_array(value.detach().numpy(), name))
        return name

    def weight(name: str, layer: int) -> Tensor:
        ends = [""] if row.is_cell else [f"_l{layer}", f"_l{layer}_reverse"][:directions]
        both = torch.stack([getattr(module, name + end) for end in ends])
        order = _GATE_ORDER[op]
        return torch.unflatten(both, 1, (len(order), -1))[:, order].flatten(1, 2)

    def node(kind: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        nodes.append(helper.make_node(kind, inputs, outputs, **attributes))

    # Arrays come and go in the nodes' own shapes, so that the peer pays for no more than it must.
    feed = {"x0": arguments[0].reshape(row.steps, row.batch, -1).numpy()}
    given = states[: len(arguments) - 1]
    for name, state in zip(given, arguments[1:], strict=True):
        for layer, part in enumerate(state.reshape(row.layers, directions, row.batch, -1)):
            feed[f"{name}{layer}"] = part.numpy()
    for layer in range(row.layers):
        bias = torch.cat([weight("bias_ih", layer), weight("bias_hh", layer)], 1)
        inputs = [
            f"x{layer}",
            constant(f"w{layer}", weight("weight_ih", layer)),
            constant(f"r{layer}", weight("weight_hh", layer)),
            constant(f"b{layer}", bias),
            *["", *(f"{name}{layer}" for name in given)] * bool(given),
        ]
        node(
            op,
            inputs,
            ["" if row.is_cell else f"y{layer}", *(f"{name}n{layer}" for name in states)],
            hidden_size=row.hidden_size,
            direction="bidirectional" if row.bidirectional else "forward",
            **({"linear_before_reset": 1} if op == "GRU" else {}),
        )
        if not row.is_cell:
            y = f"y{layer}"
            if row.bidirectional:
                node("Transpose", [y], [y := f"t{layer}"], perm=[0, 2, 1, 3])
            shape = constant(f"shape{layer}", torch.tensor([row.steps, row.batch, -1]))
            node("Reshape", [y, shape], [f"x{layer + 1}"])
    outputs = [] if row.is_cell else [f"x{row.layers}"]
    outputs += [f"{name}n{layer}" for name in states for layer in range(row.layers)]

    graph = helper.make_graph(
        nodes,
        row.name,
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = session_of(quantized(model) if int8 else model)
    return lambda: session.run(outputs, feed)


def quantized(model: ModelProto) -> ModelProto:
    """By ONNX Runtime's own tool, with its defaults: int8 weights, and dynamic activations."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it advises an optimisation that these graphs cannot gain by
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            quantize_dynamic(model, path)
            return load(path)
    finally:
        logging.disable(logging.NOTSET)


def session_of(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
