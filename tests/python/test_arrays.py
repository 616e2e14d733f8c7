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


IMAGE = np.arange(8).reshape(1, 2, 4)


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_flipped_views_are_read_and_written(library):
    xp = pytest.importorskip(library, reason=f"{library} is not installed")
    assert millpond.max_pool2d(xp.asarray(IMAGE, "float32")[..., ::-1], 2).tolist() == [[[7, 5]]]
    table = xp.zeros(3)
    millpond.index_add(table[::-1], 0, xp.arange(2)[::-1], xp.asarray([1.0, 2]), out=table[::-1])
    assert table.tolist() == [0, 1, 2]


def test_read_only_and_byte_swapped_arrays():
    assert millpond.max_pool2d(np.broadcast_to(IMAGE.astype(">f4"), (2, 2, 4)), 2).tolist() == [[[5, 7]]] * 2


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "cupy"])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_unsigned_images_and_indices(library, dtype):
    xp = pytest.importorskip(library, reason=f"{library} is not installed")
    top = int(np.iinfo(dtype).max)
    image = xp.asarray((top - IMAGE).astype(dtype))
    largest, mean = millpond.max_pool2d(image, 2), millpond.avg_pool2d(image, 2)
    assert (largest.dtype, largest.tolist(), mean.tolist()) == (dtype, [[[top, top - 2]]], [[[top - 3, top - 5]]])
    index = xp.asarray(np.array([1, 1], dtype))
    assert millpond.index_add(xp.zeros(2), 0, index, xp.ones(2)).tolist() == [0, 2]
    assert millpond.index_add(index * 0, 0, index.astype("uint8"), image[0, 0, :2]).tolist() == [0, top - 2]


@pytest.mark.parametrize("xp", [np, torch], ids=["numpy", "torch"])
def test_a_list_is_an_index(xp):
    assert millpond.index_add(xp.zeros(2), 0, [1, 1], xp.ones(2)).tolist() == [0, 2]
    assert millpond.scatter_add(xp.zeros((1, 2)), 1, [[0, 0]], xp.ones((1, 2))).tolist() == [[2, 0]]
    assert millpond.index_add(xp.zeros(2), 0, [], xp.ones(0)).tolist() == [0, 0]


@pytest.mark.parametrize(("first", "second"), [(np, torch), (torch, np)], ids=["numpy_first", "torch_first"])
def test_arrays_of_two_libraries_are_told_how_to_become_one(first, second):
    calls = [
        lambda: millpond.index_add(first.zeros(2), 0, second.arange(2), first.ones(2)),
        lambda: millpond.index_add(first.zeros(2), 0, first.arange(2), second.ones(2)),
        lambda: millpond.roi_align(first.zeros((1, 1, 2, 2)), second.zeros((1, 5)), 1),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"must be of one library. Convert the second, as by {first.__name__}"):
            call()


def test_a_jax_tracer_is_told_where_to_call():
    jax = pytest.importorskip("jax", reason="jax is not installed")
    with pytest.raises(TypeError, match=r"max_pool2d: an argument is being traced by JAX.*pure_callback"):
        jax.jit(lambda x: millpond.max_pool2d(x, 2))(X)


def test_cupys_managed_memory():
    cupy = pytest.importorskip("cupy", reason="cupy is not installed")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        image = cupy.asarray(IMAGE, "float32")
    assert millpond.max_pool2d(image, 2).tolist() == [[[5, 7]]]


def test_a_wrong_index_dtype_is_told_the_right_ones():
    with pytest.raises(RuntimeError, match=r"index has dtype complex128, but must be int32 or int64$"):
        millpond.index_add(np.zeros(2), 0, np.zeros(2, complex), np.ones(2))
