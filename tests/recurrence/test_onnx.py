"""Both of torch's ONNX exporters, checked in ONNX Runtime at other sizes."""

import pytest
import torch
from torch.export import Dim
from zoo import MODELS, Model, each_model, inputs

import recurra

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "legacy"])
NODES = {"LSTM": ["LSTM"] * 2, "GRU": ["GRU"] * 2, "RNN": ["RNN"], "functional": ["RNN"]}
NODES |= {"lengths": ["LSTM"], "gru-lengths": ["GRU"] * 2}


def exported(model, dynamo, path):
    sizes = {"dynamic_axes": {"x": [0, 1], "lengths": [0]}}
    if dynamo:
        sizes = {"dynamic_shapes": ({0: Dim.AUTO, 1: Dim.DYNAMIC}, {0: Dim.AUTO})}
    arguments, names = inputs(dtype=torch.float32), ["x", "lengths"]
    path = str(path / "model.onnx")
    torch.onnx.export(
        model, arguments, path, input_names=names, dynamo=dynamo, verbose=False, **sizes
    )
    onnx.checker.check_model(path, full_check=True)
    return path


@each_exporter
@each_model(
    name
    for name in MODELS
    if name not in ("options", "gru-norm", "decoder", "recurrent", "recurrent-gru")
)
def test_standard_nodes_run_at_other_sizes(name, dynamo, tmp_path):
    model = Model(name, dtype=torch.float32)
    path = exported(model, dynamo, tmp_path)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [n.op_type for n in nodes if n.op_type in ("LSTM", "GRU", "RNN")] == NODES.get(name, [])
    session = onnxruntime.InferenceSession(path)
    given = dict(zip(["x", "lengths"], inputs(4, 37, torch.float32), strict=True))
    found = session.run(None, {own.name: given[own.name].numpy() for own in session.get_inputs()})
    torch.testing.assert_close(list(map(torch.from_numpy, found)), model(**given))


@each_exporter
def test_a_users_cell_is_unrolled(dynamo, tmp_path):
    model, arguments = Model("recurrent", dtype=torch.float32), inputs(dtype=torch.float32)
    torch.onnx.export(model, arguments, path := str(tmp_path / "model.onnx"), dynamo=dynamo)
    session = onnxruntime.InferenceSession(path)
    given = {own.name: t.numpy() for own, t in zip(session.get_inputs(), arguments, strict=True)}
    torch.testing.assert_close(
        list(map(torch.from_numpy, session.run(None, given))), model(*arguments)
    )


@each_exporter
@pytest.mark.parametrize(
    "option",
    [{"proj_size": 2}, {"cell_clip": 3}, {"layer_norm": "joint"}, {"zoneout": 0.1}, {"reset": 0}],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_onnx_lacks_is_named(option, dynamo, tmp_path):
    model, (name,) = Model("LSTM", dtype=torch.float32), option
    if name == "reset":
        model.calls = [lambda layer, x, _: layer(x, reset=x[..., 0] > 0)]
    else:
        model.parts[0] = recurra.nn.LSTM(6, 4, **option)
    with pytest.raises(RuntimeError, match=f"LSTM node cannot express {name}"):
        exported(model, dynamo, tmp_path)


@each_exporter
def test_the_decoder_points_to_its_step(dynamo, tmp_path):
    with pytest.raises(RuntimeError, match="export its `step`"):
        exported(Model("decoder", dtype=torch.float32), dynamo, tmp_path)


def test_the_legacy_exporter_still_takes_a_packed_batch(tmp_path):
    model = Model("LSTM", dtype=torch.float32)
    rnn = torch.nn.utils.rnn

    def call(lstm, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.clamp(min=1), True, False)
        return rnn.pad_packed_sequence(lstm(packed)[0], True)[0]

    model.calls, (x, lengths) = [call], inputs(4, 37, torch.float32)
    session = onnxruntime.InferenceSession(exported(model, False, tmp_path))
    (found,) = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x, lengths)[0])


def test_an_exported_program_becomes_standard_nodes():
    model, given = Model("gru-lengths", dtype=torch.float32), inputs(4, 37, torch.float32)
    shapes = ({0: Dim.AUTO, 1: Dim.DYNAMIC}, {0: Dim.AUTO})
    program = torch.export.export(model, inputs(dtype=torch.float32), dynamic_shapes=shapes)
    torch.testing.assert_close(torch.onnx.export(program, verbose=False)(*given), model(*given))
