"""The command line, the scripts and the examples."""

import json
import pathlib
import re
import runpy
import socket
import subprocess
import sys
from unittest import mock

import pytest

from millpond._bench.contest import contest, reference
from millpond._bench.sweeps import sweep
from millpond._cli import main

ROOT = pathlib.Path(__file__).parents[2]


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result


def test_check(capsys):
    assert main(["check"]) == 0
    assert re.search(r"cpu \(.*\): ok", capsys.readouterr().out)


def test_check_without_torch():
    script = "import sys; sys.modules['torch'] = None; from millpond._cli import main; sys.exit(main(['check']))"
    assert re.search(r"instruction set: \w+\n.*\ncpu: ok", python("-c", script).stdout)


def test_run_counts_and_compares(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch\nx = torch.randn(2, 3, 8, 8, requires_grad=True)\n"
        "for _ in range(int(sys.argv[1])): torch.nn.MaxPool2d(2)(x).sum().backward()\n"
    )
    report = python("-m", "millpond", "run", "--compare", script, 3).stderr
    assert re.search(r"max_pool2d +3 +0\n", report)
    assert re.search(r" 3 .* 0\.0e\+00  aten.max_pool2d.default\(float32\[2, 3, 8, 8\]", report)


def test_compare_covers_every_call_and_names_what_stayed_with_stock(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch, torchvision, torch.nn.functional as F
x = torch.randn(1, 3, 8, 8, requires_grad=True)
F.interpolate(F.lp_pool2d(x, 2, 2), scale_factor=2, mode="bilinear").sum().backward()
pyramid = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 2)
pyramid({"0": x, "1": x[..., :4, :4]}, [x.new_tensor([[0, 0, 9, 9]])], [(16, 16)])
torchvision.ops.roi_pool(torch.full((1, 1, 2, 2), torch.nan), torch.tensor([[0.0, 0, 0, 1, 1]]), 1)
try:
    torch.zeros(2).index_add(0, torch.tensor([0]), torch.ones(3))
except (RuntimeError, IndexError):
    pass
""")
    report = python("-m", "millpond", "run", "--compare", script).stderr
    assert re.search(r"% +\d\.\de-0[67]  lp_pool2d\(", report) and re.search(r"%.*  multiscale_roi_align\(", report)
    assert re.search(r"% +nan  torchvision.roi_pool", report)  # Stock skips NaN, and we do not.
    assert re.search(r"millpond refuses  aten.index_add", report)
    assert re.search(r"makes it \d+\.\d\d times as fast", report)
    assert re.search(r" 1  upsample_bilinear2d_backward\n", report)


@pytest.mark.parametrize(("variable", "named"), [("MILLPOND_KERNEL", "slide_tiles"), ("MILLPOND_ISA", "avx2")])
def test_a_mistyped_variable_warns_once_with_the_names_that_exist(monkeypatch, variable, named):
    program = "import millpond, numpy\nfor _ in range(2): millpond.max_pool2d(numpy.ones((8, 4, 4)), 2)"
    monkeypatch.setenv(variable, "typo")
    (warning,) = python("-c", program).stderr.splitlines()
    assert f"{variable} is 'typo', which is ignored" in warning and named in warning
    monkeypatch.setenv(variable, named)
    assert python("-c", program).stderr == ""


@pytest.mark.parametrize(("former", "kernel"), [("separable", "slide_tiles"), ("staged", "gather_channels_staged")])
def test_a_released_name_selects_its_kernel(monkeypatch, former, kernel):
    monkeypatch.setenv("MILLPOND_KERNEL", former)
    monkeypatch.setenv("MILLPOND_TRACE", "1")
    program = "import millpond, numpy\nmillpond.max_pool2d(numpy.ones((4, 4, 8)).transpose(2, 0, 1), 2)"
    choice, plan = python("-c", program).stderr.splitlines()
    assert (
        choice.startswith(f"millpond: kernel {kernel}: ") and plan == "millpond: max_pool2d takes 0 bytes of workspace"
    )


def test_make_never_installs_into_an_environment_that_it_did_not_make(tmp_path, monkeypatch):
    environment = runpy.run_path(ROOT / "scripts" / "environment.py")["main"].__globals__
    monkeypatch.setitem(environment, "OWN", tmp_path / "own")
    monkeypatch.setitem(environment, "NEEDS", {"demo": {"absent": "a-package", "torch": "torch"}})
    with mock.patch("subprocess.run") as run, mock.patch("venv.EnvBuilder._setup_pip"), pytest.raises(SystemExit):
        environment["main"]("demo")
    assert [call.args[0][0] for call in run.call_args_list] == [tmp_path / "own" / "bin" / "python"]
    subprocess.run([tmp_path / "own" / "bin" / "python", "-c", "import numpy"], check=True)


def test_bench_writes_its_rows_and_chart(tmp_path):
    rows, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    assert (
        main(["bench", "--device", "cpu", "--only", "densenet.*float32", "--json", str(rows), "--chart", str(chart)])
        == 0
    )
    (row,) = json.loads(rows.read_text())
    assert row["enabled"]["wrong"] is False
    assert "densenet_transition" in chart.read_text()


def test_a_seed_draws_its_own_sweep():
    first, again, other = ([each.label(*each.variants[0]) for each in sweep(seed)] for seed in (1, 1, 2))
    assert first == again and len(set(first)) == 180 and not set(first) & set(other)


@pytest.mark.parametrize("family", ["pool", "roi", "scatter"])
def test_the_sweeps_problems_agree_with_stock(family):
    for workload in (each for each in sweep(seed=0, shrink=512) if each.family == family):
        ((dtype, layout),) = workload.variants
        problem = workload.make("cpu", dtype, layout, 1)
        result = contest(mock.Mock(), "enabled", problem, reference(problem, dtype))
        assert result["wrong"] is False, workload.name


@pytest.mark.slow
def test_two_ranks_twice_give_the_same_bits(monkeypatch):
    """On loopback by address, since the machine's own name may not resolve."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2]
    first, second = (python(*launch, ROOT / "examples" / "distributed.py").stdout for _ in range(2))
    assert first == second
    assert "'max_pool2d': 5" in first


@pytest.mark.slow
def test_the_demo_repeats():
    rows = python(ROOT / "examples" / "demo.py").stdout.splitlines()[-3:]
    assert all(row.endswith("yes") for row in rows), rows
