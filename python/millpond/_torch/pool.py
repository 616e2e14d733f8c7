"""Pooling with derivatives. Once its winners are known each operator is linear, so its derivatives are each other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond import _core
from millpond._torch import internals, pool_shapes
from millpond._torch.primitive import absent, batch_first, is_present, needs_gradient, primitive
from millpond._torch.runtime import runtimes_of
from millpond._torch.scatter import scatter_sum
from millpond._windows import Windows, keeps_layout, per_axis

runtime_for = runtimes_of("pool")
_WINDOWS = (
    "int rank, str rule, SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "SymInt[] output_size, bool ceil_mode"
)
_Saved = Sequence[Tensor]


def _over_batch(function: Callable[..., Any], size: int, rank: int, tensors: Sequence[Tensor], dims: Any) -> Any:
    """Calls `function` with vmap's axis as the batch, or merged into the batch if there is one."""
    batched = [batch_first(tensor, dim, size) for tensor, dim in zip(tensors, dims, strict=False)]
    if batched[0].ndim == rank + 2:
        return function(*batched)
    output = function(*(tensor.flatten(0, 1) for tensor in batched))
    sizes = batched[0].shape[:2]
    if isinstance(output, Tensor):
        return output.unflatten(0, sizes)
    return output[0].unflatten(0, sizes), output[1].unflatten(0, sizes) if is_present(output[1]) else None


def _with_batch_of(grad: Tensor, shape: Sequence[int], rank: int) -> list[int]:
    return [*grad.shape[:-rank], *shape[-rank:]]


def describe_input(input: Tensor, output: Tensor) -> tuple[Sequence[int], bool]:
    """The shape of the input's gradient, and whether it is channels-last, as the output is."""
    return input.shape, bool(output.stride(-1) != 1)


def max_pool(input: Tensor, samples: Tensor | None, return_indices: bool, windows: Windows) -> Any:
    if return_indices:
        return _max_pool(input, samples, "indices", *windows)
    record = "winners" if needs_gradient(input) or internals.transforms_are_active() else "none"
    return _max_pool(input, samples, record, *windows)[0]


class MaxPool:
    @staticmethod
    def compute(input: Tensor, samples: Tensor | None, record: str, *windows: Any) -> tuple[Tensor, Tensor | None]:
        return _core.max_pool(runtime_for(input), input, samples, record, keeps_layout(windows, True), windows)

    @staticmethod
    def fake(input: Tensor, samples: Tensor | None, record: str, *windows: Any) -> tuple[Tensor, Tensor]:
        output = pool_shapes.empty_output(input, keeps_layout(windows, True), windows)
        if record == "none":
            return output, absent(output)
        dtype = torch.int64 if record == "indices" else pool_shapes.winners_dtype(input.shape, windows)
        return output, pool_shapes.empty_output(input, keeps_layout(windows, True), windows, dtype)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: tuple[Tensor, Tensor]) -> _Saved:
        input, samples, record, *ctx.windows = args
        ctx.input = describe_input(input, output[0])
        if record == "none":  # A graph captured without gradients is being trained.
            return (_max_pool(input.detach(), samples, "winners", *ctx.windows)[1],)
        return (output[1],)

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        return (max_pool_backward(grad, saved[0], *ctx.input, *ctx.windows),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> tuple[Tensor, None]:
        return _max_pool_select(tangent, saved[0], *ctx.windows), None

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, samples: Tensor | None, *rest: Any) -> Any:
        if samples is not None:
            samples = batch_first(samples, dims[1], size).flatten(0, 1)
        return _over_batch(lambda x: _max_pool(x, samples, *rest), size, rest[1], [input], dims)


