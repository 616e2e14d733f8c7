"""A stand-in for torch.mps.compile_shader that builds the Metal source for the CPU, and holds its caller to the
documented calling convention. CPU tensors play the part of MPS ones.

MILLPOND_METAL_SANITIZE names sanitizers, such as "address,undefined" or "thread"; each launch is then a process.
"""

import array
import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import re
import struct
import subprocess
import types
from unittest import mock

import torch

from millpond._errors import device_checks
from millpond._torch import adapter, metal, runtime

HERE = pathlib.Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "metal-simulator"
COMPILER = ["g++", "-std=c++17", "-O1", "-ffp-contract=off", "-w", f"-I{HERE / 'standin'}", "-x", "c++", "-"]
SANITIZERS = os.environ.get("MILLPOND_METAL_SANITIZE", "")
MAX_SLOTS, MAX_INLINE_BYTES, MAX_GROUP_SIZE = 31, 4096, 256


def build(source, flags):
    text = (HERE / "groups.h").read_text() + (HERE / "simulator.h").read_text() + source
    key = text + " ".join(flags) + (HERE / "standin" / "metal_stdlib").read_text()
    path = BUILDS / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        result = subprocess.run(
            [*COMPILER, *flags, "-o", draft], input=text, capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            raise SyntaxError(result.stderr)
        draft.replace(path)
    return path


def bind(argument):
    """A slot's contents, as a tensor of bytes."""
    if isinstance(argument, list) and argument and all(isinstance(value, int) for value in argument):
        assert 8 * len(argument) < MAX_INLINE_BYTES, "inline data must be under 4 KB"
        return torch.frombuffer(array.array("q", argument), dtype=torch.uint8)
    assert isinstance(argument, torch.Tensor) and argument.numel() > 0, f"cannot bind {argument!r}"
    return argument


def run_in_process(library, slots, threads, group_size):
    assert len(slots) == library.slot_count(), "the arguments do not match the kernel's"
    pointers = (ctypes.c_void_p * len(slots))(*(slot.data_ptr() for slot in slots))
    library.simulate.restype = ctypes.c_char_p
    broken = library.simulate(pointers, *map(ctypes.c_ulong, (threads, group_size)))
    assert broken is None, broken.decode()


def run_as_process(program, slots, threads, group_size):
    storages = {slot.untyped_storage().data_ptr(): slot.untyped_storage().nbytes() for slot in slots}
    message = [struct.pack("QQQ", threads, group_size, len(storages))]
    message += [struct.pack("Q", size) + ctypes.string_at(address, size) for address, size in storages.items()]
    message += [
        struct.pack("QQ", list(storages).index(s.untyped_storage().data_ptr()), s.storage_offset()) for s in slots
    ]
    environment = os.environ | {"TSAN_OPTIONS": "atexit_sleep_ms=0"}  # Or it sleeps for a second after each launch.
    result = subprocess.run([program], input=b"".join(message), capture_output=True, env=environment, check=False)
    assert result.returncode == 0, result.stderr.decode()
    rest = result.stdout
    for address, size in storages.items():
        ctypes.memmove(address, rest[:size], size)
        rest = rest[size:]


class Simulator:
    """`edit` changes the source first, and `surplus` launches more threads than asked, to plant faults."""

    def __init__(self, edit=str, surplus=0, counts_work=False, sanitizers=SANITIZERS):
        self.edit, self.surplus, self.counts_work = edit, surplus, counts_work
        self.sanitizers = "" if counts_work else sanitizers
        self.libraries = []
        self.guarded = runtime.GuardedMetal(metal.Device("cpu", self.compile_shader), self.poisoned_empty)

    @staticmethod
    def poisoned_empty(*description):
        """An element that no kernel writes is then NaN or -1, whatever the allocator left there."""
        tensor = runtime.empty(*description)
        tensor.untyped_storage().fill_(255)
        return tensor

    def compile_shader(self, source):
        assert source.isascii() and '#include "' not in source
        source = self.edit(source)
        if self.sanitizers:
            flags = [
                "-DMP_STANDALONE",
                "-std=c++20",
                "-pthread",
                f"-fsanitize={self.sanitizers}",
                "-fno-sanitize-recover=all",
            ]
            run = functools.partial(run_as_process, build(source, flags))
        else:
            counting = [
                "-DMP_COUNT_WORK",
                "-fsanitize-coverage=trace-pc",
            ] * self.counts_work
            self.libraries.append(
                ctypes.CDLL(str(build(source, ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique", *counting])))
            )
            ctypes.c_ulong.in_dll(self.libraries[-1], "longest_work").value = 0  # It may have been loaded before.
            run = functools.partial(run_in_process, self.libraries[-1])

        def launch(*arguments, threads, group_size=0):
            assert 0 < threads < 2**32 and len(arguments) <= MAX_SLOTS and group_size <= MAX_GROUP_SIZE
            surplus = -(-self.surplus // group_size) * group_size if group_size else self.surplus
            run([bind(argument) for argument in arguments], threads + surplus, group_size)

        return types.SimpleNamespace(**{re.findall(r"^MP_ENTRY\((\w+)", source, re.MULTILINE)[-1]: launch})

    def work(self):
        """The basic blocks run so far."""
        return sum(ctypes.c_ulong.in_dll(library, "work").value for library in self.libraries)

    def longest_work(self):
        """Those of the thread that has run most."""
        return max(ctypes.c_ulong.in_dll(library, "longest_work").value for library in self.libraries)


@functools.cache
def _faithful():
    return Simulator()


@contextlib.contextmanager
def simulating(simulator=None):
    guarded = (simulator or _faithful()).guarded
    device_checks.append(guarded.device.check_errors)
    try:
        with (
            adapter.standing_aside(),
            mock.patch.multiple(runtime, is_metal=lambda tensor: True, guarded_metal=lambda: guarded),
        ):
            yield
    finally:
        device_checks.pop()


def unguarded(simulator):
    """Without the self-test, which would find a planted fault first, and add to the counted work."""
    simulator.guarded.fault_in = simulator.guarded.fault_in_kernel = lambda name: None
    return simulating(simulator)
