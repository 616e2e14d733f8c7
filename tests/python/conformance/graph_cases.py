"""Cases from public reports about compilers, tracers and exporters."""

import io

import pytest
import torch

from conformance.inputs import BAD_INDEX, draw, noise, refuses
from conformance.layers import (
    adaptive,
    agrees,
    compiled,
    data_dependent_sizes,
    grouped,
    members,
    module_of,
    near,
    rows,
    wide,
    windows,
)
from millpond import torch_scatter


def case_compile_scatter_add_of_masked_rows(api, device):
    """The number of rows that a boolean mask keeps is not known while compiling."""
    x, index = noise(device, 12, 3), draw(device, 4, 12)

    @compiled
    def total(x, index, keep):
        return api.scatter_add(x.new_zeros(4, 3), 0, rows(index[keep], x), x[keep])

    with data_dependent_sizes():
        for keep in (draw(device, 2, 12) > 0, index < 0):
            agrees(lambda x: total(x, index, keep), lambda x: members(index, 4) @ (x * wide(keep)[:, None]), x)


def case_compile_index_add_of_routed_tokens(api, device):
    """A mixture of experts adds each expert's tokens back in place, and one expert gets none."""
    x, choice = noise(device, 10, 4), draw(device, 2, 10)

    @compiled
    def mix(x, choice):
        out = torch.zeros_like(x)
        for expert in range(3):
            (tokens,) = torch.where(choice == expert)
            out.index_add_(0, tokens, x[tokens] * (expert + 2))
        return out

    with data_dependent_sizes():
        agrees(lambda x: mix(x, choice), lambda x: x * (wide(choice)[:, None] + 2), x)


def case_compile_scatter_mean_of_changing_batches(api, device):
    """Sampled graphs of five sizes train through one compiled graph."""
    import torch._dynamo

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def mean(nodes, x, index):
        return api.scatter_reduce(torch.zeros_like(nodes), 0, rows(index, x), x, "mean", include_self=False)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for size, edges in ((5, 17), (6, 23), (9, 11), (4, 40), (30, 8)):
            nodes, x, index = noise(device, size, 3), noise(device, edges, 3), draw(device, size, edges)
            agrees(lambda x: mean(nodes, x, index), lambda x: grouped(x, index, size, "mean"), x)


def case_compile_refuses_index_larger_than_src(api, device):
    """An index wider than src is refused when compiled, as it is eagerly."""
    add = compiled(lambda base, index, x: api.scatter_add(base, 1, index, x), fullgraph=False)
    refuses(api, (*BAD_INDEX, ValueError), add, noise(device, 3, 6), draw(device, 6, 3, 5), noise(device, 3, 2))