class MaxPoolBackward:
    @staticmethod
    def compute(grad: Tensor, positions: Tensor, shape: Sequence[int], channels_last: bool, *windows: Any) -> Any:
        return _core.max_pool_backward(runtime_for(grad), grad, positions, shape, channels_last, windows)

    @staticmethod
    def fake(grad: Tensor, positions: Tensor, shape: Sequence[int], channels_last: bool, *_: Any) -> Tensor:
        return pool_shapes.empty_in_layout(grad, shape, channels_last)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.rest = args[2:]
        return (args[1],)

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        return (_max_pool_select(grad, saved[0], *ctx.rest[2:]),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return max_pool_backward(tangent, saved[0], *ctx.rest)

    @staticmethod
    def vmap(size: int, dims: Any, grad: Tensor, positions: Tensor, shape: Sequence[int], *rest: Any) -> Any:
        def function(g: Tensor, p: Tensor) -> Any:
            return max_pool_backward(g, p, _with_batch_of(g, shape, rest[1]), *rest)

        return _over_batch(function, size, rest[1], [grad, positions], dims)


class MaxPoolSelect:
    @staticmethod
    def compute(input: Tensor, positions: Tensor, *windows: Any) -> Any:
        return _core.max_pool_select(runtime_for(input), input, positions, windows)

    @staticmethod
    def fake(input: Tensor, positions: Tensor, *_: Any) -> Tensor:
        return input.new_empty(positions.shape)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.shape, ctx.windows = args[0].shape, args[2:]
        return (args[1],)

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        return (max_pool_backward(grad, saved[0], ctx.shape, False, *ctx.windows),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return _max_pool_select(tangent, saved[0], *ctx.windows)

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, positions: Tensor, *windows: Any) -> Any:
        return _over_batch(lambda x, p: _max_pool_select(x, p, *windows), size, windows[0], [input, positions], dims)


class AvgPool:
    @staticmethod
    def compute(input: Tensor, count_include_pad: bool, divisor: int | None, *windows: Any) -> Any:
        keep_layout = keeps_layout(windows, False)
        return _core.avg_pool(runtime_for(input), input, count_include_pad, divisor, keep_layout, windows)

    @staticmethod
    def fake(input: Tensor, count_include_pad: bool, divisor: int | None, *windows: Any) -> Tensor:
        return pool_shapes.empty_output(input, keeps_layout(windows, False), windows)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.input, ctx.divisor, ctx.windows = describe_input(args[0], output), args[1:3], args[3:]
        return ()

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        return (avg_pool_backward(grad, *ctx.divisor, *ctx.input, *ctx.windows),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return avg_pool(tangent, *ctx.divisor, *ctx.windows)

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, *rest: Any) -> Any:
        return _over_batch(lambda x: avg_pool(x, *rest), size, rest[2], [input], dims)


class AvgPoolBackward:
    @staticmethod
    def compute(grad: Tensor, pads: bool, divisor: int | None, shape: Any, channels_last: bool, *windows: Any) -> Any:
        return _core.avg_pool_backward(runtime_for(grad), grad, pads, divisor, shape, channels_last, windows)

    @staticmethod
    def fake(grad: Tensor, pads: bool, divisor: int | None, shape: Any, channels_last: bool, *_: Any) -> Tensor:
        return pool_shapes.empty_in_layout(grad, shape, channels_last)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.rest = args[1:]
        return ()

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        return (avg_pool(grad, *ctx.rest[:2], *ctx.rest[4:]),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return avg_pool_backward(tangent, *ctx.rest)

    @staticmethod
    def vmap(size: int, dims: Any, grad: Tensor, pads: bool, divisor: int | None, shape: Any, *rest: Any) -> Any:
        def function(g: Tensor) -> Any:
            return avg_pool_backward(g, pads, divisor, _with_batch_of(g, shape, rest[1]), *rest)

        return _over_batch(function, size, rest[1], [grad], dims)


def _lp_slopes(input: Tensor, norm: float, windows: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Differentiable factors of the derivative: one per input, and one per output for the mean of its window."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    volume = math.prod(per_axis(windows[2], windows[0]))
    total = avg_pool(wide**norm, True, None, *windows) * volume
    return wide ** (norm - 1), torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / norm - 1)) * volume


class LpPool:
    @staticmethod
    def compute(input: Tensor, norm: float, *windows: Any) -> Any:
        return _core.lp_pool(runtime_for(input), input, norm, keeps_layout(windows, False), windows)

    @staticmethod
    def fake(input: Tensor, norm: float, *windows: Any) -> Tensor:
        return pool_shapes.empty_output(input, keeps_layout(windows, False), windows)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.norm, ctx.windows = args[1], tuple(args[2:])
        return (args[0],)

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        (input,) = saved
        if internals.are_plain(grad, input) and not needs_gradient(grad, input):
            return (_core.lp_pool_backward(runtime_for(grad), grad, input, ctx.norm, ctx.windows),)
        inner, outer = _lp_slopes(input, ctx.norm, ctx.windows)
        return ((inner * avg_pool_backward(grad * outer, True, None, input.shape, False, *ctx.windows)).to(grad.dtype),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        inner, outer = _lp_slopes(saved[0], ctx.norm, ctx.windows)
        return (outer * avg_pool(tangent * inner, True, None, *ctx.windows)).to(tangent.dtype)

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, *rest: Any) -> Any:
        return _over_batch(lambda x: lp_pool(x, *rest), size, rest[1], [input], dims)


class MaxUnpool:
    """With `backward`, reads the input at the indices instead of writing the output there."""

    @staticmethod
    def compute(input: Tensor, indices: Tensor, size: Sequence[int], backward: bool) -> Any:
        return _core.max_unpool(runtime_for(input), input, indices, size, backward)

    @staticmethod
    def fake(input: Tensor, indices: Tensor, size: Sequence[int], backward: bool) -> Tensor:
        channels_last = len(size) == 2 and input.ndim == 4 and internals.looks_channels_last(input)
        return pool_shapes.empty_in_layout(input, _with_batch_of(input, size, len(size)), channels_last)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.shape, ctx.size, ctx.is_backward = args[0].shape, args[2], args[3]
        return (args[1],)

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        rank = len(ctx.size)
        if not ctx.is_backward:
            return (_max_unpool(grad, saved[0], ctx.shape[-rank:], True),)
        zeros = grad.new_zeros(ctx.shape).flatten(-rank)  # Reads of one index add up, so this is no unpooling.
        return (scatter_sum(zeros, saved[0].flatten(-rank), grad.flatten(-rank), zeros.ndim - 1).view(ctx.shape),)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return _max_unpool(tangent, saved[0], ctx.size, ctx.is_backward)

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, indices: Tensor, *rest: Any) -> Any:
        return _over_batch(lambda x, i: _max_unpool(x, i, *rest), size, len(rest[0]), [input, indices], dims)


