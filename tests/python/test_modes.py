"""Every way of running PyTorch gives stock's results, through the millpond functions and under enable()."""

import io

import pytest
import torch
from calls import CALLS, STOCK
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import millpond

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
every_call = pytest.mark.parametrize("name", CALLS)
NOT_ROI = [name for name in CALLS if "roi" not in name]


def sample(device="cpu", dtype=torch.float64, *leading):
    return torch.randn(*leading, 2, 4, 7, 8, dtype=dtype, device=device)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def on_stock(function, *args):
    with millpond.enable(only=()):
        return function(*args)


def bound(name, api):
    return lambda x: CALLS[name](api, x)


@every_call
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
def test_eager_values_and_layout(device, path, api, name, layout):
    x = sample(device).contiguous(memory_format=layout)
    expected = on_stock(with_gradient, bound(name, STOCK), x.cpu())
    actual = with_gradient(bound(name, api), x)
    assert_close(actual, expected, check_device=False)
    assert actual[0].is_contiguous() == on_stock(bound(name, STOCK), x).is_contiguous()


@every_call
def test_inference_mode(device, path, api, name):
    x = sample(device)
    served = millpond.stats()["served"]
    with torch.inference_mode():
        assert_close(CALLS[name](api, x.clone()), on_stock(CALLS[name], STOCK, x))
    assert api is millpond or millpond.stats()["served"] != served


