"""The rows of `recurra bench` under pytest-benchmark: `pytest benchmarks`."""

import functools

import pytest
import torch

from recurra._tools import timing
from recurra._tools.benchmarks.contenders import COMPILED, COPY, ONNX_RUNTIME, PLAIN, RECURRA, TORCH
from recurra._tools.benchmarks.rows import default_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@functools.lru_cache(maxsize=1)
def workload_of(row):
    return row.workload(DEVICE, torch.float32)


@pytest.mark.parametrize("name", [RECURRA, TORCH, COMPILED, ONNX_RUNTIME, COPY, PLAIN])
@pytest.mark.parametrize("row", default_rows(DEVICE), ids=lambda r: f"{r.name}-{r.mode}-{r.batch}")
def test_row(benchmark, row, name):
    workload = workload_of(row)
    if name not in workload.names():
        pytest.skip(f"{name} does not run this row here")
    contenders = {own: workload.contender(own) for own in {name, TORCH} & {*workload.names()}}
    with torch.set_grad_enabled(row.train):
        workload.check(contenders)
        benchmark.group = f"{row.name}, {row.mode}, batch {row.batch}"
        benchmark(timing.finished(contenders[name].call, DEVICE))
