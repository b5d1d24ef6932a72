"""Trains every module in two processes, on loopback, and compares with one process."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

sys.path.insert(0, str(Path(__file__).parent.parent))

from zoo import MODELS, Model, flex, inputs, total

import recurra


def looped(cell, x, _):
    h = None
    for step in x[:, :5].repeat(1, 1, 6).unbind(1):  # FSDP needs as many calls on each rank
        h = cell(step, h)
    return h


# Wide enough for its steps to share one GEMM for the weights' gradients.
MODELS["loop"] = (lambda: recurra.nn.GRUCell(36, 32), looped)


class Flex(torch.nn.Sequential):
    """FSDP gathers the weights that `score_mod` captures only while their module is called."""

    def forward(self, x, lengths):
        return flex(self[0], x, lengths)


MODELS["flex"] = (lambda: Flex(torch.nn.Linear(6, 6)), lambda module, *given: module(*given))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in model.parts:
        fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def work(rank, meeting):
    patience = timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{meeting}", patience, 2, rank)
    torch.manual_seed(0)
    for name, wrap in [("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp2", sharded)]:
        # Those use a module without calling it, which FSDP must be told of.
        alone = Model(*(name for name in MODELS if name not in ("functional", "decoder-step")))
        shared = wrap(copy.deepcopy(alone))
        optimisers = [torch.optim.SGD(model.parameters(), 0.01) for model in (alone, shared)]
        for _ in range(2):  # the second step must see the new weights
            batches = [inputs(), inputs(2, 7)]
            with recurra.backend("cpu"):
                (sum(total(alone(*batch)) for batch in batches) / 2).backward()
                total(shared(*batches[rank])).backward()
            for ours, expected in zip(shared.parameters(), alone.parameters(), strict=True):
                grad = ours.grad.full_tensor() if name == "fsdp2" else ours.grad
                torch.testing.assert_close(grad, expected.grad, rtol=1e-9, atol=1e-11)
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
        os.write(1, f"{name}\n".encode())
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