@every_call
def test_autocast(device, path, api, name):
    x = sample(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        y, grad = with_gradient(bound(name, api), x)
        dtype = torch.bfloat16 if "roi" in name else on_stock(CALLS[name], STOCK, x).dtype
    assert (y.dtype, grad.dtype) == (dtype, x.dtype)
    assert_close(y.float(), on_stock(CALLS[name], STOCK, x.float()), rtol=0.03, atol=0.03)


@every_call
def test_vmap_of_grad(device, api, name):
    xs = sample(device, torch.float64, 3)
    expected = [on_stock(with_gradient, bound(name, STOCK), x) for x in xs]
    assert_close(torch.vmap(bound(name, api))(xs), torch.stack([y for y, _ in expected]))
    if api is millpond or not ("roi" in name or name == "scatter_prod"):  # torch.func refuses stock's derivative.
        grads = torch.vmap(torch.func.grad(lambda x: CALLS[name](api, x).square().sum()), 1)(xs.movedim(0, 1))
        assert_close(grads, torch.stack([grad for _, grad in expected]))


@every_call
def test_forward_mode(device, api, name):
    if api is not millpond and ("roi" in name or name == "index_reduce"):
        pytest.skip("enable() leaves forward mode to stock, which has no rule for this operator")
    if name == "roi_pool":
        with pytest.raises(NotImplementedError, match="only defined for the averaging methods"):
            torch.func.jvp(bound(name, api), (sample(device),), (sample(device),))
        return
    x, tangent = sample(device), sample(device)
    expected = on_stock(
        lambda: (CALLS[name](STOCK, x + 1e-7 * tangent) - CALLS[name](STOCK, x - 1e-7 * tangent)) / 2e-7
    )
    assert_close(torch.func.jvp(bound(name, api), (x,), (tangent,))[1], expected, rtol=1e-5, atol=1e-6)
    with forward_ad.dual_level():
        assert_close(
            forward_ad.unpack_dual(CALLS[name](api, forward_ad.make_dual(x, tangent))).tangent,
            expected,
            rtol=1e-5,
            atol=1e-6,
        )


@pytest.mark.parametrize("name", NOT_ROI)
def test_double_backward(device, path, api, name):
    assert torch.autograd.gradgradcheck(bound(name, api), sample(device).requires_grad_(), fast_mode=True)


def test_the_second_derivative_of_a_product_with_zeros():
    src = torch.tensor([0.0, 2, 3, 0, 0, 5, 0, 0, 0], dtype=torch.float64, requires_grad=True)
    index = torch.arange(9) // 3
    assert torch.autograd.gradgradcheck(lambda x: millpond.scatter_reduce(x.new_ones(3), 0, index, x, "prod"), src)


def test_roi_has_no_second_derivative(api):
    x = sample().requires_grad_()
    (grad,) = torch.autograd.grad(CALLS["roi_align"](api, x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def check_compiled(device, api, name, backend):
    torch.compiler.reset()
    compiled = torch.compile(bound(name, api), backend=backend, fullgraph=True, dynamic=True)
    for x in (sample(device), torch.randn(2, 4, 9, 11, dtype=torch.float64, device=device)):
        assert_close(with_gradient(compiled, x), on_stock(with_gradient, bound(name, STOCK), x))


@every_call
def test_compile(api, name):
    check_compiled("cpu", api, name, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "roi_align", "roi_pool", "scatter_add", "scatter_amax"])
def test_inductor(device, api, name):
    check_compiled(device, api, name, "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("order", [(False, True, False), (True, False, True)], ids=["stock_first", "enabled_first"])
def test_inductor_keeps_our_scatter_whatever_is_cached(device, order):
    """5,000 bfloat16 ones sum to 4,992 in float32, and stall at 256 if added one by one."""
    ones, index = (
        torch.ones(5000, 2, dtype=torch.bfloat16, device=device),
        torch.zeros(5000, dtype=torch.long, device=device),
    )
    compiled = torch.compile(lambda src: src.new_zeros(1, 2).index_add_(0, index, src) * 2)
    for enabled in order:
        with millpond.enable(None if enabled else ()):
            compiled(ones)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                y = compiled(ones)
        assert any(event.name == "millpond::scatter_reduce" for event in profiler.events()) == enabled
        assert not enabled or y.tolist() == [[9984, 9984]]


def test_a_graph_compiled_on_stock_first_does_not_hide_our_scatter():
    graphs, index = [], torch.tensor([0, 0])
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(str(graph.graph)) or graph)
    compiled = torch.compile(lambda src: src.new_zeros(1).index_add_(0, index, src), backend=backend)
    for families in ((), None, ()):
        with millpond.enable(families):
            assert compiled(torch.ones(2)).item() == 2
    assert ["millpond" in graph for graph in graphs] == [False, True, False]


@pytest.mark.parametrize("trains", [False, True])
def test_a_compiled_graph_keeps_our_max_pool_only_for_its_gradient(trains):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(str(graph.graph)) or graph)
    with millpond.enable():
        torch.compile(bound("max_pool2d", STOCK), backend=backend)(sample().requires_grad_(trains))
    assert ("millpond.max_pool" in graphs[0]) == trains


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@every_call
def test_export(api, name):
    x = sample()
    program = torch.export.export(Calling(bound(name, api)), (x,))
    assert ("millpond" in str(program.graph)) == (api is millpond)
    assert_close(with_gradient(program.module(), x), on_stock(with_gradient, bound(name, STOCK), x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_holds_only_stock_operators():
    model, x = (
        torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.LPPool2d(2, 2), torch.nn.AdaptiveAvgPool2d(1)),
        sample(),
    )
    for capture in (torch.jit.script, lambda module: torch.jit.trace(module, x)):
        saved = io.BytesIO()
        with millpond.enable():
            torch.jit.save(capture(model), saved)
        loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
        assert "millpond::" not in str(loaded.inlined_graph)
        assert_close(loaded(x), model(x))


@every_call
def test_checkpointing_subclasses_and_meta(api, name):
    x = sample()
    expected = on_stock(with_gradient, bound(name, STOCK), x)
    assert_close(with_gradient(lambda t: checkpoint(bound(name, api), t, use_reentrant=False), x), expected)
    assert_close(CALLS[name](api, TwoTensor(x, x.clone())).b, expected[0])
    assert [each.shape for each in with_gradient(bound(name, api), x.to("meta"))] == [each.shape for each in expected]


@every_call
def test_each_custom_operator_passes_opcheck(name):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.extend([(operator, args)] * (operator.namespace == "millpond"))
            return operator(*args, **(kwargs or {}))

    with Watching():
        with_gradient(bound(name, millpond), sample().contiguous(memory_format=torch.channels_last))
    assert seen
    for operator, args in dict(seen).items():
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(operator, copies)


@every_call
def test_cuda_graphs_and_side_streams(cuda, api, name):
    if "roi" in name:
        boxes = torch.tensor([[1, 0.5, 1.25, 5.5, 6]], dtype=torch.float64, device=cuda)
    function = (lambda x: getattr(api, name)(x, boxes, 2)) if "roi" in name else bound(name, api)
    x, graph, side = sample(cuda), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradient(function, x)
    with torch.cuda.graph(graph):
        captured = with_gradient(function, x)
    x.normal_()
    graph.replay()
    assert_close(captured, with_gradient(function, x), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_other_than_the_current_one(cuda, api, name):
    x = torch.rand(2, 4, 7, 8)
    actual = CALLS[name](api, x.to("cuda:1"))
    assert (actual.device.index, torch.cuda.current_device()) == (1, 0)
    assert torch.equal(actual.cpu(), CALLS[name](api, x.to("cuda:0")).cpu())


def test_forward_mode_nests(api):
    x, index = torch.tensor([2.0, 3, 5], dtype=torch.float64), torch.zeros(3, dtype=torch.long)
    product = lambda x: api.scatter_reduce(x.new_ones(1), 0, index, x, "prod")[0]  # noqa: E731
    for outer, inner in ((torch.func.jacfwd,) * 2, (torch.func.jacfwd, torch.func.jacrev)):
        assert outer(inner(product))(x).tolist() == [[0, 5, 3], [5, 0, 2], [3, 2, 0]]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("name", [name for name in CALLS if name != "fractional_max_pool2d"])
def test_the_torchscript_tracer_follows_new_values(api, name):
    traced, x = torch.jit.trace(bound(name, api), sample(), check_trace=False), sample()
    assert_close(traced(x), on_stock(CALLS[name], STOCK, x))


@every_call
def test_compiled_autograd(path, api, name):
    torch.compiler.reset()
    for x in (sample(), torch.randn(2, 4, 9, 11, dtype=torch.float64)):
        loss = CALLS[name](api, x.requires_grad_()).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        assert_close(x.grad, on_stock(with_gradient, bound(name, STOCK), x)[1])


@every_call
def test_batched_gradients(device, path, api, name):
    x = sample(device).requires_grad_()
    y = CALLS[name](api, x)
    grads = torch.randn(3, *y.shape, dtype=y.dtype, device=device)
    expected = torch.stack([torch.autograd.grad(y, x, grad, retain_graph=True)[0] for grad in grads])
    assert_close(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], expected)
