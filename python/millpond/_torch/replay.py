"""`millpond run --compare`: keeps the first of each distinct call that is served, and replays it both ways."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import millpond
from millpond._bench.clock import Clock
from millpond._torch import adapter, routing

_MOST_KEPT_BYTES = 2 << 30


@dataclasses.dataclass
class _Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    count: int = 0


_calls: dict[str, _Call] = {}


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{'' if value.is_contiguous() else '*'}"


def _copy(value: Any, wants_gradient: bool = False) -> Any:
    if not isinstance(value, Tensor):
        return value
    with torch.inference_mode(False):
        if 0 in value.stride() and value.numel() > 0:  # An expanded index must stay one.
            return (
                value[tuple(slice(None if step else 1) for step in value.stride())].detach().clone().expand(value.shape)
            )
        return value.detach().clone().requires_grad_(wants_gradient and value.requires_grad)


def _keep(call: routing.Served) -> None:
    operator, args, kwargs = call
    trains = torch.is_grad_enabled()
    key = f"{operator}({', '.join(map(_describe, [*args, *kwargs.values()]))})"
    if key not in _calls:
        kept = (value for each in _calls.values() for value in each.args if isinstance(value, Tensor))
        if sum(value.untyped_storage().nbytes() for value in kept) > _MOST_KEPT_BYTES:
            return
        _calls[key] = _Call(
            operator, [_copy(each, trains) for each in args], {name: _copy(each) for name, each in kwargs.items()}
        )
    _calls[key].count += 1


@contextlib.contextmanager
def recording() -> Iterator[None]:
    routing.observers.append(_keep)
    try:
        with adapter.standing_aside():  # It tells no one of its calls.
            yield
    finally:
        routing.observers.remove(_keep)


def _step(call: _Call) -> list[Tensor]:
    """The output and the gradients. An operator that works in place gets a copy to work on."""
    in_place = str(call.function).split(".")[1].endswith("_")
    output = call.function(call.args[0].clone() if in_place else call.args[0], *call.args[1:], **call.kwargs)
    output = output[0] if isinstance(output, tuple) else output
    leaves = [each for each in call.args if isinstance(each, Tensor) and each.requires_grad]
    grads = (
        torch.autograd.grad(output, leaves, torch.ones_like(output), allow_unused=True) if output.requires_grad else ()
    )
    return [output.detach(), *(each for each in grads if each is not None)]


def compare() -> Iterator[str]:
    yield f"{'calls':>7}{'stock us':>11}{'ours us':>10}{'saved ms':>10}{'difference':>12}  call (* is not contiguous)"
    for key, call in _calls.items():
        clock, times, results = Clock(call.args[0].device.type), [], []
        try:
            for families in ((), None):
                with millpond.enable(families):
                    results.append(_step(call))
                    times.append(clock.median(functools.partial(_step, call)))
        except RuntimeError as refusal:
            yield f"{call.count:7}{'stock refuses':>43}  {key}: {refusal}"
            continue
        gaps = [
            (a.double() - b.double()).nan_to_num().abs().max().item()
            for a, b in zip(*results, strict=True)
            if a.numel()
        ]
        saved = (times[0] - times[1]) * call.count / 1e3
        yield f"{call.count:7}{times[0]:11.0f}{times[1]:10.0f}{saved:10.2f}{max(gaps, default=0):12.1e}  {key}"
