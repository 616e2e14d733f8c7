"""A few small problems of each family, run on a device and compared with the CPU. They call the core directly, so
they work wherever the first real call may come from: inside the dispatcher, a backward pass or inference mode."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from millpond import _core
from millpond._options import GraphCounts, GraphOptions, GraphTensors, RoiOptions, ScatterOptions, ScatterSaved
from millpond._windows import Divisor, InputForm, Windows

_Place = Callable[[Tensor], Tensor]


def _values(dtype: torch.dtype, *shape: int) -> Tensor:
    """Small multiples of 1/4, which every float type holds exactly; for int64, values that need all 64 bits."""
    steps = (torch.arange(math.prod(shape), device="cpu") * 37 % 23 - 11).view(shape)
    return steps * (2**55 + 1) if dtype == torch.int64 else (steps / 4).to(dtype)


def _pool(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    x = place(_values(dtype, 2, 7, 9, 3)).permute(0, 3, 1, 2)
    windows = Windows(2, "sliding", kernel_size=[3], stride=[2], padding=[1], ceil_mode=True)
    largest, winners = _core.max_pool(runtime, x, None, "winners", windows)
    mean = _core.avg_pool(runtime, x, Divisor(False), windows)
    yield from (largest, mean)
    if dtype.is_floating_point:
        yield _core.max_pool_backward(runtime, largest, winners, InputForm(x.shape, True), windows)
        yield _core.avg_pool_backward(runtime, largest, Divisor(False), InputForm(x.shape), windows)


def _roi(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    if not dtype.is_floating_point:
        return
    x = place(_values(dtype, 2, 8, 9, 11))
    boxes = place(
        torch.tensor(
            [[1, 1.25, 0.75, 7.5, 6.25], [0, -2, 3, 5.25, 12], [1, 0, 0, 10, 8]] * 12, dtype=torch.float32, device="cpu"
        )
    )
    for method in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"):
        how = RoiOptions(method, [1.0], 2)
        output, winners = _core.roi_forward(runtime, [x], boxes, (2, 2), method == "roi_pool", how)
        yield output
        yield from _core.roi_backward(runtime, output, boxes, winners, [x.shape], False, how)


def _scatter(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    base, src = place(_values(dtype, 6, 2)), place(_values(dtype, 2100, 2))
    index = place((torch.arange(2100, device="cpu") ** 2 % 7 % 5).view(-1, 1))
    for reduce in ("sum", "amax", "amin"):
        how = ScatterOptions("self-test", 0, reduce)
        out, record, plan = _core.scatter_reduce(runtime, base, index, src, None, None, True, how)
        yield out
        if dtype.is_floating_point:
            saved = ScatterSaved(index, src, plan=plan, record=record, out=out)
            yield _core.scatter_backward(runtime, base, saved, src.shape, False, how)


def _gather(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    yield from _scatter(runtime, place, dtype)
    table, numbers = place(_values(dtype, 3, 4, 2)), torch.arange(20, device="cpu")
    _core.accumulate_at(runtime, table, 0, [place(numbers % 5 - 2), place(numbers % 4)], place(_values(dtype, 20, 2)))
    yield table


def _graph(runtime: _core.Runtime, place: _Place, dtype: torch.dtype) -> Iterator[Tensor]:
    if not dtype.is_floating_point:
        return
    counts, numbers = GraphCounts(7, 2100, 6), torch.arange(2100, device="cpu")
    x, weight = place(_values(dtype, 7, 2, 3)), place(_values(dtype, 2100, 2))
    by_target = _core.sort_edges(runtime, place(numbers % 7), place(numbers**2 % 7 % 5), counts.sources, counts.targets)
    by_source = _core.reverse_edges(runtime, by_target, counts)
    out, ties = _core.aggregate_extremes(runtime, x, weight, by_target, counts, "amax")
    yield out
    for reduce, to in (("mean", "targets"), ("amax", "sources"), ("sum", "edges")):
        tensors = GraphTensors(x, weight, out, by_target, by_source, x, weight, out, ties)
        yield _core.aggregate(runtime, tensors, GraphOptions(counts, 2, reduce, to))


_FAMILIES = {"pool": _pool, "roi": _roi, "scatter": _scatter, "gather": _gather, "graph": _graph}


def find_fault(family: str, device: str, runtime: _core.Runtime, cpu: _core.Runtime) -> str | None:
    """What went wrong, or None."""
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        expected = list(_FAMILIES[family](cpu, lambda tensor: tensor, dtype))
        try:
            actual = [each.cpu() for each in _FAMILIES[family](runtime, lambda tensor: tensor.to(device), dtype)]
        except (SyntaxError, RuntimeError) as error:  # compile_shader raises SyntaxError.
            return f"{type(error).__name__}: {error}"
        for number, (ours, wanted) in enumerate(zip(actual, expected, strict=True)):
            tolerance = max(4 * torch.finfo(dtype).eps, 1e-5) if dtype.is_floating_point else 0
            if not (torch.allclose(ours, wanted, tolerance, tolerance) if tolerance else torch.equal(ours, wanted)):
                return f"result {number} in {dtype} differs from the CPU's"
    return None
