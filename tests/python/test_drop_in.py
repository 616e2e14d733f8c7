"""enable(), disable() and stats(), and each overload that they route."""

import concurrent.futures

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from calls import CALLS, STOCK, stock_api
from support import served_by
from torch.testing import assert_close

import millpond
from millpond._torch import routes_pool, routes_scatter

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pool_and_scatter():
    F.max_pool2d(torch.ones(1, 2, 2), 2)
    torch.zeros(2).index_add_(0, torch.tensor([1]), torch.ones(1))


def test_switching_nests_and_restores():
    assert served_by(pool_and_scatter) == set()
    with millpond.enable():
        millpond.enable()
        with millpond.enable(only="pool"):
            assert served_by(pool_and_scatter) == {"max_pool2d"}
        assert served_by(pool_and_scatter) == {"max_pool2d", "index_add_"}
    assert served_by(pool_and_scatter) == set()
    assert F.lp_pool2d is STOCK.lp_pool2d
    with pytest.raises(ValueError, match="only is 'pools'"):
        millpond.enable("pools")


def test_what_is_not_ours_goes_to_stock_and_is_counted(path):
    with millpond.enable():
        before = millpond.stats()["passed_on"].get("index_add", 0)
        assert torch.zeros(2, dtype=torch.cfloat).index_add(0, torch.tensor([1]), torch.tensor([1j])).tolist() == [
            0,
            1j,
        ]
        assert millpond.stats()["passed_on"]["index_add"] == before + 1
        quantized = torch.quantize_per_tensor(torch.arange(4.0).view(1, 1, 2, 2), 1.0, 0, torch.quint8)
        assert F.max_pool2d(quantized, 2).dequantize().item() == 3


def arguments_for(operator, device):
    """Plausible values for an overload's arguments, by their names."""
    name = operator.__name__
    if "pool" not in name:
        x, rows = torch.randn(4, 3, device=device), torch.tensor([2, 0, 2, 1], device=device)
        index = rows if name.startswith("index") else rows[:, None].expand(4, 3)
        reduce = "multiply" if name.startswith(("scatter.", "scatter_.")) else "amax"
        return {"self": x, "dim": 0, "index": index, "src": x.cos(), "source": x.cos(), "value": 3, "reduce": reduce}
    rank = int(next(letter for letter in name if letter.isdigit()))
    x = torch.randn(2, 3, *[6] * rank, device=device)
    y, indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)
    values = {"self": x, "kernel_size": [2] * rank, "stride": [2] * rank, "padding": [0] * rank, "dilation": [1] * rank}
    values |= {"ceil_mode": False, "count_include_pad": True, "divisor_override": None, "output_size": [3] * rank}
    values |= {"grad_output": y, "indices": indices, "random_samples": torch.rand(2, 3, rank, device=device)}
    return values | ({"self": y, "output_size": [6] * rank} if "unpool" in name else {})


@pytest.mark.parametrize(
    "name",
    [
        route.operator.removeprefix("aten::")
        for route in (*routes_pool.ROUTES, *routes_scatter.ROUTES)
        if not route.only_on
    ],
)
def test_each_overload_is_served_with_stocks_result(device, path, name):
    base, _, overload = name.partition(".")
    operator = getattr(getattr(aten, base), overload or "default")
    values = arguments_for(operator, device)

    def call():
        given = {}
        for each in operator._schema.arguments:
            if each.is_out:
                given[each.name] = torch.empty(0, dtype=torch.long if each.name == "indices" else None, device=device)
            elif each.name in values:
                given[each.name] = values[each.name].clone() if each.name == "self" else values[each.name]
        results.append(operator(**given))

    results = []
    call()
    with millpond.enable():
        assert base in served_by(call)
    assert_close(*results)


