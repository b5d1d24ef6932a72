"""TransformerEncoderLayer's fused op, for calls with a mask.

In inference torch's layer does not call its attention module, but runs one op on the weights. That
op takes any number in a float mask for "excluded", and gives NaN to a query without keys. The layer
gets its mask from the module, though, and a tensor subclass can take over any op that it meets.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra._attention.projected import attend_to_itself
from recurra._compat import disable_subclasses, encoder_layer_op
from recurra._core.autocast import autocast_dtype, cast

_PADDING_ONLY = 1  # a mask_type; the mask is then (B, K), and otherwise (B, heads, Q, K)


class EncoderMask(Tensor):
    """To any other function it is the plain mask."""

    owner: object = None

    @classmethod
    def of(cls, mask: Tensor, owner: object) -> Tensor:
        marked = mask.as_subclass(cls)
        if not torch.compiler.is_compiling():
            marked.owner = owner
        return marked

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        with disable_subclasses():
            if function is not encoder_layer_op or named or len(arguments) != 20:
                return function(*arguments, **(named or {}))
            *layer, mask, kind = arguments
            owner = None if torch.compiler.is_compiling() else mask.owner
            plain = mask.as_subclass(Tensor)
        return _encoder_layer(
            owner, plain[:, None, None] if kind == _PADDING_ONLY else plain, *layer
        )


def _encoder_layer(
    owner: object, mask: Tensor, x: Tensor, size: int, heads: int, *rest: Any
) -> Tensor:
    """Takes the op's arguments."""
    in_proj, out_proj, (gelu, norm_first, eps) = rest[:2], rest[2:4], rest[4:7]
    norm1, norm2, linear1, linear2 = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    allowed, bias = (~mask, None) if mask.dtype == torch.bool else (None, mask)

    def attention(x: Tensor) -> Tensor:
        how = (allowed, bias, False, 0.0, False, True, owner)
        context, _ = attend_to_itself(functional.linear(x, *in_proj), heads, True, *how)
        return functional.linear(context, *out_proj)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *linear1)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu_(), *linear2)

    x = cast(x, autocast_dtype(x)).contiguous()  # the op's result is so
    for block, (gain, shift) in ((attention, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + block(torch.layer_norm(x, (size,), gain, shift, eps))
        else:
            x = torch.layer_norm(x + block(x), (size,), gain, shift, eps)
    return x
