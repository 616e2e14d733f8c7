"""Random ROI problems, on every kernel, against the oracle."""

import math

import numpy as np
import oracle_roi as oracle
import pytest
import torch
import torchvision
from drawn_boxes import draw_boxes, small_boxes
from support import (
    FLOATS,
    INSTRUCTION_SETS,
    LAYOUTS,
    array,
    assert_close,
    assert_same_bits,
    described,
    kernels,
    pick,
    random_values,
    reaching,
)

import millpond

UPRIGHT = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
EVERY_METHOD = (*UPRIGHT, "max", "rotated", "3d")
# What a kernel serves, if not the upright methods on CUDA, or every method on the CPU.
ON_CUDA = {
    "portable": EVERY_METHOD,
    "atomic_fixed_point": EVERY_METHOD,
    "gather_channels": UPRIGHT[:2],
    "gather_staged_maps": UPRIGHT[2:],
    "gather_samples": ("roi_align", "ps_roi_align"),
    "gather_bin_maps": UPRIGHT[2:],
    "gather_quads": ("roi_align",),
    "gather_pixels": ("roi_align",),
    "atomic_tiles": ("roi_pool", "ps_roi_pool"),
}
PASSES = ("forward", "backward")
ON_THE_CPU = {"gather_channels": tuple(method for method in EVERY_METHOD if not method.startswith("ps_"))}
VARIANTS = [
    (target, kernel, method)
    for target, kernel in kernels("roi", *PASSES)
    for method in (ON_CUDA.get(kernel, UPRIGHT) if target == "cuda" else ON_THE_CPU.get(kernel, EVERY_METHOD))
]


def draw_problem(rng, method):
    rank, sensitive = 3 if method == "3d" else 2, method.startswith("ps_")
    small = sensitive or method not in UPRIGHT
    sides = rng.integers(1, 12 if method not in UPRIGHT else 45, rank).tolist()
    size = rng.integers(1, 5 if small else pick(rng, [8, 8, 20]), rank).tolist()
    channels = pick(rng, [1, 3, 8, 19, 37] if small else [1, 3, 8, 16, 37, 72, 136, 264]) * (
        math.prod(size) if sensitive else 1
    )
    images, scale = int(rng.integers(1, 4)), pick(rng, [1.0, 0.5, 0.25])
    boxes = draw_boxes(rng, pick(rng, [1, 5, 40, 300 if channels < 10 and method != "max" else 9]), images, sides)
    boxes[:, 1:] /= scale
    options = {"sampling_ratio": pick(rng, [0, 0, 1, 2, 2, 5])} if "pool" not in method else {}
    if "pool" not in method and not sensitive:
        options["aligned"] = bool(rng.integers(2))
    if method == "rotated":
        boxes = np.concatenate(
            [boxes[:, :3], boxes[:, 3:] - boxes[:, 1:3], rng.integers(-25, 25, (len(boxes), 1)) / 8], 1
        )
        options["clockwise"] = bool(rng.integers(2))
    return (images, channels, *sides), boxes, size, scale, options


def call(method, x, boxes, size, scale, options):
    if method == "max":
        return millpond.roi_align(x, boxes, size, scale, **options, mode="max")
    return getattr(millpond, method if method in UPRIGHT else f"roi_align_{method}")(x, boxes, size, scale, **options)


@pytest.mark.parametrize(("target", "kernel", "method"), VARIANTS, indirect=["target"])
def test_matches_the_oracle(target, kernel, method, seeds):
    name = method if method in UPRIGHT else "roi_align" if method == "3d" else f"roi_align_{method}"
    with reaching(kernel, target.name, "roi", *PASSES):
        for seed in seeds(30):
            rng = np.random.default_rng(seed)
            shape, boxes, size, scale, options = draw_problem(rng, method)
            dtype = pick(rng, target.floats)
            kind = pick(rng, ["normal", "ties", "special"]) if method == "roi_pool" else "normal"
            x = random_values(rng, shape, dtype, kind)
            x = pick(rng, LAYOUTS)(x.to(target.device)).requires_grad_()
            rows = pick(rng, LAYOUTS)(
                torch.tensor(boxes, dtype=torch.promote_types(dtype, torch.float32), device=x.device)
            )
            real = np.float64 if dtype == torch.float64 else np.float32
            values, pullback = oracle.pool_boxes(name, array(x), boxes, size, scale, *options.values(), real=real)
            with described(f"seed {seed}: {shape} {dtype} strides {x.stride()} {len(boxes)} boxes {size} {options}"):
                y = call(method, x, rows, size, scale, options)
                assert_close(y, values, scale=4)
                assert_same_bits(y, call(method, x.detach(), rows, size, scale, options))
                grad = pick(rng, LAYOUTS)(random_values(rng, y.shape, dtype).to(x.device))
                (actual,) = torch.autograd.grad(y, x, grad, retain_graph=True)
                assert_close(actual, pullback(array(grad)), scale=4 + pullback(abs(array(grad))).max())
                assert_same_bits(actual, torch.autograd.grad(y, x, grad)[0])


