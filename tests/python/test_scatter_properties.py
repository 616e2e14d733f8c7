"""Random scatter problems, on every kernel, against the oracle."""

import dataclasses
import itertools

import numpy as np
import oracle_scatter as oracle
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
    described,
    forcing,
    kernels,
    on_each,
    pick,
    random_values,
    reaching,
)

import millpond
import millpond.torch_scatter

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
PASSES = ("forward", "backward")
ONLY_FOR_FLOATS = [
    *(
        ("cuda", name)
        for name in ("sort_groups", "search_index", "atomic_fixed_point", "atomic_claims", "atomic_buckets")
    ),
    *((name, "sort_short_groups") for name in INSTRUCTION_SETS),
]


@dataclasses.dataclass
class Problem:
    shape: tuple
    src_shape: tuple
    dim: int
    reduce: str
    include_self: bool
    index: torch.Tensor = dataclasses.field(repr=False)

    def __call__(self, base, src, **out):
        return millpond.scatter_reduce(
            base, self.dim, self.index, src, self.reduce, include_self=self.include_self, **out
        )

    def expected(self, base, src):
        return oracle.scatter_reduce(
            array(base), self.dim, array(self.index), array(src), self.reduce, self.include_self
        )


def draw_problem(rng, device):
    """Group sizes fall on both sides of each level of chunks, and widths on both sides of a vector."""
    entries = pick(rng, [1, 7, 100, 700, 700, 5000, 40000])
    widths = [(), (), (1,), (3,), (8,), (16,), (17,), (2, 4)] + [(136,), (264,)] * (entries <= 700)
    before, after = pick(rng, [(), (), (), (1,), (3,)]), pick(rng, widths[:5] if entries > 5000 else widths)
    slots, dim = pick(rng, [1, 2, 30, 300, pick(rng, [3, 5, 5, 17]) * min(entries, 700)]), len(before)
    src_shape = (*before, entries, *after)
    varies = pick(rng, [lambda axis: axis == dim] * 3 + [lambda axis: axis <= dim, lambda axis: True])
    values = rng.random([length if varies(axis) else 1 for axis, length in enumerate(src_shape)]) ** pick(rng, [1, 4])
    values = (np.sort(values, dim) if rng.random() < 0.2 else values) * slots
    index = torch.tensor(values.astype(np.int64), dtype=pick(rng, [torch.int64, torch.int32]), device=device)
    shape = [length + (rng.random() < 0.1) for length in src_shape]
    shape[dim] = slots
    index = pick(rng, LAYOUTS)(index).expand(src_shape)
    return Problem(tuple(shape), src_shape, dim, pick(rng, REDUCTIONS), bool(rng.integers(2)), index)


def draw_floats(rng, problem, shape, dtype, kind):
    if problem.reduce == "prod":  # Near 1 in size and a few zeros, so that long products stay in range.
        values = np.exp(rng.standard_normal(shape) / 100) * rng.choice([1, -1, 0], shape, p=[0.6, 0.39, 0.01])
        return pick(rng, LAYOUTS)(torch.from_numpy(values).to(problem.index.device, dtype))
    return pick(rng, LAYOUTS)(random_values(rng, shape, dtype, kind).to(problem.index.device))


def check_in_place(problem, base, src, expected, scale=None):
    updated = base.detach().clone()
    problem(updated, src.detach(), out=updated)
    assert_close(updated, expected, scale)


