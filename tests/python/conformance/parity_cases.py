"""Cases found by using millpond beside stock and torch_scatter."""

import math

import torch

from conformance.inputs import BAD_ARGUMENT, BAD_INDEX, noise, refuses
from conformance.layers import agrees, compiled, grouped, near, windows
from millpond import torch_scatter


def case_pool_learns_its_exponent(api, device):
    """GeM pooling trains p."""
    x, p = noise(device, 2, 3, 4, 4).abs() + 0.1, torch.tensor(3.0, device=device)
    agrees(lambda x, p: api.lp_pool2d(x, p, 4), lambda x, p: windows(x**p, 4, torch.sum) ** (1 / p), x, p)


def case_pool_of_tokens_keeps_their_order_in_memory(api, device):
    """A transformer pools along its tokens, turns the result back, and views it."""
    pooled = api.avg_pool1d(noise(device, 2, 8, 4).transpose(1, 2), 2)
    assert pooled.transpose(1, 2).is_contiguous(), pooled.stride()


def case_pool_unpools_into_the_layout_of_its_device(api, device):
    """Stock keeps channels_last on the CPU, but not on CUDA."""
    x = noise(device, 2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    out = api.max_unpool2d(*api.max_pool2d(x, 2, return_indices=True), 2)
    assert out.is_contiguous() == x.is_cuda, out.stride()


def case_scatter_product_of_a_scalar_in_place(api, device):
    x, zero = torch.tensor(3.0, device=device), torch.tensor(0, device=device)
    agrees(lambda x: x.clone().scatter_reduce_(0, zero, x.new_tensor(2.0), "prod"), lambda x: 2 * x, x)


def case_scatter_product_into_a_zero(api, device):
    """The members alone overflow."""
    src, index = torch.full((24,), 300.0, device=device), torch.zeros(24, dtype=torch.int64, device=device)
    near(api.scatter_reduce(src.new_zeros(1), 0, index, src, "prod"), [0])


def case_scatter_scales_before_it_overflows(api, device):
    for rows in (2, 20_000):
        src, index = torch.zeros(rows, device=device), torch.arange(rows, device=device) // 2
        src[:2] = 3e38
        near(api.index_add(src.new_zeros(rows), 0, index, src, alpha=0.25)[:1] / 1e38, [1.5])


def case_scatter_refuses_alpha_beyond_its_type(api, device):
    ones = torch.ones(2, 2, dtype=torch.int8, device=device)
    refuses(api, BAD_ARGUMENT, api.index_add, ones, 0, torch.tensor([0, 1], device=device), ones, alpha=300)


def case_segment_csr_mean_of_part_of_src(api, device):
    """Rows after the last pointer are in no segment and get no gradient; a single pointer means no segments."""
    segment_csr, pointers = torch_scatter.segment_csr, torch.tensor([0, 2, 5], device=device)
    x = noise(device, 7, 2)
    agrees(lambda x: segment_csr(x, pointers, None, "mean"), lambda x: torch.stack([x[:2].mean(0), x[2:5].mean(0)]), x)
    assert segment_csr(x, pointers[:1]).shape == (0, 2)


def case_scatter_mul_gradient_at_zero(api, device):
    """The gradient of a zero member is the product of the others."""
    x, index = torch.tensor([[0.0], [3], [5], [2]], device=device), torch.tensor([0, 0, 0, 1], device=device)
    agrees(lambda x: torch_scatter.scatter(x, index, 0, None, 2, "mul"), lambda x: grouped(x, index, 2, "prod"), x)


def case_torch_scatter_reduction_changed_in_place(api, device):
    """The result of a sum, mean, minimum or maximum may be changed in place before backward."""
    x, index = noise(device, 12, 3), torch.arange(12, device=device) % 4
    for name, reduce in (("sum", "sum"), ("mean", "mean"), ("min", "amin"), ("max", "amax")):
        agrees(
            lambda x: torch_scatter.scatter(x, index, 0, None, 4, name).mul_(3),
            lambda x: 3 * grouped(x, index, 4, reduce),
            x,
        )


def case_scatter_softmax_changed_in_place(api, device):
    """Attention weights may be scaled in place: torch_scatter ends in a division, which does not keep its result."""
    x, index = noise(device, 12, 3), torch.arange(12, device=device) % 4
    agrees(
        lambda x: torch_scatter.scatter_softmax(x, index, 0, 4).mul_(3),
        lambda x: 3 * x.exp() / grouped(x.exp(), index, 4, "sum")[index.cpu()],
        x,
    )


def case_compile_torch_scatter_with_dynamic_shapes(api, device):
    """torch_scatter's minimum and softmax compile whole, with symbolic sizes."""
    module = torch_scatter

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def layer(x, index, size):
        return module.scatter(module.scatter_softmax(x, index, 0, size), index, 0, None, size, "min")

    for size, edges in ((4, 13), (5, 17)):
        index = torch.arange(edges, device=device) % size
        agrees(
            lambda x: layer(x, index, size),
            lambda x: grouped(x.exp(), index, size, "amin") / grouped(x.exp(), index, size, "sum"),
            noise(device, edges, 3),
        )


def case_segment_csr_refuses_pointers_out_of_range(api, device):
    """A pointer beyond the end of src is refused."""
    refuses(api, BAD_INDEX, torch_scatter.segment_csr, noise(device, 5, 2), torch.tensor([0, 2, 9], device=device))


def case_scatter_std_of_equal_values(api, device):
    """A group without spread has deviation 0 and gradient 0, as in torch.std."""
    x = torch.tensor([[2.0], [2], [1], [3]], device=device, requires_grad=True)
    deviation = torch_scatter.scatter_std(x, torch.tensor([0, 0, 1, 1], device=device), 0, None, 2)
    near(deviation, [[0], [math.sqrt(2)]])
    near(torch.autograd.grad(deviation.sum(), x)[0], [[0], [0], [-math.sqrt(0.5)], [math.sqrt(0.5)]])


def case_torch_scatter_softmax_of_a_masked_group(api, device):
    """As torch.softmax, it is NaN, and the same in every mode."""
    x, index = (
        torch.tensor([[-math.inf], [-math.inf], [0], [0]], device=device),
        torch.tensor([0, 0, 1, 1], device=device),
    )
    softmax = torch_scatter.scatter_softmax
    for op in (softmax, compiled(softmax)):
        assert op(x, index, 0, 2).isnan().flatten().tolist() == [True, True, False, False]
