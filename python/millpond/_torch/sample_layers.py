"""A few common layers, timed beside stock for the report of `millpond check --full`."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

import millpond
from millpond._bench.clock import Clock
from millpond._bench.workloads import WORKLOADS, Problem

_NAMES = ("resnet_stem", "inception_avg", "cbam_global_max", "box_head", "gnn_sum", "gnn_max")
LAYERS = [workload for workload in WORKLOADS if workload.name in _NAMES]
_SHRINK = 16  # So that a laptop takes seconds.


def _stock(family: str) -> Any:
    if family == "roi":
        return importlib.util.find_spec("torchvision") and importlib.import_module("torchvision.ops")
    return torch.nn.functional if family == "pool" else torch


def _train(problem: Problem, api: Any, grad: torch.Tensor) -> None:
    leaves = [x.detach().requires_grad_() for x in problem.inputs]
    torch.autograd.grad(problem.call(api, *leaves), leaves, grad)


def _time(clock: Clock, problem: Problem, api: Any) -> str:
    """A report is most wanted when something fails, so an error takes the place of a time."""
    try:
        grad = torch.ones_like(problem.call(api, *problem.inputs))
        return f"{clock.median(functools.partial(_train, problem, api, grad)):.0f}"
    except RuntimeError as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:80]}"


def lines(device: str) -> Iterator[str]:
    yield f"  {'float32, forward + backward, microseconds':44}{'stock':>10}{'millpond':>10}"
    with torch.cuda.device(device) if device.startswith("cuda") else contextlib.nullcontext():
        clock = Clock(torch.device(device).type)
        for layer in LAYERS:
            problem, stock = layer.make(device, torch.float32, "nchw", _SHRINK), _stock(layer.family)
            label = f"{layer.family}/{layer.name} {list(problem.inputs[0].shape)}"
            times = [_time(clock, problem, api) if api else "-" for api in (stock, millpond)]
            yield f"  {label:44} {times[0]:>9} {times[1]:>9}"
