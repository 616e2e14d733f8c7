"""Cases from public reports about derivatives, saved tensors and subclasses."""

import contextlib

import torch

from conformance.inputs import draw, noise
from conformance.layers import (
    agrees,
    align,
    compiled,
    crops,
    grouped,
    members,
    mesh_of_one,
    near,
    rows,
    square_boxes,
    wide,
    windows,
)
from millpond import torch_scatter

# Derivatives


def case_jvp_of_scatter_product(api, device):
    """The tangent of a product follows the product rule."""
    base, src = torch.tensor([2.0, 5], device=device), torch.tensor([3.0, 4, 7], device=device)
    index = torch.tensor([0, 0, 1], device=device)
    ones = torch.ones_like(base), torch.ones_like(src)
    tangent = torch.func.jvp(lambda base, src: api.scatter_reduce(base, 0, index, src, "prod"), (base, src), ones)[1]
    near(tangent, [3 * 4 + 2 * 4 + 2 * 3, 7 + 5])


def case_vectorized_jacobian_of_roi_align(api, device):
    """torch.autograd.functional batches the gradients of roi_align with the older vmap."""
    x, boxes = noise(device, 1, 2, 6, 6), square_boxes(device, (0, 1, 2), (0, 2, 0))
    got = torch.autograd.functional.jacobian(lambda x: align(api, x, boxes), x, vectorize=True)
    near(got, torch.autograd.functional.jacobian(lambda x: crops(x, boxes), wide(x)))


def case_learned_boxes_on_a_frozen_map(api, device):
    """Boxes that require grad keep the crops in the graph, so backward runs and sends them nothing."""
    x, boxes = noise(device, 1, 2, 6, 6), square_boxes(device, (0, 1, 2)).requires_grad_()
    pooled = align(api, x, boxes)
    near(pooled, crops(wide(x), boxes))
    pooled.sum().backward()
    assert boxes.grad is None or not boxes.grad.any()


def case_scatter_product_that_overflows_beside_a_zero(api, device):
    """A group whose first member is 0 has the product 0, although its other members alone overflow."""
    src = torch.full((3000, 4), 8.0, device=device)
    src[0] = 0
    index = torch.zeros(3000, 4, dtype=torch.int64, device=device)
    near(api.scatter_reduce(src.new_ones(1, 4), 0, index, src, "prod"), [[0, 0, 0, 0]])


# Saved tensors


def under_hooks(api, device, hooks, reduce):
    index = draw(device, 5, 40)

    def op(x):
        with hooks():
            return api.scatter_reduce(x.new_zeros(5, x.shape[1]), 0, rows(index, x), x, reduce, include_self=False)

    for width in (3, 64):
        agrees(op, lambda x: grouped(x, index, 5, reduce), noise(device, 40, width))


def dense_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t)


def case_dense_saved_tensors_scatter_sum(api, device):
    """An offloading hook gives the expanded index of a sum back dense."""
    under_hooks(api, device, dense_hooks, "sum")


def case_dense_saved_tensors_scatter_amax(api, device):
    """An offloading hook gives the expanded index of a maximum back dense."""
    under_hooks(api, device, dense_hooks, "amax")


def case_dense_saved_tensors_scatter_mean(api, device):
    """An offloading hook gives the expanded index of a mean back dense."""
    under_hooks(api, device, dense_hooks, "mean")


def case_dense_saved_tensors_scatter_softmax(api, device):
    """The same for torch_scatter's softmax, on enough wide rows to be worth sorting."""
    index = draw(device, 500, 6000)

    def op(x):
        with dense_hooks():
            return torch_scatter.scatter_softmax(x, index, 0, 500)

    agrees(op, lambda x: x.exp() / (members(index, 500) @ x.exp())[index.cpu()], noise(device, 6000, 128))


def message_block(api, index):
    def block(x):
        pooled = api.max_pool2d(x, 2).flatten(1)
        largest = api.scatter_reduce(x.new_zeros(3, 8), 0, rows(index, pooled), pooled, "amax", include_self=False)
        return largest.sin().index_add_(0, index, pooled).sin()

    def reference(x):
        pooled = windows(x, 2, torch.amax).flatten(1)
        return (grouped(pooled, index, 3, "amax").sin() + members(index, 3) @ pooled).sin()

    return block, reference


def case_checkpointed_scatter_and_pool(api, device):
    """Reentrant, plain, selective and compiled checkpoints recompute the same saved tensors."""
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    x, (block, reference) = noise(device, 9, 2, 4, 4), message_block(api, draw(device, 3, 9))
    kept = [torch.ops.aten.scatter_reduce.two, torch.ops.aten.max_pool2d_with_indices.default]
    agrees(lambda x: checkpoint(block, x, use_reentrant=False), reference, x)
    selective = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(kept)}
    agrees(lambda x: checkpoint(block, x, **selective), reference, x)
    agrees(compiled(lambda x: checkpoint(block, x, use_reentrant=False)), reference, x)
    leaf, twin = x.clone().requires_grad_(), wide(x).requires_grad_()
    checkpoint(block, leaf, use_reentrant=True).sum().backward()
    near(leaf.grad, torch.autograd.grad(reference(twin).sum(), twin)[0])


# Subclasses


def sharded_scatter_add(api, device, wrap):
    from torch.distributed.tensor import DTensor, Shard

    index = draw(device, 4, 10)
    add = wrap(lambda base, index, x: api.scatter_add(base, 0, index, x))
    with mesh_of_one(device) as mesh:

        def op(base, x):
            tensors = (base, rows(index, x).contiguous(), x)
            return add(*(DTensor.from_local(t, mesh, [Shard(1)]) for t in tensors)).full_tensor()

        agrees(op, lambda base, x: base + members(index, 4) @ x, noise(device, 4, 6), noise(device, 10, 6))


def case_dtensor_scatter_add(api, device):
    """scatter_add of DTensors sharded by column."""
    sharded_scatter_add(api, device, lambda function: function)


def case_dtensor_scatter_add_compiled(api, device):
    """The same, compiled."""
    sharded_scatter_add(api, device, compiled)


def case_jagged_tensor_pooled_or_refused(api, device):
    """A jagged tensor is pooled rightly or refused, and its values and offsets serve a scatter."""
    parts = [noise(device, length, 2, 6) for length in (3, 1, 4)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    with contextlib.suppress(RuntimeError):
        for got, part in zip(api.avg_pool2d(jagged, 2).unbind(), parts, strict=True):
            near(got, windows(wide(part), 2, torch.mean))
    index = torch.repeat_interleave(jagged.offsets().diff())
    got = api.index_add(parts[0].new_zeros(3, 2, 6), 0, index, jagged.values())
    near(got, torch.stack([wide(part).sum(0) for part in parts]))
