"""`make gpu-report`, rehearsed on the interpreter."""

import json
import runpy
import sys
import time

import pytest
import torch
from support import TESTS, python

SCRIPT = TESTS.parent / "benchmarks" / "gpu_report.py"
REPORT = runpy.run_path(str(SCRIPT))


def test_a_rehearsal(tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("pybind11")
    rows = "^(policy-step|episodes|luong|scalar-mix):.*float32"
    shown = python(SCRIPT, "--rehearse", "--work", tmp_path, "--rows", rows, "--minutes", 20).stdout
    report = json.loads((tmp_path / "rehearsal.json").read_text())
    assert report["machine"]["rehearsal"] and report["machine"]["torch"] == torch.__version__
    assert [part["status"] for part in report["parts"].values()] == ["passed"] * 4
    assert report["parts"]["tests"]["passed"] == 1
    first, *others = report["rows"].values()
    strategies = {f"triton:{name}" for name in ("resident", "cooperative", "stepwise")}
    assert first["ms"].keys() >= {"recurra", "torch", "cudnn-float16", *strategies}
    assert len(others) == 4 and not any("failed" in row for row in (first, *others))
    assert "say nothing of a GPU" in shown and "geometric mean" in shown


WORKER = """if True:
    import sys, time
    for key in sys.argv[3:]:
        if key == "crashes": sys.exit("an illegal address")
        if key == "hangs": time.sleep(600)
        with open(sys.argv[2], "a") as file: print('{"ms": {}}', file=file)
"""


def scripted(tmp_path, *flags):
    run = REPORT["Run"](REPORT["parse"](["--rehearse", "--work", str(tmp_path), *flags]))
    run.worker = [sys.executable, "-c", WORKER]
    run.report["keys"] = ["first", "crashes", "hangs", "last"]
    return run


def test_a_crash_or_a_hang_costs_one_row_and_a_resumed_run_tries_only_those(tmp_path):
    assert scripted(tmp_path, "--row-seconds", "3").part("time") == "failed"
    rows = json.loads((tmp_path / "rehearsal.json").read_text())["rows"]
    assert rows["first"] == rows["last"] == {"ms": {}}
    assert "illegal address" in rows["crashes"]["error"] and "hung" in rows["hangs"]["error"]
    assert scripted(tmp_path, "--resume").waiting_rows() == ["crashes", "hangs"]


def test_a_part_ends_at_its_time_limit(tmp_path):
    run = scripted(tmp_path, "--rows", "hangs|last")
    assert run.time(time.monotonic() + 0.5) == {"status": "timed out", "failed": [], "left": 2}
    outcome = run.call([*run.worker, "time", "", "hangs"], "log", time.monotonic() + 0.2)
    assert outcome["status"] == "timed out"


@pytest.mark.parametrize(
    "flags", [["--rows", "("], ["--minutes", "0"], ["--output", __file__, "--resume"]]
)
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        REPORT["parse"](flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
