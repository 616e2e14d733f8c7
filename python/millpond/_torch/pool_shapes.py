"""The shapes of pooling's outputs for tensors without data, whose symbolic sizes cannot go to the core."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._torch import internals
from millpond._windows import per_axis

_PLACES_IN_BYTE = 256


def empty_in_layout(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)


def _sliding_length(length: int, kernel: int, stride: int, pads: Sequence[int], dilation: int, ceil: bool) -> int:
    slack = length + sum(pads) - (kernel - 1) * dilation - 1 + (stride - 1 if ceil else 0)
    internals.check(slack >= 0, lambda: f"pooling: kernel_size {kernel} does not fit an input of length {length}")
    outputs = slack // stride + 1
    return outputs - 1 if ceil and (outputs - 1) * stride >= length + pads[0] else outputs


def output_shape(shape: Sequence[int], windows: Sequence[Any]) -> list[int]:
    rank, rule, kernel_size, stride, padding, dilation, output_size, ceil_mode = windows
    internals.check(
        len(shape) in (rank + 1, rank + 2), lambda: f"pooling: input must have {rank + 1} or {rank + 2} axes"
    )
    leading, lengths = list(shape[:-rank]), shape[-rank:]
    if rule in ("adaptive", "fractional"):
        return leading + list(per_axis(output_size, rank))
    kernels, dilations = per_axis(kernel_size, rank), per_axis(dilation or 1, rank)
    strides, pads = per_axis(stride or kernel_size, rank), per_axis(padding or 0, rank)
    if rule == "same":
        return leading + [(lengths[axis] + strides[axis] - 1) // strides[axis] for axis in range(rank)]
    ends = [pads[2 * axis : 2 * axis + 2] if rule == "padded" else [pads[axis]] * 2 for axis in range(rank)]
    return leading + [
        _sliding_length(*axis, ceil_mode) for axis in zip(lengths, kernels, strides, ends, dilations, strict=True)
    ]


def empty_output(input: Tensor, keep_layout: bool, windows: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    channels_last = keep_layout and input.ndim == windows[0] + 2 and internals.looks_channels_last(input)
    return empty_in_layout(input, output_shape(input.shape, windows), channels_last, dtype)


def winners_dtype(shape: Sequence[int], windows: Sequence[Any]) -> torch.dtype:
    rank, rule = windows[:2]
    kernels = per_axis(windows[2], rank)
    if rule == "adaptive":
        bins = [max(count, 1) for count in per_axis(windows[6], rank)]
        kernels = [n // m if n % m == 0 else min(n // m + 2, n) for n, m in zip(shape[-rank:], bins, strict=True)]
    return torch.uint8 if rule != "fractional" and math.prod(kernels) <= _PLACES_IN_BYTE else torch.int64
