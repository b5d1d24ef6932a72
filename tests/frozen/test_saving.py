"""A frozen model's state dict and pickle hold plain tensors."""

import copy
import io

import pytest
import torch
from support import assert_identical, python
from torch import nn
from zoo import Model, each_model, inputs

import recurra
from recurra._core import extension

each_precision = pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
each_form = each_model(["LSTM", "RNNCell", "options", "gru-norm", "recurrent"])


class Doubled(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]

    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


def reloaded(value, weights_only):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@each_form
@each_precision
def test_copies_pickles_and_state_dicts(name, precision):
    arguments = inputs(dtype=torch.float32)
    frozen = recurra.freeze(Model(name, dtype=torch.float32), precision, arguments, 1)
    expected = frozen(*arguments)
    unpickled, loaded = Model(name), recurra.freeze(Model(name, dtype=torch.float32))
    unpickled.parts = reloaded(frozen.parts, False)
    loaded.load_state_dict(reloaded(frozen.state_dict(), True))
    for other in (copy.deepcopy(frozen), unpickled, loaded):
        assert_identical(other(*arguments), expected)
    with torch.inference_mode():
        unpickled.parts = reloaded(frozen.parts, False)
        assert_identical(unpickled(*arguments), expected)


def test_a_subclass_is_pickled_by_its_own_name():
    frozen, x = recurra.freeze(Doubled(3, 4), "int8"), torch.randn(2, 3)
    unpickled = reloaded(frozen, False)
    assert type(unpickled) is type(frozen)
    assert_identical(unpickled(x), frozen(x))


def test_float32_checkpoints_load_in_both_directions_and_integers_in_no_float_module():
    first, second, x = nn.LSTM(3, 4), nn.LSTM(3, 4), torch.randn(2, 3)
    frozen = recurra.freeze(second, "int8")
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight_hh_l0"'):
        first.load_state_dict(frozen.state_dict(), strict=True)
    frozen.load_state_dict(first.state_dict())
    second.load_state_dict(frozen.state_dict())
    torch.testing.assert_close(frozen(x), first(x))
    assert_identical(second(x), first(x))


def test_an_integer_matrix_is_its_values_times_its_scales():
    cell = nn.GRUCell(5, 20)
    state = recurra.freeze(cell, "int16").state_dict()
    values, scales = state["weight_hh_quantized"], state["weight_hh_scale"][:, None]
    assert values.dtype == torch.int16
    assert ((values * scales - cell.weight_hh).abs() <= 0.51 * scales).all()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_hh_quantized", lambda t: t[:, 1:], "needs a tensor of"),
        ("weight_hh_quantized", lambda t: t.long(), "has torch.int64"),
        ("weight_hh_quantized", lambda t: t.fill_(127), "more than 128"),
        ("weight_hh_quantized", lambda t: t.short().fill_(32767), "norm above"),
        ("weight_hh_scale", lambda t: t / 0, "not finite"),
        ("weight_hh_scale", lambda t: "text", "has str"),
        ("weight_hh_scale", None, "Missing key.*weight_hh_scale"),
        ("weight_ih", lambda t: t * torch.nan, "not finite"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_leaves_the_matrix(key, change, message):
    frozen, x = recurra.freeze(nn.GRUCell(4, 4), "int8"), torch.randn(2, 4)
    state, expected = frozen.state_dict(), frozen(x, x)
    part = state.pop(key)
    with pytest.raises(RuntimeError, match=message):
        frozen.load_state_dict(state | ({key: change(part)} if change else {}))
    assert_identical(frozen(x, x), expected)


def test_a_damaged_table_of_precisions_is_named():
    frozen = recurra.freeze(recurra.nn.Recurrent(nn.GRUCell(4, 4)), "int8")
    for text in (b"", b'["int4", {}]', b"3"):
        state = frozen.state_dict() | {"precisions": torch.tensor(list(text), dtype=torch.uint8)}
        with pytest.raises(RuntimeError, match="cannot load precisions"):
            frozen.load_state_dict(state)


def test_it_loads_under_another_instruction_set(tmp_path):
    layer, x, path = nn.LSTM(21, 37, 2, proj_size=18), torch.randn(6, 3, 21), tmp_path / "saved.pt"
    models = [recurra.freeze(layer, own, (x,), 1) for own in ("float32", "int16", "int8")]
    torch.save([models, x], path)
    code = """if True:
        import sys, torch
        models, x = torch.load(sys.argv[1], weights_only=False)
        torch.save([(model.state_dict(), model(x)) for model in models], sys.argv[1])
    """
    python("-c", code, path, RECURRA_ISA="baseline")
    for model, (state, found) in zip(models, torch.load(path), strict=True):
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
        with extension.instruction_set("baseline"):
            assert_identical(found, model(x))
        torch.testing.assert_close(found, model(x), rtol=0, atol=2e-3)
