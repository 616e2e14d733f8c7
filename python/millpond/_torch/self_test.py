"""Small problems that between them reach every portable kernel, run on a device and compared with the CPU."""

import concurrent.futures
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from millpond import _core
from millpond._options import GraphCounts, GraphOptions, GraphTensors, RoiOptions, ScatterOptions, ScatterSaved
from millpond._windows import Divisor, InputForm, Windows

_Place = Callable[[Tensor], Tensor]
_Problem = Callable[[_core.Runtime, _Place, torch.dtype], Iterator[Tensor]]
_Result = TypeVar("_Result")
# Few channels; runs of them, in short windows and in ones that a team shares; and a window for several groups.
_POOLS = [
    ((2, 3, 7, 9), Windows(2, "sliding", kernel_size=[3], stride=[2], padding=[1], ceil_mode=True)),
    ((1, 9, 5, 6), Windows(2, "sliding", kernel_size=[3], stride=[2], padding=[1])),
    ((1, 11, 12, 13), Windows(2, "sliding", kernel_size=[7], stride=[1], padding=[2])),
    ((1, 1, 520, 520), Windows(2, "sliding", kernel_size=[520], stride=[520], padding=[0])),
]
# The method, sampling ratio, channels and bins on a side. Many channels have their weights tabled. Teams share many
# samples, and the boxes of many bins.
_ROIS = [
    ("roi_align", 2, 17, 6),
    ("roi_align", 7, 8, 6),
    ("roi_align_max", 1, 2, 1),
    ("roi_pool", 2, 3, 2),
    ("roi_pool", 2, 17, 2),
    ("ps_roi_align", 2, 68, 2),
    ("ps_roi_pool", 2, 8, 2),
]
# Spreads a few keys over two digits of the sort.
_KEY_GAP, _KEYS = 131, 600


def _values(dtype: torch.dtype, *shape: int) -> Tensor:
    """Small multiples of 1/4, which every float type holds exactly; for int64, values that need all 64 bits."""
    steps = (torch.arange(math.prod(shape), device="cpu") * 37 % 23 - 11).view(shape)
    if dtype.is_floating_point:
        return (steps / 4).to(dtype)
    return steps > 5 if dtype == torch.bool else (steps * (2**55 + 1)).to(dtype)


