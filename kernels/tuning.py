"""What the recurrent kernels are compiled for: constants and the stepwise tiles."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from recurra._spec.precision import uses_tf32
from recurra._spec.recurrence import Spec

from . import defaults, plans, step, stepwise
from .launch import card_of

# Left to itself, the assembler may stop at 128 registers and spill.
ASSEMBLY = {"enable_fp_fusion": True, "maxnreg": 255}


def assembly(warps: int) -> dict[str, Any]:
    """A program's warps share 65,536 registers."""
    return ASSEMBLY | {"maxnreg": min(2048 // warps, 255), "num_warps": warps}


def wrapped(constants: Any) -> Any:
    """A named tuple as a kernel takes it."""
    return type(constants)(*map(tl.constexpr, constants))


@lru_cache(maxsize=1024)
def layer_constants(spec: Spec, dtype: torch.dtype, tf32: bool) -> Any:
    cell, options = spec.cell, spec.options
    return wrapped(
        step.Constants(
            *(cell.gates, cell.saved, cell.sums_gates, cell.has_c),
            *(spec.directions, spec.hidden_size, spec.state_size, spec.reserve_size),
            PROJECTED=spec.proj_size > 0,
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
    spec: Spec, batch: int, dtype: torch.dtype, device: torch.device
) -> dict[str, plans.Plan]:
    """A projection or a norm would need a second exchange in each step."""
    if spec.single_step or spec.proj_size or spec.options.norm:
        return {}
    cores = dtype.itemsize == 2 or uses_tf32(spec, dtype)
    sizes = (spec.cell.gates, spec.hidden_size, plans.bucket(batch), spec.directions)
    return plans.plans(plans.Work(*sizes, dtype.itemsize, cores), card_of(device))


def stage(
    spec: Spec,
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
    traits = defaults.precision(dtype.itemsize, uses_tf32(spec, dtype))
    own = defaults.of(architecture, "stepwise", "large" if batch > 64 else "small", *traits)
    rows, units, warps = own["rows"], own["units"], own["warps"]
    if cell and spec.options.norm:  # a program has a whole row
        rows, units = 1, plans.bucket(spec.hidden_size)
        warp_units = defaults.of(architecture, "norm", f"width-{units}", *traits)["warp_units"]
        warps = min(max(units // warp_units, 1), 16)
    # A product of one block has no loop, and then all its operands are in registers at once.
    block = max(min(own["depth_bytes"] // dtype.itemsize, plans.bucket(spec.state_size) // 2), 16)
    settings = assembly(warps) | {"num_stages": own["stages"]}
    return stepwise.Stage(product, cell, state, rows, units, block), settings
