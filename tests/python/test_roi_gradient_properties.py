"""CUDA's ROI gradients where their sums are hard: large maps, thousands of boxes, and terms of uneven size."""

import itertools
import math

import numpy as np
import oracle_roi as oracle
import pytest
import torch
import torchvision  # noqa: F401 (it defines torch.ops.torchvision)
from drawn_boxes import draw_boxes, small_boxes
from support import LAYOUTS, array, assert_close, assert_same_bits, pick, random_values, reaching

import millpond


def gradient_and_stocks(name, x, boxes, grad, **options):
    """For problems too large for the oracle, torchvision computes in float64."""
    wide = x.double().requires_grad_()
    # In deterministic mode its function takes another path, which counts the samples that are off the map.
    sampling = (options["sampling_ratio"], False) if options else ()
    expected = getattr(torch.ops.torchvision, name)(wide, boxes.double(), 1.0, *grad.shape[2:], *sampling)
    expected = expected[0] if name == "roi_pool" else expected
    actual = getattr(millpond, name)(x.requires_grad_(), boxes, grad.shape[2:], **options)
    return torch.autograd.grad(actual, x, grad)[0], array(torch.autograd.grad(expected, wide, grad.double())[0])


@pytest.mark.parametrize(
    ("name", "kernel", "shape", "count", "size"),
    [
        pytest.param("roi_align", "gather_pixels", (2, 1, 700, 900), 30000, 4, id="boxes_in_cells"),
        pytest.param("roi_align", "gather_quads", (1, 32, 500, 600), 20000, 2, id="tiles_over_cells"),
        pytest.param("roi_align", "gather_quads", (3, 256, 40, 50), 2500, 8, id="several_rounds"),
        pytest.param("roi_align", "atomic_fixed_point", (2, 7, 600, 500), 9000, 4, id="fixed_point_in_slices"),
        pytest.param("roi_pool", "atomic_tiles", (2, 16, 300, 1200), 700, 4, id="tiles_of_a_wide_map"),
        pytest.param("roi_pool", "atomic_tiles", (3, 250, 41, 67), 1200, 8, id="tiles_of_one_plane"),
        pytest.param("roi_pool", "atomic_tiles", (2, 3, 900, 1000), 30000, 3, id="winners_in_cells"),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
def test_gradient_of_thousands_of_boxes_on_a_large_map(cuda, name, kernel, shape, count, size, layout):
    x = torch.randn(shape, device=cuda).contiguous(memory_format=layout)
    boxes = small_boxes(np.random.default_rng(count), count, shape, cuda)
    grad = torch.randn(count, shape[1], size, size, device=cuda)
    with reaching(kernel, cuda, "roi", "backward"):
        assert_close(*gradient_and_stocks(name, x, boxes, grad, **({"sampling_ratio": 1} if "align" in name else {})))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
def test_gradient_of_a_few_boxes_on_a_large_map(cuda, layout):
    x = torch.randn(3, 37, 241, 263, device=cuda).contiguous(memory_format=layout)
    boxes = small_boxes(np.random.default_rng(0), 9, x.shape, cuda)
    grad = torch.randn(9, 37, 7, 7, device=cuda)
    torch.full_like(x, math.nan)  # The gradient is likely to get this memory.
    with reaching("gather_quads", cuda, "roi", "backward"):
        assert_close(*gradient_and_stocks("roi_align", x, boxes, grad, sampling_ratio=2))


@pytest.mark.parametrize("largest", [1e30, math.inf, math.nan])
def test_a_huge_term_in_fixed_point_harms_no_other_pixel(cuda, largest):
    x, grad = torch.randn(1, 2, 40, 40, device=cuda), torch.randn(3, 2, 4, 4, device=cuda)
    boxes = x.new_tensor(
        [[0, 1.125, 1.125, 9.125, 9.125], [0, 20.125, 20.125, 28.125, 28.125], [0, 22.5, 21.5, 31.5, 30.5]]
    )
    grad[0, 1, 2, 2] = largest
    with reaching("atomic_fixed_point", cuda, "roi", "backward"):
        assert_close(*gradient_and_stocks("roi_align", x, boxes, grad, sampling_ratio=1), scale=4)


def uneven_gradient(rng, shape, kind):
    """A tile guesses its scale from a few gradients of its own, which these mislead."""
    grad = rng.standard_normal(shape)
    if kind == "special":
        return np.where(rng.random(shape) < 1e-4, rng.choice([np.nan, np.inf, -np.inf], shape), grad)
    if kind == "mostly_zero":
        return grad * (rng.random(shape) < 0.01)
    low, high = {"small_channels": (-24, 0), "any_channels": (-140, 100)}[kind]
    return grad * 2.0 ** np.linspace(high, low, shape[1]).reshape(-1, 1, 1)


UNEVEN = ("small_channels", "any_channels", "mostly_zero")


@pytest.mark.parametrize(
    ("method", "kind"), [*itertools.product(("roi_pool", "ps_roi_pool"), UNEVEN), ("roi_pool", "special")]
)
@pytest.mark.parametrize(("sides", "count", "size"), [((9, 11), 30, (7, 7)), ((70, 90), 6000, (3, 5))])
def test_each_pixel_of_a_tile_is_as_accurate_as_its_terms_allow(cuda, method, kind, sides, count, size, seeds):
    """The 6,000 boxes overflow a tile's list."""
    for seed in seeds(4):
        rng = np.random.default_rng(seed)
        channels = pick(rng, [5, 40]) if method == "roi_pool" else 3 * math.prod(size)
        x = random_values(rng, (2, channels, *sides), pick(rng, [torch.float32, torch.bfloat16]))
        x, boxes = pick(rng, LAYOUTS)(x.to(cuda)).requires_grad_(), draw_boxes(rng, 20, 2, sides)
        values, pullback = oracle.pool_boxes(method, array(x), boxes, size, 1)
        drawn = rng.integers(20, size=count)
        y = getattr(millpond, method)(x, torch.tensor(boxes[drawn], dtype=torch.float32, device=cuda), size)
        grad = pick(rng, LAYOUTS)(y.new_tensor(uneven_gradient(rng, y.shape, kind)))
        with reaching("atomic_tiles", cuda, "roi", "backward"):
            (actual,) = torch.autograd.grad(y, x, grad, retain_graph=True)
            assert_same_bits(actual, torch.autograd.grad(y, x, grad)[0])
        totals, magnitudes = (
            torch.zeros(values.shape, dtype=torch.float64).index_add(0, torch.tensor(drawn), terms.cpu().double())
            for terms in (grad, grad.nan_to_num(0, 0, 0).abs())
        )
        with np.errstate(invalid="ignore"):
            expected, info = pullback(array(totals)), torch.finfo(x.dtype)
            slack = info.eps * (4 * pullback(array(magnitudes)) + count * info.smallest_normal)
            assert np.isclose(array(actual), expected, rtol=0, atol=slack, equal_nan=True).all(), f"seed {seed}"
