"""Small layers, their float64 references, and the ways of running them that the mode cases share."""

import contextlib

import numpy as np
import torch

from conformance.inputs import noise

BACKEND = "aot_eager"  # The slow tests run these cases on Inductor too.


def wide(t):
    return t.detach().cpu().double()


def near(got, want, tolerance=2e-5):
    got, want = wide(got).numpy(), wide(want).numpy() if torch.is_tensor(want) else np.asarray(want, dtype=np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    is_near = np.isclose(got, want, rtol=0, atol=tolerance * max(np.abs(want[np.isfinite(want)]).max(initial=0), 1e-3))
    assert is_near.all(), f"{(~is_near).sum()} of {got.size} differ: {got[~is_near][0]} != {want[~is_near][0]}"


def agrees(op, reference, *inputs, tolerance=2e-5):
    """Compare the output, and the gradient of each input, with a reference run in float64 on the CPU."""
    ours, theirs = [t.detach().requires_grad_() for t in inputs], [wide(t).requires_grad_() for t in inputs]
    got, want = op(*ours), reference(*theirs)
    near(got, want, tolerance)
    grad = noise(got.device, *got.shape, dtype=got.dtype, seed=9)
    for pair in zip(torch.autograd.grad(got, ours, grad), torch.autograd.grad(want, theirs, wide(grad)), strict=True):
        near(*pair, tolerance)


def compiled(function, **options):
    return torch.compile(function, **{"backend": BACKEND, "fullgraph": True} | options)


def data_dependent_sizes():
    import torch._dynamo

    return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)


def module_of(function):
    return type("Model", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})().eval()


@contextlib.contextmanager
def mesh_of_one(device):
    """A process group of this process alone, with an in-memory store and no sockets."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh(torch.device(device).type, (1,))
    finally:
        dist.destroy_process_group()


def rows(index, src):
    return index[:, None].expand(-1, src.shape[1])


def members(index, size):
    return (torch.arange(size)[:, None] == index.cpu()).double()


def grouped(src, index, size, reduce):
    """Each group's reduction over its rows, or 0 for an empty group."""
    how = {"sum": torch.sum, "mean": torch.mean, "prod": torch.prod, "amax": torch.amax, "amin": torch.amin}.get(reduce)
    groups = [src[index.cpu() == target] for target in range(size)]
    return torch.stack([(how or reduce)(group, 0) if len(group) else src.new_zeros(src.shape[1:]) for group in groups])


def windows(x, size, how):
    """Pooling of the last two axes by disjoint square windows."""
    return how(x.unfold(-2, size, size).unfold(-2, size, size), (-2, -1))


def adaptive(x, height, width, how):
    def spans(length, count):
        return [slice(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]

    bins = [how(x[..., a, b], (-2, -1)) for a in spans(x.shape[-2], height) for b in spans(x.shape[-1], width)]
    return torch.stack(bins, -1).unflatten(-1, (height, width))


def square_boxes(device, *corners):
    """Boxes of 4 by 4 whole pixels, from (image, x, y). Aligned, in 2 by 2 bins, their samples are pixel centres."""
    return torch.tensor([[n, x, y, x + 4, y + 4] for n, x, y in corners], dtype=torch.float32, device=device)


def crops(x, boxes):
    return torch.stack([windows(x[n, :, y1:y2, x1:x2], 2, torch.mean) for n, x1, y1, x2, y2 in boxes.long().tolist()])


def align(api, x, boxes):
    return api.roi_align(x, boxes, 2, 1.0, 2, True)
