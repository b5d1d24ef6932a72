"""An encoder's output, made ready for a decoder to attend to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurra._core import checks, modes

Lengths = Tensor | Sequence[int] | None


class PreparedMemory(NamedTuple):
    """What an attention module's `prepare` gives. It holds for as long as the weights do."""

    keys: Tensor  # projected: (B, [heads,] K, D)
    values: Tensor  # (B, [heads,] K, V)
    lengths: Tensor | None  # (B)
    mask: Tensor | None  # (B, K); True means attend

    def select(self, indices: Tensor) -> PreparedMemory:
        """These sequences of the batch, as beam search needs when it repeats or drops some."""
        keys, values, lengths, mask = self
        rest = (None if t is None else t.index_select(0, indices) for t in (lengths, mask))
        return PreparedMemory(keys.index_select(0, indices), values.index_select(0, indices), *rest)


def check_rows(name: str, tensor: Tensor, width_name: str, width: int, *ranks: int) -> None:
    modes.quiet_tracer()
    checks.check_tensor(name, tensor)
    if tensor.dim() not in ranks:
        forms = {2: f"(batch, {width_name})", 3: f"(batch, length, {width_name})"}
        wanted = " or ".join(forms[rank] for rank in ranks)
        raise ValueError(f"{name} must be {wanted}, got {list(tensor.shape)}")
    if tensor.shape[-1] != width:
        raise RuntimeError(f"{name} must be {width_name} = {width} wide, got {list(tensor.shape)}")


def check_mask(mask: Tensor, memory: Tensor, *shapes: tuple[int, ...]) -> None:
    checks.check_tensor("mask", mask)
    checks.check_device("mask", mask, memory, "memory")
    if mask.dtype != torch.bool:
        raise RuntimeError(f"mask must have dtype torch.bool, got {mask.dtype}")
    if not any(mask.shape == shape for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"mask must have shape {wanted} for this memory, got {list(mask.shape)}")


def without_padding(
    memory: Tensor, lengths: Lengths, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The memory, and its lengths as a tensor.

    The kernels ignore padding, but the gradient of a projection multiplies it by zero, which keeps
    a NaN. So while gradients are recorded, padding becomes zeros.
    """
    batch, keys, _ = memory.shape
    if mask is not None:
        check_mask(mask, memory, (batch, keys))
    if lengths is not None:
        lengths = checks.as_lengths("lengths", lengths, batch, keys, memory.device)
    if modes.may_differentiate():
        if lengths is not None:
            real = torch.arange(keys, device=memory.device) < lengths[:, None]
            mask = real if mask is None else mask & real
        if mask is not None:
            memory = memory.where(mask[..., None], 0)
    return memory, lengths


def split_heads(tensor: Tensor, heads: int) -> Tensor:
    """(B, length, heads * D) to (B, heads, length, D). The legacy ONNX exporter would freeze the
    sizes of `unflatten`."""
    batch, length, width = tensor.shape
    return tensor.reshape(batch, length, heads, width // heads).transpose(1, 2)
