"""Everything that needs PyTorch: derivatives, custom operators and the drop-in."""
