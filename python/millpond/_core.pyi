from collections.abc import Callable, Sequence
from typing import Any

_Options = tuple[Any, ...]

class Runtime:
    def __init__(
        self,
        empty: Callable[[Any, tuple[int, ...], tuple[int, ...], str], Any],
        metal: Callable[[], Any] | None,
        parallel_for: int,
    ) -> None: ...
    def use_own_threads(self) -> None: ...

def check_errors() -> None: ...
def built_with_cuda() -> bool: ...
def force_kernel(kernel: str, /) -> None: ...
def instruction_set() -> str: ...
def limit_instruction_set(name: str, /) -> None: ...
def last_kernel() -> str: ...
def max_pool(
    runtime: Runtime, input: Any, samples: Any, record: str, keep_layout: bool, windows: _Options, /
) -> tuple[Any, Any]: ...
def max_pool_backward(
    runtime: Runtime, grad: Any, positions: Any, shape: Sequence[int], channels_last: bool, windows: _Options, /
) -> Any: ...
def max_pool_select(runtime: Runtime, input: Any, positions: Any, windows: _Options, /) -> Any: ...
def avg_pool(
    runtime: Runtime, input: Any, count_include_pad: bool, divisor: int | None, keep_layout: bool, windows: _Options, /
) -> Any: ...
def avg_pool_backward(
    runtime: Runtime,
    grad: Any,
    count_include_pad: bool,
    divisor: int | None,
    shape: Sequence[int],
    channels_last: bool,
    windows: _Options,
    /,
) -> Any: ...
def lp_pool(runtime: Runtime, input: Any, norm: float, keep_layout: bool, windows: _Options, /) -> Any: ...
def lp_pool_backward(runtime: Runtime, grad: Any, input: Any, norm: float, windows: _Options, /) -> Any: ...
def max_unpool(runtime: Runtime, input: Any, indices: Any, size: Sequence[int], backward: bool, /) -> Any: ...
def roi_forward(
    runtime: Runtime, maps: Sequence[Any], boxes: Any, size: Sequence[int], record: bool, options: _Options, /
) -> tuple[Any, Any]: ...
def roi_backward(
    runtime: Runtime,
    grad: Any,
    boxes: Any,
    winners: Any,
    shapes: Sequence[Sequence[int]],
    channels_last: bool,
    options: _Options,
    /,
) -> list[Any]: ...
def scatter_reduce(
    runtime: Runtime, self: Any, index: Any, src: Any, out: Any, plan: Any, keep: bool, options: _Options, /
) -> tuple[Any, Any, Any]: ...
def scatter_backward(
    runtime: Runtime,
    grad: Any,
    index: Any,
    src_shape: Sequence[int],
    plan: Any,
    saved: tuple[Any, Any, Any, Any],
    of_self: bool,
    options: _Options,
    /,
) -> Any: ...
def scatter_plan(runtime: Runtime, index: Any, size: int, /) -> Any: ...
