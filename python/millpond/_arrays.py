"""The operators for NumPy, CuPy and JAX arrays, which the core reads in place through DLPack. There are no derivatives.

These are the `Operators` of millpond._frameworks.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Concatenate, ParamSpec, TypeVar

from millpond import _core
from millpond._options import Array, RoiOptions, ScatterOptions
from millpond._windows import Divisor, Windows, per_axis

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DLPACK_CPU = 1
_NAMESPACES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def _namespace(array: Array) -> ModuleType:
    for kind in type(array).__mro__:
        if (library := kind.__module__.partition(".")[0]) in _NAMESPACES:
            return importlib.import_module(_NAMESPACES[library])
    raise TypeError(f"millpond takes PyTorch, NumPy, CuPy and JAX arrays, but was given a {type(array).__name__}")


def _is_jax(array: Array) -> bool:
    return _namespace(array).__name__ == "jax.numpy"


def _empty(like: Array, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Array:
    xp = _namespace(like)
    if _is_jax(like):  # Nothing else can see a new array, so it may be written before it is returned.
        with importlib.import_module("jax").enable_x64(True):
            return xp.zeros(shape, dtype, device=like.device).block_until_ready()
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    with like.device if xp.__name__ == "cupy" else contextlib.nullcontext():
        dense = xp.empty([shape[axis] for axis in order], dtype)
    return dense if order == sorted(order) else dense.transpose([order.index(axis) for axis in range(len(shape))])


_RUNTIME = _core.Runtime(_empty, None, 0)


def _call(
    like: Array,
    function: Callable[Concatenate[_core.Runtime, _Arguments], _Result],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result:
    """These libraries do not tell us their streams, so on a GPU the call ends by waiting for its own work."""
    _namespace(like)
    result = function(_RUNTIME, *args, **kwargs)
    if like.__dlpack_device__()[0] != _DLPACK_CPU:
        _core.check_errors()
    return result


def max_pool(input: Array, samples: Array, windows: Windows) -> Array:
    return _call(input, _core.max_pool, input, samples, "none", windows)[0]


def max_pool_with_indices(input: Array, samples: Array, windows: Windows) -> tuple[Array, Array]:
    return _call(input, _core.max_pool, input, samples, "indices", windows)


def avg_pool(input: Array, divisor: Divisor, windows: Windows) -> Array:
    return _call(input, _core.avg_pool, input, divisor, windows)


def lp_pool(input: Array, norm: float, windows: Windows) -> Array:
    return _call(input, _core.lp_pool, input, norm, windows)


def is_variable(exponent: Array) -> bool:
    return getattr(exponent, "size", 1) != 1


def lp_pool_by_variable(input: Array, exponent: Array, windows: Windows) -> Array:
    volume = math.prod(per_axis(windows.kernel_size, windows.rank))
    return (avg_pool(input**exponent, Divisor(), windows) * volume) ** (1 / exponent)


def max_unpool(input: Array, indices: Array, size: Sequence[int]) -> Array:
    return _call(input, _core.max_unpool, input, indices, size, False)


def number_boxes(boxes: Sequence[Array]) -> Array:
    xp = _namespace(boxes[0])
    rows = [each.astype("float32") if each.dtype.itemsize == 2 else each for each in boxes]
    return xp.concatenate(
        [xp.concatenate([xp.full_like(each[:, :1], image), each], 1) for image, each in enumerate(rows)]
    )


def roi_pool(maps: Sequence[Array], boxes: Array, size: Sequence[int], options: RoiOptions) -> Array:
    return _call(maps[0], _core.roi_forward, maps, boxes, size, False, options)[0]


def scatter(self: Array, index: Array, src: Array, plan: Array, options: ScatterOptions) -> Array:
    return _call(self, _core.scatter_reduce, self, index, src, plan, None, False, options)[0]


def scatter_into(
    out: Array, in_place: bool, self: Array, index: Array, src: Array, plan: Array, options: ScatterOptions
) -> None:
    if _is_jax(out) or not getattr(out.flags, "writeable", True):
        raise ValueError(f"{options.name}: out is read-only, but must be writable")
    if self.ndim == 0:
        self, out = self[None], out[None]
    _call(self, _core.scatter_reduce, self, index, src, plan, out, False, options)


def own_copy(index: Array) -> Array:
    return index.copy()


def sort(index: Array, size: int) -> Array:
    return _call(index, _core.scatter_plan, index, size)


def certainly(condition: bool) -> bool:
    return condition


def no_entries(self: Array, index: Array, src: Array, dim: int) -> tuple[Array, Array]:
    shape = [0 if axis == dim else length for axis, length in enumerate(self.shape or (1,))]
    return index.astype("int32").reshape(shape), src[:0].reshape(shape)


def random_like(like: Array, shape: Sequence[int]) -> Array:
    samples = importlib.import_module("numpy").random.random(shape)
    return _namespace(like).asarray(samples, like.dtype)


def widened_by_autocast(array: Array, on_cpu: bool = True, on_gpu: bool = False) -> Array:
    return array


def promoted_by_autocast(first: Array, second: Array) -> tuple[Array, Array]:
    return first, second
