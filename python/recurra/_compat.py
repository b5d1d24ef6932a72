"""Every private name of torch's that recurra uses. tests/core/test_compat.py tries each.

Most have no public form. The others' public wrappers would add a tenth to a small step.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial, update_wrapper
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

are_transforms_active = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd
check_multihead_shapes = torch.nn.functional._mha_shape_check  # type: ignore[attr-defined]
disable_autocast = torch._C._DisableAutocast
disable_dynamo: Any = torch._disable_dynamo  # type: ignore[attr-defined]
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
fp32_precision = torch._C._get_fp32_precision_getter
has_avx512_bfloat16 = torch.cpu._is_avx512_bf16_supported
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
is_profiling: Callable[[], bool] = partial(getattr, profiler, "_is_profiler_enabled")
optional_tensor_type = torch._C.OptionalType.ofTensor
profiler_event = torch._C._profiler._RecordFunctionFast


def is_pre_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's efficient zeros have no memory."""
    return tensor._is_zerotensor()


def native_library() -> ctypes.CDLL:
    """A symbol is also looked for in all that it links: libtorch, and cuBLAS if torch has it."""
    return ctypes.CDLL(torch._C.__file__)


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, without its search for torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def wrap_call(overload: Any, wrapper: Callable[..., Any]) -> None:
    """Python's calls of one of recurra's own ops become `wrapper(the original, ...)`. Its hash
    changes, so it must be new."""
    overload._op = update_wrapper(partial(wrapper, overload._op), overload._op)


# A build without CUDA lacks the next five, so they are looked up when they are called.


def cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def cuda_device() -> int:
    return torch._C._cuda_getDevice()


def cublas_handle() -> int:
    return torch._C._cuda_getCurrentBlasHandle()


def exchange_cuda_device(device: int) -> int:
    return torch.cuda._exchange_device(device)


def restore_cuda_device(device: int) -> None:
    """Creates no context on it."""
    torch.cuda._maybe_exchange_device(device)


def layer_weights(module: torch.nn.RNNBase) -> list[Any]:
    """torch's own search for replaced weights takes microseconds; usually none has been."""
    registered = map(module._parameters.get, module._flat_weights_names)
    if is_dynamo_compiling() or not all(map(is_, registered, module._flat_weights)):
        module._update_flat_weights()
    return module._flat_weights


def cell_weights(cell: torch.nn.RNNCellBase) -> list[Any]:
    """Module.__getattr__ takes half a microsecond for each."""
    own = cell._parameters
    try:
        return [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
    except KeyError:  # parametrized, pruned or replaced by a plain tensor
        return [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]


def registered_parameter(module: torch.nn.Module, name: str) -> Tensor | None:
    """None for a parametrized one, which is not computed."""
    return module._parameters.get(name)


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_joint_projection(module: torch.nn.MultiheadAttention) -> bool:
    return bool(module._qkv_same_embed_dim)
