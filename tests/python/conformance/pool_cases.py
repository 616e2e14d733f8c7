"""Pooling cases, most of them drawn from public bug reports."""

import itertools
from functools import partial

import numpy as np
import torch
from support import array, assert_close, channels_last, gapped, shifted

from conformance.inputs import BAD_ARGUMENT, BAD_INDEX, HALVES, INF, NAN, draw, gradients, noise, ramp, refuses
from conformance.operators import (
    check_adaptive,
    check_avg,
    check_fractional,
    check_max,
)


def case_max_pool_first_tie_wins(api, device):
    """Of equal values, the first in row-major order gives the index and takes the whole gradient."""
    for shape in ((2, 3, 11), (2, 3, 7, 8), (1, 2, 5, 6, 7)):
        check_max(api, draw(device, 2, *shape).float(), 3, 2, 1)


def case_max_pool_propagates_nan(api, device):
    """A window holding NaN gives NaN and the index of its last NaN (pytorch#7645)."""
    x = torch.tensor([[[NAN, 1, NAN, 5, 9, 2, 3, 4]]], device=device)
    y, indices = api.max_pool1d(x, 4, 2, return_indices=True)
    assert_close(y, [[[NAN, NAN, 9]]])
    assert_close(indices, [[[2, 2, 4]]])
    x = noise(device, 2, 19, 6, 6)
    x[x > 1] = NAN
    for t in (x, channels_last(x)):
        check_max(api, t, 3, 2, 1)
        check_adaptive(api, "max", t, (4, 2))


def case_max_pool_all_negative_infinity(api, device):
    """A window of -inf gives -inf and points at its first real element, not at padding (pytorch#23161)."""
    for shape in ((1, 2, 6), (1, 2, 4, 5), (1, 2, 4, 4, 5)):
        x = torch.full(shape, -INF, device=device)
        check_max(api, x, 3, 2, 1)
        check_max(api, x, 2, 1, 1, 2)
        check_adaptive(api, "max", x, (3,) * (len(shape) - 2))


def case_max_pool2d_channels_last_backward(api, device):
    """channels_last input keeps its layout and gets the right gradient, in either gradient layout (pytorch#175190)."""
    for channels, layout in itertools.product((3, 8, 37), (channels_last, torch.Tensor.contiguous)):
        y = check_max(api, channels_last(noise(device, 3, channels, 9, 8)), 3, 2, 1, layout=layout)
        assert y.is_contiguous(memory_format=torch.channels_last)


def case_max_pool_ceil_mode(api, device):
    """ceil_mode keeps a partial window and drops one that starts at or beyond length + pad (pytorch#45357)."""
    assert check_max(api, noise(device, 1, 2, 8, 9), 1, 2, ceil_mode=True).shape == (1, 2, 4, 5)
    assert check_max(api, noise(device, 1, 2, 5, 6), 3, 3, 1, ceil_mode=True).shape == (1, 2, 2, 3)
    check_max(api, channels_last(noise(device, 2, 5, 10, 7)), (3, 2), (2, 3), (1, 0), (2, 1), ceil_mode=True)


def case_max_pool_int64(api, device):
    """int64 values that float64 cannot tell apart are compared exactly, in 1-D to 3-D (pytorch#107412)."""
    row = torch.tensor([2**60, 2**60 + 1, -(2**63), -(2**63), -(2**53) - 1, -(2**53)], device=device)
    want = [2**60 + 1, -(2**63), -(2**53)]
    assert_close(api.max_pool3d(row.view(1, 1, 1, 1, 6), (1, 1, 2)).flatten(), want)
    y, indices = api.max_pool2d(row.view(1, 1, 1, 6), (1, 2), return_indices=True)
    assert_close(y.flatten(), want)
    assert_close(indices.flatten(), [1, 2, 5])
    assert_close(api.max_pool1d(row.view(1, 1, 6), 2).flatten(), want)


def case_max_pool_pad_limit_ignores_dilation(api, device):
    """Padding above half the undilated kernel is refused (pytorch#7541)."""
    for n in (1, 2, 3):
        x = noise(device, 1, 1, *[8] * n)
        refuses(api, BAD_ARGUMENT, getattr(api, f"max_pool{n}d"), x, 3, 1, 2, 3)
        check_max(api, x, 3, 2, 1, 3)


