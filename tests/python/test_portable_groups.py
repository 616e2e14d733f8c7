"""What the portable kernels do only on a GPU: share a long reduction among threads and groups, and sort."""

import math

import numpy as np
import oracle_graph
import oracle_pool
import oracle_roi
import pytest
import torch
from support import LAYOUTS, array, assert_close, assert_same_bits, forcing, on_each, pick, random_values

import millpond

pytestmark = on_each([("cuda", "portable"), ("metal", "")])


@pytest.fixture(autouse=True)
def _forced(kernel):
    with forcing(kernel):
        yield


def check_gradient(rng, y, x, pullback):
    grad = random_values(rng, y.shape, y.dtype).to(x.device)
    (actual,) = torch.autograd.grad(y, x, grad, retain_graph=True)
    assert_close(actual, pullback(array(grad)), scale=pullback(abs(array(grad))).max())
    assert_same_bits(actual, torch.autograd.grad(y, x, grad)[0])


# Teams along one axis and along three; parts, of one channel and of runs; and the same in the gradient.
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((3, 11, 700), (3,)),
        ((2, 5, 9, 10, 11), (2, 1, 2)),
        ((1, 2, 300_001), (1,)),
        ((1, 9, 530, 510), (1, 1)),
        ((2, 5, 2, 3), (40, 50)),
        ((1, 4, 1), (300_001,)),
    ],
    ids=str,
)
def test_long_windows_match_the_oracle(target, shape, size):
    rng = np.random.default_rng(sum(shape))
    axes = [oracle_pool.adaptive_axis(*pair) for pair in zip(shape[2:], size, strict=True)]
    for kind, layout in (("ties", LAYOUTS[0]), ("special", LAYOUTS[4]), ("normal", pick(rng, LAYOUTS))):
        x = layout(random_values(rng, shape, pick(rng, target.floats), kind).to(target.device)).requires_grad_()
        values, indices, pullback = oracle_pool.max_pool(array(x), axes)
        y, actual_indices = getattr(millpond, f"adaptive_max_pool{len(size)}d")(x, size, return_indices=True)
        assert_close(y, values)
        assert_close(actual_indices, indices)
        check_gradient(rng, y, x, pullback)
    values, pullback = oracle_pool.sum_pool(array(x), axes, 1 / oracle_pool.divisors(axes, True))
    assert_close(y := getattr(millpond, f"adaptive_avg_pool{len(size)}d")(x, size), values, scale=1)
    check_gradient(rng, y, x, pullback)


def test_a_long_norm(target):
    x = torch.rand(1, 5, 300_001).to(target.device).requires_grad_()
    norms = np.sqrt((array(x) ** 2).sum(2, keepdims=True))
    assert_close(y := millpond.lp_pool1d(x, 2, x.shape[2]), norms)
    assert_close(torch.autograd.grad(y.sum(), x)[0], array(x) / norms)


def test_the_least_integer_wins_at_its_first_place(target):
    x = torch.full((1, 1, 300_001), torch.iinfo(torch.int64).min, device=target.device)
    y, indices = millpond.adaptive_max_pool1d(x, 1, return_indices=True)
    assert (y.item(), indices.item()) == (torch.iinfo(torch.int64).min, 0)


