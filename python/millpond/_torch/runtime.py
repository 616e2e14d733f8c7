"""What PyTorch lends to the core: its allocator and its threads."""

import ctypes
import pathlib

import torch
from torch import Tensor

from millpond import _core

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DTYPE_BY_NAME = {name: getattr(torch, name) for name in _NAMES}
DTYPES = frozenset(_DTYPE_BY_NAME.values())


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=_DTYPE_BY_NAME[dtype], device=like.device)


def _parallel_for() -> int:
    """The address of torch's parallel loop, so that torch.set_num_threads holds and two pools never compete."""
    for path in pathlib.Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        function = getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None)
        if function is not None:
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


_NATIVE = _core.Runtime(empty, None, _parallel_for())


def runtime_for(tensor: Tensor) -> _core.Runtime:
    return _NATIVE