def max_unpool(input: Tensor, indices: Tensor, size: Sequence[int]) -> Any:
    return _max_unpool(input, indices, size, False)


_DIVISOR = "bool count_include_pad, int? divisor_override"
_INPUT = "SymInt[] shape, bool channels_last"
_max_pool = primitive(MaxPool, f"max_pool(Tensor input, Tensor? samples, str record, {_WINDOWS}) -> (Tensor, Tensor)")
max_pool_backward = primitive(
    MaxPoolBackward, f"max_pool_backward(Tensor grad, Tensor at, {_INPUT}, {_WINDOWS}) -> Tensor"
)
_max_pool_select = primitive(MaxPoolSelect, f"max_pool_select(Tensor input, Tensor at, {_WINDOWS}) -> Tensor")
avg_pool = primitive(AvgPool, f"avg_pool(Tensor input, {_DIVISOR}, {_WINDOWS}) -> Tensor")
avg_pool_backward = primitive(
    AvgPoolBackward, f"avg_pool_backward(Tensor grad, {_DIVISOR}, {_INPUT}, {_WINDOWS}) -> Tensor"
)
lp_pool = primitive(LpPool, f"lp_pool(Tensor input, float norm, {_WINDOWS}) -> Tensor")
_max_unpool = primitive(MaxUnpool, "max_unpool(Tensor input, Tensor indices, SymInt[] size, bool backward) -> Tensor")
