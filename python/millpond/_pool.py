"""The pooling functions of torch.nn.functional. Each is written once, for any number of pooled axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from millpond import _windows
from millpond._frameworks import Array, operators_for
from millpond._windows import Ints, Padding, Windows

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _named(name: str) -> Callable[[_Function], _Function]:
    def rename(function: _Function) -> _Function:
        function.__name__ = function.__qualname__ = name
        return function

    return rename


def _largest(input: Array, windows: Windows, return_indices: bool, samples: Array = None) -> Any:
    operators = operators_for(input)
    if windows[0] == 3 or samples is not None:
        input, samples = operators.widened_by_autocast(input), operators.widened_by_autocast(samples)
    return operators.max_pool(input, samples, return_indices, windows)


def _mean(input: Array, windows: Windows, count_include_pad: bool = True, divisor: int | None = None) -> Array:
    operators = operators_for(input)
    if windows[0] == 3:
        input = operators.widened_by_autocast(input)
    return operators.avg_pool(input, bool(count_include_pad), divisor, *windows)


def _max_pool(rank: int, always_indices: bool = False) -> Callable[..., Any]:
    @_named(f"max_pool{rank}d" + "_with_indices" * always_indices)
    def max_pool(
        input: Array,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest element of each window, as in torch.nn.functional, also for integers and bool.

        `padding` may also be "same", or a (before, after) pair for each axis, of any size.
        """
        windows = _windows.sliding(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _largest(input, windows, return_indices or always_indices)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Array]:
    @_named(f"avg_pool{rank}d")
    def avg_pool(
        input: Array,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Ints = 1,
    ) -> Array:
        """The mean of each window, as in torch.nn.functional, with `dilation` as in max pooling.

        `padding` may also be "same", or a (before, after) pair for each axis, of any size.
        """
        windows = _windows.sliding(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _mean(input, windows, count_include_pad, divisor_override)

    return avg_pool


def _adaptive_max_pool(rank: int, always_indices: bool = False) -> Callable[..., Any]:
    @_named(f"adaptive_max_pool{rank}d" + "_with_indices" * always_indices)
    def adaptive_max_pool(input: Array, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        """The largest element of each of `output_size` windows that cover the input, as in torch.nn.functional."""
        return _largest(input, _windows.adaptive(input.shape, rank, output_size), return_indices or always_indices)

    return adaptive_max_pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Array]:
    @_named(f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(input: Array, output_size: int | Sequence[int | None]) -> Array:
        """The mean of each of `output_size` windows that cover the input, as in torch.nn.functional."""
        return _mean(input, _windows.adaptive(input.shape, rank, output_size))

    return adaptive_avg_pool


def _fractional_max_pool(rank: int, always_indices: bool = False) -> Callable[..., Any]:
    name = f"fractional_max_pool{rank}d"

    @_named(name + "_with_indices" * always_indices)
    def fractional_max_pool(
        input: Array,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Array = None,
    ) -> Any:
        """The largest element of each of `output_size` randomly spaced windows, as in torch.nn.functional."""
        _check_rank(name, input, rank)
        if output_size is None:
            ratios = _windows.per_axis(output_ratio, rank)
            if output_ratio is None or len(ratios) != rank:
                raise ValueError(
                    f"{name}: output_ratio is {output_ratio}, but without output_size it needs {rank} values"
                )
            output_size = [int(input.shape[axis - rank] * ratios[axis]) for axis in range(rank)]
        if _random_samples is None:
            batch = input.shape[0] if input.ndim == rank + 2 else 1
            _random_samples = operators_for(input).random_like(input, (batch, input.shape[-rank - 1], rank))
        windows = _windows.fractional(rank, kernel_size, output_size)
        return _largest(input, windows, return_indices or always_indices, _random_samples)

    return fractional_max_pool


def _lp_pool(rank: int) -> Callable[..., Array]:
    @_named(f"lp_pool{rank}d")
    def lp_pool(
        input: Array,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
        *,
        padding: Padding = 0,
        dilation: Ints = 1,
    ) -> Array:
        """`sum(x ** p) ** (1 / p)` over each window, as in torch.nn.functional, with padding of zeros and dilation.

        An infinite `norm_type` gives the largest or the least magnitude.
        """
        if norm_type == 0:
            raise ValueError(f"lp_pool{rank}d: norm_type is 0, but must not be zero")
        windows = _windows.sliding(rank, kernel_size, stride, padding, dilation, ceil_mode)
        if norm_type == math.inf:
            return _largest(abs(input), windows, False)
        if norm_type == -math.inf:
            return -_largest(-abs(input), windows, False)
        operators = operators_for(input)
        return operators.lp_pool(
            operators.widened_by_autocast(input, on_cpu=rank == 3, on_gpu=True), float(norm_type), *windows
        )

    return lp_pool


def _check_rank(name: str, input: Array, rank: int) -> None:
    if not rank + 1 <= input.ndim <= rank + 2:
        raise RuntimeError(f"{name}: input has shape {list(input.shape)}, but must have {rank + 1} or {rank + 2} axes")


def _max_unpool(rank: int) -> Callable[..., Array]:
    name = f"max_unpool{rank}d"

    @_named(name)
    def max_unpool(
        input: Array,
        indices: Array,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
    ) -> Array:
        """Puts each element at its index among zeros, as in torch.nn.functional. The last of duplicates is kept."""
        _check_rank(name, input, rank)
        kernels, pads = _windows.per_axis(kernel_size, rank), _windows.per_axis(padding, rank)
        strides = kernels if stride is None else _windows.per_axis(stride, rank)
        if any(len(values) != rank for values in (kernels, strides, pads)) or min(*kernels, *strides) < 1:
            raise RuntimeError(
                f"{name}: kernel_size, stride and padding are {kernel_size}, {stride} and {padding}, "
                f"but each needs one value or {rank}, and the first two must be positive"
            )
        size = [(input.shape[axis - rank] - 1) * strides[axis] + kernels[axis] - 2 * pads[axis] for axis in range(rank)]
        if output_size is not None:
            wanted = list(output_size[2:] if len(output_size) == rank + 2 else output_size)
            if len(wanted) != rank or any(abs(wanted[axis] - size[axis]) >= strides[axis] for axis in range(rank)):
                raise ValueError(
                    f"{name}: output_size is {wanted}, but must differ from {size} by less than the stride"
                )
            size = wanted
        operators = operators_for(input)
        return operators.max_unpool(operators.widened_by_autocast(input), indices, size)

    return max_unpool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))
max_pool1d_with_indices = _max_pool(1, always_indices=True)
max_pool2d_with_indices = _max_pool(2, always_indices=True)
max_pool3d_with_indices = _max_pool(3, always_indices=True)
adaptive_max_pool1d_with_indices = _adaptive_max_pool(1, always_indices=True)
adaptive_max_pool2d_with_indices = _adaptive_max_pool(2, always_indices=True)
adaptive_max_pool3d_with_indices = _adaptive_max_pool(3, always_indices=True)
fractional_max_pool2d_with_indices = _fractional_max_pool(2, always_indices=True)
fractional_max_pool3d_with_indices = _fractional_max_pool(3, always_indices=True)
