"""The Metal source of each kernel: its entry point, with our headers inlined and one element type instantiated."""

import functools
import pathlib
import re

_PACKAGE = pathlib.Path(__file__).parent
_ROOT = _PACKAGE / "_kernels" if (_PACKAGE / "_kernels").is_dir() else _PACKAGE.parents[1] / "src"

_FLOATS = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float"}
_INTEGERS = {"bool": "bool", "uint8": "Byte", "int8": "Int8", "int16": "short", "int32": "int", "int64": "Long"}
_GROUPS = {"floats": list(_FLOATS), "integers": list(_INTEGERS), "sizes": ["uint8", "int16", "int32", "int64"]}
_ENTRY_POINT = re.compile(r"// For: (.*)\ntemplate <class T>\nkernel void run_(\w+)\(")
_INCLUDE = re.compile(r'^#include "(.*)"\n', re.MULTILINE)


@functools.cache
def kernels() -> dict[str, tuple[pathlib.Path, str]]:
    """Each kernel's name, with its file and the line that instantiates it."""
    found = {}
    for path in sorted(_ROOT.glob("*/metal/*.metal")):
        for groups, function in _ENTRY_POINT.findall(path.read_text("ascii")):
            for dtype in (dtype for group in groups.split() for dtype in _GROUPS.get(group, [group])):
                name = f"{function}_{dtype}"
                found[name] = path, f"MP_ENTRY({name}, run_{function}, {(_FLOATS | _INTEGERS)[dtype]})\n"
    return found


def _inlined(path: pathlib.Path, seen: set[pathlib.Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    return _INCLUDE.sub(lambda include: _inlined(_ROOT / include[1], seen), path.read_text("ascii"))


def source_of(*names: str) -> str:
    """One translation unit for these kernels."""
    seen: set[pathlib.Path] = set()
    return "".join(_inlined(kernels()[name][0], seen) + kernels()[name][1] for name in names)
