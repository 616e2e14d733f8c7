"""The scatter reductions of aten."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from millpond._options import ScatterOptions
from millpond._scatter import by_element, by_slice, reducing, summing
from millpond._torch.routing import Route, always


def _overloads(
    name: str, overload: str, reduce_by: Callable[..., Tensor], options_for: Callable[..., ScatterOptions]
) -> Iterator[Route]:
    """The functional, in-place and out= routes of one operator. `options_for` takes self, dim and what follows src."""

    def serve(
        self: Tensor, dim: int, index: Tensor, src: object, *args: object, out: Tensor | None = None, **kwargs: object
    ) -> Tensor:
        return reduce_by(self, index, src, options_for(self, dim, *args, **kwargs), out)

    def serve_in_place(self: Tensor, dim: int, index: Tensor, src: object, *args: object, **kwargs: object) -> Tensor:
        return reduce_by(self, index, src, options_for(self, dim, *args, **kwargs), self, True)

    def is_product(self: Tensor, dim: int, index: Tensor, src: object, *args: object, **kwargs: object) -> bool:
        return options_for(self, dim, *args, **kwargs).reduce == "prod"

    def is_real(*args: object, **kwargs: object) -> bool:
        return not any(isinstance(value, complex) for value in (*args, *kwargs.values()))

    suffix = f".{overload}" if overload else ""
    differentiable = partial(Route, takes=is_real, stock_lacks_tangent=is_product, compiled=always)
    yield differentiable(f"aten::{name}{suffix}", serve)
    yield differentiable(f"aten::{name}_{suffix}", serve_in_place)
    yield Route(f"aten::{name}{suffix}{'_' if overload else '.'}out", serve, is_real, differentiable=False)


def _legacy_options(self: Tensor, dim: int, reduce: str) -> ScatterOptions:
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f"scatter: reduce is {reduce!r}, but must be 'add' or 'multiply'")
    return reducing("scatter", self, dim, "sum" if reduce == "add" else "prod")


def _by_value(
    self: Tensor, index: Tensor, value: float, options: ScatterOptions, out: Tensor | None, in_place: bool = False
) -> Tensor:
    src = torch.full((), value, dtype=self.dtype, device=self.device).expand(index.shape)
    return cast(Tensor, by_element(self, index, src, options, out, in_place))


ROUTES = [
    *_overloads("scatter_add", "", by_element, partial(summing, "scatter_add")),
    *_overloads("index_add", "", by_slice, partial(summing, "index_add")),
    *_overloads("scatter_reduce", "two", by_element, partial(reducing, "scatter_reduce")),
    *_overloads("index_reduce", "", by_slice, partial(reducing, "index_reduce")),
    *_overloads("scatter", "reduce", by_element, _legacy_options),
    *_overloads("scatter", "value_reduce", _by_value, _legacy_options),
]
