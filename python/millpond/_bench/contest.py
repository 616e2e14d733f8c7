"""Runs one contestant on one problem: checks it against stock in float32, then times it."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor

import millpond
from millpond._bench.clock import Clock
from millpond._bench.workloads import Problem

PEERS = ("torch", "torch-det", "compiled", "sparse", "cudnn", "onnxruntime")
OURS = ("millpond", "enabled")


def stock_api(widen: bool) -> types.SimpleNamespace:
    """PyTorch and torchvision. `widen` sends 16-bit ROI input through float32, as torchvision's autocast does."""

    def via_float32(operator: Any) -> Any:
        return (lambda x, *args, **kwargs: operator(x.float(), *args, **kwargs).to(x.dtype)) if widen else operator

    def pyramid(*settings: Any) -> Any:
        module = torchvision.ops.MultiScaleRoIAlign(*settings)
        if not widen:
            return module
        return lambda maps, *args: module({name: x.float() for name, x in maps.items()}, *args).to(maps["0"].dtype)

    names = {name: getattr(torch.nn.functional, name) for name in dir(torch.nn.functional) if "pool" in name}
    names |= {
        name: via_float32(getattr(torchvision.ops, name))
        for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    }
    names |= {name: getattr(torch, name) for name in ("scatter_reduce", "scatter_add", "index_add")}
    return types.SimpleNamespace(**names, MultiScaleRoIAlign=pyramid)


_APIS = {"millpond": millpond, "enabled": stock_api(widen=False)}
_STOCK = stock_api(widen=True)


def train_step(forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return [each for each in torch.autograd.grad(forward(*leaves), leaves, grad, allow_unused=True) if each is not None]


def steps_of(problem: Problem) -> dict[str, Callable[[], object]]:
    """Inference and training, through the millpond functions."""
    forward = functools.partial(problem.call, millpond)
    grad = problem.arrange_grad(forward(*problem.inputs))
    return {"infer": lambda: forward(*problem.inputs), "train": lambda: train_step(forward, problem.inputs, grad)}


def peak_megabytes(function: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def _form(x: Tensor) -> tuple[Any, ...]:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    return x.shape, x.is_contiguous(), x.is_contiguous(memory_format=last)


@dataclasses.dataclass
class Reference:
    output: Tensor
    kind: tuple[Any, ...]  # The dtype and form that the output must have.
    grad: Tensor | None
    input_grads: list[Tensor]


def reference(problem: Problem, dtype: torch.dtype) -> Reference:
    """Inputs are made wide and contiguous: stock's 16-bit and channels-last paths have faults of their own."""
    wide = [x.float() if x.is_floating_point() and x.itemsize == 2 else x for x in problem.inputs]
    kind, inputs = (dtype, _form(problem.call(_STOCK, *wide))), [x.contiguous() for x in wide]
    output = problem.call(_STOCK, *inputs).clone()
    if not output.is_floating_point():
        return Reference(output, kind, None, [])
    grad = torch.randn_like(output).to(dtype)
    return Reference(
        output, kind, grad, train_step(lambda *xs: problem.call(_STOCK, *xs), inputs, grad.to(output.dtype))
    )


def _distance(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float(not torch.equal(actual, expected))
    return float(((actual.to(expected.dtype) - expected).norm() / expected.norm()).nan_to_num(nan=1.0))


def _calls(kind: str) -> int:
    return sum(millpond.stats()[kind].values())


def _measure(
    clock: Clock, name: str, forward: Callable[..., Tensor], problem: Problem, expected: Reference
) -> dict[str, Any]:
    served, passed_on = _calls("served"), _calls("passed_on")
    output = forward(*problem.inputs)
    errors = [_distance(output, expected.output)]
    promises = [(output.dtype, _form(output)) == expected.kind, torch.equal(output, forward(*problem.inputs))]
    result: dict[str, Any] = {"infer": clock.median(lambda: forward(*problem.inputs))}
    if expected.grad is not None:
        grad = problem.arrange_grad(torch.empty_like(output).copy_(expected.grad))

        def step() -> list[Tensor]:
            return train_step(forward, problem.inputs, grad)

        grads = step()
        errors += [_distance(*pair) for pair in zip(grads, expected.input_grads, strict=True)]
        promises += map(torch.equal, grads, step())
        result["train"] = clock.median(step)
        if clock.device == "cuda":
            result["MB"] = peak_megabytes(step)
    if name == "enabled":
        promises += [_calls("served") > served, _calls("passed_on") == passed_on]
    return result | {
        "wrong": max(errors) > (4e-3 if output.itemsize == 2 else 1e-4) or not (name in PEERS or all(promises))
    }


def takes_part(name: str, family: str, problem: Problem) -> bool:
    if (
        family == "roi"
    ):  # The compiler calls torchvision's kernel, and deterministic mode is 30 times slower or refuses.
        return name == "torch" or name in OURS
    return problem.by_matrix is not None if name == "sparse" else (name, family) != ("millpond", "gather")


def contest(clock: Clock, name: str, problem: Problem, expected: Reference) -> dict[str, Any]:
    """Times, peak memory and whether it was wrong; or why it refused, as a peer may for a dtype or determinism."""

    def forward(*inputs: Tensor) -> Tensor:
        if name == "sparse" and problem.by_matrix is not None:
            return problem.by_matrix(*inputs)
        return problem.call(_APIS.get(name, _STOCK), *inputs)

    if name == "compiled":
        torch.compiler.reset()
    torch.use_deterministic_algorithms(name == "torch-det")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with millpond.enable() if name == "enabled" else contextlib.nullcontext():
            return _measure(
                clock, name, torch.compile(forward, dynamic=False) if name == "compiled" else forward, problem, expected
            )
    except RuntimeError as refusal:
        return {"refused": f"{type(refusal).__name__}: {refusal}"[:100]}
    finally:
        torch.use_deterministic_algorithms(False)


def floors(clock: Clock, problem: Problem, output_bytes: int) -> dict[str, float]:
    """The time of a plain copy of the bytes that the operator cannot avoid moving."""
    input_bytes = sum(x.nbytes for x in problem.inputs)
    infer = clock.copy(input_bytes * problem.reads_whole_input + output_bytes + problem.forward_extra_bytes)
    if not problem.inputs[0].is_floating_point():
        return {"infer": infer}
    return {"infer": infer, "train": infer + clock.copy(input_bytes + output_bytes + problem.backward_extra_bytes)}
