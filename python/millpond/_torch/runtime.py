"""What PyTorch lends to the core: its allocator, its threads and its Metal device."""

import ctypes
import functools
import os
import pathlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from millpond import _core
from millpond._errors import device_checks
from millpond._torch import metal, self_test

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DTYPE_BY_NAME = {name: getattr(torch, name) for name in _NAMES}
DTYPES = frozenset(_DTYPE_BY_NAME.values())


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=_DTYPE_BY_NAME[dtype])


def _parallel_for() -> int:
    """The address of torch's parallel loop, so that torch.set_num_threads holds and two pools never compete."""
    for path in pathlib.Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        function = getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None)
        if function is not None:
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


NATIVE = _core.Runtime(empty, None, _parallel_for())
# OpenMP's threads do not survive a fork, and a child that asks for them hangs.
os.register_at_fork(after_in_child=NATIVE.use_own_threads)


class GuardedMetal:
    """A Metal device whose kernels must pass a self-test, family by family, before a user gets a result from them."""

    def __init__(self, device: metal.Device, allocate: Callable[..., Tensor] = empty) -> None:
        self.device = device
        self.runtime = _core.Runtime(allocate, device.begin_call, 0)
        self._faults: dict[str, str | None] = {}

    def fault_in(self, family: str) -> str | None:
        if family not in self._faults:
            with self.device.known_good_indices():
                self._faults[family] = self_test.find_fault(family, self.device.name, self.runtime, NATIVE)
        return self._faults[family]


def is_metal(tensor: Tensor) -> bool:
    return tensor.is_mps


@functools.cache
def guarded_metal() -> GuardedMetal:
    device = metal.Device("mps", torch.mps.compile_shader)
    device_checks.append(device.check_errors)
    return GuardedMetal(device)


def can_serve(family: str, tensor: Tensor) -> bool:
    """For the drop-in, which leaves a family that fails its self-test to stock."""
    if not is_metal(tensor) or (fault := guarded_metal().fault_in(family)) is None:
        return True
    _warn_once(f"millpond's {family} kernels failed their self-test on Metal, and are left to PyTorch: {fault}")
    return False


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def runtimes_of(family: str) -> Callable[[Tensor], _core.Runtime]:
    def runtime_for(tensor: Tensor) -> _core.Runtime:
        if not is_metal(tensor):
            return NATIVE
        if (fault := guarded_metal().fault_in(family)) is not None:
            raise RuntimeError(f"millpond's {family} kernels failed their self-test on Metal: {fault}")
        return guarded_metal().runtime

    return runtime_for
