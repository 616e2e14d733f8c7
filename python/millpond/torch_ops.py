"""Importing this defines `torch.ops.millpond`, which `torch.export.load` needs for a program that calls millpond."""

import millpond._torch.operators  # noqa: F401

__all__: list[str] = []
