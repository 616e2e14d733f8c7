"""Running out of memory, leaks, and refusals of what is too large."""

import gc
import subprocess
import sys

import pytest
import torch
from calls import CALLS, STOCK

import millpond

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads or limits memory in Linux's way")


def test_running_out_of_memory_raises_as_stock_does_and_the_next_call_works(device, api):
    x = torch.ones(1, 1, 4, 4, device=device)
    error, message = (torch.OutOfMemoryError, "out of memory") if device == "cuda" else (RuntimeError, "allocate")
    with pytest.raises(error, match=message):
        api.adaptive_max_pool2d(x, 2**23)
    assert api.max_pool2d(x, 2).sum() == 4


def test_running_out_of_workspace_leaves_an_in_place_target_alone(cuda):
    table, index = torch.zeros(2000, 40, device=cuda), torch.zeros(1, dtype=torch.int64, device=cuda)
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            millpond.index_add(table, 0, index.expand(10**9), table.new_ones(()).expand(10**9, 40), out=table)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert millpond.index_add(table, 0, index, table[:1] + 1, out=table).sum() == 40


def growth_over(repeats, step):
    """Python objects, resident megabytes and bytes on the GPU, after a tenth as many steps to fill the caches.

    Python's own free lists hold some hundreds of objects; a leak would add one or more for each step.
    """

    def usage_after(count):
        for number in range(count):
            step(number)
        gc.collect()
        with open("/proc/self/statm") as pages:
            return sys.getallocatedblocks(), int(pages.read().split()[1]) / 256, torch.cuda.memory_allocated()

    before = usage_after(repeats // 10)
    return [after - was for after, was in zip(usage_after(repeats), before, strict=True)]


@on_linux
def test_calls_and_refusals_leak_nothing(device, api):
    x, calls = torch.rand(2, 4, 7, 8, device=device, requires_grad=True), list(CALLS.values())

    def step(number):
        torch.autograd.grad(calls[number % len(calls)](api, x).sum(), x)
        with pytest.raises(RuntimeError):
            api.max_pool2d(x, 99)

    objects, megabytes, on_device = growth_over(10000, step)
    assert objects < 2500 and megabytes < 4 and on_device == 0


@on_linux
@pytest.mark.slow
def test_switching_leaks_nothing():
    def step(_):
        with millpond.enable():
            STOCK.max_pool2d(torch.ones(1, 2, 2), 2)

    objects, megabytes, _ = growth_over(1000, step)
    assert objects < 500 and megabytes < 4


BEYOND_THE_LIMITS = {
    "max_pool2d(ones(1, 1, 4, 4), 2**31)": "kernel_size[0] is 2147483648, but must be from 1 to",
    "adaptive_avg_pool2d(ones(1, 1, 4, 4), 2**31)": "output_size[0] is 2147483648",
    "adaptive_avg_pool2d(ones(1, 1, 4, 4), 2**30)": "at most 2^48 elements",
    "max_pool1d(ones(1, 2**49), 2)": "at most 2^48 elements",
    "index_add(ones(*[1] * 17), 0, ones(1, dtype=int), ones(*[1] * 17))": "at most 16",
    "index_add(ones(4), 0, ones(2**31, dtype=int), ones(2**31))": "2^31 - 1",
    "index_add(ones(2**32), 0, ones(1, dtype=int), ones(1))": "2^32 - 2",
    "roi_align(ones(1, 1, 4, 4), ones(2**31, 5), 2)": "K under 2^31",
    "roi_align(ones(1, 1, 2**25, 1), ones(1, 5), 2)": "sides from 1 to 2^24",
    "roi_align(ones(1, 1, 4, 4), ones(1, 5), 2**15)": "at most 2^24 bins",
    "roi_align(ones(1, 1, 4, 4), ones(1, 5), 2, sampling_ratio=257)": "at most 256",
    "max_unpool1d(ones(1, 2**31), ones(1, 2**31, dtype=int), 1)": "2^31",
}


@on_linux
@pytest.mark.parametrize("call", BEYOND_THE_LIMITS)
def test_a_limit_is_refused_before_any_memory_is_taken(call):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2)\n"
        "import numpy, millpond\n"
        "ones = lambda *shape, dtype='float32': numpy.broadcast_to(numpy.ones((), dtype), shape)\n"
        f"millpond.{call}"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    refusal = result.stderr.splitlines()[-1]
    assert refusal.startswith(f"RuntimeError: {call.partition('(')[0]}: ")
    assert BEYOND_THE_LIMITS[call] in refusal
