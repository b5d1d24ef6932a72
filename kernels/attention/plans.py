"""Attention's launch plans: a pass's launches for one signature, with a slot for each tensor.

The first slots are the fields of `Inputs`. A plan holds no tensor, so any thread may run it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._attention.config import STATISTICS, AttentionConfig, Inputs, new_like
from recurra._core.dtypes import compute_dtype

from ..common.arguments import slot
from ..common.launch import Launch, bind, processors, run
from ..common.operands import disguise, strided
from . import backward as attention_backward
from . import forward as attention_forward
from . import tuning

_LONGEST = 2**30  # positions are 32-bit numbers; offsets into tensors have 64 bits
_INPUTS = len(Inputs._fields)


class Sizes(NamedTuple):
    """Each is disguised."""

    heads: int
    queries: int
    keys: int
    window: int
    offset: int
    dropped: int  # of 2^24 draws
    kept: int
    group: int
    splits: int


# Triton 3.6 mistypes a tuple of tuples unless a constant follows them, hence each `end`.
class Described(NamedTuple):
    """The fields of `Inputs`; all but the last three are `Strided`."""

    query: Any
    key: Any
    value: Any
    weight: Any
    bias: Any
    centers: Any
    mask: Any
    key_lengths: Any
    seed: Any
    offsets: Any
    end: None = None


class Incoming(NamedTuple):
    context: Any
    weights: Any
    end: None = None


def _strided_slot(position: int, view: Tensor | None, may_align: bool = True) -> Any:
    """`view` begins where the tensor in that slot does."""
    found = strided(view, may_align)
    return found and found._replace(data=slot(position, found.grain > 1))


def views(inputs: Inputs) -> list[tuple[Tensor | None, bool]]:
    """The strided inputs as the kernels see them, and whether each may be taken for aligned."""
    query, key, value, weight, bias, centers, mask = inputs[:7]
    weight = None if weight is None else weight.view(1, -1, 1, weight.shape[-1])
    bias, mask = (None if t is None else t.expand(inputs.scores_shape) for t in (bias, mask))
    centers = None if centers is None else centers.unsqueeze(-2)
    return [(t, True) for t in (query, key, value, weight)] + [
        (t, False) for t in (bias, centers, mask)
    ]


class _Pass:
    """What the launches of a pass have in common."""

    def __init__(self, config: AttentionConfig, inputs: Inputs, kept: int, backward: bool) -> None:
        *leading, self.queries, self.keys = inputs.scores_shape
        self.device, self.heads = inputs.query.device, math.prod(leading)
        if max(self.queries, self.keys) > _LONGEST:
            raise RuntimeError(f"query and key may be at most {_LONGEST} long on a GPU")
        described = [_strided_slot(i, *view) for i, view in enumerate(views(inputs))]
        self.described = Described(*described, *map(slot, range(len(described), _INPUTS)))
        self.constants = tuning.constants(config, inputs, kept, backward)
        p = config.dropout_p
        self.scale, self.gain = config.scale, 1 / (1 - p) if p < 1 else 0.0
        self.numbers = (
            *(leading[1] if len(leading) == 2 else 1, self.queries, self.keys),
            *(max(config.window, 0), config.offset, int(p * 2**24), kept, inputs.group),
        )
        self.query_tiles = self.heads * -(-self.queries // self.constants.QUERIES)
        self.row_splits = tuning.row_splits(
            self.query_tiles, config.band(self.keys), self.constants.KEYS, processors(inputs.query)
        )

    def _launch(self, function: Any, grid: tuple[int, int], splits: int, *arguments: Any) -> Launch:
        sizes = Sizes(*map(disguise, (*self.numbers, splits)))
        settings = tuning.settings(self.constants, function is attention_backward.gradients)
        return bind(function, self.device, **settings), grid, (self.described, sizes, *arguments)


class Forward(_Pass):
    """After the inputs' slots come the context, weights, reserve and workspace."""

    def __init__(
        self,
        config: AttentionConfig,
        tensors: Sequence[Any],
        save: bool,
        keep_scores: bool,
        context: Tensor | None = None,
    ) -> None:
        """`context` shows how the results' will lie, if the caller brings its own."""
        inputs = Inputs(*tensors)
        query, width = inputs.query, inputs.value.shape[-1]
        keeps = config.need_weights or (save and keep_scores)
        kept = config.band(inputs.key.shape[-2]) if keeps else 0
        super().__init__(config, inputs, kept, False)
        if context is None:
            context = new_like(query, width)
        splits, self.save, self.wide = self.row_splits, save, compute_dtype(query.dtype)
        self.context = (tuple(context.shape), context.stride())
        self.weights = inputs.scores_shape if config.need_weights else None
        self.reserve = (*query.shape[:-1], STATISTICS + kept)
        self.workspace = None
        if splits > 1 or width > self.constants.VALUES:
            self.workspace = (self.heads, splits, self.queries, width + STATISTICS)

        # The rows of the last three have a length that no binary knows.
        unaligned = (slot(_INPUTS + i, False) for i in (1, 2, 3))
        results = (self.gain, _strided_slot(_INPUTS, context), *unaligned)
        tiles, attend = self.query_tiles, attention_forward.attend
        self.launches = [self._launch(attend, (tiles, splits), splits, self.scale, *results)]
        if splits > 1:
            join = attention_forward.join_splits
            self.launches.append(self._launch(join, (tiles, 1), splits, *results))

    def new_workspace(self, reserve: Tensor) -> Tensor:
        return reserve.new_empty(*self.workspace) if self.workspace else reserve

    def run(self, inputs: Sequence[Any]) -> tuple[tuple[Tensor, Tensor | None], Tensor | None]:
        """Gives (context, weights) and, if it saves, the reserve."""
        query = inputs[0]
        context = query.new_empty_strided(*self.context)
        weights = query.new_empty(*self.weights) if self.weights else None
        reserve = query.new_empty(*self.reserve, dtype=self.wide)
        if self.save:
            reserve.fill_(-torch.inf)  # a score that is out of reach is never written
        run(self.launches, None, (*inputs, context, weights, reserve, self.new_workspace(reserve)))
        return (context, weights), reserve if self.save else None


