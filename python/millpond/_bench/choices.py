"""Which kernels a problem would get, found without running them."""

from unittest import mock

import torch

import millpond
from millpond import _core
from millpond._bench.workloads import Problem
from millpond._torch import adapter, runtime


def dry_runs(device: str, problem: Problem) -> dict[str, list[_core.DryRun]]:
    """The core's calls on `device` in inference and in training, wherever the problem's own tensors are."""
    calls: list[_core.DryRun] = []
    with adapter.standing_aside(), mock.patch.object(runtime, "NATIVE", runtime.NATIVE.dry(device, calls.append)):
        problem.call(millpond, *problem.inputs)
        in_inference = len(calls)
        if not problem.inputs[0].is_floating_point():
            return {"infer": calls}
        leaves = [x.detach().requires_grad_() for x in problem.inputs]
        output = problem.call(millpond, *leaves)
        torch.autograd.grad(output, leaves, problem.arrange_grad(torch.empty_like(output)))
    return {"infer": calls[:in_inference], "train": calls[in_inference:]}
