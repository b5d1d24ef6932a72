"""The rows of `recurra bench` under pytest-benchmark: `pytest benchmarks`."""

import functools

import pytest
import torch

from recurra._bench import timing
from recurra._bench.contenders import ONNX_RUNTIME, RECURRA, TORCH, Workload
from recurra._bench.rows import default_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@functools.lru_cache(maxsize=1)
def checked_contenders(row):
    workload = Workload(row, DEVICE, torch.float32)
    contenders = {name: workload.contender(name) for name in workload.names()}
    timing.check_agreement(contenders)
    return contenders


@pytest.mark.parametrize("name", [RECURRA, TORCH, ONNX_RUNTIME])
@pytest.mark.parametrize("row", default_rows(DEVICE), ids=lambda row: row.name)
def test_row(benchmark, row, name):
    with torch.set_grad_enabled(row.train):
        contenders = checked_contenders(row)
        if name not in contenders:
            pytest.skip(f"{name} does not run this row here")
        benchmark.group = row.name
        benchmark(timing.finished(contenders[name].call, DEVICE))
