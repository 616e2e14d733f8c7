"""What is particular to the Metal path: the lint, the guard, the report and planted faults."""

import importlib.resources
import math
import re
import shutil
import sys

import pytest
import torch
from conformance import roi_cases, scatter_cases
from lint import constant_divisors, lint
from simulator import Simulator, simulating, unguarded

import millpond
from millpond import _cli, _metal_source
from millpond._bench import workloads
from millpond._torch import routes_pool, runtime, sample_layers

needs_clang = pytest.mark.skipif(shutil.which("clang") is None, reason="the lint needs clang")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator and the lint are built for Linux")
FILES = sorted({path for path, _ in _metal_source.kernels().values()})


@needs_clang
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_kernel_passes_the_lint(path):
    assert (
        lint(_metal_source.source_of(*(name for name, (file, _) in _metal_source.kernels().items() if file == path)))
        == []
    )


@needs_clang
def test_no_kernel_divides_by_a_constant_that_apple_may_get_wrong():
    source = _metal_source.source_of(*(name for name in _metal_source.kernels() if name.endswith("32")))
    assert constant_divisors(source) == set()
    assert constant_divisors(replacing("number % kTilePixels", "number / 65536 % 6")(source)) == {6}


@needs_clang
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("void f(float* p) {}", "address space"),
        ("template <class T> void f(T& r) {}", "address space"),
        ("void f(device int* p) { *(int*)p = 0; }", "address space"),
        ("void f(constant int* p) { *p = 0; }", "error:"),
        ("void f(device int* p) { thread int* q = p; }", "error:"),
        ("#include <cmath>", "error:"),
        ("void f(device int* p) { threadgroup int* q = p; }", "error:"),
        ("float f(float x) { return x * 0.5; }", "double"),
        ("void f(long long x) {}", "long long"),
        ("void g(); void f() { g(); } void g() { f(); }", "recursion"),
        ("void f() { static int n; }", "static"),
        ("struct A {}; struct B : A {};", "base class"),
        ("void f() { [] {}(); }", "Lambda"),
        ("struct S { void f() {} };", "Method"),
        ("// \u00d7", "ASCII"),
    ],
)
def test_the_lint_rejects(code, complaint):
    assert complaint in "".join(lint(f"#include <metal_stdlib>\n{code}"))


def replacing(old, new):
    def edit(source):
        return source.replace(old, new)

    assert old in _metal_source.source_of(*_metal_source.kernels())
    return edit


BROKEN_POOLS = {
    "does_not_compile": (replacing("best_rank[c] = rank;", "best_rank[c] = ;"), "SyntaxError"),
    "gives_wrong_values": (
        replacing("best_rank[c] = rank;", "best_rank[c] = rank / 2 + (x == 1) * rank / 2;"),
        "differs",
    ),
}


@pytest.mark.parametrize(("edit", "reason"), BROKEN_POOLS.values(), ids=BROKEN_POOLS)
def test_the_guard_keeps_a_broken_family_from_users(edit, reason):
    x = torch.randn(1, 2, 6, 6)
    expected = torch.nn.functional.max_pool2d(x, 2)
    runtime.warn_once.cache_clear()
    with simulating(Simulator(edit)):
        with pytest.raises(RuntimeError, match=f"pool kernels failed their self-test.*{reason}"):
            millpond.max_pool2d(x, 2)
        with millpond.enable(), pytest.warns(UserWarning, match="left to PyTorch") as warned:
            before = millpond.stats()
            assert all(torch.equal(torch.nn.functional.max_pool2d(x, 2), expected) for _ in range(2))
            assert millpond.stats()["served"] == before["served"] and millpond.stats() != before
            torch.zeros(2).index_add(0, torch.tensor([1]), torch.ones(1))
            assert millpond.stats()["served"] != before["served"], "other families are still served"
        assert len(warned) == 1


@pytest.fixture
def small_layers(monkeypatch):
    layers = [
        workloads.pool("stem", "max_pool2d", (1, 4, 9, 9), 3),
        workloads.roi("head", "roi_align", (1, 4, 9, 9), 8, 8, (16, 32), 2),
        workloads.scatter("sum", "sum", 800, 4, 9, "skewed"),
    ]
    monkeypatch.setattr(sample_layers, "LAYERS", layers)


