"""What the GPU report measures: the headline's check, and the sweep. The clock is scripted."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

import gpu_headline as headline
import gpu_peers
import gpu_sweep as sweep

from recurra._tools import timing
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra._tools.oracle.results import leaves
from recurra.kernels.common import defaults, launch, plans
from recurra.kernels.common.cards import typical_card
from recurra.kernels.recurrence import launchers as recurrence

CPU = torch.device("cpu")
GRU = RecurrentRow("", "", "GRU", 3, 9, 3, 2, train=True)


def spoil(monkeypatch, when, factor=1.001):
    """The last gradient of a Triton layer is a little off."""
    backward = recurrence.backward

    def spoiled(*arguments):
        *others, last = backward(*arguments)
        return [*others, last * factor if when() else last]

    monkeypatch.setattr(recurrence, "backward", spoiled)


@pytest.mark.parametrize("row", [GRU, dataclasses.replace(GRU, ragged=True, bidirectional=True)])
def test_a_right_headline_row_counts(interpreter, row):
    entry = headline.measure(row, CPU, torch.float32, 1e-6)
    assert 0 < entry["error_share"] <= 1 and "error" not in entry
    assert entry["ms"].keys() == {"recurra", "torch"} and entry["cudnn"] is False


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize("late", [False, True])
def test_a_row_that_is_wrong_before_or_after_its_timing_does_not(
    interpreter, monkeypatch, late, factor
):
    timed = []
    monkeypatch.setattr(timing, "milliseconds", lambda *_: timed.append(True))
    spoil(monkeypatch, lambda: bool(timed) == late, factor)
    assert headline.measure(GRU, CPU, torch.float32, 1e-6)["error"].startswith("wrong")


def test_a_bfloat16_row_is_also_timed_with_both_modules_under_autocast(interpreter):
    entry = headline.measure(GRU, CPU, torch.bfloat16, 1e-6)
    assert entry["ms"].keys() == {"recurra", "torch", "recurra-autocast", "torch-autocast"}
    with torch.autocast("cpu", torch.bfloat16):
        stock = leaves(torch.nn.GRU(3, 9)(torch.ones(1, 1, 3)))[0].dtype
    assert entry["dtypes"] == {"recurra-autocast": "bfloat16", "torch-autocast": str(stock)[6:]}


def test_what_a_sweep_writes_is_read_as_defaults_and_only_a_right_candidate_wins(
    interpreter, monkeypatch, tmp_path
):
    card = launch.INTERPRETER._replace(architecture="sm_89")
    monkeypatch.setattr(launch, "INTERPRETER", card)

    def warps(card=card):
        return plans.plans(plans.Work(3, 9, 2, 1, 4, False), card)["resident"].warps

    times = {8: 1.0, 16: 0.99, 4: 0.8, 2: 0.5, 1: 0.1}
    monkeypatch.setattr(timing, "milliseconds", lambda *_: {"": times[warps()]})
    spoil(monkeypatch, lambda: warps() == 1)
    tried = [
        sweep.Candidate("resident width-16", {"warps": n}, (GRU,), torch.float32, "resident")
        for n in (16, 2, 4, 1)
    ]
    measured = {own.settings["warps"]: sweep.measure(own, CPU, 1e-6) for own in tried}
    assert measured[1]["error"].startswith("wrong") and measured[2]["gain"] == pytest.approx(2)
    assert sweep.improved({16: measured[16], 1: measured[1]}, CPU) == defaults.current

    (path := tmp_path / "defaults.json").write_text(defaults.as_text(sweep.improved(measured, CPU)))
    with defaults.using(defaults.read(path)):
        assert (warps(), warps(card._replace(architecture="any"))) == (2, 8)
    assert warps() == 8


def test_each_entry_of_the_sweep_applies_to_its_rows(interpreter, monkeypatch):
    """At their real widths and batches. No kernel runs."""
    monkeypatch.setattr(launch, "INTERPRETER", typical_card(90))
    torch.backends.cudnn.rnn.fp32_precision = "tf32"  # the fixture restores it
    torch.use_deterministic_algorithms(False)
    asked, look_up = [], defaults.of

    def watched(architecture, *words):
        asked.append(set(words))
        return look_up(architecture, *words)

    monkeypatch.setattr(defaults, "of", watched)
    every = list(sweep.candidates())
    assert len({own.key for own in every}) == len(every) > 100
    tables = [own.table(CPU) for own in every]
    assert all(table["sm_90"] for table in tables)
    for own in {own.entry: own for own in every}.values():
        for row in own.rows:
            short = {"steps": 2}
            if row.family == "attention":
                short |= {"batch": 1, "queries": min(row.queries, 2)}
            workload = dataclasses.replace(row, **short).workload(CPU, own.dtype)
            asked.clear()
            with (
                defaults.using(own.table(CPU)),
                launch._collecting(),
                torch.set_grad_enabled(row.train),
            ):
                gpu_peers.contender(workload, f"triton:{own.strategy}").call()
            assert any(words >= set(own.entry.split()) for words in asked), own.entry
