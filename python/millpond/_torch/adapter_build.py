"""Compiles the native adapter for the installed torch, once, into a cache that is private to the user."""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile

import filelock
import torch

from millpond._torch import internals
from millpond._version import __version__

_PACKAGE = pathlib.Path(__file__).parents[1]
_TORCH = pathlib.Path(torch.__file__).parent
# In a wheel, or else in a checkout.
_ROOTS = (
    [_PACKAGE / "_adapter_source"]
    if (_PACKAGE / "_adapter_source").is_dir()
    else [_PACKAGE.parent, _PACKAGE.parents[1] / "include"]
)
_LIBRARY, _FAILURE = "adapter.so", "failure.log"


class Unavailable(Exception):
    """Its message goes after "as", and says what would mend it."""


def _sources() -> list[pathlib.Path]:
    patterns = ("adapter/*.cpp", "adapter/*.h", "operators/operators.h", "millpond/*.h")
    return [path for pattern in patterns for root in _ROOTS for path in sorted(root.glob(pattern))]


def compile_flags() -> list[str]:
    return [
        f"-std=c++{20 if internals.TORCH_VERSION >= (2, 12) else 17}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(internals.USES_CXX11_ABI)}",
        "-DAT_PER_OPERATOR_HEADERS",
        f"-isystem{_TORCH / 'include'}",
        *(f"-I{root}" for root in _ROOTS),
    ]


@functools.cache
def _key() -> str:
    """An adapter for another torch would load without complaint, and then crash."""
    libraries = [(path.name, path.stat().st_size) for path in sorted((_TORCH / "lib").glob("libtorch_cpu.*"))]
    build = (torch.__version__, torch.version.git_version, internals.USES_CXX11_ABI, libraries)
    digest = hashlib.sha256(repr((__version__, build, sys.platform, platform.machine(), platform.libc_ver())).encode())
    for path in _sources():
        digest.update(path.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}"


def _folders() -> list[pathlib.Path]:
    """Where it may be, best first."""
    if named := os.environ.get("MILLPOND_CACHE_DIR"):
        return [pathlib.Path(named).absolute() / _key()]
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    temporary = pathlib.Path(os.environ.get("TMPDIR") or "/tmp")
    return [home / "millpond" / _key()] * home.is_absolute() + [temporary / f"millpond-{os.getuid()}-{_key()}"]


def _is_private(path: pathlib.Path) -> bool:
    """Whoever else could write here could run code in this process."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def find() -> pathlib.Path | None:
    return next((each / _LIBRARY for each in _folders() if _is_private(each) and _is_private(each / _LIBRARY)), None)


def _writable_folder() -> pathlib.Path:
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
        if _is_private(folder) and os.access(folder, os.W_OK):
            return folder
    tried = " or ".join(map(str, _folders()))
    raise Unavailable(f"it could not make a private, writable folder at {tried}; name another in MILLPOND_CACHE_DIR")


def _compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CXX") or "c++")
    if (program := shutil.which(name)) is None:
        raise Unavailable(f"there is no C++ compiler called {name}; install one, or name it in CXX")
    return [program, *options]


def _fault_in(library: pathlib.Path) -> str | None:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return str(error)
    return None


def _compile(compiler: list[str], folder: pathlib.Path) -> str | None:
    """Returns what went wrong, if anything."""
    # It takes torch's symbols from the libraries that are loaded already, wherever those are installed.
    links = (
        ["-undefined", "dynamic_lookup"]
        if sys.platform == "darwin"
        else [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    )
    for left_by_a_killed_build in folder.glob("build-*"):
        shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
        library = pathlib.Path(scratch, _LIBRARY)
        options = ["-shared", "-fPIC", "-O2", "-fvisibility=hidden", *compile_flags()]
        command = [*compiler, *options, str(_ROOTS[0] / "adapter" / "adapter.cpp"), *links, "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode < 0:
            raise Unavailable(f"{compiler[0]} was stopped by signal {-result.returncode}")
        if fault := f"{shlex.join(command)}\n{result.stderr}" if result.returncode else _fault_in(library):
            return fault
        library.chmod(0o700)
        with library.open("rb") as whole:
            os.fsync(whole.fileno())
        library.replace(folder / _LIBRARY)
    return None


def build(retry: bool) -> pathlib.Path:
    """The path of an adapter that loads. A compiler that has failed is only run again with `retry`."""
    compiler, folder = _compiler(), _writable_folder()
    library, log = folder / _LIBRARY, folder / _FAILURE
    signature = f"{shlex.join(compiler)} {os.stat(compiler[0]).st_mtime_ns}\n"
    try:
        with filelock.FileLock(folder / "lock"):  # The system's lock, which ends with its process.
            if _is_private(library) and _fault_in(library) is None:
                return library
            if retry or not log.exists() or not log.read_text().startswith(signature):
                message = f"millpond: compiling its adapter for torch {torch.__version__}, once, into {folder}"
                print(message, file=sys.stderr, flush=True)
                if (fault := _compile(compiler, folder)) is None:
                    log.unlink(missing_ok=True)
                    return library
                log.write_text(signature + fault)
    except OSError as error:
        raise Unavailable(f"building it in {folder} failed: {error}") from None
    raise Unavailable(
        f"{compiler[0]} could not build it for torch {torch.__version__}; see {log}. `millpond check` tries again"
    )
