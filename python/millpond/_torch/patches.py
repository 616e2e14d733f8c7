"""The three stock functions that have no operator, and so are replaced by name."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond import _pool
from millpond._switch import served
from millpond._torch import internals
from millpond._torch.pyramid import pyramid_roi_align
from millpond._torch.runtime import can_serve

_MAX_LEVELS = 8


@contextlib.contextmanager
def _patched(module_name: str, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` takes the original function, then its arguments."""
    module = importlib.import_module(module_name)
    original = getattr(module, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    patched.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    setattr(module, name, patched)
    try:
        yield
    finally:
        setattr(module, name, original)


def _serves(family: str, tensors: Sequence[Any], device_types: Sequence[str]) -> bool:
    """Graphs and transforms see the original, whose operators then reach millpond as usual."""
    return (
        not torch.compiler.is_compiling()
        and not torch.overrides.has_torch_function(tensors)
        and all(isinstance(each, Tensor) and each.is_floating_point() for each in tensors)
        and internals.are_plain(*tensors)
        and tensors[0].device.type in device_types
        and can_serve(family, tensors[0])
    )


def patch_lp_pool(rank: int, device_types: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    name = f"lp_pool{rank}d"

    def lp_pool(original: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _serves("pool", [input], device_types) or not kwargs.keys().isdisjoint(("padding", "dilation")):
            return original(input, *args, **kwargs)
        served[name] += 1
        return getattr(_pool, name)(input, *args, **kwargs)

    return _patched("torch.nn.functional", name, lp_pool)


def patch_pyramid(device_types: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    def pyramid(
        original: Callable[..., Any], maps: Any, boxes: Any, size: Any, ratio: int, scales: Any, mapper: Any
    ) -> Any:
        fits = mapper is not None and len(maps) == mapper.k_max - mapper.k_min + 1 <= _MAX_LEVELS and mapper.eps == 1e-6
        if not fits or not _serves("roi", [*maps, *boxes], device_types) or len({each.dtype for each in maps}) > 1:
            return original(maps, boxes, size, ratio, scales, mapper)
        served["multiscale_roi_align"] += 1
        return pyramid_roi_align(maps, boxes, size, ratio, scales, mapper.s0, mapper.lvl0)

    return _patched(*internals.PYRAMID_FUNCTION, pyramid)


def patch_deterministic_roi_align(device_types: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    def roi_align(original: Callable[..., Any], input: Tensor, *args: Any) -> Any:
        ours = input.device.type in device_types and can_serve("roi", input)
        return (torch.ops.torchvision.roi_align if ours else original)(input, *args)

    return _patched(*internals.DETERMINISTIC_ROI_ALIGN, roi_align)
