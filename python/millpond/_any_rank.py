"""Each kind of pooling, for any number of pooled axes."""

import math
from collections.abc import Sequence

from millpond._frameworks import operators_for
from millpond._options import Array
from millpond._windows import Divisor, Ints, Windows, flag, integers, per_axis


def largest(input: Array, windows: Windows, return_indices: bool = False, samples: Array = None) -> Array:
    operators = operators_for(input)
    if windows.rank == 3 or samples is not None:
        input, samples = operators.widened_by_autocast(input), operators.widened_by_autocast(samples)
    if return_indices:
        return operators.max_pool_with_indices(input, samples, windows)
    return operators.max_pool(input, samples, windows)


def mean(input: Array, divisor: Divisor, windows: Windows) -> Array:
    operators = operators_for(input)
    return operators.avg_pool(operators.widened_by_autocast(input) if windows.rank == 3 else input, divisor, windows)


def lp(input: Array, norm: float | Array, windows: Windows) -> Array:
    operators = operators_for(input)
    is_variable = operators.is_variable(norm)
    if not is_variable:
        norm = float(norm)
        if norm == 0:
            raise ValueError(f"lp_pool{windows.rank}d: norm_type is 0, but must not be zero")
        if norm == math.inf:
            return largest(abs(input), windows)
        if norm == -math.inf:
            return -largest(-abs(input), windows)
    input = operators.widened_by_autocast(input, on_cpu=windows.rank == 3, on_gpu=True)
    return (
        operators.lp_pool_by_variable(input, norm, windows) if is_variable else operators.lp_pool(input, norm, windows)
    )


def _check_rank(name: str, input: Array, rank: int) -> None:
    if not rank + 1 <= input.ndim <= rank + 2:
        raise RuntimeError(f"{name}: input has shape {list(input.shape)}, but must have {rank + 1} or {rank + 2} axes")


def fractional(
    rank: int,
    input: Array,
    kernel_size: Ints,
    output_size: Ints | None,
    output_ratio: float | Sequence[float] | None,
    return_indices: bool,
    samples: Array,
) -> Array:
    name = f"fractional_max_pool{rank}d"
    _check_rank(name, input, rank)
    return_indices = flag(name, "return_indices", return_indices)
    if output_size is None:
        ratios = () if output_ratio is None else per_axis(output_ratio, rank)
        if len(ratios) != rank:
            raise ValueError(f"{name}: output_ratio is {output_ratio}, but without output_size it needs {rank} values")
        output_size = [int(input.shape[axis - rank] * ratios[axis]) for axis in range(rank)]
    if samples is None:
        batch = input.shape[0] if input.ndim == rank + 2 else 1
        samples = operators_for(input).random_like(input, (batch, input.shape[-rank - 1], rank))
    kernels, sizes = integers(name, "kernel_size", kernel_size), integers(name, "output_size", output_size)
    return largest(input, Windows(rank, "fractional", kernels, output_size=sizes), return_indices, samples)


def unpool(
    rank: int,
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    output_size: Sequence[int] | None,
) -> Array:
    name = f"max_unpool{rank}d"
    _check_rank(name, input, rank)
    kernels, pads = per_axis(kernel_size, rank), per_axis(padding, rank)
    strides = kernels if stride is None else per_axis(stride, rank)
    if any(len(values) != rank for values in (kernels, strides, pads)) or min(*kernels, *strides) < 1:
        raise RuntimeError(
            f"{name}: kernel_size, stride and padding are {kernel_size}, {stride} and {padding}, "
            f"but each needs one value or {rank}, and the first two must be positive"
        )
    size = [(input.shape[axis - rank] - 1) * strides[axis] + kernels[axis] - 2 * pads[axis] for axis in range(rank)]
    if output_size is not None:
        wanted = list(output_size[2:] if len(output_size) == rank + 2 else output_size)
        if len(wanted) != rank or any(abs(wanted[axis] - size[axis]) >= strides[axis] for axis in range(rank)):
            raise ValueError(f"{name}: output_size is {wanted}, but must differ from {size} by less than the stride")
        size = wanted
    operators = operators_for(input)
    indices = operators.as_index(name, input, indices)
    return operators.max_unpool(operators.widened_by_autocast(input), indices, integers(name, "output_size", size))
