"""`millpond check` without torch: one operator of each family on the CPU, against NumPy."""

import numpy as np

import millpond


def check_cpu() -> bool:
    """Prints a line, and returns whether there was a fault."""
    x = np.random.default_rng(0).standard_normal((2, 19, 8, 8), dtype=np.float32)
    crop = np.array([[1, 2, 2, 6, 6]], np.float32)
    results = {
        "pool": (millpond.max_pool2d(x, 2), x.reshape(2, 19, 4, 2, 4, 2).max((3, 5))),
        "roi": (millpond.roi_align(x, crop, 4, aligned=True), x[1:, :, 2:6, 2:6]),
        "scatter": (millpond.index_add(x[:1], 0, np.array([0, 0]), x), 2 * x[:1] + x[1:]),
    }
    faults = [f"{family}: differs from NumPy" for family, pair in results.items() if not np.allclose(*pair, atol=1e-5)]
    print(f"NumPy {np.__version__}; without torch no GPU is tested\ncpu: {'; '.join(faults) or 'ok'}")
    return bool(faults)
