"""The command line, the examples and the README's code."""

import json
import pathlib
import re
import socket
import subprocess
import sys

import pytest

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


def test_bench_writes_its_rows_and_chart(tmp_path):
    rows, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    assert (
        main(["bench", "--device", "cpu", "--only", "densenet.*float32", "--json", str(rows), "--chart", str(chart)])
        == 0
    )
    (row,) = json.loads(rows.read_text())
    assert row["enabled"]["wrong"] is False
    assert "densenet_transition" in chart.read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md", "docs/migration.md"])
def test_the_docs_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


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
