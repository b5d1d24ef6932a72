"""Every operation that a fused cell may use, as a function of two (B, 6) tensors."""

import torch
from torch.nn import functional as F


class Surrogate(torch.autograd.Function):
    """With a keyword, a saved output, and a backward pass that works in place."""

    @staticmethod
    def forward(ctx, x, slope=2.0):
        y = (x * slope).tanh()
        ctx.save_for_backward(x, y)
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 1] = 0
        return grad * (1.5 - y) / ctx.slope, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        flags = x > y
        ctx.mark_non_differentiable(flags)
        return x + y, flags, (x * y)[:, :3]

    @staticmethod
    def backward(ctx, first, _, second):
        return first * ctx.saved_tensors[0].cos(), torch.cat([second, first[:, 3:]], 1)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.heaviside(x, x.new_ones(())) + x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


def pair(x, y):
    total, flags, half = Pair.apply(x, y)
    return total * flags + half.repeat(1, 2)


def without_grad(x, y):
    with torch.no_grad():
        scale = x[:, 1:4].sum(1, keepdim=True).cos()
    return scale * y + x.data


def in_place(x, y):
    total = x.new_zeros(x.shape)
    total[:, :2] = y[:, 4:]
    view = total[:, 1:5]
    total += x
    view.mul_(2)
    own = x * y
    own.add_(y, alpha=0.5).clamp_(max=1)
    return total + own


def positive(x):
    return x * x + 0.5


# Those of one argument, which are also tried at corners and extremes.
UNARY = {
    **{
        name: getattr(torch, name)
        for name in (
            *("neg", "abs", "floor", "ceil", "round", "trunc", "sign", "sqrt", "rsqrt", "square"),
            *("reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "sin"),
            *("cos", "tan", "sigmoid", "tanh"),
        )
    },
    **{
        name: getattr(F, name)
        for name in (
            *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu", "celu", "softplus", "gelu"),
            *("logsigmoid", "silu", "mish", "hardsigmoid", "hardswish", "hardshrink", "softshrink"),
            *("softsign", "tanhshrink"),
        )
    },
    **{f"power {p}": lambda x, p=p: x**p for p in (0, 1, 3, -2, 0.5, -0.5, 1.5, 7, -5)},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with beta": lambda x: F.softplus(x, 3, 4),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(1),
    "maximum with 0": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "minimum with 1": lambda x: torch.minimum(torch.ones_like(x), x),
    "isnan": lambda x: x.isnan() + 2 * x.isinf().to(x.dtype),
}
_NEED_POSITIVE = ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p", "power -2")
_NEED_POSITIVE += ("power 0.5", "power -0.5", "power 1.5", "power -5")


def _safe(name):
    inner = positive if name in _NEED_POSITIVE else lambda x: x
    return lambda x, y: UNARY[name](inner(x)) + y


# Even in float64, torch gives hardsigmoid a slope that is 1 / 6 rounded to float32.
OPERATIONS = {
    **{name: _safe(name) for name in UNARY if name != "hardsigmoid"},
    "arithmetic": lambda x, y: (2 - x) * y / positive(y) - 3 * x + 1 / positive(x),
    "alpha": lambda x, y: torch.add(x, y, alpha=2).sub(y, alpha=0.3) + torch.rsub(x, y, alpha=3),
    "addcmul": lambda x, y: x.addcmul(x, y, value=0.5).addcdiv(y, positive(x), value=-1),
    "lerp": lambda x, y: x.lerp(y, 0.3) + y.lerp(x, x.sigmoid()),
    "pow": lambda x, y: positive(x) ** y + 2**x,
    "maximum": lambda x, y: torch.max(x, y) - torch.minimum(x, 2 * y),
    "logaddexp": torch.logaddexp,
    "clamp to tensors": lambda x, y: x.clamp(y - 0.5, y + 0.5) + y.clamp(min=x),
    "comparisons": lambda x, y: x * (x < y) + y * (x >= 0) + (x <= y) * 0.5 + (y > 0.3).to(x),
    "equality": lambda x, y: x * (x.sign() == y.sign()) + y * (x.round() != 0),
    "logic": lambda x, y: x * ((x > 0) & ~(y > 0) | (x > y) ^ (y > 1)) + ((x > 0) + (y > 0)) * y,
    "bool": lambda x, y: x.relu().bool() * y + (x > 0).long().to(x.dtype),
    "where": lambda x, y: torch.where(x > y, x, 0.5) + y.where(y < 0, x),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 0.25),
    "glu": lambda x, y: F.glu(torch.cat([x, y], 1)),
    "column": lambda x, y: x * y[:, 2:3] + x[:, 4, None].exp(),
    "chunks": lambda x, y: torch.cat(x.chunk(3, -1)[::-1], 1) * y,
    "split": lambda x, y: torch.cat([x.split([1, 5], 1)[1], y[:, 3:4]], -1).sin(),
    "strides": lambda x, y: torch.stack([x[:, ::2], y[:, 1::2]], -1).flatten(1) * x,
    "flip": lambda x, y: x.flip(1) * y.roll(2, 1),
    "transposed": lambda x, y: x.view(-1, 2, 3).transpose(1, 2).reshape(-1, 6) * y,
    "batch last": lambda x, y: (x.t() * y.T.cos()).t(),
    "unbind": lambda x, y: (
        torch.stack(x.view(-1, 3, 2).unbind(1)[::-1]).permute(1, 0, 2).flatten(1) + y
    ),
    "outer": lambda x, y: (x[:, :2, None] * y[:, None, 3:]).flatten(1),
    "expand": lambda x, y: x[:, :3].repeat_interleave(2, 1) * y[:, :1].expand(-1, 6).clone(),
    "sum": lambda x, y: x * y.sum(-1, keepdim=True) + x.mean(1)[:, None],
    "grouped sum": lambda x, y: (x.view(-1, 2, 3) * y.view(-1, 2, 3).mean(1, keepdim=True)).flatten(
        1
    ),
    "variance": lambda x, y: x / (y.var(1, keepdim=True) + x.std(1, correction=0, keepdim=True)),
    "var_mean": lambda x, y: (
        torch.sub(*torch.var_mean(x, 1, keepdim=True)) * y + torch.std_mean(y, 1)[0][:, None]
    ),
    "normalize": lambda x, y: F.normalize(x) + F.normalize(y, p=1) + x.norm(dim=1, keepdim=True),
    "layer norm": lambda x, y: (
        F.layer_norm(x, [6]) + F.layer_norm(y.view(-1, 2, 3), [3]).flatten(1)
    ),
    "rms norm": lambda x, y: F.rms_norm(x, [6], eps=1e-3) * y,
    "group norm": lambda x, y: F.group_norm(x, 2) + y,
    "detach": lambda x, y: x.detach() * y + (x.round() - x).detach() + x,
    "no_grad": without_grad,
    "in place": in_place,
    "constants": lambda x, y: (
        x * torch.tensor([1, 2, 3, 4, 5, 6.0]) + y * torch.arange(6) + torch.full_like(x, 2)
    ),
    "function": lambda x, y: Surrogate.apply(x, 3.0) * y,
    "reversed gradient": lambda x, y: Reversed.apply(x) * x + y,
    "clipped gradient": lambda x, y: Once.apply(x) * y + (x > y).float(),
    "pad": lambda x, y: F.pad(x[:, 1:4], (2, 1), value=0.5) * y,
    "two results": pair,
}

