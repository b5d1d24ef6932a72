"""The options that the recurrent layers and cells have and torch's lack.

`convert` changes the class of a live module and runs no constructor, and a plain module's pickle
holds no more than torch's attributes. So each attribute here has its default on the class.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from recurra._recurrence.config import CELLS, NORM_NAMES, PLAIN, CellOptions, norm_count
from recurra._recurrence.options import CellKeywords, MaskRequest, as_options, draw_flags
from recurra.nn._tracing import DropIn, warn_of_quantization

DEFAULTS = CellKeywords()


class WithOptions(DropIn):
    cell_clip: float | None = None
    proj_clip: float | None = None
    layer_norm: str | None = None
    layer_norm_eps: float = 1e-5
    output_tanh: bool = True
    zoneout: float = 0.0
    recurrent_dropout: float = 0.0
    _draw: ClassVar[Any] = staticmethod(draw_flags)
    # Whether an option has ever been set. A single step cannot afford to look at each.
    _has_options = False

    hidden_size: int

    def __setattr__(self, name: str, value: Any) -> None:
        if name in CellKeywords._fields:
            vars(self)["_has_options"] = True
        elif name == "qconfig":
            warn_of_quantization(self)
        super().__setattr__(name, value)

    def _suffixes(self) -> list[str]:
        """Of the weights' names: one for each layer and direction."""
        raise NotImplementedError

    def _settings(self) -> CellKeywords:
        return CellKeywords(
            self.cell_clip,
            self.proj_clip,
            self.layer_norm,
            self.layer_norm_eps,
            self.output_tanh,
            self.zoneout,
            self.recurrent_dropout,
        )

    def _changed(self) -> dict[str, Any]:
        given = zip(CellKeywords._fields, self._settings(), DEFAULTS, strict=True)
        return {name: value for name, value, default in given if value != default}

    def _norm_names(self, kind: int, norm: int) -> Iterator[str]:
        return (
            name + end for end in self._suffixes() for name in NORM_NAMES[: norm_count(kind, norm)]
        )

    def _set_up(self, kind: int, settings: CellKeywords) -> None:
        """The end of a constructor."""
        options = as_options(kind, getattr(self, "proj_size", 0), settings)
        for name, value, default in zip(CellKeywords._fields, settings, DEFAULTS, strict=True):
            if value != default:
                setattr(self, name, value)
        like = next(self.parameters())
        for name in self._norm_names(kind, options.norm):
            size = self.hidden_size * (1 if name.startswith("cell") else CELLS[kind].gates)
            self.register_parameter(name, torch.nn.Parameter(like.new_empty(size)))
        self._reset_norms()

    def _reset_norms(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name.startswith(NORM_NAMES):
                torch.nn.init.constant_(parameter, float("weight" in name))

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._reset_norms()

    def extra_repr(self) -> str:
        changed = (f", {name}={value!r}" for name, value in self._changed().items())
        return super().extra_repr() + "".join(changed)

    def _asked(
        self, kind: int, lengths: Any, reset: Any
    ) -> tuple[CellOptions, list[Tensor], MaskRequest]:
        """For one call: the options, the norms' weights and the request."""
        if not self._has_options:
            return PLAIN, [], MaskRequest(lengths, reset)
        options = as_options(kind, getattr(self, "proj_size", 0), self._settings())
        norms: list[Any] = [
            getattr(self, name, None) for name in self._norm_names(kind, options.norm)
        ]
        if any(weight is None for weight in norms):
            raise ValueError("layer_norm has parameters, so it must be given to the constructor")
        random = (self.zoneout, self.recurrent_dropout) if self.training else (0.0, 0.0)
        return options, norms, MaskRequest(lengths, reset, *random, self._draw)