def _image(place: _Place, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return place(_values(dtype, shape[0], *shape[2:], shape[1])).permute(0, 3, 1, 2)


def _maximum(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    for shape, windows in _POOLS:
        largest, winners = _core.max_pool(runtime, _image(place, dtype, shape), None, "winners", windows)
        yield largest
        if dtype.is_floating_point:
            yield _core.max_pool_backward(runtime, largest, winners, InputForm(shape, True), windows)


def _average(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    for shape, windows in _POOLS:
        yield (mean := _core.avg_pool(runtime, _image(place, dtype, shape), Divisor(False), windows))
        if dtype.is_floating_point:
            grad = place(_values(dtype, *mean.shape))
            yield _core.avg_pool_backward(runtime, grad, Divisor(False), InputForm(shape), windows)


def _norm(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    for shape, windows in _POOLS:
        x = _image(place, dtype, shape)
        yield (norm := _core.lp_pool(runtime, x, 4, windows))
        yield _core.lp_pool_backward(runtime, place(_values(dtype, *norm.shape)), x, 4, windows)


def _unpooling(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    x = _image(place, dtype, _POOLS[0][0])
    indices = place(torch.arange(x.numel(), device="cpu").view(x.shape) ** 2 % 200)
    yield (unpooled := _core.max_unpool(runtime, x, indices, (14, 18), False))
    yield _core.max_unpool(runtime, unpooled, indices, x.shape[2:], True)


def _roi(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    dtype = dtype if dtype.is_floating_point else torch.float32
    rows = [[1, 1.25, 0.75, 7.5, 6.25], [0, -2, 3, 5.25, 12], [1, 0, 0, 10, 8]] * 12
    boxes = place(torch.tensor(rows, dtype=torch.float32, device="cpu"))
    for method, ratio, channels, side in _ROIS:
        x, how = place(_values(dtype, 2, channels, 9, 11)), RoiOptions(method, [1.0], ratio)
        boxes = boxes.to(dtype) if method.startswith("ps_") else boxes  # Each dtype of boxes has its own kernels.
        output, winners = _core.roi_forward(runtime, [x], boxes, (side, side), how.has_winners(), how)
        yield output
        yield from _core.roi_backward(runtime, output, boxes, winners, [x.shape], False, how)


def _scatter(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    index = place((torch.arange(2100, device="cpu") ** 2 % 7 % 5 * _KEY_GAP).view(-1, 1))
    # Wide rows go in runs of lanes, and the extremes of narrow ones need no sort.
    for reduce, lanes in (("sum", 2), ("sum", 33), ("amax", 33), ("amax", 2), ("amin", 2), ("amin", 9)):
        base, src = place(_values(dtype, _KEYS, lanes)), place(_values(dtype, 2100, lanes))
        how = ScatterOptions("self-test", 0, reduce)
        out, record, plan = _core.scatter_reduce(runtime, base, index, src, None, None, True, how)
        yield out
        saved = ScatterSaved(index, src, plan=plan, record=record, out=out)
        if dtype.is_floating_point or reduce == "sum":
            yield _core.scatter_backward(runtime, base, saved, src.shape, False, how)
        if dtype.is_floating_point and reduce != "sum":
            yield _core.scatter_backward(runtime, base, saved, src.shape, True, how)


def _copy(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    """Rows that are transposed need a stand-in."""
    src, index = place(_values(dtype, 4, 3, 2)).mT, place(torch.arange(4, device="cpu").view(-1, 1, 1) % 3)
    yield _core.scatter_reduce(runtime, src[1:], index, src, None, None, False, ScatterOptions("self-test", 0))[0]


def _subscripts(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    table, numbers = place(_values(dtype, 3, 4, 2)), torch.arange(20, device="cpu")
    _core.accumulate_at(runtime, table, 0, [place(numbers % 5 - 2), place(numbers % 4)], place(_values(dtype, 20, 2)))
    yield table


def _graph(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    dtype = dtype if dtype.is_floating_point else torch.float32
    counts, numbers = GraphCounts(7, 2100, _KEYS), torch.arange(2100, device="cpu")
    x, weight = place(_values(dtype, 7, 2, 35)), place(_values(dtype, 2100, 2))
    targets = numbers**2 % 7 % 5 * _KEY_GAP
    by_target = _core.sort_edges(runtime, place(numbers % 7), place(targets), counts.sources, counts.targets)
    by_source = _core.reverse_edges(runtime, by_target, counts)
    out, ties = _core.aggregate_extremes(runtime, x, weight, by_target, counts, "amax")
    yield out
    for reduce, to in (("mean", "targets"), ("amax", "sources"), ("sum", "edges")):
        tensors = GraphTensors(x, weight, out, by_target, by_source, x, weight, out, ties)
        yield _core.aggregate(runtime, tensors, GraphOptions(counts, 2, reduce, to))


_BY_FAMILY: dict[str, list[_Problem]] = {
    "pool": [_maximum, _average],
    "roi": [_roi],
    "scatter": [_scatter],
    "gather": [_scatter, _subscripts],
    "graph": [_graph],
}
# By the start of a kernel's name. The first that fits reaches it.
_BY_KERNEL: dict[str, _Problem] = {
    "max_pool_select": _unpooling,
    "unpool": _unpooling,
    "max_pool": _maximum,
    "avg_pool": _average,
    "lp_pool": _norm,
    "roi": _roi,
    "copy": _copy,
    "scatter_subscripts": _subscripts,
    "scatter": _scatter,
    "sort_rank": _roi,
    "sort": _scatter,
    "graph": _graph,
}


def unobserved(function: Callable[[], _Result]) -> _Result:
    """Runs it in a new thread, to which the caller's fake tensors, transforms and other modes do not reach."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _fault_in(
    problem: _Problem, dtype: torch.dtype, device: str, runtime: _core.Runtime, cpu: _core.Runtime
) -> str | None:
    expected = list(problem(cpu, lambda tensor: tensor, dtype))
    try:
        actual = [each.cpu() for each in problem(runtime, lambda tensor: tensor.to(device), dtype)]
    except (SyntaxError, RuntimeError) as error:  # compile_shader raises SyntaxError.
        return f"{type(error).__name__}: {error}"
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5) if dtype.is_floating_point else 1e-5
    for number, (ours, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not (ours.allclose(wanted, tolerance, tolerance) if ours.is_floating_point() else ours.equal(wanted)):
            return f"result {number} of {problem.__name__[1:]} in {dtype} differs from the CPU's"
    return None


def find_fault(
    family: str,
    device: str,
    runtime: _core.Runtime,
    cpu: _core.Runtime,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
) -> str | None:
    """What went wrong with a family's main operators, or None."""
    faults = (_fault_in(problem, dtype, device, runtime, cpu) for problem in _BY_FAMILY[family] for dtype in dtypes)
    return unobserved(lambda: next(filter(None, faults), None))


def find_fault_in_kernel(kernel: str, device: str, runtime: _core.Runtime, cpu: _core.Runtime) -> str | None:
    problem = next(problem for start, problem in _BY_KERNEL.items() if kernel.startswith(start))
    dtype = getattr(torch, kernel.rpartition("_")[2])
    return unobserved(lambda: _fault_in(problem, dtype, device, runtime, cpu))
