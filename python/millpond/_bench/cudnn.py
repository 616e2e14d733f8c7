"""cuDNN's pooling as a peer, through the library that PyTorch ships. PyTorch itself never calls it."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._bench.clock import Clock
from millpond._bench.workloads import Problem
from millpond._windows import per_axis

# Values of cuDNN's enumerations.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_MAX, _AVERAGE_WITH_PADDING, _AVERAGE_WITHOUT_PADDING, _PROPAGATE_NAN = 0, 1, 2, 1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudnn.so.{(torch.backends.cudnn.version() or 0) // 10000}")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cudnn{name}")(*args):
        raise RuntimeError(f"cudnn{name} returned {status}")


def _created(name: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(name, ctypes.byref(handle))
    return handle


@functools.cache
def _handle() -> ctypes.c_void_p:
    return _created("Create")


def _ints(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _operand(tensor: Tensor) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    tensor = tensor.unsqueeze(2) if tensor.ndim == 3 else tensor
    descriptor = _created("CreateTensorDescriptor")
    _call(
        "SetTensorNdDescriptor",
        descriptor,
        _DATA_TYPES[tensor.dtype],
        tensor.ndim,
        _ints(tensor.shape),
        _ints(tensor.stride()),
    )
    return descriptor, ctypes.c_void_p(tensor.data_ptr())


def contest(clock: Clock, problem: Problem, expected: Tensor) -> dict[str, Any]:
    """Only the output is checked. cuDNN has no adaptive windows, dilation or ceil_mode."""
    if problem.pooling is None:
        return {"refused": "not pooling"}
    name, args, options = problem.pooling
    if not name.startswith(("max", "avg")) or len(args) > 3 or set(options) - {"count_include_pad"}:
        return {"refused": "no such pooling"}
    x = problem.inputs[0]
    rank, unit = x.ndim - 2, [1] * (x.ndim == 3)
    kernel, stride, padding = (list(per_axis(each, rank)) for each in (*args, *(args[0], args[0], 0)[len(args) :]))
    mode = _MAX if name.startswith("max") else _AVERAGE_WITH_PADDING if not options else _AVERAGE_WITHOUT_PADDING
    layout = expected.movedim(1, -1).contiguous().movedim(-1, 1) if x.stride(1) == 1 else expected
    y, grad_output, grad_input = torch.empty_like(layout, dtype=x.dtype), layout.to(x.dtype), torch.empty_like(x)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    try:
        pooling = _created("CreatePoolingDescriptor")
        shape = _ints(unit + kernel), _ints([0] * len(unit) + padding), _ints(unit + stride)
        _call("SetPoolingNdDescriptor", pooling, mode, _PROPAGATE_NAN, rank + len(unit), *shape)
        given, made, incoming, outgoing = map(_operand, (x, y, grad_output, grad_input))

        def forward() -> None:
            _call("PoolingForward", _handle(), pooling, one, *given, zero, *made)

        def step() -> None:
            forward()
            _call("PoolingBackward", _handle(), pooling, one, *made, *incoming, *given, zero, *outgoing)

        times = {"infer": clock.median(forward), "train": clock.median(step)}
    except RuntimeError as refusal:
        return {"refused": str(refusal)}
    return times | {"wrong": not torch.allclose(y.float(), expected, rtol=1e-2, atol=1e-2)}