def test_the_full_check_reaches_every_kernel_and_times_some_layers(small_layers, capsys):
    simulator, count = Simulator(), len(_metal_source.kernels())
    with simulating(simulator):
        assert _cli.main(["check", "--full"]) == 0
    assert simulator.guarded.passed == _metal_source.kernels().keys()
    report = capsys.readouterr().out
    assert f"{count} of {count} Metal kernels match the CPU" in report
    assert re.findall(r"^  (\w+/\w+) \[.*\] +\d+ +\d+$", report, re.M)[:3] == ["pool/stem", "roi/head", "scatter/sum"]


def test_the_full_check_names_a_faulty_kernel(small_layers, capsys):
    def spoil(source):
        return source.replace("1 / norm);", "2 / norm);") if "MP_ENTRY(lp_pool_forward_float16" in source else source

    with simulating(Simulator(spoil)):
        assert _cli.main(["check", "--full"]) == 1
    named = set(re.findall(r"^  (\w+): result .* differs", capsys.readouterr().out, re.M))
    assert named == {f"lp_pool_{step}_float16" for step in ("forward", "factors", "backward")}, "they share a self-test"


def test_a_kernel_is_tested_on_its_first_use_and_not_before():
    x = torch.rand(1, 2, 6, 6)
    expected = torch.nn.functional.lp_pool2d(x, 2, 2)
    simulator = Simulator(replacing("1 / norm);", "2 / norm);"))
    with simulating(simulator):
        millpond.max_pool2d(x, 2)
        assert len(simulator.libraries) == 4 * (not simulator.sanitizers)
        with pytest.raises(RuntimeError, match=r"lp_pool_forward_float32 failed its self-test.*differs"):
            millpond.lp_pool2d(x, 2, 2)
        with millpond.enable(), pytest.warns(UserWarning, match="left to PyTorch"):
            assert torch.allclose(torch.nn.functional.lp_pool2d(x, 2, 2), expected)


def test_a_compiler_may_make_the_first_call():
    simulator, index = Simulator(), torch.tensor([1, 1])
    torch.compiler.reset()
    with simulating(simulator), millpond.enable():
        total = torch.compile(lambda x: x.index_add(0, index, x), backend="aot_eager", fullgraph=True)
        assert total(torch.ones(2)).tolist() == [1, 3]
    assert simulator.guarded.fault_in("scatter") is None


def test_surplus_threads_do_nothing():
    with unguarded(Simulator(surplus=300)):
        roi_cases.case_roi_align_sample_positions(millpond, "cpu")


def test_planted_surplus_threads_that_add_again_are_caught():
    """Ids wrap around and gradients accumulate: the fault by which a gradient is counted several times."""
    wraps = replacing(
        "if (thread_id < launch.count) function<T>(__VA_ARGS__, &launch.params, launch.first + thread_id)",
        "function<T>(__VA_ARGS__, &launch.params, thread_id % launch.count)",
    )
    adds = replacing(
        "if (c >= owned.begin && c < owned.end) first[",
        "if (c < owned.end && widen(first[c * step]) == widen(first[c * step])) sums.at[c] += widen(first[c * step]);\n"
        "if (c >= owned.begin && c < owned.end) first[",
    )
    with unguarded(Simulator(lambda source: adds(wraps(source)))):
        roi_cases.case_roi_align_sample_positions(millpond, "cpu")
    with (
        unguarded(Simulator(lambda source: adds(wraps(source)), surplus=300)),
        pytest.raises(AssertionError, match="Mismatched elements"),
    ):
        roi_cases.case_roi_align_sample_positions(millpond, "cpu")


def test_planted_32_bit_truncation_is_caught():
    truncates = replacing("return static_cast<Rank<T>>(value);", "return static_cast<int>(value);")
    with unguarded(Simulator(truncates)), pytest.raises(AssertionError, match="Mismatched elements"):
        scatter_cases.case_scatter_int64_extremes(millpond, "cpu")


def sort_and_share():
    """Meets every barrier, in problems whose answers are exact."""
    index = torch.arange(5000) ** 2 % 400
    assert torch.equal(millpond.ScatterPlan(index, 400)._sorted.flatten()[5000:], index.argsort(stable=True).int())
    x = torch.arange(8 * 1600.0).view(1, 8, 40, 40) % 977
    for side in (40, 7):  # A large team, and one of two threads.
        window = x[:, :, :side, :side]
        assert torch.equal(millpond.max_pool2d(window, side).flatten(), window.amax((2, 3))[0])
        assert torch.equal(millpond.avg_pool2d(window, side, divisor_override=1).flatten(), window.sum((2, 3))[0])
    maps = torch.zeros(1, 16, 8, 8, requires_grad=True)  # Three batches of boxes, each on one pixel.
    pixels = torch.cartesian_prod(torch.arange(6.0), torch.arange(6.0))
    millpond.roi_pool(maps, [pixels.repeat(1, 2)], 1).sum().backward()
    assert torch.equal(maps.grad, torch.nn.functional.pad(torch.ones(1, 16, 6, 6), (0, 2, 0, 2)))


