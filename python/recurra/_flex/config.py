"""A flex attention call, as its op takes it. The letters are those of _attention/config.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class FlexConfig(NamedTuple):
    program: str
    block_queries: int
    block_keys: int
    scale: float
    dropout_p: float


class Inputs(NamedTuple):
    """The op's tensors are these, and then the program's sources."""

    query: Tensor
    key: Tensor
    value: Tensor
    seed: Any  # of the dropout
    # A BlockMask's lists: (B or 1, H or 1, rows) and (B or 1, H or 1, rows, room). In a partial
    # block `mask_mod` applies. Without them, every query sees every key.
    kv_num_blocks: Any
    kv_indices: Any
    full_kv_num_blocks: Any
    full_kv_indices: Any

    @property
    def lists(self) -> list[tuple[Any, Any]]:
        """The partial blocks' counts and indices, and the full ones'."""
        return [
            (self.kv_num_blocks, self.kv_indices),
            (self.full_kv_num_blocks, self.full_kv_indices),
        ]


FIXED = len(Inputs._fields)


def split(tensors: Sequence[Any]) -> tuple[Inputs, Sequence[Tensor]]:
    return Inputs(*tensors[:FIXED]), tensors[FIXED:]
