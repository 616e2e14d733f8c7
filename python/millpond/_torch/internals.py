"""Every private name of torch that millpond uses. Importing this fails clearly on a torch that lacks one."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

OLDEST_TORCH = (2, 10)
TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

try:
    if TORCH_VERSION < OLDEST_TORCH:
        raise AttributeError("it is too old")
    from torch._functorch.utils import enable_single_level_autograd_function as enable_single_level_autograd_function
    from torch._subclasses.fake_tensor import FakeTensor as _FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor as _FunctionalTensor
    from torch.autograd.function import _SingleLevelFunction
    from torch.nn.modules.module import _has_any_global_hook
    from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map_only as tree_map_only

    _Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
    _keys_of = torch._C._dispatch_keys  # type: ignore[attr-defined]
    _is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    _active_modes = torch._C._len_torch_dispatch_stack
    _is_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
    _func_is_active = torch._C._are_functorch_transforms_active
    _saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _current_compile_id = torch._guards.CompileContext.current_compile_id
    _after_autograd = torch._C._after_autograd_keyset  # type: ignore[attr-defined]
    _traced_operators: Callable[[], Iterable[torch._ops.OpOverload]] = torch._ops.get_cached_ops
    destroy: Callable[[torch.library.Library], None] = torch.library.Library._destroy
    below_autograd = torch._C._AutoDispatchBelowAutograd
    set_forward_mode_enabled = forward_ad._set_fwd_grad_enabled
    is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
    compiled_autograd_key = torch.autograd.Function._compiled_autograd_key
    USES_CXX11_ABI: bool = torch._C._GLIBCXX_USE_CXX11_ABI
    _ = forward_ad._current_level, torch.library.get_kernel, Tensor.__dlpack_c_exchange_api__
except (AttributeError, ImportError) as missing:
    raise RuntimeError(
        f"millpond needs torch 2.10 or later, and cannot use torch {torch.__version__}: {missing}"
    ) from None

KeySet: TypeAlias = torch._C.DispatchKeySet
Operator: TypeAlias = torch._ops.OpOverload
Packet: TypeAlias = torch._ops.OpOverloadPacket
SingleLevelFunction = _SingleLevelFunction
without_modes = _disable_current_modes


def _ordinary_keys() -> int:
    names = [kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA", "MPS")]
    keys = _KeySet(_Key.ADInplaceOrView) | _KeySet(_Key.BackendSelect)
    for name in names:
        keys = keys | _KeySet(getattr(_Key, name))
    return int(keys.raw_repr())


_SPECIAL_KEYS = ~_ordinary_keys()
_AUTOGRAD = _Key.AutogradFunctionality


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def transforms_are_active() -> bool:
    """Whether torch.func or forward mode may want a derivative that `requires_grad` does not show."""
    return _func_is_active() or forward_mode_is_active()


def is_below_autograd() -> bool:
    return bool(_is_excluded(_AUTOGRAD))


def redispatch_below_autograd(operator: Operator, keys: KeySet, args: Iterable[object]) -> object:
    with below_autograd():
        return operator.redispatch(keys & _after_autograd, *args)


def are_real(*tensors: Tensor | None) -> bool:
    """Whether these tensors are their memory and no more, and no tracer or transform is at work."""
    if torch.compiler.is_compiling() or _is_tracing() or _func_is_active():
        return False
    if forward_mode_is_active() and not is_below_autograd():
        return False
    return not any(tensor is not None and _keys_of(tensor).raw_repr() & _SPECIAL_KEYS for tensor in tensors)


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether, besides, no dispatch mode is watching operators."""
    return are_real(*tensors) and not _active_modes()


def can_be_read(*tensors: Tensor | None) -> bool:
    """Whether these are real, and no dispatch mode is recording a graph that should not hold their values."""
    return are_real(*tensors) and not any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def outlives_the_call(tensor: Tensor) -> bool:
    """Whether results made from it now are real, and may be kept for later calls."""
    return can_be_read(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_saving_a_program() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _has_any_global_hook())


def may_be_recomputed_unwatched(*tensors: Tensor | None) -> bool:
    """Whether only dispatch modes keep these from being plain, in what may be one of a checkpoint's two passes.

    The other pass may run without those modes, and both must save the same tensors. Tracers and selective checkpoints
    watch both passes.
    """
    if not (_active_modes() and torch.is_grad_enabled() and _saved_tensor_hooks(False) and can_be_read(*tensors)):
        return False
    return not any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def is_compiler_tracing(*tensors: Tensor) -> bool:
    """Whether torch.compile, and no exporter, is making a graph of these, and they are not of a subclass."""
    if _current_compile_id() is None or torch.compiler.is_exporting() or transforms_are_active():
        return False
    return all(type(tensor) in (_FakeTensor, _FunctionalTensor, Tensor, torch.nn.Parameter) for tensor in tensors)


def example_of(size: int | torch.SymInt) -> int | None:
    """The value that a traced size had, without tying the graph to it. None if it depends on data."""
    return cast("int | None", size.node.hint) if isinstance(size, (torch.SymInt, torch.SymFloat)) else size


def certainly(condition: bool) -> bool:
    if not torch.compiler.is_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, and only tracers need it.

    return guard_or_false(condition)


def is_known(condition: bool) -> bool:
    """Whether it holds for all sizes that a graph may be given."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@contextlib.contextmanager
def faking(example: Tensor) -> Iterator[None]:
    """Within this, operators make fake tensors that belong with `example`."""
    with cast(_FakeTensor, example).fake_mode, torch._C._EnablePythonDispatcher(), torch.no_grad():  # type: ignore[attr-defined]
        yield


def is_pure(node: torch.fx.Node) -> bool:
    """Whether its arguments alone decide its value."""
    target = node.target
    if not isinstance(target, Operator) or target.namespace not in ("aten", "prims") or "empty" in target.name():
        return False
    return not target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags


def arguments_of(node: torch.fx.Node) -> dict[str, Any]:
    """By their names in the operator's schema, with its defaults."""
    schema = cast(Operator, node.target)._schema.arguments
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    return defaults | dict(zip((each.name for each in schema), node.args, strict=False)) | dict(node.kwargs)


def is_compiling_ahead_of_time() -> bool:
    return torch.compiler.is_exporting() or sys.modules["torch._inductor.virtualized"].V.aot_compilation is True


def forget_compiled_graphs() -> None:
    # Tracing remembers which key's kernel each operator resolved to, and would go on past an override.
    for operator in list(_traced_operators()):
        operator._dispatch_cache.clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


@contextlib.contextmanager
def differentiating(reverse: bool, forward: bool) -> Iterator[None]:
    """autograd.Function turns both modes off, but outer levels of torch.func still need them."""
    with torch.set_grad_enabled(reverse), set_forward_mode_enabled(forward):
        yield


OVERRIDE_WARNING = "(?s).*Overriding a previously registered kernel"

# torchvision's functions that have no operator, as (module, name).
PYRAMID_FUNCTION = ("torchvision.ops.poolers", "_multiscale_roi_align")
DETERMINISTIC_ROI_ALIGN = ("torchvision.ops.roi_align", "_roi_align")

# The first step of Inductor's passes over a graph that holds both the forward and the backward pass.
JOINT_GRAPH_STEP = ("torch._inductor.fx_passes.joint_graph", "canonicalize_aten_ir_passes")
META_OF_A_VALUE = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings")
