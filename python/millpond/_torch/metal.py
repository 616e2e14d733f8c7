"""Runs the core's launch plans through torch.mps.compile_shader. Not yet run on Apple hardware."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._errors import IndexOutOfRange
from millpond._metal_source import source_of

# A Metal buffer has no address, so the core is given its number in the call above these bits, and a byte offset below.
_OFFSET_BITS = 52
# Reading the faults waits for the device, so it is done only this often.
_LAUNCHES_PER_CHECK = 256


class Device:
    def __init__(self, name: str, compile_shader: Callable[[str], Any]) -> None:
        self.name = name
        self._compile_shader = compile_shader
        self._kernels: dict[str, Any] = {}
        with torch.inference_mode(False):
            self.faults = torch.zeros(4, dtype=torch.int64, device=name)
            self.unused = torch.zeros(16, dtype=torch.uint8, device=name)
        self._suspects: list[str] = []

    def kernel(self, name: str) -> Any:
        if name not in self._kernels:
            self._kernels[name] = getattr(self._compile_shader(source_of(name)), name)
        return self._kernels[name]

    def begin_call(self, before_launch: Callable[[str], None]) -> "Call":
        if len(self._suspects) >= _LAUNCHES_PER_CHECK:
            self.check_errors()
        return Call(self, before_launch)

    @contextlib.contextmanager
    def known_good_indices(self) -> Iterator[None]:
        """Calls made within are not named when a bad index is reported."""
        suspects, self._suspects = self._suspects, []
        try:
            yield
        finally:
            self._suspects = suspects

    def suspect(self, operator: str) -> None:
        self._suspects.append(operator)

    def check_errors(self) -> None:
        operators, self._suspects = " or ".join(sorted(set(self._suspects))), []
        if not operators:
            return
        kind, value, limit, position = self.faults.tolist()
        if kind == 0:
            return
        self.faults.zero_()
        if kind == 1:
            fault = f"index {value} at position {position} is out of bounds:"
        else:
            fault = f"the batch index of box {position} is {struct.unpack('f', struct.pack('i', value))[0]:g}, but"
        raise IndexOutOfRange(f"{operators}: {fault} it must be at least 0 and less than {limit} (met on {self.name})")


class Call:
    """The buffers of one operator call. The binding asks for their addresses, and submits launches with those."""

    def __init__(self, device: Device, before_launch: Callable[[str], None]) -> None:
        self._device, self._before_launch = device, before_launch
        self._storages: list[torch.UntypedStorage] = []
        self._numbers: dict[int, int] = {}
        self.faults = self.address_of(device.faults)

    def address_of(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._numbers:
            self._storages.append(storage)
            self._numbers[storage.data_ptr()] = len(self._storages)
        return (self._numbers[storage.data_ptr()] << _OFFSET_BITS) + int(
            tensor.storage_offset()
        ) * tensor.element_size()

    def _buffer_at(self, address: int) -> Tensor:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        size = self._storages[number - 1].nbytes() - offset if number > 0 else 0
        if size <= 0:
            return self._device.unused
        return self._device.unused.new_empty(0).set_(self._storages[number - 1], offset, (size,), (1,))

    def submit(
        self, operator: str, kernel: str, addresses: Sequence[int], params: list[int], threads: int, group_size: int
    ) -> None:
        self._before_launch(kernel)
        if self.faults in addresses:
            self._device.suspect(operator)
        grid = {"threads": threads} | ({"group_size": group_size} if group_size else {})
        self._device.kernel(kernel)(*map(self._buffer_at, addresses), params, **grid)
