"""ROI cases, most of them drawn from public bug reports."""

import itertools
import math
from functools import partial

import numpy as np
import torch
from support import array, assert_close, channels_last, gapped, shifted

from conformance.inputs import (
    BAD_ARGUMENT,
    BAD_INDEX,
    HALVES,
    INF,
    NAN,
    ROI_OPS,
    attempt,
    gradients,
    noise,
    ramp,
    refuses,
)
from conformance.operators import (
    check_roi,
    pooled_boxes,
    sampling,
)

BOXES = ((0, 1.25, 0.75, 7.5, 6.25), (1, 0, 0, 10, 8), (1, 3.5, 2.25, 4.25, 2.5), (0, -2.5, -1.25, 5.25, 4))


def case_roi_backward_counts_each_output_once(api, device):
    """With more than 2^21 outputs the gradient of their sum adds up to their count (vision#9510, vision#9563)."""
    x = noise(device, 1, 8 * 49, 9, 9)
    for name in ROI_OPS:
        boxes = torch.tensor([0.0, 0, 0, 7, 7], device=device).repeat(5400 if name.startswith("ps") else 110, 1)
        y, grad = gradients(partial(getattr(api, name), boxes=boxes, output_size=7), x)
        assert y.numel() > 2**21 and math.isclose(array(grad).sum(), y.numel(), rel_tol=1e-4), name


def case_roi_align_sample_positions(api, device):
    """Samples sit at sub-bin centres, moved half a pixel when aligned (onnxruntime#6921, vision#2438)."""
    x, box = ramp(device, 1, 1, 3, 4), torch.tensor([[0.0, 1, 1, 3, 3]], device=device)
    assert_close(api.roi_align(x, box, 2, aligned=True), x[..., 1:, 1:3])
    x = noise(device, 2, 36, 9, 11)
    for ratio, scale in itertools.product((-1, 1, 3), (1.0, 0.5)):
        check_roi(api, "ps_roi_align", x, BOXES, (2, 3), spatial_scale=scale, sampling_ratio=ratio)
        for aligned in (True, False):
            check_roi(api, "roi_align", x, BOXES, (2, 3), spatial_scale=scale, sampling_ratio=ratio, aligned=aligned)


def case_roi_align_float16_backward(api, device):
    """The float16 backward exists (vision#8057) and sums 3,000 boxes without stalling."""
    x = noise(device, 1, 3, 2, 2, dtype=torch.float16)
    boxes = x.new_tensor([0, 0, 0, 1, 1]).repeat(3000, 1)
    assert_close(gradients(lambda t: api.roi_align(t, boxes, 1, sampling_ratio=1), x)[1], np.full(x.shape, 750))
    check_roi(api, "roi_align", noise(device, 2, 5, 9, 11, dtype=x.dtype), x.new_tensor(BOXES), (3, 3))


def case_roi_strided_gradients(api, device):
    """Expanded, gapped, offset and channels_last gradients are read by their strides (vision#592)."""
    for name, layout in itertools.product(ROI_OPS, (gapped, shifted, channels_last, lambda g: g[:1, :1].expand_as(g))):
        check_roi(api, name, noise(device, 2, 12, 12, 13), BOXES, (2, 2), layout)


def case_roi_storage_offsets(api, device):
    """Maps and boxes that are views into larger buffers, and channels_last maps, are read correctly."""
    x, boxes = noise(device, 2, 12, 12, 13), torch.tensor(BOXES, device=device)
    for name in ROI_OPS:
        check_roi(api, name, shifted(x), shifted(boxes), (2, 2))
        check_roi(api, name, gapped(x), gapped(boxes), (2, 2))
        check_roi(api, name, channels_last(x), boxes.T.contiguous().T, (2, 2))


def case_roi_16_bit_map_with_float32_boxes(api, device):
    """16-bit maps take float32 boxes and do not round them (detectron2#2502, torch-xpu-ops#713)."""
    boxes = [(0, 513.25, 0.5, 521.25, 4.5), (0, 257.75, 1, 261.75, 3)]
    for name, dtype in itertools.product(ROI_OPS, HALVES):
        check_roi(api, name, noise(device, 1, 4, 6, 530, dtype=dtype), boxes, (2, 2))


def case_roi_no_boxes(api, device):
    """Zero boxes give an empty output and a zero gradient, also with a batch of zero."""
    for name, batch in itertools.product(ROI_OPS, (2, 0)):
        x = torch.ones(batch, 8, 5, 5, device=device)
        y, grad = gradients(partial(getattr(api, name), boxes=x.new_zeros(0, 5), output_size=2), x)
        assert y.shape == (0, 2 if name.startswith("ps") else 8, 2, 2)
        assert_close(grad, np.zeros(x.shape))


def case_roi_non_finite_boxes(api, device):
    """A NaN or infinite box is refused, or leaves other boxes and other images untouched (vision#9273)."""
    x, good = noise(device, 2, 4, 9, 9), (1, 1, 2, 5, 6)
    for name, bad in itertools.product(ROI_OPS, ((NAN, 0, NAN, 3), (0, 0, INF, INF), (-INF, 1, INF, 2), (NAN,) * 4)):
        want, pullback = pooled_boxes(array(x), name, [good], (2, 2), **(options := sampling(name, 2)))
        op = partial(getattr(api, name), boxes=x.new_tensor([(0, *bad), good]), output_size=2, **options)
        if result := attempt(api, BAD_ARGUMENT, gradients, op, x):
            assert_close(result[0][1], want[0])
            assert_close(result[1][1], pullback(np.ones_like(want))[1])
    check_roi(api, "roi_align", x, [good], (2, 2))


