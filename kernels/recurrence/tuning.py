"""What the recurrent kernels are compiled for: constants and the stepwise tiles."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from recurra._recurrence.config import RNNConfig, uses_tensor_cores, uses_tf32

from ..common import defaults, plans
from ..common.cards import bucket
from ..common.launch import assembly, card_of, wrapped
from . import step, stepwise


@lru_cache(maxsize=1024)
def layer_constants(config: RNNConfig, dtype: torch.dtype, tf32: bool) -> Any:
    cell, options = config.cell, config.options
    return wrapped(
        step.Constants(
            *(cell.gates, cell.saved, cell.sums_gates, cell.has_c),
            *(config.directions, config.hidden_size, config.state_size, config.reserve_size),
            PROJECTED=config.proj_size > 0,
            CELL_CLIP=options.cell_clip is not None,
            PROJ_CLIP=options.proj_clip is not None,
            NORM=options.norm,
            OUTPUT_TANH=options.output_tanh,
            ZONEOUT=options.zoneout > 0,
            WIDE=tl.float64 if dtype == torch.float64 else tl.float32,
            PRECISION="tf32" if tf32 else "ieee",
        )
    )


def persistent_plans(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device
) -> dict[str, plans.Plan]:
    """A projection or a norm would need a second exchange in each step."""
    if config.single_step or config.proj_size or config.options.norm:
        return {}
    cores = uses_tensor_cores(config, dtype)
    sizes = (config.cell.gates, config.hidden_size, bucket(batch), config.directions)
    return plans.plans(plans.Work(*sizes, dtype.itemsize, cores), card_of(device))


def stage(
    config: RNNConfig,
    batch: int,
    dtype: torch.dtype,
    product: bool,
    cell: bool,
    state: bool,
    *,
    device: torch.device | None = None,
) -> tuple[stepwise.Stage, dict[str, Any]]:
    """A stepwise launch's tile and settings; without a device, those for any card.

    A step is short of parallel work, so the default tiles are as small as a tensor-core product
    allows. They grow only with the batch, where reading the weights again for each tile would
    dominate. Depth is bounded by shared memory: two stages of four gates' weights and h, 128 bytes
    deep, fill up to 48 KiB.
    """
    architecture = defaults.ANY if device is None else card_of(device).architecture
    traits = defaults.precision(dtype.itemsize, uses_tf32(config, dtype))
    own = defaults.of(architecture, "stepwise", "large" if batch > 64 else "small", *traits)
    rows, units, warps = own["rows"], own["units"], own["warps"]
    if cell and config.options.norm:  # a program has a whole row
        rows, units = 1, bucket(config.hidden_size)
        warp_units = defaults.of(architecture, "norm", f"width-{units}", *traits)["warp_units"]
        warps = min(max(units // warp_units, 1), 16)
    # A product of one block has no loop, and then all its operands are in registers at once.
    block = max(min(own["depth_bytes"] // dtype.itemsize, bucket(config.state_size) // 2), 16)
    settings = assembly(warps) | {"num_stages": own["stages"]}
    return stepwise.Stage(product, cell, state, rows, units, block), settings