# These also take the cell, whose parameters are `square`, `tall`, `blocks`, `small` and `vector`.
WEIGHTED = {
    "matmul": lambda m, x, y: x @ m.square + y,
    "linear of cat": lambda m, x, y: F.linear(torch.cat([x, y], 1), m.tall.t(), m.vector),
    "addmm": lambda m, x, y: torch.addmm(y, x, m.square.tril(), beta=0.5, alpha=2),
    "weight first": lambda m, x, y: (m.square @ x.T).T * y,
    "block diagonal": lambda m, x, y: (
        torch.einsum("bgi,gio->bog", x.view(-1, 2, 3), m.blocks).flatten(1) + y
    ),
    "bmm": lambda m, x, y: (
        torch.baddbmm(y.view(-1, 2, 3).transpose(0, 1), x.view(-1, 2, 3).transpose(0, 1), m.blocks)
        .transpose(0, 1)
        .flatten(1)
    ),
    "shared matrix": lambda m, x, y: (x.view(-1, 3, 2) @ m.small).flatten(1) * y,
    "matrix by vector": lambda m, x, y: (x @ m.vector)[:, None] * y,
    "affine norms": lambda m, x, y: (
        F.layer_norm(x, [6], m.vector, m.square[0]) + F.group_norm(y, 2, m.square[1], m.vector)
    ),
    "broadcast matmul": lambda m, x, y: (
        (x.view(-1, 2, 1, 3) @ m.blocks).flatten(1) + (m.square.detach() @ y[..., None])[..., 0]
    ),
    "batch norm": lambda m, x, y: (
        F.batch_norm(x, m.square[0].detach(), positive(m.vector.detach()), m.square[1], m.vector)
        * y
    ),
    "inverse": lambda m, x, y: x @ (m.square + 9 * torch.eye(6)).inverse()[[1, 0, 2, 5, 4, 3]] + y,
    "prelu": lambda m, x, y: F.prelu(x, m.vector) + y * F.softplus(m.small[0, 1]),
    "expanded parameter": lambda m, x, y: (
        torch.cat([x[:, :4], m.small[0].expand(y.shape[0], -1)], 1) * y
    ),
    "function of a weight": lambda m, x, y: x @ Surrogate.apply(m.square) + y,
}
