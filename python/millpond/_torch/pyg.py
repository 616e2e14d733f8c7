"""Puts pyg_layers.py under PyTorch Geometric, and takes it away again. Every step may be repeated.

PyG generates a `propagate` for a class when its first layer is made, so those are wrapped as they appear.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from millpond._torch import imports, pyg_layers, routing, runtime
from millpond._torch.patches import ORIGINAL, replacing

TESTED_VERSIONS = ("2.6", "2.7", "2.8")


def _fused(pyg_propagate: types.FunctionType) -> types.FunctionType:
    try_fused, is_in_compiler = pyg_layers.propagate, torch.compiler.is_compiling

    def propagate(self: object, edge_index: object, *args: object, **kwargs: object) -> object:
        out = None if is_in_compiler() or args else try_fused(self, edge_index, kwargs)
        return pyg_propagate(self, edge_index, *args, **kwargs) if out is None else out

    # TorchScript compiles the source of what a method wraps, but looks its names up in the wrapper's globals.
    wrapper = types.FunctionType(propagate.__code__, pyg_propagate.__globals__, closure=propagate.__closure__)
    functools.update_wrapper(wrapper, pyg_propagate)
    setattr(wrapper, ORIGINAL, pyg_propagate)
    return wrapper


def _with_subclasses(kind: type[object]) -> Iterator[type[object]]:
    yield kind
    for each in type.__subclasses__(kind):
        yield from _with_subclasses(each)


def _wrap(kind: Any) -> None:
    generated = vars(kind).get("_jinja_propagate")
    if generated is not None and kind.propagate is generated and generated.__module__.endswith("_propagate"):
        kind.propagate = generated if hasattr(generated, ORIGINAL) else _fused(generated)


def _unwrap(owner: object, name: str) -> None:
    if (original := getattr(vars(owner).get(name), ORIGINAL, None)) is not None:
        setattr(owner, name, original)


def _generate_and_wrap(original: Callable[..., None], layer: object, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    _wrap(type(layer))


def _modules_with_a_softmax() -> Iterator[types.ModuleType]:
    """Users import it by name too."""
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and isinstance(vars(module).get("softmax"), types.FunctionType):
            yield module


def _apply() -> None:
    pyg = sys.modules["torch_geometric"]
    if ".".join(pyg.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        runtime.warn_once(
            f"millpond does not fuse the layers of PyTorch Geometric {pyg.__version__}, as it was only tested with "
            f"{', '.join(TESTED_VERSIONS)}. Their scatters and gathers are still served"
        )
        return
    base = pyg.nn.MessagePassing
    if not hasattr(base._set_jittable_templates, ORIGINAL):
        base._set_jittable_templates = replacing(base._set_jittable_templates, _generate_and_wrap, _is_enabled)
    for kind in _with_subclasses(base):
        _wrap(kind)
    original = getattr(pyg.utils._softmax.softmax, ORIGINAL, pyg.utils._softmax.softmax)
    softmax = replacing(original, pyg_layers.softmax, _is_enabled)
    for module in _modules_with_a_softmax():
        if module.softmax is original:
            module.softmax = softmax  # type: ignore[attr-defined]


def _is_enabled() -> bool:
    return "graph" in routing.enabled


def apply() -> None:
    imports.when_imported("torch_geometric", _apply)


def remove() -> None:
    imports.forget("torch_geometric")
    with contextlib.suppress(KeyError, AttributeError):  # It has not been imported, or not to the end.
        base = sys.modules["torch_geometric"].nn.MessagePassing
        _unwrap(base, "_set_jittable_templates")
        for kind in _with_subclasses(base):
            for name in ("propagate", "_orig_propagate", "_jinja_propagate"):  # A subclass keeps its parent's.
                _unwrap(kind, name)
        for module in _modules_with_a_softmax():
            _unwrap(module, "softmax")