@on_each(kernels("scatter", *PASSES))
def test_floats_match_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "scatter", *PASSES):
        for seed in seeds(150):
            rng = np.random.default_rng(seed)
            problem, dtype = draw_problem(rng, target.device), pick(rng, target.floats)
            kind = pick(rng, ["normal", "ties", "special"])
            base, src = (draw_floats(rng, problem, each, dtype, kind) for each in (problem.shape, problem.src_shape))
            values, pullback = problem.expected(base, src)
            terms = problem.src_shape[problem.dim]
            scale = {
                "sum": terms**0.5 + np.nanmax(abs(np.where(np.isinf(values), 0, values)), initial=0),
                "mean": 1,
            }.get(problem.reduce)
            with described(f"seed {seed}: {problem} {dtype} {kind} strides {src.stride()} {problem.index.stride()}"):
                assert_close(problem(base, src), values, scale)
                check_in_place(problem, base, src, values, scale)
                y = problem(base.requires_grad_(), src.requires_grad_())
                assert_close(y, values, scale)
                assert_same_bits(y, problem(base, src))
                grad = pick(rng, LAYOUTS)(random_values(rng, y.shape, dtype).to(y.device))
                for actual, wanted in zip(
                    torch.autograd.grad(y, (base, src), grad), pullback(array(grad)), strict=True
                ):
                    assert_close(actual, wanted)


@on_each([pair for pair in kernels("scatter", "forward") if pair not in ONLY_FOR_FLOATS])
def test_integers_are_exact(target, kernel, seeds):
    with reaching(kernel, target.name, "scatter", "forward"):
        for seed in seeds(80):
            rng = np.random.default_rng(1000 + seed)
            problem, dtype = draw_problem(rng, target.device), pick(rng, INTEGERS)
            base, src = (
                pick(rng, LAYOUTS)(random_values(rng, each, dtype, pick(rng, ["normal", "ties"])).to(target.device))
                for each in (problem.shape, problem.src_shape)
            )
            if dtype != torch.bool and seed % 4 == 0:  # The extremes must not be taken for "nothing arrived".
                src.fill_(torch.iinfo(dtype).min if problem.reduce == "amax" else torch.iinfo(dtype).max)
            values = array(torch.from_numpy(problem.expected(base, src)[0]).to(dtype))
            with described(f"seed {seed}: {problem} {dtype}"):
                assert_close(problem(base, src), values)
                check_in_place(problem, base, src, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("kernel", "slots"),
    [
        ("atomic_fixed_point", 9),
        ("atomic_fixed_point", 500),
        ("atomic_claims", 500),
        ("atomic_buckets", 9),
        ("atomic_buckets", 500),
    ],
)
def test_fixed_point_sums_keep_each_target_s_own_scale(cuda, dtype, kernel, slots):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    groups = [
        ([least, 2 * least], 3 * least),
        ([info.max, info.max, -info.max], info.max),
        ([info.max, info.max], np.inf),
        ([1, info.eps / 4, -1], info.eps / 4),
        ([-0.0, -0.0], -0.0),
        ([-0.0, 0.0], 0.0),
        ([-np.inf, info.max, -np.inf], -np.inf),
        ([np.inf, 1, -np.inf], np.nan),
        ([1, np.nan], np.nan),
    ]
    src = torch.tensor([value for members, _ in groups for value in members], dtype=dtype, device=cuda)
    index = torch.tensor([slot for slot, (members, _) in enumerate(groups) for _ in members], device=cuda)
    with reaching(kernel, cuda, "scatter", "forward"):  # Flipped, as a sorted index needs no table.
        y = millpond.index_add(src.new_full((slots,), -0.0), 0, index.flip(0), src.flip(0))
    assert list(map(repr, y.tolist())) == [repr(float(total)) for _, total in groups] + ["-0.0"] * (slots - len(groups))


def draw_nearly_orderly_index(rng):
    """Sorted, but perhaps with one flaw of a kind that a sample would miss. Also returns the number of slots."""
    load = pick(rng, [0.5, 1, 3, 10, 40, 300])
    sizes = rng.poisson(load, int(pick(rng, [40, 3000, 150_000]) / load) + 3)
    sizes[1] += 2
    flaw, at = pick(rng, [None, None, None, "long group", "long gap", "swap"]), rng.integers(1, len(sizes))
    sizes[at] += 9000 * (flaw == "long group")
    gaps = [np.zeros(length, int) for length in (pick(rng, [0, 300]), 300 * (flaw == "long gap"), pick(rng, [0, 300]))]
    sizes = np.concatenate([gaps[0], sizes[:at], gaps[1], sizes[at:], gaps[2]])
    index = np.repeat(np.arange(len(sizes)), sizes)
    if flaw == "swap":
        pair = [rng.integers(len(index)), pick(rng, [0, -1])]
        index[pair] = index[pair[::-1]]
    return index, len(sizes)


