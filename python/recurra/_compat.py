"""Every private name of torch's that recurra uses. tests/core/test_compat.py tries each.

Most have no public form. The others' public wrappers would add a tenth to a small step.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from operator import attrgetter, is_
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
are_transforms_active = torch._C._are_functorch_transforms_active
backward_pass_id = torch._C._current_graph_task_id
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
below_autograd = torch._C._AutoDispatchBelowAutograd
check_multihead_shapes = torch.nn.functional._mha_shape_check  # type: ignore[attr-defined]
disable_autocast = torch._C._DisableAutocast
disable_subclasses = torch._C.DisableTorchFunctionSubclass
disable_dynamo: Any = torch._disable_dynamo  # type: ignore[attr-defined]
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
encoder_layer_op = torch._transformer_encoder_layer_fwd
fp32_precision = torch._C._get_fp32_precision_getter
function_apply_code = torch.autograd.Function.apply.__code__
has_amx = torch.cpu._is_amx_tile_supported
has_avx512_bfloat16 = torch.cpu._is_avx512_bf16_supported
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
is_profiling: Callable[[], bool] = partial(getattr, profiler, "_is_profiler_enabled")
optional_tensor_type = torch._C.OptionalType.ofTensor
parameters_of: Callable[[torch.nn.Module], Any] = attrgetter("_parameters")
profiler_event = torch._C._profiler._RecordFunctionFast
variable_functions: Any = torch._VF  # where torch's recurrent modules look their ops up
version_of: Callable[[Tensor], int] = attrgetter("_version")
will_run = torch._C._will_engine_execute_node

# A module's parameters; a recurrent layer's weights, and their names.
MODULE_TABLES = ("_parameters", "_flat_weights", "_flat_weights_names")


def is_pre_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_counting_flops() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(dispatch_mode_count()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def is_lowering_to_core_aten() -> bool:
    """Whether an exported program's `run_decompositions` is tracing, with a table like its default.
    No table can be given an entry for one of recurra's ops without Inductor's getting it too."""
    if not torch.compiler.is_exporting() or is_pre_dispatch():
        return False
    tracing: Any = sys.modules.get("torch.fx.experimental.proxy_tensor")
    older = getattr(tracing, "CURRENT_DECOMPOSITION_TABLE", ())  # torch 2.11
    table = getattr(tracing and tracing.get_proxy_mode(), "decomposition_table", older)
    return torch.ops.aten.t.default in table


def has_expanded_weight(weights: Iterable[object]) -> bool:
    """The stand-ins of `call_for_per_sample_grads`."""
    found = sys.modules.get("torch.nn.utils._expanded_weights")
    return found is not None and any(isinstance(w, found.ExpandedWeight) for w in weights)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's efficient zeros have no memory."""
    return tensor._is_zerotensor()


def native_library() -> ctypes.CDLL:
    """A symbol is also looked for in all that it links: libtorch, and cuBLAS if torch has it."""
    return ctypes.CDLL(torch._C.__file__)


def tensor_makers(dtypes: Iterable[torch.dtype]) -> tuple[tuple[int, ...], int, int, int]:
    """From torch's C interface, the dtypes' codes, and the addresses of the functions that make and
    release a tensor's handle, and wrap it for Python. Zeros if one is gone."""
    names = [str(dtype).replace("torch.", "aoti_torch_dtype_") for dtype in dtypes]
    library = native_library()
    try:
        functions = (
            library.aoti_torch_empty_strided,
            library.aoti_torch_delete_tensor_object,
            library._Z16THPVariable_WrapRKN2at10TensorBaseE,
        )
        make, release, wrap = (ctypes.cast(own, ctypes.c_void_p).value or 0 for own in functions)
        return tuple(library[name]() for name in names), make, release, wrap
    except AttributeError:
        return (0,) * len(names), 0, 0, 0


def storage_users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def run_first(node: Any) -> None:
    """Once it is ready, only a leaf's accumulation comes before it in a backward pass."""
    node._set_sequence_nr(2**63 - 1)


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, without its search for torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def wrap_call(overload: Any, wrapper: Callable[..., Any]) -> None:
    """Python's calls of one of recurra's own ops become `wrapper(the original, ...)`. Its hash
    changes, so it must be new."""
    overload._op = update_wrapper(partial(wrapper, overload._op), overload._op)


