"""Scatter reductions in NumPy, exact for integers and float64 for the rest. It shares nothing with the library."""

import numpy as np

_COMBINE = {"sum": np.add, "mean": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


def targets_of(index, dim):
    coordinates = list(np.indices(index.shape, sparse=True))
    coordinates[dim] = index
    return tuple(coordinates)


def total(shape, at, values):
    result = np.zeros(shape, np.asarray(values).dtype)
    np.add.at(result, at, values)
    return result


def scatter_reduce(base, dim, index, src, reduce, include_self):
    """`index` has the shape of `src`. Returns the output and the function from its gradient to base's and src's."""
    at = targets_of(index, dim)
    count = total(base.shape, at, np.ones(src.shape, np.int64))
    out = base.copy()
    if not include_self:
        out[at] = src if reduce in ("amax", "amin") else reduce == "prod"
    with np.errstate(all="ignore"):
        _COMBINE[reduce].at(out, at, src)
    size = np.maximum(count + include_self, 1)
    if reduce == "mean":
        out = out / size if out.dtype.kind == "f" else out // size

    def slopes():
        if reduce in ("sum", "mean"):
            share = np.ones(base.shape) / (size if reduce == "mean" else 1)
            return share, share[at]
        if reduce == "prod":
            own = base if include_self else np.ones_like(base)
            zeros = total(base.shape, at, (src == 0) * 1) + (own == 0)
            product = np.where(own == 0, 1, own)
            np.multiply.at(product, at, np.where(src == 0, 1, src))
            pairs = ((own, zeros, product), (src, zeros[at], product[at]))
            return [np.where(z - (v == 0) > 0, 0, p / np.where(v == 0, 1, v)) for v, z, p in pairs]
        own, ties = (base == out) & include_self, src == out[at]
        share = np.where(np.isnan(out), np.nan, 1 / np.maximum(total(base.shape, at, ties * 1) + own, 1))
        return own * share, ties * share[at]

    def pullback(grad):
        of_base, of_src = slopes()
        return grad * np.where(count == 0, 1, of_base if include_self else 0), grad[at] * of_src

    return out, pullback