@pytest.mark.parametrize("count", [3000, 20000])
@pytest.mark.parametrize("channels", [3, 21])
@pytest.mark.parametrize("method", UPRIGHT)
def test_thousands_of_boxes_on_a_small_map(device, method, channels, count):
    """A GPU splits an image's boxes into parts, and groups a long list by sorting."""
    rng = np.random.default_rng(count + channels)
    dtype, layout = pick(rng, [torch.float32, torch.float16]), pick(rng, LAYOUTS)
    x = random_values(rng, (2, channels * (4 if method.startswith("ps_") else 1), 11, 35), dtype)
    x = layout(x.to(device)).requires_grad_()
    boxes, drawn = draw_boxes(rng, 30, 2, [11, 35]), rng.integers(30, size=count)
    values, pullback = oracle.pool_boxes(method, array(x), boxes, (2, 2), 1)
    y = getattr(millpond, method)(x, torch.tensor(boxes[drawn], dtype=torch.float32, device=device), 2)
    assert_close(y, values[drawn], scale=4)
    grad, totals = random_values(rng, y.shape, dtype).to(device), np.zeros_like(values)
    np.add.at(totals, drawn, array(grad))
    assert_close(torch.autograd.grad(y, x, grad)[0], pullback(totals), scale=4 + pullback(abs(totals)).max())


@pytest.mark.parametrize("layout", LAYOUTS[3:5] + LAYOUTS[8:10], ids=["planar", "channels_last", "shifted", "gapped"])
@pytest.mark.parametrize(
    ("sides", "dtype"), [((37, 65), torch.bfloat16), ((83, 91), torch.float32), ((69, 89), torch.float64)], ids=str
)
@pytest.mark.parametrize("method", UPRIGHT[2:])
def test_planes_that_fill_a_blocks_shared_memory(cuda, method, sides, dtype, layout):
    rng = np.random.default_rng(sides[0])
    x, boxes = layout(random_values(rng, (2, 7 * 3, *sides), dtype).to(cuda)), draw_boxes(rng, 30, 2, sides)
    sampling, real = (2,) * ("align" in method), np.float64 if dtype == torch.float64 else np.float32
    values = oracle.pool_boxes(method, array(x), boxes, (1, 3), 1, *sampling, real=real)[0]
    drawn = rng.integers(30, size=1500)
    rows = torch.tensor(boxes[drawn], dtype=torch.promote_types(dtype, torch.float32), device=cuda)
    with reaching("gather_staged_maps", cuda, "roi", "forward"):
        assert_close(getattr(millpond, method)(x, rows, (1, 3), 1, *sampling), values[drawn], scale=4)


def repeated(rows, outputs_per_box, x):
    """Enough copies of the rows that a thread of the GPU takes a run of bins down a column."""
    copies = math.ceil(10e6 / x.itemsize / outputs_per_box / len(rows))
    return torch.tensor(rows, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device).repeat(copies, 1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("channels", "size"), [(19, (7, 7)), (72, (17, 14)), (45, (9, 6))])
