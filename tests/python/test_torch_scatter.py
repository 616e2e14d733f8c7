"""millpond.torch_scatter against NumPy, group by group."""

import numpy as np
import pytest
import torch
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