def test_in_place_updates_follow_autograds_rules(device, path):
    index, src = torch.tensor([1, 1, 0], device=device), torch.randn(3, 2, device=device, requires_grad=True)

    def update(reduce):
        base = torch.full((2, 2, 2), 0.5, device=device, requires_grad=True)
        whole, other = base * 1, base[0] * 2
        whole[1].scatter_reduce_(0, index[:, None].expand(3, 2), src, reduce)
        other.scatter_reduce_(0, index[:, None].expand(3, 2), src, reduce, include_self=False)
        return whole, other, torch.autograd.grad(whole.sum() + other.square().sum(), (base, src))

    for reduce in ("sum", "mean", "amax"):
        expected = update(reduce)
        with millpond.enable():
            assert_close(update(reduce), expected)
    with millpond.enable():
        leaf = torch.zeros(2, 2, device=device, requires_grad=True)
        with pytest.raises(RuntimeError, match="leaf"):
            leaf.index_add_(0, index, src)
        assert not leaf.any()
        factor = torch.ones(3, 2, device=device)
        product = src * factor
        factor.index_add_(0, index, src.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_index_selects_gradient_is_served():
    x = torch.randn(3, 2, requires_grad=True)
    with millpond.enable():
        assert "index_add_" in served_by(lambda: x.index_select(0, torch.tensor([2, 2])).sum().backward())


def test_training_keeps_a_byte_per_output_and_not_the_input(device, path, api):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = api.max_pool2d(torch.randn(2, 3, 32, 32, device=device, requires_grad=True), 16, 8)
    assert [(each.dtype, each.shape) for each in kept] == [(torch.uint8, y.shape)]


def test_deterministic_mode_is_served(device):
    x = torch.randn(2, 4, 7, 8, device=device, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        with millpond.enable():
            for name in ("roi_align", "roi_pool", "adaptive_avg_pool2d", "max_pool3d"):
                assert name in served_by(lambda name=name: CALLS[name](stock_api(), x).sum().backward())
    finally:
        torch.use_deterministic_algorithms(False)


def test_torchvisions_pyramid_becomes_one_call(device):
    maps = {str(level): torch.randn(2, 8, 64 >> level, 64 >> level, device=device) for level in range(4)}
    corners = torch.rand(2, 30, 2, device=device) * 100
    boxes = list(torch.cat([corners, corners + torch.rand_like(corners) ** 2 * 400], 2))
    pool = torchvision.ops.MultiScaleRoIAlign(list(maps), 7, 2, canonical_scale=100)
    expected = pool(maps, boxes, [(256, 256)] * 2)
    with millpond.enable():
        assert served_by(lambda: assert_close(pool(maps, boxes, [(256, 256)] * 2), expected, atol=1e-4, rtol=0)) == {
            "multiscale_roi_align"
        }


@pytest.mark.parametrize(
    "kernel", [2, (2, 2), [2, 2], [2], torch.Size([2, 2]), np.int64(2), np.array([2, 2])], ids=repr
)
def test_arguments_as_people_type_them(kernel):
    x = torch.randn(1, 4, 4)
    assert torch.equal(millpond.max_pool2d(input=x, kernel_size=kernel, stride=kernel), F.max_pool2d(x, 2))
    assert torch.equal(millpond.adaptive_max_pool2d(x, kernel), F.max_pool2d(x, 2))


def test_python_threads_get_the_same_bits(device, api):
    x = torch.randn(2, 4, 70, 80, device=device)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for name, call in CALLS.items():
            first, *others = pool.map(lambda _, call=call: call(api, x), range(4))
            assert all(torch.equal(first, other) for other in others), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_can_call_us(api):
    images = torch.randn(2, 8, 128, 128)
    expected = api.max_pool2d(images, 2)
    loader = torch.utils.data.DataLoader(
        images,
        num_workers=1,
        collate_fn=lambda batch: api.max_pool2d(batch[0], 2),
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(torch.stack(list(loader)), expected)


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this torch has no named tensors")
def test_named_tensors_go_to_stock(native):
    x = torch.randn(1, 2, 4, 4).refine_names("N", "C", "H", "W")
    with millpond.enable():
        for leaf in (x, x.clone().requires_grad_()):
            assert F.max_pool2d(leaf, 2).names == x.names
            assert F.max_pool1d(leaf[0], 2).names == x.names[1:]
        with torch.inference_mode():
            assert F.max_pool2d(x, 2, return_indices=True)[1].names == x.names


def test_what_is_beyond_our_limits_goes_to_stock(path):
    x, many_axes = torch.randn(1, 1, 4, 4, requires_grad=True), torch.ones([1] * 17)
    calls = [
        lambda: torch.autograd.grad(torchvision.ops.roi_align(x, [x.new_tensor([[0, 0, 3, 3]])], 1, 1, 300).sum(), x),
        lambda: many_axes.index_add(0, torch.tensor([0]), many_axes),
    ]
    for call in calls:
        expected = call()
        with millpond.enable():
            assert served_by(call) == set()
            assert_close(call(), expected)


@pytest.mark.slow
def test_more_entries_than_the_core_takes_go_to_stock(path):
    index, ones = (torch.full((), value).expand(2**31) for value in (0, 1))
    with millpond.enable():
        assert served_by(lambda: assert_close(torch.tensor([0]).scatter_add(0, index, ones).item(), 2**31)) == set()


def test_an_inference_tensor_is_not_written_outside_inference_mode(path):
    with torch.inference_mode():
        table = torch.zeros(2)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        millpond.index_add(table, 0, torch.tensor([1]), torch.ones(1), out=table)
    assert not table.any()
