"""The scatter reductions of aten."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from millpond._scatter import ScatterOptions, by_element, by_vector, reducing
from millpond._torch.routing import Route

_MAX_ENTRIES = 2**31 - 1
_MAX_SLOTS = 2**32 - 2
_SMALL = 1 << 20


def _within_limits(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> bool:
    """A cheap bound on the core's limits. Axes along which the index is spread do not count."""
    if index.numel() <= _MAX_ENTRIES and self.numel() <= _MAX_SLOTS:
        return True
    spread = 1
    for length, stride in zip(reversed(index.shape), reversed(index.stride()), strict=True):
        if stride != 0:
            break
        spread *= length
    slots = self.size(dim) if index.ndim == 1 else self.numel() // max(spread, 1)
    return index.numel() // max(spread, 1) <= _MAX_ENTRIES and slots <= _MAX_SLOTS


def _is_small_gather(self: Tensor, dim: int, index: Tensor, src: Tensor) -> bool:
    """Whether the gradient of scatter_add is a gather that takes less time than a call into Python."""
    small = src.requires_grad and src.numel() <= (_SMALL if src.is_cuda else 0)
    return small and index.shape == src.shape and index.dtype == torch.int64


def _overloads(
    names: tuple[str, str, str], reduce_by: Any, options: Callable[..., ScatterOptions], stock_derives: Any = None
) -> Iterator[Route]:
    """The functional, in-place and out= routes of one operator."""

    def serve(self: Tensor, dim: int, index: Tensor, src: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return reduce_by(self, index, src, out, options(dim, *args, **kwargs))

    def serve_in_place(self: Tensor, dim: int, index: Tensor, src: Any, *args: Any, **kwargs: Any) -> Any:
        return reduce_by(self, index, src, self, options(dim, *args, **kwargs), True)

    yield Route(names[0], serve, _within_limits, stock_derives=stock_derives, compiled=True)
    yield Route(names[1], serve_in_place, _within_limits, stock_derives=stock_derives, compiled=True)
    yield Route(names[2], serve, _within_limits, differentiable=False)


def _legacy_options(dim: int, reduce: str) -> ScatterOptions:
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f"scatter: reduce is {reduce!r}, but must be 'add' or 'multiply'")
    return "scatter", dim, "sum" if reduce == "add" else "prod", True, 1


def _by_value(self: Tensor, index: Tensor, value: float, *rest: Any) -> Any:
    return by_element(
        self, index, torch.full((), value, dtype=self.dtype, device=self.device).expand(index.shape), *rest
    )


def _routes() -> Iterator[Route]:
    def reduction(name: str) -> Callable[..., ScatterOptions]:
        return lambda dim, reduce, include_self=True: reducing(name, dim, reduce, include_self)

    yield from _overloads(
        ("scatter_add", "scatter_add_", "scatter_add.out"),
        by_element,
        lambda dim: ("scatter_add", dim, "sum", True, 1),
        _is_small_gather,
    )
    yield from _overloads(
        ("index_add", "index_add_", "index_add.out"),
        by_vector,
        lambda dim, alpha=1: ("index_add", dim, "sum", True, alpha),
    )
    yield from _overloads(
        ("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"), by_element, reduction("scatter_reduce")
    )
    yield from _overloads(("index_reduce", "index_reduce_", "index_reduce.out"), by_vector, reduction("index_reduce"))
    yield from _overloads(("scatter.reduce", "scatter_.reduce", "scatter.reduce_out"), by_element, _legacy_options)
    yield from _overloads(
        ("scatter.value_reduce", "scatter_.value_reduce", "scatter.value_reduce_out"), _by_value, _legacy_options
    )


ROUTES = list(_routes())
