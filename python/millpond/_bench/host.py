"""What a call costs the host, on tensors so small that nothing else counts."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import millpond
from millpond._bench.contest import stock_api

_CALLS, _ROUNDS = 100, 15


def _operators(device: str) -> dict[str, tuple[Callable[[Any, Tensor], Tensor], Tensor]]:
    image, rows = torch.randn(1, 4, 8, 8, device=device), torch.randn(16, 4, device=device)
    boxes, zeros = image.new_tensor([[0, 1, 1, 6, 6]]), rows.new_zeros(8, 4)
    index = torch.randint(8, (16, 1), device=device).expand(16, 4)
    return {
        "max_pool2d": (lambda api, x: api.max_pool2d(x, 2), image),
        "avg_pool2d": (lambda api, x: api.avg_pool2d(x, 2), image),
        "roi_align": (lambda api, x: api.roi_align(x, boxes, 2), image),
        "scatter_add": (lambda api, x: api.scatter_add(zeros, 0, index, x), rows),
    }


def _microseconds(function: Callable[[], object], device: str) -> float:
    function()
    if device != "cpu":
        torch.accelerator.synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        function()
    return (time.perf_counter() - began) / _CALLS * 1e6


def _forward_and_training(operator: Callable[[Any, Tensor], Tensor], api: Any, x: Tensor) -> tuple[float, float]:
    leaf, grad = x.detach().requires_grad_(), operator(api, x)
    return (
        _microseconds(lambda: operator(api, x), x.device.type),
        _microseconds(lambda: torch.autograd.grad(operator(api, leaf), leaf, grad), x.device.type),
    )


def lines(device: str) -> Iterator[str]:
    """The contestants take turns, and each keeps its best round, since noise only adds."""
    stock = stock_api(widen=False)
    operators = _operators(device)
    rounds: dict[str, dict[str, list[tuple[float, float]]]] = {label: {} for label in operators}
    for _ in range(_ROUNDS):
        for name, api in (("torch", stock), ("millpond", millpond), ("enabled", stock)):
            with millpond.enable() if name == "enabled" else contextlib.nullcontext():
                for label, (operator, x) in operators.items():
                    rounds[label].setdefault(name, []).append(_forward_and_training(operator, api, x))
    for label, by_name in rounds.items():
        best = {name: map(min, zip(*times, strict=True)) for name, times in by_name.items()}
        yield f"{label:12} " + " | ".join("{} {:.1f}/{:.1f}".format(name, *times) for name, times in best.items())