def call_composite(overload: Any, *arguments: Any) -> Any:
    """Runs an op as torch would if nothing else were registered for it."""
    keys = torch._C.DispatchKey
    if torch._C._dispatch_tls_is_dispatch_key_included(keys.PythonDispatcher):
        return overload.decompose(*arguments)  # a compiler may have a form of its own
    return overload._op_dk(keys.CompositeImplicitAutograd, *arguments)


def keys_below_backend_select(keys: Any) -> tuple[Any, bool]:
    """Those that a call has yet to pass, and whether they are a dense CPU or CUDA tensor's."""
    named = torch._C.DispatchKey
    below = keys & torch._C._dispatch_keyset_full_after(named.BackendSelect)
    return below, below.highestPriorityTypeId() in (named.CPU, named.CUDA)


def destroy_library(library: torch.library.Library, overloads: Iterable[Any]) -> None:
    """The compilers' dispatcher remembers which keys of those ops have a kernel."""
    library._destroy()
    for overload in overloads:
        overload._dispatch_cache.clear()


def stand_for_op(function: Callable[..., Any], name: str) -> None:
    """TorchScript compiles a call of the function as that op."""
    torch.jit._builtins._register_builtin(function, name)


def skip_frames(function: Callable[..., Any], callees: bool = True) -> None:
    """After a graph break, Dynamo does not compile the function. Unlike `disable_dynamo`, this does
    not load Dynamo, and costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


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
    if not is_dynamo_compiling() and all(map(is_, registered, module._flat_weights)):
        return module._flat_weights
    module._update_flat_weights()
    weights = module._flat_weights
    if not is_dynamo_compiling() and (computed := getattr(module, "parametrizations", None)):
        # A tensor with a history cannot be copied. torch takes its stand-in for a replaced weight.
        module._flat_weights = list(weights)
        for index, name in enumerate(module._flat_weights_names):
            if name in computed and weights[index].grad_fn:  # type: ignore[union-attr]
                module._flat_weights[index] = stand_in = weights[index].detach()  # type: ignore[union-attr]
                module._flat_weight_refs[index] = weakref.ref(stand_in)
    return weights


def cell_weights(cell: torch.nn.RNNCellBase) -> list[Any]:
    """Module.__getattr__ takes half a microsecond for each."""
    own = cell._parameters
    try:
        return [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
    except KeyError:  # parametrized, pruned or replaced by a plain tensor
        return [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]


@contextmanager
def offer_calls(kind: Any, attempt: Callable[..., Any]) -> Iterator[None]:
    """A call of one of torch's recurrent modules that would only run `forward(input, hx)`, without
    gradients, goes first to `attempt(module, input, hx)`, which may give None."""
    forward, shared = kind.forward, torch.nn.modules.module

    def call(module: Any, *given: Any, **named: Any) -> Any:
        if not (is_dynamo_compiling() or torch.is_grad_enabled() or named) and len(given) == 2:
            own = vars(module)
            if (type(module) is kind and kind.forward is forward) and not (
                own["_forward_hooks"]
                or own["_forward_pre_hooks"]
                or shared._global_forward_hooks
                or shared._global_forward_pre_hooks
                or "forward" in own
                or (found := attempt(module, *given)) is None
            ):
                return found
        return torch.nn.Module._call_impl(module, *given, **named)

    is_torchs = getattr(forward, "__globals__", None) is vars(torch.nn.modules.rnn)
    if not is_torchs or "_call_impl" in vars(kind):
        yield  # something else has changed the class
        return
    skip_frames(call, callees=False)
    kind._call_impl = call
    try:
        yield
    finally:
        del kind._call_impl


def registered_parameter(module: torch.nn.Module, name: str) -> Tensor | None:
    """None for a parametrized one, which is not computed."""
    return module._parameters.get(name)


class WithOwnState(torch.nn.Module):
    """A module with more state than its parameters and buffers."""

    def _own_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Comes before `to` and its kin convert any parameter."""
        raise NotImplementedError

    def _own_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _own_load(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> None:
        """Pops its entries."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], *rest: Any, **named: Any) -> Any:
        self._own_move(fn)
        return super()._apply(fn, *rest, **named)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._own_state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self._own_load(state := dict(state), prefix, rest[2], rest[4])
        super()._load_from_state_dict(state, prefix, *rest)


class WithoutFlatWeights(torch.nn.Module):
    """A recurrent layer that makes torch's list of its weights on demand, and keeps none."""

    def _drop_flat_weights(self) -> list[str]:
        """Gives their names."""
        for name in ("_flat_weights", "_flat_weight_refs"):
            vars(self).pop(name, None)
        return list(vars(self)["_flat_weights_names"])

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in vars(self)["_flat_weights_names"]]

    def flatten_parameters(self) -> None:
        pass

    _init_flat_weights = _update_flat_weights = flatten_parameters


