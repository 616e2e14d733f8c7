"""`millpond run --compare`: keeps the first of each distinct call that is served, and replays it both ways."""

import contextlib
import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import millpond
from millpond._bench.clock import Clock
from millpond._torch import adapter, internals, routing, unrouted

_MOST_KEPT_BYTES = 2 << 30


@dataclasses.dataclass
class _Kept:
    call: routing.Served
    count: int = 0


class _Side(NamedTuple):
    results: list[Tensor]
    microseconds: float


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{'' if value.is_contiguous() else '*'}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_describe, value))}]"
    return type(value).__name__ if hasattr(value, "__dict__") else repr(value)


def _copy(value: Tensor, trains: bool) -> Tensor:
    with torch.inference_mode(False):
        if 0 in value.stride() and value.numel() > 0:  # An expanded index must stay one.
            compact = value[tuple(slice(None if step else 1) for step in value.stride())]
            return compact.detach().clone().expand(value.shape)
        return value.detach().clone().requires_grad_(trains and value.requires_grad)


def _tensors_in(values: object) -> list[Tensor]:
    return [each for each in internals.tree_leaves(values) if isinstance(each, Tensor)]


def _step(call: routing.Served) -> list[Tensor]:
    """The output and the gradients. An operator that works in place gets a copy to work on."""
    in_place = "_." in call.name
    args = [_tensors_in(call.args)[0].clone(), *call.args[1:]] if in_place else call.args
    output = _tensors_in(call.operator(*args, **call.kwargs))[0]
    leaves = [each for each in _tensors_in([call.args, call.kwargs]) if each.requires_grad]
    if not output.requires_grad:
        return [output]
    grads = torch.autograd.grad(output, leaves, torch.ones_like(output), allow_unused=True)
    return [output.detach(), *(each for each in grads if each is not None)]


def _run(call: routing.Served, enabled: bool) -> _Side | RuntimeError:
    clock = Clock(_tensors_in(call.args)[0].device.type)
    try:
        with millpond.enable(None if enabled else ()):
            side = _Side(_step(call), clock.median(functools.partial(_step, call)))
            millpond.check_errors()
    except RuntimeError as refusal:
        return refusal
    return side


def _difference(first: Tensor, second: Tensor) -> float:
    """NaN if only one of them is NaN somewhere. It is taken on the CPU, as Metal has no float64."""
    first, second = first.cpu().double(), second.cpu().double()
    agree = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().masked_fill(agree, 0).max().item() if first.numel() else 0


class Replay:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}
        self._unrouted: Counter[str] = Counter()
        self._run_ms = 0.0

    def _keep(self, call: routing.Served) -> None:
        key = f"{call.name}({', '.join(map(_describe, [*call.args, *call.kwargs.values()]))})"
        if key not in self._kept:
            kept = _tensors_in([(each.call.args, each.call.kwargs) for each in self._kept.values()])
            if sum(each.untyped_storage().nbytes() for each in kept) > _MOST_KEPT_BYTES:
                return
            copy = functools.partial(_copy, trains=torch.is_grad_enabled() and not internals.is_below_autograd())
            args, kwargs = internals.tree_map_only(Tensor, copy, (call.args, call.kwargs))
            self._kept[key] = _Kept(call._replace(args=args, kwargs=kwargs))
        self._kept[key].count += 1

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        routing.observers.append(self._keep)
        began = time.perf_counter()
        try:
            with adapter.standing_aside(), unrouted.counting(self._unrouted):  # The adapter tells no one of its calls.
                yield
        finally:
            self._run_ms = (time.perf_counter() - began) * 1e3
            routing.observers.remove(self._keep)

    def compare(self) -> Iterator[str]:
        yield (
            f"{'calls':>7}{'stock us':>11}{'ours us':>10}{'saved ms':>10}{'of run':>8}{'difference':>12}"
            "  call (* is not contiguous)"
        )
        saved_in_all = 0.0
        for key, kept in self._kept.items():
            stock, ours = _run(kept.call, False), _run(kept.call, True)
            if isinstance(stock, RuntimeError) or isinstance(ours, RuntimeError):
                who, refusal = ("millpond", ours) if isinstance(ours, RuntimeError) else ("stock", stock)
                yield f"{kept.count:7}{who + ' refuses':>51}  {key}: {refusal}"
                continue
            gaps = [_difference(*pair) for pair in zip(stock.results, ours.results, strict=True)]
            largest = math.nan if any(map(math.isnan, gaps)) else max(gaps)
            saved = (stock.microseconds - ours.microseconds) * kept.count / 1e3
            saved_in_all += saved
            yield (
                f"{kept.count:7}{stock.microseconds:11.0f}{ours.microseconds:10.0f}{saved:10.2f}"
                f"{saved / self._run_ms:8.1%}{largest:12.1e}  {key}"
            )
        yield (
            f"\nThe script took {self._run_ms / 1e3:.2f} s, and on stock about {saved_in_all / 1e3:.2f} s more: "
            f"millpond makes it {1 + saved_in_all / self._run_ms:.2f} times as fast."
        )
        if self._unrouted:
            yield "\nThese reductions stayed with stock, as millpond has none, and can keep a GPU's run from repeating:"
            yield from (f"{count:7}  {name}" for name, count in sorted(self._unrouted.items()))
