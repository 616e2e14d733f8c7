"""Building and caching the adapter. A script stands in for the compiler, and copies the adapter that the tests use."""

import os
import signal
import subprocess
import sys
import time

import pytest

from millpond._torch import adapter, adapter_build

pytestmark = pytest.mark.usefixtures("native")

PROGRAM = """
import millpond, signal, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts without it.
from millpond._torch import adapter
x = torch.arange(4.0).view(1, 2, 2).requires_grad_()
assert millpond.max_pool2d(x, 2).item() == 3
print("before", adapter.current is not None, flush=True)
for _ in range(2):
    with millpond.enable(only="pool"):
        torch.nn.functional.max_pool2d(x, 2).backward()
assert x.grad.flatten().tolist() == [0, 0, 0, 2] and millpond.stats()["served"] == {"max_pool2d": 2}
print("after", adapter.current is not None)
"""


class Machine:
    def __init__(self, folder):
        self.cache, self.compiler, self._log = folder / "cache", folder / "c++", folder / "runs"
        self.environment = os.environ | {"MILLPOND_CACHE_DIR": str(self.cache), "CXX": str(self.compiler)}
        self.set_compiler()

    def set_compiler(self, first=":"):
        script = f'#!/bin/sh\necho >> {self._log}\n{first}\nfor last; do :; done\ncp {adapter.current.path} "$last"\n'
        self.compiler.write_text(script)
        self.compiler.chmod(0o755)

    def compilations(self):
        return len(self._log.read_text()) if self._log.exists() else 0

    def start(self, *arguments):
        command = [sys.executable, "-W", "always::UserWarning", *(arguments or ["-c", PROGRAM])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=self.environment, text=True, start_new_session=True, **pipes)

    def run(self, *arguments):
        return finish(self.start(*arguments))


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def here(machine, monkeypatch):
    """The machine, for calls of adapter_build in this process."""
    for name in ("MILLPOND_CACHE_DIR", "CXX"):
        monkeypatch.setenv(name, machine.environment[name])
    return machine


def test_only_enable_compiles_and_direct_calls_use_what_it_built(machine):
    first = machine.run()
    assert "before False" in first and "after True" in first and first.count("compiling its adapter") == 1
    assert machine.run().split() == ["before", "True", "after", "True"]
    assert machine.compilations() == 1


@pytest.mark.parametrize("ranks", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_ranks_that_start_together_compile_once(machine, ranks):
    machine.set_compiler("sleep 3")
    assert all("after True" in finish(process) for process in [machine.start() for _ in range(ranks)])
    assert machine.compilations() == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_stopped_build_leaves_nothing_in_the_way(here, number):
    here.set_compiler("sleep 300")
    with here.start() as process:
        while here.compilations() == 0 and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, number)
    here.set_compiler()
    built = adapter_build.build(retry=False)
    assert sorted(path.name for path in built.parent.iterdir() if path.name != "lock") == ["adapter.so"]


def test_a_failed_build_warns_once_and_waits_for_check(machine):
    machine.set_compiler(f"[ -e {machine.cache}/mended ] || {{ echo no such header >&2; exit 1; }}")
    for _ in range(2):
        output = machine.run()
        assert "after False" in output and output.count("could not build it") == 1
    assert machine.compilations() == 1
    assert "no such header" in next(machine.cache.glob("*/failure.log")).read_text()
    (machine.cache / "mended").touch()
    assert f"adapter: {machine.cache}" in machine.run("-m", "millpond", "check")


def test_without_a_compiler_one_warning_says_so(machine):
    machine.compiler.unlink()
    output = machine.run()
    assert "after False" in output and output.count("there is no C++ compiler") == 1


def test_it_can_be_switched_off(machine):
    machine.environment["MILLPOND_ADAPTER"] = "0"
    assert machine.run().split() == ["before", "False", "after", "False"]
    assert not machine.cache.exists()


def test_another_compiler_is_tried_after_a_failure(here):
    here.set_compiler("exit 1")
    with pytest.raises(adapter_build.Unavailable, match="could not build it"):
        adapter_build.build(retry=False)
    here.set_compiler()
    assert adapter_build.build(retry=False) == adapter_build.find()


def test_a_damaged_file_is_replaced(here):
    folder = here.cache / adapter_build._key()
    folder.mkdir(0o700, parents=True)
    (folder / "adapter.so").write_bytes(b"half a file")
    assert adapter_build.build(retry=False).read_bytes() == adapter.current.path.read_bytes()


@pytest.mark.parametrize("upgraded", ["torch.__version__", "millpond._torch.adapter_build.__version__"])
def test_an_upgrade_gets_an_adapter_of_its_own(here, monkeypatch, upgraded):
    before = adapter_build.build(retry=False)
    monkeypatch.setattr(upgraded, "9.9.9")
    monkeypatch.setattr(adapter_build, "_key", adapter_build._key.__wrapped__)
    assert adapter_build.find() is None
    assert adapter_build.build(retry=False) != before


def test_a_folder_that_others_can_write_is_not_used(here):
    folder = adapter_build.build(retry=False).parent
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    assert adapter_build.find() is None
    with pytest.raises(adapter_build.Unavailable, match="private, writable folder"):
        adapter_build.build(retry=False)


def test_a_home_that_cannot_be_written_gives_way_to_the_temporary_folder(here, monkeypatch, tmp_path):
    monkeypatch.delenv("MILLPOND_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(here.compiler))  # A file, which holds no folder even for root.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert adapter_build.build(retry=False).parents[1] == tmp_path
    assert adapter_build.find() is not None
