"""Edges, aggregate and edge_dot as users meet them: in every mode, stored, moved, and given bad input."""

import copy
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import millpond
from millpond._torch import adapter, operators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
SOURCE, TARGET = [0, 3, 3, 1, 4, 2, 0], [2, 0, 2, 2, 0, 3, 0]
KINDS = ("sum", "mean", "amax", "amin", "dot")
every_kind = pytest.mark.parametrize("kind", KINDS)


def edges_on(device="cpu"):
    return millpond.Edges(torch.tensor(SOURCE, device=device), torch.tensor(TARGET, device=device), (5, 4))


def ours(kind, edges):
    """A function of the rows at the sources, and of the weights or the rows at the targets."""
    if kind == "dot":
        return lambda a, b: millpond.edge_dot(a, b, edges)
    return lambda x, weight: millpond.aggregate(x, edges, kind, weight)


def written_out(kind):
    def function(x, other):
        if kind == "dot":
            return (x[SOURCE] * other[TARGET]).sum(-1)
        messages = x[SOURCE] * other[..., None]
        groups = ([edge for edge, end in enumerate(TARGET) if end == node] for node in range(4))
        return torch.stack([getattr(messages[group], kind)(0) if group else x[0] * 0 for group in groups])

    return function


def sample(kind, device="cpu", *leading):
    shapes = (5, 2, 3), (4, 2, 3) if kind == "dot" else (7, 2)
    return tuple(torch.randn(*leading, *shape, dtype=torch.float64, device=device) for shape in shapes)


def with_gradients(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = function(*leaves)
    return y, *torch.autograd.grad(y.square().sum(), leaves)


def assert_agrees(kind, function, device="cpu"):
    inputs = sample(kind, device)
    assert_close(with_gradients(function, *inputs), with_gradients(written_out(kind), *inputs))


@every_kind
def test_derivatives_to_the_third(device, path, kind):
    function, inputs = ours(kind, edges_on(device)), [each.requires_grad_() for each in sample(kind, device)]
    assert_agrees(kind, function, device)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)

    def slopes(*inputs):
        return torch.autograd.grad(function(*inputs).pow(3).sum(), inputs, create_graph=True)

    assert torch.autograd.gradgradcheck(slopes, inputs, fast_mode=True)


@every_kind
def test_both_paths_give_the_same_bits(device, native, kind):
    function, inputs = ours(kind, edges_on(device)), [each.float() for each in sample(kind, device)]
    with adapter.standing_aside():
        expected = with_gradients(function, *inputs)
    assert_close(with_gradients(function, *inputs), expected, rtol=0, atol=0)


@every_kind
def test_transforms(device, kind):
    function, reference, batch = ours(kind, edges_on(device)), written_out(kind), sample(kind, device, 3)

    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda *inputs: function(*inputs).square().sum(), (0, 1)), (0, None))

    assert_close(per_sample(function)(batch[0], batch[1][0]), per_sample(reference)(batch[0], batch[1][0]))
    inputs, tangents = sample(kind, device), sample(kind, device)
    expected = torch.func.jvp(reference, inputs, tangents)
    assert_close(torch.func.jvp(function, inputs, tangents), expected)
    with forward_ad.dual_level():
        assert_close(tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents)))), expected)


@every_kind
def test_vmap_over_graphs(kind):
    inputs, targets = sample(kind), torch.tensor([TARGET, TARGET[::-1]])

    def function(target):
        return ours(kind, millpond.Edges(torch.tensor(SOURCE), target, (5, 4)))(*inputs)

    assert_close(torch.vmap(function)(targets), torch.stack(list(map(function, targets))))


@every_kind
def test_edges_made_without_gradients_serve_training(device, path, kind):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            function = ours(kind, edges_on(device))
            function(*sample(kind, device))
        assert_agrees(kind, function, device)


@every_kind
def test_checkpoints_offloading_and_meta(path, kind):
    function = ours(kind, edges_on())
    assert_agrees(kind, lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda kept: torch.stack([kept, kept], -1), lambda kept: kept[..., 0]
    ):
        assert_agrees(kind, function)
    shapes = [each.shape for each in with_gradients(ours(kind, edges_on("meta")), *sample(kind, "meta"))]
    assert shapes == [each.shape for each in with_gradients(function, *sample(kind))]


@every_kind
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_edges_made_inside_and_outside(device, kind, backend):
    torch.compiler.reset()
    source, target = (torch.tensor(end, device=device) for end in (SOURCE, TARGET))

    def inside(x, other):
        return ours(kind, millpond.Edges(source, target, (x.shape[0], 4)))(x, other)

    for function in (inside, ours(kind, edges_on(device))):
        assert_agrees(kind, torch.compile(function, backend=backend, fullgraph=True, dynamic=True), device)


@every_kind
def test_compiled_autograd(path, kind):
    torch.compiler.reset()
    inputs = [each.requires_grad_() for each in sample(kind)]
    loss = ours(kind, edges_on())(*inputs).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_close([each.grad for each in inputs], with_gradients(written_out(kind), *inputs)[1:])


@every_kind
def test_an_exported_program_sorts_for_itself(kind):
    function, saved = ours(kind, edges_on()), io.BytesIO()
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, x, other: function(x, other)})()
    torch.export.save(torch.export.export(module, sample(kind)), saved)
    program = torch.export.load(io.BytesIO(saved.getvalue()))
    assert "sort_edges" in str(program.graph)
    assert_agrees(kind, program.module())


