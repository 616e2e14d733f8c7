"""The benchmark: millpond beside its peers, in one process. docs/benchmarks.md has the method."""