@pytest.mark.parametrize(
    ("kernel", "reduce"),
    [
        ("atomic_fixed_point", "sum"),
        ("atomic_fixed_point", "mean"),
        ("atomic_buckets", "mean"),
        ("atomic_integers", "amax"),
        ("atomic_integers", "amin"),
    ],
)
def test_a_sorted_index_needs_no_table(cuda, kernel, reduce, seeds):
    for seed in seeds(40):
        rng = np.random.default_rng(seed)
        index, slots = draw_nearly_orderly_index(rng)
        outer, inner = pick(rng, [(1, 1), (1, 1), (1, 3), (2, 2), (1, 70 if len(index) < 20_000 else 2)])
        index = torch.tensor(index, device=cuda)[:, None].expand(outer, -1, inner)
        problem = Problem((outer, slots, inner), index.shape, 1, reduce, bool(rng.integers(2)), index)
        dtype, kind = pick(rng, FLOATS), pick(rng, ["normal", "ties", "special"])
        base, src = (draw_floats(rng, problem, each, dtype, kind) for each in (problem.shape, index.shape))
        values, pullback = problem.expected(base, src)
        with reaching(kernel, cuda, "scatter", "forward"), described(f"seed {seed}: {problem} {dtype} {kind}"):
            scale = {"sum": 30, "mean": 1}.get(reduce)
            check_in_place(problem, base, src, values, scale)
            y = problem(base, src.requires_grad_())
            assert_close(y, values, scale)
            assert_same_bits(y, problem(base, src))
            assert_close(torch.autograd.grad(y.sum(), src)[0], pullback(np.ones(y.shape))[1])


@pytest.mark.parametrize(("reduce", "kind"), [("sum", "normal"), ("mean", "normal"), ("sum", "special")])
@pytest.mark.parametrize(("shape", "dim"), [((1_500_000, 3), 0), ((5, 900_001), 1)], ids=["rows", "batches"])
def test_a_table_larger_than_the_cache(cuda, reduce, kind, shape, dim):
    rng = np.random.default_rng(0)
    src_shape = (*shape[:dim], 100_000, *shape[dim + 1 :])
    index = (rng.random(src_shape if dim else (src_shape[0], 1)) ** 3 * shape[dim]).astype(np.int64)
    problem = Problem(shape, src_shape, dim, reduce, True, torch.tensor(index, device=cuda).expand(src_shape))
    base, src = (random_values(rng, each, torch.float32, kind).to(cuda) for each in (shape, src_shape))
    with reaching("atomic_buckets", cuda, "scatter", "forward"):
        assert_close(problem(base, src), problem.expected(base, src)[0], 30)


@pytest.mark.parametrize(
    ("entries", "slots", "dtype"),
    [(4_500_001, 2_500_003, torch.float32), (3_000_000, 70_001, torch.float16), (90_000, 30_000_001, torch.float64)],
    ids=["chunks", "few targets", "slices"],
)
@pytest.mark.parametrize("kind", ["normal", "special"])
def test_buckets_larger_than_a_round_of_blocks(cuda, entries, slots, dtype, kind):
    rng = np.random.default_rng(0)
    index = (rng.random(entries) ** 3 * slots).astype(np.int64)
    base, src = (random_values(rng, length, dtype, kind).to(cuda) for length in (slots, entries))
    with np.errstate(invalid="ignore"):
        sums = array(base) + np.bincount(index, array(src), slots)
    index = torch.tensor(index, device=cuda)
    with reaching("atomic_buckets", cuda, "scatter", "forward"):
        assert_close(
            millpond.scatter_reduce(base, 0, index, src, "mean"), sums / array(index.bincount(minlength=slots) + 1), 1
        )
        assert_close(millpond.index_add(base, 0, index, src, out=base), sums, 30)


