"""The pooling operators of aten."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from millpond import _windows
from millpond._torch import internals, pool
from millpond._torch.pool_fused import avg_pool, max_pool
from millpond._torch.routing import Route, writing_to

_Ints = Sequence[int]


def _describe(input: Tensor, windows: _windows.Windows, is_max: bool) -> tuple[_Ints, bool]:
    keeps = _windows.keeps_layout(windows, is_max) and input.ndim == windows[0] + 2
    return input.shape, keeps and internals.looks_channels_last(input)


def _max_backward(grad: Tensor, input: Tensor, indices: Tensor, windows: _windows.Windows) -> Any:
    return pool.max_pool_backward(grad, indices, *_describe(input, windows, True), *windows)


def _with_out(name: str, serve: Callable[..., Any], overload: str, *outs: str, **options: Any) -> Iterator[Route]:
    yield Route(name, serve, **options)
    yield Route(f"{name}.{overload}", writing_to(outs, serve), differentiable=False)


def _backward(name: str, serve: Callable[..., Any]) -> Iterator[Route]:
    return _with_out(name, serve, "grad_input", "grad_input", differentiable=False)


def _max_routes(rank: int) -> Iterator[Route]:
    def sliding(with_indices: bool) -> Callable[..., Any]:
        def serve(
            x: Tensor, kernel: _Ints, stride: _Ints = (), pad: _Ints = (), step: _Ints = (), ceil: bool = False
        ) -> Any:
            return max_pool(x, None, with_indices, (rank, "sliding", kernel, stride, pad, step, (), ceil))

        return serve

    def sliding_backward(grad: Tensor, x: Tensor, *rest: Any) -> Any:
        kernel, stride, padding, dilation, ceil_mode, indices = rest
        return _max_backward(grad, x, indices, (rank, "sliding", kernel, stride, padding, dilation, (), ceil_mode))

    def adaptive(x: Tensor, output_size: _Ints) -> Any:
        return max_pool(x, None, True, _windows.adaptive(x.shape, rank, output_size))

    def adaptive_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Any:
        return _max_backward(grad, x, indices, _windows.adaptive(x.shape, rank, grad.shape[-rank:]))

    def fractional(x: Tensor, kernel: _Ints, output_size: _Ints, samples: Tensor) -> Any:
        return max_pool(x, samples, True, _windows.fractional(rank, kernel, output_size))

    def fractional_backward(grad: Tensor, x: Tensor, kernel: _Ints, output_size: _Ints, indices: Tensor) -> Any:
        return _max_backward(grad, x, indices, _windows.fractional(rank, kernel, output_size))

    def unpool(x: Tensor, indices: Tensor, output_size: _Ints, *_: _Ints) -> Any:
        return pool.max_unpool(x, indices, output_size)

    yield Route(f"max_pool{rank}d", sliding(False))
    if rank == 1:
        yield Route("max_pool1d_with_indices", sliding(True))
        yield Route("adaptive_max_pool1d", adaptive)
        return
    yield from _with_out(f"max_pool{rank}d_with_indices", sliding(True), "out", "out", "indices")
    yield from _backward(f"max_pool{rank}d_with_indices_backward", sliding_backward)
    yield from _with_out(f"adaptive_max_pool{rank}d", adaptive, "out", "out", "indices")
    yield from _backward(f"adaptive_max_pool{rank}d_backward", adaptive_backward)
    yield from _with_out(f"fractional_max_pool{rank}d", fractional, "output", "output", "indices")
    yield from _backward(f"fractional_max_pool{rank}d_backward", fractional_backward)
    yield from _with_out(f"max_unpool{rank}d", unpool, "out", "out")


def _average_routes(rank: int) -> Iterator[Route]:
    def sliding(
        x: Tensor,
        kernel: _Ints,
        stride: _Ints = (),
        padding: _Ints = (),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Any:
        return avg_pool(x, count_include_pad, divisor, rank, "sliding", kernel, stride, padding, (), (), ceil_mode)

    def sliding_backward(
        grad: Tensor, x: Tensor, kernel: _Ints, stride: _Ints, pad: _Ints, ceil: bool, *divisor: Any
    ) -> Any:
        windows = (rank, "sliding", kernel, stride, pad, (), (), ceil)
        return pool.avg_pool_backward(grad, *divisor, *_describe(x, windows, False), *windows)

    def adaptive(x: Tensor, output_size: _Ints) -> Any:
        return avg_pool(x, True, None, *_windows.adaptive(x.shape, rank, output_size))

    def adaptive_backward(grad: Tensor, x: Tensor) -> Any:
        windows = _windows.adaptive(x.shape, rank, grad.shape[-rank:])
        return pool.avg_pool_backward(grad, True, None, *_describe(x, windows, False), *windows)

    if rank == 1:
        yield Route("avg_pool1d", sliding)
        yield Route("adaptive_avg_pool1d", adaptive)
        return
    yield from _with_out(f"avg_pool{rank}d", sliding, "out", "out")
    yield from _backward(f"avg_pool{rank}d_backward", sliding_backward)
    yield from _with_out(f"adaptive_avg_pool{rank}d", adaptive, "out", "out")
    yield Route(f"_adaptive_avg_pool{rank}d", adaptive, differentiable=False)
    yield Route(f"_adaptive_avg_pool{rank}d_backward", adaptive_backward, differentiable=False)
    if rank == 3:
        serve = writing_to(("grad_input",), adaptive_backward)
        yield Route("adaptive_avg_pool3d_backward.grad_input", serve, differentiable=False)


ROUTES = [route for rank in (1, 2, 3) for family in (_max_routes, _average_routes) for route in family(rank)]
