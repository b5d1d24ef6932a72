"""`make gpu-report`: rehearsed on the interpreter, and with scripted workers."""

import json
import sys
import time

import pytest
import torch
from support import TESTS, python

pytest.importorskip("triton")

from recurra.kernels.common import defaults

BENCHMARKS = TESTS.parent / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    import gpu_report

    return gpu_report


def test_a_rehearsal(tmp_path):
    pytest.importorskip("pybind11")
    rows = "^(policy-step|episodes|luong|scalar-mix):.*float32|^resident width-32 16-bit: warps 4"
    parts = ["headline", "tests", "sanitizer", "compile", "time", "sweep"]
    flags = ["--rehearse", "--work", tmp_path, "--rows", rows, "--minutes", 20, "--parts", *parts]
    shown = python(BENCHMARKS / "gpu_report.py", *flags).stdout
    report = json.loads((tmp_path / "rehearsal.json").read_text())
    assert report["machine"]["rehearsal"] and report["machine"]["torch"] == torch.__version__
    assert {name: own["status"] for name, own in report["parts"].items()} == dict.fromkeys(
        parts, "passed"
    )
    assert report["builds"]["driver"]["status"] == report["builds"]["cpu"]["status"] == "passed"
    assert list(tmp_path.glob("site/recurra/_core/_driver*.so"))
    assert report["parts"]["tests"]["passed"] == 1

    (headline,) = report["headline"].values()
    assert 0 < headline["error_share"] <= 1 and headline["launcher"] == "Triton"
    mean = report["geometric_means"]["torch without cuDNN, same dtype"]
    assert mean["ratio"] == pytest.approx(headline["ms"]["torch"] / headline["ms"]["recurra"])

    first, *others = report["rows"].values()
    strategies = {f"triton:{name}" for name in ("resident", "cooperative", "stepwise")}
    assert first["ms"].keys() >= {"recurra", "torch", "cudnn-float16", *strategies}
    assert len(others) == 4 and not any("failed" in row for row in (first, *others))
    assert "say nothing of a GPU" in shown and "geometric mean" in shown

    (swept,) = report["sweep"].values()
    assert swept["gain"] > 0 and swept["settings"] == {"warps": 4}
    assert defaults.read(tmp_path / "rehearsal-defaults.json").keys() == defaults.current.keys()


WORKER = """if True:
    import sys, time
    for key in sys.argv[4:]:
        if key == "crashes": sys.exit("an illegal address")
        if key.startswith("hangs"): time.sleep(600)
        with open(sys.argv[3], "a") as file: print('{"ms": {}}', file=file)
"""


@pytest.fixture
def scripted(script, tmp_path):
    def new_run(*flags):
        run = script.Run(script.parse(["--rehearse", "--work", str(tmp_path), *flags]))
        run.worker = [sys.executable, "-c", WORKER]
        run.keys = {"time": ["first", "crashes", "hangs", "last"]}
        return run

    return new_run


def test_a_crash_or_a_hang_costs_one_row_and_a_resumed_run_tries_only_those(scripted, tmp_path):
    assert scripted("--row-seconds", "3").part("time") == "failed"
    rows = json.loads((tmp_path / "rehearsal.json").read_text())["rows"]
    assert rows["first"] == rows["last"] == {"ms": {}}
    assert "illegal address" in rows["crashes"]["error"] and "hung" in rows["hangs"]["error"]
    assert scripted("--resume").waiting("time") == ["crashes", "hangs"]


def test_two_hangs_in_a_row_leave_the_time_to_the_next_part(scripted):
    keys = {"time": ["hangs", "hangs too", "last"]}
    run = scripted("--row-seconds", "1")
    run.keys = keys
    assert run.part("time") == "failed" and run.report["parts"]["time"]["left"] == 1
    resumed = scripted("--resume")
    resumed.keys = keys
    assert resumed.waiting("time") == ["last", "hangs", "hangs too"]


def test_a_part_ends_at_its_time_limit(scripted):
    run = scripted("--rows", "hangs|last")
    assert run.time(time.monotonic() + 0.5) == {"status": "timed out", "failed": [], "left": 2}
    hanging = [*run.worker, "measure", "time", "", "hangs"]
    assert run.start(hanging, "log").finish(time.monotonic() + 0.2)["status"] == "timed out"
    run.worker = hanging
    assert run.warm("time", time.monotonic() + 0.2)["status"] == "timed out"
    assert all(process.popen.poll() is not None for process in run.started)


def test_the_headline_comes_first_and_waits_for_no_cpu_kernels(scripted):
    run, waited = scripted("--rows", "first"), []
    run.keys["headline"], run.need, run.show = ["first"], lambda *n: waited.extend(n), print
    run.worker[-1] = WORKER.replace("sys.argv[4:]", "sys.argv[4:] * (sys.argv[1] == 'measure')")
    assert run.options.parts[:2] == ["headline", "tests"]
    assert run.part("headline") == "passed" and set(waited) == {"driver", "cuda"}


SUITE = """
import pathlib, sys, unittest.mock
def test_passes():
    with pathlib.Path(__file__).with_name("runs").open("a") as file: file.write("once")
def test_faults():
    if not pathlib.Path(__file__).with_name("mended").exists():
        torch = sys.modules["torch"] = unittest.mock.Mock()
        torch.cuda.synchronize.side_effect = RuntimeError("an illegal address")
        torch.cuda.synchronize()
def test_follows():
    assert "torch" not in sys.modules
"""


def test_a_fault_on_the_card_costs_one_test_and_a_resumed_run_tries_only_that(scripted, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    run, chosen = scripted(), [str(tmp_path / "test_suite.py"), f"--rootdir={tmp_path}"]
    first = run.report["parts"]["tests"] = run.pytest("tests", [*chosen, "-n", "1"], run.end)
    assert (first["status"], first["passed"]) == ("failed", 2)
    assert "illegal address" in first["failed"].pop("test_suite.py::test_faults")
    (tmp_path / "mended").touch()
    second = run.pytest("tests", chosen, run.end)
    assert second == {"status": "passed", "passed": 3, "skipped": 0, "failed": {}}
    assert (tmp_path / "runs").read_text() == "once"


def test_only_right_rows_on_cudnn_count_in_its_geometric_mean(script):
    def entry(ratio, **more):
        return {"ms": {"recurra": 2.0, "torch": 2.0 * ratio}, "dtype": "float32"} | more

    entries = {
        "a": entry(2, cudnn=True),
        "b": entry(8, cudnn=True, strategy="stock"),
        "wrong": entry(100, cudnn=True, error="wrong"),
        "cell": entry(3, cudnn=False),
    }
    shown = script.gpu_summary.headline(entries, 5)
    assert "\ncuDNN, same dtype: geometric mean 4.00x over 2 rows" in shown
    assert "torch without cuDNN, same dtype: geometric mean 3.00x over 1 rows" in shown
    assert "3 of 5 headline rows" in shown and "stock" in shown and "100" not in shown


@pytest.mark.parametrize(
    "flags", [["--rows", "("], ["--minutes", "0"], ["--output", __file__, "--resume"]]
)
def test_bad_flags(script, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.parse(flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
