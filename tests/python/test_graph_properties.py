"""Random graphs, on every kernel, against the oracle."""

import dataclasses

import numpy as np
import oracle_graph as oracle
import pytest
import torch
from support import (
    LAYOUTS,
    array,
    assert_close,
    assert_same_bits,
    described,
    kernels,
    on_each,
    pick,
    random_values,
    reaching,
)

import millpond

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REDUCTIONS = ("sum", "mean", "amax", "amin")


@dataclasses.dataclass
class Graph:
    sources: int
    targets: int
    row: tuple
    source: np.ndarray = dataclasses.field(repr=False)
    target: np.ndarray = dataclasses.field(repr=False)

    def edges(self, rng, device):
        ends = (torch.tensor(end, device=device, dtype=pick(rng, [torch.int64, torch.int32])) for end in self.ends())
        return millpond.Edges(*(pick(rng, LAYOUTS)(end) for end in ends), (self.sources, self.targets))

    def ends(self):
        return self.source, self.target


def draw_graph(rng):
    """Degrees fall on both sides of each level of chunks, and widths on both sides of a vector."""
    count = pick(rng, [0, 1, 7, 100, 700, 700, 5000, 70000])
    rows = [(), (1,), (3,), (8,), (2, 4), (17,), (4, 1), (3, 10), (2,), (6,), (13,), (40,), (64,), (100,)] + [
        (2, 3, 12),
        (136,),
        (602,),
    ] * (count <= 700)
    sources, targets = (pick(rng, [1, 2, 30, 300, 3 * min(count, 700) + 1]) for _ in range(2))
    source, target = ((rng.random(count) ** pick(rng, [1, 4]) * nodes).astype(np.int64) for nodes in (sources, targets))
    target = np.sort(target) if rng.random() < 0.2 else target
    return Graph(sources, targets, pick(rng, rows[:5] if count > 5000 else rows), source, target)


def draw_floats(rng, shape, dtype, device, kind="normal"):
    return pick(rng, LAYOUTS)(random_values(rng, shape, dtype, kind).to(device)).requires_grad_()


def check(rng, function, inputs, expected, terms):
    values, pullback = expected

    def scale_of(wanted):
        return terms**0.5 + np.abs(wanted[np.isfinite(wanted)]).max(initial=0)

    y = function(*inputs)
    assert_close(y, values, scale_of(values))
    with torch.no_grad():
        assert_same_bits(y, function(*inputs))
    grad = draw_floats(rng, y.shape, y.dtype, y.device)
    gradients = torch.autograd.grad(y, inputs, grad, retain_graph=True)
    for actual, wanted, again in zip(
        gradients, pullback(array(grad)), torch.autograd.grad(y, inputs, grad), strict=True
    ):
        assert_close(actual, wanted, scale_of(wanted))
        assert_same_bits(actual, again)


@on_each([pair for pair in kernels("graph", "products") if pair[1] != "gather_edge_ends"])
def test_aggregate_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "graph", "products"):
        for seed in seeds(150):
            rng = np.random.default_rng(seed)
            graph, dtype, reduce = draw_graph(rng), pick(rng, target.floats), pick(rng, REDUCTIONS)
            count, kind = len(graph.source), pick(rng, ["normal", "ties", "special"])
            shapes = [(graph.sources, *graph.row), (count, *graph.row[: rng.integers(len(graph.row) + 1)])]
            inputs = [draw_floats(rng, shape, dtype, target.device, kind) for shape in shapes[: pick(rng, [1, 2, 2])]]
            x, *weight = map(array, inputs)
            expected = oracle.aggregate(x, *graph.ends(), graph.targets, reduce, *weight, rounded=rounding_to(dtype))
            edges = graph.edges(rng, target.device)
            with described(f"seed {seed}: {reduce} of {graph} {dtype} {kind} {[each.stride() for each in inputs]}"):
                check(rng, aggregating(edges, reduce), inputs, expected, count)


def rounding_to(dtype):
    wide = torch.promote_types(dtype, torch.float32)
    return lambda messages: array(torch.from_numpy(messages).to(wide).to(dtype))


def aggregating(edges, reduce):
    return lambda x, weight=None: millpond.aggregate(x, edges, reduce, weight)


def multiplying(edges):
    return lambda a, b: millpond.edge_dot(a, b, edges)


@on_each([pair for pair in kernels("graph", "products") if pair[1] != "gather_neighbours"])
def test_edge_dot_matches_the_oracle(target, kernel, seeds):
    with reaching(kernel, target.name, "graph", "products"):
        for seed in seeds(80):
            rng = np.random.default_rng(1000 + seed)
            graph, dtype, kind = draw_graph(rng), pick(rng, target.floats), pick(rng, ["normal", "special"])
            shapes = [(nodes, *(graph.row or (5,))) for nodes in (graph.sources, graph.targets)]
            inputs = [draw_floats(rng, shape, dtype, target.device, kind) for shape in shapes]
            expected = oracle.edge_dot(*map(array, inputs), *graph.ends())
            with described(f"seed {seed}: {graph} {dtype} {kind} {[each.stride() for each in inputs]}"):
                check(rng, multiplying(graph.edges(rng, target.device)), inputs, expected, len(graph.source))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_hub_with_a_million_edges_each_way(device, reduce):
    rng, count = np.random.default_rng(0), 2**20 + 777
    spokes, hub = rng.integers(1, 5000, count), np.zeros(count, np.int64)
    order = rng.permutation(2 * count)
    graph = Graph(5000, 5000, (2,), np.concatenate([spokes, hub])[order], np.concatenate([hub, spokes])[order])
    x = torch.tensor(rng.integers(-3, 4, (5000, 2)), dtype=torch.float32, device=device, requires_grad=True)
    expected = oracle.aggregate(array(x), *graph.ends(), graph.targets, reduce)
    with reaching("gather_neighbours", device, "graph", "products"):
        check(rng, aggregating(graph.edges(rng, device), reduce), [x], expected, count)


@pytest.mark.parametrize("nodes", [2, 500, 600, 300_000, 2**27 + 5])
@pytest.mark.parametrize("count", [31, 4097, 70_001, 2_200_003])
def test_the_sort_is_exact_for_any_number_of_passes_and_blocks(cuda, nodes, count):
    for arrange in (lambda end: end, lambda end: end.sort().values, lambda end: end.sort(descending=True).values):
        source, target = torch.randint(50, (count,), device=cuda), arrange(torch.randint(nodes, (count,), device=cuda))
        owners, numbers = target.sort(stable=True)
        starts = torch.searchsorted(owners, torch.arange(nodes + 1, device=cuda))
        expected = torch.cat([owners, numbers, source[numbers], starts])
        assert torch.equal(torch.ops.millpond.sort_edges(source, target, 50, nodes), expected)
