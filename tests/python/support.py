"""Inputs in every layout, and comparison element by element."""

import contextlib

import numpy as np
import pytest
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


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def shifted(tensor, by=3):
    """The same values, contiguous, at an odd storage offset."""
    return tensor.new_full((tensor.numel() + by,), 77)[by:].view(tensor.shape).copy_(tensor)


def gapped(tensor):
    """The same values at every second element of a wider buffer."""
    return tensor.new_full((*tensor.shape, 2), 77)[..., 1].copy_(tensor)


def _reversed_axes(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _channel_slice(tensor):
    """As the gradient of a concatenation is."""
    return channels_last(torch.cat([tensor, tensor], 1))[:, tensor.shape[1] :] if tensor.ndim > 2 else tensor


LAYOUTS = (*[torch.Tensor.contiguous] * 4, *[channels_last] * 4, shifted, gapped, _reversed_axes, _channel_slice)


def assert_close(actual, expected, scale=None):
    """Integers match exactly. Floats match within one rounding, plus float32 error on terms as large as `scale`."""
    values, expected = array(actual), array(expected) if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert values.shape == expected.shape
    if not actual.is_floating_point():
        np.testing.assert_array_equal(values, expected)
        return
    info = torch.finfo(actual.dtype)
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = (1e-12 if actual.dtype == torch.float64 else 1e-5) * scale + info.smallest_normal * info.eps / 2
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


def _listed(family, operations):
    listed = [entry for entry in _core.catalogue() if entry.family == family and entry.operation in operations]
    assert listed, f"the catalogue has no {operations} of {family}"
    return listed


def kernels(family, *operations):
    """(target, kernel) for each kernel of the catalogue that serves one of these operations, and for Metal."""
    pairs = {
        (target, entry.kernel): None
        for entry in _listed(family, operations)
        for target in (INSTRUCTION_SETS if entry.device == "cpu" and entry.kernel != "portable" else [entry.device])
    }
    return [*pairs, ("metal", "")]


def on_each(pairs):
    return pytest.mark.parametrize(("target", "kernel"), pairs, indirect=["target"])


@contextlib.contextmanager
def forcing(kernel):
    """Prefers a kernel wherever it applies."""
    _core.force_kernel(kernel)
    try:
        yield
    finally:
        _core.force_kernel("")


@contextlib.contextmanager
def reaching(kernel, device, family, *operations):
    """Forces a kernel, and fails unless it then runs for each of these operations that it is listed for."""
    own = [entry for entry in _listed(family, operations) if (entry.kernel, entry.device) == (kernel, device)]
    assert own or not kernel, f"{kernel} is not listed for {operations} on {device}"
    with forcing(kernel):
        yield
        missed = [entry.operation for entry in own if entry.forced_runs == 0]
    assert not missed, f"{kernel} never ran for {missed}"


@contextlib.contextmanager
def described(description):
    """Names the drawn problem if a check fails."""
    try:
        yield
    except AssertionError as failure:
        raise AssertionError(f"{description}\n{failure}") from failure
