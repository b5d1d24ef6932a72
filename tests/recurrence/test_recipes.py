"""The code of docs/recipes.md, against the loops that it replaces."""

import types

import pytest
import torch
from support import assert_same, run_page
from torch.nn.functional import layer_norm


@pytest.fixture(scope="module")
def recipes():
    return types.SimpleNamespace(**run_page("docs/recipes.md"))


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unrolled(step, xs, *widths):
    h, c = (xs.new_zeros(*xs.shape[1:-1], width) for width in widths)
    outputs = []
    for x in xs:
        h, c = step(x, h, c)
        outputs.append(h)
    return torch.stack(outputs)


def test_recurrent_ppo(recipes):
    policy = torch.nn.ModuleDict({"actor": torch.nn.LSTM(3, 5, 2).double()})
    features, starts = random(4, 9, 3), (torch.rand(4, 9) < 0.3).double()
    state = first = (random(2, 4, 5), random(2, 4, 5))
    outputs = []
    for t in range(9):
        state = tuple(part * (1 - starts[:, t, None]) for part in state)
        output, state = policy.actor(features[None, :, t], state)
        outputs.append(output[0])
    recipes.speed_up(policy)
    found = policy._process_sequence(features.flatten(0, 1), first, starts.flatten(), policy.actor)
    assert_same(found, (torch.stack(outputs, 1).flatten(0, 1), state))


def test_rnmt(recipes):
    layer, x, lengths = recipes.RNMTLayer(3).double().eval(), random(6, 2, 6), [4, 6]

    def direction(end):
        w = {name.removesuffix(end): p for name, p in layer.lstm.named_parameters()}

        def step(x, h, c):
            sums = w["weight_ih"] @ x + w["bias_ih"] + w["weight_hh"] @ h + w["bias_hh"]
            i, f, g, o = layer_norm(sums.view(4, 3), [3])  # a new layer's gains are 1
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * c, c

        return lambda xs: unrolled(step, xs, 3, 3)

    expected = x.clone()
    for b, n in enumerate(lengths):
        expected[:n, b, :3] += direction("_l0")(x[:n, b])
        expected[:n, b, 3:] += direction("_l0_reverse")(x[:n, b].flip(0)).flip(0)
    assert_same(layer(x, lengths), expected)


def test_elmo(recipes):
    lstm, x = recipes.elmo_layer(3, 8).double().eval(), 30 * random(1, 2, 3).expand(9, 2, 3)
    lstm.weight_hr_l0.data *= 10
    ih, hh, bias_ih, bias_hh, hr = lstm.parameters()

    def step(x, h, c):
        i, f, g, o = (x @ ih.T + bias_ih + h @ hh.T + bias_hh).chunk(4, -1)
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(-3, 3)
        return ((o.sigmoid() * c.tanh()) @ hr.T).clamp(-3, 3), c

    output, (_, c) = lstm(x)
    assert output.abs().max() == 3 == c.abs().max()
    assert_same(output, unrolled(step, x, 3, 8))


def test_torchaudios_weights(recipes):
    """tests/models loads them from torchaudio's own module."""
    theirs = torch.nn.ModuleDict(
        {
            "x2g": torch.nn.Linear(3, 20, bias=False),
            "p2g": torch.nn.Linear(5, 20, bias=False),
            "g_norm": torch.nn.LayerNorm(20, 1e-3),
            "c_norm": torch.nn.LayerNorm(5, 1e-3),
        }
    )
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    lstm, x = recipes.from_torchaudio(theirs.state_dict()).double(), random(7, 2, 3)
    theirs.double()

    def step(x, h, c):
        i, f, g, o = theirs.g_norm(theirs.x2g(x) + theirs.p2g(h)).chunk(4, -1)
        c = theirs.c_norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
        return o.sigmoid() * c.tanh(), c

    assert_same(lstm(x)[0], unrolled(step, x, 5, 5))
