"""Seeded random calls of every stock operator that millpond takes over, a share of them malformed."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from support import LAYOUTS, pick


@dataclasses.dataclass
class Call:
    name: str
    description: str
    function: Callable = dataclasses.field(repr=False)  # Takes the api, then the inputs.
    inputs: list = dataclasses.field(repr=False)
    is_malformed: bool = False


def _transposed(tensor):
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0) if tensor.ndim > 1 else tensor


def values(rng, shape, device, dtype=torch.float64):
    """Positive and distinct, so that powers are real and there are no ties."""
    tensor = torch.from_numpy(np.asarray(0.5 + rng.random(shape))).to(device, dtype)
    return pick(rng, (*LAYOUTS, _transposed))(tensor) if tensor.ndim > 0 else tensor


def _call(name, inputs, *args, is_malformed=False, **kwargs):
    layouts = [(tuple(each.shape), each.stride()) for each in inputs]
    shown = [f"tensor{tuple(each.shape)}" if torch.is_tensor(each) else each for each in (*args, *kwargs.values())]

    def function(api, first, *others):
        rest = iter(others)
        return getattr(api, name)(first, *(next(rest) if arg is ... else arg for arg in args), **kwargs)

    return Call(name, f"{layouts} {shown}", function, inputs, is_malformed)


def pool(rng, device, dtype):
    rank, spoils = int(rng.integers(1, 4)), rng.random() < 0.25
    kinds = ["max", "avg", "adaptive_max", "adaptive_avg", "lp", "unpool"] + ["fractional_max"] * (rank > 1)
    kind = pick(rng, kinds)
    shape = [*pick(rng, [(), (1,), (2,), (2,), (0,)]), pick(rng, [1, 3, 4]), *rng.integers(5, 9, rank).tolist()]
    kernel, stride = (rng.integers(1, 4, rank).tolist() for _ in range(2))
    padding, size = [int(rng.integers(k // 2 + 1)) for k in kernel], pick(rng, [[1] * rank, kernel, stride])
    if spoils:
        faults = ["few axes", "many axes", "empty", "stride", "padding", "lengths"]
        fault = pick(rng, faults + ["kernel"] * (kind not in ("unpool", "fractional_max")))  # Stock would end CUDA.
        shape = {"few axes": shape[-rank:], "many axes": [2, 2, 2, *shape[-rank:]], "empty": [*shape[:-1], 0]}.get(
            fault, shape
        )
        kernel = {"kernel": [pick(rng, [0, -1, 30])] * rank, "lengths": [2] * (rank + 2)}.get(fault, kernel)
        stride = [pick(rng, [0, -1])] * rank if fault == "stride" else stride
        padding = [pick(rng, [-1, 4])] * rank if fault == "padding" else padding
    x, ceil, indices = values(rng, shape, device, dtype), bool(rng.integers(2)), bool(rng.integers(2))
    name = f"max_unpool{rank}d" if kind == "unpool" else f"{kind}_pool{rank}d"
    if kind == "unpool":
        places = torch.arange(int(np.prod(shape[-rank:])), device=device).view(shape[-rank:]).expand(shape)
        return _call(name, [x], places.contiguous(), kernel, is_malformed=spoils)
    if kind == "fractional_max":
        samples = values(rng, [*[1, *shape[:-rank]][-2:], rank], device, dtype).contiguous() / 2
        return _call(name, [x], kernel, [2] * rank, _random_samples=samples, is_malformed=spoils)
    args = {
        "max": (kernel, stride, padding, pick(rng, [1, 1, 2]), ceil, indices),
        "avg": (kernel, stride, padding, ceil, bool(rng.integers(2))),
        "adaptive_max": (size, indices),
        "adaptive_avg": (size,),
        "lp": (pick(rng, [1, 2, 2.5]), kernel[0], stride, ceil),
    }[kind]
    return _call(name, [x], *args, is_malformed=spoils)


def roi(rng, device, dtype):
    name, spoils = pick(rng, ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"]), rng.random() < 0.15
    size, count = pick(rng, [(1, 1), (2, 2), (1, 4)]), pick(rng, [0, 1, 5])
    corners = rng.random((count, 2)) * 4
    rows = np.concatenate([rng.integers(2, size=(count, 1)), corners, corners + 2 + rng.random((count, 2)) * 3], 1)
    boxes, shape = torch.from_numpy(rows).to(device, torch.promote_types(dtype, torch.float32)), [2, 8, 12, 13]
    if spoils:
        boxes = pick(rng, [boxes[:, :4], boxes.new_ones(1, 5).half()])
    ratio = [pick(rng, [-1, 2, 2, 300 if count == 1 else 1])] * name.endswith("align")
    return _call(
        name, [values(rng, shape, device, dtype)], boxes, size, pick(rng, [1.0, 0.7]), *ratio, is_malformed=spoils
    )


def scatter(rng, device, dtype):
    name = pick(rng, ["scatter_add", "scatter_reduce", "scatter_reduce", "index_add", "index_reduce"])
    rank, spoils = int(rng.integers(4)), rng.random() < 0.25
    shape = rng.integers(1, 5, rank).tolist()
    dim = int(rng.integers(-max(rank, 1), max(rank, 1)))
    src_shape, by_slice = list(shape), name.startswith("index")
    if rank > 0:
        src_shape[dim] = pick(rng, [0, 1, 6, 9])
    line = [length if axis == dim % rank else 1 for axis, length in enumerate(src_shape)]
    drawn = [max(line, default=1) * (0 not in line)] if by_slice else pick(rng, [line, src_shape])
    index = torch.from_numpy(np.asarray(rng.integers(shape[dim] if rank else 1, size=drawn))).to(device)
    index = index if by_slice else index.expand(src_shape)
    reduce, src_dtype = pick(rng, ["prod", "mean", "amax", "amin", "mean" if by_slice else "sum"]), dtype
    if spoils:
        fault = pick(rng, ["dim", "index dtype", "dtype", "rank", "length", "reduce"] + ["value"] * (device == "cpu"))
        dim, reduce = dim + 7 * (fault == "dim"), "median" if fault == "reduce" else reduce
        index = {"index dtype": index.float(), "rank": index[None, None], "value": index + 9}.get(fault, index)
        src_dtype = torch.float16 if fault == "dtype" else dtype
        src_shape = [max(length - 1, 0) for length in src_shape] if fault == "length" else src_shape
    inputs = [values(rng, shape, device, dtype), values(rng, src_shape, device, src_dtype)]
    if name.endswith("reduce"):
        return _call(name, inputs, dim, index, ..., reduce, include_self=bool(rng.integers(2)), is_malformed=spoils)
    scaled = {"alpha": pick(rng, [1, -0.5, 3])} if by_slice else {}
    return _call(name, inputs, dim, index, ..., is_malformed=spoils, **scaled)


FAMILIES = {"pool": pool, "roi": roi, "scatter": scatter}


@dataclasses.dataclass
class Outcome:
    inferred: list
    trained: list
    gradients: list


def outcome_of(call, api, seed):
    """The results without and with autograd, and the gradients, from one whose layout is drawn too."""

    def results(inputs):
        output = call.function(api, *inputs)
        return list(output) if isinstance(output, tuple) else [output]

    leaves = [each.detach().requires_grad_() for each in call.inputs]
    inferred, trained = results(call.inputs), results(leaves)
    grad = values(np.random.default_rng(seed), trained[0].shape, trained[0].device, trained[0].dtype)
    return Outcome(inferred, trained, list(torch.autograd.grad(trained[0], leaves, grad)))
