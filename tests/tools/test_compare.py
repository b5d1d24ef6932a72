"""`recurra.compare`, with a clock that gives known times."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import recurra

X = torch.linspace(-2, 2, 90).view(5, 3, 6).sin()
VARIANTS = ["torch", "converted", "frozen float32", "frozen int16", "frozen int8"]


@pytest.fixture
def table(monkeypatch, capsys):
    """Gives each variant's (ms, speed-up, error, note), and what was timed for it."""

    def median_times(calls, *_):
        timed.update(calls)
        return {name: 0.008 / 2**i for i, name in enumerate(calls) if calls[name]() is not None}

    def run(*arguments, **keywords):
        assert recurra.compare(*arguments, **keywords) is None
        _, rule, *lines = capsys.readouterr().out.splitlines()
        starts = [0, *(i + 1 for i in range(len(rule)) if rule[i : i + 2] == " -"), None]
        rows = [[line[a:b].strip() for a, b in pairwise(starts)] for line in lines]
        return {row[0]: row[1:] for row in rows}

    run.timed = timed = {}
    monkeypatch.setattr("recurra._tools.compare.median_times", median_times)
    return run


@pytest.mark.parametrize("kind", [nn.LSTM, recurra.nn.LSTM])
def test_each_variant_has_its_time_and_error(table, kind):
    model = kind(6, 32, 2, dropout=0.5)
    before = copy.deepcopy(model.state_dict())
    with recurra.enable():
        rows = table(model, X)
    assert list(rows) == VARIANTS and rows["torch"] == ["8", "1.00x", "", ""]
    assert [rows[name][1] for name in VARIANTS[1:]] == ["2.00x", "4.00x", "8.00x", "16.00x"]
    converted, single, double, quad = (float(rows[name][2]) for name in VARIANTS[1:])
    assert max(converted, single) < 1e-6 < double < 1e-3 < quad < 5e-2
    timed = {name: call.func for name, call in table.timed.items()}
    assert (type(timed["torch"]), type(timed["converted"])) == (nn.LSTM, recurra.nn.LSTM)
    assert "frozen=int8" in repr(timed["frozen int8"])
    assert model.training and type(model) is kind
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_cannot_run_says_why(table):
    rows = table(recurra.nn.GRU(6, 4), X, lengths=torch.tensor([5, 1, 2]))
    assert "not run" in rows["torch"][3] and "lengths" in rows["torch"][3]
    assert rows["converted"][1] == "1.00x" and rows["frozen int8"][2]
    rows = table(nn.GRU(6, 4).double(), X.double())
    assert rows["converted"][2] and "freeze takes float32" in rows["frozen int8"][3]
    assert "found nothing to convert" in table(nn.Linear(6, 1), X)["converted"][3]


def test_matrices_that_stay_wider_are_counted(table):
    model, x = nn.GRU(6, 32), X.clone()
    model.weight_ih_l0.data[:, 0] /= 300
    x[..., 0] *= 300
    assert table(model, x)["frozen int8"][3] == "matrices: 1 int16, 1 int8"


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        recurra.compare(torch.sin, X)
    with pytest.raises(ValueError, match="rejects inputs, with RuntimeError"):
        recurra.compare(nn.GRU(5, 4), X)
    with pytest.raises(ValueError, match="frozen already"):
        recurra.compare(recurra.freeze(nn.GRU(6, 4)), X)
