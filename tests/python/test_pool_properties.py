"""Random pooling problems, on every kernel, against the oracle."""

import dataclasses
import math
from unittest import mock

import numpy as np
import oracle_pool as oracle
import pytest
import torch
from support import (
    FLOATS,
    INSTRUCTION_SETS,
    INTEGERS,
    LAYOUTS,
    array,
    assert_close,
    assert_same_bits,
    channels_last,
    described,
    forcing,
    kernels,
    on_each,
    pick,
    random_values,
    reaching,
    shifted,
)

import millpond
from millpond._torch import adapter, runtime

MAXIMUM, AVERAGE = ("forward", "max backward"), ("forward", "average backward")
LP = ("Lp", "Lp forward", "Lp backward")
MIXED = ["any", "any", "any", "small", "unit_strides"]
# The styles of window that reach a kernel, if they are not just any.
STYLES = {
    "gather_small_windows": ["small"],
    "gather_small_windows_dilated": ["small_dilated"],
    "gather_slabs": ["any", "any", "disjoint"],
    "gather_strips": ["any", "runs"],
    "gather_channels": MIXED,
    "gather_rows": ["any", "any", "small", "undilated", "long"],
    "slide_lines": ["unit_strides"],
    "slide_tiles": ["unit_strides"],
    "slide_axes": ["undilated", "long", "long"],
    "split_windows": ["runs"],
    "split_runs": ["runs"],
    "split_runs_mirrored": ["unit_strides"],
    "spread_rows": ["undilated", "undilated", "long", "disjoint", "runs"],
    "split_pixels": ["any", "long", "runs"],
    "select_runs": ["runs"],
    "select_disjoint": ["disjoint"],
    "push_lines": ["unit_strides"],
    "push_winners": MIXED,
    "push_warp_bricks": MIXED,
}
ONLY_AVERAGES = ("split_pixels",)
ONLY_MAXIMA = ("gather_small_windows_dilated", "split_runs_staged", "gather_rows_staged")
WITH_MANY_CHANNELS = ("slide_axes", "gather_slabs", "gather_channels", "select_disjoint", "push_winners", "push_warp")


@dataclasses.dataclass
class Problem:
    shape: tuple
    arguments: dict
    axes: list = dataclasses.field(repr=False)

    def function(self, kind):
        prefix = "adaptive_" if "output_size" in self.arguments else ""
        return getattr(millpond, f"{prefix}{kind}_pool{len(self.axes)}d")


def draw_axes(rng, rank, style):
    """(length, kernel, stride, dilation) of each axis, in a style that suits one of the kernels."""
    longest = {1: 300, 2: 40, 3: 11}[rank]
    lengths = rng.integers(1, longest, rank).tolist()
    if style == "small":
        kernel, stride = pick(rng, [(2, 2), (3, 2), (3, 1)])
        return [(n, kernel, stride, 1) for n in lengths]
    if style == "small_dilated":
        kernel = pick(rng, [2, 3])
        return [(n, 1 if rank - at > 2 else kernel, 1, int(rng.integers(1, 7))) for at, n in enumerate(lengths)]
    if style == "unit_strides":
        lengths = [n * pick(rng, [1, 1, 3]) for n in lengths]
        return [(n, 1 if rank - at > 2 else int(rng.integers(1, 14)), 1, 1) for at, n in enumerate(lengths)]
    if style == "runs" and rng.random() < 0.6:
        taps = [pick(rng, [1, 3, 8])] * (rank - 1) + [8 * pick(rng, [1, 3, 40])]
        return [(k * pick(rng, [1, 1, 2]), k, k, 1) for k in taps]
    if style == "disjoint":
        taps = [*rng.integers(1, 5, rank - 1).tolist(), pick(rng, [1, 2, 2, 2, 3])]
        return [(n, k, k + pick(rng, [0, 0, 0, 1]), 1) for n, k in zip(lengths, taps, strict=True)]
    if style == "long":
        return [(n, int(rng.integers(1, {1: 400, 2: 24, 3: 7}[rank])), pick(rng, [1, 1, 2, 3, 5]), 1) for n in lengths]
    if style == "undilated":
        return [(n, int(rng.integers(1, 7)), int(rng.integers(1, 3)), 1) for n in lengths]
    return [(n, int(rng.integers(1, 7)), int(rng.integers(1, 5)), pick(rng, [1, 1, 2, 3])) for n in lengths]


