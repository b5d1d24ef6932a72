"""The headline of the GPU report: a converted recurrent module beside the stock one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import gpu_peers
import torch
from gpu_accuracy import Standard, recast, verdict

from recurra._core import cuda_extension
from recurra._tools import timing
from recurra._tools.benchmarks import recurrence
from recurra._tools.benchmarks.contenders import RECURRA, TORCH, Contender, DisagreementError, Row
from recurra._tools.benchmarks.measure import labels, noting_route
from recurra._tools.oracle.results import leaves
from recurra.kernels.common import launch

# Training and wide layers first, in case the report is cut short.
ROWS = tuple(sorted(recurrence.ROWS, key=lambda row: (not row.train, -row.hidden_size)))
# Under bfloat16 autocast, torch gives cuDNN float16. These are the two modules as a user runs them.
AUTOCAST = {f"{name}-autocast": name for name in (RECURRA, TORCH)}


def _runs_cudnn(workload: Any) -> bool:
    """torch has a loop of its own for cells, and for a dtype that its cuDNN lacks."""
    with torch.enable_grad():
        output = leaves(workload.module(*workload.arguments))[0]
    return output.grad_fn is not None and output.grad_fn.name().startswith("CudnnRnn")


def under_autocast(workload: Any, name: str) -> Contender:
    """The float32 module. Its backward pass runs outside the block, as in a training loop."""
    own = recast(workload, torch.float32)
    module, arguments = own.module_of(name), own.arguments

    def forward() -> Any:
        with torch.autocast(workload.device.type, workload.dtype):
            return module(*arguments)

    incoming = [grad.to(leaves(forward())[0].dtype) for grad in own.incoming]
    found: Contender = own.passes(forward, [leaves(arguments)[0], *module.parameters()], incoming)
    return found


def _sixteen_bit_peers(workload: Any, entry: dict[str, Any]) -> dict[str, Contender]:
    """cuDNN is faster in float16 than in bfloat16, so a bfloat16 row is compared with that too."""
    row, found = workload.row, {}
    if workload.dtype != torch.bfloat16 or row.is_cell:
        return {}
    half = {gpu_peers.CUDNN_HALF} & {*gpu_peers.rare_peers(row, workload.device)}
    for name in (*half, *AUTOCAST):
        try:
            peer = (
                gpu_peers.contender(workload, name)
                if name in half
                else under_autocast(workload, AUTOCAST[name])
            )
            workload.check({TORCH: workload.contender(TORCH), name: peer})
            entry.setdefault("dtypes", {})[name] = str(leaves(peer.call())[0].dtype)[6:]
            found[name] = peer
        except Exception as error:  # a peer's failure is not the row's
            entry.setdefault("failed", {})[name] = f"{type(error).__name__}: {error}"[-500:]
    return found


@contextmanager
def _noting_warnings(entry: dict[str, Any]) -> Iterator[None]:
    """A kernel that fails the autotuner's check is dropped with a warning, and the row goes on."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "recurra")
        try:
            yield
        finally:  # after a fault on the card, only the warning names the kernel
            if ours := [text for w in caught if (text := str(w.message)).startswith("recurra")]:
                entry["warnings"] = ours


def _launcher(contender: Contender) -> str:
    """What launches its Triton kernels: "C++", or "Triton" if any goes through Triton's own."""
    slow = launch.Kernel.through_triton
    with patch.object(launch.Kernel, "through_triton", autospec=True, side_effect=slow) as spy:
        contender.call()
    return "Triton" if spy.called else "C++"


def warm(row: Row, device: torch.device, dtype: torch.dtype) -> None:
    """Compiles what `measure` will run."""
    with torch.set_grad_enabled(row.train):
        row.workload(device, dtype).contender(RECURRA).call()


def measure(row: Row, device: torch.device, dtype: torch.dtype, seconds: float) -> dict[str, Any]:
    """An entry with an "error" does not count. A race may show late, so it is checked twice."""
    entry = labels(row)
    try:
        workload = row.workload(device, dtype)
        with torch.set_grad_enabled(row.train), _noting_warnings(entry):
            ours, standard = workload.contender(RECURRA), Standard(workload)
            with noting_route(entry):
                before = standard.share(ours)
            entry["cudnn"] = _runs_cudnn(workload)
            if entry["backend"] == "triton":
                entry["launcher"] = _launcher(ours)
            if reason := cuda_extension.why_unavailable(device):
                entry["without_cuda"] = reason
            contenders = {RECURRA: ours, TORCH: workload.contender(TORCH)}
            contenders |= _sixteen_bit_peers(workload, entry)
            entry["ms"] = timing.milliseconds(contenders, device, seconds)
            entry |= verdict([before, standard.share(ours)])
    except (DisagreementError, RuntimeError) as error:
        entry["error"] = str(error)
    return entry
