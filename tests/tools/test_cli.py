import dataclasses
import json

import pytest
import torch
from support import python

from recurra._adopt.convert import TO_RECURRA
from recurra._cell import cpu as cell_cpu
from recurra._core import extension
from recurra._recurrence import cpu
from recurra._tools import check
from recurra._tools.benchmarks import contenders, sweep
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra._tools.benchmarks.report import _losses
from recurra._tools.benchmarks.rows import ROWS
from recurra._tools.cli import main
from recurra._tools.oracle.recurrence_cases import CASES
from recurra._tools.oracle.results import leaves

QUICK = ["bench", "--device", "cpu", "--seconds", "0.01"]
SHAPE = ["--module", "GRU", "--input-size", "3", "--hidden-size", "4"]


def bench_json(capsys, *arguments, status=0):
    assert main([*QUICK, *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def wrong_gradients(monkeypatch):
    right = cpu.backward
    monkeypatch.setattr(
        cpu, "backward", lambda *a: [g if g is None else g * 1.001 for g in right(*a)]
    )


def test_check_compares_every_instruction_set():
    """On a sample of its cases, for test_accuracy.py runs each of them on each set."""
    code = """if True:
        import runpy
        from recurra._tools import check as command
        command.CASES, command.LARGE_CASES = command.CASES[::3], command.LARGE_CASES[:1]
        runpy.run_module("recurra", run_name="__main__")
    """
    output = python("-c", code, "check").stdout
    assert torch.__version__ in output and "FAILED" not in output
    assert output.splitlines()[-1].startswith("PASSED: all ") and output.count("PASSED") == 1
    for name in extension.instruction_sets():
        assert output.count(f"cpu ({name})") == 4
    for name in extension.instruction_sets(frozen=True):
        assert output.count(f"frozen ({name})") == 3


def test_check_fails_on_a_mismatch(wrong_gradients, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(check, "CASES", CASES[-1:])
    monkeypatch.setattr(check, "LARGE_CASES", ())
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert "MISMATCH cpu (baseline) float32 RNNCell" in output
    assert output.splitlines()[-1].startswith(f"FAILED: {output.count('MISMATCH')} of ")


def test_bench_filters_rows(capsys):
    report = bench_json(capsys, "?[a2]?-step", "policy", "--mode", "infer", "--threads", "1")
    assert [row["name"] for row in report["rows"]] == ["vad-step", "g2p-step"]
    assert report["machine"]["threads"] == 1
    first, second = (row["ms"]["torch"] / row["ms"]["recurra"] for row in report["rows"])
    assert report["geometric_means"]["infer"]["torch"] == pytest.approx((first * second) ** 0.5)


def test_bench_takes_names_in_any_case_and_short(capsys):
    own = ["--module", "lstm_cell", "--dtype", "BF16", "--mode", "Inference", "--device", "CPU"]
    report = bench_json(capsys, *SHAPE, *own)
    (row,) = report["rows"]
    assert (report["dtype"], row["layer"], row["mode"]) == ("bfloat16", "LSTMCell 3>4", "infer")
    assert report["medians"]["infer"]["torch"] == row["ms"]["torch"] / row["ms"]["recurra"]
    for name, first in [("VAD_step", "vad-step"), ("gru", "denoise"), ("Mix", "transparent")]:
        assert main(["bench", "--list", name]) == 0
        assert capsys.readouterr().out.splitlines()[2].startswith(first)


def test_bench_shows_its_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    flags = " ".join(capsys.readouterr().out.partition("options:")[2].split()).split(" --")
    for name in ("mode", "device", "dtype", "threads", "seconds", "stretch", "steps", "batch"):
        assert any(flag.startswith(f"{name} ") and "(default: " in flag for flag in flags), name


def test_bench_times_the_users_shape(capsys):
    more = ["--steps", "5", "--stretch", "2", "--batch", "3", "--bidirectional", "--ragged"]
    rows = bench_json(capsys, *SHAPE, *more, "--dtype", "bfloat16")["rows"]
    assert [(r["layer"], r["steps"], r["mode"], r["backend"]) for r in rows] == [
        ("biGRU 3>4 ragged", 10, mode, "cpu") for mode in ("infer", "train")
    ]


def test_bench_writes_a_table_json_and_a_chart(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "r.json"), "--chart", str(tmp_path / "r.svg")]
    assert main([*QUICK, *SHAPE, *files]) == 0
    assert "Training, over torch: median" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "r.json").read_text())["rows"]) == 2
    assert "yours" in (tmp_path / "r.svg").read_text()