@pytest.mark.parametrize("method", UPRIGHT[:2])
def test_runs_of_bins_match_the_oracle(cuda, method, channels, size, dtype):
    """With 19 or 45 channels, most boxes' outputs start within a vector."""
    rng = np.random.default_rng(channels + dtype.itemsize)
    kinds = {"roi_align": [("normal", (ratio,)) for ratio in (0, 2, 5)], "roi_pool": [("ties", ()), ("special", ())]}
    for kind, sampling in kinds[method]:
        x = pick(rng, LAYOUTS)(random_values(rng, (2, channels, 22, 31), dtype, kind).to(cuda)).requires_grad_()
        boxes, real = draw_boxes(rng, 30, 2, x.shape[2:]), np.float64 if dtype == torch.float64 else np.float32
        values, pullback = oracle.pool_boxes(method, array(x), boxes, size, 1, *sampling, real=real)
        rows = repeated(boxes, values[0].size, x)
        with reaching("gather_channels", cuda, "roi", "forward"):
            y = getattr(millpond, method)(x, rows, size, 1, *sampling)
            assert_same_bits(y, getattr(millpond, method)(x.detach(), rows, size, 1, *sampling))
        assert_close(y[-30:], values, scale=4)
        assert_same_bits(y[30:], y[:-30])
        if method == "roi_pool":
            grad = torch.randint_like(y[-30:], 1, 4)
            assert_close(torch.autograd.grad(y[-30:], x, grad)[0], pullback(array(grad)))


def test_an_infinite_pixel_reaches_only_its_own_bins_of_a_run(cuda):
    x, boxes = torch.zeros(1, 16, 12, 12, device=cuda), np.array([[0, 1.125, 2.125, 9.125, 10.125]])
    x[0, 3, 5, 6] = 1
    reached = oracle.pool_boxes("roi_align", array(x), boxes, (14, 14), 1, 2)[0] > 0
    x[0, 3, 5, 6] = math.inf
    with reaching("gather_channels", cuda, "roi", "forward"):
        y = millpond.roi_align(x, repeated(boxes, reached.size, x), 14, 1, 2)
    assert_close(y[:1], np.where(reached, math.inf, 0))


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("method", UPRIGHT[2:])
@pytest.mark.parametrize(("channels", "sides"), [(19, (13, 9)), (16, (52, 53))])
def test_channels_last_bins_share_a_tile(target, method, channels, sides):
    """With the widest vectors, the larger map takes two tiles: one of 25 bins and one of 24."""
    rng = np.random.default_rng(channels)
    x = random_values(rng, (2, channels * 49, *sides), pick(rng, target.floats))
    x, boxes = x.contiguous(memory_format=torch.channels_last), draw_boxes(rng, 5, 2, sides)
    rows = torch.tensor(boxes, dtype=torch.promote_types(x.dtype, torch.float32))
    with reaching("gather_channels_staged", "cpu", "roi", "forward"):
        y = getattr(millpond, method)(x, rows, 7)
    assert_close(y, oracle.pool_boxes(method, array(x), boxes, (7, 7), 1)[0], scale=4)


@pytest.mark.parametrize("kind", ["ties", "special"])
@pytest.mark.parametrize("channels", [1, 3, 13])
def test_wide_bins_that_threads_share_match_the_oracle(cuda, channels, kind):
    rng = np.random.default_rng(channels)
    for layout in LAYOUTS:
        x = random_values(rng, (2, channels, 23, 90), pick(rng, FLOATS), kind)
        x[0, :, :, :40] = -math.inf
        x, boxes = layout(x.to(cuda)).requires_grad_(), draw_boxes(rng, 30, 2, x.shape[2:])
        values, pullback = oracle.pool_boxes("roi_pool", array(x), boxes, (4, 3), 1)
        rows = torch.tensor(boxes, dtype=torch.promote_types(x.dtype, torch.float32), device=cuda)
        with reaching("gather_bins", cuda, "roi", "forward"):
            y = millpond.roi_pool(x, rows, (4, 3))
        assert_close(y, values)
        assert_close(torch.autograd.grad(y, x, torch.ones_like(y))[0], pullback(np.ones(y.shape)))


