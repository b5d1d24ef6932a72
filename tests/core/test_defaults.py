"""The defaults file, and that the launches follow it."""

from pathlib import Path

import pytest
import torch
from support import assert_same, outcome, pair

from recurra._core.autotune import store
from recurra._core.routing import strategy
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case
from recurra.kernels.common import defaults

pytest.importorskip("triton")

from recurra.kernels.common import launch, plans
from recurra.kernels.common.cards import typical_card


def with_entry(name, settings, architecture="sm_90"):
    return defaults.updated(defaults.current, architecture, name, settings)


def test_the_file_is_as_it_would_be_written():
    path = Path(defaults.__file__).parents[1] / "defaults.json"
    assert path.read_text() == defaults.as_text(defaults.read(path))


def test_an_entry_applies_to_its_architecture_and_traits_and_a_later_one_overrides():
    table = {"any": defaults.current["any"]}
    for name, warps in [("stepwise tf32", 1), ("stepwise large", 2), ("stepwise tf32", 16)]:
        table = defaults.updated(table, "sm_90", name, {"warps": warps})
    with defaults.using(table):
        assert defaults.of("sm_90", "stepwise", "large", "tf32")["warps"] == 16
        assert defaults.of("sm_90", "stepwise", "large", "16-bit")["warps"] == 2
        assert defaults.of("sm_90", "stepwise", "large", "16-bit")["rows"] == 32
        assert defaults.of("sm_90", "stepwise", "small", "16-bit")["warps"] == 4
        assert defaults.of("sm_80", "stepwise", "large", "tf32")["warps"] == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("stepwize", {}), "must start with one of"),
        (("stepwise lage", {}), "no trait 'lage'"),
        (("resident", {"rows": 16}), "no setting 'rows'"),
        (("resident", {"warps": 6}), "warps must be a power of two"),
        (("dot", {"stages": 0}), "stages must be a positive integer"),
        (("dot", {"keys": 16.0}), "keys must be a positive integer"),
        (("dot", {}, "H100"), "'H100' is neither"),
    ],
)
def test_a_bad_entry_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        with_entry(*arguments)


def test_cached_plans_follow_the_defaults():
    work, card = plans.Work(4, 768, 16, 1, 2, True), typical_card(90)
    before = plans.plans(work, card)
    other = 24 - before["cooperative"].units
    with defaults.using(with_entry("cooperative 16-bit width-1024", {"units": other})):
        assert plans.plans(work, card)["cooperative"].units == other
    assert plans.plans(work, card) == before


def test_a_measurement_does_not_outlive_its_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_known", {})
    place, record = ("a shape class", torch.device("cpu")), {"resident": [[4, 1.0], [32, 2.0]]}
    store.keep(*place, record, True)
    with defaults.using(with_entry("resident", {"warps": 1})):
        assert store.recall(*place) is None
    store._known.clear()
    assert store.recall(*place) == record


@pytest.mark.parametrize(
    ("case", "name", "entry", "settings", "kernel", "warps"),
    [
        (Case("GRU", 2, 9, 2), "resident", "resident", {"warps": 16}, "forward_sequence", 16),
        (Case("GRU", 2, 9, 2), "stepwise", "stepwise", {"warps": 2}, "backward_step", 2),
        (
            OptionCase("LSTM", 2, 9, 2, layer_norm="joint"),
            *("stepwise", "norm width-16", {"warp_units": 8}, "forward_step", 2),
        ),
        (DecoderCase("luong"), "", "stepwise", {"warps": 2, "units": 32}, "product", 2),
        (AttentionCase("dot"), "", "dot backward", {"warps": 4, "keys": 32}, "gradients", 4),
        (AttentionCase("additive"), "", "additive", {"warps": 2, "queries": 32}, "attend", 2),
    ],
)
def test_launches_follow_the_entries_of_their_card(
    interpreter, monkeypatch, case, name, entry, settings, kernel, warps
):
    bound, make = {}, launch.Kernel.__init__

    def watched(self, function, device, keywords):
        bound[function.__name__] = keywords
        make(self, function, device, keywords)

    monkeypatch.setattr(launch.Kernel, "__init__", watched)
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(architecture="sm_90"))
    stock, ours, arguments = pair(case)
    with defaults.using(with_entry(entry, settings)), strategy(name):
        found = outcome(ours, arguments)
    assert bound[kernel]["num_warps"] == warps
    assert 32 * warps * bound[kernel]["maxnreg"] <= 65536
    assert_same(found, outcome(stock, arguments))
