"""Gathers, and scatters under other names. All are taken on the device's key alone, under stock's derivatives."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from millpond import _core
from millpond._options import ScatterOptions
from millpond._torch.routing import Route
from millpond._torch.runtime import runtime_for
from millpond._torch.scatter_operators import gather, scatter

_NUMBERS = (torch.int64, torch.int32)
_MASKS = (torch.bool, torch.uint8)


def _numbered(self: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor] | None:
    """Each indexed axis with its index, masks as the places of their true elements. None if stock would refuse."""
    by_axis: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            if index.ndim == 0 or index.shape != self.shape[axis : axis + index.ndim]:
                return None
            by_axis.update(enumerate(index.nonzero().unbind(1), axis))
        elif index is not None:
            by_axis[axis] = index
        axis += index.ndim if index is not None and index.dtype in _MASKS else 1
    fits = all(each.dtype in _NUMBERS and (each.is_cpu or each.device == self.device) for each in by_axis.values())
    return by_axis if fits and axis <= self.ndim else None


def _index_put(self: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: bool) -> Tensor | None:
    if (by_axis := _numbered(self, indices)) is None or (values.ndim > 0 and values.device != self.device):
        return None
    axes, numbers = list(by_axis), [each.to(self.device) for each in by_axis.values()]
    accumulate = partial(_core.accumulate_at, runtime_for("gather", self))
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    values = values.to(self.device)
    if are_adjacent and accumulate(self, axes[0], numbers, values):
        return self
    if any(step == 0 and length > 1 for step, length in zip(self.stride(), self.shape, strict=True)):
        return None
    # Indices that stand apart pick along the first axes. Dense copies of both tensors then fit the kernels.
    first = axes[0] if are_adjacent else 0
    view = self.movedim(axes, list(range(first, first + len(axes))))
    try:
        picked = torch.broadcast_shapes(*(each.shape for each in numbers))
        values = values.expand(*view.shape[:first], *picked, *view.shape[first + len(axes) :])
    except RuntimeError:  # Stock says what is wrong.
        return None
    copy = view.contiguous()
    if not accumulate(copy, first, numbers, values.contiguous()):
        return None
    if copy is not view:
        view.copy_(copy)
    return self


def _adds_by_number(
    self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> bool:
    """Masks alone pick no element twice."""
    return accumulate and any(each is not None and each.dtype in _NUMBERS for each in indices)


def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, takes_mean: bool) -> Tensor | None:
    if grad.ndim == 0 or not grad.is_floating_point() or not (padding < rows and rows > 0):
        return None
    width = grad.shape[-1]
    if grad.numel() == 0 or grad.numel() != indices.numel() * width:
        return None
    options = ScatterOptions("embedding", 0, "mean" if takes_mean else "sum", not takes_mean)
    zeros = grad.new_zeros(()).expand(rows, width)
    result = scatter(zeros, indices.reshape(-1, 1), grad.reshape(-1, width), None, options)
    if padding >= 0:
        result[padding].zero_()
    return result


def _bincount(self: Tensor, weights: Tensor, minlength: int = 0) -> Tensor | None:
    if self.is_floating_point() or self.dtype == torch.bool or self.ndim != 1 or len(self) == 0 or minlength < 0:
        return None
    if weights.shape != self.shape or weights.device != self.device or weights.is_complex():
        return None
    least, greatest = torch.stack(self.aminmax()).tolist()
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    if least < 0 or greatest >= 2**31 or (self.is_mps and dtype == torch.float64):
        return None
    zeros = weights.new_zeros((), dtype=dtype).expand(max(greatest + 1, minlength))
    index = self if self.dtype in _NUMBERS else self.int()
    return scatter(zeros, index, weights.to(dtype), None, ScatterOptions("bincount", 0))


class _Segments:
    """Segments as a scatter's index. What no segment covers goes to one more target, at the end."""

    def __init__(self, data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> None:
        if offsets is None:
            assert lengths is not None
            self.lengths, starts, ends = lengths, None, lengths.cumsum(-1)
        else:
            self.lengths, starts, ends = offsets.diff(), offsets[..., :1], offsets[..., 1:].contiguous()
        places = torch.arange(data.shape[axis], device=data.device, dtype=ends.dtype).expand(data.shape[: axis + 1])
        index = torch.searchsorted(ends, places.contiguous(), right=True, out_int32=True)
        self.count = ends.shape[-1]
        self.index = self.beside(data, index if starts is None else index.masked_fill_(places < starts, self.count))

    @staticmethod
    def beside(data: Tensor, leading: Tensor) -> Tensor:
        return leading.view(*leading.shape, *[1] * (data.ndim - leading.ndim))

    @staticmethod
    def fit(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> bool:
        bounds = lengths if offsets is None else offsets
        return (
            bounds is not None
            and data.is_floating_point()
            and data.numel() > 0
            and (bounds.dtype in _NUMBERS and bounds.device == data.device)
            and (bounds.ndim == axis + 1 and bounds.shape[:-1] == data.shape[:axis])
            and bounds.shape[-1] > (offsets is not None)
        )


_OF_NO_MEMBERS = {"sum": 0.0, "mean": math.nan, "prod": 1.0, "amax": -math.inf, "amin": math.inf}


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor | None:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in _OF_NO_MEMBERS or indices is not None or not -data.ndim <= axis < data.ndim:
        return None
    axis %= data.ndim
    if not _Segments.fit(data, lengths, offsets, axis):
        return None
    if lengths is not None and offsets is None and not unsafe:
        is_whole = (lengths >= 0).all() & (lengths.sum(-1) == data.shape[axis]).all()
        if not is_whole:
            return None
    segments = _Segments(data, lengths, offsets, axis)
    shape = [*data.shape[:axis], segments.count + 1, *data.shape[axis + 1 :]]
    start = data.new_full((), _OF_NO_MEMBERS[reduce] if initial is None else initial).expand(shape)
    options = ScatterOptions("segment_reduce", axis, reduce, reduce != "mean")
    if reduce != "mean" or not initial:
        return scatter(start, segments.index, data, None, options).narrow(axis, 0, segments.count).contiguous()
    # The initial value is added, but not counted.
    wide = torch.promote_types(data.dtype, torch.float32)
    sums = scatter(start.to(wide), segments.index, data.to(wide), None, ScatterOptions("segment_reduce", axis))
    return (sums.narrow(axis, 0, segments.count) / segments.beside(data, segments.lengths.clamp(min=1))).to(data.dtype)


def _segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor | None:
    """Stock's gradients of extremes and products sum nothing, and stay."""
    if reduce not in ("sum", "mean") or not -data.ndim <= axis < data.ndim:
        return None
    axis %= data.ndim
    if not _Segments.fit(data, lengths, offsets, axis):
        return None
    segments = _Segments(data, lengths, offsets, axis)
    if reduce == "mean":
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        grad = (wide / segments.beside(data, segments.lengths)).to(grad.dtype)
    padded = torch.cat([grad, grad.new_zeros(()).expand_as(grad.narrow(axis, 0, 1))], axis)
    return gather(padded, segments.index, None, data.shape, axis)


_selective = partial(Route, differentiable=False, is_selective=True)

ROUTES = [
    _selective("aten::index_select", None, only_on="CUDA"),
    _selective("aten::index.Tensor", None, only_on="CUDA"),
    _selective("aten::_index_put_impl_", _index_put, _adds_by_number),
    _selective("aten::embedding_dense_backward", _embedding_backward),
    _selective("aten::bincount", _bincount, lambda self, weights=None, minlength=0: weights is not None),
    _selective("aten::segment_reduce", _segment_reduce),
    _selective("aten::_segment_reduce_backward", _segment_reduce_backward),
]