@pytest.mark.parametrize("channels", [1, 3, 13])
@pytest.mark.parametrize(
    ("method", "sampling"), [("roi_align", (0,)), ("roi_align", (3,)), ("ps_roi_align", (0,)), ("ps_roi_pool", ())]
)
def test_wide_means_that_threads_share_match_the_oracle(cuda, method, sampling, channels):
    rng = np.random.default_rng(channels)
    for layout in LAYOUTS:
        x = random_values(rng, (2, channels * (6 if method.startswith("ps_") else 1), 23, 90), pick(rng, FLOATS))
        x, boxes = layout(x.to(cuda)), draw_boxes(rng, 30, 2, x.shape[2:])
        real = np.float64 if x.dtype == torch.float64 else np.float32
        rows = torch.tensor(boxes, dtype=torch.promote_types(x.dtype, torch.float32), device=cuda)
        with reaching("gather_bins", cuda, "roi", "forward"):
            y = getattr(millpond, method)(x, rows, (2, 3), 1, *sampling)
        assert_close(y, oracle.pool_boxes(method, array(x), boxes, (2, 3), 1, *sampling, real=real)[0], scale=4)


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("kind", ["ties", "special"])
def test_tall_bins_of_planes_keep_the_order_of_a_scan(target, kind):
    rng = np.random.default_rng(0)
    x = random_values(rng, (2, 3, 40, 53), pick(rng, target.floats), kind).requires_grad_()
    boxes = draw_boxes(rng, 30, 2, x.shape[2:])
    values, pullback = oracle.pool_boxes("roi_pool", array(x), boxes, (4, 5), 1)
    y = millpond.roi_pool(x, torch.tensor(boxes, dtype=torch.promote_types(x.dtype, torch.float32)), (4, 5))
    assert_close(y, values)
    assert_close(torch.autograd.grad(y, x, torch.ones_like(y))[0], pullback(np.ones(y.shape)))