def draw_problem(rng, kernel, device=None):
    if (device, kernel) == ("cpu", "slide_tiles"):  # It takes any windows, unlike CUDA's.
        return draw_problem_in_style(rng, kernel, pick(rng, MIXED), vectors=True)
    style = pick(rng, STYLES.get(kernel.removesuffix("_staged"), ["any"]))
    return draw_problem_in_style(rng, kernel, style, vectors=kernel.startswith(WITH_MANY_CHANNELS))


def draw_problem_in_style(rng, kernel, style, vectors=False):
    rank = 1 if kernel == "slide_lines" else int(rng.integers(2 if style.startswith("small") else 1, 4))
    leading = (*pick(rng, [(), (1,), (2,), (3,)]), pick(rng, [1, 3, 5, 8, 8, 16, 19, 24]))
    drawn = draw_axes(rng, rank, style)
    if kernel == "gather_strips":  # The wider a pixel, the shorter a strip.
        leading = (1, pick(rng, [4, 9, 17, 31, 65, 83, 150] if rank < 3 else [5, 19]))
    elif vectors and rng.random() < 0.4:  # Around a vector, and a group of four.
        leading = (*leading[:-1], pick(rng, [4, 7, 9, 15, 17, 31, 33, 64, 65, 83]))
    elif kernel == "split_runs":
        drawn[-1] = (drawn[-1][0] + pick(rng, [0, 0, 1, 15]), *drawn[-1][1:])
    elif (
        vectors or kernel.endswith(("staged", "slide_lines", "bricks", "rows"))
    ) and rng.random() < 0.6:  # More than one block.
        leading, drawn = (pick(rng, [1, 5, 18]),), [(n * {1: 20, 2: 3, 3: 4}[rank] + 1, *rest) for n, *rest in drawn]
    if style not in ("small", "small_dilated", "unit_strides") and rng.random() < 0.25:
        sizes = [pick(rng, [1, int(rng.integers(1, n + 4))]) for n, *_ in drawn]
        axes = [oracle.adaptive_axis(n, m) for (n, *_), m in zip(drawn, sizes, strict=True)]
        return Problem((*leading, *(n for n, *_ in drawn)), {"output_size": sizes}, axes)
    kind, ceil_mode = pick(rng, ["none", "even", "even", "pairs"]), bool(rng.integers(2))
    lengths, pads, axes = [], [], []
    for n, k, s, d in drawn:
        pair = (
            [int(rng.integers(k // 2 + 1))] * 2
            if kind == "even"
            else rng.integers((k - 1) * d + 2 if style == "small_dilated" else k + 1, size=2).tolist()
        )
        pads.append([0, 0] if kind == "none" else pair)
        lengths.append(max(n, (k - 1) * d + 1 - sum(pads[-1])))
        axes.append(oracle.sliding_axis(lengths[-1], k, s, *pads[-1], d, ceil_mode))
    _, taps, strides, dilations = zip(*drawn, strict=True)
    padding = pads if kind == "pairs" else [before for before, _ in pads]
    arguments = {
        "kernel_size": taps,
        "stride": strides,
        "padding": padding,
        "dilation": dilations,
        "ceil_mode": ceil_mode,
    }
    return Problem((*leading, *lengths), arguments, axes)


def draw_input(rng, problem, device, dtypes, kinds=("normal", "ties", "special")):
    layout = pick(rng, LAYOUTS)
    x = layout(random_values(rng, problem.shape, pick(rng, dtypes), pick(rng, kinds)).to(device))
    return x, layout if rng.random() < 0.7 else pick(rng, LAYOUTS), f"{problem} {x.dtype} strides {x.stride()}"


def check_gradient(rng, y, x, layout, pullback):
    grad = layout(random_values(rng, y.shape, y.dtype).to(x.device))
    (actual,) = torch.autograd.grad(y, x, grad, retain_graph=True)
    assert_close(actual, pullback(array(grad)))
    assert_same_bits(actual, torch.autograd.grad(y, x, grad)[0])


@on_each([pair for pair in kernels("pool", *MAXIMUM) if pair[1] not in ONLY_AVERAGES])
def test_max_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "pool", *MAXIMUM):
        for seed in seeds(100):
            rng = np.random.default_rng(seed)
            problem = draw_problem(rng, kernel, target.device)
            x, layout, description = draw_input(rng, problem, target.device, target.floats)
            values, indices, pullback = oracle.max_pool(array(x), problem.axes)
            with described(f"seed {seed}: {description}"):
                plain = problem.function("max")(x, **problem.arguments)
                assert_close(plain, values)
                assert (np.signbit(array(plain)) == np.signbit(values))[values == 0].all(), "the first zero must win"
                x.requires_grad_()
                y, actual_indices = problem.function("max")(x, **problem.arguments, return_indices=True)
                assert_close(actual_indices, indices)
                for output in (y, problem.function("max")(x, **problem.arguments)):
                    assert_close(output, values)
                    check_gradient(rng, output, x, layout, pullback)


@on_each([pair for pair in kernels("pool", *AVERAGE) if pair[1] not in ONLY_MAXIMA])
def test_average_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "pool", *AVERAGE):
        for seed in seeds(100):
            rng = np.random.default_rng(1000 + seed)
            problem = draw_problem(rng, kernel, target.device)
            x, layout, description = draw_input(rng, problem, target.device, target.floats)
            pads, divisor = bool(rng.integers(2)), pick(rng, [None, None, None, 5, -2])
            extra = (
                {} if "output_size" in problem.arguments else {"count_include_pad": pads, "divisor_override": divisor}
            )
            scales = 1 / (extra.get("divisor_override") or oracle.divisors(problem.axes, pads))
            values, pullback = oracle.sum_pool(array(x), problem.axes, scales)
            with described(f"seed {seed}: {description} {extra}"):
                y = problem.function("avg")(x.requires_grad_(), **problem.arguments, **extra)
                assert_close(
                    y, values, scale=max(1, np.max(np.abs(scales)) * math.prod(a[0][1] for a in problem.axes) ** 0.5)
                )
                assert_same_bits(y, problem.function("avg")(x, **problem.arguments, **extra))
                check_gradient(rng, y, x, layout, pullback)


def test_integers_are_exact(target, seeds):
    for seed in seeds(40):
        rng = np.random.default_rng(2000 + seed)
        problem = draw_problem(rng, "any")
        x, _, description = draw_input(rng, problem, target.device, INTEGERS, ("normal", "ties"))
        lowest = 0 if x.dtype == torch.bool else torch.iinfo(x.dtype).min
        values, indices, _ = oracle.max_pool(array(x), problem.axes, lowest)
        with described(f"seed {seed}: {description}"):
            y, actual_indices = problem.function("max")(x, **problem.arguments, return_indices=True)
            assert_close(y, values)
            assert_close(actual_indices, indices)
            small = x.long() // 2**20
            sums = oracle.sum_pool(array(small), problem.axes)[0]
            counts = oracle.divisors(problem.axes, True).reshape(sums.shape[-len(problem.axes) :])
            assert_close(problem.function("avg")(small, **problem.arguments), np.sign(sums) * (abs(sums) // counts))


@on_each(kernels("pool", *LP))
def test_lp_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "pool", *LP):
        for seed in seeds(40):
            rng = np.random.default_rng(3000 + seed)
            problem = draw_problem_in_style(rng, kernel, pick(rng, ["small", "unit_strides"]))
            x, layout, description = draw_input(rng, problem, target.device, target.floats, ["normal"])
            norm = pick(rng, [1, 2, 3, 1.5])
            x = x.abs_().requires_grad_()
            scales = math.prod(problem.arguments["kernel_size"]) / oracle.divisors(problem.axes, True)
            totals, pullback = oracle.sum_pool(array(x) ** norm, problem.axes, scales)
            slopes = np.where(totals == 0, 0, np.where(totals == 0, 1, totals) ** (1 / norm - 1))
            with described(f"seed {seed}: {description} norm {norm}"):
                y = problem.function("lp")(x, norm, **problem.arguments)
                assert_close(y, totals ** (1 / norm))
                grad = layout(random_values(rng, y.shape, y.dtype).to(x.device))
                assert_close(
                    torch.autograd.grad(y, x, grad)[0], pullback(array(grad) * slopes) * array(x) ** (norm - 1)
                )


@on_each(kernels("pool", "fractional forward"))
def test_fractional_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "pool", "fractional forward"):
        for seed in seeds(30):
            rng = np.random.default_rng(4000 + seed)
            rank = int(rng.integers(2, 4))
            lengths, taps = rng.integers(4, 20, rank).tolist(), rng.integers(1, 4, rank).tolist()
            sizes = [int(rng.integers(1, n - k + 2)) for n, k in zip(lengths, taps, strict=True)]
            samples = (rng.integers(0, 64, rank) / 64 + 1 / 128).astype(np.float32)  # Exact in every dtype.
            axes = [oracle.fractional_axis(*axis) for axis in zip(lengths, taps, sizes, samples, strict=True)]
            problem = Problem((2, pick(rng, [3, 8]), *lengths), {}, axes)
            x, layout, description = draw_input(rng, problem, target.device, FLOATS[:3])
            drawn = x.new_tensor(samples[::-1].tolist() if rank == 2 else samples.tolist()).expand(*x.shape[:2], rank)
            values, indices, pullback = oracle.max_pool(array(x), axes)
            with described(f"seed {seed}: {description}"):
                function = getattr(millpond, f"fractional_max_pool{rank}d")
                y, actual_indices = function(x.requires_grad_(), taps, sizes, None, True, drawn)
                assert_close(y, values)
                assert_close(actual_indices, indices)
                check_gradient(rng, y, x, layout, pullback)


@on_each(kernels("pool", "unpool"))
def test_unpool_keeps_the_last_duplicate(target, kernel, seeds):
    for seed in seeds(20):
        rng = np.random.default_rng(5000 + seed)
        rank = int(rng.integers(1, 4))
        shape = (2, pick(rng, [3, 37]), *rng.integers(1, 7, rank).tolist())
        planes = 2 * shape[1]
        x = pick(rng, LAYOUTS)(random_values(rng, shape, pick(rng, target.floats)).to(target.device)).requires_grad_()
        plane = math.prod(shape[2:]) * 2**rank
        indices = rng.integers(plane, size=shape)
        expected = np.zeros((planes, plane))
        for channel, (targets, values) in enumerate(
            zip(indices.reshape(planes, -1), array(x).reshape(planes, -1), strict=True)
        ):
            for index, value in zip(targets, values, strict=True):
                expected[channel, index] = value
        with reaching(kernel, target.name, "pool", "unpool"):
            y = getattr(millpond, f"max_unpool{rank}d")(
                x, pick(rng, LAYOUTS)(torch.tensor(indices, device=x.device)), 2
            )
        assert_close(y, expected.reshape(y.shape))
        grad = torch.randn_like(y)
        wanted = np.take_along_axis(array(grad).reshape(planes, -1), indices.reshape(planes, -1), 1)
        assert_close(torch.autograd.grad(y, x, grad)[0], wanted.reshape(shape))


@pytest.mark.parametrize(
    ("shape", "stride"), [((2, 9, 90, 101), 2), ((1, 9, 90, 101), 1), ((1, 5, 21, 30, 32), 2)], ids=str
)
def test_unpooling_a_large_channels_last_image(device, shape, stride):
    """The CPU goes in bands, unless the windows overlap or an index is bad."""
    rank = len(shape) - 2
    pool, unpool = (getattr(millpond, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    x = channels_last(torch.randn(shape, device=device))
    y, indices = pool(x, 2, stride, return_indices=True)
    expected = np.zeros((*shape[:2], math.prod(shape[2:])))
    np.put_along_axis(expected, array(indices.flatten(2)), array(y.flatten(2)), 2)
    assert_close(unpool(y, indices, 2, stride, output_size=shape[2:]), expected.reshape(shape))
    indices[(-1,) * len(shape)] = expected.shape[2]
    with pytest.raises(IndexError, match=f"index {expected.shape[2]} "):
        unpool(y, indices, 2, stride, output_size=shape[2:])
        millpond.check_errors()


@on_each(kernels("pool", "max backward"))
def test_windows_on_padding_alone_hide_no_others(target, kernel):
    x = torch.randn(2, 8, 3, 4, 5, device=target.device, requires_grad=True)
    padding, window = [[1, 1], [8, 7], [5, 5]], (1, 11, 9)
    axes = [
        oracle.sliding_axis(n, k, 1, *pair, 1, False) for n, k, pair in zip(x.shape[2:], window, padding, strict=True)
    ]
    with forcing(kernel):
        y = millpond.max_pool3d(x, window, 1, padding)
        check_gradient(np.random.default_rng(0), y, x, torch.Tensor.contiguous, oracle.max_pool(array(x), axes)[2])


@on_each(kernels("pool", "forward"))
@pytest.mark.parametrize("strides", [(600, 200, 1, 5000), (600, 1, 3, 1)], ids=["planar", "channels_last"])
def test_the_stride_of_a_row_of_one_element_does_not_matter(target, kernel, strides):
    x = torch.randn(1200, device=target.device).as_strided((2, 3, 200, 1), strides)
    axes = [oracle.sliding_axis(200, 40, 2, 0, 0, 1, False), oracle.sliding_axis(1, 1, 1, 0, 0, 1, False)]
    with forcing(kernel):
        y, indices = millpond.max_pool2d(x, (40, 1), (2, 1), return_indices=True)
    values, winners, _ = oracle.max_pool(array(x), axes)
    assert_close(y, values)
    assert_close(indices, winners)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("taps", [2, 3, 9, 14, 25, 49, 97, 290, 20_001])
def test_runs_may_start_and_end_within_a_vector(cuda, taps, dtype):
    rng = np.random.default_rng(taps)
    axes = [oracle.sliding_axis(3 * taps + 1, taps, taps, 0, 0, 1, False)]
    for kind in ("normal", "ties", "special"):
        x = shifted(random_values(rng, (2, 5, 3 * taps + 1), dtype, kind).to(cuda), by=int(rng.integers(8)))
        x[1, 2] = -math.inf
        runs = array(x)[..., :-1].reshape(2, 5, 3, taps)
        with reaching("split_windows", cuda, "pool", "forward", "Lp forward"):
            y, indices = millpond.max_pool1d(x, taps, return_indices=True)
            means, norms = millpond.avg_pool1d(x, taps), millpond.lp_pool1d(x, 2, taps)
        values, winners, _ = oracle.max_pool(array(x), axes)
        assert_close(y, values)
        assert_close(indices, winners)
        with np.errstate(invalid="ignore"):
            assert_close(means, runs.mean(3), scale=1)
        assert_close(norms, np.linalg.norm(runs, axis=3))


@pytest.mark.parametrize("shape", [(1, 1, 700, 701), (1, 3, 512, 512), (2, 8, 300, 300), (1, 37, 200, 201)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
def test_huge_windows(device, shape, layout):
    """A GPU cuts these among several blocks."""
    x = (torch.randn(shape, device=device).round() + 3).contiguous(memory_format=layout)
    planes = array(x).reshape(*shape[:2], -1)
    y, indices = millpond.adaptive_max_pool2d(x, 1, return_indices=True)
    assert_close(y.flatten(1), planes.max(2))
    assert_close(indices.flatten(1), planes.argmax(2))
    assert_close(millpond.adaptive_avg_pool2d(x, 1).flatten(1), planes.mean(2))


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("sides", [(1, 1, 400_003), (2, 301, 700), (50, 31, 270)], ids=str)
@pytest.mark.parametrize(
    ("kernel", "layout"), [("split_runs", torch.Tensor.contiguous), ("split_pixels", channels_last)]
)
def test_a_huge_average_is_summed_in_parts_of_any_axis(target, sides, kernel, layout):
    rng = np.random.default_rng(sides[0])
    x = layout(random_values(rng, (2, 3, *sides), pick(rng, target.floats)) + 1)
    with reaching(kernel, "cpu", "pool", "forward"):
        y = millpond.adaptive_avg_pool3d(x, (1, 1, 2))
    halves = array(x)[..., : (sides[2] + 1) // 2], array(x)[..., sides[2] // 2 :]
    assert_close(y.flatten(2), np.stack([half.mean((2, 3, 4)) for half in halves], 2))


@pytest.mark.parametrize(
    ("length", "kernel", "stride", "pads"), [(7, 3, 2, (1, 1)), (8, 3, 2, (0, 1)), (5, 4, 1, (1, 2))]
)
def test_same_padding_puts_the_odd_element_last(device, length, kernel, stride, pads):
    x = torch.randn(2, 3, length, device=device)
    axes = [oracle.sliding_axis(length, kernel, stride, *pads, 1, False)]
    assert_close(millpond.max_pool1d(x, kernel, stride, "same"), oracle.max_pool(array(x), axes)[0])


def test_billions_of_overlapping_runs_are_planned_for_cuda():
    """They are too many to number, so a team must take several channels. A dry run touches no element."""
    x, calls = torch.empty(1, 1, 1_000_000, dtype=torch.bfloat16).expand(300, 8, -1), []
    with adapter.standing_aside(), mock.patch.object(runtime, "NATIVE", runtime.NATIVE.dry("cuda", calls.append)):
        millpond.lp_pool1d(x, 2, 1025, 1)
    assert [(call.kernels, call.launches, call.workspace_bytes) for call in calls] == [(["split_windows"], 1, 0)]
