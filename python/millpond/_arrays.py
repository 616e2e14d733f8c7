"""The operators for NumPy, CuPy and JAX arrays, which the core reads in place through DLPack. There are no derivatives.

millpond._torch.operators has the same names for PyTorch.
"""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from millpond import _core
from millpond._frameworks import Array
from millpond._roi import RoiOptions
from millpond._scatter import ScatterOptions
from millpond._windows import Windows, keeps_layout

_DLPACK_CPU = 1
_NAMESPACES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def _namespace(array: Array) -> Any:
    for kind in type(array).__mro__:
        if (library := kind.__module__.partition(".")[0]) in _NAMESPACES:
            return importlib.import_module(_NAMESPACES[library])
    raise TypeError(f"millpond takes PyTorch, NumPy, CuPy and JAX arrays, but was given a {type(array).__name__}")


def _is_jax(array: Array) -> bool:
    return bool(_namespace(array).__name__ == "jax.numpy")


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


def _call(function: Callable[..., Any], like: Array, *args: Any) -> Any:
    """These libraries do not tell us their streams, so on a GPU the call ends by waiting for its own work."""
    _namespace(like)
    result = function(_RUNTIME, *args)
    if like.__dlpack_device__()[0] != _DLPACK_CPU:
        _core.check_errors()
    return result


def max_pool(input: Array, samples: Array, return_indices: bool, windows: Windows) -> Any:
    record = "indices" if return_indices else "none"
    results = _call(_core.max_pool, input, input, samples, record, keeps_layout(windows, True), windows)
    return results if return_indices else results[0]


def avg_pool(input: Array, count_include_pad: bool, divisor: int | None, *windows: Any) -> Array:
    return _call(_core.avg_pool, input, input, count_include_pad, divisor, keeps_layout(windows, False), windows)


def lp_pool(input: Array, norm: float, *windows: Any) -> Array:
    return _call(_core.lp_pool, input, input, norm, keeps_layout(windows, False), windows)


def max_unpool(input: Array, indices: Array, size: Sequence[int]) -> Array:
    return _call(_core.max_unpool, input, input, indices, size, False)


def number_boxes(boxes: Sequence[Array]) -> Array:
    xp = _namespace(boxes[0])
    rows = [each.astype("float32") if each.dtype.itemsize == 2 else each for each in boxes]
    return xp.concatenate(
        [xp.concatenate([xp.full_like(each[:, :1], image), each], 1) for image, each in enumerate(rows)]
    )


def roi_pool(maps: Sequence[Array], boxes: Array, size: Sequence[int], how: RoiOptions) -> Any:
    return _call(_core.roi_forward, maps[0], maps, boxes, size, False, how)


def _check_writable(out: Array) -> None:
    if _is_jax(out) or not getattr(out.flags, "writeable", True):
        raise ValueError("out is read-only, but must be writable")


def scatter(self: Array, index: Array, src: Array, out: Array, plan: Array, how: ScatterOptions, in_place: bool) -> Any:
    if out is not None:
        _check_writable(out)
    return _call(_core.scatter_reduce, self, self, index, src, out, plan, False, how)


def scatter_plan(index: Array, size: int) -> tuple[Array, Array]:
    return index.copy(), _call(_core.scatter_plan, index, index, size)


def assign(out: Array, result: Array, in_place: bool) -> Array:
    _check_writable(out)
    out[...] = result
    return out


def no_entries(self: Array, index: Array, src: Array, dim: int) -> tuple[Array, Array]:
    shape = [0 if axis == dim else length for axis, length in enumerate(self.shape or (1,))]
    return index.astype("int32").reshape(shape), src[:0].reshape(shape)


def random_like(like: Array, shape: Sequence[int]) -> Array:
    samples = importlib.import_module("numpy").random.random(shape)
    return _namespace(like).asarray(samples, like.dtype)


def widened_by_autocast(array: Array, **_: bool) -> Array:
    return array


def promoted_by_autocast(first: Array, second: Array) -> tuple[Array, Array]:
    return first, second
