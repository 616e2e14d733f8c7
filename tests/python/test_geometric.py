"""PyTorch Geometric's layers give the same results fused, and whatever could tell the difference keeps PyG's path."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support import served_by
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import millpond
from millpond._torch import pyg_layers, runtime

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
NODES, EDGES, WIDTH = 30, 200, 8

# By the class whose message is fused: the layer, from torch_geometric.nn, and the names of its inputs.
LAYERS = {
    "MessagePassing": (lambda nn: neighbours_alone(nn), "x pairs"),
    "APPNP": (lambda nn: nn.APPNP(2, 0.1), "x pairs weight"),
    "ARMAConv": (lambda nn: nn.ARMAConv(WIDTH, 4, num_stacks=2, num_layers=2), "x pairs weight"),
    "CFConv": (lambda nn: filter_of_schnet(nn), "x pairs weight features"),
    "ChebConv": (lambda nn: nn.ChebConv(WIDTH, 4, 3), "x pairs"),
    "ClusterGCNConv": (lambda nn: nn.ClusterGCNConv(WIDTH, 4, 0.5), "x pairs"),
    "GATConv": (lambda nn: nn.GATConv(WIDTH, 3, heads=2, dropout=0.3), "x pairs"),
    "GATConv bipartite": (lambda nn: nn.GATConv((WIDTH, WIDTH), 3, edge_dim=WIDTH, concat=False), "two pairs features"),
    "GATv2Conv": (lambda nn: nn.GATv2Conv(WIDTH, 3, heads=2), "x pairs"),
    "GCN2Conv": (lambda nn: nn.GCN2Conv(WIDTH, 0.2), "x x pairs weight"),
    "GCNConv": (lambda nn: nn.GCNConv(WIDTH, 4), "x pairs weight"),
    "GCNConv reversed": (lambda nn: nn.GCNConv(WIDTH, 4, flow="target_to_source"), "x pairs"),
    "GINConv": (lambda nn: nn.GINConv(torch.nn.Linear(WIDTH, 4), train_eps=True), "x pairs"),
    "GINConv batched": (lambda nn: nn.GINConv(torch.nn.Identity()), "batch pairs"),
    "GatedGraphConv": (lambda nn: nn.GatedGraphConv(WIDTH, 2), "x pairs weight"),
    "GraphConv": (lambda nn: nn.GraphConv(WIDTH, 4, aggr="max"), "two pairs weight"),
    "LGConv": (lambda nn: nn.LGConv(), "x pairs weight"),
    "LabelPropagation": (lambda nn: nn.LabelPropagation(2, 0.5), "x pairs"),
    "MFConv": (lambda nn: nn.MFConv(WIDTH, 4), "x pairs"),
    "MixHopConv": (lambda nn: nn.MixHopConv(WIDTH, 4), "x pairs weight"),
    "PDNConv": (lambda nn: nn.PDNConv(WIDTH, 4, WIDTH, 5), "x pairs features"),
    "SAGEConv": (lambda nn: nn.SAGEConv(WIDTH, 4), "x pairs"),
    "SAGEConv bipartite": (lambda nn: nn.SAGEConv((WIDTH, WIDTH), 4, aggr="min"), "two pairs"),
    "SAGEConv by index": (lambda nn: nn.SAGEConv(WIDTH, 4, aggr="max", project=True), "x index"),
    "SGConv": (lambda nn: nn.SGConv(WIDTH, 4, 2), "x pairs weight"),
    "SSGConv": (lambda nn: nn.SSGConv(WIDTH, 4, 0.1, 2), "x pairs weight"),
    "SignedConv": (lambda nn: nn.SignedConv(WIDTH, 4, True), "x pairs pairs"),
    "SimpleConv": (lambda nn: nn.SimpleConv("mean", "self_loop"), "x pairs weight"),
    "TAGConv": (lambda nn: nn.TAGConv(WIDTH, 4), "x pairs weight"),
    "TransformerConv": (lambda nn: nn.TransformerConv(WIDTH, 3, heads=2, dropout=0.3, beta=True), "x pairs"),
    "TransformerConv bipartite": (lambda nn: nn.TransformerConv((WIDTH, WIDTH), 3), "two pairs"),
    "WLConvContinuous": (lambda nn: nn.WLConvContinuous(), "x pairs weight"),
}


@pytest.fixture(autouse=True)
def _every_softmax_is_long_enough(monkeypatch):
    monkeypatch.setattr(pyg_layers, "LEAST_SCORES", dict.fromkeys(pyg_layers.LEAST_SCORES, 1))


def neighbours_alone(nn):
    class Neighbours(nn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    return Neighbours("mean")


def filter_of_schnet(nn):
    return nn.models.schnet.CFConv(WIDTH, 4, 6, torch.nn.Linear(WIDTH, 6), 5.0)


def inputs_for(geometric, names, device="cpu"):
    def floats(*shape):
        return (0.1 + torch.rand(shape, dtype=torch.float64, device=device)).requires_grad_()

    x, pairs = floats(NODES, WIDTH), torch.randint(NODES - 3, (2, EDGES), device=device)
    inputs = {"x": x, "two": (x, floats(NODES - 1, WIDTH)), "batch": floats(2, NODES, WIDTH), "pairs": pairs}
    inputs |= {"weight": floats(EDGES), "features": floats(EDGES, WIDTH)}
    inputs["index"] = geometric.EdgeIndex(pairs, sparse_size=(NODES, NODES))
    return [inputs[name] for name in names.split()]


def results_of(layer, inputs):
    torch.manual_seed(1)
    y = layer(*inputs)
    leaves = [
        each for each in torch.utils._pytree.tree_leaves([inputs, list(layer.parameters())]) if each.requires_grad
    ]
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True) if y.requires_grad else ()


def is_fused(layer, inputs):
    """Either way, it must give what it does without millpond."""
    expected, actual = results_of(layer, inputs), []
    with millpond.enable():
        served = served_by(lambda: actual.extend(results_of(layer, inputs)))
    assert_close(actual, expected)
    return "aggregate" in served


def test_every_fused_class_is_tested():
    assert {name.split()[0] for name in LAYERS} == {*pyg_layers.SCALED_NEIGHBOURS, "TransformerConv"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_fused_with_the_same_results(geometric, device, path, name):
    make, names = LAYERS[name]
    assert is_fused(make(geometric.nn).to(device, torch.float64), inputs_for(geometric, names, device))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "TransformerConv"])
def test_autocast_gives_pygs_dtype(geometric, device, name):
    layer = LAYERS[name][0](geometric.nn).to(device).eval()
    x, pairs = inputs_for(geometric, "x pairs", device)
    with torch.autocast(device, torch.bfloat16):
        expected = layer(x.float(), pairs)
        with millpond.enable():
            assert_close(layer(x.float(), pairs), expected, rtol=0.05, atol=0.05)


def with_own_message(nn):
    class Doubling(nn.SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    return Doubling(WIDTH, 4)


def with_own_update(nn):
    class Squaring(nn.SAGEConv):
        def update(self, inputs):
            return inputs**2

    return Squaring(WIDTH, 4)


def changed(change):
    def make(nn):
        change(layer := nn.SAGEConv(WIDTH, 4))
        return layer

    return make


def explain(layer):
    layer.explain, layer._edge_mask, layer._loop_mask = True, torch.rand(EDGES), torch.ones(EDGES, dtype=torch.bool)


LEFT_ALONE = {
    "own message": with_own_message,
    "own update": with_own_update,
    "message of the instance": changed(lambda layer: setattr(layer, "message", lambda x_j: -x_j)),
    "message hook": changed(lambda layer: layer.register_message_forward_hook(lambda _, __, out: 2 * out)),
    "aggregate hook": changed(lambda layer: layer.register_aggregate_forward_hook(lambda _, __, out: out + 1)),
    "propagate hook": changed(lambda layer: layer.register_propagate_forward_hook(lambda _, __, out: out + 1)),
    "aggregation's hook": changed(lambda layer: layer.aggr_module.register_forward_hook(lambda _, __, out: -out)),
    "explain": changed(explain),
    "decomposed": lambda nn: nn.GCNConv(WIDTH, 4, decomposed_layers=2),
    "other aggregation": lambda nn: nn.SAGEConv(WIDTH, 4, aggr="std"),
    "several aggregations": lambda nn: nn.SAGEConv(WIDTH, 4, aggr=["sum", "max"]),
    "other message": lambda nn: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 4)),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_could_tell_the_difference_keeps_pygs_path(geometric, name):
    assert not is_fused(LEFT_ALONE[name](geometric.nn).double(), inputs_for(geometric, "x pairs"))


def test_a_sparse_matrix_and_edge_features_in_values_keep_pygs_path(geometric):
    x, pairs, features = inputs_for(geometric, "x pairs features")
    layer = geometric.nn.TransformerConv(WIDTH, 3, edge_dim=WIDTH).double()
    assert not is_fused(layer, [x, pairs, features])
    matrix = geometric.utils.to_torch_csr_tensor(pairs, size=NODES).double()
    with millpond.enable():
        assert "aggregate" not in served_by(lambda: geometric.nn.GINConv(torch.nn.Identity())(x, matrix))


@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
def test_attention_weights_are_returned(geometric, name):
    layer, inputs = LAYERS[name][0](geometric.nn).double().eval(), inputs_for(geometric, "x pairs")
    expected = layer(*inputs, return_attention_weights=True)
    with millpond.enable():
        assert_close(layer(*inputs, return_attention_weights=True), expected)


def test_softmax_by_index_and_by_pointer(geometric, device):
    index = torch.tensor([0, 0, 2, 2, 2, 3], device=device)
    x = torch.randn(6, 6, dtype=torch.float64, device=device, requires_grad=True)
    for options in ({}, {"num_nodes": 9}, {"dim": -1}, {"ptr": index.new_tensor([0, 2, 2, 5, 6])}):

        def results():
            y = geometric.utils.softmax(x, index, **options).mul_(2)  # noqa: B023
            return y, torch.autograd.grad(y.sin().sum(), x)

        expected = results()
        with millpond.enable(only="graph"):
            assert served_by(lambda: assert_close(results(), expected)) == {"softmax"}  # noqa: B023


def test_disable_restores_all_and_layers_copy_as_before(geometric):
    layer, inputs = geometric.nn.GCNConv(WIDTH, 4).double(), inputs_for(geometric, "x pairs")

    def functions():
        base = geometric.nn.MessagePassing
        return type(layer).propagate, base.propagate, base._set_jittable_templates, geometric.nn.conv.gat_conv.softmax

    before, names = functions(), list(layer.state_dict())
    with millpond.enable():
        layer(*inputs)
        copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        assert list(layer.state_dict()) == names and b"millpond" not in pickle.dumps(layer)
    assert functions() == before
    assert all(is_fused(each, inputs) for each in copies)
    with millpond.enable(only=["scatter", "gather"]):
        assert "aggregate" not in served_by(lambda: layer(*inputs))


def test_checkpoints_transforms_and_second_derivatives(geometric):
    layer, (x, pairs, weight) = geometric.nn.GCNConv(WIDTH, 4).double(), inputs_for(geometric, "x pairs weight")

    def results():
        y = checkpoint(layer, x, pairs, weight, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        by_transform = torch.func.grad(lambda x: layer(x, pairs).sin().sum())(x)
        return torch.autograd.grad(slope.square().sum(), (x, weight)), by_transform

    expected = results()
    with millpond.enable():
        assert_close(results(), expected)


@pytest.mark.parametrize("name", ["GCNConv", "SGConv"])
def test_scripted_and_exported_layers_hold_stock_operators(geometric, name):
    inputs = [each.detach() for each in inputs_for(geometric, "x pairs")]
    with millpond.enable():
        layer = getattr(geometric.nn, name)(WIDTH, 4, add_self_loops=False).double()
        program = torch.export.export(layer, tuple(inputs))
        assert "millpond" not in str(program.graph)
        assert_close(program.module()(*inputs), layer(*inputs))
        if hasattr(torch.jit, "script"):
            scripted = torch.jit.script(layer)
            assert "millpond::" not in str(scripted.inlined_graph)
            assert_close(scripted(*inputs), layer(*inputs))


def test_an_untested_version_is_left_alone_with_one_warning(geometric, monkeypatch):
    monkeypatch.setattr(geometric, "__version__", "9.0.0")
    runtime.warn_once.cache_clear()
    layer, inputs = geometric.nn.SAGEConv(WIDTH, 4).double(), inputs_for(geometric, "x pairs")
    with pytest.warns(UserWarning, match="PyTorch Geometric 9.0.0") as warned:
        assert not is_fused(layer, inputs) and not is_fused(layer, inputs)
    assert len(warned) == 1


def test_enable_before_the_import(geometric):
    program = """
import sys, torch, millpond
millpond.enable()
assert "torch_geometric" not in sys.modules
from millpond._bench.models import import_geometric
import_geometric().nn.GAT(4, 4, 1)(torch.ones(2, 4), torch.randint(2, (2, 2**16)))
assert {"aggregate", "softmax"} <= millpond.stats()["served"].keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
