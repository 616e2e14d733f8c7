"""Bad index values, which a GPU can only report after the call that met them."""

import atexit
import os
import sys
from collections.abc import Callable

from millpond import _core

# A Metal device adds its own check once it is in use.
device_checks: list[Callable[[], None]] = [_core.check_errors]


class IndexOutOfRange(IndexError, RuntimeError, ValueError):
    """A bad index, or bad axes. PyTorch raises any of these, depending on the operator and the release."""


def check_errors() -> None:
    """Waits for the GPUs in use, and raises IndexError if a kernel met a bad index since the last check.

    The kernel skipped that element, and the device stays usable. Later millpond calls raise the same way, without
    waiting, so this is only needed to learn of an error at a certain point.
    """
    for check in device_checks:
        check()


def _check_at_exit(process: int = os.getpid()) -> None:
    if os.getpid() != process:  # A forked child may not touch its parent's GPU.
        return
    try:
        check_errors()
    except RuntimeError as error:
        print(f"millpond: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An exit handler has no other way to set the status.


atexit.register(_check_at_exit)
