"""A fault that is planted in a family's reference or kernel must fail the comparison."""

import importlib

import pytest
import torch

from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case

CASES = [
    ("recurrence", Case("GRU", 2, 3, steps=2)),
    ("recurrence", OptionCase("LSTM", 2, 3, steps=2, cell_clip=0.4, zoneout=0.3)),
    ("attention", AttentionCase("additive", dropout_p=0.25)),
    ("decoder", DecoderCase("bahdanau", steps=1)),
    ("mix", MixCase(norm="token")),
]
each_family = pytest.mark.parametrize(("family", "case"), CASES, ids=str)
each_fault = pytest.mark.parametrize("factor", [0.5, 1.001, torch.nan])


def scaled(value, factor):
    if isinstance(value, list | tuple):
        return type(value)(scaled(part, factor) for part in value)
    return value if value is None else value * factor


def verdict_with_fault(monkeypatch, module, name, spoil, case, backend, device="cpu"):
    """The fault is there before the oracle is made, so it could widen its own tolerance."""
    assert Oracle.of(case, torch.float32).judge(backend, device).passed
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: spoil(right(*given)))
    return Oracle.of(case, torch.float32).judge(backend, device)


@each_fault
@each_family
def test_a_wrong_reference(family, case, factor, monkeypatch):
    reference = importlib.import_module(f"recurra._{family}.reference")
    spoiled = (reference, "forward", lambda results: scaled(results, factor))
    assert not verdict_with_fault(monkeypatch, *spoiled, case, "reference").passed
    assert Oracle.of(case, torch.float32).judge("cpu").passed


def test_a_wrong_dropout_mask_in_the_reference(monkeypatch):
    reference = importlib.import_module("recurra._attention.reference")
    spoiled = (reference, "survivors", lambda mask: mask.flip(-1))
    assert not verdict_with_fault(monkeypatch, *spoiled, CASES[2][1], "reference").passed


@pytest.mark.parametrize("name", ["forward", "backward"])
@each_family
def test_a_wrong_kernel(kernel, family, case, name, monkeypatch, no_fast_paths):
    backend = importlib.import_module(
        f"recurra._{family}.{'cpu' if kernel.backend == 'cpu' else 'gpu'}"
    )
    right = getattr(backend, name)

    def wrong(*given):
        found = right(*given)
        if family == "decoder":  # it fills the alignments, or the gradients
            (given[2] if name == "forward" else given[3].x_gates).mul_(1.001)
        elif name == "forward" and family != "recurrence":
            return scaled(found[0], 1.001), found[1]
        return scaled(found, 1.001)

    monkeypatch.setattr(backend, name, wrong)
    verdict = Oracle.of(case, torch.float32).judge(kernel.backend, kernel.device)
    assert not verdict.passed and ("gradient" in verdict.tensor) == (name == "backward")


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "backward"])
def test_a_wrong_loop_of_a_cell(kernel, reverse, monkeypatch):
    backend = importlib.import_module(
        f"recurra._cell.{'cpu' if kernel.backend == 'cpu' else 'gpu'}"
    )
    right = backend.run_loop

    def wrong(route, loop, timeline, *rest):
        return scaled(
            right(route, loop, timeline, *rest), 1.001 if timeline.reverse == reverse else 1
        )

    monkeypatch.setattr(backend, "run_loop", wrong)
    verdict = Oracle.of(CellCase("MGU"), torch.float32).judge(kernel.backend, kernel.device)
    assert not verdict.passed and ("gradient" in verdict.tensor) == reverse


def test_stock_results_that_are_not_finite_set_no_standard():
    x = torch.full((1, 2), torch.nan)
    with pytest.raises(RuntimeError, match="not finite"):
        Oracle(torch.nn.GRUCell(2, 3), (x, None), torch.float32)