def case_compile_adaptive_pools_with_dynamic_shapes(api, device):
    """Adaptive pools with symbolic input and output sizes."""
    longest = compiled(lambda x: api.adaptive_max_pool1d(x, 2), dynamic=True)
    area = compiled(lambda x: api.adaptive_avg_pool2d(x, (x.shape[2] // 2, x.shape[3] * 2)), dynamic=True)
    for length in (7, 9):
        agrees(longest, lambda x: adaptive(x[:, :, None], 1, 2, torch.amax)[:, :, 0], noise(device, 2, 3, length))
        agrees(area, lambda x: adaptive(x, x.shape[2] // 2, 10, torch.mean), noise(device, 2, 3, length, 5))


def case_reduce_overhead_scatter_into_one_target(api, device):
    """Inductor with CUDA graphs: a sum into a single row is read back, on four steps with new values."""
    index = torch.zeros(16, dtype=torch.int64, device=device)
    how = {"mode": "reduce-overhead"} if index.is_cuda else {"backend": "aot_eager"}  # Inductor's C++ takes a minute.

    @torch.compile(fullgraph=True, **how)
    def spread(x, index):
        return x.new_zeros(1, 4).scatter_add_(0, rows(index, x), x).index_select(0, index)

    for step in range(4):
        x = noise(device, 16, 4, seed=step)
        near(spread(x, index), wide(x).sum(0).expand(16, 4))


def case_compiled_autograd_through_eager_forward(api, device):
    """Compiled autograd takes, in one graph, a backward pass that was recorded eagerly."""
    import torch._dynamo.compiled_autograd

    x, index = noise(device, 6, 2, 4, 4).requires_grad_(), draw(device, 3, 6)
    pooled = (api.max_pool2d(x, 2) + api.avg_pool2d(x, 2)).flatten(1)
    loss = api.index_add(x.new_zeros(3, 8), 0, index, pooled).square().sum()
    with torch._dynamo.compiled_autograd._enable(compiled):
        loss.backward()
    twin = wide(x).requires_grad_()
    (
        members(index, 3) @ (windows(twin, 2, torch.amax) + windows(twin, 2, torch.mean)).flatten(1)
    ).square().sum().backward()
    near(x.grad, twin.grad)


def traced_forces(total, device, activation=torch.sin):
    """Traces energy and forces once with symbolic sizes, then trains on the forces of other graphs."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def forces(add, weight, positions, sender, receiver):
        positions = positions.detach().requires_grad_()
        messages = activation((positions[sender] - positions[receiver]) @ weight)
        energy = add(messages, receiver, positions.shape[0]).sin().sum()
        return -torch.autograd.grad(energy, positions, create_graph=True)[0]

    def graph(atoms, edges):
        return noise(device, atoms, 3), draw(device, atoms, edges), draw(device, atoms, edges + 1)[1:].clone()

    weight = noise(device, 3, 4)
    trace = make_fx(lambda w, p, s, r: forces(total, w, p, s, r), tracing_mode="symbolic")
    traced = trace(weight.clone().requires_grad_(), *graph(5, 11))
    for positions, sender, receiver in (graph(5, 11), graph(7, 19)):
        on_cpu = wide(positions), sender.cpu(), receiver.cpu()
        agrees(
            lambda w: traced(w, positions, sender, receiver),
            lambda w: forces(lambda x, index, size: members(index, size) @ x, w, *on_cpu),
            weight,
        )


def case_make_fx_forces_with_scatter_add(api, device):
    """Forces through scatter_add_, traced by make_fx, train at other sizes."""
    traced_forces(lambda x, index, size: x.new_zeros(size, x.shape[1]).scatter_add_(0, rows(index, x), x), device)


def case_make_fx_forces_with_torch_scatter(api, device):
    """Forces through torch_scatter's sum, traced by make_fx, train at other sizes."""
    scatter = torch_scatter.scatter
    traced_forces(lambda x, index, size: scatter(x, index, 0, None, size), device)


def case_make_fx_of_real_tensors_records_the_operators(api, device):
    """A graph traced on real tensors, forward and backward, follows new values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    index = draw(device, 3, 6)

    def slope(x, pool, add):
        return torch.autograd.grad(add(pool(x).flatten(1)).square().sum(), x)[0]

    ours = (lambda x: api.max_pool2d(x, 2)), (lambda x: api.index_add(x.new_zeros(3, 8), 0, index, x))
    traced = make_fx(lambda x: slope(x, *ours))(noise(device, 6, 2, 4, 4).requires_grad_())
    x = noise(device, 6, 2, 4, 4, seed=1)
    want = slope(wide(x).requires_grad_(), lambda x: windows(x, 2, torch.amax), lambda x: members(index, 3) @ x)
    near(traced(x), want)


def case_aot_export_joint_graph_holds_stock_operators(api, device):
    """An ahead-of-time graph of forward and backward is right, and can be run where only PyTorch is."""
    from torch._functorch.aot_autograd import aot_export_module

    x, index = noise(device, 8, 3).requires_grad_(), draw(device, 4, 8)
    model = module_of(lambda x, index: (api.index_add(x.new_zeros(4, 3), 0, index, x).square().sum(),))
    graph, _ = aot_export_module(model, (x, index), trace_joint=True, output_loss_index=0)
    near(graph(x.detach(), index)[1], 2 * members(index, 4).T @ members(index, 4) @ wide(x))
    assert "millpond" not in str(graph.graph), "the graph holds millpond's operators"


def through_onnx(function, inputs, others, **options):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

    file = io.BytesIO()
    if options["dynamo"]:
        file.write(
            torch.onnx.export(module_of(function), inputs, verbose=False, **options).model_proto.SerializeToString()
        )
    else:
        torch.onnx.export(module_of(function), inputs, file, opset_version=18, **options)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    feed = {each.name: t.cpu().numpy() for each, t in zip(session.get_inputs(), others, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def case_onnx_export_of_stock_scatter_and_pool(api, device):
    """The tracing ONNX exporter takes a pool and a scatter maximum."""
    x, other, index = noise(device, 6, 2, 4, 4), noise(device, 6, 2, 4, 4, seed=1), draw(device, 3, 6)

    def model(x, index):
        pooled = api.avg_pool2d(x, 2).flatten(1)
        return api.scatter_reduce(x.new_full((3, 8), -9), 0, rows(index, pooled), pooled, "amax")

    index[:3] = torch.arange(3)
    got = through_onnx(model, (x, index), (other, index.flip(0)), dynamo=False)
    near(got, grouped(windows(wide(other), 2, torch.mean).flatten(1), index.flip(0), 3, "amax"))