def case_max_pool_window_of_padding_only(api, device):
    """A dilated window that misses the input gives -inf and sends no gradient to another element."""
    grad = torch.tensor([1.0, 1, 0], device=device).view(1, 3, 1, 1)
    op = partial(api.max_pool2d, kernel_size=(1, 2), stride=1, padding=(0, 1), dilation=(1, 2))
    y, x_grad = gradients(op, ramp(device, 1, 3, 1, 1), grad=grad)
    assert_close(y.flatten(), [-INF] * 3)
    assert_close(x_grad.flatten(), [0, 0, 0])


def case_pool_largest_arguments(api, device):
    """Kernel, stride and dilation of 2^31 - 1 work, at a cost set by the input (pytorch#189664)."""
    x, top = ramp(device, 1, 2, 3, 3), 2**31 - 1
    assert_close(api.max_pool2d(x, 1, 1, 0, top, ceil_mode=True), x)
    assert_close(api.max_pool3d(x[None], 1, 1, 0, top), x[None])
    assert_close(api.max_pool2d(x, 2, top).flatten(), [4, 13])
    assert_close(api.max_pool2d(x, top, top, top // 2).flatten(), [8, 17])
    assert_close(api.avg_pool2d(x, 2**17, 2**17, 2**16).flatten(), [36 / 2**34, 117 / 2**34])


def case_pool_overflowing_arguments(api, device):
    """A window whose extent wraps in 32 or 64 bits is refused (pytorch#73190, pytorch#73191)."""
    x = ramp(device, 1, 1, 8)
    assert_close(api.max_pool1d(x, 8), [[[7]]])
    refuses(api, BAD_ARGUMENT, api.max_pool3d, x.view(1, 1, 2, 2, 2), 2**28, 1, 0, 2**30 + 1, ceil_mode=True)
    refuses(api, BAD_ARGUMENT, api.avg_pool2d, x.view(1, 2, 4), 2**32 + 2, 1)
    refuses(api, BAD_ARGUMENT, api.max_pool2d, x.view(1, 2, 4), 2, 1, 2**32)
    refuses(api, BAD_ARGUMENT, api.max_pool1d, x, 5, 1, 0, 2**62)
    refuses(api, BAD_ARGUMENT, api.max_pool2d, x.view(1, 2, 4), (1, 5), 1, 0, (1, 2**30))


def case_pool_16_bit_gradient_sums(api, device):
    """An element read by 441 windows gets their gradients summed in float32."""
    x = torch.zeros(1, 2, 21, 21, dtype=torch.bfloat16, device=device)
    x[..., 10, 10] = 1
    for t in (x, channels_last(x)):
        assert_close(gradients(lambda t: api.max_pool2d(t, 21, 1, 10), t)[1], array(x) * 441)
        assert_close(
            gradients(lambda t: api.avg_pool2d(t, 21, 1, 10, divisor_override=1), t)[1][0, :, 10, 10], [441, 441]
        )


def case_avg_pool2d_channels_last_backward_with_padding(api, device):
    """Padding shifts the channels_last backward as it does the forward (pytorch#188344, pytorch#107201)."""
    x = channels_last(noise(device, 2, 6, 7, 9))
    for (kernel, stride, pad), count in itertools.product(((2, 1, 1), (3, 2, 1), (5, 1, (2, 0))), (True, False)):
        y = check_avg(api, x, kernel, stride, pad, count_include_pad=count, layout=channels_last)
        assert y.is_contiguous(memory_format=torch.channels_last)


def case_avg_pool_ceil_mode_divisor(api, device):
    """The divisor counts padding if asked to, and never the ceil overhang (pytorch#161011, pytorch#198119)."""
    x = torch.ones(1, 1, 6, device=device)
    assert_close(api.avg_pool1d(x, 3, 2, 1, True, True), [[[2 / 3, 1, 1, 1 / 2]]])
    assert_close(api.avg_pool1d(x, 3, 2, 1, True, False), [[[1, 1, 1, 1]]])
    for shape, pad, count in itertools.product(((2, 2, 8), (2, 3, 6, 8), (1, 2, 4, 6, 5)), (0, 1), (True, False)):
        check_avg(api, noise(device, *shape), 3, 2, pad, True, count)


def case_avg_pool_divisor_override(api, device):
    """divisor_override beats count_include_pad and ceil_mode; zero is refused (executorch#18616)."""
    x = noise(device, 2, 3, 6, 7)
    refuses(api, BAD_ARGUMENT, api.avg_pool2d, x, 2, divisor_override=0)
    for t, ceil, count in itertools.product((x, channels_last(x), x[None]), (True, False), (True, False)):
        check_avg(api, t, 3, 2, 1, ceil, count, divisor=5 if ceil else -2)


def case_avg_pool_int64_truncates(api, device):
    """An int64 average is exact beyond 2^53 and rounds toward zero (pytorch#139115)."""
    row = torch.tensor([-7, 0, 7, 0, 2**60 + 1, 2**60 + 6], device=device)
    assert_close(api.avg_pool1d(row.view(1, 1, 6), 2).flatten(), [-3, 3, 2**60 + 3])
    assert_close(api.avg_pool2d(row.view(1, 1, 3, 2), (1, 2), divisor_override=4).flatten(), [-1, 1, 2**59 + 1])
    assert_close(api.avg_pool3d(row.view(1, 1, 3, 1, 2), (1, 1, 2)).flatten(), [-3, 3, 2**60 + 3])


def case_avg_pool_16_bit(api, device):
    """float16 and bfloat16 averages round once, forward and backward, in 1-D to 3-D (pytorch#83321)."""
    for shape, dtype in itertools.product(((2, 3, 20), (2, 3, 8, 9), (1, 2, 6, 6, 7)), HALVES):
        check_avg(api, noise(device, *shape, dtype=dtype), 5, 1, 2)


def case_avg_pool_windows_are_independent(api, device):
    """Large or infinite values leave no residue in later windows (pytorch#179936)."""
    x = torch.zeros(1, 2, 60, device=device)
    x[0, :, :20] = noise(device, 2, 20).abs() * 1e9
    x[0, 1, 3] = INF
    y = api.avg_pool1d(x, 7, 1)
    assert_close(y[0, :, 20:], np.zeros((2, 34)))
    assert_close(y[0, 1, :4], [INF] * 4)


def case_adaptive_avg_pool_uneven_sizes(api, device):
    """Windows run from floor(i n / m) to ceil((i + 1) n / m), shrinking or growing (pytorch#143864)."""
    for shape, output in (((2, 3, 10), (3,)), ((2, 3, 11, 4), (4, 7)), ((1, 2, 5, 3, 7), (3, 4, 2))):
        check_adaptive(api, "avg", noise(device, *shape), output)
    y = check_adaptive(api, "avg", channels_last(noise(device, 2, 35, 7, 9)), (5, 4))
    assert y.is_contiguous(memory_format=torch.channels_last)


def case_adaptive_max_pool_uneven_sizes(api, device):
    """Values, indices and shape are right when the sizes do not divide (pytorch#190064, pytorch#67239)."""
    for shape, output in (((2, 3, 7), (4,)), ((2, 3, 7, 2), (4, 5)), ((1, 2, 5, 3, 7), (3, 4, 2))):
        check_adaptive(api, "max", noise(device, *shape), output)
    y = check_adaptive(api, "max", channels_last(noise(device, 2, 35, 7, 9)), (5, 4))
    assert y.is_contiguous(memory_format=torch.channels_last)


def case_adaptive_avg_pool3d_16_bit_mean(api, device):
    """The mean of 8,000 equal 16-bit values is that value (pytorch#52719)."""
    for dtype, outputs in itertools.product(HALVES, (1, 2)):
        x = torch.full((1, 2, 20, 20, 20 * outputs), 12.0, dtype=dtype, device=device)
        assert_close(api.adaptive_avg_pool3d(x, (1, 1, outputs)).flatten(), [12] * 2 * outputs)


def case_fractional_max_pool_follows_samples(api, device):
    """Window starts follow _random_samples, ordered (W, H) in 2-D and (D, H, W) in 3-D."""
    check_fractional(api, noise(device, 2, 3, 12, 9), 2, (5, 3), [0.125, 0.875])
    check_fractional(api, noise(device, 1, 2, 10, 8, 12), 3, (3, 3, 5), [0.75, 0.125, 0.5])


def case_fractional_max_pool_bad_samples(api, device):
    """Too few samples, or more windows than fit, are refused (pytorch#89648, pytorch#91659)."""
    x = noise(device, 2, 3, 6, 6)
    for shape in ((0, 3, 2), (1, 3, 2), (2, 2, 2), (2, 3, 1), (0,)):
        refuses(api, BAD_ARGUMENT, api.fractional_max_pool2d, x, 2, 3, _random_samples=x.new_zeros(shape))
    refuses(api, BAD_ARGUMENT, api.fractional_max_pool2d, x, 3, 5)
    check_fractional(api, x, 2, (5, 3), [0.5, 0.5])


def case_lp_pool_zero_window_gradient(api, device):
    """A window of zeros has gradient 0, not NaN (pytorch#6765)."""
    y, grad = gradients(lambda t: api.lp_pool1d(t, 2, 2), torch.tensor([[[0.0, 0, 3, -4]]], device=device))
    assert_close(y, [[[0, 5]]])
    assert_close(grad, [[[0, 0, 0.6, -0.8]]])


def case_lp_pool_negative_input_and_partial_window(api, device):
    """Powers keep their sign (pytorch#184037), and a partial ceil window is scaled up to the whole kernel."""
    x = torch.tensor([[[-3.0, 1, -1, 2]]], device=device)
    assert_close(api.lp_pool1d(x, 1, 2), [[[-2, 1]]])
    assert_close(api.lp_pool1d(x, 3, 2), [[[NAN, 7 ** (1 / 3)]]])
    assert_close(api.lp_pool1d(x, 1.5, 2), [[[NAN, NAN]]])
    assert_close(api.lp_pool2d(torch.ones(1, 1, 3, 3, device=device), 2, 2, ceil_mode=True), [[[[2, 2], [2, 2]]]])


def case_lp_pool_float16_powers_do_not_overflow(api, device):
    """The 2-norm of 300 and 400 is 500 in float16, though their squares do not fit."""
    y, grad = gradients(lambda t: api.lp_pool1d(t, 2, 2), torch.tensor([[[300, 400]]], device=device).half())
    assert_close(y, [[[500]]])
    assert_close(grad, [[[0.6, 0.8]]])


def case_max_unpool_duplicate_indices(api, device):
    """Of inputs that share an index the last in row-major order is written, and each takes the gradient."""
    x, indices = ramp(device, 1, 1, 300, 300), draw(device, 50, 1, 1, 300, 300)
    want = np.zeros(600 * 600)
    for position, target in enumerate(indices.flatten().tolist()):
        want[target] = position
    y, grad = gradients(lambda t: api.max_unpool2d(t, indices, 2), x, grad=ramp(device, 1, 1, 600, 600))
    assert np.array_equal(array(y).ravel(), want), "another duplicate was written"
    assert_close(grad, indices)


def case_max_unpool_bad_index(api, device):
    """An index outside the output plane is refused, and the next call works (pytorch#89409, pytorch#91555)."""
    for n in (1, 2, 3):
        op, x = getattr(api, f"max_unpool{n}d"), torch.ones(1, 2, *[1] * n, device=device)
        for bad in (-1, 2**n):
            refuses(api, BAD_INDEX, op, x, torch.tensor([bad, 0], device=device).view(x.shape), 2)
        assert_close(op(x, x.long(), 2).view(2, -1), np.eye(2**n)[[1, 1]])


def case_pool_empty_batch(api, device):
    """A batch of zero gives an empty output of the right shape and an empty gradient."""
    for n, name in itertools.product((1, 2, 3), ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")):
        x, op = torch.zeros(0, 3, *[4] * n, device=device), getattr(api, f"{name}{n}d")
        y, grad = gradients(lambda t, op=op: op(t, 2), x)
        assert (y.shape, grad.shape) == ((0, 3, *[2] * n), x.shape)


def case_pool_bad_arguments(api, device):
    """Kernels that are empty or too long, bad strides or padding, and bad ranks are refused (pytorch#4986)."""
    x = ramp(device, 1, 1, 4, 4)
    for op in (api.max_pool2d, api.avg_pool2d):
        for args in ((5,), (0,), (-1,), (2, 0), (2, -1), (2, 1, -1), (2, 1, 2), ((2, 2, 2),)):
            refuses(api, BAD_ARGUMENT, op, x, *args)
        for bad in (x[0, 0], x[None], x[:, :, :0]):
            refuses(api, (*BAD_ARGUMENT, IndexError), op, bad, 2)
    refuses(api, BAD_ARGUMENT, api.max_pool2d, x, 2, 1, 0, 0)
    assert_close(api.max_pool2d(x[0], 4), [[[15]]])


def case_pool_strided_views(api, device):
    """Inputs and gradients with gaps, offsets or swapped axes give the values of their dense copies."""
    for view in (shifted, gapped, lambda t: t.mT.contiguous().mT, lambda t: shifted(t.movedim(1, 3)).movedim(3, 1)):
        x = view(noise(device, 2, 8, 7, 8))
        check_max(api, x, 2, layout=view)
        check_avg(api, x, 3, 2, 1, layout=view)
        check_adaptive(api, "avg", x, (3, 5), layout=view)
