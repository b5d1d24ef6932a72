"""Launchers of the C++ recurrent kernels, for arguments that have been validated.

There is one strategy, whose name is empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._compat import MODULE_TABLES
from recurra._core import modes
from recurra._core.dtypes import dense
from recurra._core.extension import DECLINED, cpu, made_readable
from recurra._core.routing import FAST_SETTINGS, settings
from recurra._recurrence.config import Masks, Result, RNNConfig

# Runs a whole stack without gradients and without prior validation: it gives None for anything
# that it cannot take as it is. Takes (config, input, h0, c0, weights, masks, reserve); with
# True for the last it makes the reserve of one layer, and gives (results, reserve).
try_forward: Any = cpu.recurrence_forward if cpu else lambda *_: None
# The same for torch's own arguments. csrc/python/aten.h describes it.
try_as_aten: Any = cpu.aten_forward if cpu else lambda *_: None
# The same for a module's whole call in inference. csrc/python/modules.h describes it.
try_module: Any = cpu.module_forward if cpu else lambda *_: None
if cpu:
    cpu.set_module_rules((*modes.PLAIN_INFERENCE, (settings, FAST_SETTINGS)), MODULE_TABLES)


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return list(map(dense, tensors))


def is_batch(config: RNNConfig, input: Any) -> bool:
    """Whether it is a plain tensor on the CPU, with the axes of a padded batch or a step."""
    if type(input) is not Tensor or not input.is_cpu or input.is_nested:
        return False
    return input.dim() == 3 - config.single_step and input.layout == torch.strided


def forward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor | None,
) -> Result:
    """Fills `reserve`, if there is one."""
    result: Result | None = cpu.recurrence_forward(
        config, input, h0, c0, list(weights), masks, reserve
    ) or cpu.recurrence_forward(
        config, *made_readable((input, h0, c0)), _dense(weights), tuple(_dense(masks)), reserve
    )
    if result is None:
        raise RuntimeError(DECLINED)
    return result


def backward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
    validated: bool = True,
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights).

    Empty if the arguments are not `validated`, and the kernel cannot take them as they are.
    """
    results: list[Tensor | None] | None = cpu.recurrence_backward(
        config, input, list(weights), masks, reserve, list(incoming), list(needs), None, 0
    )
    if not (results or validated):
        return []
    results = results or cpu.recurrence_backward(
        config,
        *made_readable([input]),
        _dense(weights),
        tuple(_dense(masks)),
        *_dense([reserve]),
        list(made_readable(incoming)),
        list(needs),
        None,
        0,
    )
    if results is None:
        raise RuntimeError(DECLINED)
    if reserve.dtype == input.dtype:
        return results
    return [None if result is None else result.to(input.dtype) for result in results]
