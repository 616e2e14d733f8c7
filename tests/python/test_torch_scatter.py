"""millpond.torch_scatter against NumPy, group by group."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from conformance.graph_cases import through_onnx
from support import array, assert_close

import millpond
from millpond import torch_scatter

INDEX, SIZE = [0, 0, 0, 2, 2, 3], 5
INDPTR = [0, 3, 3, 5, 6, 6]
REDUCERS = {"sum": (np.sum, 0), "mean": (np.mean, 0), "mul": (np.prod, 1), "min": (np.min, 0), "max": (np.max, 0)}


def by_group(src, function, empty):
    groups = [array(src)[np.array(INDEX) == slot] for slot in range(SIZE)]
    return np.stack([function(group, 0) if len(group) else np.full(src.shape[1:], empty) for group in groups])


def log_sum_exp(group, axis):
    return np.logaddexp.reduce(group, axis)


@pytest.fixture
def src(target):
    return torch.randn(6, 3, device=target.device)


@pytest.fixture
def index(target):
    return torch.tensor(INDEX, device=target.device)


@pytest.mark.parametrize("reduce", REDUCERS)
def test_reductions(src, index, reduce):
    expected = by_group(src, *REDUCERS[reduce])
    assert_close(torch_scatter.scatter(src, index, 0, dim_size=SIZE, reduce=reduce), expected)
    assert_close(torch_scatter.scatter(src.T, index, reduce=reduce), expected[:4].T)
    assert_close(torch_scatter.scatter(src, millpond.ScatterPlan(index, SIZE), 0, reduce=reduce), expected)
    assert_close(torch_scatter.segment_coo(src, index, dim_size=SIZE, reduce=reduce), expected)
    assert_close(torch_scatter.segment_csr(src, index.new_tensor(INDPTR), reduce=reduce), expected)


def test_the_first_winner_takes_the_gradient(index):
    src = torch.tensor([1.0, 4, 4, -2, -2, 7], device=index.device, requires_grad=True)
    values, winners = torch_scatter.scatter_max(src, index, dim_size=SIZE)
    assert (values.tolist(), winners.tolist()) == ([4, 0, -2, 7, 0], [1, 6, 3, 5, 6])
    assert torch.autograd.grad(values.sum(), src)[0].tolist() == [0, 1, 0, 1, 0, 1]
    assert torch_scatter.segment_min_csr(src, index.new_tensor([1, 3, 5]))[1].tolist() == [1, 3]


def test_a_given_out_joins_in(src, index):
    def into(function):
        out = torch.ones(SIZE, 3, device=src.device)
        function(src, index, 0, out)
        return out

    assert_close(into(torch_scatter.scatter_sum), by_group(src, np.sum, 0) + 1)
    assert_close(into(torch_scatter.scatter_mean), (by_group(src, np.sum, 0) + 1) / np.array([[3], [1], [2], [1], [1]]))
    assert_close(into(torch_scatter.scatter_max), np.maximum(by_group(src, np.max, 1), 1))
    assert_close(into(torch_scatter.scatter_logsumexp), np.logaddexp(by_group(src, log_sum_exp, -np.inf), 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [0, 1e4], ids=["near_zero", "where_exp_overflows"])
def test_softmax_is_stable(src, index, dtype, offset):
    src = (src + offset).to(dtype)
    src[1, 0] = -torch.inf
    totals = by_group(src, log_sum_exp, 0)
    assert_close(torch_scatter.scatter_logsumexp(src, index, 0, dim_size=SIZE), totals)
    assert_close(torch_scatter.scatter_log_softmax(src, index, 0), array(src) - totals[INDEX])
    assert_close(torch_scatter.scatter_softmax(src, index, 0), np.exp(array(src) - totals[INDEX]))


def test_std_and_gathers(src, index):
    expected = by_group(src, lambda group, axis: np.std(group, axis, ddof=len(group) > 1), 0)
    assert_close(torch_scatter.scatter_std(src, index, 0, dim_size=SIZE), expected)
    assert_close(torch_scatter.gather_coo(src[:SIZE], index), array(src)[INDEX])
    assert_close(torch_scatter.gather_csr(src[:SIZE], index.new_tensor(INDPTR)), array(src)[INDEX])


@pytest.mark.parametrize("name", ["sum", "mean", "mul", "max", "softmax", "log_softmax", "logsumexp"])
def test_first_and_second_derivatives(device, name):
    def function(src):
        result = getattr(torch_scatter, f"scatter_{name}")(src, torch.tensor(INDEX, device=device), 0)
        return result[0] if name == "max" else result

    src = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, src)
    assert torch.autograd.gradgradcheck(function, src)


FUNCTIONS = [name for name in torch_scatter.__all__ if name != "install"]


def arguments_for(name, device="cpu"):
    src = torch.randn(SIZE if name.startswith("gather") else 6, 3, device=device)
    index = torch.tensor(INDPTR if name.endswith("csr") else INDEX, device=device)
    return (src, index, 0) if name.startswith("scatter") else (src, index)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_scripted_and_pickled(device, name):
    function, args = getattr(torch_scatter, name), arguments_for(name, device)
    assert pickle.loads(pickle.dumps(function)) is function
    scripted = torch.jit.script(function)
    torch.testing.assert_close(scripted(*args), function(*args), rtol=0, atol=0)
    if "out" in inspect.signature(function).parameters:
        result = function(*args)
        outs = [torch.full_like(result[0] if isinstance(result, tuple) else result, 0.25) for _ in range(2)]
        scripted(*args, out=outs[0])
        function(*args, out=outs[1])
        torch.testing.assert_close(*outs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tracer", "dynamo"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_exported_to_onnx(name, dynamo):
    function, (src, index, *dim) = getattr(torch_scatter, name), arguments_for(name)
    options = {"dim_size": SIZE} if "dim_size" in inspect.signature(function).parameters else {}

    def model(src, index):
        out = {"out": src.new_zeros(6, 3)} if name == "gather_csr" else {}
        result = function(src, index, *dim, **options, **out)
        return result[0] + result[1] if isinstance(result, tuple) else result

    other = src.flip(0) * 2, torch.tensor([0, 1, 1, 4, 5, 6] if name.endswith("csr") else [1, 1, 2, 4, 4, 4])
    torch.testing.assert_close(through_onnx(model, (src, index), other, dynamo=dynamo), model(*other))


def test_install_stands_in_for_the_package():
    program = """