@pytest.mark.parametrize("method", ["roi_align", "ps_roi_align", "ps_roi_pool", "rotated", "3d"])
def test_backward_is_the_transpose_of_forward(device, method, seeds):
    """For any corners at all, including those where rounding decides."""
    for seed in seeds(12):
        rng = np.random.default_rng(100 + seed)
        shape, boxes, size, scale, options = draw_problem(rng, method)
        boxes[:, 1:] = np.round(boxes[:, 1:]) if seed % 2 else boxes[:, 1:] * 1.01
        x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        y = call(method, x, x.new_tensor(boxes), size, scale, options)
        grad = torch.randn_like(y)
        assert (y * grad).sum().item() == pytest.approx((x * torch.autograd.grad(y, x, grad)[0]).sum().item(), abs=1e-9)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pyramid_sends_each_box_to_its_level(target, layout, dtype):
    rng = np.random.default_rng(0)
    maps = [
        torch.randn(2, 16, 256 // s, 320 // s).to(target.device, dtype).contiguous(memory_format=layout)
        for s in (4, 8, 16)
    ]
    rows = draw_boxes(rng, 60, 2, [256, 320])
    rows = rows[(rows[:, 3] > rows[:, 1]) & (rows[:, 4] > rows[:, 2])]
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    levels = np.floor(4 + np.log2(np.sqrt((rows[:, 3:] - rows[:, 1:3]).prod(1)) / 100)).clip(2, 4) - 2
    boxes = [torch.tensor(rows[rows[:, 0] == image, 1:], dtype=torch.float32, device=target.device) for image in (0, 1)]
    pool = millpond.MultiScaleRoIAlign(["a", "b", "c"], 5, 2, canonical_scale=100)
    y = pool({name: each.requires_grad_() for name, each in zip("abc", maps, strict=True)}, boxes, [(256, 320)] * 2)
    grad = torch.randn_like(y)
    for level, (x, actual) in enumerate(zip(maps, torch.autograd.grad(y, maps, grad), strict=True)):
        values, pullback = oracle.pool_boxes("roi_align", array(x), rows[levels == level], (5, 5), 0.25 / 2**level, 2)
        assert_close(y[levels == level], values, scale=4)
        assert_close(actual, pullback(array(grad)[levels == level]), scale=8)


@pytest.mark.parametrize(
    ("method", "sampling"), [*((method, ()) for method in UPRIGHT), ("roi_align", (1,)), ("ps_roi_align", (2,))]
)
def test_a_bad_box_gives_nan_and_harms_no_other(target, method, sampling):
    x = torch.randn(1, 32, 9, 9, device=target.device, requires_grad=True)
    boxes = x.new_tensor(
        [[0, 1, 1, math.nan, 5], [0, 1, 2, 5, 6], [0, -math.inf, 1, 4, 5], [0, -1e30, -1e30, 1e30, 1e30]]
    )
    y = getattr(millpond, method)(x, boxes, 2, 1, *sampling)
    assert y[[0, 2]].isnan().all() and y[3].isfinite().all()
    values, pullback = oracle.pool_boxes(method, array(x), array(boxes[1:2]), (2, 2), 1, *sampling)
    assert_close(y[1:2], values)
    grad = torch.ones_like(y) * x.new_tensor([math.nan, 1, math.nan, 0]).view(-1, 1, 1, 1)
    assert_close(torch.autograd.grad(y, x, grad)[0], pullback(np.ones_like(values)))


def test_an_infinite_gradient_reaches_only_its_own_pixels(target):
    x = torch.randn(1, 32, 12, 12, device=target.device, requires_grad=True)
    y = millpond.roi_align(x, x.new_tensor([[0, 0, 0, 8, 8]]), 8, sampling_ratio=1)
    grad = torch.ones_like(y)
    grad[0, 0, 1, 1] = math.inf
    (actual,) = torch.autograd.grad(y, x, grad)
    assert (~actual.isfinite()).nonzero().tolist() == [[0, 0, row, column] for row in (1, 2) for column in (1, 2)]


def test_a_thread_for_each_of_a_million_outputs_matches_the_oracle(cuda):
    """So many have their boxes read by a launch before."""
    rng = np.random.default_rng(0)
    x, boxes = torch.randn(2, 1, 22, 31, device=cuda), draw_boxes(rng, 30, 2, [22, 31])
    with reaching("gather_samples", cuda, "roi", "forward"):
        y = millpond.roi_align(x, x.new_tensor(boxes).repeat(700, 1), (8, 7), 1, 1)
    assert_close(y, np.tile(oracle.pool_boxes("roi_align", array(x), boxes, (8, 7), 1, 1)[0], (700, 1, 1, 1)), scale=4)


def test_a_box_longer_than_its_tap_list(device):
    """A GPU keeps a box's taps in shared memory, and has a slower way for those that do not fit."""
    x = torch.randn(1, 8, 3, 1200, device=device)
    boxes = np.array([[0, 0.25, 0.25, 1190.25, 2.25]])
    assert_close(
        millpond.roi_align(x, x.new_tensor(boxes), (1, 2)),
        oracle.pool_boxes("roi_align", array(x), boxes, (1, 2), 1)[0],
        4,
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_a_large_box_among_thousands_is_listed_in_pieces(cuda, channels):
    """So many boxes get small teams, whose lists do not hold all taps of the large one."""
    x = torch.randn(1, channels, 700, 900, device=cuda)
    boxes = small_boxes(np.random.default_rng(0), 30000, x.shape, cuda)
    boxes[7, 1:] = x.new_tensor([10.125, 20.125, 850.125, 650.125])
    with reaching("gather_bins", cuda, "roi", "forward"):
        y = millpond.roi_align(x, boxes, (14, 15))
    assert_close(y[7:8], oracle.pool_boxes("roi_align", array(x), array(boxes[7:8]), (14, 15), 1)[0], scale=1)


def test_modules_are_their_functions(device):
    x, rows = torch.randn(1, 3, 16, 16, device=device), torch.tensor([[0, 3.5, 4, 11, 9.5, 0.4]], device=device)
    boxes = rows[:, :5]
    assert torch.equal(
        millpond.RoIAlign(3, 0.5, 2, True, mode="max")(x, boxes),
        millpond.roi_align(x, boxes, 3, 0.5, 2, True, mode="max"),
    )
    assert torch.equal(
        millpond.RoIAlignRotated(3, 0.5, clockwise=True)(x, rows),
        millpond.roi_align_rotated(x, rows, 3, 0.5, clockwise=True),
    )
    pyramid = millpond.MultiScaleRoIAlign(["0", "1"], 3, 2, aligned=True)
    pooled = pyramid({"0": x, "1": x[..., ::2, ::2]}, [boxes[:, 1:]], [(32, 32)])
    torch.testing.assert_close(pooled, torchvision.ops.roi_align(x, boxes, 3, 0.5, 2, aligned=True))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
@pytest.mark.parametrize(("channels", "size"), [(1, (256, 200)), (3, (130, 224)), (20, (70, 90))])
def test_large_crops_of_few_channels(device, name, channels, size):
    x = torch.randn(2, channels, 150, 170, dtype=torch.float64, requires_grad=True)
    boxes = torch.tensor([[1, 3.25, 7.5, 160.5, 140], [0, -9, 20, 60.75, 200], [1, 50, 50, 58, 61]], dtype=x.dtype)
    expected = getattr(torchvision.ops, name)(x, boxes, size)
    actual, grad = getattr(millpond, name)(x.to(device), boxes.to(device), size), torch.randn_like(expected)
    assert_close(actual, array(expected))
    assert_close(torch.autograd.grad(actual, x, grad.to(device))[0], array(torch.autograd.grad(expected, x, grad)[0]))