def case_roi_huge_box(api, device):
    """A box 2^20 pixels wide costs no more than the map: 16 of its 2^40 samples land on a 4 x 4 map."""
    x, box = torch.ones(1, 1, 4, 4, device=device), torch.tensor([[0.0, 0, 0, 2**20, 2**20]], device=device)
    assert_close(api.roi_pool(ramp(device, 1, 1, 4, 4), box, 2).flatten(), [15, 0, 0, 0])
    y, grad = gradients(lambda t: api.roi_align(t, box, 1, aligned=False), x)
    assert_close(y.flatten(), [16 / 2**40])
    assert_close(grad.sum(), 16 / 2**40)


def case_roi_inverted_and_outside_boxes(api, device):
    """Outside boxes give 0. Inverted ones become one pixel, or are sampled backwards or not at all if aligned."""
    x = noise(device, 1, 4, 9, 9)
    outside, inverted = [(0, 20, 20, 30, 28), (0, -30, -9, -12, -3)], [(0, 6, 5, 2, 1), (0, 6, 1, 2, 5)]
    for name in ROI_OPS:
        assert not check_roi(api, name, x, outside, (2, 2)).any()
        check_roi(api, name, x, inverted, (2, 2), **sampling(name, 2))
    check_roi(api, "roi_align", x, inverted, (2, 2), sampling_ratio=2, aligned=True)
    assert not check_roi(api, "roi_align", x, inverted, (2, 2), aligned=True).any()


def case_roi_batch_index_out_of_range(api, device):
    """A batch index outside the batch is refused, and the next call works (vision#4828)."""
    x = noise(device, 3, 4, 6, 6)[:2]
    for name in ROI_OPS:
        for bad in (2, -1, 1e6, NAN):
            refuses(api, (*BAD_INDEX, ValueError), getattr(api, name), x, x.new_tensor([[bad, 0, 0, 4, 4]]), 2)
        check_roi(api, name, x, [(1, 0, 0, 4, 4)], (2, 2))


def case_roi_pool_rounding(api, device):
    """Corners round half away from zero; the end is inclusive in roi_pool, exclusive in ps_roi_pool (vision#923)."""
    x = ramp(device, 1, 1, 1, 8).repeat(1, 1, 3, 1)
    boxes = x.new_tensor([[0, 0, 0, end, 2] for end in (1, 3, 5, 4.9)])
    assert_close(api.roi_pool(x, boxes, 1, 0.5).flatten(), [1, 2, 3, 2])
    assert_close(api.ps_roi_pool(x, boxes, 1, 0.5).flatten(), [0, 0.5, 1, 0.5])
    assert_close(api.roi_pool(x, x.new_tensor([[0, -0.5, 0, 2, 0]]), (1, 2)).flatten(), [0, 2])


def case_roi_pool_nan_and_negative_infinity(api, device):
    """roi_pool follows max pooling: NaN propagates, and a bin of -inf gives -inf and uses its first element."""
    x = torch.tensor([[[[NAN, NAN, 1, NAN, -INF, -INF, 2, 2]]]], device=device)
    y, grad = gradients(lambda t: api.roi_pool(t, x.new_tensor([[0, 0, 0, 7, 0]]), (1, 4)), x)
    assert_close(y.flatten(), [NAN, NAN, -INF, 2])
    assert_close(grad.flatten(), [0, 1, 0, 1, 1, 0, 1, 0])


def case_ps_roi_pool_gradient_at_far_border(api, device):
    """The backward is the transpose of the forward for boxes that reach the last row and column."""
    x = noise(device, 1, 8, 6, 6)
    boxes = x.new_tensor([[0, 2, 2, 6, 6], [0, 4, 0, 12, 4]])
    grad = noise(device, 2, 2, 2, 2)
    y, x_grad = gradients(lambda t: api.ps_roi_pool(t, boxes, 2), x, grad=grad)
    assert math.isclose((array(y) * array(grad)).sum(), (array(x) * array(x_grad)).sum(), abs_tol=1e-4), "not adjoint"
    check_roi(api, "ps_roi_pool", x, boxes, (2, 2))


def case_roi_bad_shapes(api, device):
    """Four-column boxes, a negative output size, and a bin count that cannot split C are refused (vision#1957)."""
    x, box = noise(device, 1, 4, 6, 6), torch.tensor([[0.0, 0, 0, 4, 4]], device=device)
    for name in ROI_OPS:
        op = getattr(api, name)
        refuses(api, (*BAD_ARGUMENT, AssertionError), op, x, box[:, 1:], 2)  # torchvision's wrapper asserts.
        refuses(api, BAD_ARGUMENT, op, x, box, (-1, 2))
        if name.startswith("ps"):
            refuses(api, BAD_ARGUMENT, op, x, box, 3)
            refuses(api, BAD_ARGUMENT, op, x, box, 0)
        check_roi(api, name, x, box, (2, 2))