def bake_weights(module: torch.nn.Module) -> None:
    """What pruning, a weight norm or a parametrization computes becomes a plain parameter."""
    from torch.nn.utils import parametrize, prune
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, hook._tensor_name)
        elif isinstance(hook, WeightNorm):
            torch.nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            torch.nn.utils.remove_spectral_norm(module, hook.name)
    if parametrize.is_parametrized(module):
        # torch's own removal edits the class, which a copy shares with its original.
        values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            module._parameters[name] = torch.nn.Parameter(value.detach(), False)


def intercept_fx(kind: Any, traced: Callable[..., Any]) -> None:
    """While torch.fx traces, a call of such a module becomes `traced(module, the usual call, ...)`,
    ahead of any hook. A method, unlike a property, would take Dynamo off its short cut."""
    base: Any = torch.nn.Module
    shared = torch.nn.modules.module
    torchs = base._call_impl if base._call_impl.__module__ == shared.__name__ else None

    def call_impl(module: Any) -> Any:
        if is_dynamo_compiling():
            return partial(base._call_impl, module)
        if base.__call__ is not base._wrapped_call_impl:
            return partial(traced, module, MethodType(base._call_impl, module))
        own = module.__dict__
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or shared._global_forward_hooks
            or shared._global_forward_pre_hooks
            or shared._global_backward_hooks
            or shared._global_backward_pre_hooks
            or base._call_impl is not torchs
            or is_jit_tracing()
        ):
            return MethodType(base._call_impl, module)
        return module.forward  # all that torch's would call

    skip_frames(call_impl, callees=False)
    kind._call_impl = property(call_impl)


def buffers_of(module: torch.nn.Module) -> Any:
    """The table itself, which unlike `named_buffers` has those that are None."""
    return module._buffers


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_joint_projection(module: torch.nn.MultiheadAttention) -> bool:
    return bool(module._qkv_same_embed_dim)


class DispatchMode(TorchDispatchMode):
    """One that does not load Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def storage_identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def written_arguments(overload: Any, args: Any, keywords: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an op changes in place."""
    declared = overload._schema.arguments
    given = dict(zip((own.name for own in declared), args, strict=False)) | keywords
    written = (
        given.get(own.name) for own in declared if own.alias_info and own.alias_info.is_write
    )
    return [
        t for own in written for t in (own if isinstance(own, list) else [own]) if t is not None
    ]


_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}


def module_internals(module: torch.nn.Module) -> tuple[tuple[Any, ...], frozenset[str]]:
    """Its parameters, buffers and modules by name; and the attributes that every module has."""
    return (module._parameters, module._buffers, module._modules), _MODULE_INTERNALS


def unfusable_module(module: torch.nn.Module) -> str:
    """What it has that a trace of its calls would miss or spoil; empty if nothing."""
    shared = torch.nn.modules.module
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    hooks = hooks or module._backward_pre_hooks or shared._global_forward_hooks
    hooks = hooks or shared._global_forward_pre_hooks or shared._global_backward_hooks
    if hooks := hooks or shared._global_backward_pre_hooks:
        hook = next(iter(hooks.values()))
        code = getattr(hook, "__code__", None)
        line = f"at {code.co_filename}:{code.co_firstlineno}" if code else type(hook).__name__
        return f"has a hook ({line})"
    if isinstance(module, torch.jit.ScriptModule):
        return "is a TorchScript module"
    cached = torch.nn.utils.parametrize._cache_enabled and "parametrizations" in module._modules
    return "is parametrized, inside parametrize.cached()" if cached else ""


def constant_to_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without loading Dynamo."""
    function._dynamo_marked_constant = True
    return function


def add_dynamo_guard(holds: Callable[[], bool], name: str) -> None:
    """For a function that Dynamo calls as it traces. The graph is reused only while `holds()`."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def build(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [name], None)

    if torch._guards.TracingContext.try_get():  # after a graph break, Python itself calls it
        install_guard(GlobalStateSource().make_guard(build))