@pytest.mark.parametrize("method", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
@pytest.mark.parametrize(
    ("sides", "count", "size"), [((530, 510), 2, (1, 1)), ((5, 6), 9000, (2, 2)), ((5, 6), 1, (60, 50))], ids=str
)
def test_large_bins_and_crowded_pixels_match_the_oracle(target, method, sides, count, size):
    rng = np.random.default_rng(count)
    channels = math.prod(size) if method.startswith("ps_") else 2
    x = random_values(rng, (1, channels, *sides), torch.float32, "ties").to(target.device).requires_grad_()
    # Whole lengths keep the positions of hundreds of samples exact in float32.
    distinct = np.array([[0, 0, 1, sides[1] - 1, sides[0] - 1], [0, -3, 0, sides[1] // 2, 4]], dtype=float)
    distinct[:, 1:] += 17 / 64
    drawn = np.arange(count) % 2
    values, pullback = oracle_roi.pool_boxes(method, array(x), distinct, size, 1)
    options = {"sampling_ratio": 0} if "align" in method else {}
    y = getattr(millpond, method)(x, x.new_tensor(distinct[drawn]), size, 1.0, **options)
    assert_close(y, values[drawn], scale=2)
    check_gradient(rng, y, x, lambda grad: pullback(np.stack([grad[drawn == n].sum(0) for n in (0, 1)])))


# A short last run and idle ones; more bins on a pixel than a table holds; more boxes than one list; teams.
@pytest.mark.parametrize("method", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
@pytest.mark.parametrize(
    ("channels", "count", "size"), [(16, 3, (1, 2)), (71, 40, (3, 2)), (17, 5, (23, 19)), (19, 700, (2, 2))], ids=str
)
def test_tabled_gradients_match_the_oracle(target, method, channels, count, size):
    rng = np.random.default_rng(channels)
    shape = (2, channels * (math.prod(size) if method.startswith("ps_") else 1), 11, 18)
    x = pick(rng, LAYOUTS)(random_values(rng, shape, torch.float32, "ties").to(target.device)).requires_grad_()
    corners = rng.integers(-3, 14, (count, 2)) + 17 / 64
    sides = rng.integers(1, pick(rng, [3, 12]), (count, 2))
    boxes = np.column_stack([rng.integers(2, size=count), corners, corners + sides])
    values, pullback = oracle_roi.pool_boxes(method, array(x), boxes, size, 1)
    options = {"sampling_ratio": 0} if "align" in method else {}
    y = getattr(millpond, method)(x, x.new_tensor(boxes), size, 1.0, **options)
    assert_close(y, values, scale=2)
    check_gradient(rng, y, x, pullback)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("lanes", [1, 8, 9])
def test_an_extreme_has_the_bits_of_its_first_member(target, reduce, lanes):
    """With or without a sort."""
    rng = np.random.default_rng(lanes)
    zeros = torch.tensor(rng.choice([-0.0, 0.0], (900, lanes)), dtype=torch.float32, device=target.device)
    index = torch.arange(900, device=target.device).remainder(30)[:, None].expand(-1, lanes)
    assert_same_bits(millpond.scatter_reduce(zeros[-30:], 0, index, zeros, reduce, include_self=False), zeros[:30])


@pytest.mark.parametrize("depth", [33, 700, 300_001])
def test_long_rows_of_an_edge(target, depth):
    rng = np.random.default_rng(depth)
    a, b = (random_values(rng, (3, depth), torch.float32).to(target.device) for _ in range(2))
    source, destination = rng.integers(3, size=(2, 5))
    edges = millpond.Edges(torch.tensor(source, device=a.device), torch.tensor(destination, device=a.device), 3)
    expected = oracle_graph.edge_dot(array(a), array(b), source, destination)[0]
    assert_close(millpond.edge_dot(a, b, edges), expected, scale=math.sqrt(depth))


# Both sides of the limits of one launch, one group and the most groups, with keys of one to four digits.
@pytest.mark.parametrize("count", [1, 2048, 2049, 9000, 524_289])
@pytest.mark.parametrize("slots", [1, 511, 512, 2**18 - 1, 2**18, 2**31 - 1])
def test_the_sort_is_stable(target, count, slots):
    rng = np.random.default_rng(count + slots)
    index = np.where(rng.random(count) < 0.3, slots - 1, rng.integers(slots, size=count))
    plan = millpond.ScatterPlan(torch.tensor(index, device=target.device), slots)
    keys, order = array(plan._sorted).reshape(2, count)
    np.testing.assert_array_equal(order, np.argsort(index, kind="stable"))
    np.testing.assert_array_equal(keys, index[order])
