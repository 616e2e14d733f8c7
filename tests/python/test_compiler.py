"""The pass over torch.compile's graphs: what it rewrites, and that results stay stock's."""

import collections
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import served_by
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import millpond
from millpond._torch.compiler.rewrite import rewrite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
NODES, EDGES, WIDTH = 11, 37, 6


def spread(index, like):
    return index.view(-1, *[1] * (like.ndim - 1)).expand(-1, *like.shape[1:])


def halves(like, count):
    return torch.arange(count, device=like.device) // 2


def added(x, t, messages):
    return x.new_zeros(x.shape[0], *messages.shape[1:], dtype=messages.dtype).index_add_(0, t, messages)


def reduced(how):
    return lambda x, w, s, t: torch.zeros_like(x).scatter_reduce(0, spread(t, x), x[s], how, include_self=False)


# Each takes the nodes' rows, the edges' weights, and their sources and targets.
FUSED = {
    "subscript": lambda x, w, s, t: added(x, t, x[s]),
    "index_select": lambda x, w, s, t: added(x, t, x.index_select(0, s) * w[:, None]),
    "gather": lambda x, w, s, t: torch.zeros_like(x).scatter_add(0, spread(t, x), x.gather(0, spread(s, x))),
    "weight first": lambda x, w, s, t: added(x, t, w.view(-1, 1) * x[s]),
    "two factors": lambda x, w, s, t: added(x, t, x[s] * w.unsqueeze(1) / 3 * w[:, None].cos()),
    "divided": lambda x, w, s, t: added(x, t, x[s] / (2 + w[:, None].sin())),
    "index_put": lambda x, w, s, t: x.index_put((t,), x[s] * w[:, None], accumulate=True),
    "negative indices": lambda x, w, s, t: x.index_put((t - NODES,), x[s - NODES], accumulate=True),
    "alpha": lambda x, w, s, t: x.index_add(0, t, x[s], alpha=-2),
    "repeated index": lambda x, w, s, t: x.scatter_add(0, t[:, None].repeat(1, WIDTH), x[s]),
    "int32": lambda x, w, s, t: added(x, t.int(), x[s.int()]),
    "heads": lambda x, w, s, t: added(x, t, x[s].view(-1, 2, 3) * torch.stack([w, -w], 1)[..., None]),
    "flattened heads": lambda x, w, s, t: added(x, t, (x.view(-1, 2, 3)[s] * w.view(-1, 1, 1)).flatten(1)),
    "second axis": lambda x, w, s, t: x.T.index_add(1, t, x.T[:, s] * w),
    "cast": lambda x, w, s, t: added(x, t, x.float()[s].double() * w[:, None]),
    "sum": reduced("sum"),
    "mean": reduced("mean"),
    "amax": reduced("amax"),
    "by the function": lambda x, w, s, t: millpond.index_add(torch.zeros_like(x), 0, t, x[s]),
}
UNFUSED = {
    "difference": lambda x, w, s, t: added(x, t, (x[s] - x[t]).tanh()),
    "product": lambda x, w, s, t: x.scatter_reduce(0, spread(t, x), x[s], "prod"),
    "mean with self": lambda x, w, s, t: x.scatter_reduce(0, spread(t, x), x[s], "mean"),
    "index per element": lambda x, w, s, t: x.gather(1, (s[:NODES, None] * t[:4]) % WIDTH).sin(),
    "two indices": lambda x, w, s, t: x[s, t % WIDTH - 2].sin() * w,
    "indices by a formula": lambda x, w, s, t: x[halves(x, 9)[:, None], halves(x, 8)].sin(),
    "indices apart": lambda x, w, s, t: x.view(-1, 2, 3)[s[:, None], :, t[:5] % 3].sin(),
    "index of two axes": lambda x, w, s, t: x[torch.stack([s, t], 1)].sin(),
    "broadcast values": lambda x, w, s, t: x.index_put((t,), w[:WIDTH], accumulate=True),
    "embedding": lambda x, w, s, t: added(x, t, F.embedding(s, x)),
    "padded embedding": lambda x, w, s, t: F.embedding(torch.stack([s, t]), x, padding_idx=2).sin(),
    "index_reduce": lambda x, w, s, t: x.index_reduce(0, t, x[s], "amin"),
    "vector": lambda x, w, s, t: x[:, 0].scatter_add(0, t, w)[s].sin(),
}
ATOMIC = ("index_put", "index_add", "aten.scatter", "index_reduce")


