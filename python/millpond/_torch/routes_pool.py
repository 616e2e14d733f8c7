"""The pooling operators of aten."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from millpond._torch import internals, pool
from millpond._torch.primitive import needs_gradient
from millpond._torch.routing import Route, writing_to
from millpond._windows import Divisor, Windows, per_axis

_Ints = Sequence[int]
_Test = Callable[..., bool]


def _max_backward(grad: Tensor, x: Tensor, indices: Tensor, windows: Windows) -> Tensor:
    return pool.max_pool_backward(grad, indices, pool.form_of("max", x, windows), windows)


def _avg_backward(grad: Tensor, x: Tensor, divisor: Divisor, windows: Windows) -> Tensor:
    return pool.avg_pool_backward(grad, divisor, pool.form_of("avg", x, windows), windows)


def _adaptive(rank: int, output_size: _Ints) -> Windows:
    return Windows(rank, "adaptive", output_size=output_size)


def _max_windows(
    rank: int, kernel: _Ints, stride: _Ints = (), padding: _Ints = (), dilation: _Ints = (), ceil_mode: bool = False
) -> Windows:
    return Windows(rank, "sliding", kernel, stride, padding, dilation, (), ceil_mode)


def _average(
    rank: int,
    kernel: _Ints,
    stride: _Ints = (),
    padding: _Ints = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Divisor, Windows]:
    return Divisor(count_include_pad, divisor_override), _max_windows(rank, kernel, stride, padding, (), ceil_mode)


def _trains(x: Tensor, *_: object) -> bool:
    """Inductor's gradients of maxima by their indices are slow, or add by atomics."""
    return needs_gradient(x)


def _wins_when_compiled(
    rank: int, x: Tensor, kernel: _Ints, stride: _Ints = (), padding: _Ints = (), dilation: _Ints = (1,), *_: object
) -> bool:
    """Inductor fuses a forward pass well, and the gradient too if each pixel is in one small window.

    Speed-up of a compiled step's device time on an H100, with every maximum ours: GoogLeNet 1.23 and ResNet-18 1.06,
    whose windows overlap; a U-Net, whose 2 x 2 windows do not, 0.98.
    """
    sizes, steps = per_axis(kernel, rank), per_axis(stride or kernel, rank)
    is_disjoint = all(internals.certainly(step >= size) for step, size in zip(steps, sizes, strict=False))
    is_small = rank < 3 and internals.certainly(math.prod(sizes) <= 4) and all(each == 1 for each in dilation)
    return needs_gradient(x) and not (is_disjoint and is_small)


def _with_out(
    name: str,
    serve: Callable[..., Tensor | Sequence[Tensor]],
    *outs: str,
    takes: _Test | None = None,
    compiled: _Test | None = None,
) -> Iterator[Route]:
    """The overload with `outs` is named after the first."""
    yield Route(f"aten::{name}", serve, takes, differentiable=outs != ("grad_input",), compiled=compiled)
    yield Route(f"aten::{name}.{outs[0]}", writing_to(outs, serve), takes, differentiable=False)


