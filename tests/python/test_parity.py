"""Seeded random calls give stock's values, strides and exception types, and the same bits on both paths."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from calls import STOCK, stock_api
from drawn_calls import FAMILIES, outcome_of
from support import FLOATS, LAYOUTS, assert_same_bits, described, pick, strides_of
from torch.testing import assert_close

import millpond
from millpond._torch import adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_family = pytest.mark.parametrize("family", FAMILIES)
REFUSALS = (RuntimeError, IndexError, ValueError, AssertionError, TypeError)


def attempt(call, api, seed):
    try:
        return outcome_of(call, api, seed)
    except REFUSALS as refusal:
        if not call.is_malformed and api is not STOCK:
            raise
        return refusal


def gradient_keeps_its_own_layout(call, number, result):
    """The differences that docs/operators.md lists."""
    x = call.inputs[number]
    if "roi" in call.name:
        return not x.is_contiguous()
    if call.name.startswith("adaptive_avg"):
        return result.shape[-int(call.name[-2]) :].numel() == 1
    if call.name == "max_pool3d":
        return x.ndim == 4
    return call.name == "index_reduce" and number == 0 and call.description.endswith("False]")


def right_gradients(call, stocks, seed):
    """On CUDA, stock's gradient of a padded average is wrong for channels-last input, and right for contiguous."""
    if not call.name.startswith("avg_pool"):
        return stocks.gradients
    with millpond.enable(only=()):
        return outcome_of(dataclasses.replace(call, inputs=[call.inputs[0].contiguous()]), STOCK, seed).gradients


@every_family
def test_stocks_values_strides_and_exception_types(device, path, family, seeds):
    refusals = 0
    for seed in seeds(600):
        call = FAMILIES[family](np.random.default_rng(seed), device, torch.float64)
        expected = attempt(call, STOCK, seed)
        with millpond.enable(), described(f"seed {seed}: {call}"):
            actual = attempt(call, stock_api(), seed)
            if isinstance(expected, Exception):
                refusals += isinstance(actual, Exception)
                assert not isinstance(actual, Exception) or isinstance(actual, type(expected)), (actual, expected)
                continue
            assert not isinstance(actual, Exception), actual
            for ours, theirs in zip(
                actual.inferred + actual.trained, expected.inferred + expected.trained, strict=True
            ):
                assert_close(ours, theirs, equal_nan=True)
                assert strides_of(ours) == strides_of(theirs)
            assert_close(actual.gradients, right_gradients(call, expected, seed), equal_nan=True)
            for number, (ours, theirs) in enumerate(zip(actual.gradients, expected.gradients, strict=True)):
                assert strides_of(ours) == strides_of(theirs) or gradient_keeps_its_own_layout(
                    call, number, actual.trained[0]
                )
    assert refusals > 0


def tensors_of(outcome):
    return outcome.inferred + outcome.trained + outcome.gradients


@every_family
def test_both_paths_give_the_same_bits_strides_and_refusals(device, native, api, family, seeds):
    for seed in seeds(300):
        rng = np.random.default_rng(seed)
        call = FAMILIES[family](rng, device, pick(rng, FLOATS))
        call.is_malformed = True
        first = attempt(call, api, seed)
        with adapter.standing_aside():
            second = attempt(call, api, seed)
        with described(f"seed {seed}: {call}"):
            if isinstance(first, Exception):
                assert (type(first), str(first)) == (type(second), str(second))
                continue
            for ours, general in zip(tensors_of(first), tensors_of(second), strict=True):
                assert_same_bits(ours, general)
                assert (ours.dtype, strides_of(ours)) == (general.dtype, strides_of(general))


@every_family
def test_tensors_without_data_get_the_same_shapes_strides_and_refusals(device, family, seeds):
    for seed in seeds(300):
        call = FAMILIES[family](np.random.default_rng(seed), device, torch.float64)
        with described(f"seed {seed}: {call}"):
            try:
                real = call.function(millpond, *call.inputs)
            except REFUSALS as refusal:
                real = refusal
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
                inputs = list(map(mode.from_tensor, call.inputs))
                if not isinstance(real, Exception):
                    fake = call.function(millpond, *inputs)
                    for a, b in zip(
                        *(each if isinstance(each, tuple) else [each] for each in (real, fake)), strict=True
                    ):
                        assert (a.shape, a.dtype, strides_of(a)) == (b.shape, b.dtype, strides_of(b))
                elif "out of bounds" not in str(real):
                    with pytest.raises(type(real)) as refused:
                        call.function(millpond, *inputs)
                    assert str(refused.value) == str(real)


def test_both_paths_update_in_place_with_the_same_bits(device, native, seeds):
    millpond.enable()
    for seed in seeds(100):
        rng = np.random.default_rng(seed)
        slots, entries, width = pick(rng, [3, 50, 3000]), pick(rng, [5, 400, 9000]), pick(rng, [1, 3, 8, 40])
        layout, reduce = pick(rng, LAYOUTS), pick(rng, ["sum", "mean", "amax", "prod"])
        base, src = torch.randn(slots, width, device=device), 1 + torch.randn(entries, width, device=device) / 50
        index = torch.randint(slots, (entries, 1), device=device).expand(src.shape)
        results = []
        for way in (contextlib.nullcontext, adapter.standing_aside):
            with way():
                y = layout(base.clone()).scatter_reduce_(0, index, src.requires_grad_(), reduce)
                results.append((y, *torch.autograd.grad(y.sin().sum(), src)))
        with described(f"seed {seed}: {reduce} of {src.shape} into {y.shape} {y.stride()}"):
            for ours, general in zip(*results, strict=True):
                assert_same_bits(ours, general)
