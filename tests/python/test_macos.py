"""What Linux can show of macOS: our host code compiles for it, and our routes fit its builds of torch."""

import concurrent.futures
import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from millpond._torch import routes_pool, routes_scatter

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it stands in for a Mac")]
ROOT = pathlib.Path(__file__).parents[2]
COMPILER = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0"]
OURS = re.compile(r"pool|^index_(add|reduce)|^scatter(_add|_reduce|\.reduce|\.value_reduce)")


@pytest.fixture(scope="module", params=["torch==2.10.0", "torch"], ids=["oldest", "newest"])
def mac_torch(request, tmp_path_factory):
    """The folder of its headers and its list of operators."""
    folder = tmp_path_factory.mktemp("torch")
    options = ["--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64", "--python-version=3.12"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *options, "-d", folder, request.param], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(("torch/include", "torchgen"))])
    return folder


def compile_for_mac(*arguments):
    result = subprocess.run([*COMPILER, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def compile_all(sources, flags, folder):
    objects = [folder / f"{number}.o" for number in range(len(sources))]

    common = [
        "-std=c++17",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-g0",
        "-Iinclude",
        "-Isrc",
        "-DMILLPOND_ISA=kBaseline",
        *flags,
    ]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda source, to: compile_for_mac(*common, "-O0", "-c", source, "-o", to), sources, objects))
    return objects


def test_routes_fit_the_operators_of_mps(mac_torch):
    listing = (mac_torch / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    entries = {name: rest for name, _, rest in (entry.partition("(") for entry in listing.split("\n- func: "))}
    on_mps = {
        name for name, rest in entries.items() if OURS.search(name) and re.search(r"^ +[\w, ]*MPS[\w, ]*:", rest, re.M)
    }
    routes = [*routes_pool.ROUTES, *routes_scatter.ROUTES]
    routed = {slot.operator.removeprefix("aten::") for route in routes for slot in route.slots("MPS")}
    assert {"max_pool2d_backward", "index_add.out"} <= on_mps <= routed <= entries.keys()


def test_the_library_links_into_a_program(tmp_path):
    objects = compile_all([*sorted((ROOT / "src").rglob("*.cpp")), ROOT / "examples/cpp/pool_cpu.cpp"], [], tmp_path)
    compile_for_mac(*objects, "-o", tmp_path / "program")
    assert (tmp_path / "program").read_bytes()[:4] == b"\xcf\xfa\xed\xfe", "a 64-bit Mach-O file starts so"


def test_the_binding_compiles(tmp_path):
    """Against this Python's headers, as the stable interface is the same on every system."""
    nanobind, torch = (pathlib.Path(importlib.util.find_spec(name).origin).parent for name in ("nanobind", "torch"))
    (tmp_path / "dlpack.h").write_bytes((torch / "include/ATen/dlpack.h").read_bytes())
    folders = [nanobind / "include", sysconfig.get_path("include"), tmp_path]
    sources = [path for folder in ("binding", "operators") for path in sorted((ROOT / "python" / folder).glob("*.cpp"))]
    assert compile_all(sources, ["-Ipython", *(f"-isystem{folder}" for folder in folders)], tmp_path)


def test_the_adapter_compiles(mac_torch, tmp_path):
    flags = ["-std=c++20", "-DAT_PER_OPERATOR_HEADERS", "-Ipython", f"-isystem{mac_torch / 'torch/include'}"]
    assert compile_all([ROOT / "python/adapter/adapter.cpp"], flags, tmp_path)[0].stat().st_size > 0
