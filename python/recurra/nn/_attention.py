"""Attention of a decoder over an encoder's memory. All tensors are batch-first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from recurra._attention.call import attend
from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra.nn._memory import (
    Lengths,
    PreparedMemory,
    check_mask,
    check_rows,
    split_heads,
    without_padding,
)
from recurra.nn._tracing import FusedModule

Memory = Tensor | PreparedMemory


class _Attention(FusedModule):
    """Arguments and shapes. A subclass projects the keys, and calls `_attend`."""

    weight: Any  # of the additive score; None for a dot product
    num_heads = 1

    def __init__(self, dropout: float, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            checks.check_integer(name, size, 1)
        checks.check_probability("dropout", dropout)
        self.query_dim, self.key_dim = sizes["query_dim"], sizes["key_dim"]
        self.dropout = float(dropout)

    def _add_weight(self, width: int | None, **factory: Any) -> None:
        weight = None if width is None else nn.Parameter(torch.empty(width, **factory))
        self.register_parameter("weight", weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Of the score's own weight, as torch initialises a linear layer with one output."""
        if self.weight is not None:
            bound = (self.weight.numel() // self.num_heads) ** -0.5
            nn.init.uniform_(self.weight, -bound, bound)

    def _project_keys(self, memory: Tensor) -> Tensor:
        raise NotImplementedError

    def _split(self, tensor: Tensor) -> Tensor:
        heads = self.num_heads
        return tensor if heads == 1 else split_heads(tensor, heads)

    def prepare(
        self, memory: Tensor, lengths: Lengths = None, *, mask: Tensor | None = None
    ) -> PreparedMemory:
        """Projects the keys once, for all the steps of a decoder.

        Args:
            memory: (B, K, key_dim).
            lengths: (B) integers. Later positions are padding.
            mask: (B, K) bool, for padding elsewhere. True means attend.
        """
        check_rows("memory", memory, "key_dim", self.key_dim, 3)
        memory, checked = without_padding(memory, lengths, mask)
        keys = self._split(self._project_keys(memory))
        return PreparedMemory(keys, self._split(memory), checked, mask)

    def _resolve(
        self, query: Tensor, memory: Memory, lengths: Lengths, mask: Tensor | None, *ranks: int
    ) -> tuple[PreparedMemory, Tensor | None]:
        """Checks a call. Gives the prepared memory, and the whole mask as (B, 1 or Q, K)."""
        check_rows("query", query, "query_dim", self.query_dim, *ranks)
        prepared = isinstance(memory, PreparedMemory)
        values: Any = memory[1] if prepared else memory
        if not prepared:
            check_rows("memory", values, "key_dim", self.key_dim, 3)
        elif lengths is not None:
            raise ValueError("lengths must be None with a prepared memory, which has its own")
        batch, keys = values.shape[0], values.shape[-2]
        if query.shape[0] != batch:
            raise RuntimeError(
                f"query {list(query.shape)} and memory {list(values.shape)} differ in batch"
            )
        if mask is not None:
            check_mask(mask, values, (batch, keys), (*query.shape[:-1], keys))
            mask = mask if mask.dim() == 3 else mask[:, None]
        if not isinstance(memory, PreparedMemory):
            return self.prepare(memory, lengths, mask=None if mask is None else mask.any(1)), mask
        if memory.mask is not None:
            mask = memory.mask[:, None] if mask is None else mask & memory.mask[:, None]
        return memory, mask

    def _attend(
        self,
        query: Tensor,
        memory: PreparedMemory,
        mask: Tensor | None,
        need_weights: bool,
        **local: Any,
    ) -> tuple[Tensor, Any]:
        """`query` is projected."""
        step, weight = query.dim() == 2, self.weight
        if step:
            query = query.unsqueeze(1)
        if self.num_heads > 1:
            query, weight = self._split(query), weight.view(self.num_heads, -1)
            mask = None if mask is None else mask[:, None]
        context, weights = attend(
            *(query, memory.keys, memory.values, weight, 1.0, mask, memory.lengths),
            dropout_p=self.dropout if self.training else 0.0,
            need_weights=need_weights,
            owner=self,
            **local,
        )
        if self.num_heads > 1:
            context = context.transpose(1, 2).flatten(2)
        if step:
            return context.squeeze(1), None if weights is None else weights.squeeze(-2)
        return context, weights


class AdditiveAttention(_Attention):
    """Bahdanau's attention: score = weight . tanh(query_proj(query) + key_proj(memory)).

    With several heads, each has its own slice of `attn_dim`, and averages its own slice of the
    memory. So the context is always `key_dim` wide.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attn_dim: int,
        num_heads: int = 1,
        *,
        dropout: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            dropout, query_dim=query_dim, key_dim=key_dim, attn_dim=attn_dim, num_heads=num_heads
        )
        for name, size in (("attn_dim", attn_dim), ("key_dim", key_dim)):
            if size % num_heads:
                raise ValueError(f"{name} = {size} must be divisible by num_heads = {num_heads}")
        self.attn_dim, self.num_heads = attn_dim, num_heads
        self.query_proj = nn.Linear(query_dim, attn_dim, False, device, dtype)
        self.key_proj = nn.Linear(key_dim, attn_dim, True, device, dtype)
        self._add_weight(attn_dim, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, dropout={self.dropout}"

    def _project_keys(self, memory: Tensor) -> Tensor:
        return self.key_proj(memory)  # type: ignore[no-any-return]

    def forward(
        self,
        query: Tensor,
        memory: Memory,
        lengths: Lengths = None,
        *,
        mask: Tensor | None = None,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives the context, (B, [Q,] key_dim), and the weights, (B, [heads,] [Q,] K).

        Args:
            query: (B, Q, query_dim), or (B, query_dim) for one step.
            memory: (B, K, key_dim), or what `prepare` made of it.
            lengths: as for `prepare`, if the memory is not prepared.
            mask: bool, (B, K) or (B, Q, K). True means attend.
        """
        prepared, mask = self._resolve(query, memory, lengths, mask, 2, 3)
        return self._attend(self.query_proj(query), prepared, mask, need_weights)


class LuongAttention(_Attention):
    """Luong's attention, with unscaled scores.

    Args:
        score: "dot", query . memory; "general", query . key_proj(memory); or "concat",
            weight . tanh(query_proj(query) + key_proj(memory)).
        local: None attends to the whole memory. "monotonic" attends within `window` of the query's
            position. "predictive" attends within `window` of
            p = length * sigmoid(center_out(tanh(center_proj(query)))), under a Gaussian around p.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        score: str = "dot",
        local: str | None = None,
        window: int = 10,
        *,
        dropout: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout, query_dim=query_dim, key_dim=key_dim)
        if score not in ("dot", "general", "concat"):
            raise ValueError(f"score must be 'dot', 'general' or 'concat', got {score!r}")
        if local not in (None, "monotonic", "predictive"):
            raise ValueError(f"local must be None, 'monotonic' or 'predictive', got {local!r}")
        checks.check_integer("window", window, int(local == "predictive"))
        if score == "dot" and query_dim != key_dim:
            raise ValueError(
                f"score='dot' needs query_dim = key_dim, got {query_dim} and {key_dim}; "
                "use score='general'"
            )
        self.score, self.local, self.window = score, local, window
        if score == "concat":
            self.query_proj = nn.Linear(query_dim, query_dim, False, device, dtype)
        if score != "dot":
            self.key_proj = nn.Linear(key_dim, query_dim, False, device, dtype)
        if local == "predictive":
            self.center_proj = nn.Linear(query_dim, query_dim, False, device, dtype)
            self.center_out = nn.Linear(query_dim, 1, False, device, dtype)
        self._add_weight(query_dim if score == "concat" else None, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        local = f", local={self.local!r}, window={self.window}" if self.local else ""
        return f"score={self.score!r}{local}, dropout={self.dropout}"

    def _project_keys(self, memory: Tensor) -> Tensor:
        return memory if self.score == "dot" else self.key_proj(memory)

    def _centers(self, query: Tensor, memory: PreparedMemory, mask: Tensor | None) -> Tensor:
        logits = self.center_out(self.center_proj(query).tanh()).flatten(1)
        share = logits.to(compute_dtype(logits.dtype)).sigmoid()  # 16 bits cannot count far
        keys = memory.keys.shape[1]
        if mask is None:
            length = keys if memory.lengths is None else memory.lengths[:, None]
        else:  # for each query, the memory ends with the last position that it may attend to
            ends = torch.arange(1, keys + 1, device=mask.device) * mask
            if memory.lengths is not None:
                ends = ends * (ends <= memory.lengths[:, None, None])
            length = ends.amax(2) if keys else 0
        return share * length  # type: ignore[no-any-return]

    def forward(
        self,
        query: Tensor,
        memory: Memory,
        lengths: Lengths = None,
        *,
        mask: Tensor | None = None,
        need_weights: bool = True,
        position: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As `AdditiveAttention.forward`.

        Args:
            position: that of the first query, for local="monotonic". A single step must give it.
        """
        prepared, mask = self._resolve(query, memory, lengths, mask, 2, 3)
        local: dict[str, Any] = {}
        if self.local == "monotonic":
            if position is None and query.dim() == 2:
                raise ValueError("position is needed for a single step of local='monotonic'")
            local = {"window": self.window, "offset": 0 if position is None else position}
        elif self.local == "predictive":
            local = {"window": self.window, "centers": self._centers(query, prepared, mask)}
        if self.score == "concat":
            query = self.query_proj(query)
        return self._attend(query, prepared, mask, need_weights, **local)


class LocationSensitiveAttention(_Attention):
    """Tacotron 2's attention, which sees where it has attended. It takes one step at a time.

    score = weight . tanh(query_proj(query) + key_proj(memory) + location_proj(features)), where
    the features are `location_conv` of the previous weights and of the sum of all so far.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attn_dim: int = 128,
        num_filters: int = 32,
        kernel_size: int = 31,
        *,
        dropout: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = {"attn_dim": attn_dim, "num_filters": num_filters, "kernel_size": kernel_size}
        super().__init__(dropout, query_dim=query_dim, key_dim=key_dim, **sizes)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        self.attn_dim = attn_dim
        self.query_proj = nn.Linear(query_dim, attn_dim, False, device, dtype)
        self.key_proj = nn.Linear(key_dim, attn_dim, False, device, dtype)
        self.location_conv = nn.Conv1d(
            2, num_filters, kernel_size, 1, kernel_size // 2, bias=False, device=device, dtype=dtype
        )
        self.location_proj = nn.Linear(num_filters, attn_dim, False, device, dtype)
        self._add_weight(attn_dim, device=device, dtype=dtype)

    def _project_keys(self, memory: Tensor) -> Tensor:
        return self.key_proj(memory)  # type: ignore[no-any-return]

    def forward(
        self,
        query: Tensor,
        memory: Memory,
        lengths: Lengths = None,
        *,
        mask: Tensor | None = None,
        history: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the context, (B, key_dim), the weights, (B, K), and the history for the next step.

        Args:
            query: (B, query_dim). The next three arguments are those of `AdditiveAttention`.
            history: (B, 2, K), the previous weights and the sum of all so far. None at the start.
        """
        prepared, mask = self._resolve(query, memory, lengths, mask, 2)
        batch, keys, _ = prepared.keys.shape
        dtype = prepared.keys.dtype
        if history is None:  # in 16 bits the sum would stop growing
            history = prepared.keys.new_zeros(batch, 2, keys, dtype=compute_dtype(dtype))
        checks.check_tensor("history", history)
        if history.shape != (batch, 2, keys):
            raise RuntimeError(
                f"history must have shape {[batch, 2, keys]}, got {list(history.shape)}"
            )
        if keys:  # a convolution needs some
            features = self.location_conv(history.to(dtype))
            located = prepared.keys + self.location_proj(features.transpose(1, 2))
            prepared = PreparedMemory(located, *prepared[1:])
        context, weights = self._attend(self.query_proj(query), prepared, mask, True)
        return context, weights, torch.stack([weights, history[:, 1] + weights], 1)
