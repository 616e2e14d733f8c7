"""Every private name of torch that millpond uses. Importing this fails clearly on a torch that lacks one."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

OLDEST_TORCH = (2, 10)

try:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise AttributeError("it is too old")
    _Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
    _keys_of = torch._C._dispatch_keys  # type: ignore[attr-defined]
    _is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    _active_modes = torch._C._len_torch_dispatch_stack
    _is_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
    _func_is_active = torch._C._are_functorch_transforms_active
    _tracing_context = torch._guards.TracingContext.try_get
    _destroy = torch.library.Library._destroy
    check: Callable[..., None] = torch._check
    _traced_operators: Callable[[], Any] = torch._ops.get_cached_ops
    _ = forward_ad._current_level, torch.library.get_kernel, torch.Tensor.__dlpack_c_exchange_api__
except AttributeError as missing:
    raise RuntimeError(
        f"millpond needs torch 2.10 or later, and cannot use torch {torch.__version__}: {missing}"
    ) from None


def _ordinary_keys() -> int:
    names = [kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA", "MPS")]
    keys = _KeySet(_Key.ADInplaceOrView) | _KeySet(_Key.BackendSelect)
    for name in names:
        keys = keys | _KeySet(getattr(_Key, name))
    return int(keys.raw_repr())


_SPECIAL_KEYS = ~_ordinary_keys()
_AUTOGRAD = _Key.AutogradFunctionality


def transforms_are_active() -> bool:
    """Whether torch.func or forward mode may want a derivative that `requires_grad` does not show."""
    return _func_is_active() or forward_ad._current_level >= 0


def is_below_autograd() -> bool:
    return bool(_is_excluded(_AUTOGRAD))


def has_ordinary_keys(keyset: Any) -> bool:
    return not keyset.raw_repr() & _SPECIAL_KEYS


def are_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether these tensors are their memory and no more, and nothing is watching operators."""
    for tensor in tensors:
        if tensor is not None and _keys_of(tensor).raw_repr() & _SPECIAL_KEYS:
            return False
    return not (_active_modes() or _is_tracing() or (transforms_are_active() and not is_below_autograd()))


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its search for torch.func's wrappers, which plain tensors are not."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc, no-any-return]


def is_compiler_tracing() -> bool:
    """Whether torch.compile, and not torch.export, is making a graph."""
    return _tracing_context() is not None and not torch.compiler.is_exporting() and not transforms_are_active()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def looks_channels_last(tensor: torch.Tensor) -> bool:
    return bool(torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format)


@contextlib.contextmanager
def overriding(namespace: str) -> Iterator[torch.library.Library]:
    library = torch.library.Library(namespace, "IMPL")
    try:
        yield library
    finally:
        _destroy(library)  # type: ignore[no-untyped-call]


def forget_compiled_graphs() -> None:
    # Tracing remembers which key's kernel each operator resolved to, and would go on past an override.
    for operator in _traced_operators():
        operator._dispatch_cache.clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


# torchvision's functions that have no operator, as (module, name).
PYRAMID_FUNCTION = ("torchvision.ops.poolers", "_multiscale_roi_align")
DETERMINISTIC_ROI_ALIGN = ("torchvision.ops.roi_align", "_roi_align")
