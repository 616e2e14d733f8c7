"""The gather family: seeded random calls give stock's values and strides, with our sums."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, INTEGERS, LAYOUTS, assert_same_bits, described, pick, random_values, served_by, strides_of
from torch.testing import assert_close

import millpond

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def draw_tensor(rng, shape, device, dtype=torch.float64):
    return pick(rng, LAYOUTS)(random_values(rng, shape, dtype).to(device))


def draw_subscript(rng, shape, device, picks):
    """Indices of any layout that broadcast, side by side or apart, some negative, and now and then a mask."""
    axes = sorted(rng.permutation(len(shape))[: pick(rng, [1, 1, 1, 2, 3])])
    subscript = [slice(None)] * (axes[-1] + 1)
    for axis in axes:
        lengths = [length if axis == axes[0] or rng.random() < 0.7 else 1 for length in picks]
        values = rng.integers(-shape[axis] * (rng.random() < 0.3), shape[axis], lengths)
        index = torch.tensor(
            values, dtype=pick(rng, [torch.int64, torch.int32]), device=pick(rng, [device] * 9 + ["cpu"])
        )
        subscript[axis] = pick(rng, LAYOUTS)(index)
    if len(axes) > 1 and rng.random() < 0.2:
        subscript[axes[-1]] = torch.arange(shape[axes[-1]], device=device) == 0
    return tuple(subscript)


def draw_table(rng):
    return [pick(rng, [1, 2, 3, 8, 20]) for _ in range(pick(rng, [1, 2, 2, 3, 4]))]


def subscript(rng, device):
    x = draw_tensor(rng, draw_table(rng), device)
    at = draw_subscript(rng, x.shape, device, pick(rng, [(0,), (5,), (300,), (4, 7), (2, 3, 4)]))
    return lambda x: x[at], [x]


def index_put(rng, device):
    x = draw_tensor(rng, draw_table(rng), device)
    at = draw_subscript(rng, x.shape, device, pick(rng, [(5,), (300,), (4, 7)]))
    shape = [length if rng.random() < 0.8 else 1 for length in x[at].shape[rng.integers(2) :]]
    indices = [None if isinstance(each, slice) else each for each in at]
    function = lambda x, values: torch.ops.aten.index_put_(x.clone(), indices, values, True)  # noqa: E731
    return function, [x, draw_tensor(rng, shape, device)]


def embedding(rng, device):
    rows, shape = pick(rng, [1, 5, 400]), pick(rng, [(), (0,), (9,), (30, 200)])
    index = torch.tensor(rng.integers(rows, size=shape), dtype=pick(rng, [torch.int64, torch.int32]), device=device)
    scales = rng.random() < 0.3 and index.numel() > 0  # Stock's launch on CUDA would fail.
    options = {"padding_idx": pick(rng, [None, 0, -1]), "scale_grad_by_freq": scales}
    return lambda table: F.embedding(index, table, **options), [draw_tensor(rng, (rows, pick(rng, [1, 3, 64])), device)]


def segments(rng, device):
    before, count, reduce = (
        pick(rng, [(), (), (2,)]),
        pick(rng, [1, 4, 60]),
        pick(rng, ["sum", "mean", "max", "min", "prod"]),
    )
    rows = pick(rng, [1, 9, 200])
    lengths = torch.tensor(rng.multinomial(rows, rng.dirichlet([0.5] * count), before), device=device)
    lengths = lengths.to(pick(rng, [torch.int64, torch.int32]))
    options = {"axis": len(before), "unsafe": rng.random() < 0.5, "initial": pick(rng, [None, 0, 0.5])}
    options |= {"lengths": lengths} if rng.random() < 0.6 else {"offsets": F.pad(lengths.cumsum(-1), (1, 0))}
    x = draw_tensor(rng, (*before, rows, *pick(rng, [(), (3,), (2, 8)])), device)
    return lambda x: torch.segment_reduce(x, reduce, **options), [x]


def bincount(rng, device):
    count, least = pick(rng, [0, 1, 500]), pick(rng, [0, 3, 300])
    index = torch.tensor(rng.integers(100, size=count), dtype=pick(rng, INTEGERS[:-1]), device=device)
    weights = random_values(rng, (count,), pick(rng, [*FLOATS, torch.int32]), "ties").to(device)
    return lambda: torch.bincount(index, weights, least), []


DRAWS = {
    subscript: "_index_put_impl_",
    index_put: "_index_put_impl_",
    embedding: "embedding_dense_backward",
    segments: "segment_reduce",
    bincount: "bincount",
}


def results_of(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = function(*leaves)
    grad = torch.arange(y.numel(), dtype=torch.float64, device=y.device).sin().view(y.shape)
    return [y, *(torch.autograd.grad(y, leaves, grad) if leaves else ())]


@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.__name__)
def test_stocks_values_and_strides(target, path, draw, seeds):
    if target.name == "metal":
        pytest.skip("the comparison needs float64")
    served = 0
    for seed in seeds(200):
        function, inputs = draw(np.random.default_rng(seed), target.device)
        expected, passed_on = results_of(function, inputs), millpond.stats()["passed_on"]
        with millpond.enable(only="gather"), described(f"seed {seed}: {[(x.shape, x.stride()) for x in inputs]}"):
            actual = []
            served += DRAWS[draw] in served_by(lambda: actual.extend(results_of(function, inputs)))  # noqa: B023
            assert_close(actual, expected, equal_nan=True)
            assert list(map(strides_of, actual)) == list(map(strides_of, expected))
            assert millpond.stats()["passed_on"] == passed_on
    assert served > len(seeds(200)) / 2


def test_row_gathers_are_exact(cuda, native, seeds):
    served = 0
    for seed in seeds(300):
        rng = np.random.default_rng(seed)
        x = draw_tensor(rng, [*draw_table(rng)[:2], pick(rng, [1, 3, 32, 602])], cuda, pick(rng, [*FLOATS, *INTEGERS]))
        at, dim = draw_subscript(rng, x.shape, cuda, pick(rng, [(1024,), (40, 50)])), int(rng.integers(-1, 2))
        index = pick(rng, LAYOUTS)(torch.randint(x.shape[dim], (1500,), device=cuda))
        for function in (lambda: x[at], lambda: x.index_select(dim, index)):  # noqa: B023
            expected = function()
            with millpond.enable(), described(f"seed {seed}: {x.shape} {x.stride()} {x.dtype}"):
                served += len(served_by(function))
                assert_same_bits(function(), expected)
                assert strides_of(function()) == strides_of(expected)
    assert served > len(seeds(300)) / 2


def test_a_table_larger_than_the_cache_is_gathered_in_slices(cuda, native):
    x, index = torch.randn(150_000, 132, device=cuda), torch.randint(150_000, (600_000,), device=cuda)
    expected = x[index]
    with millpond.enable():
        assert served_by(lambda: assert_same_bits(x[index], expected)) == {"index"}


def test_16_bit_sums_round_once(target, path):
    millpond.enable()
    index = torch.ones(4096, dtype=torch.int64, device=target.device)
    x = torch.ones(3, 8, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    for picked in (x[index], x[-index - 1], F.embedding(index, x), x[index[:, None], torch.arange(8)]):
        assert torch.autograd.grad(picked.sum(), x)[0][:, 0].tolist() == [0, 4096, 0]
    assert torch.segment_reduce(x[index], "mean", lengths=index.sum()[None]).tolist() == [[1] * 8]


def test_what_is_not_a_sum_stays_with_stock(device, path):
    x, index = torch.zeros(4, device=device), torch.tensor([1, 1], device=device)

    def calls():
        x[index] = 2
        x.index_put_((x > 0,), x.new_ones(()), accumulate=True)
        assert x[index].tolist() == [3, 3] and index.bincount().tolist() == [0, 2]

    with millpond.enable():
        passed_on = millpond.stats()["passed_on"]
        assert served_by(calls) == set()
        assert millpond.stats()["passed_on"] == passed_on


@pytest.mark.parametrize("indices", [([1, 4],), ([1, -5],), ([0, 0], [1, 3]), ([0, 1], [-4, 0])])
def test_a_bad_index_raises_and_the_cpu_writes_nothing(device, path, indices):
    x = torch.zeros(4, 3, device=device)
    with millpond.enable(), pytest.raises(IndexError, match=r"index_put: .*out of bounds"):
        x.index_put_(tuple(torch.tensor(each, device=device) for each in indices), x.new_ones(()), accumulate=True)
        millpond.check_errors()
    assert device == "cuda" or not x.any()


INDEX, ONES = torch.tensor([0, 1]), torch.ones(2, 3)
MALFORMED = [
    lambda: ONES.index_put((INDEX,), torch.ones(3, 3), accumulate=True),
    lambda: ONES.index_put((INDEX,), ONES.double(), accumulate=True),
    lambda: ONES.index_put((INDEX, INDEX, INDEX), ONES[0, 0], accumulate=True),
    lambda: ONES.index_put((INDEX, torch.tensor([0, 1, 2])), ONES[0, 0], accumulate=True),
    lambda: ONES[:0].index_put((INDEX,), ONES, accumulate=True),
    lambda: torch.segment_reduce(ONES, "sum", lengths=INDEX),
    lambda: torch.segment_reduce(ONES, "median", lengths=INDEX + INDEX),
    lambda: torch.bincount(-INDEX, ONES[:, 0]),
    lambda: torch.bincount(INDEX, ONES[0]),
]


@pytest.mark.parametrize("call", MALFORMED)
def test_a_malformed_call_gets_stocks_refusal(path, call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call()
    with millpond.enable(), pytest.raises(expected.type) as actual:
        call()
    assert str(actual.value) == str(expected.value)
