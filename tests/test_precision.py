"""TF32 follows the switch of the torch module that a call replaces."""

import itertools

import pytest
import torch

from recurra._check.compare import without_tf32
from recurra._spec import precision
from recurra._spec.recurrence import GRU, Spec

LAYER, CELL = Spec(GRU, 5, 7), Spec(GRU, 5, 7, single_step=True)


@pytest.fixture(autouse=True)
def _restore_switches(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with without_tf32():
        yield


def set_switches(rnn, matmul):
    torch.backends.cudnn.rnn.fp32_precision = rnn
    torch.backends.cuda.matmul.fp32_precision = matmul


def test_every_setting_has_its_own_key_and_torchs_answers(monkeypatch):
    modes = ["tf32", "ieee"]
    settings, keys = list(itertools.product(modes, modes, [True, False], "01")), set()
    for rnn, matmul, cudnn, override in settings:
        set_switches(rnn, matmul)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
        keys |= {precision.switches(), precision.switches()}
        for_cells = matmul == "tf32" and override == "1"
        for_layers = (rnn == "tf32" and override == "1") if cudnn else for_cells
        assert precision.matmul_allows_tf32() == for_cells
        assert precision.uses_tf32(CELL, torch.float32) == for_cells
        assert precision.uses_tf32(LAYER, torch.float32) == for_layers
        assert not precision.uses_tf32(LAYER, torch.float64)
    assert len(keys) == len(settings)


def test_a_switch_that_is_inherited_is_seen():
    set_switches("none", "none")
    before = precision.switches()
    assert not precision.allows_tf32(LAYER) and not precision.allows_tf32(CELL)
    with torch.backends.flags(fp32_precision="tf32"):
        assert precision.switches() != before
        assert precision.allows_tf32(LAYER) and precision.allows_tf32(CELL)
