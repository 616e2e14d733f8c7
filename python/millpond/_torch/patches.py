"""The stock functions that have no operator, and so are replaced by name."""

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from millpond import _core, _pool
from millpond._counts import FAMILIES
from millpond._torch import imports, internals, routing, runtime
from millpond._torch.compiler.rewrite import rewrite
from millpond._torch.primitive import shown_to_modes
from millpond._torch.pyramid import pyramid_roi_align
from millpond._windows import Ints

ORIGINAL = "_millpond_original"  # The attribute under which a replacement keeps what it replaced.


def replacing(original: Callable[..., Any], replacement: Callable[..., Any], is_on: Callable[[], bool]) -> Any:
    """`replacement` takes the original function, then its arguments. The result may be kept, so it asks `is_on`."""

    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs) if is_on() else original(*args, **kwargs)

    patched.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    setattr(patched, ORIGINAL, original)
    return patched


class Patch:
    """Replaces a module's function while any of `families` is routed. Applying or removing it twice does no harm."""

    def __init__(self, families: Collection[str], module: str, name: str, replacement: Callable[..., object]) -> None:
        self.families, self._module, self._name, self._replacement = frozenset(families), module, name, replacement
        self._patched: Any = None

    def apply(self) -> None:
        imports.when_imported(self._module, self._replace)

    def _replace(self) -> None:
        if (current := getattr(sys.modules[self._module], self._name)) is not self._patched:
            self._patched = replacing(current, self._replacement, lambda: not self.families.isdisjoint(routing.enabled))
            setattr(sys.modules[self._module], self._name, self._patched)

    def remove(self) -> None:
        imports.forget(self._module)
        if self._patched is not None and getattr(sys.modules[self._module], self._name) is self._patched:
            setattr(sys.modules[self._module], self._name, getattr(self._patched, ORIGINAL))


def _by_name(name: str, module: str, function: str, args: Sequence[object]) -> routing.Served:
    return routing.Served(name, lambda *given: getattr(sys.modules[module], function)(*given), args, {})


def _serve(
    family: str,
    call: routing.Served,
    tensors: Sequence[object],
    ours: Callable[[], Tensor],
    stock: Callable[[], Tensor],
) -> Tensor:
    """Graphs and transforms see the original, whose operators then reach millpond as usual."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return stock()
    floats = [each for each in tensors if isinstance(each, Tensor) and each.is_floating_point()]
    if len(floats) < len(tensors) or floats[0].dtype not in runtime.DTYPES or not runtime.can_serve(family, floats[0]):
        return stock()
    is_plain = internals.are_plain(*floats)
    if not is_plain and not internals.may_be_recomputed_unwatched(*floats):
        return stock()
    routing.count_served(call.name, call)
    return runtime.or_stock(ours if is_plain else lambda: shown_to_modes(stock, ours), stock)


def _lp_pool(
    name: str,
    original: Callable[..., Tensor],
    input: Tensor,
    norm_type: float | Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    args = input, norm_type, kernel_size, stride, ceil_mode
    tensors = [input, norm_type] if isinstance(norm_type, Tensor) else [input]
    call = _by_name(name, "torch.nn.functional", name, args)
    return _serve("pool", call, tensors, lambda: getattr(_pool, name)(*args), lambda: original(*args))


class _LevelMapper(Protocol):
    k_min: int
    k_max: int
    s0: int
    lvl0: int
    eps: float


def _pyramid(
    original: Callable[..., Tensor],
    x_filtered: Sequence[Tensor],
    boxes: Sequence[Tensor],
    output_size: Ints,
    sampling_ratio: int,
    scales: Sequence[float] | None,
    mapper: _LevelMapper | None,
) -> Tensor:
    maps = x_filtered
    args = maps, boxes, output_size, sampling_ratio, scales, mapper
    stock = functools.partial(original, *args)
    if mapper is None or scales is None or mapper.eps != 1e-6 or sampling_ratio > _core.MAX_SAMPLING_RATIO:
        return stock()
    has_all_levels = len(maps) == mapper.k_max - mapper.k_min + 1 <= _core.MAX_PYRAMID_LEVELS
    if not has_all_levels or len({each.dtype for each in maps}) > 1:
        return stock()
    ours = functools.partial(
        pyramid_roi_align, maps, boxes, output_size, sampling_ratio, scales, mapper.s0, mapper.lvl0
    )
    return _serve(
        "roi", _by_name("multiscale_roi_align", *internals.PYRAMID_FUNCTION, args), [*maps, *boxes], ours, stock
    )


def _deterministic_roi_align(original: Callable[..., Tensor], input: Tensor, *args: object) -> Tensor:
    function: Callable[..., Tensor] = torch.ops.torchvision.roi_align if runtime.can_serve("roi", input) else original
    return function(input, *args)


def _rewrite_graph(original: Callable[[torch.fx.GraphModule], None], module: torch.fx.GraphModule) -> None:
    original(module)
    rewrite(module)


PATCHES = [
    Patch(FAMILIES, *internals.JOINT_GRAPH_STEP, _rewrite_graph),
    *(
        Patch(["pool"], "torch.nn.functional", name, functools.partial(_lp_pool, name))
        for name in ("lp_pool1d", "lp_pool2d", "lp_pool3d")
    ),
    Patch(["roi"], *internals.PYRAMID_FUNCTION, _pyramid),
    Patch(["roi"], *internals.DETERMINISTIC_ROI_ALIGN, _deterministic_roi_align),
]
