"""Unedited programs, under plain Python and under `recurra run`, in turns."""

import sys
from pathlib import Path
from statistics import median

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import python

PROGRAMS = {
    "forecast.py": "pytorch-forecasting, gradients of a RecurrentNetwork",
    "agent.py": "sb3-contrib, gradients of a reloaded agent",
    "voice.py": "Silero VAD in TorchScript, 4 s",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results_are_the_same(name, add_row, tmp_path):
    given, results, times = (Path(__file__).parent / "programs" / name, tmp_path / "out"), {}, {}
    for way in 3 * [(), ("-m", "recurra", "run", "--report")]:
        report = python(*way, *given).stderr
        assert ("cpu kernel" in report and "stock torch" not in report) == bool(way)
        results[way], own = torch.load(given[1])
        times.setdefault(way, []).append(median(own))
    expected, found = results.values()
    assert expected.std() > 0 and (found - expected).norm() < 1e-4 * expected.norm()
    add_row(f"{PROGRAMS[name]}, under the runner", *map(median, times.values()))
