"""Scatter cases, most of them drawn from public bug reports."""

import itertools
from functools import partial

import numpy as np
import torch
from support import assert_close, gapped, shifted

from conformance.inputs import (
    BAD_ARGUMENT,
    BAD_INDEX,
    HALVES,
    INF,
    NAN,
    REDUCTIONS,
    draw,
    gradients,
    noise,
    ramp,
    refuses,
)
from conformance.operators import (
    check_scatter,
    scatter_ops,
)


def case_scatter_16_bit_sum_does_not_stall(api, device):
    """5,000 ones sum to 5,000 rounded once, where 16-bit adds stop at 256 or 2,048."""
    index = torch.zeros(5000, dtype=torch.long, device=device)
    for dtype, (shape, dim) in itertools.product(HALVES, (((5000, 40), 0), ((3, 5000, 2), 1), ((5000,), 0))):
        src = torch.ones(shape, dtype=dtype, device=device)
        base = torch.zeros_like(src.narrow(dim, 0, 1))
        for op in scatter_ops(api, dim, index, "sum"):
            assert_close(op(base, src), np.full(base.shape, 5000))


def case_scatter_16_bit_mean(api, device):
    """Neither the sum nor the count of a 16-bit mean stalls, forward or backward (pytorch#139242)."""
    for dtype, include_self in itertools.product(HALVES, (True, False)):
        src = (ramp(device, 6000) % 2).to(dtype)
        check_scatter(api, src.new_ones(2), 0, draw(device, 1, 6000), src, "mean", include_self)


def case_scatter_int64_extremes(api, device):
    """amin and amax compare all 64 bits, beyond 2^32 and 2^53 (pytorch#141948, pytorch#184028)."""
    t = partial(torch.tensor, device=device)
    base, src = t([1, 2, 3, 4]), t([2**63 - 2, 2**63 - 3, 2**47 - 1, 11])
    for op in scatter_ops(api, 0, t([0, 1, 2, 3]), "amin"):
        assert_close(op(base, src), [1, 2, 3, 4])
    for op in scatter_ops(api, 0, t([0, 0, 2, 3]), "amax"):
        assert_close(op(base, src), [2**63 - 2, 2, 2**47 - 1, 11])
    for op in scatter_ops(api, 0, t([0, 0, 1, 1]), "amin", include_self=False):
        assert_close(op(base, t([2**53 + 1, 2**53, 2**32, 2**32 - 1])), [2**53, 2**32 - 1, 3, 4])


def case_scatter_extremes_propagate_nan(api, device):
    """NaN wins amax and amin wherever it comes, and infinities are ordinary values (pytorch#75651)."""
    t = partial(torch.tensor, device=device)
    for (reduce, worst), width in itertools.product((("amax", -INF), ("amin", INF)), (1, 40)):
        base, src = (t(v)[:, None].repeat(1, width) for v in ([0, 0, NAN, 0], [NAN, 1, 1, NAN, 5, worst]))
        for include_self, want in ((True, [NAN, NAN, NAN, 0]), (False, [NAN, NAN, 5, worst])):
            for op in scatter_ops(api, 0, t([0, 0, 1, 1, 2, 3]), reduce, include_self):
                assert_close(op(base, src), [[v] * width for v in want])


def case_scatter_expanded_index_any_width(api, device):
    """A stride-0 index reaches every column of rows narrower and wider than 32 (FlagGems#6448)."""
    index = draw(device, 5, 11)
    for width, reduce, include_self in itertools.product((1, 7, 32, 33, 70), REDUCTIONS, (True, False)):
        check_scatter(api, noise(device, 6, width), 0, index, noise(device, 11, width), reduce, include_self)


def case_scatter_elementwise_index_any_dim(api, device):
    """An index with a target per element works along each dimension, and a negative dim counts from the end."""
    for dim, reduce in itertools.product(range(3), REDUCTIONS):
        check_scatter(api, noise(device, 4, 5, 6), dim, draw(device, 3, 3, 4, 5), noise(device, 3, 4, 5), reduce, False)
    assert_close(api.scatter_add(ramp(device, 1, 2), -1, draw(device, 1, 1, 3), ramp(device, 1, 3)), [[3, 1]])


def case_scatter_int32_index(api, device):
    """An int32 index, expanded or not, gives the output and gradients of an int64 one (pytorch#61819)."""
    for width, reduce in itertools.product((3, 48), REDUCTIONS):
        check_scatter(api, noise(device, 4, width), 0, draw(device, 4, 9).int(), noise(device, 9, width), reduce)


def case_scatter_ties_share_gradient(api, device):
    """Values equal to the extreme, an included self among them, share its gradient equally (pytorch#76523)."""
    t = partial(torch.tensor, device=device)
    for op in scatter_ops(api, 0, t([0, 0, 0, 1, 1]), "amax"):
        _, base_grad, src_grad = gradients(op, t([2.0, 0, 9]), t([2.0, 1, 2, 5, 5]))
        assert_close(base_grad, [1 / 3, 0, 1])
        assert_close(src_grad, [1 / 3, 0, 1 / 3, 1 / 2, 1 / 2])


