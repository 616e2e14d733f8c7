"""Finds the implementation that suits an array: PyTorch's, with derivatives, or the plain one for other libraries."""

import sys
from typing import Any, TypeAlias

# A torch.Tensor, or a NumPy, CuPy or JAX array. Results are of the same kind.
Array: TypeAlias = Any

_by_type: dict[type, Any] = {}


def operators_for(array: Array) -> Any:
    """The module `millpond._torch.operators` or `millpond._arrays`. Both have the same functions."""
    if type(array) in _by_type:
        return _by_type[type(array)]
    if sys.modules.get("torch") is not None and isinstance(array, sys.modules["torch"].Tensor):
        import millpond._torch.operators

        if not sys.modules["torch"].compiler.is_compiling():  # A traced function may not have side effects.
            _by_type[type(array)] = millpond._torch.operators
        return millpond._torch.operators
    import millpond._arrays

    return _by_type.setdefault(type(array), millpond._arrays)
