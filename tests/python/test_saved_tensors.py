"""Whatever hooks and checkpoints do to what we save, gradients keep their values."""

import contextlib

import pytest
import torch
import torchvision
from calls import CALLS, stock_api
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import millpond
from millpond import torch_scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def _rows(x):
    return torch.arange(x.shape[1], device=x.device) % 3


def _pyramid(api, x):
    kind = millpond.MultiScaleRoIAlign if api is millpond else torchvision.ops.MultiScaleRoIAlign
    boxes = [x.new_tensor([[1, 2, 20, 25], [0, 0, 6, 7]])] * 2
    return kind(["0", "1"], 2, 2, canonical_scale=16, canonical_level=3)(
        {"0": x, "1": x[..., ::2, ::2]}, boxes, [(28, 32)]
    )


LAYERS = CALLS | {
    "in_place": lambda api, x: (x * 2).index_reduce_(1, _rows(x), x.cos(), "amax"),
    "plan": lambda api, x: millpond.index_reduce(x.cos(), 1, millpond.ScatterPlan(_rows(x), 4), x, "mean"),
    "first_max": lambda api, x: torch_scatter.scatter_max(x, _rows(x), 1, dim_size=3)[0],
    "softmax": lambda api, x: torch_scatter.scatter_softmax(x, _rows(x), 1, 3),
    "into": lambda api, x: torch_scatter.scatter_sum(x, _rows(x), 1, x * 2),
    "pyramid": _pyramid,
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def gradient(function, x, backward=contextlib.nullcontext):
    x = x.detach().requires_grad_()
    loss = function(x).sin().sum()
    with backward():
        return torch.autograd.grad(loss, x)[0]


def scrambled(tensor):
    """Dense, with its axes reversed in memory, gaps between its elements, and an odd offset."""
    order = list(reversed(range(tensor.ndim)))
    room = tensor.new_empty((*tensor.shape[::-1], 2))
    return room[..., 1].permute(order).copy_(tensor.detach())


@every_layer
def test_a_hook_may_change_the_strides(device, path, api, name):
    x = torch.randn(2, 4, 7, 8, dtype=torch.float64, device=device)
    expected = gradient(lambda x: LAYERS[name](api, x), x)
    with torch.autograd.graph.saved_tensors_hooks(scrambled, lambda tensor: tensor):
        assert_close(gradient(lambda x: LAYERS[name](api, x), x), expected)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **(kwargs or {}))


@every_layer
@pytest.mark.parametrize("watched", ["forward", "recomputation"])
def test_a_checkpoint_may_be_watched_in_one_pass_only(device, path, api, name, watched):
    x = torch.randn(2, 4, 7, 8, dtype=torch.float64, device=device)
    modes = [Watching(), contextlib.nullcontext()][:: 1 if watched == "forward" else -1]

    def block(x):
        return checkpoint(lambda x: LAYERS[name](api, x).sin(), x, use_reentrant=False, context_fn=lambda: modes)

    assert torch.equal(gradient(block, x), gradient(lambda x: LAYERS[name](api, x).sin(), x))


def test_a_mode_sees_stock_operators_within_a_checkpoint_too(path):
    x = torch.randn(2, 4, 7, 8, requires_grad=True)
    with millpond.enable():
        for name, operator in (("max_pool2d", "aten.max_pool2d_with_indices"), ("index_add", "aten.index_add")):
            with Watching() as mode:
                checkpoint(CALLS[name], stock_api(), x, use_reentrant=False)
            assert f"{operator}.default" in mode.seen
            assert not any("millpond" in each for each in mode.seen)


def test_an_index_that_no_gradient_reads_is_not_saved(path, api):
    base, index = torch.zeros(3, requires_grad=True), torch.tensor([1, 1])
    y = api.index_add(base, 0, index, torch.ones(2))
    index += 1
    assert torch.autograd.grad(y.sum(), base)[0].tolist() == [1, 1, 1]
