"""NumPy, CuPy and JAX arrays go through the same functions, and come back as their own kind."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import millpond

X = np.random.default_rng(0).standard_normal((2, 4, 6, 6), np.float32)
INDEX, BOXES = np.array([1, 1, 0, 3], np.int32), np.array([[0.5, 1, 4, 5]], np.float32)
CALLS = {
    "max_pool": lambda make: millpond.max_pool2d(make(X), 3, 2, 1, return_indices=True)[1],
    "channels_last": lambda make: millpond.avg_pool2d(make(X.transpose(0, 3, 1, 2)), 2),
    "lp_pool": lambda make: millpond.lp_pool3d(make(X), 2, 2),
    "roi_align": lambda make: millpond.roi_align(make(X), [make(BOXES)] * 2, 3),
    "index_reduce": lambda make: millpond.index_reduce(make(X), 1, make(INDEX), make(X), "mean"),
    "plan": lambda make: millpond.index_add(make(X), 1, millpond.ScatterPlan(make(INDEX), 4), make(X)),
}


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "cupy"])
@pytest.mark.parametrize("name", CALLS)
def test_matches_torch(library, name):
    xp = pytest.importorskip(library, reason=f"{library} is not installed")
    result = CALLS[name](xp.asarray)
    assert type(result) is type(xp.asarray(X))
    np.testing.assert_allclose(result.tolist(), CALLS[name](torch.from_numpy), atol=1e-5)


def test_numpy_out_is_written_in_place_unless_read_only():
    table = np.zeros(2)
    assert millpond.index_add(table, 0, np.array([1, 1]), np.ones(2), out=table) is table
    table.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        millpond.index_add(table, 0, np.array([1, 1]), np.ones(2), out=table)
    assert table.tolist() == [0, 2]


def test_torch_is_never_imported():
    code = "import sys, millpond, numpy; millpond.max_pool1d(numpy.eye(2), 2); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