def barriers_in(path):
    """The source that leads up to each, by a name."""
    text = path.read_text()
    starts = [found.start() for found in re.finditer(r"MP_BARRIER\(\);", text)]
    return {f"{path.stem}_{number}": text[start - 200 : start] for number, start in enumerate(starts)}


BARRIERS = {
    name: lead
    for path in sorted(FILES[0].parents[2].glob("*/portable/*.h"))
    for name, lead in barriers_in(path).items()
}


def editing_barrier(name, statement):
    """Puts a statement in the place of one barrier of the source."""
    return replacing(BARRIERS[name] + "MP_BARRIER();", BARRIERS[name] + statement)


@pytest.mark.parametrize("name", ["sharing_0", "sort_5", "tabled_backward_3"])
def test_a_planted_missing_barrier_is_caught(name):
    with unguarded(Simulator(sanitizers="")):
        sort_and_share()
    with unguarded(Simulator(editing_barrier(name, ""), sanitizers="address")), pytest.raises(AssertionError):
        sort_and_share()


@pytest.mark.slow
@pytest.mark.parametrize("name", BARRIERS)
def test_thread_sanitizer_finds_a_race_without_any_one_barrier(name):
    with unguarded(Simulator(sanitizers="thread")):
        sort_and_share()
    # A box's number that is read too early is poison, and as an index it faults before its writer has run.
    report = "SEGV" if name == "tabled_backward_2" else "data race"
    with (
        unguarded(Simulator(editing_barrier(name, ""), sanitizers="thread")),
        pytest.raises(AssertionError, match=report),
    ):
        sort_and_share()


def test_a_planted_barrier_that_only_some_threads_reach_is_caught():
    edit = editing_barrier("sharing_0", "if (me.place_in_team < 2 * stay) MP_BARRIER();")
    with unguarded(Simulator(edit, sanitizers="")), pytest.raises(AssertionError, match="only some threads"):
        sort_and_share()


def test_planted_excess_of_threadgroup_memory_is_caught():
    edit = replacing("kMostDigitBits = 9", "kMostDigitBits = 10")
    with unguarded(Simulator(edit)), pytest.raises(SyntaxError, match="at most 32 KB"):
        sort_and_share()


def test_float64_is_refused():
    with (
        simulating(),
        pytest.raises(NotImplementedError, match="avg_pool1d: the dtype is float64, which Metal does not have"),
    ):
        millpond.avg_pool1d(torch.ones(1, 4, dtype=torch.float64), 2)


def test_a_bad_index_surfaces_within_a_few_hundred_calls():
    base, good, bad = torch.zeros(3), torch.tensor([1]), torch.tensor([7])
    with simulating():
        assert millpond.index_add(base, 0, bad, torch.ones(1)).tolist() == [0, 0, 0]
        with pytest.raises(IndexError, match="index_add: index 7 at position 0"):
            for _ in range(300):
                millpond.index_add(base, 0, good, torch.ones(1))
        millpond.roi_align(torch.ones(1, 1, 2, 2), torch.tensor([[math.nan, 0, 0, 1, 1]]), 1)
        with pytest.raises(IndexError, match="batch index of box 0 is nan"):
            millpond.check_errors()


def test_every_pooling_kernel_that_stock_has_for_mps_is_routed():
    """The list of operators that comes with torch is the same on every system."""
    listing = (importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = (entry.partition("(") for entry in listing.split("\n- func: "))
    on_mps = {name for name, _, rest in entries if "pool" in name and re.search(r"^ +[\w, ]*MPS[\w, ]*:", rest, re.M)}
    routed = {slot.operator.removeprefix("aten::") for route in routes_pool.ROUTES for slot in route.slots("MPS")}
    assert "max_pool2d_backward" in on_mps and not on_mps - routed


def test_the_gradient_that_only_mps_has():
    x, grad = torch.randn(2, 3, 7, 8, requires_grad=True), torch.randn(2, 3, 4, 4)
    (expected,) = torch.autograd.grad(torch.nn.functional.max_pool2d(x, 3, 2, 1), x, grad)
    (route,) = (route for route in routes_pool.ROUTES if route.operator == "aten::max_pool2d_backward")
    with simulating():
        assert torch.allclose(route.serve(grad, x.detach(), [3, 3], [2, 2], [1, 1]), expected)
