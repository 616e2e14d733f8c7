"""Puts the general path under stock operators, in PyTorch's dispatcher.

Each operator is taken twice. On the Autograd key, plain tensors get millpond's own derivative. Anything else there
(a subclass, torch.func, forward mode, a tracer) goes on to stock's derivative, and comes back as plain tensors on the
device's key, which is also all that inference mode visits.
"""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from millpond import _core, _counts
from millpond._torch import internals, outlines, runtime
from millpond._torch.adapter import Slot, short_name
from millpond._torch.primitive import needs_gradient, shown_to_modes, tensors_in

_LARGE = 2**31  # No limit of the core on a tensor's size is lower.

enabled: frozenset[str] = frozenset()


class Served(NamedTuple):
    name: str
    operator: Callable[..., object]  # Runs on stock or on millpond, whichever is switched on.
    args: Sequence[object]
    kwargs: Mapping[str, object]


# Each is told of every call that is served.
observers: list[Callable[[Served], None]] = []


def always(*_: object, **__: object) -> bool:
    return True


def trace_compiler(decision: str) -> None:
    if os.environ.get("MILLPOND_TRACE", "0") not in ("", "0"):
        print(f"millpond: compiling: {decision}", file=sys.stderr)


def count_served(name: str, call: Served) -> None:
    _counts.general.served[name] += 1
    for observer in observers:
        observer(call)


@dataclasses.dataclass(frozen=True)
class Route:
    operator: str  # "namespace::name" or "namespace::name.overload"
    serve: Callable[..., object] | None  # Takes the operator's arguments. Without it, only the adapter serves.
    takes: Callable[..., bool] | None = None  # Of the same arguments; the rest goes to stock.
    differentiable: bool = True  # False leaves the Autograd key to stock.
    stock_lacks_tangent: Callable[..., bool] | None = None  # Of the same arguments: whether stock's would be 0.
    # Of the same arguments: whether torch.compile should keep our operator, at the cost of the fusion around it.
    compiled: Callable[..., bool] | None = None
    widens_boxes: bool = False  # Whether that is all that autocast has to do for our kernels.
    is_selective: bool = False  # Most of its calls are stock's, and are not counted. `serve` may return None for those.
    only_on: str | None = None  # A device's key.

    def slots(self, device_key: str) -> Iterator[Slot]:
        kinds = ["", *["Autograd"] * self.differentiable, *["Autocast"] * self.widens_boxes]
        kinds = kinds if self.only_on in (None, device_key) else []
        return (Slot(self.operator, kind + device_key) for kind in kinds)


class StockKernel(Protocol):
    def call_boxed(self, keys: internals.KeySet, /, *args: object, **kwargs: object) -> object: ...


