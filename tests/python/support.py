"""Inputs in every layout, and comparison element by element."""

import contextlib

import numpy as np
import torch

import millpond
from millpond import _core

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def array(tensor):
    tensor = tensor.detach().cpu()
    return tensor.double().numpy() if tensor.is_floating_point() else tensor.long().numpy()


def random_values(rng, shape, dtype, kind="normal"):
    """`ties` has few distinct values and both zeros; `special` adds NaN and infinities."""
    if dtype == torch.bool:
        return torch.from_numpy(np.asarray(rng.random(shape) < 0.3))
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        low, high = (max(info.min, -2), 2) if kind == "ties" else (info.min, info.max)
        return torch.from_numpy(rng.integers(low, high, shape, endpoint=True)).to(dtype)
    values = rng.choice([-1.0, -0.0, 0.0, 2.0], shape) if kind == "ties" else rng.standard_normal(shape)
    if kind == "special":
        values = np.where(rng.random(shape) < 0.04, rng.choice([np.nan, np.inf, -np.inf], shape), values)
    return torch.from_numpy(np.asarray(values)).to(dtype)


def _channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def _shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _gapped(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)


def _reversed_axes(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _channel_slice(tensor):
    """As the gradient of a concatenation is."""
    return _channels_last(torch.cat([tensor, tensor], 1))[:, tensor.shape[1] :] if tensor.ndim > 2 else tensor


LAYOUTS = (*[torch.Tensor.contiguous] * 4, *[_channels_last] * 4, _shifted, _gapped, _reversed_axes, _channel_slice)


def assert_close(actual, expected, scale=None):
    """Integers match exactly. Floats match within one rounding, plus float32 error on terms as large as `scale`."""
    values, expected = array(actual), np.asarray(expected)
    assert values.shape == expected.shape
    if not actual.is_floating_point():
        np.testing.assert_array_equal(values, expected)
        return
    info = torch.finfo(actual.dtype)
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = (1e-12 if actual.dtype == torch.float64 else 1e-5) * scale + info.smallest_normal * info.eps
    overflows = np.isinf(values) & (np.abs(expected) > info.max)
    np.testing.assert_allclose(values, np.where(overflows, values, expected), rtol=info.eps / 2, atol=slack)


def assert_same_bits(first, second):
    as_bytes = [each.detach().cpu().contiguous().flatten().view(torch.uint8) for each in (first, second)]
    assert torch.equal(*as_bytes), "bits differ"


def strides_of(tensor):
    """Those that are ever taken."""
    return [step for length, step in zip(tensor.shape, tensor.stride(), strict=True) if length > 1 and tensor.numel()]


def served_by(function):
    before = millpond.stats()["served"]
    function()
    return {name for name, count in millpond.stats()["served"].items() if count != before.get(name)}


class Forced:
    """Prefers a kernel wherever it applies, and counts the calls that it took."""

    def __init__(self, kernel):
        self.kernel, self.calls = kernel, 0

    def note(self):
        self.calls += _core.last_kernel() == self.kernel


@contextlib.contextmanager
def forcing(kernel):
    forced = Forced(kernel)
    _core.force_kernel(kernel)
    try:
        yield forced
    finally:
        _core.force_kernel("")


@contextlib.contextmanager
def described(description):
    """Names the drawn problem if a check fails."""
    try:
        yield
    except AssertionError as failure:
        raise AssertionError(f"{description}\n{failure}") from failure
