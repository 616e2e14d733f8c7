"""enable() and disable() beside other threads, under interrupts, and on GPUs that our kernels cannot use."""

import os
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from calls import CALLS, stock_api

import millpond
from millpond import _core
from millpond._torch import adapter, runtime


def run(program, **environment):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def test_a_thread_keeps_running_while_another_switches(native):
    x, is_done, wrong = torch.randn(2, 3, 8, 8, requires_grad=True), threading.Event(), []
    expected = F.max_pool2d(x, 2)
    millpond.enable()

    def work():
        try:
            while not is_done.is_set():
                y = F.max_pool2d(x, 2)
                wrong.extend([y] * (not torch.equal(y, expected) or torch.autograd.grad(y.sum(), x)[0].sum() != 96))
        finally:
            wrong.extend(["stopped early"] * (not is_done.is_set()))

    worker = threading.Thread(target=work)
    worker.start()
    for _ in range(1000):
        millpond.disable()
        millpond.enable()
    is_done.set()
    worker.join()
    assert wrong == []


def test_switched_off_everything_is_stocks(device):
    x = torch.randn(2, 4, 7, 8, dtype=torch.float64, device=device, requires_grad=True)
    with millpond.enable():
        kept = stock_api()
    before = millpond.stats()
    for name, call in CALLS.items():
        assert "Millpond" not in call(kept, x).grad_fn.name(), name
    assert millpond.stats() == before


INTERRUPTED_AT_EVERY_LINE = """
    import itertools, sys, millpond, torch, torchvision, torch.nn.functional as F
    import millpond._torch.drop_in
    lp_pool = F.lp_pool2d

    def is_interrupted(function, line):
        lines = itertools.count()

        def trace(frame, event, _):
            is_ours = frame.f_globals["__name__"].startswith(("millpond._switch", "millpond._torch"))
            if is_ours and event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if is_ours else None

        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    def calls_served():
        before, x = sum(millpond.stats()["served"].values()), torch.ones(1, 1, 2, 2)
        results = F.max_pool2d(x, 2), F.lp_pool2d(x, 2, 2), torchvision.ops.roi_align(x, [x.view(1, 4)], 1)
        assert [each.item() for each in results] == [1, 2, 1] and x.index_add(0, torch.tensor([0]), x).sum() == 8
        return sum(millpond.stats()["served"].values()) - before

    # The first switch does the most, so it is interrupted again and again before it ever ends.
    line = 0
    while is_interrupted(millpond.enable, line):
        calls_served()
        line += 1 + line // 8
    assert line > 100
    for interrupted, before in ((millpond.disable, millpond.enable), (millpond.enable, millpond.disable)):
        line = 0
        while before() or True:
            if not is_interrupted(interrupted, line):
                break
            calls_served()
            for turn in (0, 1):
                on = (line + turn) % 2
                millpond.enable() if on else millpond.disable()
                assert calls_served() == 4 * on and (F.lp_pool2d is lp_pool) != on, line
            line += 1 + line // 30
"""


@pytest.mark.parametrize("setting", ["1", "0"], ids=["adapter", "general"])
def test_an_interrupt_leaves_both_calls_usable(setting):
    run(INTERRUPTED_AT_EVERY_LINE, MILLPOND_ADAPTER=setting)


def test_ctrl_c_waits_for_an_import_that_could_not_be_repeated():
    run("""
        import signal, sys, millpond, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts without it.
        interrupt = lambda: signal.raise_signal(signal.SIGINT)
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "torchvision.io" and interrupt())
        try:
            millpond.enable()
            sys.exit("the interrupt was lost")
        except KeyboardInterrupt:
            millpond.enable()
        import torchvision
        torchvision.ops.roi_align(torch.ones(1, 1, 2, 2), [torch.ones(1, 4)], 1)
        assert millpond.stats()["served"] == {"roi_align": 1}
    """)


@pytest.mark.skipif(torch.cuda.is_available() or not _core.built_with_cuda(), reason="it needs nvcc and no GPU")
def test_a_missing_driver_is_named_with_its_cure():
    assert "Update the NVIDIA driver" in _core.cuda_obstacle(0)


def test_rocm_is_left_to_stock_with_one_warning(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(runtime, "NATIVE_KEYS", ("CPU",))
    runtime.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="no kernels for ROCm") as warned:
        assert ["CUDA" in runtime.keys_to_route() for _ in range(2)] == [False, False]
    assert len(warned) == 1


def test_a_gpu_that_the_build_lacks_is_left_to_stock_with_one_warning(cuda):
    x = torch.randn(2, 4, 7, 8, device=cuda)
    runtime.warn_once.cache_clear()
    with (
        mock.patch.object(_core, "cuda_obstacle", lambda device: "it has no code"),
        adapter.standing_aside(),
        millpond.enable(),
        pytest.warns(UserWarning, match="millpond leaves cuda:0 to PyTorch, as it has no code") as warned,
    ):
        before = millpond.stats()["served"]
        for call in CALLS.values():
            call(stock_api(), x)
        assert millpond.stats()["served"] == before
    assert sum("millpond" in str(each.message) for each in warned) == 1


def test_enable_starts_no_gpu_and_a_call_leaves_its_thread_as_it_was(cuda):
    run("""
        import ctypes, threading, millpond, torch
        millpond.enable()
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 3  # Not initialized.
        millpond.max_pool1d(torch.ones(1, 4, device="cuda"), 2)
        call_and_look = lambda: (millpond.check_errors(), driver.cuCtxGetCurrent(ctypes.byref(context)))
        thread = threading.Thread(target=call_and_look)
        context.value = 1
        thread.start()
        thread.join()
        assert context.value is None
    """)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_work_on_the_second_gpu_makes_no_context_on_the_first(cuda):
    run("""
        import millpond, torch
        millpond.enable()
        x = torch.ones(1, 4, 4, device="cuda:1", requires_grad=True)
        torch.nn.functional.max_pool2d(x, 2).sum().backward()
        millpond.check_errors()
        assert not torch._C._cuda_hasPrimaryContext(0)
    """)
