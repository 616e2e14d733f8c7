"""Holds the build to the records in tests/guards. After a change that is meant, `make records` renews them."""

import ast
import graphlib
import json
import platform
import re
import shutil

import pytest
import records

from millpond import _core

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the records are for AVX2")


def record_for(name, language):
    if not (records.BUILD / "libmillpond.a").exists():
        pytest.skip(f"there is no build in {records.BUILD}")
    record = records.committed(name)
    if (recorded := record.pop("compiler")) != records.compiler(language):
        pytest.skip(f"the record is for {recorded}, and this build is by {records.compiler(language)}")
    return record


@pytest.mark.skipif(not _core.built_with_cuda() or not records.cuobjdump(), reason="it needs nvcc and cuobjdump")
def test_cuda_kernels_stay_within_their_registers_and_stack():
    budget, used = record_for("cuda_resources", "CUDA"), records.cuda_resources()
    if not used:
        pytest.skip("the record is for sm_90, which this build leaves out")
    assert used.keys() == budget.keys()
    over = {name: (now, budget[name]) for name, now in used.items() if any(map(int.__gt__, now, budget[name]))}
    assert not over


def test_no_cuda_kernel_touches_memory_before_its_turn():
    sources = "".join(path.read_text() for path in (records.ROOT / "src").rglob("*.cu*"))
    first_statements = re.findall(r"__global__[^{]*\{\s*([^;}]*)", sources)
    assert set(first_statements) == {"cuda::await_turn()", "await_turn()", ""}
    assert not re.findall(r"__restrict|__ldg", sources)


@needs_x86
@pytest.mark.skipif(shutil.which("valgrind") is None, reason="valgrind is not installed")
def test_cpu_kernels_keep_their_instruction_counts():
    expected = record_for("cpu_instructions", "CXX")
    assert records.cpu_instructions() == pytest.approx(expected, rel=0.05)


@needs_x86
@pytest.mark.skipif(not _core.built_with_cuda(), reason="built without nvcc")
def test_each_benchmark_row_keeps_its_kernels():
    assert records.chosen_kernels() == records.committed("chosen_kernels")


@pytest.mark.parametrize(
    "release", sorted((records.ROOT / "tests/stored").glob("*/surface.json")), ids=lambda path: path.parent.name
)
def test_the_public_surface_of_each_release_is_kept(release):
    now, released = records.surface(), json.loads(release.read_text())
    assert {name: now[name][: len(members)] for name, members in released.items() if name in now} == released


def test_what_is_added_to_the_public_surface_is_recorded():
    assert records.surface() == records.committed("surface")


@pytest.mark.skipif(not _core.built_with_cuda(), reason="built without nvcc")
def test_every_former_name_has_a_kernel():
    named = re.findall(r'\{"(\w+)", "\w+", "(\w+)"\}', (records.ROOT / "src/core/former_names.h").read_text())
    assert named and set(named) <= {(entry.family, entry.kernel) for entry in _core.catalogue()}


def test_no_modules_import_each_other_in_a_circle():
    root = records.ROOT / "python"
    files = {".".join(path.relative_to(root).with_suffix("").parts): path for path in root.rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}

    def imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    is_module = f"{node.module}.{alias.name}" in (*files, "millpond._core")
                    yield f"{node.module}.{alias.name}" if is_module else node.module

    order = graphlib.TopologicalSorter({name: set(imports(path)) & files.keys() for name, path in files.items()})
    assert set(order.static_order()) == files.keys()