import importlib.util, millpond.torch_scatter as ours
ours.install()
import torch_scatter, torch_scatter.composite
from torch_scatter.composite import scatter_softmax
from torch_scatter.scatter import scatter_max
from torch_scatter.utils import broadcast
assert importlib.util.find_spec("torch_scatter") and torch_scatter.__version__ == "2.1.2"
assert (torch_scatter.scatter, scatter_softmax, scatter_max) == (ours.scatter, ours.scatter_softmax, ours.scatter_max)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="PyTorch Geometric needs a TorchScript that this lacks")
def test_pytorch_geometric_finds_it_and_scripts_its_layers():
    program = """
import millpond.torch_scatter, torch
millpond.torch_scatter.install()
import torch_geometric
assert torch_geometric.typing.WITH_TORCH_SCATTER
x, edges, pointers = torch.randn(5, 4), torch.randint(5, (2, 12)), torch.tensor([0, 2, 5])
for layer in (torch_geometric.nn.SAGEConv(4, 3, aggr="max"), torch_geometric.nn.GraphConv(4, 3, aggr="mul")):
    torch.testing.assert_close(torch.jit.script(layer)(x, edges), layer(x, edges))
torch.testing.assert_close(torch_geometric.utils.segment(x, pointers, "max")[1], x[2:].amax(0))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "std"])
def test_a_result_may_be_changed_in_place(src, index, name):
    function = getattr(torch_scatter, f"scatter_{name}")
    (expected,) = torch.autograd.grad((function(src.requires_grad_(), index, 0) * 3).square().sum(), src)
    torch.testing.assert_close(torch.autograd.grad(function(src, index, 0).mul_(3).square().sum(), src)[0], expected)


def test_edges_at_which_the_original_is_matched(index):
    pointers, values = index.new_tensor([1, 3]), index.new_tensor([9, -1, -2, 9])
    assert torch_scatter.segment_mean_csr(values, pointers).tolist() == [-1]
    assert torch_scatter.segment_mean_coo(values[1:3], index[:2]).tolist() == [-2]
    assert torch_scatter.gather_csr(values[1:2], pointers, torch.full_like(values, 7)).tolist() == [7, -1, -1, 7]


def test_complex_sums_and_means(device):
    src, index = torch.tensor([1 + 2j, 3 - 4j, 1j], device=device), torch.tensor([0, 0, 1], device=device)
    assert torch_scatter.scatter_sum(src, index).tolist() == [4 - 2j, 1j]
    assert torch_scatter.scatter_mean(src.conj(), index).tolist() == [2 + 1j, -1j]
    assert torch_scatter.scatter_sum(src, index, out=src.new_ones(2)).tolist() == [5 - 2j, 1 + 1j]


def test_a_group_of_minus_infinity_keeps_its_true_value(index):
    src = torch.full((3,), -torch.inf, device=index.device)
    assert [each.tolist() for each in torch_scatter.scatter_max(src, index[:3])] == [[-torch.inf], [0]]
    assert torch_scatter.scatter_logsumexp(src, index[:3]).tolist() == [-torch.inf]
