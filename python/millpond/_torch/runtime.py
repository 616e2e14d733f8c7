"""What PyTorch lends to the core: its allocator, its threads, and the devices on which our kernels can run."""

import ctypes
import functools
import os
import pathlib
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from millpond import _core
from millpond._errors import device_checks
from millpond._torch import metal, self_test

_Result = TypeVar("_Result")
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DTYPE_BY_NAME = {name: getattr(torch, name) for name in _NAMES}
DTYPES = frozenset(_DTYPE_BY_NAME.values())
FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=_DTYPE_BY_NAME[dtype])


def address_in(library: str, function: str) -> int:
    """Of a function in libtorch_cpu or libtorch_cuda, or 0."""
    for path in pathlib.Path(torch.__file__).with_name("lib").glob(f"libtorch_{library}.*"):
        if (found := getattr(ctypes.CDLL(str(path)), function, None)) is not None:
            return ctypes.cast(found, ctypes.c_void_p).value or 0
    return 0


# torch's parallel loop, so that torch.set_num_threads holds and two pools never compete.
PARALLEL_FOR = address_in("cpu", "torch_parallel_for")
# ROCm's GPUs also call themselves CUDA.
NATIVE_KEYS = ("CPU", "CUDA") if _core.built_with_cuda() and torch.version.cuda is not None else ("CPU",)
NATIVE = _core.Runtime(empty, None, PARALLEL_FOR)
# OpenMP's threads do not survive a fork, and a child that asks for them hangs.
os.register_at_fork(after_in_child=NATIVE.use_own_threads)


class KernelFault(RuntimeError):
    """A Metal kernel failed its self-test, before it was launched for the user."""


class GuardedMetal:
    """A Metal device on which each kernel must pass a self-test before its first launch for a user."""

    def __init__(self, device: metal.Device, allocate: Callable[..., Tensor] = empty) -> None:
        self.device, self._allocate = device, allocate
        self.runtime = _core.Runtime(allocate, lambda: device.begin_call(self.require), 0)
        self.passed: set[str] = set()
        self._faults: dict[str, str | None] = {}  # By family or kernel.

    def _test(
        self, name: str, find_fault: Callable[[str, str, _core.Runtime, _core.Runtime], str | None]
    ) -> str | None:
        if name not in self._faults:
            launched: set[str] = set()
            on_trial = _core.Runtime(self._allocate, lambda: self.device.begin_call(launched.add), 0)
            with self.device.known_good_indices():
                self._faults[name] = find_fault(name, self.device.name, on_trial, NATIVE)
            if self._faults[name] is None:
                self.passed |= launched
        return self._faults[name]

    def fault_in(self, family: str) -> str | None:
        return self._test(family, self_test.find_fault)

    def fault_in_kernel(self, kernel: str) -> str | None:
        return None if kernel in self.passed else self._test(kernel, self_test.find_fault_in_kernel)

    def require(self, kernel: str) -> None:
        if (fault := self.fault_in_kernel(kernel)) is not None:
            raise KernelFault(f"millpond's kernel {kernel} failed its self-test on Metal: {fault}")


def is_metal(tensor: Tensor) -> bool:
    return tensor.is_mps


@functools.cache
def guarded_metal() -> GuardedMetal:
    device = self_test.unobserved(lambda: metal.Device("mps", torch.mps.compile_shader))
    device_checks.append(device.check_errors)
    return GuardedMetal(device)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def keys_to_route() -> list[str]:
    """Warns of GPUs that this build cannot serve. It starts none, which would keep a forked child from them."""
    if "CUDA" not in NATIVE_KEYS and torch.version.hip is not None:
        warn_once("millpond has no kernels for ROCm, so its GPUs stay with PyTorch's. Only the CPU is served")
    elif "CUDA" not in NATIVE_KEYS and torch.version.cuda is not None and torch.cuda.device_count() > 0:
        warn_once(f"millpond leaves CUDA to PyTorch, as {_core.cuda_obstacle(0)}")
    return [*NATIVE_KEYS, *["MPS"] * torch.backends.mps.is_available()]


def can_serve(family: str, tensor: Tensor) -> bool:
    """For the drop-in, which leaves to stock a device that cannot run our kernels, or that fails their self-test."""
    if is_metal(tensor):
        fault = guarded_metal().fault_in(family)
        warning = (
            fault and f"millpond's {family} kernels failed their self-test on Metal, and are left to PyTorch: {fault}"
        )
    elif tensor.is_cuda and "CUDA" in NATIVE_KEYS:
        obstacle = _core.cuda_obstacle(tensor.device.index)
        warning = obstacle and f"millpond leaves {tensor.device} to PyTorch, as {obstacle}"
    else:
        return tensor.is_cpu
    if warning:
        warn_once(warning)
    return not warning


def or_stock(ours: Callable[[], _Result], stock: Callable[[], _Result]) -> _Result:
    """For the drop-in. Only a call's last kernel writes to the caller's tensors."""
    try:
        return ours()
    except KernelFault as fault:
        warn_once(f"{fault}. Its calls are left to PyTorch")
    return stock()


def runtime_for(family: str, tensor: Tensor) -> _core.Runtime:
    if not is_metal(tensor):
        return NATIVE
    if (fault := guarded_metal().fault_in(family)) is not None:
        raise RuntimeError(f"millpond's {family} kernels failed their self-test on Metal: {fault}")
    return guarded_metal().runtime
