"""The pooling functions of torch.nn.functional. millpond._any_rank has what their three ranks share."""

from collections.abc import Sequence

from millpond import _any_rank
from millpond._options import Array
from millpond._windows import Divisor, Ints, OutputSize, Padding, adaptive, flag, sliding


def max_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """The largest element of each window of `[N, C, L]` or `[C, L]`, also for integers and bool.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("max_pool1d", 1, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.largest(input, windows, flag("max_pool1d", "return_indices", return_indices))


def max_pool1d_with_indices(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """`max_pool1d`, and the flat index of each maximum within its channel."""
    return max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """The largest element of each window of `[N, C, H, W]` or `[C, H, W]`, also for integers and bool.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("max_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.largest(input, windows, flag("max_pool2d", "return_indices", return_indices))


def max_pool2d_with_indices(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """`max_pool2d`, and the flat index of each maximum within its channel."""
    return max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """The largest element of each window of `[N, C, D, H, W]` or `[C, D, H, W]`, also for integers and bool.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("max_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.largest(input, windows, flag("max_pool3d", "return_indices", return_indices))


def max_pool3d_with_indices(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """`max_pool3d`, and the flat index of each maximum within its channel."""
    return max_pool3d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


def avg_pool1d(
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
    """The mean of each window of `[N, C, L]` or `[C, L]`, with `dilation` as in max pooling.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("avg_pool1d", 1, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.mean(
        input, Divisor(flag("avg_pool1d", "count_include_pad", count_include_pad), divisor_override), windows
    )


def avg_pool2d(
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
    """The mean of each window of `[N, C, H, W]` or `[C, H, W]`, with `dilation` as in max pooling.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("avg_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.mean(
        input, Divisor(flag("avg_pool2d", "count_include_pad", count_include_pad), divisor_override), windows
    )


def avg_pool3d(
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
    """The mean of each window of `[N, C, D, H, W]` or `[C, D, H, W]`, with `dilation` as in max pooling.

    `padding` may also be "same", or a (before, after) pair for each axis, of any size.
    """
    windows = sliding("avg_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    return _any_rank.mean(
        input, Divisor(flag("avg_pool3d", "count_include_pad", count_include_pad), divisor_override), windows
    )


def adaptive_max_pool1d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """The largest element of each of `output_size` windows that cover `[N, C, L]` or `[C, L]`."""
    return _any_rank.largest(
        input,
        adaptive("adaptive_max_pool1d", 1, input.shape, output_size),
        flag("adaptive_max_pool1d", "return_indices", return_indices),
    )


def adaptive_max_pool1d_with_indices(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """`adaptive_max_pool1d`, and the flat index of each maximum within its channel."""
    return adaptive_max_pool1d(input, output_size, True)


def adaptive_max_pool2d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """The largest element of each of `output_size` windows that cover `[N, C, H, W]` or `[C, H, W]`."""
    return _any_rank.largest(
        input,
        adaptive("adaptive_max_pool2d", 2, input.shape, output_size),
        flag("adaptive_max_pool2d", "return_indices", return_indices),
    )


def adaptive_max_pool2d_with_indices(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """`adaptive_max_pool2d`, and the flat index of each maximum within its channel."""
    return adaptive_max_pool2d(input, output_size, True)


def adaptive_max_pool3d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """The largest element of each of `output_size` windows that cover `[N, C, D, H, W]` or `[C, D, H, W]`."""
    return _any_rank.largest(
        input,
        adaptive("adaptive_max_pool3d", 3, input.shape, output_size),
        flag("adaptive_max_pool3d", "return_indices", return_indices),
    )


def adaptive_max_pool3d_with_indices(input: Array, output_size: OutputSize, return_indices: bool = False) -> Array:
    """`adaptive_max_pool3d`, and the flat index of each maximum within its channel."""
    return adaptive_max_pool3d(input, output_size, True)


def adaptive_avg_pool1d(input: Array, output_size: OutputSize) -> Array:
    """The mean of each of `output_size` windows that cover `[N, C, L]` or `[C, L]`."""
    return _any_rank.mean(input, Divisor(), adaptive("adaptive_avg_pool1d", 1, input.shape, output_size))


def adaptive_avg_pool2d(input: Array, output_size: OutputSize) -> Array:
    """The mean of each of `output_size` windows that cover `[N, C, H, W]` or `[C, H, W]`."""
    return _any_rank.mean(input, Divisor(), adaptive("adaptive_avg_pool2d", 2, input.shape, output_size))


def adaptive_avg_pool3d(input: Array, output_size: OutputSize) -> Array:
    """The mean of each of `output_size` windows that cover `[N, C, D, H, W]` or `[C, D, H, W]`."""
    return _any_rank.mean(input, Divisor(), adaptive("adaptive_avg_pool3d", 3, input.shape, output_size))


def fractional_max_pool2d(
    input: Array,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array = None,
) -> Array:
    """The largest element of each of `output_size` randomly spaced windows of `[N, C, H, W]` or `[C, H, W]`."""
    return _any_rank.fractional(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def fractional_max_pool2d_with_indices(
    input: Array,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array = None,
) -> Array:
    """`fractional_max_pool2d`, and the flat index of each maximum within its channel."""
    return fractional_max_pool2d(input, kernel_size, output_size, output_ratio, True, _random_samples)


def fractional_max_pool3d(
    input: Array,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array = None,
) -> Array:
    """The largest element of each of `output_size` randomly spaced windows of `[N, C, D, H, W]` or `[C, D, H, W]`."""
    return _any_rank.fractional(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def fractional_max_pool3d_with_indices(
    input: Array,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array = None,
) -> Array:
    """`fractional_max_pool3d`, and the flat index of each maximum within its channel."""
    return fractional_max_pool3d(input, kernel_size, output_size, output_ratio, True, _random_samples)


def lp_pool1d(
    input: Array,
    norm_type: float | Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> Array:
    """`sum(x ** p) ** (1 / p)` over each window of `[N, C, L]` or `[C, L]`, with padding of zeros.

    An infinite `norm_type` gives the largest or the least magnitude. A tensor broadcasts, and can be learned.
    """
    return _any_rank.lp(input, norm_type, sliding("lp_pool1d", 1, kernel_size, stride, padding, dilation, ceil_mode))


def lp_pool2d(
    input: Array,
    norm_type: float | Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> Array:
    """`sum(x ** p) ** (1 / p)` over each window of `[N, C, H, W]` or `[C, H, W]`, with padding of zeros.

    An infinite `norm_type` gives the largest or the least magnitude. A tensor broadcasts, and can be learned.
    """
    return _any_rank.lp(input, norm_type, sliding("lp_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode))


def lp_pool3d(
    input: Array,
    norm_type: float | Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> Array:
    """`sum(x ** p) ** (1 / p)` over each window of `[N, C, D, H, W]` or `[C, D, H, W]`, with padding of zeros.

    An infinite `norm_type` gives the largest or the least magnitude. A tensor broadcasts, and can be learned.
    """
    return _any_rank.lp(input, norm_type, sliding("lp_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode))


def max_unpool1d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts each element of `[N, C, L]` or `[C, L]` at its index among zeros. The last duplicate is kept."""
    return _any_rank.unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts each element of `[N, C, H, W]` or `[C, H, W]` at its index among zeros. The last duplicate is kept."""
    return _any_rank.unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts each element of `[N, C, D, H, W]` or `[C, D, H, W]` at its index among zeros. The last duplicate is kept."""
    return _any_rank.unpool(3, input, indices, kernel_size, stride, padding, output_size)
