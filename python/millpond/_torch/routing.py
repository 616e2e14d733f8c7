"""Puts millpond's functions under stock operators, in PyTorch's dispatcher.

Each operator is taken twice. On the Autograd key, plain tensors get millpond's own derivative. Anything else there
(a subclass, torch.func, forward mode, a tracer) goes on to stock's derivative, and comes back as plain tensors on the
device's key, which is also all that inference mode visits.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from millpond._switch import passed_on, served
from millpond._torch import internals
from millpond._torch.runtime import DTYPES, can_serve

_MAX_RANK = 16

# Each is told of every call that is served: (operator, args, kwargs).
observers: list[Callable[..., None]] = []


def always(*args: Any, **kwargs: Any) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Route:
    operator: str  # "name" or "name.overload"
    serve: Callable[..., Any]  # Takes the operator's arguments.
    takes: Callable[..., bool] = always  # Of the same arguments; the rest goes to stock.
    differentiable: bool = True  # False leaves the Autograd key to stock.
    # Of the same arguments: whether stock's derivative is as good, and so cheaper to leave in C++.
    stock_derives: Callable[..., bool] | None = None
    compiled: bool = False  # Whether torch.compile should keep millpond's operator rather than generate its own.


def _kernels(
    namespace: str, family: str, route: Route, stock_autograd: Any, stock_device: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    name, _, overload = route.operator.partition(".")
    serve, takes, stock_derives = route.serve, route.takes, route.stock_derives

    def is_ours(first: Tensor, args: Any, kwargs: Any) -> bool:
        fits = first.dtype in DTYPES and first.ndim <= _MAX_RANK and (takes is always or takes(*args, **kwargs))
        return fits and can_serve(family, first)

    def count_and_serve(args: Any, kwargs: Any) -> Any:
        served[name] += 1
        for observer in observers:
            observer(getattr(getattr(getattr(torch.ops, namespace), name), overload or "default"), args, kwargs)
        return serve(*args, **kwargs)

    def on_autograd(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0]
        if internals.has_ordinary_keys(keyset) and not internals.transforms_are_active():
            if not (stock_derives and stock_derives(*args)) and is_ours(first, args, kwargs):
                return count_and_serve(args, kwargs)
        elif first.layout != torch.strided or first.is_quantized:
            passed_on[name] += 1
        elif route.compiled and internals.is_compiler_tracing() and is_ours(first, args, kwargs):
            return serve(*args, **kwargs)
        return stock_autograd.call_boxed(keyset, *args, **kwargs)

    def on_device(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(args[0], args, kwargs):
            return count_and_serve(args, kwargs)
        passed_on[name] += 1
        return stock_device.call_boxed(keyset, *args, **kwargs)

    return on_autograd, on_device


class _Missing:
    """Stands for a stock kernel that a device does not have."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def call_boxed(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(self._reason)


def _stock_kernel(operator: str, key: str) -> Any:
    try:
        return torch.library.get_kernel(operator, key)
    except RuntimeError:
        return _Missing(f"{operator}: neither millpond nor PyTorch can run these arguments on {key}")


def register(library: torch.library.Library, family: str, routes: Iterable[Route], device_keys: Iterable[str]) -> None:
    for key in device_keys:
        for route in routes:
            qualified = f"{library.ns}::{route.operator}"
            stock = [_stock_kernel(qualified, each) for each in (f"Autograd{key}", key)]
            on_autograd, on_device = _kernels(library.ns, family, route, *stock)
            library.impl(route.operator, on_device, key, with_keyset=True)
            if route.differentiable:
                library.impl(route.operator, on_autograd, f"Autograd{key}", with_keyset=True)


def writing_to(names: tuple[str, ...], serve: Callable[..., Any]) -> Callable[..., Any]:
    """The overload of `serve` whose results go to these keyword arguments."""

    def serve_out(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        results = serve(*args, **kwargs)
        pairs = list(zip(names, outs, results if len(names) > 1 else [results], strict=True))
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