def case_scatter_excluded_self_takes_no_share(api, device):
    """With include_self=False, a self that equals the extreme does not dilute the gradient of src."""
    t = partial(torch.tensor, device=device)
    for op in scatter_ops(api, 0, t([0, 0, 1, 1]), "amax", include_self=False):
        _, base_grad, src_grad = gradients(op, t([0.0, 0, 0]), t([0.0, -1, 0, 0]))
        assert_close(base_grad, [0, 0, 1])
        assert_close(src_grad, [1, 0, 1 / 2, 1 / 2])


def case_scatter_prod_gradient_with_zeros(api, device):
    """Each factor's gradient is the product of the others, with one zero or several (pytorch#76523)."""
    t = partial(torch.tensor, device=device)
    for op in scatter_ops(api, 0, t([0, 0, 1, 1, 2, 2]), "prod"):
        y, base_grad, src_grad = gradients(op, t([2.0, 3, 0]), t([0.0, 5, 0, 0, 4, -2]))
        assert_close(y, [0, 0, 0])
        assert_close(base_grad, [0, 0, -8])
        assert_close(src_grad, [10, 0, 0, 0, 0, 0])


def case_scatter_integer_mean_floors(api, device):
    """An integer mean rounds toward -inf and is exact beyond 2^53."""
    t = partial(torch.tensor, device=device)
    for op in scatter_ops(api, 0, t([0, 0, 1, 1, 2, 2]), "mean", include_self=False):
        assert_close(op(t([9, 9, 9, 9]), t([-3, -4, 3, 4, 2**60 + 1, 2**60 + 2])), [-4, 3, 2**60 + 1, 9])


def case_scatter_index_smaller_than_src(api, device):
    """Elements of src that the index does not cover are ignored and get a zero gradient (pytorch#188843)."""
    for reduce in REDUCTIONS:
        check_scatter(api, noise(device, 3, 4), 0, draw(device, 3, 4, 2), noise(device, 5, 4), reduce)


def case_scatter_index_out_of_range(api, device):
    """A negative or too large index is refused, not wrapped, and the next call works (pytorch#131321)."""
    for reduce, width in itertools.product(("sum", "amax"), (1, 40)):
        base, src = noise(device, 3, width), noise(device, 2, width)
        for bad in (-1, 3, 2**32 + 1):
            for op in scatter_ops(api, 0, torch.tensor([0, bad], device=device), reduce):
                refuses(api, BAD_INDEX, op, base, src)
        check_scatter(api, base, 0, draw(device, 3, 2), src, reduce)


def case_scatter_overlapping_memory(api, device):
    """self may be src or out; an out that overlaps src, or itself, is refused (pytorch#3176)."""
    index = torch.tensor([1, 2, 0], device=device)
    for op in (api.scatter_add, api.index_add, partial(api.scatter_reduce, reduce="sum")):
        buffer, a = ramp(device, 4), ramp(device, 3)
        refuses(api, BAD_ARGUMENT, op, a, 0, index, buffer[:3], out=buffer[:3])
        refuses(api, BAD_ARGUMENT, op, a, 0, index, buffer[:3], out=buffer[1:])
        refuses(api, BAD_ARGUMENT, op, a, 0, index, a, out=buffer[:1].expand(3))
        assert_close(op(a, 0, index, a), [2, 1, 3])
        assert_close(a, [0, 1, 2])
        op(a, 0, index, ramp(device, 3), out=a)
        assert_close(a, [2, 1, 3])


def case_scatter_storage_offsets(api, device):
    """Offset and gapped operands are read correctly; an offset out changes only its own slice (pytorch#163327)."""
    for view, reduce in itertools.product((shifted, gapped), REDUCTIONS):
        check_scatter(api, view(noise(device, 4, 8)), 0, view(draw(device, 4, 7)), view(noise(device, 7, 8)), reduce)
    rows = torch.zeros(3, 3, device=device)
    api.scatter_add(rows[1], 0, torch.tensor([2, 0, 2], device=device), ramp(device, 3) + 1, out=rows[1])
    assert_close(rows, [[0, 0, 0], [2, 0, 4], [0, 0, 0]])


def case_scatter_empty_index(api, device):
    """An empty index returns a copy of self and passes the gradient through, whatever include_self says."""
    base, index = noise(device, 3, 4), torch.zeros(0, dtype=torch.long, device=device)
    for reduce, include_self in itertools.product(REDUCTIONS, (True, False)):
        check_scatter(api, base, 0, index, base.new_zeros(0, 4), reduce, include_self)


def case_index_add_alpha_and_bad_source(api, device):
    """alpha scales source and its gradient; a source of another shape is refused (pytorch#92576, pytorch#4213)."""
    base, index = torch.ones(3, 2, device=device), torch.tensor([2, 2], device=device)
    for shape in ((2,), (2, 1), (2, 3), (3, 2)):
        refuses(api, (*BAD_ARGUMENT, IndexError), api.index_add, base, 0, index, base.new_ones(shape))
    y, grad = gradients(lambda s: api.index_add(base, 0, index, s, alpha=-0.5), ramp(device, 2, 2))
    assert_close(y, [[1, 1], [1, 1], [0, -1]])
    assert_close(grad, np.full((2, 2), -0.5))