@every_kind
def test_each_operator_passes_opcheck_and_none_makes_messages(kind):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((operator, args, operator(*args, **(kwargs or {}))))
            return seen[-1][-1]

    with Watching():
        with_gradients(ours(kind, edges_on()), *sample(kind))
    assert (7, 2, 3) not in [each.shape for each in torch.utils._pytree.tree_leaves([out for *_, out in seen])]
    own = [(operator, args) for operator, args, _ in seen if operator.namespace == "millpond"]
    assert len(own) == 5
    for operator, args in own:
        torch.library.opcheck(operator, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@every_kind
def test_cuda_graphs_follow_new_edges(cuda, kind):
    source, target = (torch.tensor(end[::-1], device=cuda) for end in (SOURCE, TARGET))
    inputs, graph = sample(kind, cuda), torch.cuda.CUDAGraph()

    def step():
        return with_gradients(ours(kind, millpond.Edges(source, target, (5, 4))), *inputs)

    step()
    with torch.cuda.graph(graph):
        captured = step()
    source.copy_(source.flip(0))
    target.copy_(target.flip(0))
    graph.replay()
    assert_close(captured, with_gradients(written_out(kind), *inputs))


def test_16_bit_sums_round_once(target):
    nodes = torch.zeros(5000, dtype=torch.int64, device=target.device)
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    y = millpond.aggregate(x, millpond.Edges(nodes, nodes, 1))
    assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [[4992] * 8]


@every_kind
def test_numpy(kind):
    inputs, edges = sample(kind), millpond.Edges(np.array(SOURCE), TARGET, (5, 4))
    assert_close(ours(kind, edges)(*(each.numpy() for each in inputs)), written_out(kind)(*inputs).numpy())


def test_edges_outlive_changes_copies_and_moves(device):
    source, target = torch.tensor(SOURCE), torch.tensor(TARGET)
    edges = millpond.Edges(source, target, (5, 4))
    source.fill_(99)
    target.fill_(99)
    for each in (edges, pickle.loads(pickle.dumps(edges)), copy.deepcopy(edges)):
        assert (len(each), each.size, each.to("cpu")) == (7, (5, 4), each)
        assert_agrees("mean", ours("mean", each.to(device)), device)
    plan = millpond.ScatterPlan(torch.tensor(TARGET), 4).to(device)
    assert millpond.index_add(torch.zeros(4, device=device), 0, plan, torch.ones(7, device=device)).tolist() == [
        3,
        0,
        3,
        1,
    ]


def test_the_rows_of_an_edge_index_are_sorted(geometric):
    pairs = geometric.EdgeIndex([SOURCE, TARGET], sparse_size=(5, 4))
    assert_agrees("sum", ours("sum", millpond.Edges(pairs[0], pairs[1], pairs.sparse_size())))
    assert millpond.ScatterPlan(pairs[1], 4)._index_and_sort()[1] is not None


@pytest.mark.parametrize("ends", [([0, 5], [1, 1]), ([0, 1], [1, 4]), ([0, -1], [1, 1]), ([0, 1], [1, 2**32 + 1])])
def test_a_bad_node_number_raises_and_the_device_lives(target, ends):
    x = torch.ones(5, 2, device=target.device)
    with pytest.raises(IndexError, match=r"Edges: .*out of bounds"):
        millpond.aggregate(x, millpond.Edges(*(torch.tensor(end, device=target.device) for end in ends), (5, 4)))
        millpond.check_errors()
    assert millpond.aggregate(x, edges_on(target.device))[:, 0].tolist() == [3, 0, 3, 1]


ONES, NUMBERS = torch.ones(5, 2, 3), torch.tensor(SOURCE)
REFUSALS = {
    r"Edges: source has shape \[7\] and target \[2\]": lambda: millpond.Edges(NUMBERS, NUMBERS[:2], 5),
    "Edges: size is 5.0, but must be an integer": lambda: millpond.Edges(NUMBERS, NUMBERS, 5.0),
    "Edges: size is -1, but must not be negative": lambda: millpond.Edges(NUMBERS, NUMBERS, -1),
    "source has dtype float32, but must be int32 or int64": lambda: millpond.Edges(NUMBERS.float(), NUMBERS, 5),
    "aggregate: edges is a Tensor, but must be a millpond.Edges": lambda: millpond.aggregate(ONES, NUMBERS),
    "aggregate: reduce is 'prod', but must be sum": lambda: millpond.aggregate(ONES, edges_on(), "prod"),
    r"aggregate: x has shape \[4, 2, 3\], but must have shape \[5, 2, 3\]": lambda: millpond.aggregate(
        ONES[1:], edges_on()
    ),
    "aggregate: x has dtype int64": lambda: millpond.aggregate(ONES.long(), edges_on()),
    r"aggregate: weight has shape \[7, 3\]": lambda: millpond.aggregate(ONES, edges_on(), weight=torch.ones(7, 3)),
    r"edge_dot: b has shape \[5, 2, 3\]": lambda: millpond.edge_dot(ONES, ONES, edges_on()),
    r"edge_dot: a has shape \[5\]": lambda: millpond.edge_dot(ONES[:, 0, 0], ONES[:4, 0, 0], edges_on()),
    "all arrays must be of one library": lambda: millpond.aggregate(ONES, edges_on(), weight=np.ones(7)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(path, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        REFUSALS[message]()


def test_edges_are_sorted_once_each_way_and_only_when_needed(monkeypatch):
    sorts = {name: mock.Mock(wraps=getattr(operators, name)) for name in ("sort_edges", "reverse_edges")}
    for name, counted in sorts.items():
        monkeypatch.setattr(operators, name, counted)
    x, edges = torch.ones(5, 2), edges_on()
    millpond.aggregate(x, edges)
    assert [each.call_count for each in sorts.values()] == [1, 0]
    for _ in range(3):
        millpond.aggregate(x.requires_grad_(), edges).sum().backward()
    assert [each.call_count for each in sorts.values()] == [1, 1]
