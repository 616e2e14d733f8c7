"""Inputs and assertions for the conformance cases."""

import math

import numpy as np
import torch
from support import array, assert_close

NAN, INF = math.nan, math.inf
HALVES = (torch.float16, torch.bfloat16)
ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
BAD_ARGUMENT = (RuntimeError, ValueError)
BAD_INDEX = (RuntimeError, IndexError)
BAD_TYPE = (RuntimeError, TypeError)


def noise(device, *shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape)).to(dtype).to(device)


def draw(device, limit, *shape):
    return torch.from_numpy(np.random.default_rng([limit, *shape]).integers(limit, size=shape)).to(device)


def ramp(device, *shape):
    return torch.arange(math.prod(shape), dtype=torch.float32, device=device).view(shape)


def gradients(op, *inputs, grad=None):
    """The output, then each input's gradient. The incoming gradient defaults to ones."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    y = op(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y) if grad is None else grad)


def check(op, x, reference, layout=lambda g: g):
    """Compares the output, any indices and the input gradient with an oracle's. Returns the output."""
    want, *want_indices, pullback = reference(array(x))
    x = x.detach().requires_grad_()
    y = op(x)
    if isinstance(y, tuple):
        y, indices = y
        assert indices.dtype == torch.int64
        assert_close(indices, *want_indices)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_close(y, want)
    grad = layout(noise(x.device, *y.shape, dtype=y.dtype, seed=1))
    assert_close(torch.autograd.grad(y, x, grad)[0], pullback(array(grad)))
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