@pytest.mark.parametrize(("kernel", "zero"), [("atomic_fixed_point", 0.0), ("atomic_buckets", -0.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sums_on_one_scale_are_exact(cuda, kernel, zero, dtype, seeds):
    """Every term has its negative beside it, but for one in each target, which is among the least of all."""
    for seed in seeds(10):
        rng = np.random.default_rng(seed)
        pairs, slots = 20_000, pick(rng, [3, 1001, 30_000])
        terms, kept = (
            torch.tensor(
                rng.uniform(1, 2, count) * rng.choice([-1, 1], count) * 2.0 ** rng.integers(-44, top, count)
            ).to(dtype)
            for count, top in ((pairs, 0), (slots, -40))
        )
        kept[0] = 0
        index = torch.tensor(rng.integers(slots, size=pairs))
        index, src = torch.cat([index, torch.arange(slots), index]), torch.cat([terms, kept, -terms])
        with reaching(kernel, cuda, "scatter", "forward"):
            y = millpond.index_add(
                torch.full((slots,), zero, dtype=dtype, device=cuda), 0, index.to(cuda), src.to(cuda)
            )
        assert_same_bits(y, kept)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_crowded_buckets_match_the_oracle(cuda, dtype, seeds):
    """Some busy slots have only -0, and with 20 of them there are more crowds than tables."""
    for seed in seeds(8):
        rng = np.random.default_rng(seed)
        entries, slots, width = pick(rng, [70_000, 400_000]), pick(rng, [900, 200_000]), pick(rng, [1, 3])
        busy = rng.integers(slots, size=pick(rng, [1, 3, 20]))
        index = rng.integers(slots, size=entries)
        padding = np.arange(entries) > entries // 2 if seed % 2 else rng.random(entries) < 0.7
        index[padding] = rng.choice(busy, padding.sum())
        src = random_values(rng, (entries, width), dtype, pick(rng, ["normal"] * 3 + ["special"]))
        src[torch.tensor(index == busy[0]) & (len(busy) > 1)] = -0.0
        base, src = torch.full((slots, width), -0.0, dtype=dtype, device=cuda), src.to(cuda)
        rows = torch.tensor(index, device=cuda)[:, None].expand_as(src)
        problem = Problem(base.shape, src.shape, 0, pick(rng, ["sum", "mean"]), bool(rng.integers(2)), rows)
        with reaching("atomic_buckets", cuda, "scatter", "forward"), described(f"seed {seed}: {problem}"):
            y = problem(base, src)
            assert_close(y, problem.expected(base, src)[0], entries**0.5 if problem.reduce == "sum" else 1)
            assert len(busy) == 1 or y[busy[0]].signbit().all()


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("entries", "width"), [(2047, 264), (2049, 40), (8192, 3)])
def test_a_search_finds_long_groups_among_short_ones(cuda, reduce, entries, width):
    rng = np.random.default_rng(entries)
    index = torch.tensor((rng.random((entries, 1)) ** 4 * 900).astype(np.int64), device=cuda).expand(entries, width)
    problem = Problem((900, width), index.shape, 0, reduce, reduce != "amin", index)
    base, src = (draw_floats(rng, problem, each, torch.float32, "ties") for each in (problem.shape, index.shape))
    values, pullback = problem.expected(base, src)
    with reaching("search_index", cuda, "scatter", "forward"):
        y = problem(base, src.requires_grad_())
    assert_close(y, values)
    assert_close(torch.autograd.grad(y.sum(), src)[0], pullback(np.ones(y.shape))[1])


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("shape", "length"), [((5, 30), 67), ((3, 900), 4103), ((1, 300_000), 160_001)], ids=str)
def test_dense_columns_are_added_straight_from_their_index(target, reduce, shape, length):
    rng = np.random.default_rng(length)
    index = torch.tensor(rng.integers(shape[1], size=(shape[0], length)))
    index[0, length // 2 : length // 2 + 700] = 3  # A run, which is added another way.
    problem, dtype = Problem(shape, index.shape, 1, reduce, True, index), pick(rng, target.floats)
    base, src = (draw_floats(rng, problem, each, dtype, "ties") for each in (shape, index.shape))
    with reaching("push_table", "cpu", "scatter", "forward"):
        assert_close(problem(base, src), problem.expected(base, src)[0])
        for bad in (-1, shape[1]):
            index[-1, -11] = bad
            with pytest.raises(IndexError, match=f"index {bad} at position {index.numel() - 11} "):
                problem(base, src)


@pytest.mark.parametrize(
    ("reduce", "entries", "slots", "width"),
    [*((reduce, 9000, 70000, 131) for reduce in REDUCTIONS), ("mean", 110_000, 900_000, 9)],
)
def test_many_long_rows_that_are_not_vectors(cuda, reduce, entries, slots, width):
    rng = np.random.default_rng(0)
    index = torch.tensor((rng.random((entries, 1)) ** 6 * slots).astype(np.int64), device=cuda).expand(-1, width)
    problem = Problem((slots, width), index.shape, 0, reduce, reduce != "amin", index)
    base, src = (draw_floats(rng, problem, each, torch.float32, "ties") for each in (problem.shape, index.shape))
    values, pullback = problem.expected(base, src)
    with reaching("sort_groups", cuda, "scatter", "forward"):
        check_in_place(problem, base, src, values)
        y = problem(base, src.requires_grad_())
    assert_close(y, values)
    assert_close(torch.autograd.grad(y.sum(), src)[0], pullback(np.ones(y.shape))[1])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1027), (torch.float64, 531), (torch.int32, 515)], ids=str)