class Backward(_Pass):
    """After the inputs' slots come the gradients of the context and the weights, the reserve and
    the means. Then `row_sums` has d_centers, and `gradients` a slot for each of `sums`."""

    def __init__(
        self, config: AttentionConfig, tensors: Sequence[Any], kept: int, of_query: bool
    ) -> None:
        inputs, (grad_context, grad_weights) = Inputs(*tensors[:_INPUTS]), tensors[_INPUTS:]
        super().__init__(config, inputs, kept, True)
        query, heads, width = inputs.query, self.heads, inputs.query.shape[-1]
        query_bytes = query.numel() * compute_dtype(query.dtype).itemsize * of_query
        self.key_splits = splits = tuning.key_splits(
            heads, self.keys, self.constants.KEYS, query_bytes, processors(query)
        )
        self.means_shape = (*query.shape[:-1], self.row_splits)
        # Of the query, key, value, weight and bias, and of a bias that the queries share.
        self.sums = (
            *(
                (heads, splits, self.queries, width),
                *((*query.shape[:-2], *t.shape[-2:]) for t in inputs[1:3]),
            ),
            *((query.shape[0], heads // query.shape[0], splits, width), inputs.scores_shape),
            (*query.shape[:-2], 1, self.keys),
        )

        incoming = Incoming(
            _strided_slot(_INPUTS, grad_context), _strided_slot(_INPUTS + 1, grad_weights, False)
        )
        shared = (self.scale, self.gain, incoming, slot(_INPUTS + 2, False), slot(_INPUTS + 3))
        own = [slot(_INPUTS + 4 + i) for i in range(len(self.sums))]
        grid = (self.query_tiles, self.row_splits)
        self.row_sums = self._launch(
            attention_backward.row_sums, grid, self.row_splits, *shared, own[0]
        )
        self.gradients = self._launch(
            attention_backward.gradients, (heads, splits), splits, *shared, *own
        )
