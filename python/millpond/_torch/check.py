"""`millpond check`: each device against the CPU, and the CPU against PyTorch."""

import warnings
from collections.abc import Sequence

import torch

import millpond
from millpond import _core, _metal_source
from millpond._torch import adapter, definitions, runtime, sample_layers, self_test


def _cpu_fault(family: str) -> str | None:
    x = torch.randn(2, 3, 8, 8)
    if family == "pool":
        ours, expected = millpond.avg_pool2d(x, 3, 2, 1), torch.nn.functional.avg_pool2d(x, 3, 2, 1)
    elif family == "roi":  # With one sample at the centre of each pixel, roi_align is a crop.
        ours, expected = millpond.roi_align(x, torch.tensor([[1.0, 2, 2, 6, 6]]), 4, aligned=True), x[1:, :, 2:6, 2:6]
    else:
        index = torch.tensor([1, 1, 0])
        ours, expected = millpond.index_add(x, 1, index, x), torch.index_add(x, 1, index, x)
    return None if torch.allclose(ours, expected, atol=1e-5) else "differs from PyTorch"


def _fault(family: str, device: str) -> str | None:
    if device == "cpu":
        return _cpu_fault(family)
    if device == "mps":
        return runtime.guarded_metal().fault_in(family)
    if torch.version.hip is not None:
        return "there are no kernels for ROCm"
    return _core.cuda_obstacle(torch.device(device).index) or self_test.find_fault(
        family, device, runtime.NATIVE, runtime.NATIVE, (torch.float32, torch.float16, torch.bfloat16, torch.int64)
    )


def _report_metal_kernels() -> list[str]:
    guarded, names = runtime.guarded_metal(), _metal_source.kernels()
    faults = [f"{name}: {fault}" for name in names if (fault := guarded.fault_in_kernel(name))]
    print(f"  {len(names) - len(faults)} of {len(names)} Metal kernels match the CPU", *faults, sep="\n  ", flush=True)
    return faults


def check_devices(families: Sequence[str], is_full: bool) -> bool:
    """Prints a line per device, and in full its faulty kernels and some times. Returns whether any had a fault."""
    print(f"torch {torch.__version__}", flush=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="millpond has no native adapter")
        native = definitions.define_all_with_adapter(retry=True)
    print(f"adapter: {native.path if native else f'none, as {adapter.absence}'}")
    devices = {"cpu": f"{torch.get_num_threads()} threads"}
    devices |= {f"cuda:{number}": torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())}
    devices |= {"mps": torch.backends.mps.get_name()} if torch.backends.mps.is_available() else {}
    faults = []
    for device, description in devices.items():
        found = [f"{family}: {fault}" for family in families if (fault := _fault(family, device))]
        print(f"{device} ({description}): {'; '.join(found) or 'ok'}", flush=True)
        faults += found
        if is_full and runtime.is_metal(torch.empty(0, device=device)):
            faults += _report_metal_kernels()
        for line in sample_layers.lines(device) if is_full and not found else ():
            print(line, flush=True)
    return bool(faults)
