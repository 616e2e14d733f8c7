"""What must hold for one build to run on any processor. The property tests cover each instruction set's kernels."""

import re
import shutil

import pytest
import records
import torch
from support import INSTRUCTION_SETS

import millpond
from millpond import _core


@pytest.mark.skipif(shutil.which("nm") is None, reason="nm is not installed")
@pytest.mark.parametrize("name", ["kAvx2", "kAvx512"])
def test_no_function_of_a_higher_set_can_stand_in_for_a_shared_one(name):
    objects = sorted((records.BUILD / "CMakeFiles" / f"simd_{name}.dir").rglob("*.o"))
    if not objects:
        pytest.skip(f"there is no build for {name} in {records.BUILD}")
    exported = re.findall(r"^\w+ [TW] (.*)", records.output_of("nm", "-C", "--defined-only", *objects), re.MULTILINE)
    own = (f"::{name}::", f"Isa){1 + (name == 'kAvx512')}>")
    assert exported
    assert [symbol for symbol in exported if not any(mark in symbol for mark in own)] == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
def test_16_bit_results_round_to_nearest_even(target, dtype):
    """Every value with its next: their mean is a tie, and a quarter of the way is not. NaNs are among them."""
    low = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    low, high = low.view(dtype), (low + 1).view(dtype)
    for window in ([low, high], [low, low, low, high], [low, high, high, high]):
        x = torch.stack(window, 1)[None, :, None].contiguous(memory_format=torch.channels_last)
        expected = (x.float().sum(-1, keepdim=True) / len(window)).to(dtype)
        torch.testing.assert_close(millpond.avg_pool2d(x, (1, len(window))), expected, rtol=0, atol=0, equal_nan=True)


def test_an_unknown_instruction_set_is_refused():
    _core.limit_instruction_set("sse9")
    try:
        with pytest.raises(RuntimeError, match="MILLPOND_ISA is 'sse9', but must be baseline, avx2 or avx512"):
            millpond.max_pool2d(torch.ones(1, 8, 4, 4), 2)
    finally:
        _core.limit_instruction_set("")