def sample(device="cpu", edges=EDGES):
    floats = (torch.randn(shape, dtype=torch.float64, device=device) for shape in ((NODES, WIDTH), (edges,)))
    return *floats, *torch.randint(NODES - 1, (2, edges), device=device)


def with_gradients(function, x, w, s, t):
    leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = function(*leaves, s, t)
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True, materialize_grads=True)


def rewritten(function, inputs, **options):
    """The operators that are left, after Inductor's decompositions and our pass, without its slow code generation."""
    operators = collections.Counter()

    def partition(module, *args, **kwargs):
        rewrite(module)
        operators.update(str(node.target) for node in module.graph.nodes if node.op == "call_function")
        return torch._functorch.partitioners.min_cut_rematerialization_partition(module, *args, **kwargs)

    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=lambda module, _: module, partition_fn=partition, decompositions=select_decomp_table()
    )
    expected = with_gradients(function, *inputs)
    with millpond.enable():
        assert_close(
            with_gradients(torch.compile(function, backend=backend, fullgraph=True, **options), *inputs),
            expected,
            rtol=1e-6,
            atol=1e-6,
        )
    assert not [name for name in operators if any(word in name for word in ATOMIC)]
    return operators


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_becomes_aggregate_in_both_passes(name, dynamic):
    operators = rewritten(FUSED[name], sample(), dynamic=dynamic)
    assert sum(count for operator, count in operators.items() if "millpond.aggregate" in operator) >= 2


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", UNFUSED)
def test_other_scatters_and_gathers_gradients_use_no_atomics(name, dynamic):
    assert any("millpond" in operator for operator in rewritten(UNFUSED[name], sample(), dynamic=dynamic))


def test_layers_over_one_graph_share_its_sorts():
    def layers(x, w, s, t):
        pairs = torch.stack([s, t])
        for _ in range(3):
            x = added(x, pairs[1], x[pairs[0]] * w.detach()[:, None]).tanh()
        return x

    operators = rewritten(layers, sample())
    assert (operators["millpond.sort_edges.compiled"], operators["millpond.aggregate.compiled"]) == (2, 6)


def test_messages_that_are_written_out_share_their_sorts_too(cuda):
    def layers(x, w, s, t):
        return UNFUSED["difference"](UNFUSED["difference"](x, w, s, t) / 1000, w, s, t) / 1000

    operators = rewritten(layers, sample(cuda, 70_000))
    # Both layers share one sort for their messages, and one for the gradient at each end of an edge.
    assert (operators["millpond.sort_edges.compiled"], operators["millpond.aggregate.compiled"]) == (3, 6)
    assert "millpond.scatter_reduce.compiled" not in operators


def test_sizes_that_depend_on_data():
    def masked(x, w, s, t):
        keep = w > 0
        return x.new_zeros(t.max().item() + 1, WIDTH).index_add_(0, t[keep], x[s[keep]])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert rewritten(masked, sample())["millpond.aggregate.compiled"] == 2


def compile_and_run(function, inputs, **options):
    torch.compiler.reset()
    results, code = run_and_get_code(with_gradients, torch.compile(function, fullgraph=True, **options), *inputs)
    return results, "\n".join(code)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_inductor_gives_stocks_results_without_atomics(device, name):
    function, inputs = (FUSED | UNFUSED)[name], sample(device)
    expected = with_gradients(function, *inputs)
    with millpond.enable():
        results, code = compile_and_run(function, inputs)
    assert_close(results, expected, rtol=1e-6, atol=1e-6)
    assert "torch.ops.millpond" in code and "atomic_add(" not in code