def test_rows_longer_than_a_slab(device, reduce, dtype, width):
    rng = np.random.default_rng(0)
    sizes = [1, 16, 0, 17, 33, 2000]  # Around a batch of rows, and past a chunk.
    index = torch.tensor(rng.permutation(np.repeat(range(len(sizes)), sizes)), device=device)[:, None].expand(-1, width)
    problem = Problem((len(sizes), width), index.shape, 0, reduce, True, index)
    base, src = (random_values(rng, each, dtype, "ties").to(device) for each in (problem.shape, index.shape))
    if reduce == "prod":
        src = 1 - 2 * (src < 0).to(dtype)
    values, pullback = problem.expected(base, src)
    with forcing("sort_groups"):
        check_in_place(problem, base, src, values)
        y = problem(base, src.requires_grad_(dtype.is_floating_point))
    assert_close(y, values)
    if dtype.is_floating_point:
        assert_close(torch.autograd.grad(y.sum(), src)[0], pullback(np.ones(y.shape))[1])


@pytest.mark.parametrize("width", [1, 8])
def test_one_giant_group_goes_through_every_level(device, width):
    entries = 8 * 64**3 + 777
    src = torch.randint(0, 4, (entries, width), device=device).float()
    index = (torch.arange(entries, device=device) > 5).long()
    with forcing("sort_groups"):
        y = millpond.index_add(src.new_zeros(2, width), 0, index, src)
    assert_close(y, np.stack([array(src[:6]).sum(0), array(src[6:]).sum(0)]), scale=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_plan_outlives_changes_to_its_index(target, reduce):
    index = torch.randint(0, 40, (900,), device=target.device)
    base, src = torch.randn(3, 40, 8, device=target.device), 1 + torch.randn(3, 900, 8, device=target.device) / 10
    spread = np.broadcast_to(array(index)[None, :, None], src.shape).copy()
    values, pullback = oracle.scatter_reduce(array(base), 1, spread, array(src), reduce, True)
    plan = millpond.ScatterPlan(index, 40)
    index.fill_(10**6)
    y = millpond.scatter_reduce(base, 1, plan, src.requires_grad_(), reduce)
    assert_close(y, values)
    assert_close(torch.autograd.grad(y.sum(), src)[0], pullback(np.ones(y.shape))[1])


@on_each(kernels("scatter", *PASSES))
@pytest.mark.parametrize(("entries", "width"), [(6, 1), (600, 1), (600, 16), (30000, 3)])
def test_terms_that_overflow_on_the_way_do_not_spoil_a_result(target, kernel, entries, width):
    index = torch.arange(entries, device=target.device) % 3
    for dtype in (each for each in target.floats if each != torch.float16):
        huge = 2.0 ** (1023 if dtype == torch.float64 else 127)
        src = torch.full((entries, width), huge, dtype=dtype, device=target.device)
        with forcing(kernel):
            total = millpond.index_add(src.new_zeros(3, width), 0, index, src, alpha=2.0**-20)
            src[0], src[-1], src[-2], src[1] = 0, -0.0, 0, np.inf
            product = millpond.index_reduce(src.new_ones(3, width), 0, index, src, "prod")
        assert_close(total, np.full((3, width), huge * 2.0**-20 * (entries / 3)))
        assert [repr(each) for each in product[:, 0].tolist()] == ["0.0", "nan", "-0.0"]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_few_slices_of_any_layout_are_updated_in_place(target, reduce):
    rng = np.random.default_rng(0)
    for order, dim, margin in itertools.product(itertools.permutations(range(4)), range(4), (0, 1)):
        shape = tuple(13 if axis == dim else length for axis, length in enumerate((2, 3, 4, 9)))
        src_shape = (*shape[:dim], 3, *shape[dim + 1 :])
        index = torch.tensor([4, 1, 4], device=target.device).view([3 if axis == dim else 1 for axis in range(4)])
        problem = Problem(shape, src_shape, dim, reduce, dim != 1, index.expand(src_shape))
        base, src = (draw_floats(rng, problem, each, torch.float32, "normal") for each in (shape, src_shape))
        whole = torch.empty_permuted([each + margin for each in shape], order, device=target.device).fill_(7)
        updated = whole[tuple(map(slice, shape))].copy_(base)
        with described(f"{order} {problem}"):
            assert_close(problem(updated, src, out=updated), problem.expected(base, src)[0])
        updated.fill_(7)
        assert (whole == 7).all()


@on_each([pair for pair in kernels("scatter", "forward") if pair[1] in ("sort_groups", "portable", "")])
def test_logsumexp_matches_the_oracle(target, kernel, seeds):
    for seed in seeds(30):
        rng = np.random.default_rng(7000 + seed)
        rows, width = pick(rng, [(9, 1100), (60, 1), (60, 3), (60, 16), (60, 70), (5000, 1), (5000, 21)])
        dtype, kind = pick(rng, target.floats), pick(rng, ["normal", "normal", "special"])
        src = random_values(rng, (rows, width), dtype, kind) * pick(rng, [1, 40])
        index = (rng.random(rows) ** 4 * 7).astype(np.int64)
        members, grad = array(src), random_values(rng, (9, width), dtype)
        with np.errstate(invalid="ignore"):
            totals = np.stack([np.logaddexp.reduce(members[index == slot], initial=-np.inf) for slot in range(9)])
            shares = np.exp(members - totals[index]) * array(grad)[index]
        src = pick(rng, LAYOUTS)(src.to(target.device)).requires_grad_()
        with forcing(kernel), described(f"seed {seed}: {rows} x {width} {dtype} {kind}"):
            y = millpond.torch_scatter.scatter_logsumexp(src, torch.tensor(index, device=src.device), 0, dim_size=9)
            assert_close(y, np.where(np.isin(range(9), index)[:, None], totals, 0))
            (actual,) = torch.autograd.grad(y, src, grad.to(src.device))
            is_finite = np.isfinite(totals[index])
            assert_close(actual[torch.tensor(is_finite, device=src.device)], shares[is_finite], scale=1)
