"""torch's encoder layer around a converted MultiheadAttention."""

import copy
import itertools

import pytest
import torch
from support import assert_same
from torch import nn

import recurra

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")
PLACES = torch.arange(5.0, dtype=torch.float64)
SLOPE = -0.5 * (PLACES - PLACES[:, None]).abs()
FUTURE = PLACES[:, None] < PLACES
LEFT = torch.tensor([[0], [2]]) > PLACES


def twins(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, **options)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.4)
    stock = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).double().eval()
    return stock, recurra.convert(copy.deepcopy(stock)), torch.randn(2, 5, 8, dtype=torch.float64)


@pytest.mark.parametrize(
    "masks",
    [(SLOPE, None), (SLOPE * torch.arange(4)[:, None, None], LEFT), (None, -1.0 * LEFT.double())],
    ids=["bias", "for each head", "padding"],
)
def test_a_float_mask_is_added_without_gradients_too(masks):
    for norm_first, activation in itertools.product((False, True), ("relu", "gelu")):
        stock, ours, x = twins(norm_first=norm_first, activation=activation)
        expected = stock(x, *masks)
        with torch.no_grad(), recurra.backend("cpu"):
            assert_same(ours(x, *masks), expected)
            assert recurra.explain(ours, x, *masks).count("cpu kernel") == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["eager", "compiled", "exported", "traced"])
def test_left_padding_under_a_causal_mask_gives_no_nan(how):
    stock, ours, x = twins()
    expected, given = stock(x, FUTURE, LEFT), (x, FUTURE, LEFT)
    torch._dynamo.reset()
    with torch.no_grad():
        if how == "compiled":
            ours = torch.compile(ours.layers[0], backend="aot_eager", fullgraph=True)
        elif how == "exported":
            ours = torch.export.export(ours.layers[0], given).module()
        elif how == "traced":
            ours = torch.jit.trace(ours.layers[0], given)
        found = ours(*given)
    expected = expected if how == "eager" else stock.layers[0](*given)
    assert type(found) is torch.Tensor
    assert_same(found[~LEFT], expected[~LEFT])


def test_to_anything_else_a_merged_mask_is_torchs():
    stock, ours, x = twins()
    found, expected = (m.layers[0].self_attn.merge_masks(SLOPE, None, x) for m in (ours, stock))
    assert found[1] == expected[1] and type(found[0] + 1) is torch.Tensor
    assert torch.equal(found[0], expected[0])


def test_the_causal_hint_takes_a_mask_for_a_longer_sequence():
    stock, ours, x = twins()
    mask = nn.Transformer.generate_square_subsequent_mask(9, dtype=torch.float64)
    assert_same(*(model.train()(x, mask, is_causal=True) for model in (ours, stock)))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_torchs_dtype_and_layout(norm_first, autocast):
    stock, ours, x = (part.float() for part in twins(norm_first=norm_first))
    x = x.mT.contiguous().mT
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        found, expected = (model(x, None, LEFT.flip(1)) for model in (ours, stock))
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert (found - expected).norm() < 0.03 * expected.norm()
