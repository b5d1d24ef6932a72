"""Learned mixes of an encoder's layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra._mix.op import mix
from recurra._mix.validate import as_layers, check_count
from recurra.nn._tracing import FusedModule


def _norm(do_layer_norm: object) -> str:
    if isinstance(do_layer_norm, bool):
        return "batch" if do_layer_norm else "none"
    if do_layer_norm != "token":
        raise ValueError(f"do_layer_norm must be False, True or 'token', got {do_layer_norm!r}")
    return "token"


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(0, dtype=compute_dtype(logits.dtype))


class TransparentAttention(FusedModule):
    """Gives each of `num_outputs` decoder layers its own softmax mix of `num_sources` layers.

    This is the transparent attention of Bapna et al. (2018), where the sources are the embedding
    and every encoder layer. The logits `weight`, (num_sources, num_outputs), start at zero.

    Args:
        dropout: acts on the logits in training, before the softmax, so a dropped one is 0.
        do_layer_norm: as for `ScalarMix`.
    """

    def __init__(
        self,
        num_sources: int,
        num_outputs: int,
        dropout: float = 0.1,
        *,
        do_layer_norm: bool | str = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_integer("num_sources", num_sources, 1)
        checks.check_integer("num_outputs", num_outputs, 1)
        checks.check_probability("dropout", dropout)
        _norm(do_layer_norm)
        self.num_sources, self.num_outputs = num_sources, num_outputs
        self.dropout, self.do_layer_norm = float(dropout), do_layer_norm
        self.weight = nn.Parameter(
            torch.empty(num_sources, num_outputs, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def extra_repr(self) -> str:
        options = f"dropout={self.dropout}, do_layer_norm={self.do_layer_norm!r}"
        return f"{self.num_sources}, {self.num_outputs}, {options}"

    def layer_weights(self) -> Tensor:
        """The softmax without dropout: (num_sources, num_outputs)."""
        return _softmax(self.weight)

    def forward(
        self, layers: Sequence[Tensor] | Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Gives `num_outputs` tensors of the layers' shape. `mask` is as for `ScalarMix`."""
        sources = as_layers(layers)
        check_count(len(sources), self.num_sources, f"num_sources is {self.num_sources}")
        weights = _softmax(nn.functional.dropout(self.weight, self.dropout, self.training))
        return mix(sources, weights, _norm(self.do_layer_norm), mask, self)  # type: ignore[no-any-return]


class ScalarMix(FusedModule):
    """ELMo's mix, gamma * sum_k softmax(scalar_parameters)_k * tensors[k], with AllenNLP's keys.

    Args:
        do_layer_norm: True normalises each layer by one mean and variance over all its unmasked
            elements, as AllenNLP does. "token" normalises each position by itself.
        initial_scalar_parameters: the logits at the start; zeros by default.
        trainable: whether the logits and gamma want gradients.
    """

    def __init__(
        self,
        mixture_size: int,
        do_layer_norm: bool | str = False,
        initial_scalar_parameters: Sequence[float] | None = None,
        trainable: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_integer("mixture_size", mixture_size, 1)
        checks.check_flag("trainable", trainable)
        _norm(do_layer_norm)
        given = (
            [0.0] * mixture_size if initial_scalar_parameters is None else initial_scalar_parameters
        )
        try:
            self.initial_scalar_parameters = [float(number) for number in given]
        except (TypeError, ValueError):
            raise TypeError(f"initial_scalar_parameters must be numbers, got {given!r}") from None
        if (count := len(self.initial_scalar_parameters)) != mixture_size:
            raise ValueError(
                f"initial_scalar_parameters must hold {mixture_size} numbers, got {count}"
            )
        self.mixture_size, self.do_layer_norm = mixture_size, do_layer_norm

        def scalar() -> nn.Parameter:
            return nn.Parameter(torch.empty(1, device=device, dtype=dtype), trainable)

        self.scalar_parameters = nn.ParameterList(scalar() for _ in range(mixture_size))
        self.gamma = scalar()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for logit, start in zip(
            self.scalar_parameters, self.initial_scalar_parameters, strict=True
        ):
            nn.init.constant_(logit, start)
        nn.init.ones_(self.gamma)

    def extra_repr(self) -> str:
        return f"{self.mixture_size}, do_layer_norm={self.do_layer_norm!r}"

    def layer_weights(self) -> Tensor:
        """The softmax, without gamma: (mixture_size)."""
        return _softmax(torch.cat(list(self.scalar_parameters)))

    def forward(self, tensors: Sequence[Tensor] | Tensor, mask: Tensor | None = None) -> Tensor:
        """Gives one tensor of the layers' shape.

        Args:
            mask: bool or integer, a flag for each position; zero marks padding. Padding is left out
                of the statistics of do_layer_norm=True, and NaN or infinity in it counts as zero.
        """
        sources, size = as_layers(tensors, "tensors"), self.mixture_size
        check_count(len(sources), size, f"mixture_size is {size}", "tensors")
        weights = self.gamma * self.layer_weights()
        return mix(sources, weights, _norm(self.do_layer_norm), mask, self)  # type: ignore[no-any-return]