class Kernel:
    """One operator on one dispatch key. Make it before that is overridden."""

    def __init__(self, family: str, route: Route, slot: Slot) -> None:
        self.family, self.route, self.slot, self._name = family, route, slot, short_name(route.operator)
        namespace, overload = route.operator.partition("::")[0], route.operator.partition(".")[2] or "default"
        self._operator = getattr(getattr(getattr(torch.ops, namespace), self._name), overload)
        self._function = cast("Callable[..., object]", route.serve)
        try:
            self.stock: StockKernel | None = cast(StockKernel, torch.library.get_kernel(*slot))
        except RuntimeError:
            self.stock = None

    def __call__(self, keys: internals.KeySet, /, *args: object, **kwargs: object) -> object:
        on_stock = functools.partial(self._on_stock, keys, args, kwargs)
        if self.family not in enabled:
            return on_stock()
        call = Served(str(self._operator), self._operator, args, kwargs)
        return runtime.or_stock(lambda: self._route(keys, call, on_stock), on_stock)

    def _route(self, keys: internals.KeySet, call: Served, on_stock: Callable[[], object]) -> object:
        if self.slot.key.startswith("Autocast"):
            return self._on_autocast(call, on_stock)
        if self.slot.key.startswith("Autograd"):
            return self._on_autograd(keys, call, on_stock)
        if self.route.is_selective:
            return self._serve_if_fit(call, on_stock)
        if self._is_ours(call):
            return self._serve(call)
        _counts.general.passed_on[self._name] += 1
        return on_stock()

    def _on_stock(self, keys: internals.KeySet, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if self.stock is None:
            raise NotImplementedError(f"{self.slot.operator}: PyTorch has no kernel for {self.slot.key}")
        return self.stock.call_boxed(keys, *args, **kwargs)

    def _is_ours(self, call: Served) -> bool:
        tensors, takes = tensors_in([*call.args, *call.kwargs.values()]), self.route.takes
        return (
            tensors[0].dtype in runtime.DTYPES
            and all(each.ndim <= _core.MAX_RANK for each in tensors)
            and (takes is None or takes(*call.args, **call.kwargs))
            and runtime.can_serve(self.family, tensors[0])
            and (all(math.prod(outlines.examples_of(each.shape)) < _LARGE for each in tensors) or self._fits(call))
        )

    def _fits(self, call: Served) -> bool:
        """Whether the core takes tensors of this size, by a call on the meta device."""
        if self.route.is_selective:  # Their functions read values.
            return False

        def without_data(tensor: Tensor) -> Tensor:
            shape, strides = outlines.examples_of(tensor.shape), outlines.examples_of(tensor.stride())
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

        with internals.without_modes():
            args, kwargs = internals.tree_map_only(Tensor, without_data, (call.args, call.kwargs))
            try:
                self._function(*args, **kwargs)
            except RuntimeError:
                return False
        return True

    def _serve(self, call: Served) -> object:
        count_served(self._name, call)
        return self._function(*call.args, **call.kwargs)

    def _serve_if_fit(self, call: Served, on_stock: Callable[[], object]) -> object:
        if not self._is_ours(call):
            return on_stock()
        for observer in observers:  # They need the arguments as they were.
            observer(call)
        if (result := self._function(*call.args, **call.kwargs)) is None:
            return on_stock()
        _counts.general.served[self._name] += 1
        return result

    def _on_autograd(self, keys: internals.KeySet, call: Served, on_stock: Callable[[], object]) -> object:
        tensors = tensors_in(call.args)
        if internals.are_plain(*tensors):
            return self._serve(call) if self._is_ours(call) else on_stock()
        if tensors[0].layout != torch.strided or tensors[0].is_quantized:
            _counts.general.passed_on[self._name] += 1
        elif needs_gradient(*tensors) and internals.may_be_recomputed_unwatched(*tensors) and self._is_ours(call):
            with internals.without_modes(), torch.no_grad():
                shown = [tensors[0].clone(), *call.args[1:]] if self._name.endswith("_") else call.args
            show = functools.partial(self._on_stock, keys, shown, call.kwargs)
            return shown_to_modes(show, lambda: call.operator(*call.args, **call.kwargs))
        elif self._needs_our_derivative(call, tensors) and self._is_ours(call):
            return self._function(*call.args, **call.kwargs)
        return on_stock()

    def _needs_our_derivative(self, call: Served, tensors: Sequence[Tensor]) -> bool:
        if self.route.stock_lacks_tangent is not None and internals.forward_mode_is_active():
            return self.route.stock_lacks_tangent(*call.args, **call.kwargs)
        if not internals.is_compiler_tracing(*tensors):
            return False
        if self.route.compiled is not None and self.route.compiled(*call.args, **call.kwargs):
            return True
        trace_compiler(f"{self._name} of {list(tensors[0].shape)} is left to Inductor")
        return False

    def _on_autocast(self, call: Served, on_stock: Callable[[], object]) -> object:
        """torchvision's autocast copies the map to float32 and rounds the result. Our kernels do both as they go."""
        input, boxes, *rest = call.args
        input, boxes = cast(Tensor, input), cast(Tensor, boxes)
        reaches_us = internals.are_real(input, boxes) or internals.is_compiler_tracing(input, boxes)
        if not reaches_us or not self._is_ours(call):
            return on_stock()
        with torch.autocast(input.device.type, enabled=False):
            return call.operator(input, boxes.float() if boxes.dtype.itemsize == 2 else boxes, *rest)


def writing_to(names: Sequence[str], serve: Callable[..., Tensor | Sequence[Tensor]]) -> Callable[..., object]:
    """The overload of `serve` whose results go to these keyword arguments."""

    def serve_out(*args: object, **kwargs: Tensor) -> object:
        outs = [kwargs.pop(name) for name in names]
        results = serve(*args, **kwargs)
        pairs = list(zip(names, outs, [results] if isinstance(results, Tensor) else results, strict=True))
        for name, out, result in pairs:
            if (out.dtype, out.device) != (result.dtype, result.device):
                raise RuntimeError(
                    f"{name} is {out.dtype} on {out.device}, but must be {result.dtype} on {result.device}"
                )
        for _, out, result in pairs:
            if out.shape != result.shape:
                out.resize_as_(result, memory_format=torch.preserve_format)
            out.copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return serve_out
