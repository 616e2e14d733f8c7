"""Inputs and assertions for the conformance cases."""

import math

import numpy as np
import torch

NAN, INF = math.nan, math.inf
HALVES = (torch.float16, torch.bfloat16)
ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
BAD_ARGUMENT = (RuntimeError, ValueError)
BAD_INDEX = (RuntimeError, IndexError)
BAD_TYPE = (RuntimeError, TypeError)


def array(t):
    return t.detach().cpu().double().numpy()


def noise(device, *shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape)).to(dtype).to(device)


def draw(device, limit, *shape):
    return torch.from_numpy(np.random.default_rng([limit, *shape]).integers(limit, size=shape)).to(device)


def ramp(device, *shape):
    return torch.arange(math.prod(shape), dtype=torch.float32, device=device).view(shape)


def channels_last(t):
    return t.contiguous(memory_format=torch.channels_last if t.dim() == 4 else torch.channels_last_3d)


def shifted(t, by=3):
    """The same values, contiguous, at an odd storage offset."""
    return t.new_full((t.numel() + by,), 77)[by:].view(t.shape).copy_(t)


def gapped(t):
    """The same values at every second element of a wider buffer."""
    return t.new_full((*t.shape, 2), 77)[..., 1].copy_(t)


def close(got, want):
    """Integers match exactly. Floats match within float32 accumulation error plus one rounding to their dtype."""
    if not got.is_floating_point():
        have, want = (np.array(t.tolist() if hasattr(t, "tolist") else t, dtype=np.int64) for t in (got, want))
        assert have.shape == want.shape, f"shape {have.shape}, expected {want.shape}"
        wrong = have != want
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} differ: {have[wrong][0]} != {want[wrong][0]}"
        return
    want = array(want) if isinstance(want, torch.Tensor) else np.asarray(want, dtype=np.float64)
    assert tuple(got.shape) == want.shape, f"shape {tuple(got.shape)}, expected {want.shape}"
    info, scale = torch.finfo(got.dtype), np.abs(want[np.isfinite(want)]).max(initial=0)
    slack = (1e-12 if got.dtype == torch.float64 else 1e-5) * scale + info.smallest_normal * info.eps / 2
    near = np.isclose(array(got), want, rtol=info.eps / 2, atol=slack, equal_nan=True)
    assert near.all(), f"{(~near).sum()} of {near.size} {got.dtype} differ: {array(got)[~near][0]} != {want[~near][0]}"


def gradients(op, *inputs, grad=None):
    """The output, then each input's gradient. The incoming gradient defaults to ones."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    y = op(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y) if grad is None else grad)


def check(op, x, reference, layout=lambda g: g):
    """Compare output, indices (if returned) and input gradient with a reference. Returns the output."""
    want, pullback, want_indices = reference(array(x))
    x = x.detach().requires_grad_()
    y = op(x)
    if isinstance(y, tuple):
        y, indices = y
        assert indices.dtype == torch.int64
        close(indices, want_indices)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    close(y, want)
    grad = layout(noise(x.device, *y.shape, dtype=y.dtype, seed=1))
    close(torch.autograd.grad(y, x, grad)[0], pullback(array(grad)))
    return y


def attempt(api, errors, op, *args, **kwargs):
    """The result, or None if the call is refused at once or by the deferred check."""
    try:
        result = op(*args, **kwargs)
        getattr(api, "check_errors", lambda: None)()
    except errors:
        return None
    return result


def refuses(api, errors, op, *args, **kwargs):
    assert attempt(api, errors, op, *args, **kwargs) is None, "bad input was accepted"


def repeats(op, *inputs):
    """Output and gradients have the same bits on every call and with any number of threads."""
    before, runs = torch.get_num_threads(), []
    grad = noise(inputs[0].device, *op(*inputs).shape, dtype=inputs[0].dtype, seed=1)
    try:
        for threads in (1, 2, 2, 5):
            torch.set_num_threads(threads)
            results = [array(t) for t in gradients(op, *inputs, grad=grad)]
            assert results[0].any() and results[-1].any(), "all zeros"
            runs.append([r.tobytes() for r in results])
    finally:
        torch.set_num_threads(before)
    assert all(run == runs[0] for run in runs), "bits differ between runs"
