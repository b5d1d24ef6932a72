"""Turns the switch on and off while other threads run, and forks while it is on."""

import os
import threading

import torch

import recurra

torch.set_num_threads(1)
cell, x = torch.nn.GRUCell(8, 8).requires_grad_(False), torch.randn(2, 8)
expected, scripted = cell(x, x), torch.jit.script(cell)
before = torch._C._dispatch_dump_table("aten::gru_cell")
done, faults = threading.Event(), []


def keep(job):
    try:
        while not done.is_set():
            job()
    except Exception as error:
        faults.append(error)


def toggle():
    with recurra.enable():
        torch.testing.assert_close(cell(x, x), expected)


jobs = [
    toggle,
    *(lambda m=m: torch.testing.assert_close(m(x, x), expected) for m in (cell, scripted)),
]
threads = [threading.Thread(target=keep, args=(job,)) for job in jobs]
for thread in threads:
    thread.start()
for _ in range(40):
    toggle()
done.set()
for thread in threads:
    thread.join()
assert not faults, faults

with recurra.enable() as on:
    if not (child := os.fork()):
        cell(x, x)
        ran = "cpu kernel" in on.report()
        recurra.disable()
        os._exit(not (ran and torch.equal(cell(x, x), expected)))
    assert os.waitpid(child, 0)[1] == 0
    cell(x, x)
    assert "cpu kernel" in on.report()
assert torch._C._dispatch_dump_table("aten::gru_cell") == before
print("torch is as it was")
