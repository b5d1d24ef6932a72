"""What torch's recurrent modules lack: checking those arguments, and drawing their masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra._recurrence.config import JOINT, LSTM, NO_NORM, PER_GATE, CellOptions, Masks, RNNConfig

_NORMS = {None: NO_NORM, "per_gate": PER_GATE, "joint": JOINT}


class CellKeywords(NamedTuple):
    """The keyword arguments that a module keeps, as the user gives them."""

    cell_clip: Any = None
    proj_clip: Any = None
    layer_norm: Any = None
    layer_norm_eps: Any = 1e-5
    output_tanh: Any = True
    zoneout: Any = 0.0
    recurrent_dropout: Any = 0.0


def draw_flags(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Each is true with probability p. They come from torch's generator for the device."""
    return torch.rand(shape, dtype=torch.float32, device=device) < p


class MaskRequest(NamedTuple):
    """What a call asks for that its config does not say."""

    lengths: Any = None
    reset: Any = None
    zoneout: float = 0.0  # this and the next are zero in evaluation
    recurrent_dropout: float = 0.0
    draw: Callable[[Sequence[int], float, torch.device], Tensor] = draw_flags


def _as_clip(name: str, clip: Any) -> float | None:
    if clip is None:
        return None
    if not checks.is_number(clip):
        raise TypeError(f"{name} must be a number or None, got {type(clip).__name__}")
    if not clip >= 0:
        raise ValueError(f"{name} must be at least 0, got {clip}")
    return None if clip == math.inf else float(clip)


def as_norm(layer_norm: Any) -> int:
    if not (layer_norm is None or (isinstance(layer_norm, str) and layer_norm in _NORMS)):
        raise ValueError(f'layer_norm must be None, "per_gate" or "joint", got {layer_norm!r}')
    return _NORMS[layer_norm]


def as_options(kind: int, proj_size: int, settings: CellKeywords) -> CellOptions:
    """Checks all the settings."""
    cell_clip, proj_clip, layer_norm, eps, output_tanh, zoneout, recurrent_dropout = settings
    norm = as_norm(layer_norm)
    if not (checks.is_number(eps) and 0 < eps < math.inf):
        raise ValueError(f"layer_norm_eps must be a positive number, got {eps!r}")
    checks.check_flag("output_tanh", output_tanh)
    checks.check_probability("zoneout", zoneout)
    checks.check_probability("recurrent_dropout", recurrent_dropout)
    clips = (_as_clip("cell_clip", cell_clip), _as_clip("proj_clip", proj_clip))
    if kind != LSTM and (cell_clip is not None or not output_tanh):
        raise ValueError("cell_clip and output_tanh are options of an LSTM alone")
    if proj_clip is not None and not proj_size:
        raise ValueError("proj_clip needs a projection, but proj_size is 0")
    return CellOptions(*clips, norm, float(eps), output_tanh, float(zoneout))


def _steps_and_batch(input: Tensor, batch_sizes: Tensor | None) -> Sequence[int]:
    return input.shape[:-1] if batch_sizes is None else (len(batch_sizes), int(batch_sizes[0]))


def as_masks(
    config: RNNConfig, request: MaskRequest, input: Tensor, batch_sizes: Tensor | None
) -> Masks:
    """From a validated input as the user gave it, the masks of its time-major, batched form."""
    lengths, reset, leading = request.lengths, request.reset, _steps_and_batch(input, batch_sizes)
    unbatched = len(leading) == (0 if config.single_step else 1)
    transposed = config.batch_first and len(leading) == 2
    if reset is not None:
        given = leading[::-1] if transposed and batch_sizes is not None else leading
        checks.check_exactly("reset", reset, given, torch.bool, input)
        reset = reset.unsqueeze(-1) if unbatched else reset.t() if transposed else reset
    if batch_sizes is None:
        leading = (*leading, 1) if unbatched else leading[::-1] if transposed else leading
    if lengths is not None:
        if batch_sizes is not None:
            raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
        if unbatched and isinstance(lengths, Tensor) and lengths.dim() == 0:
            lengths = lengths[None]
        lengths = checks.as_lengths("lengths", lengths, leading[1], leading[0], input.device)

    dropout_mask = zoneout_mask = None
    if p := request.recurrent_dropout:
        dropped = request.draw(config.state_shape(leading[-1], config.state_size), p, input.device)
        dropout_mask = (~dropped).to(compute_dtype(input.dtype)) * (1 / (1 - p) if p < 1 else 0.0)
    if request.zoneout:
        outer, *rest = leading if batch_sizes is None else input.shape[:1]
        shape = (config.layers * outer, *rest, config.zoned_size)
        zoneout_mask = request.draw(shape, request.zoneout, input.device)
    return Masks(batch_sizes, lengths, reset, dropout_mask, zoneout_mask)


def check_options(kind: int, proj_size: int, options: CellOptions) -> None:
    """As an op is given them."""
    if options.norm not in _NORMS.values():
        raise ValueError(f"norm must be 0, 1 or 2, got {options.norm}")
    if options.norm and kind != LSTM:
        raise ValueError("layer_norm is an option of an LSTM alone in this op")
    settings = CellKeywords(*options[:2], list(_NORMS)[options.norm], *options[3:])
    as_options(kind, proj_size, settings)


def check_op(config: RNNConfig, input: Tensor, masks: Masks) -> None:
    """For one layer whose other tensors are valid."""
    options, leading = config.options, _steps_and_batch(input, masks.batch_sizes)
    if masks.lengths is not None:
        if input.dim() != 3:
            raise ValueError("lengths needs a padded input")
        checks.check_exactly("lengths", masks.lengths, leading[1:], torch.int64, input)
        checks.as_lengths("lengths", masks.lengths, leading[1], leading[0], input.device)
    if masks.reset is not None:
        checks.check_exactly("reset", masks.reset, leading, torch.bool, input)
    if masks.dropout_mask is not None:
        if masks.dropout_mask.requires_grad:
            raise ValueError("dropout_mask has no gradient, and must not require one")
        shape = config.state_shape(leading[-1], config.state_size)
        checks.check_exactly(
            "dropout_mask", masks.dropout_mask, shape, compute_dtype(input.dtype), input
        )
    if masks.zoneout_mask is not None:
        if not options.zoneout:
            raise ValueError("zoneout_mask needs a zoneout above 0")
        shape = (*input.shape[:-1], config.zoned_size)
        checks.check_exactly("zoneout_mask", masks.zoneout_mask, shape, torch.bool, input)
