"""Max and average pooling while training on plain tensors, with as little Python as will do. The rest is in pool.py."""

from typing import Any

import torch
from torch import Tensor

from millpond import _core
from millpond._torch import internals, pool
from millpond._torch.pool import describe_input, runtime_for
from millpond._torch.primitive import needs_gradient
from millpond._windows import Windows, keeps_layout


class FusedMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, windows: Windows) -> Tensor:
        runtime = runtime_for(input)
        output, places = _core.max_pool(runtime, input, None, "winners", keeps_layout(windows, True), windows)
        ctx.save_for_backward(places)
        ctx.kept = runtime, describe_input(input, output), windows
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (places,), (runtime, (shape, last), windows) = ctx.saved_tensors, ctx.kept
        if torch.is_grad_enabled() or not internals.are_plain(grad):
            return pool.max_pool_backward(grad, places, shape, last, *windows), None
        return _core.max_pool_backward(runtime, grad, places, shape, last, windows), None


class FusedAvgPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, how: tuple[bool, int | None, Windows]) -> Tensor:
        runtime, (pads, divisor, windows) = runtime_for(input), how
        output = _core.avg_pool(runtime, input, pads, divisor, keeps_layout(windows, False), windows)
        ctx.kept = runtime, describe_input(input, output), how
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        runtime, (shape, last), (pads, divisor, windows) = ctx.kept
        if torch.is_grad_enabled() or not internals.are_plain(grad):
            return pool.avg_pool_backward(grad, pads, divisor, shape, last, *windows), None
        return _core.avg_pool_backward(runtime, grad, pads, divisor, shape, last, windows), None


_fused_max_pool, _fused_avg_pool = internals.plain_apply(FusedMaxPool), internals.plain_apply(FusedAvgPool)


def _trains_plainly(input: Tensor) -> bool:
    return (
        input.requires_grad
        and not torch.compiler.is_compiling()
        and needs_gradient(input)
        and internals.are_plain(input)
    )


def max_pool(input: Tensor, samples: Tensor | None, return_indices: bool, windows: Windows) -> Any:
    if samples is None and not return_indices and _trains_plainly(input):
        return _fused_max_pool(input, windows)
    return pool.max_pool(input, samples, return_indices, windows)


def avg_pool(input: Tensor, count_include_pad: bool, divisor: int | None, *windows: Any) -> Any:
    if _trains_plainly(input):
        return _fused_avg_pool(input, (count_include_pad, divisor, windows))
    return pool.avg_pool(input, count_include_pad, divisor, *windows)
