"""More than 2^31 elements. Each case needs up to 12 GB."""

import numpy as np
import torch
from support import array, assert_close

from conformance.inputs import gradients
from conformance.operators import scatter_ops


def large_max_pool2d(api, device):
    """Planes beyond element 2^31 are pooled and get their gradient (pytorch#52822)."""
    x = torch.zeros(33, 64, 1024, 1024, dtype=torch.float16, device=device)
    x[-1, -1, -1, -2] = 5
    y, grad = gradients(lambda t: api.max_pool2d(t, 16), x)
    assert y[-1, -1, -1, -1] == 5 and y.count_nonzero() == 1
    assert grad[-1, -1, -1, -2] == 1 and all(array(grad[n, c]).sum() == 64 * 64 for n, c in ((0, 0), (32, 0), (32, 63)))


def large_roi_align(api, device):
    """A box on an image beyond element 2^31 reads that image and sends its gradient there (vision#8206)."""
    x = torch.zeros(33, 64, 1024, 1024, dtype=torch.float16, device=device)
    x[32, :, :8, :8] = 3
    y, grad = gradients(lambda t: api.roi_align(t, x.new_tensor([[32, 1, 1, 5, 5]]), 2), x)
    assert_close(y, np.full((1, 64, 2, 2), 3))
    assert array(grad[32, :, :8, :8]).sum() == 64 * 4 and not grad[0].any()


def large_scatter(api, device):
    """Targets beyond element 2^31 are reached, by one long axis or by rows."""
    base = torch.zeros(2**31 + 1024, dtype=torch.uint8, device=device)
    for shape in ((len(base),), (len(base) // 1024, 1024)):
        for op in scatter_ops(api, 0, torch.tensor([shape[0] - 1, 1, shape[0] - 1], device=device), "sum"):
            y = op(base.view(shape), base.new_full((3, *shape[1:]), 5))
            assert (y[-1] == 10).all() and (y[1] == 5).all() and not y[2:-1].any()
            del y
