"""Reports whole-model times, on which no test depends."""

import importlib.util
import sys
import types
from unittest.mock import MagicMock

import pytest
import torch

from recurra._core.table import format_table
from recurra._tools.timing import median_times

ROWS = []


@pytest.fixture
def without_audio_libraries(monkeypatch):
    """No model here reads or resamples audio. torchaudio's binary needs a torch with CUDA."""
    for name in ("webrtcvad", "librosa", "scipy.ndimage.morphology"):
        monkeypatch.setitem(sys.modules, name, MagicMock(__spec__=types.SimpleNamespace()))
    if "torchaudio" not in sys.modules:
        spec = importlib.util.find_spec("torchaudio")
        sys.modules["torchaudio"] = importlib.util.module_from_spec(spec)


@pytest.fixture
def add_row():
    def add(name, before, after):
        ROWS.append([name, f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{before / after:.2f}x"])

    return add


@pytest.fixture
def report(add_row):
    def add(name, stock, converted):
        add_row(name, *median_times({"stock": stock, "converted": converted}, 6, True).values())

    torch.manual_seed(0)
    return add


def pytest_terminal_summary(terminalreporter):
    header = ["model", "torch ms", "recurra ms", "speed-up"]
    terminalreporter.write_line(format_table(header, ROWS, right=(1, 2, 3)))