IMAGE_LAYERS = {
    "overlapping maximum": (lambda x: F.max_pool2d(x, 3, 2, 1), True),
    "adaptive maximum": (lambda x: F.adaptive_max_pool2d(x, 3), True),
    "dilated maximum": (lambda x: F.max_pool2d(x, 2, 2, dilation=2), True),
    "disjoint maximum": (lambda x: F.max_pool2d(x, 2), False),
    "volume": (lambda x: F.max_pool3d(x, 2), True),
    "line": (lambda x: F.max_pool1d(x[0], 2), False),
    "average": (lambda x: F.avg_pool2d(x, 3, 1, 1), False),
    "adaptive average": (lambda x: F.adaptive_avg_pool2d(x, 3), False),
    "unpooling": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_inductor_pools_without_atomics(device, name):
    layer, is_ours = IMAGE_LAYERS[name]
    inputs = torch.randn(2, 4, 8, 8, device=device), *sample(device)[1:]
    expected = with_gradients(lambda x, *_: layer(x), *inputs)
    with millpond.enable():
        results, code = compile_and_run(lambda x, *_: layer(x), inputs)
    assert_close(results, expected)
    assert "atomic_add(" not in code and is_ours == ("torch.ops.millpond" in code)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_is_left_to_inductor(device, mode):
    with millpond.enable():
        inputs = torch.randn(2, 4, 8, 8, device=device), *sample(device)[1:]
        _, code = compile_and_run(lambda x, *_: F.interpolate(x, scale_factor=1.5, mode=mode), inputs)
    assert "torch.ops.millpond" not in code


@pytest.mark.slow
def test_it_is_counted_and_traced_and_the_users_passes_run(device, monkeypatch, capfd):
    monkeypatch.setenv("MILLPOND_TRACE", "1")
    ran = []
    passes = {
        name: lambda _, name=name: ran.append(name) for name in ("joint_custom_pre_pass", "post_grad_custom_post_pass")
    }
    with millpond.enable(), torch._inductor.config.patch(passes):
        served = served_by(lambda: compile_and_run(FUSED["index_select"], sample(device)))
    assert served == {"sort_edges", "aggregate"} and set(ran) == set(passes)
    assert f"index_add of [{EDGES}, {WIDTH}] is rewritten to aggregate" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_one_graph_serves_every_batch(device, options):
    torch.compiler.reset()
    compiled = torch.compile(FUSED["index_select"], fullgraph=True, **options)
    with millpond.enable(), torch._dynamo.config.patch(error_on_recompile=True):
        for edges in (EDGES, 50, 23, 90) if "dynamic" in options else [EDGES] * 4:
            inputs = sample(device, edges)
            assert_close(with_gradients(compiled, *inputs), with_gradients(FUSED["index_select"], *inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_compiled_geometric_models_match_and_repeat(device, geometric, name):
    model, inputs = getattr(geometric.nn, name)(WIDTH, 8, 2).to(device, torch.float64), sample(device, 3000)

    def function(x, w, s, t):
        return model(x, torch.stack([s, t]))

    expected = with_gradients(function, *inputs)
    with millpond.enable():
        compiled, results = torch.compile(function), []
        assert "aggregate" in served_by(lambda: results.extend(with_gradients(compiled, *inputs) for _ in range(2)))
    assert_close(results[0], expected)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_an_ahead_of_time_package_runs_without_us(tmp_path):
    inputs, function = sample(), FUSED["index_select"]
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, x, w, s, t: function(x, w, s, t)})()
    with millpond.enable():
        torch._inductor.aoti_compile_and_package(
            torch.export.export(module, inputs), package_path=str(tmp_path / "layer.pt2")
        )
    torch.save((inputs, function(*inputs)), tmp_path / "example.pt")
    program = """
import torch, torch._inductor.codecache
inputs, expected = torch.load("example.pt")
torch.testing.assert_close(torch._inductor.aoti_load_package("layer.pt2")(*inputs), expected)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