def _max_routes(rank: int) -> Iterator[Route]:
    sliding = partial(_max_windows, rank)

    def with_indices(x: Tensor, *windows: _Ints) -> tuple[Tensor, Tensor]:
        return pool.max_pool_with_indices(x, None, sliding(*windows))  # type: ignore[arg-type]

    def backward(
        grad: Tensor, x: Tensor, kernel: _Ints, stride: _Ints, pad: _Ints, dilation: _Ints, ceil: bool, indices: Tensor
    ) -> Tensor:
        return _max_backward(grad, x, indices, sliding(kernel, stride, pad, dilation, ceil))

    def adaptive(x: Tensor, output_size: _Ints) -> tuple[Tensor, Tensor]:
        return pool.max_pool_with_indices(x, None, _adaptive(rank, output_size))

    def adaptive_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _max_backward(grad, x, indices, _adaptive(rank, grad.shape[-rank:]))

    def fractional(x: Tensor, kernel: _Ints, output_size: _Ints, samples: Tensor) -> tuple[Tensor, Tensor]:
        return pool.max_pool_with_indices(x, samples, Windows(rank, "fractional", kernel, output_size=output_size))

    def fractional_backward(grad: Tensor, x: Tensor, kernel: _Ints, output_size: _Ints, indices: Tensor) -> Tensor:
        return _max_backward(grad, x, indices, Windows(rank, "fractional", kernel, output_size=output_size))

    def unpool(x: Tensor, indices: Tensor, output_size: _Ints, *_: _Ints) -> Tensor:
        return pool.max_unpool(x, indices, output_size)

    def values(x: Tensor, *windows: _Ints) -> Tensor:
        return pool.max_pool(x, None, sliding(*windows))  # type: ignore[arg-type]

    wins = partial(_wins_when_compiled, rank)
    yield Route(f"aten::max_pool{rank}d", values, compiled=wins)
    if rank == 1:
        yield Route("aten::max_pool1d_with_indices", with_indices, compiled=wins)
        yield Route("aten::adaptive_max_pool1d", adaptive, compiled=_trains)
        return
    yield from _with_out(f"max_pool{rank}d_with_indices", with_indices, "out", "indices", compiled=wins)
    yield from _with_out(f"max_pool{rank}d_with_indices_backward", backward, "grad_input")
    yield from _with_out(f"adaptive_max_pool{rank}d", adaptive, "out", "indices", compiled=_trains)
    yield from _with_out(f"adaptive_max_pool{rank}d_backward", adaptive_backward, "grad_input")
    yield from _with_out(f"fractional_max_pool{rank}d", fractional, "output", "indices", compiled=_trains)
    yield from _with_out(f"fractional_max_pool{rank}d_backward", fractional_backward, "grad_input")
    yield from _with_out(f"max_unpool{rank}d", unpool, "out", compiled=_trains)


def _average_routes(rank: int) -> Iterator[Route]:
    def adaptive(x: Tensor, output_size: _Ints) -> Tensor:
        return pool.avg_pool(x, Divisor(), _adaptive(rank, output_size))

    def is_pooling(x: Tensor, output_size: _Ints, **_: Tensor) -> bool:
        """Stock's pool to one element is a mean, which also takes more axes, or fewer, or empty ones."""
        is_usual = x.ndim in (rank + 1, rank + 2) and not any(internals.certainly(n == 0) for n in x.shape[-rank:])
        return is_usual or any(length != 1 for length in output_size)

    def adaptive_backward(grad: Tensor, x: Tensor) -> Tensor:
        return _avg_backward(grad, x, Divisor(), _adaptive(rank, grad.shape[-rank:]))

    def sliding(x: Tensor, *rest: _Ints) -> Tensor:
        return pool.avg_pool(x, *_average(rank, *rest))  # type: ignore[arg-type]

    def backward(grad: Tensor, x: Tensor, *rest: _Ints) -> Tensor:
        return _avg_backward(grad, x, *_average(rank, *rest))  # type: ignore[arg-type]

    if rank == 1:
        yield Route("aten::avg_pool1d", sliding)
        yield Route("aten::adaptive_avg_pool1d", adaptive, is_pooling)
        return
    yield from _with_out(f"avg_pool{rank}d", sliding, "out")
    yield from _with_out(f"avg_pool{rank}d_backward", backward, "grad_input")
    yield from _with_out(f"adaptive_avg_pool{rank}d", adaptive, "out", takes=is_pooling)
    yield Route(f"aten::_adaptive_avg_pool{rank}d", adaptive, differentiable=False)
    yield Route(f"aten::_adaptive_avg_pool{rank}d_backward", adaptive_backward, differentiable=False)
    if rank == 3:
        serve = writing_to(["grad_input"], adaptive_backward)
        yield Route("aten::adaptive_avg_pool3d_backward.grad_input", serve, differentiable=False)


def _max_backward_without_indices(grad: Tensor, x: Tensor, *given: _Ints) -> Tensor:
    windows = _max_windows(2, *given)  # type: ignore[arg-type]
    return _max_backward(grad, x, pool.max_pool_with_indices(x, None, windows)[1], windows)


ROUTES = [
    *(route for rank in (1, 2, 3) for family in (_max_routes, _average_routes) for route in family(rank)),
    Route("aten::max_pool2d_backward", _max_backward_without_indices, differentiable=False, only_on="MPS"),
]
