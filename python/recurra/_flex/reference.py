"""Flex attention in plain torch, with tensors of all queries by all keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recurra._attention.reference import survivors
from recurra._cell.evaluate import pointwise
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.modes import has_values
from recurra._flex import program
from recurra._flex.config import FlexConfig, Inputs, split

# From where mask_mod applies, to where it is true.
MaskMod = Callable[[Tensor], Tensor]
# From the scores and where the mask is true, to the new scores, which may be anything elsewhere.
ScoreMod = Callable[[Tensor, Tensor], Tensor]

_ON_INTEGERS: dict[str, Callable[..., Tensor]] = {
    "iadd": torch.add,
    "isub": torch.sub,
    "imul": torch.mul,
    "ifloor": torch.floor_divide,
    "itrunc": partial(torch.div, rounding_mode="trunc"),
    "imin": torch.minimum,
    "imax": torch.maximum,
    "iand": torch.bitwise_and,
    "ior": torch.bitwise_or,
    "ixor": torch.bitwise_xor,
    "ishl": torch.bitwise_left_shift,
    "ishr": torch.bitwise_right_shift,
    "iwhere": lambda test, x, y: torch.where(test != 0, x, y),
    "to_integer": Tensor.long,
}


def _listed(config: FlexConfig, inputs: Inputs, counts: Any, indices: Any) -> Tensor:
    """Whether each pair lies in a block of the list."""
    device, queries, keys = inputs.query.device, inputs.query.shape[2], inputs.key.shape[2]
    columns = -(-keys // config.block_keys)
    given = torch.arange(indices.shape[-1], device=device) < counts[..., None]
    blocks = counts.new_zeros(*counts.shape, columns + 1, dtype=torch.bool)
    blocks = blocks.scatter(-1, indices.long().where(given, columns), True)
    rows = torch.arange(queries, device=device) // config.block_queries
    return blocks[:, :, rows][..., torch.arange(keys, device=device) // config.block_keys]  # type: ignore[no-any-return]


def attend(
    config: FlexConfig, inputs: Inputs, mask_mod: MaskMod | None, score_mod: ScoreMod | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the context, and each query's log-sum-exp and largest score."""
    query, key, value = (t.to(compute_dtype(inputs.query.dtype)) for t in inputs[:3])
    shape = (*query.shape[:3], key.shape[2])
    if key.shape[1] != query.shape[1]:
        key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    allowed = query.new_ones((), dtype=torch.bool).expand(shape)
    if inputs.kv_num_blocks is not None:
        allowed = _listed(config, inputs, *inputs.lists[0]).expand(shape)
        allowed = allowed & mask_mod(allowed) if mask_mod else allowed
    if inputs.full_kv_num_blocks is not None:
        allowed = allowed | _listed(config, inputs, *inputs.lists[1])

    def scores_where(allowed: Tensor) -> Tensor:
        live, used = allowed.any(-1, keepdim=True), allowed.any(-2).unsqueeze(-1)
        scores = query.where(live, 0) @ key.where(used, 0).transpose(-2, -1) * config.scale
        return (score_mod(scores, allowed) if score_mod else scores).where(allowed, -torch.inf)

    if score_mod:  # it may exclude more, and a NaN there must not meet a gradient of zero
        allowed = allowed & (scores_where(allowed).detach() != -torch.inf)
    scores, live = scores_where(allowed), allowed.any(-1, keepdim=True)
    top = scores.detach().amax(-1) if shape[3] else scores.new_full(shape[:3], -torch.inf)
    scores = scores.where(live, 0)
    weights = scores.softmax(-1).where(allowed, 0)
    if inputs.seed is not None:
        p = config.dropout_p
        weights = weights * survivors(inputs.seed, shape, p) * (1 / (1 - p) if p < 1 else 0)
    context = (weights @ value.where(allowed.any(-2).unsqueeze(-1), 0)).where(live, 0)
    log_sums = scores.logsumexp(-1).where(live.squeeze(-1), -torch.inf)
    return context.to(inputs.query.dtype), log_sums, top


def _evaluate(
    whole: program.Program, function: Any, sources: Sequence[Tensor], scores: Tensor, asked: Tensor
) -> Tensor:
    """Only the pairs that are `asked` can raise, or pass on a gradient."""
    queries = torch.arange(asked.shape[2], device=asked.device)[:, None]
    keys = torch.arange(asked.shape[3], device=asked.device)
    places = [keys[None, :1] * 0, queries, keys[None], queries - keys + (asked.shape[3] - 1)]
    values: list[Tensor] = []
    for op, args, data in function.nodes:
        given = [values[arg] for arg in args]
        if op == "score":
            value = scores
        elif op == "source":
            value = sources[data][:, :, places[whole.sources[data].axis]]
        elif op == "gather":
            value = sources[data].flatten()[given[0]]
        elif op in ("const", "integer"):
            value = scores.new_full((), data, dtype=scores.dtype if op == "const" else torch.int64)
        elif op in _ON_INTEGERS:
            value = _ON_INTEGERS[op](*given)
        elif op in ("to_float", "ilt", "ile", "ieq", "ine"):
            value = (given[0] if op == "to_float" else getattr(torch, op[1:])(*given)).to(
                scores.dtype
            )
        else:
            value = pointwise(op, given, scores.dtype)
        is_input = op in ("score", "source", "gather") and value.is_floating_point()
        values.append(value.where(asked, value.detach()) if is_input else value)
    for node, fault in function.checks:
        if has_values(asked) and (asked & (values[node] != 0)).any():
            raise whole.error(fault)
    return values[int(function.result)]


def forward(config: FlexConfig, tensors: Tensors) -> Tensors:
    (inputs, sources), whole = split(tensors), program.read(config.program)
    zero = inputs.query.new_zeros((), dtype=compute_dtype(inputs.query.dtype))

    def mask_mod(asked: Tensor) -> Tensor:
        return _evaluate(whole, whole.mask, sources, zero, asked) != 0

    score_mod = partial(_evaluate, whole, whole.score, sources)
    return attend(
        config, inputs, mask_mod if whole.mask else None, score_mod if whole.score else None
    )


def on_functions(config: FlexConfig, inputs: Inputs, mask_mod: Any, score_mod: Any) -> Tensors:
    """For the user's own, which need not be fusable. They see only the pairs that are asked."""

    def apply(name: str, function: Any, to: Tensor, asked: Tensor) -> Tensor:
        pairs = asked.nonzero(as_tuple=True)
        if not len(pairs[0]):
            return to
        found = torch.vmap(function)(*[to[pairs]] * (name == "score_mod"), *pairs)
        if not isinstance(found, Tensor) or found.numel() != len(pairs[0]):
            raise ValueError(f"{name} must return a tensor of one number")
        if name == "mask_mod" and found.dtype != torch.bool:
            raise ValueError(f"mask_mod must return a bool tensor, got {found.dtype}")
        return to.index_put(pairs, found.flatten().to(to.dtype))

    def masked(asked: Tensor) -> Tensor:
        return apply("mask_mod", mask_mod, asked.contiguous(), asked)

    scored = partial(apply, "score_mod", score_mod)
    return attend(config, inputs, masked if mask_mod else None, scored if score_mod else None)