def test_the_sweep_covers_every_drop_in_and_names_the_slowest(capsys):
    modules = {getattr(row, "module", "MultiheadAttention") for row in sweep.ROWS}
    assert modules == {kind.__name__ for kind in TO_RECURRA}
    assert {row.name for row in sweep.ROWS} == {"small", "wide", "short", "bfloat16", "float16"}
    rows = bench_json(capsys, "--sweep", "float16", "--mode", "infer")["rows"]
    assert len(rows) == 8 and list(rows[0]["ms"]) == ["recurra", "torch", "enabled"]
    rows[0]["ms"] = {"recurra": 1.0, "torch": 2.0, "enabled": 4.0}
    assert "1 of 2 times are under 0.95x" in (verdict := _losses(rows[:1]))
    assert verdict.endswith("0.50x  float16 LSTM 128>128, T 16, B 8, infer, enabled")
    assert main([*QUICK, "--sweep", "small", "--mode", "infer"]) == 0
    assert "times are under 0.95x torch" in capsys.readouterr().out


def test_bench_measures_memory():
    shape = [*SHAPE, "--steps", "500", "--batch", "2000", "--mode", "infer", "--memory", "--json"]
    (row,) = json.loads(python("-m", "recurra", *QUICK, *shape).stdout)["rows"]
    output_mb = 500 * 2000 * 4 * 4 / 1e6
    assert 0.9 * output_mb <= row["peak_mb"]["recurra"] <= row["peak_mb"]["torch"]


def test_bench_gives_no_time_for_a_wrong_result(wrong_gradients, capsys):
    (row,) = bench_json(capsys, *SHAPE, "--mode", "train", status=1)["rows"]
    assert row["ms"] == {} and "recurra differs from torch" in row["error"]


@pytest.mark.parametrize("module", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_the_onnx_peer_computes_the_same(module):
    pytest.importorskip("onnxruntime")
    stack = {} if module.endswith("Cell") else {"layers": 2, "bidirectional": True}
    for steps in (1, 3) if stack else (1,):
        row = RecurrentRow("", "", module, 3, 4, steps, 2, **stack)
        workload = row.workload(torch.device("cpu"), torch.float32)
        assert contenders.ONNX_RUNTIME in workload.names()
        with torch.no_grad():
            workload.check({name: workload.contender(name) for name in workload.names()})


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if row.family != "recurrence" and "x8" not in row.name],
    ids=lambda r: r.name,
)
def test_the_other_peers_compute_the_same(row, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    small = dataclasses.replace(row.tiny().stretched(40), batch=3)
    workload = small.workload(torch.device("cpu"), torch.float32)
    calls = {name: workload.contender(name) for name in workload.names()}
    with torch.set_grad_enabled(row.train):
        workload.check(calls)
        wrong = calls["recurra"]._replace(results=lambda r: [1.01 * t for t in leaves(r)])
        with pytest.raises(contenders.DisagreementError):
            workload.check(calls | {"recurra": wrong})


def test_a_kinked_row_still_has_its_gradients_compared(monkeypatch):
    (row,) = (row for row in ROWS if row.name == "sligru")
    workload = row.tiny().stretched(9).workload(torch.device("cpu"), torch.float32)
    right = cell_cpu.weight_gradient
    monkeypatch.setattr(cell_cpu, "weight_gradient", lambda *given: right(*given) * (1 + 1e-6))
    with pytest.raises(contenders.DisagreementError):
        workload.check({name: workload.contender(name) for name in ("recurra", "torch")})


def test_bench_gives_the_mix_as_a_share_of_a_copy(capsys):
    assert main([*QUICK, "mix", "additive-step", "--mode", "infer"]) == 0
    output = capsys.readouterr().out
    assert (output.count("%"), output.count("one query")) == (3, 2) and "bandwidth" in output
    assert "geometric mean" not in output and "compiled" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "nothing"], "no row matches 'nothing'"),
        (["bench", "codec", "--mode", "train"], "--mode train"),
        (["bench", "--device", "cuda:99"], "--device cuda:99"),
        (["bench", "--dtype", "int8"], "--dtype: invalid choice: 'int8'"),
        (["bench", "--threads", "0"], "--threads"),
        (["bench", "--seconds", "nan"], "--seconds"),
        (["bench", "--steps", "3"], "--steps needs --module"),
        (["bench", "--module", "GRU"], "--input-size"),
        (["bench", *SHAPE, "--proj-size", "2"], "--proj-size"),
        (["bench", *SHAPE, "--module", "GRUCell", "--ragged"], "--ragged does not apply"),
        (["bench", "--json", "no/such/folder.json"], "--json: cannot write"),
        (["bench", "--chart", "chart.docx"], "--chart"),
        (["bench", "--sweep", "--dtype", "bf16"], "--sweep has its own shapes"),
        (["check", "--compile-for", "h100"], "--compile-for"),
        (["check", "--rows"], "--rows needs --compile-for"),
    ],
)
def test_bad_flags(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err.splitlines()[-1]
