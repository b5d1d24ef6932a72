"""torch.compile, torch.export, TorchScript and quantization."""

import copy
import io
import warnings

import pytest
import torch
from support import assert_identical, assert_same
from torch.export import Dim
from zoo import DROP_INS, MODELS, OTHERS, Model, each_model, inputs, trained

import recurra

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


@pytest.fixture
def dynamo():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@torch._dynamo.config.patch(error_on_recompile=True)
def compile_once(model, backend, train, device="cpu"):
    """No size equals another, for Dynamo would take them to be one."""
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for shape in [(5, 7), (9, 40), (2, 3)]:
        x, lengths = inputs(*shape, device=device)
        if train:
            assert_same(trained(compiled, x, lengths), trained(model, x, lengths))
        else:
            with torch.no_grad():
                assert_same(compiled(x, lengths), model(x, lengths))


@each_model()
def test_one_graph_trains_on_every_batch_and_length(dynamo, name):
    compile_once(Model(name), "aot_eager", True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
def test_inductor(dynamo, train, device):
    model = Model("LSTM", "options", "GRUCell", "additive", "transparent", "decoder")
    compile_once(model.to(device), "inductor", train, device)


def test_compiled_masks_are_those_of_eager_mode(dynamo):
    model = Model("options", "additive").train()
    model.parts[0].dropout = model.parts[0].recurrent_dropout = model.parts[1].dropout = 0.3
    found, arguments = [], inputs()
    for version in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        found.append(trained(version, *arguments))
    assert_same(*found)


def test_autocast_inside_a_compiled_graph(dynamo):
    model = Model(*MODELS, dtype=torch.float32)
    compiled, arguments = (
        torch.compile(model, fullgraph=True, backend="eager"),
        inputs(dtype=torch.float32),
    )
    with torch.autocast("cpu"):
        assert_identical(compiled(*arguments), model(*arguments))


def test_a_packed_batch_breaks_the_graph_and_stays_right(dynamo):
    lstm, (x, lengths) = Model("LSTM").parts[0], inputs()

    def run(x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths.clamp(min=1), True, False)
        return lstm(packed)[1]

    compiled, weights = torch.compile(run, backend="aot_eager"), list(lstm.parameters())
    for own in (lengths, lengths // 2):
        assert_same(trained(compiled, x, own, weights), trained(run, x, own, weights))


@each_model()
def test_an_exported_program_is_saved_and_runs_at_other_sizes(name):
    model, batch = Model(name), Dim("B")
    shapes = ({0: batch, 1: Dim("T", min=3)}, {0: batch})
    program = torch.export.export(model, inputs(), dynamic_shapes=shapes)
    assert "torch.ops.recurra" in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded, arguments = torch.export.load(file).module(), inputs(4, 37)
    weights = [loaded.get_parameter(name) for name, _ in model.named_parameters()]
    assert_same(trained(loaded, *arguments, weights), trained(model, *arguments))


@each_model()
def test_a_trace_is_saved_and_runs_at_other_sizes(name):
    model = Model(name)
    with warnings.catch_warnings():
        torch.jit.TracerWarning.ignore_lib_warnings()  # pytest has removed torch's own filter
        torch.jit.save(torch.jit.trace(model, inputs()), file := io.BytesIO())
    file.seek(0)
    loaded, arguments = torch.jit.load(file), inputs(4, 37)
    assert_same(trained(loaded, *arguments), trained(model, *arguments))


@each_model(DROP_INS)
def test_script_asks_for_revert_and_then_works(name):
    holder = torch.nn.ModuleList([module := Model(name).parts[0]])
    with pytest.raises(RuntimeError, match=rf"{name}: call recurra.revert\(model\) first"):
        torch.jit.script(holder)
    assert holder[0] is module
    assert isinstance(torch.jit.script(recurra.revert(holder)), torch.jit.ScriptModule)


@each_model(["additive", "luong", "location", "transparent", "scalar-mix"])
def test_script_names_what_works_for_a_module_that_torch_lacks(name):
    with pytest.raises(RuntimeError, match=r"recurra's \w+: use torch.jit.trace"):
        torch.jit.script(OTHERS[name][0]())


@pytest.mark.filterwarnings("ignore:.*deprecated")
@each_model(["LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"])
def test_quantize_dynamic_asks_for_revert_and_then_works(name):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    with pytest.warns(UserWarning, match=rf"skips recurra's {name}.*recurra.revert"):
        skipped = torch.ao.quantization.quantize_dynamic(model)
    assert_identical(skipped(*arguments), model(*arguments))
    quantized = torch.ao.quantization.quantize_dynamic(recurra.revert(copy.deepcopy(model)))
    assert "quantized" in type(quantized.parts[0]).__module__
    torch.testing.assert_close(quantized(*arguments), model(*arguments), atol=0.1, rtol=0)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@each_model(["additive", "luong", "location"])
def test_quantize_dynamic_takes_the_projections_of_attention(name):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    quantized = torch.ao.quantization.quantize_dynamic(model)
    assert "quantized" in type(quantized.parts[0].key_proj).__module__
    torch.testing.assert_close(quantized(*arguments), model(*arguments), atol=0.1, rtol=0)
