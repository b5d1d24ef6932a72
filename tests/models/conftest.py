"""Reports whole-model times, on which no test depends."""

import pytest
import torch

from recurra._core.table import format_table
from recurra._tools.benchmarks.timing import median_times

ROWS = []


@pytest.fixture
def report():
    def add(name, stock, converted):
        times = median_times({"stock": stock, "converted": converted}, 6, True)
        before, after = times.values()
        ROWS.append([name, f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{before / after:.2f}x"])

    torch.manual_seed(0)
    return add


def pytest_terminal_summary(terminalreporter):
    header = ["model", "torch ms", "recurra ms", "speed-up"]
    terminalreporter.write_line(format_table(header, ROWS, right=(1, 2, 3)))
