"""Acts on a module once it is imported, without being the one to import it."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

_waiting: dict[str, Callable[[], None]] = {}


class _Watcher:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs), None)
        if spec is None or (loader := spec.loader) is None:
            return spec
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if (act := _waiting.get(name)) is not None:
                forget(name)
                act()

        loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, act: Callable[[], None]) -> None:
    if sys.modules.get(name) is not None:
        return act()
    _waiting[name] = act
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
    return None


def forget(name: str) -> None:
    _waiting.pop(name, None)
    if not _waiting:  # A new list, as an import may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _Watcher]
